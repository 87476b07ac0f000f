"""`diff(since=...)` and `apply(to=...)`: merging a fork into its parent."""

import asyncio
import errno
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot import AsyncSandbox, Conflict, InvalidArgument, Sandbox, SandlotError, Snapshot, TooLarge
from sandlot.transfer.box.channel import TransferChannel
from sandlot.transfer.merge import MergeOperation
from support import trees
from support.command_line import complaint, output

FILES = {
    "a.txt": "one\ntwo\n",
    "gone": "x\n",
    "old-name": "moved\n" * 9,
    "run.sh": "true\n",
    "link": "-> a.txt",
    "was-file": "f\n",
    "was-folder/inner/x": "x\n",
    "data.bin": b"\0\1\2",
    "empty/": "",
    ".gitignore": "build/\n*.log\n",
}
EVERY_KIND = r"""
    echo three >> a.txt; rm gone; mv old-name new-name; chmod +x run.sh; ln -sfn run.sh link
    rm was-file; mkdir was-file; echo y > was-file/y; rm -r was-folder; echo f > was-folder
    head -c 3000000 /dev/urandom > data.bin; rmdir empty; mkdir -p new/empty; echo n > $'new/\e\xff'
"""
COMMIT = "git add -A && git -c user.name=A -c user.email=a@example.com commit -qm"


def run(box, script):
    result = box.run(f"set -e\n{script}")
    assert result.ok, result.output
    return result.stdout


def tree(box):
    listing = "find . -name .git -prune -o -printf '%p %M %l\\n' -type f -exec md5sum {} ';'"
    return run(box, f"{listing} | sort | cat -v")


def kinds(changes):
    return changes.added, changes.modified, changes.deleted


@pytest.fixture
def project(tmp_path):
    return trees.write(tmp_path / "project", FILES)


@pytest.fixture
def pair(box, project):
    box.push(project)
    with box.fork(1) as (fork,):
        yield box, fork


@pytest.fixture
def repository(box, project, git_home):
    trees.git(project, "init", "-qb", "main")
    trees.git(project, "add", "-A")
    trees.git(project, "commit", "-qm", "First")
    box.push(project, git=True)
    return box


def test_every_kind_of_change_reaches_the_parent_and_then_the_host(box, project, tmp_path):
    box.push(project)
    run(box, "echo before > before")
    with box.fork(1) as (fork,):
        run(fork, EVERY_KIND)
        changes, wanted = fork.diff(since="fork"), tree(fork)
    assert changes.modified == ["a.txt", "data.bin", "link", "run.sh"]
    assert changes.deleted == ["gone", "old-name", "was-file", "was-folder/inner/x"]
    assert changes.added == ["new-name", "new/\x1b\udcff", "was-file/y", "was-folder"]
    assert b" two\n+three\n" in changes.patch
    report = changes.apply(to=box)
    assert tree(box) == wanted
    assert (report.copied, report.deleted) == (sorted(changes.added + changes.modified), changes.deleted)
    assert (report.box, report.refused) == (box.id, {})
    again = changes.apply(to=box)
    assert (again.copied, again.deleted, again.unchanged) == ([], [], 12)
    box.diff().apply()
    box.pull(".", tmp_path / "pulled")
    assert trees.read(project) == trees.read(tmp_path / "pulled")
    patched = trees.write(tmp_path / "patched", FILES)
    trees.git(patched, "apply", stdin=changes.patch)
    assert (patched / "data.bin").read_bytes() == (project / "data.bin").read_bytes()


@pytest.mark.parametrize("provider", ["bubblewrap", "simulated"])
def test_a_folder_that_was_never_pushed(sandlot_create, provider):
    box = sandlot_create(provider)
    run(box, "echo 1 > a; echo 1 > b; echo 1 > same")
    with box.fork(2) as (fork, idle):
        run(fork, "echo 2 > a; rm b; mkdir d; echo 3 > d/c")
        run(box, "echo parent > own")
        changes = fork.diff(since="fork")
        assert not idle.diff(since="fork")
        assert kinds(fork.diff("d", since="fork")) == (["c"], [], [])
        with pytest.raises(FileNotFoundError):
            fork.diff("nowhere", since="fork")
    assert (kinds(changes), changes.remote, changes.since) == ((["d/c"], ["a"], ["b"]), ".", "fork")
    changes.apply(to=box)
    assert run(box, "ls; cat a d/c").split() == ["a", "d", "own", "same", "2", "3"]


