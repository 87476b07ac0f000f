"""Snapshots that are still to be deleted at an engine or a service, as one file each in SANDLOT_HOME.

A snapshot often can't be deleted while a box runs on it, so it waits here for that box's end, or for `gc`.
"""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import save_json
from .fork_points import fork_points
from .home import state_folder


@dataclass(frozen=True)
class PendingDeletion:
    """One entry of a `DeletionQueue`."""

    name: str
    data: dict[str, Any]
    """What was passed to `add`, with the queue's own keys."""
    due: float

    @property
    def is_due(self) -> bool:
        """False while the snapshot may still be in the making. Keep the entry then, if it is not found."""
        return self.due <= time.time()


class DeletionQueue:
    """One provider's snapshots to delete. Several processes may use it at once.

    `folder` starts with the provider's name and a hyphen, which is how `gc` finds it. `suffix` ends the name
    of each file.
    """

    def __init__(self, folder: str, suffix: str = "") -> None:
        self._folder = folder
        self._suffix = suffix

    def add(
        self, name: str, data: Mapping[str, Any] | None = None, *, delay: float = 0, box_id: str | None = None
    ) -> None:
        """Have a snapshot deleted after `delay` seconds, or sooner if the box `box_id` is abandoned."""
        self._write(name, {**(data or {}), "format": 1, "due": time.time() + delay, "box": box_id})

    def cancel(self, name: str) -> None:
        """Drop an entry, because its snapshot is wanted after all, or has been deleted."""
        self._path(name).unlink(missing_ok=True)

    def abandon(self, box_id: str) -> None:
        """Make ready every snapshot that this box's owner was taking when it died."""
        for entry in self._entries():
            if entry.data.get("box") == box_id:
                self._write(entry.name, {**entry.data, "due": entry.due, "abandoned": True})

    def ready(self) -> list[PendingDeletion]:
        """The entries to delete now. The latest comes first, since it may be built on an earlier one."""
        ready = [entry for entry in self._entries() if entry.is_due or entry.data.get("abandoned")]
        # One that a fork was made from stays until that has ended.
        needed = [value for state in fork_points() for value in state.values()] if ready else []
        ready = [entry for entry in ready if entry.name not in needed]
        return sorted(ready, key=lambda entry: -entry.due)

    def _entries(self) -> list[PendingDeletion]:
        entries = []
        for path in state_folder(self._folder).glob(f"[!.]*{self._suffix}"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                # An entry may be an empty file, or lack "due". Its modification time then says when.
                data = dict(json.loads(path.read_bytes() or b"{}"))
                if data.get("format", 1) == 1:
                    due = float(data.get("due", path.stat().st_mtime))
                    entries.append(PendingDeletion(path.name.removesuffix(self._suffix), data, due))
        return entries

    def _write(self, name: str, data: dict[str, Any]) -> None:
        path = self._path(name)
        save_json(path, data, durable=False, draft=f".{path.name}.{os.getpid()}")
        # A keeper that an earlier version started goes by this time.
        with contextlib.suppress(FileNotFoundError):
            os.utime(path, (data["due"], data["due"]))

    def _path(self, name: str) -> Path:
        return state_folder(self._folder) / f"{Path(name).name}{self._suffix}"
