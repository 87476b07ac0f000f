"""The guest works as root in folders where a user can put a symlink at any moment."""

import os
import sys

import pytest

if sys.platform != "linux":
    pytest.skip("the guest runs on Linux", allow_module_level=True)

from sandlot.guest import copy_up, keystore, rebuild, trust


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The user's folder, and one that the user may not change."""
    mine, other = tmp_path.resolve() / "mine", tmp_path.resolve() / "other"
    for folder in (mine / "d", other / "d"):
        folder.mkdir(parents=True)
        (folder / "file").write_text(folder.parent.name)
    (mine / "d").chmod(0o777)
    monkeypatch.setattr(rebuild, "JOURNAL", bytes(tmp_path / "journal"))
    return mine, other


def contents(top):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in top.rglob("*")}


def swap(path, target):
    os.rename(path, os.fsdecode(path) + "-old")
    os.symlink(target, path)


def after(monkeypatch, module, name, step):
    """Take `step` just after the first call of that function, with its first argument."""
    real = getattr(module, name)

    def call(first, *more, **named):
        monkeypatch.setattr(module, name, real)
        result = real(first, *more, **named)
        step(first)
        return result

    monkeypatch.setattr(module, name, call)


@pytest.mark.parametrize("what", ["draft", "folder", "parent"])
def test_rebuilding_a_folder_changes_no_other(places, monkeypatch, what):
    mine, other = places
    before = contents(other)
    steps = {
        "draft": lambda draft: swap(draft, other / "d"),
        "folder": lambda _: swap(mine / "d", other / "d"),
        "parent": lambda _: swap(mine, other),
    }
    after(monkeypatch, os, "mkdir", steps[what])
    rebuild._rebuild(bytes(mine / "d"))
    assert contents(other) == before
    assert not os.path.lexists(rebuild.JOURNAL)


def test_joining_hard_links_replaces_no_other_file(places, monkeypatch):
    mine, other = places
    (mine / "first").write_text("first")
    before, paths = contents(other), [bytes(mine / "first"), bytes(mine / "d/file")]
    after(monkeypatch, os, "symlink", lambda _: swap(mine / "d", other / "d"))
    rebuild._join(*(each for path in paths for each in (path, copy_up.version(os.lstat(path)))))
    assert contents(other) == before and (mine / "d-old/file").read_text() == "first"


def test_a_draft_is_not_emptied_into_another_folder(places):
    mine, other = places
    before = contents(other)
    (mine / "d").rename(mine / ".sandlot-1")
    (mine / "d").symlink_to(other / "d")
    os.symlink(b".sandlot-1:" + bytes(mine / "d"), rebuild.JOURNAL)
    rebuild.recover()
    assert contents(other) == before and (mine / ".sandlot-1/file").exists()
    assert not os.path.lexists(rebuild.JOURNAL)


@pytest.mark.parametrize("what", ["d", "d/file"])
def test_a_keystore_is_written_where_it_was_found(places, monkeypatch, what):
    mine, other = places
    (mine / "d/file").write_bytes(keystore.dump({}))
    before = contents(other)
    after(monkeypatch, keystore, "load", lambda _: swap(mine / what, other / what))
    assert trust._update_keystore(str(mine / "d/file"), [b"certificate"], [])
    assert contents(other) == before