@pytest.mark.parametrize(("provider", "store"), [("bubblewrap", "layers"), ("simulated", "simulated")])
def test_the_fork_point_lasts_as_long_as_the_fork_and_no_longer(own_state, provider, store):
    with Sandbox.create(provider) as box:
        blank = box.snapshot()
        run(box, "echo 1 > a")
        (child,) = box.fork(1)
        run(child, "echo 2 > b")
        (grandchild,) = child.fork(1)
        (successor,) = child.fork(1, fork_point=child.id)
    with child:
        assert kinds(child.diff(since="fork")) == (["b"], [], [])
    with successor:
        assert kinds(successor.diff(since="fork")) == (["b"], [], [])
    with grandchild:
        assert not grandchild.diff(since="fork")
        grandchild.rollback(blank)
        blank.delete()
        assert kinds(grandchild.diff(since="fork")) == ([], [], ["a", "b"])
        assert (Snapshot.list(), [each.id for each in Sandbox.list()]) == ([], [grandchild.id])
    assert not list((own_state / store).iterdir())


def test_a_fork_reads_no_files(box, monkeypatch):
    run(box, "echo 1 > a")
    monkeypatch.setattr(TransferChannel, "connect", None)
    with box.fork(1) as (fork,):
        assert fork.files.read("a") == b"1\n"


def test_since_a_snapshot(box, project):
    box.push(project, "app")
    snapshot = box.snapshot(name="before-the-edit")
    run(box, "echo three >> app/a.txt; touch app/gone; echo 1 > outside")
    for since in (snapshot, snapshot.id, snapshot.name):
        changes = box.diff(since=since)
        assert (kinds(changes), changes.remote, changes.since) == (([], ["a.txt"], []), "app", snapshot.id)
    assert kinds(box.diff(".", since=snapshot)) == (["outside"], ["app/a.txt"], [])
    with pytest.raises(TooLarge):
        box.diff(since=snapshot, max_size=3)
    snapshot.delete()


