"""`box.fetch`: the box's commits arrive as a branch, in repositories as people really have them."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from sandlot import Conflict, InvalidArgument, Sandbox, SandlotError, Unsupported
from sandlot.transfer.host.tree import HostTree
from support.command_line import output, sandlot
from support.git_repositories import CLEAN, DIRTY, DIVERGE, POINTERS, SUBMODULE, make, sh, state_of

pytestmark = pytest.mark.usefixtures("git_home")

WORK = """set -e; echo fixed > fix.txt; git add --sparse fix.txt
git commit -qm 'Fix it' -m 'And why.' fix.txt
echo more >> fix.txt; git commit -qm 'Test it' --author='Ann <ann@example.com>' fix.txt"""
LOG = "git log -2 --format='%H %an %ae %B' "


@pytest.fixture
def root(box, tmp_path):
    root = make(tmp_path / "r")
    box.push(root, git=True)
    return root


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


@pytest.mark.parametrize(
    "start", ["", "rm -rf .git; git init -q --object-format=sha256"], ids=["sha256", "unborn"]
)
def test_sha256_and_an_unborn_branch(box, tmp_path, start):
    root = make(tmp_path / "r", start, "--object-format=sha256")
    box.push(root, git=True)
    assert box.fetch(dry_run=True).commit is None
    if start:
        assert box.fetch("first", uncommitted=True).changed == ["a.txt", "d/b.txt", "run.sh"]
    box.run(WORK).check()
    with pytest.raises(Conflict, match=r"checked out|exists"):
        box.fetch("main")
    assert box.fetch("b").warnings == []
    assert sh(root, "git fsck; " + LOG + "b") == box.run(LOG).stdout


@pytest.mark.parametrize(
    "since",
    [
        "git commit -q --allow-empty -m Later; git gc -q",
        "git commit -q --amend -m Again",
        "git commit -q --amend -m Again; git reflog expire --expire=now --all; git gc -q --prune=now",
        "rm -rf .git; git init -q",
    ],
    ids=["moved on", "rebased", "rebased and pruned", "began again"],
)
def test_a_host_that_has_changed_since_the_push(box, root, since):
    box.run(WORK).check()
    sh(root, since)
    report = box.fetch("b")
    assert (subjects(report), report.changed, report.warnings) == (["Fix it", "Test it"], ["fix.txt"], [])
    assert sh(root, "git fsck --no-dangling; git log --format=%s b") == "Test it\nFix it\nSecond\nFirst\n"


def test_a_shallow_clone_that_has_lost_the_pushed_commit_is_not_made_more_shallow(box, tmp_path):
    root = make(tmp_path / "r", CLEAN["shallow"])
    box.push(root, git=True)
    box.run(WORK).check()
    sh(tmp_path / "r", "git commit -q --allow-empty -m Third")
    sh(root, "git fetch -q --depth 1; git reset -q --hard origin/main; git reflog expire --expire=now --all")
    sh(root, "git gc -q --prune=now")
    before = state_of(root)
    with pytest.raises(SandlotError, match=r"not whole.*diff\(\) and apply"):
        box.fetch("b")
    assert state_of(root) == before


def test_old_history_that_fails_fsck_is_no_obstacle(box, tmp_path):
    script = """git update-ref HEAD $(git cat-file commit HEAD | sed 's/<.*>/nobody/' |
        git hash-object -w -t commit --literally --stdin)
    git cat-file tree HEAD:d | sed 's/^100644/0100644/' |
        git hash-object -w -t tree --literally --stdin > ../id
    tree=$(echo "040000 tree $(cat ../id)\td" | git mktree)
    git reset -q --hard $(git commit-tree -p HEAD -m Padded $tree)
    git rm -qr d; git commit -qm Gone; ! git fsck --strict"""
    root = make(tmp_path / "r", script)
    box.push(root, git=True)
    box.run("git reset -q --hard $(git commit-tree -p HEAD -m Back HEAD~:)").check()
    assert subjects(box.fetch("b")) == ["Back"]


@pytest.mark.slow
def test_a_long_history_is_not_sent_back_and_many_commits_are_packed_small(box, tmp_path):
    def commits(ref, start):
        """Import more commits than are ever named to a box, which each add to one file."""
        text = "commit %s\\ncommitter A <a@b> 1 +0000\\ndata 0\\n%bM 644 inline n\\ndata <<.\\n%s\\n.\\n"
        return f"""from="from $(git rev-parse HEAD)\\n"; lines=$(seq {start} 2000)
        for n in $(seq 1100); do printf '{text}' {ref} "$from" "$lines $n"; from=; done |
            git fast-import --quiet"""

    script = (
        "; git rev-list old | sed 's|.*|create refs/tags/v& &|' | git update-ref --stdin; git merge -q old"
    )
    root = make(tmp_path / "r", commits("refs/heads/old", 1) + script + "; git gc -q")
    box.push(root, git=True)
    box.run(commits("refs/heads/new", 2)).check()
    before = set(root.glob(".git/objects/pack/*.pack"))
    assert len(box.fetch("b", ref="new", max_files=3300).commits) == 1100
    (pack,) = set(root.glob(".git/objects/pack/*.pack")) - before
    assert pack.stat().st_size < 1 << 20


def test_merges_and_rewritten_history(box, tmp_path):
    root = make(
        tmp_path / "r", DIVERGE + "git checkout -q side; echo x > .envrc; git add .; git commit -qm Env"
    )
    sh(root, "git checkout -q main")
    box.push(root, git=True)
    box.run("git commit -q --amend -m Reworded; git merge -q -X theirs -m Merged side").check()
    report = box.fetch("b")
    assert (subjects(report), report.flagged) == (["Reworded", "Merged"], [".envrc"])
    assert sh(root, "git log --graph --format=%H b") == box.run("git log --graph --format=%H").stdout


def test_a_branch_is_only_moved_forward_by_the_box_that_made_it(box, root):
    box.run(WORK).check()
    sh(root, "git branch mine")
    first = box.fetch("agent/fix")
    for name in ("mine", "main", "agent", "agent/fix/more"):
        with pytest.raises(Conflict, match="Choose another name"):
            box.fetch(name)
    assert str(box.fetch("agent/fix")) == f"No new commits. The branch 'agent/fix' is at {first.commit:.10}."
    box.run("git commit -q --allow-empty -m Third").check()
    with box.fork(1) as (fork,), pytest.raises(Conflict, match="exists already"):
        fork.fetch("agent/fix")
    for use in ("true", "git checkout -q --detach; git checkout -q -; git bisect start HEAD main"):
        sh(root, f"git worktree add -q ../other agent/fix; cd ../other; {use}")
        with pytest.raises(Conflict, match="checked out"):
            box.fetch("agent/fix")
        sh(root, "git worktree remove -f ../other")
    assert subjects(box.fetch("agent/fix")) == ["Third"]
    box.run("git commit -q --amend --allow-empty -m Amended").check()
    with pytest.raises(Conflict, match="amend"):
        box.fetch("agent/fix")
    sh(root, "git branch -f agent/fix agent/fix~")
    with pytest.raises(Conflict, match="exists already"):
        box.fetch("agent/fix")


def test_arguments_that_are_wrong(box, root):
    box.run(WORK).check()
    before = state_of(root)
    for name in (
        None,
        "",
        "-x",
        "HEAD",
        "a..b",
        "a b",
        "@{-1}",
        "../../x",
        "refs/heads/x",
        "x.lock",
        3,
        "a\0",
    ):
        with pytest.raises(InvalidArgument, match="branch"):
            box.fetch(name)
    for ref in ("", "--all", "^HEAD", "absent", "HEAD:", "HEAD~..HEAD", "$(touch x)"):
        with pytest.raises(InvalidArgument, match="names no commit"):
            box.fetch("b", ref=ref)
    with pytest.raises(InvalidArgument, match="belongs on the box's HEAD"):
        box.fetch("b", ref="HEAD~", uncommitted=True)
    with pytest.raises(InvalidArgument, match="No folder was pushed to 'd'"):
        box.fetch("b", remote="d")
    assert state_of(root) == before


def test_work_on_other_refs_is_named_and_can_be_fetched(box, root):
    box.run(f"git checkout -qb side; {WORK}; git checkout -q main; echo x >> a.txt; git stash -q").check()
    with pytest.raises(Conflict, match=r"no new commits.*'side', 'stash'"):
        box.fetch("b")
    assert box.fetch("b", ref="side").other_refs == ["stash"]
    assert box.fetch("c", ref="stash").changed == ["a.txt"]
    box.run("git checkout -q --detach; git commit -q --allow-empty -m Loose").check()
    assert box.fetch(ref="side", dry_run=True).other_refs == ["HEAD"]


def test_uncommitted_work_becomes_a_last_commit_and_the_box_stays_as_it_is(box, tmp_path):
    root = make(tmp_path / "r", "echo wip >> a.txt; echo '*.log' > .gitignore; echo A=1 > .env")
    box.push(root, git=True, include=".env")
    assert box.fetch(dry_run=True).uncommitted == []
    script = """echo staged > new; git add new; echo later >> new; rm run.sh; echo > x.log; touch a.txt
    echo x > ':(odd) *name'; echo B=1 > d/.env; git init -q nested"""
    box.run(script).check()
    with pytest.raises(Conflict, match="pass uncommitted=True"):
        box.fetch("b")
    look = "find . -type f -exec cksum {} + | sort; ls -A /tmp"
    before = box.run(look).stdout
    report = box.fetch("b", uncommitted=True)
    assert box.run(look).stdout == before
    assert report.changed == [".gitignore", ":(odd) *name", "a.txt", "new", "run.sh"]
    assert report.uncommitted == ["d/.env", "nested/"]
    assert sh(root, "git show b:new") == "staged\nlater\n"
    assert box.fetch(uncommitted=True, dry_run=True).commits == []


WITHHELD = CLEAN["committed secrets"] + "; echo changed >> .env"


@pytest.mark.parametrize(
    "script",
    [
        "git add -A; git commit -qm All",
        "git stash -qu; git stash pop -q; git reset -q --hard; git add -A; git commit -qam All",
        "git rm -rq --cached .; git add -A; git commit -qm All",
        "git read-tree HEAD",
        "rm .git/index",
    ],
    ids=["add", "stash and reset", "add anew", "new index", "no index"],
)
def test_files_that_the_push_left_out_do_not_arrive_as_deleted(box, tmp_path, script):
    root = make(tmp_path / "r", WITHHELD)
    box.push(root, git=True, exclude="run.sh")
    box.run(f"set -e; echo x > new; {script}").check()
    assert ".env" not in box.fetch(dry_run=True).uncommitted
    assert box.fetch("b", uncommitted=True).warnings == []
    assert sh(root, "git fsck; git diff --name-status HEAD b") == "A\tnew\n"
    assert box.fetch(uncommitted=True, dry_run=True).commits == []


def test_a_commit_that_deletes_a_file_that_the_push_left_out_arrives_as_it_is(box, tmp_path):
    box.push(make(tmp_path / "r", WITHHELD), git=True)
    for script in ("git update-index --force-remove .env", "echo .env > .gitignore; git add .gitignore"):
        head = box.run(f"{script}; git commit -qm Untrack; git rev-parse HEAD").check().stdout.strip()
        report = box.fetch("b")
        assert report.commit == head
        assert report.warnings == ["These commits delete files that the push left out: '.env'"]


@pytest.mark.parametrize(
    ("script", "left"),
    [
        (
            "touch x; echo x >> a.txt; git add .; git commit -qm X; rm x; git checkout HEAD^ a.txt",
            ["a.txt", "x"],
        ),
        ("git rm --cached a.txt run.sh; git commit -qm X; echo '*' > .gitignore; echo x >> a.txt", ["a.txt"]),
    ],
    ids=["taken back", "now ignored"],
)
def test_edits_since_a_commit_count_as_uncommitted(box, root, script, left):
    box.run(f"set -e; {script}").check()
    assert box.fetch("b").uncommitted == left


def test_a_file_that_the_host_cannot_read_is_not_deleted_either(box, tmp_path, monkeypatch):
    def denied(self, path, opener=HostTree.open):
        if path == b"a.txt":
            raise PermissionError
        return opener(self, path)

    monkeypatch.setattr(HostTree, "open", denied)
    assert "Permission denied" in box.push(make(tmp_path / "r"), git=True).refused["a.txt"]
    assert box.run("git status -s").stdout == ""


def test_a_filtered_file_keeps_its_pointer_and_an_edited_one_gets_a_warning(box, tmp_path):
    root = make(tmp_path / "r", POINTERS)
    box.push(root, git=True)
    box.run("git mv 'my model.bin' m.bin; echo more >> d/other.bin; git commit -qam Edit").check()
    (warning,) = box.fetch("b").warnings
    assert warning.endswith(": 'd/other.bin'")
    assert sh(root, "git show b:m.bin") == sh(root, "git show 'HEAD:my model.bin'")


def test_a_submodules_commits_go_to_the_submodule(box, tmp_path):
    root = make(tmp_path / "r", SUBMODULE)
    box.push(root, git=True)
    box.run(f"cd d/sub; {WORK}; echo x > left; cd ../..; git commit -qam Bump").check()
    report = box.fetch("b", uncommitted=True)
    assert (subjects(report), report.uncommitted) == (["Bump"], ["d/sub"])
    assert report.warnings[0].endswith("remote: 'd/sub'")
    assert box.fetch("b", remote="d/sub").uncommitted == ["left"]
    assert (
        sh(root, "git checkout -q b; git submodule -q update --no-fetch; cat d/sub/fix.txt")
        == "fixed\nmore\n"
    )


def test_a_repository_that_the_box_began_anew(box, root):
    box.run("rm -rf .git").check()
    with pytest.raises(Conflict, match="no longer a repository"):
        box.fetch("b")
    box.run("git init -q; git add .; git commit -qm Anew").check()
    report = box.fetch("b")
    assert subjects(report) == ["Anew"]
    assert "share no history" in str(report)
    box.run("rm -rf .git; git init -q --object-format=sha256; git add .; git commit -qm Other").check()
    with pytest.raises(Conflict, match="another hash"):
        box.fetch("c")


def test_folders_without_a_history(box, tmp_path):
    with pytest.raises(InvalidArgument, match="No folder has been pushed"):
        box.fetch("b")
    root = make(tmp_path / "r")
    box.push(root, "plain")
    with pytest.raises(InvalidArgument, match="without git=True"):
        box.fetch("b")
    box.push(root / "d", "part")
    with pytest.raises(InvalidArgument, match="only a part of the repository"):
        box.fetch("b", remote="part")
    box.push(root, "/srv/my project", git=True)
    box.run(WORK, cwd="/srv/my project").check()
    assert len(box.fetch("b").commits) == 2
    shutil.rmtree(root)
    with pytest.raises(Conflict, match="moved or deleted"):
        box.fetch("c")


@pytest.mark.parametrize("provider", ["bubblewrap", "simulated"])
def test_a_box_without_git(sandlot_create, tmp_path, provider):
    box = sandlot_create(provider)
    box.run("rm -f /usr/bin/git" if provider == "bubblewrap" else "true").check()
    root = make(tmp_path / "r")
    box.push(root, git=True)
    sh(root, "echo x >> a.txt; git commit -qam Third")
    assert "a.txt" in box.push(root, git=True).copied
    with pytest.raises(Unsupported, match="has no git"):
        box.fetch("b")


@pytest.mark.parametrize(
    "options", [{"provider": "subprocess"}, {"user": "nobody"}], ids=["subprocess", "user"]
)
def test_other_boxes_can_commit_and_be_fetched_from(sandlot_create, tmp_path, options):
    box = sandlot_create(**{"provider": "bubblewrap"} | options)
    box.push(make(tmp_path / "r"), git=True)
    box.run(WORK + "; echo x > left").check()
    assert len(box.fetch("b", uncommitted=True).commits) == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can write to another user's repository.")
def test_root_leaves_nothing_of_its_own_in_another_users_repository(box):
    with tempfile.TemporaryDirectory() as folder:
        root = make(Path(folder, "r"))
        sh(folder, "chown -R 1234:1234 .")
        box.push(root, git=True)
        box.run(WORK).check()
        box.fetch("agent/fix")
        assert sh(root, "find . ! -user 1234; ls .git/refs/heads/agent") == "fix\n"


@pytest.mark.slow
def test_the_command_on_a_stopped_box_and_on_a_snapshot(own_state, tmp_path):
    root = make(tmp_path / "r")
    box = Sandbox.create("bubblewrap", keep=True, push={"local": root, "git": True})
    try:
        box.run(WORK).check()
        box.snapshot(name="two")
        box.run("echo x > left").check()
        box.stop()
        assert b"--branch" in sandlot("fetch", box.id).stderr
        assert output("fetch", box.id, "--dry-run").startswith("Would fetch 2 commits:")
        assert output("fetch", "two", "-b", "b").startswith("Fetched 2 commits to the branch 'b':")
        assert output("fetch", box.id, "-b", "c", "--uncommitted").startswith("Fetched 1 commit to")
        assert sh(root, "git diff --name-only b c") == "left\n"
    finally:
        Sandbox.remove(box.id)
