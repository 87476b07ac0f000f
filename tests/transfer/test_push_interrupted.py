"""Whatever cuts a push short, or writes to its files meanwhile, the box gets whole files and no blame."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
import threading

import pytest

from sandlot import Conflict, Sandbox
from support import trees
from support.interruptions import cancel_push

pytestmark = pytest.mark.slow
COUNT = 300
# It dies when half of the files have been handed to the box.
KILLED_MIDWAY = """
import os, signal, sys
from sandlot import Sandbox
from sandlot.transfer.push.send import PushSender

take = PushSender._send_path
def take_or_die(self, path, *, send):
    if path == b"f150":
        self._box.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    return take(self, path, send=send)
PushSender._send_path = take_or_die
Sandbox.attach(sys.argv[1]).push(sys.argv[2])
"""


def version(word):
    return {f"f{number:03}": f"{word} {number}\n" * 500 for number in range(COUNT)}


@pytest.fixture
def home(tmp_path):
    return trees.write(tmp_path / "home", version("old"))


def cancel_midway(box, home, **options):
    assert cancel_push(box, home, lambda path: path == b"f150", **options)


def kill_midway(box, home):
    done = subprocess.run([sys.executable, "-c", KILLED_MIDWAY, box.id, home], check=False)
    assert done.returncode == -signal.SIGKILL


def landed(box):
    return box.run("grep -l new f*").stdout.split()


@pytest.mark.parametrize(
    ("provider", "interrupt"),
    [("bubblewrap", cancel_midway), ("simulated", cancel_midway), ("bubblewrap", kill_midway)],
)
def test_an_interrupted_push_is_not_the_boxs_work(sandlot_create, home, provider, interrupt):
    box = sandlot_create(provider)
    box.push(home)
    interrupt(box, trees.write(home, version("new") | {"added": "new"}))
    assert 0 < len(landed(box)) < COUNT
    (home / "added").unlink()
    trees.write(home, version("old"))
    assert not box.diff()
    assert box.push(home).kept == [] and landed(box) == []


@pytest.mark.parametrize("interrupt", [cancel_midway, kill_midway])
def test_an_edit_of_abandoned_content_does_not_bring_it_back(box, home, interrupt):
    box.push(home)
    interrupt(box, trees.write(home, version("new")))
    box.run("echo edit >> f000").check()
    trees.write(home, version("old"))
    changes = box.diff()
    assert changes.modified == ["f000"]
    with pytest.raises(Conflict, match="f000"):
        changes.apply()


def test_an_interrupted_first_push_can_be_repeated(box, home):
    box.run("echo there before | tee f000 f299").check()
    cancel_midway(box, home)
    assert not box.diff()
    assert len(box.push(home).copied) == COUNT // 2
    assert box.files.read_text("f299") == version("old")["f299"]


def test_an_interrupted_mirror_deletes_nothing_on_the_host(box, home):
    box.push(home)
    (home / "f000").unlink()
    cancel_midway(box, trees.write(home, {"f150": "new", "f151": "new"}), delete=True)
    assert not box.files.exists("f000")
    trees.write(home, version("old"))
    assert not box.diff()


@pytest.mark.needs("make")
def test_make_rebuilds_what_a_push_replaces_and_nothing_else(box, tmp_path):
    home = trees.write(tmp_path / "home", {"Makefile": "out: made\n\tcp made out\nmade: in\n\tfalse\n"})
    for time, name in enumerate(["in", "made"], 1000):
        os.utime(trees.write(home, {name: "one"}) / name, (time, time))
    box.push(home)
    for time, name in enumerate(["in", "made"], 2000):
        os.utime(trees.write(home, {name: "two"}) / name, (time, time))
    box.run("make").check()
    box.push(home)
    box.run("make").check()
    assert box.files.read_text("out") == "two"
    assert "up to date" in box.run("make").stdout


@pytest.mark.parametrize("size", [4 << 20, 12 << 20])
@pytest.mark.parametrize("mode", ["r+b", "wb"])
def test_a_file_that_is_being_rewritten_lands_whole(box, tmp_path, size, mode):
    path = trees.write(tmp_path / "home", {"data": b"a" * size}) / "data"
    with path.open(mode, buffering=0) as file:
        file.write(b"b" * (size // 2))
        rest = threading.Timer(0.3, lambda: (file.write(b"b" * (size // 2)), file.close()))
        rest.start()
        with contextlib.suppress(Conflict):
            box.push(path.parent)
        rest.join()
    assert box.run("[ ! -e data ] || { wc -c < data; tr -d b < data | wc -c; }").stdout in (
        "",
        f"{size}\n0\n",
    )


def test_a_log_that_keeps_growing_is_pushed(box, tmp_path):
    path, done = trees.write(tmp_path / "home", {"log": "line\n"}) / "log", threading.Event()

    def append():
        with path.open("ab", buffering=0) as file:
            while not done.wait(0.002):
                file.write(b"line\n")

    (writer := threading.Thread(target=append)).start()
    try:
        assert box.push(path.parent).copied == ["log"]
    finally:
        done.set()
        writer.join()
    assert path.read_bytes().startswith(box.files.read("log"))


def test_writes_through_a_memory_map_are_noticed_on_the_host(box, tmp_path):
    path = trees.write(tmp_path / "home", {"data": "0000"}) / "data"
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        for content in (b"1111", b"1111", b"2222"):
            memory[:] = content
            box.push(path.parent)
            assert box.files.read("data") == content


def test_writes_through_a_memory_map_are_noticed_in_the_box(box, tmp_path):
    home = trees.write(tmp_path / "home", {"data": "0000"})
    box.push(home)
    box.python("import mmap; file = open('data', 'r+b'); memory = mmap.mmap(file.fileno(), 0)")
    for content in (b"1111", b"2222"):
        box.python(f"memory[:] = {content}")
        box.diff().apply()
        assert (home / "data").read_bytes() == content


def test_a_record_that_was_cut_short_loses_no_baseline(own_state, sandlot_create, home):
    box = sandlot_create(keep=True)
    box.push(home)
    (index,) = own_state.glob("baselines/*/index.jsonl")
    with index.open("ab") as file:
        file.write(b'\n{"generation": 0, "basel')
    box.push(trees.write(home, {"f000": "new"}))
    box.run("echo edit >> f000").check()
    with Sandbox.attach(box.id) as other:
        assert b"-new\n" in other.diff().patch
