"""Deletes a server's snapshots when it stops, or when the next one starts if it was killed.

Each is named for its server, which holds a lock on a file of that name for as long as it lives.
"""

import contextlib
import fcntl
import os
import re
import secrets

from sandlot import Snapshot, state_folder

_NAME = re.compile(r"mcp-([0-9a-f]{16})-[0-9a-f]{8}")


class SnapshotNamespace:
    """Names and deletes the snapshots of one server. Every call blocks."""

    def __init__(self, kept_box: str | None) -> None:
        self._kept_box = kept_box
        self._folder = state_folder("mcp-servers-1")
        while True:
            self._server = secrets.token_hex(8)
            self._lock = os.open(self._folder / self._server, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            # Another server may have taken it for a leftover before it was locked.
            if os.fstat(self._lock).st_nlink:
                break
            os.close(self._lock)

    def new_name(self) -> str:
        return f"mcp-{self._server}-{secrets.token_hex(4)}"

    def kept_name(self, name: str) -> str:
        """Return the stored name of the kept box's snapshot `name`, which outlives the server."""
        return f"mcp/{self._kept_box}/{name}"

    def kept(self) -> dict[str, Snapshot]:
        """Return the kept box's snapshots, by the names that the model gave them."""
        prefix, found = self.kept_name(""), Snapshot.list() if self._kept_box else []
        return {
            each.name.removeprefix(prefix): each
            for each in found
            if each.name and each.name.startswith(prefix)
        }

    def clear_leftovers(self) -> None:
        for path in self._folder.iterdir():
            with contextlib.suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _delete(path.name)
                path.unlink()

    def close(self) -> None:
        _delete(self._server)
        (self._folder / self._server).unlink(missing_ok=True)
        os.close(self._lock)


def _delete(server: str) -> None:
    for snapshot in Snapshot.list():
        if (name := _NAME.fullmatch(snapshot.name or "")) and name[1] == server:
            snapshot.delete()
