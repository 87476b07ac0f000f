"""`box.fetch`: the box's commits arrive as a branch, in repositories as people really have them."""

import pytest

from sandlot import Conflict
from support.git_repositories import CLEAN, DIRTY, make, sh, state_of

pytestmark = pytest.mark.usefixtures("git_home")

WORK = """set -e; echo fixed > fix.txt; git add --sparse fix.txt
git commit -qm 'Fix it' -m 'And why.' fix.txt
echo more >> fix.txt; git commit -qm 'Test it' --author='Ann <ann@example.com>' fix.txt"""
LOG = "git log -2 --format='%H %an %ae %B' "


@pytest.fixture
def box(sandlot_create):
    return sandlot_create("bubblewrap")


def subjects(report):
    return [commit.subject for commit in report.commits]


def test_the_commits_arrive_and_nothing_else_changes(box, tmp_path):
    root = make(tmp_path / "r", DIRTY["edits"])
    box.push(root, git=True)
    box.run(WORK + "; git tag theirs; echo x > left; echo x > .envrc; git add .envrc").check()
    box.run("git commit -q --amend --no-edit .envrc").check()
    before = state_of(root)
    planned = box.fetch(dry_run=True)
    assert state_of(root) == before
    report = box.fetch(branch="agent/fix")
    assert subjects(report) == subjects(planned) == ["Fix it", "Test it"]
    assert report.commits[1].author == "Ann <ann@example.com>"
    assert (report.changed, report.flagged, report.uncommitted) == (
        [".envrc", "fix.txt"],
        [".envrc"],
        ["left"],
    )
    assert sh(root, LOG + "agent/fix") == box.run(LOG).stdout
    assert sh(root, "git rev-parse agent/fix").strip() == report.commit == planned.commit
    after = state_of(root)
    assert {path: after[path] for path in before} == before
    assert sorted(path for path in after.keys() - before if "/pack/pack-" not in path) == [
        ".git/logs/refs/heads/agent/fix",
        ".git/refs/heads/agent/fix",
    ]
    assert box.fetch(dry_run=True).commits == []


@pytest.mark.slow
@pytest.mark.parametrize("state", CLEAN)
def test_any_kind_of_repository(box, tmp_path, state):
    root = make(tmp_path / "r", CLEAN[state] + "\nrm -f keep.tmp")
    box.push(root, git=True)
    with pytest.raises(Conflict, match="no new commits"):
        box.fetch("b", uncommitted=True)
    box.run(WORK + "; echo last > last").check()
    report = box.fetch("b", uncommitted=True)
    assert (len(report.commits), report.uncommitted, report.other_refs, report.warnings) == (3, [], [], [])
    assert sh(root, "git fsck --no-dangling; git diff --name-status HEAD b") == "A\tfix.txt\nA\tlast\n"
