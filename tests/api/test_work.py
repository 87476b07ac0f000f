"""`WorkTracker`: what counts as work, and that it can be fetched again."""

import shlex

import pytest

from sandlot import Snapshot, WorkTracker
from sandlot.api import unapplied
from support import command_line

pytestmark = pytest.mark.usefixtures("own_state")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    return folder


def names():
    return [each.name for each in Snapshot.list()]


def test_packages_caches_mounts_and_sandlots_own_files_are_not_work(sandlot_create, folder):
    box = sandlot_create("bubblewrap", mounts={"/data": folder})
    tracker = WorkTracker(box)
    (folder / "from the host").touch()
    box.allow(["@pip", "@npm"])
    box.run(
        "mkdir -p ~/.cache __pycache__; touch ~/.cache/a __pycache__/a /opt/venv/bin/a /var/log/a"
    ).check()
    box.python("1")
    assert (tracker.save(), tracker.save(before_rollback=True), names()) == (None, None, [])


@pytest.mark.parametrize("count", [1, 20])
def test_files_anywhere_are_saved_and_the_commands_fetch_them(box, folder, count):
    (folder / "project").mkdir()
    box.push("project", "project")
    tracker = WorkTracker(box)
    box.run(f"for n in $(seq {count}); do echo a > ./-a$n; echo t > /tmp/t$n; done; echo e >> /etc/profile")
    saved = tracker.save()
    box.close()
    assert saved.left[0].startswith("Made or changed: '/etc/profile', '/tmp/t1'")
    for _, command in saved.commands:
        command_line.output(*shlex.split(command)[1:])
    fetched = {file.name: file.read_text() for file in (folder / saved.name).iterdir() if file.is_file()}
    assert (fetched[f"-a{count}"], fetched[f"t{count}"], fetched["profile"][-2:]) == ("a\n", "t\n", "e\n")


@pytest.mark.parametrize("provider", ["subprocess", "simulated"])
def test_the_working_folder_of_other_providers_is_saved(sandlot_create, provider):
    box = sandlot_create(provider)
    tracker = WorkTracker(box)
    assert tracker.save() is None
    box.files.write(".hidden/result", "1")
    saved = tracker.save()
    assert saved.left == ["Made or changed: '.hidden/result'"]
    assert saved.folder is None or (saved.folder / ".hidden" / "result").read_text() == "1"


def test_a_file_that_the_host_has_is_not_saved(box, folder):
    tracker = WorkTracker(box)
    box.run("mkdir out; echo 1 > out/a; echo 2 > /tmp/b")
    for remote, local in (("out", "results"), ("/tmp/b", "renamed")):
        box.pull(remote, local)
        tracker.note_copy(remote, local)
    assert tracker.save() is None
    box.run("echo 3 > /tmp/b")
    (folder / "results" / "a").unlink()
    assert tracker.save().left == ["Made or changed: '/tmp/b', 'out/a'"]


def test_the_same_work_is_saved_once(sandlot_create):
    def work(content):
        box = sandlot_create("bubblewrap")
        tracker = WorkTracker(box)
        box.files.write("once", content)
        return tracker.save().name

    first, again, other = work("1"), work("1"), work("2")
    assert (again, names()) == (first, [first, other])
    Snapshot.get(first).delete()
    assert work("1") in names()


def test_a_rollback_saves_only_what_no_snapshot_has(box):
    tracker = WorkTracker(box)
    box.files.write("early", "1")
    tracker.note_snapshot(snapshot := box.snapshot(name="mine"))
    assert "are in the snapshot mine" in str(tracker.save())
    box.files.remove("early")
    assert tracker.save(before_rollback=True) is None
    box.files.write("late", "2")
    assert tracker.save(before_rollback=True).left == ["Made or changed: 'late'"]
    box.rollback(snapshot)
    tracker.note_snapshot(snapshot)
    assert tracker.save(before_rollback=True) is None
    snapshot.delete()
    assert tracker.save().left == ["Made or changed: 'early'"]


def test_a_snapshot_that_gives_up_its_name_keeps_its_files_and_date_and_never_expires(box, monkeypatch):
    tracker = WorkTracker(box)
    box.files.write("a", "theirs")
    tracker.note_snapshot(first := box.snapshot(name="base"))
    renamed = tracker.free_name("base")
    monkeypatch.setattr(unapplied, "_DAYS", 0)
    unapplied.remove_expired()
    assert (names(), Snapshot.get(renamed).created) == ([renamed], first.created)
    box.files.write("a", "ours")
    box.rollback(renamed)
    assert box.files.read_text("a") == "theirs"


def test_work_beside_a_virtual_environment_or_with_an_old_time_counts(box):
    tracker = WorkTracker(box)
    box.run("mkdir -p p/bin; cd p; touch pyvenv.cfg bin/python result; touch -d 2001-01-01 /tmp/a")
    for each in (tracker, WorkTracker(box, new=False)):
        assert each.save().left == ["Made or changed: '/tmp/a', 'p/result'"]


def test_all_in_a_box_that_is_not_new_counts(box):
    box.files.write("/library/old", "1")
    assert WorkTracker(box, new=False).save().left == ["Made or changed: '/library/old'"]


def test_a_box_whose_files_cannot_be_listed_is_saved(box):
    tracker = WorkTracker(box)
    box.run("ln -sf /bin/false /opt/venv/bin/python").check()
    assert tracker.save().name in names()
