"""Claiming a folder by name, while its last holder deletes it."""

import os

import pytest

from sandlot import state_folder
from sandlot.audit import store
from sandlot.state import locks
from sandlot.state.owned_folder import OwnedFolder

pytestmark = pytest.mark.usefixtures("own_state")


@pytest.fixture
def deleted_when_found(monkeypatch):
    """Delete the folder `job` just after `mkdir` has found that it exists."""
    mkdir = os.mkdir

    def racing(path, *args, **kwargs):
        try:
            mkdir(path, *args, **kwargs)
        except FileExistsError:
            if os.path.basename(path) == "job":
                os.rmdir(path)
            raise

    monkeypatch.setattr(os, "mkdir", racing)


def test_the_next_try_gets_it(deleted_when_found):
    (state_folder("work") / "job").mkdir()
    assert OwnedFolder.claim("job", parent="work") is None
    folder = OwnedFolder.claim("job", parent="work")
    assert locks.is_locked(folder.path)
    folder.remove()


def test_an_audit_log_gets_it(deleted_when_found):
    (state_folder("audit") / "job").mkdir()
    path, lock = store.claim("job")
    assert store.is_live(path)
    locks.release(lock)


def test_a_file_in_its_place_is_an_error_and_not_a_wait():
    (state_folder("work") / "job").touch()
    with pytest.raises(FileExistsError, match="job"):
        OwnedFolder.claim("job", parent="work")
