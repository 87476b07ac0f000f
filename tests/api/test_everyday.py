"""What coding agents type gives the outcome that it gives on Docker, whoever creates the box."""

import pytest

from support.everyday import SAME, run_in_a_box

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", SAME)
def test_the_outcome_is_dockers(name):
    case = SAME[name]
    printed, info, result = run_in_a_box(case)
    differs = info.users == "approximate" and case.one_id is not None
    assert printed == (case.one_id if differs else case.prints), result.stderr
