"""Baselines are stored with snapshots, so every box that comes from one has its diff."""

import gc
import os
import subprocess
import sys
import threading

import pytest

import sandlot
from sandlot import Sandbox, SandlotError
from sandlot.transfer.baselines.baseline import Version
from sandlot.transfer.push.send import PushSender
from support import trees


@pytest.fixture
def home(tmp_path):
    return trees.write(tmp_path / "home", {"a": "one\n", "b": "two\n"})


@pytest.fixture
def box(own_state, sandlot_create, home):
    box = sandlot_create("bubblewrap")
    box.push(home)
    return box


def edit(box, word="edited"):
    box.run(f"echo {word} > a").check()
    return box.diff()


@pytest.mark.parametrize("keep", [False, True])
def test_a_box_from_a_snapshot_has_its_diff_and_a_push_keeps_its_edit(sandlot_create, box, home, keep):
    box.run("echo before > b").check()
    snapshot = box.snapshot()
    box.close()
    child = sandlot_create(snapshot=snapshot, keep=keep)
    snapshot.delete()
    assert b"-one\n+edited\n" in edit(child).patch
    assert child.push(home).kept == ["a", "b"]
    assert child.diff().apply().copied == ["a", "b"]


def test_so_has_one_in_another_process(box):
    script = (
        "import sys, sandlot; box = sandlot.Sandbox.create(snapshot=sys.argv[1]);"
        "box.run('rm a'); print(box.diff().deleted)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, box.snapshot().id], text=True) == "['a']\n"


def test_each_item_of_a_map_has_its_diff(box):
    outcomes = sandlot.map(lambda box, word: edit(box, word).patch, ["x", "y"], snapshot=box.snapshot())
    assert [outcome.value.splitlines()[-2:] for outcome in outcomes] == [[b"-one", b"+x"], [b"-one", b"+y"]]


def test_a_rollback_after_a_stop_has_its_diff(own_state, sandlot_create, home):
    box = sandlot_create("bubblewrap", keep=True)
    box.push(home)
    snapshot = box.snapshot()
    box.push(trees.write(home, {"later": ""}))
    box.stop()
    with Sandbox.attach(box.id) as again:
        again.rollback(snapshot)
        changes = edit(again)
    assert (changes.added, changes.modified, changes.deleted) == ([], ["a"], [])


@pytest.mark.parametrize("restored", [False, True])
def test_a_rollback_that_fails_half_way_blames_the_box_for_nothing(box, home, monkeypatch, restored):
    snapshot, inner = box.snapshot(), box.aio._keeper.box
    (home / "b").unlink()
    box.push(trees.write(home, {"a": "second\n", "d/later": "new\n"}), delete=True)
    restore = inner.restore

    async def fail(state):
        if restored:
            await restore(state)
        raise OSError("no more")

    monkeypatch.setattr(inner, "restore", fail)
    with pytest.raises(SandlotError, match="no more"):
        box.rollback(snapshot)
    assert box.files.exists("b") == restored
    assert not box.diff()


def test_a_snapshot_waits_for_a_push_that_is_under_way(sandlot_create, box, home, monkeypatch):
    take, snapshots = PushSender._send_path, []
    thread = threading.Thread(target=lambda: snapshots.append(box.snapshot()))

    def take_slowly(self, path, *, send):
        if path == b"d":
            self._box.flush()
            thread.start()
            thread.join(0.5)
        return take(self, path, send=send)

    monkeypatch.setattr(PushSender, "_send_path", take_slowly)
    box.push(trees.write(home, {"c": "", "d": ""}))
    thread.join()
    child = sandlot_create(snapshot=snapshots[0])
    assert child.files.exists("d") and not child.diff()


def test_nothing_of_a_deleted_snapshot_stays_in_memory_or_on_disk(own_state, box, home):
    def entries():
        gc.collect()
        return sum(isinstance(each, Version) for each in gc.get_objects())

    counts = []
    for number in range(4):
        box.push(trees.write(home, {"a": f"{number}\n"}))
        box.snapshot().delete()
        counts.append(entries())
    assert len(set(counts)) == 1
    assert os.listdir(own_state / "snapshot-baselines") == []


def test_snapshots_with_the_same_baselines_share_them(own_state, sandlot_create, box):
    first, second = box.snapshot(), box.snapshot()
    assert (own_state / "snapshot-baselines" / second.id / "content").stat().st_nlink == 2
    first.delete()
    assert b"-one\n" in edit(sandlot_create(snapshot=second)).patch


def test_gc_deletes_baselines_whose_snapshot_was_never_recorded(own_state, box):
    kept, lost = box.snapshot(), box.snapshot()
    (own_state / "snapshots" / f"{lost.id}.json").unlink()
    sandlot.gc()
    assert os.listdir(own_state / "snapshot-baselines") == [kept.id]
