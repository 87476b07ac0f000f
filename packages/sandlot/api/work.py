"""`WorkTracker`: saves the files that were made anywhere in a box, before they would be lost."""

import contextlib
import dataclasses
import hashlib
import os
import posixpath
import re
import shlex
import shutil
import time
from pathlib import Path

from ..audit.activity import internal
from ..base.box_paths import is_within
from ..base.errors import SandlotError
from ..model.arguments import StrPath
from ..state import snapshot_records
from ..state.home import state_folder
from ..transfer.paths import quoted
from .box_files import Stamps, list_files
from .sandbox import Sandbox
from .snapshot import Snapshot
from .unapplied import SavedWork, new_name, pushed_folders, save_work

# Past these, reading files to compare them takes longer than saving them again.
_MAX_COMPARED_SIZE = 64 << 20
_MAX_COMPARED_FILES = 2000
_MAX_PLACES = 5
_REUSE_TIME = 3600
# A file's time comes from a coarser clock than a box's.
_CLOCK_SLACK = 0.02

# It outlives a box, so that doing the same work in the next one saves nothing new.
_saved: dict[object, tuple[float, SavedWork]] = {}


class _InSnapshot(SavedWork):
    """Work that the user's own snapshot has already."""

    def __str__(self) -> str:
        lines = [f"The box's files are in the snapshot {self.name}."]
        return "\n".join(lines + [f"  {purpose}: {command}" for purpose, command in self.commands])