def test_wrong_arguments_change_nothing(pair, project, sandlot_create):
    box, fork = pair
    run(fork, "echo three >> a.txt")
    changes, before = fork.diff(since="fork"), trees.read(project)
    foreign = sandlot_create("simulated").snapshot()
    for call, message in [
        (changes.apply, "only be applied to a box"),
        (lambda: changes.apply(to=box.id), "must be a Sandbox"),
        (lambda: changes.apply("gone", to=box), "no change at"),
        (lambda: box.diff(since="fork"), "not a fork"),
        (lambda: box.fork(1, fork_point=box.id), "not a fork"),
        (lambda: box.diff(since="frok"), "Unknown snapshot"),
        (lambda: box.diff(since=3), "must be a Snapshot"),
        (lambda: box.diff(since=foreign), "of a simulated box"),
        (lambda: changes.apply(to=box).undo(), "no undo"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    foreign.delete()
    assert trees.read(project) == before


def test_a_conflict_writes_nothing(pair):
    box, fork = pair
    run(fork, EVERY_KIND)
    changes, start = fork.diff(since="fork"), box.snapshot()
    for meanwhile, path in {
        "echo ONE > a.txt": "a.txt",
        "sed -i s/one/ONE/ a.txt": "a.txt",
        "rm a.txt": "a.txt",
        "chmod 600 a.txt": "a.txt",
        "rm a.txt; mkfifo a.txt": "a.txt",
        "echo edited > gone": "gone",
        "echo edited > old-name": "old-name",
        "echo mine > new-name": "new-name",
        "ln -sfn gone link": "link",
        "touch was-folder/inner/mine": "was-folder/inner/mine",
        "ln -s /tmp new": "new",
    }.items():
        run(box, meanwhile)
        before = tree(box)
        with pytest.raises(Conflict, match=f"'{path}'"):
            changes.apply(to=box)
        assert tree(box) == before
        box.rollback(start)
    start.delete()


def test_chosen_paths_and_folders_that_the_parent_has_changed(pair):
    box, fork = pair
    run(
        fork,
        "echo 1 > a.txt; echo 1 > was-folder/inner/new; echo 1 > empty/new; mkdir -m 700 d; echo 1 > d/e",
    )
    run(box, "echo mine > a.txt; rm -r was-folder; rmdir empty; ln -s /tmp empty")
    changes = fork.diff(since="fork")
    with pytest.raises(Conflict, match=r"'empty'.* in the way"):
        changes.apply("empty", to=box)
    assert changes.apply(["was-folder", "d/e"], to=box).copied == ["d/e", "was-folder/inner/new"]
    assert run(box, "cat a.txt; ls was-folder/inner; stat -c %a d").split() == ["mine", "new", "700"]


def test_a_full_disk_leaves_the_box_as_it_was(sandlot_create, project):
    box = sandlot_create(disk="16MiB")
    box.push(project)
    with box.fork(1) as (fork,):
        run(fork, f"{EVERY_KIND}\nhead -c 9000000 /dev/urandom > zz")
        changes = fork.diff(since="fork")
    run(box, "head -c 9000000 /dev/urandom > /root/ballast")
    before = tree(box)
    with pytest.raises(OSError, match="space") as raised:
        changes.apply(to=box)
    assert (raised.value.errno, tree(box)) == (errno.ENOSPC, before)


def test_a_writer_that_dies_leaves_the_box_as_it_was(pair, monkeypatch):
    box, fork = pair
    run(fork, EVERY_KIND)
    changes, before, write = fork.diff(since="fork"), tree(box), MergeOperation._write

    def write_half(self, wanted, times):
        monkeypatch.undo()
        write(self, dict(sorted(wanted.items())[:6]), times)
        assert tree(box) != before
        self._box._wait(self._box._running.kill())
        write(self, wanted, times)

    monkeypatch.setattr(MergeOperation, "_write", write_half)
    with pytest.raises(SandlotError, match="ended early"):
        changes.apply(to=box)
    assert tree(box) == before


def test_of_forks_that_are_merged_at_once_one_wins_whole(box):
    def merge(changes):
        try:
            return changes.apply(to=box).copied
        except Conflict:
            return None

    with box.fork(3) as forks:
        for number, fork in enumerate(forks):
            run(fork, f"for name in a b c; do echo {number} > $name; done")
        with ThreadPoolExecutor() as pool:
            copied = list(pool.map(merge, [fork.diff(since="fork") for fork in forks]))
    assert run(box, "cat a b c").split() == [str(copied.index(["a", "b", "c"]))] * 3
    assert copied.count(None) == 2


def test_ignored_paths_are_named_only_if_they_have_changed(box, project):
    box.push(trees.write(project, {"sent.log": "1\n"}), include="sent.log")
    run(
        box,
        "mkdir build __pycache__; echo 1 | tee build/x same.log edited.log deleted.log",
    )
    with box.fork(1) as (fork,):
        run(fork, "echo 2 | tee -a edited.log sent.log > __pycache__/a.pyc; rm deleted.log; mkfifo pipe")
        changes = fork.diff(since="fork")
        assert (kinds(changes), list(changes.refused)) == (([], ["sent.log"], []), ["pipe"])
        assert changes.ignored == ["__pycache__/", "deleted.log", "edited.log"]
        assert "'deleted.log', 'edited.log'" in str(changes.apply(to=box))
        # What is no longer ignored is not new, and a move to an ignored path is no deletion.
        run(fork, "echo build/ > .gitignore; mv old-name build/")
        changes = fork.diff(since="fork")
    assert changes.added == ["build/old-name"]
    assert changes.modified == [".gitignore", "edited.log", "sent.log"]
    assert (changes.deleted, "deleted.log" in changes.ignored) == (["old-name"], True)


def test_the_guards_for_the_host_still_hold_after_a_merge(pair):
    box, fork = pair
    run(fork, "echo evil > .envrc; ln -s /etc/passwd out")
    assert fork.diff(since="fork").apply(to=box).copied == [".envrc", "out"]
    report = box.diff().apply()
    assert (report.copied, report.flagged, list(report.refused)) == ([], [".envrc"], ["out"])


def test_a_diff_against_the_host_goes_into_a_box_too(repository):
    with repository.fork(1) as (fork,):
        run(fork, "echo three >> a.txt")
        report = fork.diff().apply(to=repository)
    assert (report.copied, list(report.refused)) == (["a.txt"], [".git"])
    assert repository.diff().modified == ["a.txt"]


def test_commits_fast_forward_the_parent_or_get_a_branch(repository):
    box = repository
    with box.fork(2) as (first, second):
        run(
            first, f"git checkout -qb fix; echo 1 > x; {COMMIT} One; echo 2 > x; {COMMIT} Two; echo 3 > loose"
        )
        run(second, f"echo 1 > y; {COMMIT} Other; git tag v1; git init -q vendor; echo 1 > vendor/z")
        one, other = first.diff(since="fork"), second.diff(since="fork")
    assert [commit.subject for commit in one.commits] == ["One", "Two"]
    assert (one.added, one.refused) == (["loose", "x"], {})
    run(box, "echo staged > gone; git add gone")
    partial = one.apply("loose", to=box)
    assert (partial.branches, list(partial.refused)) == ([], [".git"])
    assert one.apply(to=box).branches == one.apply(to=box).branches == ["main"]
    assert run(box, "git log --format=%s; git status -s") == "Two\nOne\nFirst\nM  gone\n?? loose\n"
    assert list(map(vars, box.fetch("best").commits)) == list(map(vars, one.commits))
    report = other.apply(to=box)
    assert (report.copied, list(report.refused)) == (["vendor/z", "y"], [".git/refs/tags/v1", "vendor/.git"])
    (branch,) = report.branches
    assert branch in str(report)
    assert run(box, f"git fsck --strict; git log --format=%s {branch}; git log -1 --format=%s").split() == [
        *("Other", "First", "Two")
    ]


def test_commits_on_a_side_branch_and_in_a_box_that_cannot_take_them(repository, sandlot_create):
    with repository.fork(1) as (fork,):
        run(fork, f"git checkout -qb idea; echo 1 > x; {COMMIT} Idea; git checkout -q main")
        changes = fork.diff(since="fork")
    assert changes
    assert kinds(changes) == ([], [], [])
    (branch,) = changes.apply(to=repository).branches
    assert run(repository, f"git show {branch}:x; git branch --show-current").split() == ["1", "main"]
    assert "did not take its commits" in changes.apply(to=sandlot_create()).refused[".git"]


def test_a_forks_git_settings_stay_out_of_the_parent(repository):
    with repository.fork(1) as (fork,):
        run(fork, "git config core.pager evil; echo evil > .git/hooks/pre-commit; git status; git gc -q")
        report = fork.diff(since="fork").apply(to=repository)
    assert list(report.refused) == [".git/config", ".git/hooks/pre-commit"]
    assert "evil" not in run(repository, "cat .git/config; find .git/hooks -type f -exec cat {} +")


def test_async_boxes():
    async def main():
        async with await AsyncSandbox.create() as box, await box.fork(1) as (fork,):
            await fork.files.write("a", "1")
            (await fork.diff(since="fork")).apply(to=box)
            return await box.files.read("a")

    assert asyncio.run(main()) == b"1"


@pytest.mark.slow
def test_the_command_line_on_kept_boxes_that_were_restarted(kept_state, project):
    with Sandbox.create(keep=True, name="parent", push=project) as box:
        run(box, "echo 1 > before")
        snapshot = box.snapshot(name="start")
        (fork,) = box.fork(1, keep=True)
        run(fork, "echo three >> a.txt")
        fork.stop()
        box.stop()
    assert "Name a box with --to" in complaint("apply", fork.id, "--since", "fork")
    assert output("diff", fork.id, "--name-status") == "M\ta.txt\nA\tbefore"
    assert "without --since" in complaint("apply", fork.id, "--to", "parent")
    assert "+three" in output("diff", fork.id, "--since", "fork")
    with Sandbox.attach(fork.id) as fork:
        run(fork, "echo unseen > late")
    assert "'late'" in complaint("apply", fork.id, "--to", "parent")
    assert json.loads(output("apply", fork.id, "a.txt", "--to", "parent", "--json"))["copied"] == ["a.txt"]
    assert output("diff", "parent", "--since", "start", "--name-status") == "M\ta.txt"
    assert "with --since" in complaint("apply", "parent")
    assert trees.contents(project)["a.txt"] == FILES["a.txt"]
    snapshot.delete()
