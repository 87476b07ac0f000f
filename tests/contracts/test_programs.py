"""What becomes of a test whose program the machine lacks."""

import pytest

from support import programs

_TESTS = """
import pytest

def fetch():
    return "wget"

@pytest.mark.needs("umoci")
def test_marked(): pass

@pytest.mark.parametrize("script", ["wget a", "true"], ids=["named", "unnamed"])
def test_parameter(script): pass

def test_helper(): fetch()

@pytest.mark.needs("sh")
def test_present(): pass
"""


@pytest.mark.parametrize(("ci", "outcome"), [("", "skipped"), ("true", "failed")])
def test_it_is_skipped_by_name_and_fails_in_ci(pytester, monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(programs, "_find", lambda program: program not in ("umoci", "wget"))
    monkeypatch.setattr(programs, "_lacking", programs._lacking.__wrapped__)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(_TESTS)
    reports = pytester.inline_run(plugins=[programs]).getreports("pytest_runtest_logreport")
    stopped = {each.head_line: each for each in reports if not each.passed}
    assert {each.outcome for each in stopped.values()} == {outcome}
    assert sorted(stopped) == ["test_helper", "test_marked", "test_parameter[named]"]
    assert "needs umoci" in stopped["test_marked"].longreprtext
