"""When the file of a snapshot that a provider keeps on this machine is deleted."""

import subprocess
import sys

import pytest

from sandlot import Unsupported
from sandlot.providers import SnapshotFiles
from sandlot.state import snapshot_records

FILES = SnapshotFiles("example")
WRITER = """
import sys
from sandlot.providers import SnapshotFiles
draft = SnapshotFiles("example").create()
draft.path.write_bytes(b"half")
print(flush=True)
sys.stdin.read()
"""


def test_a_file_lasts_while_it_is_held_or_named(own_state):
    draft = FILES.create()
    draft.path.write_bytes(b"files")
    draft.make_durable()
    FILES.collect()
    state = {"file": draft.path.name}
    snapshot_records.save("snapshot-0123456789ab", None, "example", state)
    draft.release()
    FILES.collect()
    with FILES.open(state) as file:
        snapshot_records.forget("snapshot-0123456789ab")
        FILES.collect()
        assert file.read() == b"files"
    with pytest.raises(Unsupported, match="missing"):
        FILES.open(state)
    assert [*own_state.glob("example-*/*")] == []


def test_what_a_killed_process_was_writing_is_collected(own_state):
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", WRITER], stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        FILES.collect()
        assert [path.read_bytes() for path in own_state.glob("example-snapshots-1/*")] == [b"half"]
        writer.kill()
    FILES.collect()
    assert [*own_state.glob("example-*/*")] == []
