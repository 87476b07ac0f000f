"""The examples of files, forks and `map`, run as a user runs them."""

import shutil
import subprocess
import sys

import pytest

from sandlot import Conflict, Snapshot
from support.paths import ROOT

EXAMPLES = ROOT / "examples"


def run(name, *arguments, typed=""):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, input=typed, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLES / "broken_project", tmp_path / "project")


def passes(project):
    command = [sys.executable, "-B", "-m", "unittest"]
    return subprocess.run(command, cwd=project, capture_output=True, check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["y", "n"])
def test_a_fix_is_applied_only_once_it_is_approved(project, answer):
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    shown = run("fix_a_test.py", project, typed=answer)
    assert "They pass." in shown
    assert "-    return ordered[middle]\n" in shown
    assert passes(project) == (answer == "y")


def test_one_of_ten_forks_is_kept():
    shown = run("ten_forks.py")
    assert (shown.count("fail "), shown.count("pass ")) == (9, 1)
    assert "+    return (ordered[middle] + ordered[-middle - 1]) / 2" in shown


@pytest.mark.slow
def test_the_eval_scores_each_candidate_and_clears_up(own_state):
    scores = [line[14:] for line in run("small_eval.py").splitlines()]
    assert (scores, Snapshot.list()) == (["100%", "50%", "50%", "The command timed out after 3 s"], [])


class TestBaselinesAcrossSnapshots:
    def test_each_fork_diffs_against_the_push_and_only_one_can_be_applied(self, box, project):
        box.push(project)
        with box.fork(2) as forks:
            box.close()
            assert not forks[0].diff()
            for number, fork in enumerate(forks):
                fork.files.write("stats.py", str(number))
            first, second = (fork.diff() for fork in forks)
        assert first.apply().copied == ["stats.py"]
        with pytest.raises(Conflict):
            second.apply()

    def test_a_rollback_does_not_make_later_pushes_look_deleted(self, own_state, box, project):
        box.push(project)
        snapshot = box.snapshot()
        (project / "later").write_text("a")
        box.push(project)
        box.files.write("stats.py", "")
        box.rollback(snapshot)
        assert not box.diff()
        assert box.push(project).copied == ["later"]
