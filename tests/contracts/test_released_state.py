"""What a released sandlot stored opens, whole. `record_release.py` made the archive, at commit 00966ee."""

import fcntl
import json
import os
import stat
import subprocess
import sys

import httpx
import pytest

import sandlot
from sandlot import Sandbox, Secret, Snapshot
from sandlot_testing import RecordedModel
from support.paths import STORED

ARCHIVE = STORED / "0.1.0.tar.gz"
KEY = Secret("KEY", "another-value", ["api.test"], methods=["GET"])
UNCHANGED = {".gitignore": b"*.log\n", "same.txt": b"one\n", "link": b"one\n", "run.log": b"log\n"}
DATA = {"data.bin": bytes(range(256))}
FIRST = UNCHANGED | DATA | {"edited.txt": b"two\n", "deleted.txt": b"one\n", "old/a.txt": b"one\n"}
SECOND = UNCHANGED | DATA | {"edited.txt": b"two\n", "old/b.txt": b"new\n"}
LATEST = UNCHANGED | {"edited.txt": b"two\nthree\n", "old/b.txt": b"new\n"}


@pytest.fixture(autouse=True)
def one_at_a_time():
    """Every copy of the kept box has the same id, so two workers would want the same cgroup."""
    with ARCHIVE.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.fixture
def facts(kept_state, tmp_path):
    """Unpacks the release's state folder and project, and gives what the release said of them."""
    with Sandbox.create(audit="off") as box:
        owner = (kept_state / "boxes" / box.id / "layer").stat().st_uid
    unpack = ["tar", "--xattrs", "--no-same-owner", "--no-overwrite-dir", "--touch", "-xpf"]
    subprocess.run([*unpack, ARCHIVE, "-C", tmp_path], check=True)
    # Root's boxes run as another user than the one who made the archive.
    layers = [*kept_state.glob("boxes/*/layer"), *kept_state.glob("layers/*/*/")]
    subprocess.run(["chown", "-hR", f"{owner}:{owner}", *layers], check=True)
    facts = json.loads((tmp_path / "facts.json").read_text())
    (index,) = kept_state.glob("baselines/*/index.json")
    index.write_text(index.read_text().replace(facts["root"], str(tmp_path)))
    # None of it may be taken for a leftover.
    assert sandlot.gc() == []
    return facts


def files_in(box):
    paths = box.run(["find", ".", "!", "-type", "d", "-printf", "%P\\n"]).check().stdout.split()
    return {path: box.files.read(path) for path in paths}


def test_a_kept_box_has_its_files_settings_and_policy(facts):
    (record,) = Sandbox.list()
    assert (record.name, record.labels, record.state) == ("kept", {"team": "a"}, "stopped")
    box = Sandbox.attach("kept", secrets=[KEY])
    assert files_in(box) == LATEST
    assert box.run("cat /opt/note; echo $GREETING $KEY").stdout == f"outside\nhello {facts['placeholder']}\n"
    assert box.info.network == ("*.a.test:8000", "api.test")


def test_its_baselines_give_a_diff_that_applies(facts, tmp_path):
    changes = Sandbox.attach("kept", secrets=[KEY]).diff()
    assert (changes.added, changes.modified) == (["old/b.txt"], ["edited.txt"])
    assert changes.deleted == ["data.bin", "deleted.txt", "old/a.txt"]
    assert b"-one\n+two\n+three\n" in changes.patch
    changes.apply()
    project = tmp_path / "project"
    found = {
        str(path.relative_to(project)): path.read_bytes() for path in project.rglob("*") if path.is_file()
    }
    assert found | {"run.log": b"log\n"} == LATEST
    assert os.stat(project / "old/b.txt").st_mode & stat.S_IXUSR


def test_snapshots_start_boxes_and_take_rollbacks(facts):
    assert [snapshot.name for snapshot in Snapshot.list()] == ["first", "second", "simulated"]
    with Sandbox.create(snapshot="second") as box:
        assert files_in(box) == SECOND
    with Sandbox.create(snapshot="simulated") as box:
        assert box.files.read("a.txt") == b"simulated\n"
    box = Sandbox.attach("kept", secrets=[KEY])
    box.rollback("first")
    assert files_in(box) == FIRST


def test_audit_logs_have_every_event(facts):
    assert len(facts["audits"]) == 2
    for box_id, events in facts["audits"].items():
        command = [sys.executable, "-m", "sandlot", "audit", box_id, "--json"]
        assert json.loads(subprocess.check_output(command)) == events


def test_a_cassette_replays(facts, tmp_path):
    body = {"model": "any", "stream": True, "messages": [{"role": "user", "content": "Count to 3."}]}
    with RecordedModel(tmp_path / "cassette.yaml") as model:
        headers = {"x-api-key": model.api_key}
        reply = httpx.post(f"{model.url}/v1/messages", json=body, headers=headers, trust_env=False)
    events = [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data:")]
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == "Voilà: 1, 2, 3."
