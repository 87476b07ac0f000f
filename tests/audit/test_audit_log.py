"""The stored log: damage, restarts, bounds and clearing."""

import json
import os
import pickle
import shutil
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sandlot
from sandlot import Secret, Unsupported
from sandlot.audit import file_changes, store
from sandlot.audit import log as _log
from sandlot.audit.redaction import Redactor
from sandlot.audit.store import collect
from sandlot.audit.timeline import read
from support.paths import STORED

pytestmark = pytest.mark.usefixtures("own_state")


def write(box_id, *kinds, close=True):
    log = _log.LogWriter(box_id)
    for kind in kinds:
        log.write("main", {"time": time.time(), "kind": kind, "source": "host", "detail": {}})
    if close:
        log.close()
    return log


def kinds(box_id):
    return [event.kind for event in read(box_id)]


def age(folder, days):
    for path in (folder, *folder.iterdir()):
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_a_log_in_format_1_can_be_read(own_state):
    shutil.copytree(STORED / "audit-1", own_state / "audit" / "box")
    audit = read("box")
    assert [str(event)[9:] for event in audit.of("command", "file", "network", "process")] == [
        "command echo 1 > a; curl refused.test (exit 0, 20 ms)",
        "file created /workspace/a (2 bytes)",
        "process curl refused.test (pid 2)",
        "network GET refused.test/ (refused)",
    ]
    again = pickle.loads(pickle.dumps(audit))
    assert (again, again.box_id) == (audit, "box")


@pytest.mark.parametrize(
    "damage",
    [b'{"format":1,"n":2,"ti', b"\xff\xfe", b"[" * 100_000, b"[]", b'{"n":2}', b"null"],
    ids=lambda damage: repr(damage[:8]),
)
def test_a_damaged_line_costs_only_itself(own_state, damage):
    write("box", "create", "share", "snapshot", "destroy")
    path = own_state / "audit/box/main-0.jsonl"
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\r\n".join([b"\xef\xbb\xbf" + lines[0], damage, bytes(50) + lines[2], b"", lines[3]]))
    assert kinds("box") == ["create", "gap", "snapshot", "destroy"]
    assert "1 line is missing from the log of commands" in read("box")[1].detail["why"]


def test_a_log_goes_on_after_a_line_that_was_cut_short(own_state):
    write("box", "create", "share", "snapshot")
    path = own_state / "audit/box/main-0.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    assert kinds("box") == ["create", "share", "gap", "gap"]
    write("box", "create", "stop")
    write("box", "create", "destroy")
    assert kinds("box") == ["create", "share", "gap", "gap", "create", "stop", "create", "destroy"]


def test_a_long_life_keeps_its_start_and_its_latest(own_state, monkeypatch):
    monkeypatch.setattr(_log, "SEGMENT", 500)
    for _ in range(20):
        write("box", "create", *["share"] * 8, "stop")
    audit = read("box")
    (gap,) = (event for event in audit.of("gap") if "dropped" in event.detail)
    assert len(audit) - len(audit.of("gap")) + gap.detail["dropped"] == 200
    assert (audit[0].kind, audit[-1].kind) == ("create", "stop")
    assert sum(path.stat().st_size for path in (own_state / "audit/box").iterdir()) <= 3 * 1000 + 20


def test_a_full_disk_fails_no_command_and_leaves_a_gap(box, monkeypatch, caplog):
    lane = box.aio._keeper.context.audit._log._lanes["main"]
    with open("/dev/full", "wb") as full, monkeypatch.context() as patch:
        patch.setattr(lane, "_fd", full.fileno())
        box.run("echo lost").check()
    box.run("echo kept")
    assert [event.detail.get("dropped") for event in box.audit().of("gap", "command")] == [2, None]
    assert caplog.text.count("Events are missing from the audit log") == 1


def test_a_newer_format_is_refused_in_words(own_state):
    write("box")
    (own_state / "audit/box/main-0.jsonl").write_text('{"format": 2, "n": 1}\n')
    with pytest.raises(Unsupported, match="newer sandlot"):
        read("box")


@pytest.mark.parametrize("box_id", ["..", ".", "", "../audit/box", "a\0", "x" * 5000])
def test_an_id_cannot_name_another_folder(box_id):
    write("box", "create")
    with pytest.raises(Unsupported, match="no audit log"):
        read(box_id)


def test_old_logs_are_cleared_unless_their_box_is_there(own_state):
    for name in ("old", "stopped", "recent"):
        write(name, "create")
    live = write("live", "create", close=False)
    (own_state / "boxes/stopped").mkdir(parents=True)
    for name in ("old", "stopped", "live"):
        age(own_state / "audit" / name, 31)
    collect()
    live.close()
    assert {path.name for path in store.newest_first()} == {"recent", "stopped", "live"}
    sandlot.gc()
    assert not (own_state / "audit/live").exists()


@pytest.mark.parametrize(("bound", "most"), [("MAX_LOGS", 2), ("MAX_BYTES", 230)])
def test_too_many_logs_are_cleared_without_being_asked(own_state, monkeypatch, bound, most):
    monkeypatch.setattr(store, bound, most)
    for days in (3, 2, 1):
        write(f"box{days}", "create")
        age(own_state / f"audit/box{days}", days)
    assert len(store.newest_first()) == 3
    os.utime(own_state / "audit/.swept", (0, 0))
    write("box0", "create")
    for thread in threading.enumerate():
        if thread.name == "sandlot-audit":
            thread.join()
    assert [path.name for path in store.newest_first()] == ["box0", "box1"]


@given(st.integers(0, 4100), st.integers(0, 4100), st.sampled_from(["command", "output"]))
def test_no_part_of_a_secret_is_left_by_a_cut(before, after, key):
    cleaner = Redactor()
    cleaner.learn([Secret("K", "QWZJ-XQZW-JJQX", hosts=["a.test"])])
    text = "." * before + "QWZJ-XQZW-JJQX" + "." * after
    stored = json.dumps(cleaner.redact({key: text, "nested": {text: [[[[text]]], text.encode()]}}))
    assert set(stored).isdisjoint("QWZJX")
    assert len(stored) < 20_000


@given(st.sets(st.lists(st.sampled_from("abcde"), min_size=1, max_size=4).map("/".join)), st.integers(3, 60))
def test_summed_changes_fit_their_room_and_add_up(paths, room):
    changes = [
        file_changes.Change(f"/{path}", file_changes.OPS[len(path) % 3], "file", 1, 1)
        for path in sorted(paths)
    ]
    fitted = file_changes._fit(changes, "", room)
    assert len(fitted) <= room
    assert sum(change.files or 1 for change in fitted) == len(changes)
