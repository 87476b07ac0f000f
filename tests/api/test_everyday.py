"""What coding agents type gives the outcome that it gives on Docker, whoever creates the box."""

import pytest

from support.everyday import DIFFERENT, SAME, run_in_a_box
from support.paths import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", SAME)
def test_the_outcome_is_dockers(name):
    case = SAME[name]
    printed, info, result = run_in_a_box(case)
    differs = info.users == "approximate" and case.one_id is not None
    assert printed == (case.one_id if differs else case.prints), result.stderr


def test_the_manual_lists_each_difference():
    page = (ROOT / "docs/computer.md").read_text("utf-8")
    assert [script for script in DIFFERENT if f"| `{script}` |" not in page] == []
    assert f" {len(SAME)} commands" in page
