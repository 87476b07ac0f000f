"""A later `push(git=True)` to a box that has commits of its own, and committing there in the first place."""

import pytest

from sandlot import Conflict
from support.git_repositories import SUBMODULE, make, sh

pytestmark = pytest.mark.usefixtures("git_home")

MINE = "echo mine >> a.txt; echo new > new; git rm -q run.sh; git add .; git commit -qm Mine"
THEIRS = "echo theirs >> d/b.txt; echo added > d/added; git add .; git commit -qm Theirs"
WHERE = "git status -sb; git log --format=%s"


@pytest.fixture
def root(box, tmp_path):
    root = make(tmp_path / "r")
    box.push(root, git=True)
    return root


def run(box, script):
    return box.run(f"set -e; {script}").check().stdout


@pytest.mark.parametrize(
    ("in_box", "on_host", "name"),
    [
        (MINE, THEIRS, "host/main"),
        (f"{MINE}; git pack-refs --all; git gc -q", THEIRS, "host/main"),
        (f"git checkout -qb fix; {MINE}", THEIRS, "host/main"),
        (f"git checkout -q --detach; {MINE}", THEIRS, "host/main"),
        (MINE, f"git checkout -qb next; git branch -qD main; {THEIRS}", "host/next"),
        (MINE, f"git checkout -q --detach; {THEIRS}", "host/HEAD"),
        (f"git checkout -qb fix; {MINE}; git pack-refs --all", f"git checkout -qb fix; {THEIRS}", "host/fix"),
    ],
    ids=[
        "same branch",
        "packed",
        "own branch",
        "detached",
        "host switched",
        "host detached",
        "same new name",
    ],
)
def test_the_box_stays_on_its_commits_and_can_merge_the_hosts(box, root, in_box, on_host, name):
    run(box, in_box)
    before = run(box, WHERE)
    sh(root, on_host + "; echo wip > wip")
    for _ in range(2):
        report = box.push(root, git=True)
        assert f"Merge '{name}'" in report.refused[".git/HEAD"]
        assert [path for path in report.refused if not path.startswith(".git")] == ["d/added", "d/b.txt"]
    assert run(box, WHERE).replace("?? wip\n", "") == before
    assert box.files.read("wip") == b"wip\n"
    assert run(box, "git merge -q --no-edit host; git fsck --no-dangling; cat d/added") == "added\n"
    sh(root, "echo later >> d/b.txt")
    assert box.push(root, git=True).refused == {}
    assert run(box, "git status -s") == " M d/b.txt\n?? wip\n"
    assert box.diff().modified == ["a.txt"]
    report = box.fetch("b")
    assert (len(report.commits), report.changed) == (2, ["a.txt", "new", "run.sh"])


def test_the_box_can_rebase_on_a_history_that_the_host_has_rewritten(box, root):
    run(box, MINE)
    sh(root, "echo 5 >> d/b.txt; git commit -qa --amend -m Again; git reflog expire --expire=now --all")
    sh(root, "git gc -q --prune=now")
    box.push(root, git=True)
    assert run(box, "git rebase -q --onto host/main HEAD~; git log --format=%s") == "Mine\nAgain\nFirst\n"
    assert [commit.subject for commit in box.fetch("b").commits] == ["Mine"]


@pytest.mark.parametrize("start", ["true", "git checkout -qb fix"])
@pytest.mark.parametrize(
    "merge", ["git merge -q b", f"{THEIRS}; git merge -q --no-edit b", "git checkout -q b"]
)
def test_the_box_follows_a_host_that_has_its_commits(box, root, start, merge):
    run(box, f"{start}; {MINE}; echo left > left")
    box.fetch("b")
    sh(root, f"{merge}; echo again >> new; echo back > run.sh; git checkout -q HEAD~ a.txt; git add .")
    sh(root, "git commit -qm Reviewed; echo wip >> new")
    assert box.push(root, git=True).refused == {}
    assert run(box, f"rm left; {WHERE}; git for-each-ref refs/remotes") == sh(root, WHERE)
    assert not box.diff()


def test_uncommitted_work_that_was_fetched_merged_and_edited_is_no_conflict(box, root):
    run(box, "echo mine >> a.txt; echo new > new")
    box.fetch("b", uncommitted=True)
    sh(root, f"{THEIRS}; git merge -q --no-edit b; echo again | tee -a a.txt new")
    box.push(root, git=True)
    assert run(box, f"{WHERE}; cat a.txt new") == sh(root, f"{WHERE}; cat a.txt new")


def test_an_edit_since_the_boxs_commit_is_still_a_conflict(box, root):
    run(box, f"{MINE}; git update-index --assume-unchanged a.txt; echo hidden >> a.txt")
    box.fetch("b")
    sh(root, "git merge -q b; echo again >> a.txt")
    with pytest.raises(Conflict, match=r"a\.txt"):
        box.push(root, git=True)


@pytest.mark.parametrize("commit", ["true", "git add -A; git commit -qm More"], ids=["edits", "commits"])
def test_the_box_may_go_on_with_files_that_the_host_has_merged(box, root, commit):
    run(box, MINE)
    box.fetch("b")
    sh(root, "git merge -q b")
    run(box, f"echo more >> a.txt; rm new; {commit}")
    for _ in range(2):
        assert box.push(root, git=True, prune=True).kept == ["a.txt", "new"]
    changes = box.diff()
    assert (changes.added, changes.modified, changes.deleted) == ([], ["a.txt"], ["new"])
    assert b" mine\n+more\n" in changes.patch
    changes.apply()
    assert sh(root, "git status -s") == " M a.txt\n D new\n"


