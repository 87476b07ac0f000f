"""The record of each build, which says what snapshots it needs, and the deletion of all other steps.

    builds-1/HASH/build.json   one Dockerfile's latest build, with one provider and one set of arguments
    builds-1/HASH/NAME.tar     the content of one of its cache mounts

A build holds `builds-1` locked, shared, so that nothing is deleted while it runs.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from ..base.loop import in_thread, uncancelled
from ..keeper.snapshots import delete_snapshot
from ..state import locks, snapshot_records
from ..state.files import load_record, remove_tree, save_json
from ..state.home import state_folder, state_home
from ..state.owned_folder import OwnedFolder, unowned

if TYPE_CHECKING:
    from .steps import Stage

FORMAT = 1
_BUILDS = "builds-1"
_WORK = "build-work"
_MAX_AGE = 30 * 86400
_POLL_INTERVAL = 0.05


class BuildRecord(TypedDict):
    """A finished build."""

    file: str
    generation: str
    """Part of every step's key. A rebuild takes a new one, and so replaces nothing that is in use."""
    finished: float
    """When the first build of this generation ended."""
    steps: list[str]
    """Snapshot ids."""
    mounts: list[str]
    """The names of its cache mounts' files."""
    digests: dict[str, str]
    """See `BuildContext.digests`."""


class Start(NamedTuple):
    """What a box starts from. Neither, for `scratch`."""

    image: str | None = None
    snapshot: Mapping[str, Any] | None = None


class BuildCache:
    """The folder of one build. Its methods block."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = state_folder(_BUILDS) / name
        self._record = self._folder / "build.json"

    def read(self) -> BuildRecord | None:
        return load_record(self._record, BuildRecord, FORMAT)

    def save(self, record: BuildRecord) -> None:
        """Record a finished build, or that the recorded one has been used again."""
        if (self.read() or {}) == {"format": FORMAT, **record}:
            os.utime(self._record)
            return
        self._folder.mkdir(exist_ok=True)
        save_json(self._record, {"format": FORMAT, **record}, draft=f"draft-{os.urandom(6).hex()}")

    def mount_file(self, name: str) -> Path:
        self._folder.mkdir(exist_ok=True)
        return self._folder / name


def progress(stage: "Stage") -> tuple[int, Start]:
    """Count the stage's steps up to the last that is cached, and say what the next one starts from."""
    for count in range(len(stage.steps), 0, -1):
        if record := snapshot_records.find_by_id(stage.steps[count - 1].snapshot_id):
            return count, Start(snapshot=record["state"])
    return 0, Start(image=stage.image)


@contextlib.asynccontextmanager
async def building() -> AsyncIterator[None]:
    """Keep `collect` from deleting anything during the block."""
    while (lock := locks.take(state_folder(_BUILDS).resolve(), shared=True)) is None:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_INTERVAL)
    try:
        yield
    finally:
        locks.release(lock)


@contextlib.asynccontextmanager
async def exclusive(name: str) -> AsyncIterator[Path]:
    """Wait until no other task or process is working on `name`. Yields a folder for temporary files."""
    while (folder := OwnedFolder.claim(name, parent=_WORK)) is None:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_INTERVAL)
    try:
        yield folder.path
    finally:
        await uncancelled(in_thread(folder.remove))


def collect() -> None:
    """Delete the steps that no current build needs, unless a build is running. This blocks."""
    folder = (state_home() / _BUILDS).resolve()
    if (lock := locks.take(folder)) is None:
        return
    try:
        for leftover in unowned(_WORK):
            leftover.remove()
        needed = {step for build in folder.iterdir() for step in _prune(build)}
        for record in reversed(snapshot_records.records()):
            if record["id"].startswith("build-") and record["id"] not in needed:
                delete_snapshot(record["provider"], record["id"])
    finally:
        locks.release(lock)


def _prune(folder: Path) -> list[str]:
    """Delete what is out of date in a build's folder, and return the steps that it still needs."""
    file, record = folder / "build.json", BuildCache(folder.name).read()
    if not record or not os.path.exists(record["file"]) or time.time() > file.stat().st_mtime + _MAX_AGE:
        remove_tree(folder)
        return []
    for name in set(os.listdir(folder)) - {file.name, *record["mounts"]}:
        (folder / name).unlink()
    return record["steps"]