class WorkTracker:
    """Notes the files that a box has now, so that `save` can keep what is made or changed later.

    Unlike `save_unapplied`, it also looks outside pushed folders. Installed packages, caches and `/usr` don't
    count as work. With `new=False`, the working folder and all that is newer than the box count too.
    Every call blocks.
    """

    def __init__(self, box: Sandbox, *, new: bool = True) -> None:
        self._box = box
        if new:
            self._start = list_files(box) or {}
        else:
            made = next((each.created.timestamp() for each in Sandbox.list() if each.id == box.id), 0)
            older = list_files(box, before=made - _CLOCK_SLACK) or {}
            self._start = {path: older[path] for path in older if not is_within(path, box.workdir)}
        self._snapshots: dict[str, Stamps] = {}
        self._copies = {(box.workdir, Path.cwd())}

    def note_copy(self, remote: StrPath, local: StrPath) -> None:
        """Record a push or a pull. A file that `local` still has, with the same content, is not saved."""
        self._copies.add((self._absolute(os.fspath(remote)), Path(local).expanduser().absolute()))

    def note_snapshot(self, snapshot: Snapshot) -> None:
        """Record that the box has the files of `snapshot`, just after taking it or rolling back to it."""
        if (files := list_files(self._box)) is not None:
            self._snapshots[snapshot.id] = files

    def free_name(self, name: str) -> str | None:
        """Make `name` available for a new snapshot of the box.

        A snapshot that has it gets a suffix, and its new name is returned. It is never deleted.
        """
        record = next((each for each in snapshot_records.records() if each["name"] == name), None)
        if record is None or "snapshots" not in self._box.info.capabilities:
            return None
        renamed = f"{name[:150]}-{record['id'][-6:]}"
        snapshot_records.write(record | {"name": renamed})
        return renamed

    def save(self, *, before_rollback: bool = False, hurried: bool = False) -> SavedWork | None:
        """Save the box's files if closing it, or rolling it back, would lose work. Returns None if not.

        Pass `hurried` if this process may be killed within seconds. A snapshot can take longer, so the newest
        files are first copied to `SANDLOT_HOME/unapplied`. That copy is deleted once the rest has succeeded.
        """
        files = list_files(self._box)
        if files is None:
            return save_work(self._box, unpulled=["."])
        changed = self._changed(files)
        snapshots = [each for each in Snapshot.list() if each.id in self._snapshots]
        if before_rollback:
            for snapshot in snapshots:
                changed = [path for path in changed if self._snapshots[snapshot.id].get(path) != files[path]]
            if not changed:
                return None
        for snapshot in reversed(snapshots):
            if changed and self._snapshots[snapshot.id] == files:
                name = snapshot.name or snapshot.id
                look = ("Look around", shlex.join(["sandlot", "shell", "--snapshot", name]))
                return _InSnapshot(name=name, folder=None, left=[], commands=[look])
        spare = self._copy_newest(files, changed) if hurried and changed else None
        saved = self._save_once(files, changed)
        if spare:
            shutil.rmtree(spare, ignore_errors=True)
        return saved

    def _copy_newest(self, files: Stamps, changed: list[str]) -> Path:
        folder, room = state_folder("unapplied") / new_name(), _MAX_COMPARED_SIZE
        with internal("copy the newest files"):
            for path in sorted(changed, key=lambda path: -files[path][1])[:_MAX_COMPARED_FILES]:
                size = files[path][0]
                # git would run what a repository's config names, as soon as a shell's prompt looked at it.
                if 0 <= size <= room and not re.search(r"/\.git(/|$)|/HEAD$", path, re.IGNORECASE):
                    room -= size
                    with contextlib.suppress(SandlotError, OSError, ValueError):
                        content, copy = self._box.files.read(path, length=size), folder / path.lstrip("/")
                        copy.parent.mkdir(parents=True, exist_ok=True)
                        copy.write_bytes(content)
        return folder

    def _save_once(self, files: Stamps, changed: list[str]) -> SavedWork | None:
        pushed = list(map(self._absolute, pushed_folders(self._box)))
        outside = [path for path in changed if not any(is_within(path, folder) for folder in pushed)]
        with internal("compare files with the host's"):
            lost = [path for path in outside if not self._host_has(path, *files[path])]
        digest = self._digest(files) if lost or pushed else None
        key = digest, *lost
        when, saved = _saved.get(key, (0.0, None))
        if saved and when > time.time() - _REUSE_TIME and _exists(saved):
            # Inside a pushed folder, only a diff can tell whether this time the work was applied.
            return saved if lost or any(map(self._box.diff, pushed)) else save_work(self._box)
        saved = save_work(self._box, unpulled=self._places(lost))
        if saved and lost:
            left = [line for line in saved.left if not line.startswith("Not pulled")]
            names = quoted([self._relative(path) for path in lost])
            saved = dataclasses.replace(saved, left=[f"Made or changed: {names}", *left])
        if saved and digest:
            _saved[key] = time.time(), saved
        return saved

    def _changed(self, files: Stamps) -> list[str]:
        return sorted(path for path in files if self._start.get(path) != files[path])

    def _digest(self, files: Stamps) -> bytes | None:
        """A hash of what has changed since the start, or None if that is too much to read."""
        changed = self._changed(files)
        if len(changed) > _MAX_COMPARED_FILES:
            return None
        if sum(files[path][0] for path in changed) > _MAX_COMPARED_SIZE:
            return None
        # The others by size alone, since each box has its own times for the files that sandlot writes.
        digest = hashlib.sha256(ascii([(path, files[path][0]) for path in sorted(files)]).encode())
        digest.update(ascii([self._box.info.provider, changed]).encode())
        try:
            with internal("compare files with saved ones"):
                for path in changed:
                    digest.update(self._box.files.read(path, length=files[path][0]))
        except (SandlotError, OSError):
            return None
        return digest.digest()

    def _host_has(self, path: str, size: int, mtime: float) -> bool:
        for remote, local in self._copies:
            inside = [local / posixpath.relpath(path, remote)] if is_within(path, remote) else []
            for copy in [local, local / posixpath.basename(path)] if path == remote else inside:
                with contextlib.suppress(SandlotError, OSError, ValueError):
                    if not copy.is_file() or copy.stat().st_size != size:
                        continue
                    # A transfer keeps a file's time.
                    if size > _MAX_COMPARED_SIZE and int(copy.stat().st_mtime) == int(mtime):
                        return True
                    if size <= _MAX_COMPARED_SIZE and copy.read_bytes() == self._box.files.read(path):
                        return True
        return False

    def _places(self, paths: list[str]) -> list[str]:
        """A few files or folders that hold all of `paths`."""
        # They are all fetched into one folder.
        if len(paths) > _MAX_PLACES or len(set(map(posixpath.basename, paths))) < len(paths):
            groups: dict[str, list[str]] = {}
            for path in paths:
                top = self._box.workdir if is_within(path, self._box.workdir) else path.split("/")[1]
                groups.setdefault(top, []).append(path)
            paths = [posixpath.commonpath(group) for group in groups.values()]
        return [self._relative(path) for path in paths]

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._box.workdir, path))

    def _relative(self, path: str) -> str:
        relative = posixpath.relpath(path, self._box.workdir)
        return relative if is_within(path, self._box.workdir) and not relative.startswith("-") else path


def _exists(saved: SavedWork) -> bool:
    return saved.folder.exists() if saved.folder else snapshot_records.find(saved.name) is not None
