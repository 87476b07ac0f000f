"""The queue of snapshots to delete, and each form in which it has been stored."""

import json
import os
import time

import pytest

from sandlot import state_folder
from sandlot.state.deletion_queue import DeletionQueue

pytestmark = pytest.mark.usefixtures("own_state")
DOCKER = {"tag": "abc", "engine": ["unix", "/run/docker.sock"]}


def names(queue):
    return [entry.name for entry in queue.ready()]


def store(folder, file, text, delay=0):
    path = state_folder(folder) / file
    path.write_text(text)
    os.utime(path, (time.time() + delay,) * 2)


@pytest.mark.parametrize(
    ("folder", "suffix", "text"),
    [
        ("docker-unwanted-1", ".json", json.dumps(DOCKER)),
        ("modal-unwanted-1", "", ""),
        ("daytona-discarded-1", "", ""),
    ],
)
def test_a_stored_entry_without_a_time_goes_by_its_files(folder, suffix, text):
    store(folder, f"abc{suffix}", text)
    store(folder, f"later{suffix}", text, delay=100)
    queue = DeletionQueue(folder, suffix)
    (entry,) = queue.ready()
    assert (entry.name, entry.data, entry.is_due) == ("abc", json.loads(text or "{}"), True)
    queue.cancel("abc")
    assert os.listdir(state_folder(folder)) == [f"later{suffix}"]


def test_a_stored_entry_with_a_time_goes_by_that():
    store("e2b-snapshots", "abc.json", json.dumps({"format": 1, "due": time.time()}), delay=100)
    store("e2b-snapshots", "later.json", json.dumps({"format": 1, "due": time.time() + 100}))
    store("e2b-snapshots", "draft.new", json.dumps({"format": 1, "due": 0}))
    assert names(DeletionQueue("e2b-snapshots", ".json")) == ["abc"]


@pytest.mark.parametrize("text", ['{"format": 2, "due": 0}', "{", "3", '{"due": null}'])
def test_an_entry_that_is_not_understood_is_left_alone(text):
    store("any-1", "abc", text)
    assert names(DeletionQueue("any-1")) == []


def test_the_latest_comes_first_and_keeps_its_data():
    queue = DeletionQueue("any-1", ".json")
    queue.add("first", DOCKER, delay=-1)
    queue.add("second")
    assert names(queue) == ["second", "first"]
    assert queue.ready()[1].data.items() >= DOCKER.items()


def test_one_that_is_being_made_is_ready_only_once_its_box_is_abandoned():
    queue = DeletionQueue("any-1")
    for name in ("a", "b"):
        queue.add(name, delay=100, box_id=f"box-{name}")
    assert names(queue) == []
    queue.abandon("box-a")
    assert [(entry.name, entry.is_due) for entry in queue.ready()] == [("a", False)]
    assert (state_folder("any-1") / "a").stat().st_mtime > time.time()
