"""Undo of apply and pull, and the store of what they replaced."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import time

import pytest

import sandlot
from sandlot import AsyncSandbox, Conflict, InvalidArgument
from sandlot.transfer.baselines.content_pack import ContentPack
from sandlot.transfer.host import backup
from sandlot.transfer.host.tree import HostTree
from support import trees
from support.command_line import complaint, output

FILES = {"a": "one\n", "d/b": "two\n", "e/c": b"\0three", "f": "four\n", "empty/": "", "l": "-> /etc/hosts"}
WORK = "echo box > a; rm -r d e f empty l; mkdir -p f new/deep; echo box | tee e f/g new/deep/h; ln -s a l"
DAY = 86400 * 10**9


@pytest.fixture
def home(tmp_path, own_state):
    home = trees.write(tmp_path / "home", FILES)
    (home / "a").chmod(0o600)
    (home / "d").chmod(0o750)
    return home


@pytest.fixture
def box(home, sandlot_create):
    box = sandlot_create("bubblewrap")
    box.push(home)
    return box


def test_an_apply_is_undone_after_the_box_has_gone_and_can_be_redone(box, home):
    before = trees.read(home)
    box.run(WORK).check()
    report = pickle.loads(pickle.dumps(box.diff().apply()))
    after = trees.read(home)
    box.close()
    planned = report.undo(dry_run=True)
    assert trees.read(home) == after
    undone = report.undo()
    assert trees.read(home) == before
    assert undone.copied == planned.copied == ["a", "d/b", "e/c", "f", "l"]
    assert undone.deleted == planned.deleted == ["e", "f/g", "new/deep/h"]
    with pytest.raises(Conflict, match="undone already"):
        report.undo()
    undone.undo()
    assert trees.read(home) == after


def test_after_an_undo_the_changes_are_in_the_diff_again(box, home):
    box.run(WORK).check()
    changes = box.diff()
    report = changes.apply()
    after = trees.read(home)
    with box.fork(1) as (fork,):
        report.undo()
        assert fork.diff().patch == changes.patch
    assert box.push(home).copied == []
    assert box.diff().patch == changes.patch
    box.diff().apply()
    assert trees.read(home) == after
    assert not box.diff()


def test_the_same_changes_can_be_applied_again(box, home):
    box.run(WORK).check()
    changes = box.diff()
    changes.apply().undo()
    again = changes.apply()
    assert not box.diff()
    again.undo()
    assert box.diff().patch == changes.patch


def test_the_command_goes_back_one_transfer_at_a_time_in_its_own_folder(box, home, tmp_path):
    states = []
    for number in range(2):
        states.append(trees.read(home))
        box.run(f"echo {number} | tee a d/b").check()
        box.diff().apply()
    box.pull("a", tmp_path / "elsewhere/a")
    assert "Would restore 2" in output("undo", "--dry-run", cwd=home)
    assert output("undo", cwd=home / "d").splitlines()[:2] == ["restore\ta", "restore\td/b"]
    assert trees.read(home) == states[1]
    assert json.loads(output("undo", home, "--json"))["copied"] == ["a", "d/b"]
    assert trees.read(home) == states[0]
    assert b"-one\n+1\n" in box.diff().patch
    assert "no apply or pull to undo" in complaint("undo", home)
    output("undo", "--redo", cwd=home)
    assert trees.read(home) == states[1]
    assert (tmp_path / "elsewhere/a").exists()


@pytest.mark.parametrize("mine", ["a", "d/b", "d", "new/deep/h", "f/mine"])
def test_an_edit_since_is_a_conflict_and_nothing_is_undone(box, home, mine):
    box.run(WORK).check()
    report = box.diff().apply()
    before = trees.read(trees.write(home, {mine: "own\n"}))
    with pytest.raises(Conflict, match=f"'{mine}'"):
        report.undo()
    assert trees.read(home) == before


def test_an_edit_that_an_undo_overwrites_is_kept_in_turn(box, home):
    box.run("echo box > a").check()
    report = box.diff().apply()
    (home / "a").write_text("own\n")
    undone = report.undo(overwrite=True)
    assert (home / "a").read_text() == "one\n"
    undone.undo()
    assert (home / "a").read_text() == "own\n"


def test_a_new_folder_stays_while_it_holds_a_file_of_the_users(box, home):
    box.run("mkdir new; touch new/theirs").check()
    report = box.diff().apply()
    trees.write(home, {"new/mine": "own"})
    report.undo()
    assert trees.contents(home / "new") == {"mine": "own"}


def test_a_pull_is_undone_with_the_folders_that_it_made(box, home, tmp_path):
    before = trees.read(home)
    box.run("echo box > a; rm f; mkdir -p f/g; touch f/g/h").check()
    box.pull(".", home, overwrite=True).undo()
    assert trees.read(home) == before
    undone = box.pull("f", tmp_path / "not/there").undo()
    assert not (tmp_path / "not").exists()
    undone.undo()
    assert trees.contents(tmp_path / "not") == {"there/g/h": ""}


def test_a_large_file_is_recognised_and_put_back(box, home):
    mine = os.urandom(20 << 20)
    (home / "large").write_bytes(mine)
    box.run("head -c 20M /dev/urandom > large").check()
    box.pull("large", home, overwrite=True).undo()
    assert (home / "large").read_bytes() == mine


def test_a_pulled_file_that_was_put_back_is_still_a_pulls_to_replace(box, tmp_path):
    box.pull("a", tmp_path)
    box.run("echo box > a").check()
    box.pull("a", tmp_path).undo()
    assert (tmp_path / "a").read_text() == "one\n"
    assert box.pull("a", tmp_path).copied == ["a"]


def test_an_async_pull_has_the_same_undo(home):
    async def pull():
        async with await AsyncSandbox.create("bubblewrap") as box:
            await box.files.write("a", "box\n")
            return await box.pull("a", home, overwrite=True)

    assert sandlot.run_sync(pull()).undo().copied == ["a"]
    assert (home / "a").read_text() == "one\n"


def test_only_what_wrote_to_the_host_has_an_undo(box, home):
    for report in (box.push(home), box.pull("a", home, dry_run=True)):
        with pytest.raises(InvalidArgument, match="no undo"):
            report.undo()
    assert box.diff().apply().undo().copied == []
    assert backup.backups() == []


KILLED = """
import os, sys
from sandlot import Sandbox
from sandlot.transfer.host.tree import HostTree