def test_the_box_may_go_on_with_files_that_it_has_merged_from_the_host(box, root):
    run(box, MINE)
    sh(root, THEIRS)
    box.push(root, git=True)
    run(box, "git merge -q --no-edit host; echo more | tee -a d/b.txt d/added")
    assert {"d/added", "d/b.txt"} <= set(box.push(root, git=True).kept)
    sh(root, "echo again >> d/b.txt")
    with pytest.raises(Conflict, match=r"^'d/b\.txt' changed"):
        box.push(root, git=True)


def test_the_box_follows_the_host_back_to_an_older_commit(box, root):
    for script in ("git rm -q a.txt; git commit -qm Delete", "git reset -q --hard HEAD~"):
        sh(root, script)
        box.push(root, git=True, prune=True)
        assert run(box, WHERE) == sh(root, WHERE)


def test_a_box_that_stays_on_its_commits_keeps_their_files_when_the_host_goes_back(box, root):
    run(box, MINE)
    box.fetch("b")
    for branch in ("b", "main"):
        sh(root, f"git checkout -q {branch}")
        report = box.push(root, git=True, prune=True)
        assert run(box, WHERE) == "## b\nMine\nSecond\nFirst\n"
    assert "Yours is 'host/main'" in report.refused[".git/HEAD"]


def test_prune_deletes_a_file_of_the_boxs_that_the_host_has_merged_and_moved(box, root):
    run(box, f"{MINE}; echo left > left")
    box.fetch("b")
    sh(root, "git merge -q b; git mv new newer; git commit -qm Move")
    assert box.push(root, git=True, prune=True).deleted == ["new"]
    assert run(box, "git status -s") == "?? left\n"


@pytest.mark.parametrize("pack", ["true", "git pack-refs --all"], ids=["loose", "packed"])
@pytest.mark.parametrize(("theirs", "ours"), [("fix", "fix/a/b"), ("fix/a", "fix")])
def test_branches_that_git_cannot_have_side_by_side(box, root, theirs, ours, pack):
    run(box, f"git checkout -qb {theirs}; {MINE}; {pack}")
    sh(root, f"git branch {ours}")
    assert f"'host/{ours}'" in box.push(root, git=True).refused[f".git/refs/heads/{ours}"]
    run(box, f"git commit -q --allow-empty -m More; git rev-parse host/{ours}")
    box.push(root, git=True, overwrite=True)
    look = f"git gc -q; git show -s --format=%s {ours} --branches='saved*' | sort"
    assert run(box, look) == "More\nSecond\n"


def test_a_rebase_in_the_box_is_not_disturbed(box, root):
    run(box, f"{MINE}; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~")
    sh(root, THEIRS)
    box.push(root, git=True)
    assert run(box, f"git rebase --continue >&2; {WHERE}") == "## main\nMine\nSecond\nFirst\n"


def test_another_branch_that_both_have_moved_stays_the_boxs(box, root):
    run(box, f"git checkout -qb side; {MINE}; git checkout -q main")
    sh(root, f"{THEIRS}; git branch side")
    assert list(box.push(root, git=True).refused) == [".git/refs/heads/side"]
    assert run(box, WHERE) == sh(root, WHERE)
    assert run(box, "git show -s --format=%s side host/side") == "Mine\nTheirs\n"


@pytest.mark.parametrize("start", ["true", "git checkout -q --detach"])
def test_an_overwrite_leaves_the_boxs_commits_on_a_branch(box, root, start):
    run(box, f"{start}; {MINE}")
    sh(root, THEIRS)
    box.push(root, git=True, overwrite=True, dry_run=True)
    assert run(box, "git branch --list 'saved*'") == ""
    said = str(box.push(root, git=True, overwrite=True, delete=True))
    assert run(box, WHERE) == sh(root, WHERE)
    (saved,) = box.fetch(dry_run=True).other_refs
    assert saved in said
    assert [commit.subject for commit in box.fetch("b", ref=saved).commits] == ["Mine"]


def test_commits_in_a_submodule_are_kept_too(box, tmp_path):
    root = make(tmp_path / "r", SUBMODULE)
    box.push(root, git=True)
    run(box, f"cd d/sub; {MINE}")
    sh(root / "d/sub", THEIRS)
    assert "d/sub/.git/HEAD" in box.push(root, git=True).refused
    assert run(box, "cd d/sub; git merge -q --no-edit host; cat new d/added") == "new\nadded\n"


@pytest.mark.parametrize(
    ("before", "after", "author"),
    [
        ("true", "true", "sandlot <sandlot@localhost>"),
        ("true", "git config --global user.name B", "B <sandlot@localhost>"),
        ("git config --global user.name C; git config --global user.email c@d", "true", "C <c@d>"),
        ("ln -s /proc/none ~/.gitconfig", "true", "sandlot <sandlot@localhost>"),
    ],
    ids=["none", "set later", "set before", "unwritable"],
)
def test_a_box_with_no_identity_can_commit(box, tmp_path, before, after, author):
    run(box, f"printf '[user]\\nuseConfigOnly\\n' > /etc/gitconfig; {before}")
    box.push(make(tmp_path / "r"), git=True)
    assert not box.diff()
    assert run(box, f"{after}; {MINE}; git log -1 --format='%an <%ae>'") == author + "\n"
