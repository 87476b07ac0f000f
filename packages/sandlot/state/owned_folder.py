"""Folders that a process holds locked while it lives, so that an unlocked one is known to be a leftover."""

import contextlib
import errno
import json
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..base.errors import Conflict, SandboxGone
from . import locks
from .files import remove_tree
from .home import state_folder

FORMAT = 1
_RECORD = "box.json"
_EXIT_TIMEOUT = 30.0
_held: set[str] = set()


class OwnedFolder:
    """A folder that this process holds locked, such as a box's files or a keeper's socket."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self.id = path.name
        self.kept = False
        """If set, `remove` leaves the files, for `reopen`."""
        self._lock = lock
        _held.add(self.id)

    @classmethod
    def create(cls, provider: str, parent: str = "boxes") -> "OwnedFolder":
        """Make a new folder in `parent`, with a random name that starts with `provider`."""
        while True:
            path = state_folder(parent) / f"{provider}-{secrets.token_hex(6)}"
            path.mkdir(0o700)
            # Another process may take it for a leftover before it is locked.
            if (lock := locks.take(path)) is not None:
                return cls(path, lock)

    @classmethod
    def claim(cls, name: str, parent: str) -> "OwnedFolder | None":
        """Lock the folder `name`, and make it if it is missing. None while another holds it."""
        path = state_folder(parent) / name
        return None if (lock := locks.make_and_take(path)) is None else cls(path, lock)

    @classmethod
    def reopen(cls, box_id: str) -> "OwnedFolder":
        """Lock a stopped box's folder, once the processes of its last run are gone. This blocks."""
        path, deadline = state_folder("boxes") / box_id, time.monotonic() + _EXIT_TIMEOUT
        while (lock := locks.take(path)) is None:
            if not path.is_dir():
                raise SandboxGone(f"The files of the box {box_id} have been deleted. Remove it.")
            if time.monotonic() > deadline:
                raise Conflict(f"Another process holds the files of the box {box_id}. Try again.")
            time.sleep(0.01)
        folder = cls(path, lock)
        folder.kept = True
        if not folder._remove_cgroups(folder._read_record().get("cgroups"), _EXIT_TIMEOUT):
            folder.release()
            raise Conflict(f"The processes of the box {box_id} have not finished dying. Try again.")
        return folder

    def record(self, *, cgroups: Sequence[Path] = ()) -> None:
        """Note the cgroups to delete with the folder. Call it before they are made."""
        record = {"format": FORMAT, "cgroups": [str(path) for path in cgroups]}
        (self.path / _RECORD).write_text(json.dumps(record))

    def remove(self) -> None:
        try:
            record = self._read_record()
            ours = record.get("format", FORMAT) == FORMAT
            if ours and self._remove_cgroups(record.get("cgroups"), 2) and not self.kept:
                remove_tree(self.path)
        finally:
            self.release()

    def release(self) -> None:
        locks.release(self._lock)
        _held.discard(self.id)

    def _read_record(self) -> dict[str, object]:
        try:
            return dict(json.loads((self.path / _RECORD).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _remove_cgroups(self, paths: object, timeout: float) -> bool:
        """Returns False if processes are still dying. The folder then stays for later."""
        deadline = time.monotonic() + timeout
        for path in paths if isinstance(paths, list) else ():
            while str(path).endswith(self.id):
                try:
                    os.rmdir(path)
                except OSError as error:
                    if error.errno != errno.EBUSY:
                        break
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(0.005)
        return True


def unowned(parent: str, prefix: str = "") -> Iterator[OwnedFolder]:
    """Lock and yield the folders whose owners have died. Call `remove` or `release` on each."""
    folder = state_folder(parent)
    for name in os.listdir(folder):
        if (
            name.startswith(prefix)
            and name not in _held
            and (lock := locks.take(f"{folder}/{name}")) is not None
        ):
            yield OwnedFolder(folder / name, lock)


@contextlib.contextmanager
def scratch_folder(parent: str) -> Iterator[Path]:
    """Make a folder in `parent` that is deleted afterwards, or after a crash by the next call."""
    for leftover in unowned(parent):
        leftover.remove()
    scratch = OwnedFolder.create("draft", parent=parent)
    try:
        yield scratch.path
    finally:
        scratch.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_held.clear)