box, home, op, step = Sandbox.attach(sys.argv[1]), *sys.argv[2:]
real, calls = getattr(HostTree, step), []

def killed(*arguments, **options):
    calls.append(arguments)
    if len(calls) == 2:
        os.kill(os.getpid(), 9)
    return real(*arguments, **options)

setattr(HostTree, step, killed)
box.diff().apply() if op == "apply" else box.pull(".", home, overwrite=True)
"""


def kill(box, home, op, step):
    done = subprocess.run([sys.executable, "-c", KILLED, box.id, home, op, step], check=False)
    assert done.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("op", "step"), [("apply", "stage"), ("apply", "remove"), ("apply", "install"), ("pull", "install")]
)
def test_a_transfer_that_was_killed_is_undone(box, home, op, step):
    before = trees.read(home)
    box.run(WORK).check()
    patch = box.diff().patch
    kill(box, home, op, step)
    assert trees.read(home) != before
    output("undo", cwd=home)
    assert trees.read(home) == before
    assert box.diff().patch == patch


def test_an_apply_that_was_killed_and_then_finished_is_undone_in_two_steps(box, home):
    before = trees.read(home)
    box.run(WORK).check()
    patch = box.diff().patch
    kill(box, home, "apply", "install")
    box.diff().apply().undo()
    output("undo", cwd=home)
    assert trees.read(home) == before
    assert box.diff().patch == patch


@pytest.mark.parametrize("step", ["stage", "remove", "install"])
def test_an_interrupted_undo_can_be_repeated(box, home, monkeypatch, step):
    before = trees.read(home)
    box.run(WORK).check()
    report, real, calls = box.diff().apply(), getattr(HostTree, step), []

    def interrupted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(HostTree, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        report.undo()
    report.undo()
    assert trees.read(home) == before


def test_the_copies_are_private_and_on_the_disk_before_anything_is_replaced(
    box, home, own_state, monkeypatch
):
    box.run("echo box > a; rm f").check()
    changes, fsync, synced = box.diff(), os.fsync, set()

    def noting(fd):
        fsync(fd)
        if (home / "f").exists() and (home / "a").read_text() == "one\n":
            synced.add(os.fstat(fd).st_ino)

    monkeypatch.setattr(os, "fsync", noting)
    folder = own_state / "undo-1" / changes.apply().undo_id
    stored = [path.stat() for path in (folder.parent, folder, folder / "content", folder / "record.json")]
    assert {status.st_ino for status in stored} <= synced
    assert not any(status.st_mode & 0o077 for status in stored)


def test_nothing_is_written_if_no_copy_can_be_kept(box, home, monkeypatch):
    box.run(WORK).check()
    changes, before, flush = box.diff(), trees.read(home), ContentPack.flush

    def full(pack, **options):
        if pack.path and "undo-1" in pack.path.parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flush(pack, **options)

    monkeypatch.setattr(ContentPack, "flush", full)
    with pytest.raises(OSError, match="no copy could be kept for undo"):
        changes.apply()
    assert (trees.read(home), backup.backups()) == (before, [])


def test_a_damaged_copy_is_not_put_back(box, home, own_state):
    box.run(WORK).check()
    report = box.diff().apply()
    after = trees.read(home)
    os.truncate(own_state / "undo-1" / report.undo_id / "content", 5)
    with pytest.raises(Conflict, match="damaged"):
        report.undo()
    assert trees.read(home) == after


def test_gc_deletes_old_copies_but_not_what_a_box_has_yet_to_learn(box, home, own_state, monkeypatch):
    box.run("echo box > a").check()
    pulled = box.pull("a", home / "f", overwrite=True)
    box.diff().apply().undo()
    now = time.time_ns()
    for days, left in ((13, 3), (15, 0)):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda days=days: now + days * DAY)
            sandlot.gc()
        assert len(list(own_state.glob("undo-1/*/content"))) == left
    with pytest.raises(Conflict, match="kept for 14 days"):
        pulled.undo()
    assert box.diff().modified == ["a"]


def test_past_the_size_limit_the_oldest_go_and_a_transfer_over_it_is_kept_whole(box, home, monkeypatch):
    monkeypatch.setattr(backup, "KEPT_SIZE", 5 << 19)
    sizes = {"huge": 3 << 20, "first": 1 << 20, "second": 1 << 20, "third": 1 << 20}
    trees.write(home, {name: bytes(size) for name, size in sizes.items()})
    reports = {name: box.pull("a", home / name, overwrite=True) for name in sizes}
    with pytest.raises(Conflict, match="no longer be undone"):
        reports.pop("first").undo()
    assert "no longer be undone" in complaint("undo", home / "first")
    assert {name: report.undo().size for name, report in reports.items()}.items() <= sizes.items()
    assert (home / "huge").read_bytes() == bytes(3 << 20)


def test_the_undo_of_another_boxs_apply_invents_no_deletion(sandlot_create, tmp_path):
    home = trees.write(tmp_path / "shared", {"a": ""})
    one, other = sandlot_create("bubblewrap"), sandlot_create("bubblewrap")
    one.push(home)
    other.push(trees.write(home, {"notes": "mine"}))
    other.run("rm notes; mkdir tests; touch tests/b").check()
    report = other.diff().apply()
    one.run("mkdir tests; touch tests/a").check()
    one.diff().apply()
    report.undo()
    assert not one.diff()


@pytest.mark.parametrize("look_between", [False, True])
def test_a_redo_moves_the_baseline_forward_again(sandlot_create, tmp_path, look_between):
    home, box = trees.write(tmp_path / "redone", {"a": "old\n", "b": ""}), sandlot_create("bubblewrap")
    box.push(home)
    box.run("echo new > a; rm b; touch c").check()
    undone = box.diff().apply().undo()
    if look_between:
        assert box.diff().modified == ["a"]
    redone = undone.undo()
    assert not box.diff()
    redone.undo()
    changes = box.diff()
    assert (changes.added, changes.modified, changes.deleted) == (["c"], ["a"], ["b"])
