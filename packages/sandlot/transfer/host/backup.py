"""Backups of what transfers replaced or deleted on the host, from which undo restores it."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ...base.errors import Conflict, Unsupported
from ...guest import sync_wire as wire
from ...state import locks
from ...state.files import remove_tree, save_json
from ...state.home import state_folder, state_home
from ..baselines.baseline import Version, plain_mode
from ..baselines.content_pack import ContentPack
from .tree import Attributes, HostTree

KEPT_DAYS = 14
KEPT_SIZE = 2 << 30
_STORE = "undo-1"
_DAY = 86400
# A box learns of an undo at its next diff or push, and a kept box may lie unused for long.
_UNDONE_KEPT_DAYS = 365
_ID = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}-[0-9a-f]{4}")
# A sweep looks at every backup, so a run of small transfers shares one.
_SWEEP_EVERY = 60
_SWEEP_ABOVE = 1 << 20


class FileState(NamedTuple):
    """A file, symlink or folder with its metadata: as the user had it, or as it is to be written."""

    entry: Version
    mode: int
    """With the setuid, setgid and sticky bits, which an entry lacks."""
    mtime: int
    attributes: Attributes


class Step(NamedTuple):
    """What a transfer found at one path, and what it was to leave there."""

    old: FileState | None = None
    new: Version | None = None
    pulled: bool = False
    """Whether `old` was as a pull had left it."""


@dataclass
class BackupRecord:
    """What one transfer was about to do. If that was interrupted, it did only a part."""

    op: str
    root: bytes
    temp_prefix: bytes
    made: list[bytes]
    """The root and the folders above it, if the transfer made them."""
    steps: Mapping[bytes, Step] = field(default_factory=dict)


class Backup:
    """One transfer's folder in the store. Its id sorts by time, and has a hash of the transfer's root."""

    def __init__(self, backup_id: str) -> None:
        self.id = backup_id
        self.folder = state_home() / _STORE / backup_id
        self._content = self.folder / "content"
        self._record = self.folder / "record.json"
        self._pack: ContentPack | None = None

    @classmethod
    @contextlib.contextmanager
    def create(cls, root: bytes) -> Iterator[Self]:
        """A new backup, which no sweep or undo touches until the block ends."""
        store, lock = state_folder(_STORE), None
        while lock is None:
            backup = cls(f"{time.time_ns():016x}-{_hash(root)}-{os.urandom(2).hex()}")
            backup.folder.mkdir(0o700)
            lock = locks.take(backup.folder)
        try:
            yield backup
        finally:
            locks.release(lock)
        with contextlib.suppress(FileNotFoundError):
            recent = time.time() - (store / "swept").stat().st_mtime < _SWEEP_EVERY
            if recent and backup._size() < _SWEEP_ABOVE:
                return
        sweep()

    @property
    def exists(self) -> bool:
        return bool(_ID.fullmatch(self.id)) and self._record.exists()

    @property
    def age_days(self) -> float:
        return (time.time_ns() - int(self.id[:16], 16)) / 1e9 / _DAY

    @property
    def undo_began(self) -> bool:
        return (self.folder / "undoing").exists()

    @property
    def undone(self) -> bool:
        return (self.folder / "undone").exists()

    @property
    def undone_by(self) -> list[str]:
        """The backups of its undo. One that was interrupted and run again has several."""
        return list(filter(_ID.fullmatch, (self.folder / "undoing").read_text().split()))

    def begin_undo(self, undo_id: str | None) -> None:
        """Note that an undo, whose own backup this names, is about to write."""
        fd = os.open(self.folder / "undoing", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with open(fd, "a") as file:
            file.write(f"{undo_id or ''}\n")

    def finish_undo(self) -> None:
        (self.folder / "undone").touch(0o600)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if (lock := locks.take(self.folder)) is None:
            raise Conflict("That transfer, or an undo of it, is still running. Try again when it has ended.")
        try:
            yield
        finally:
            locks.release(lock)

    def save(
        self, tree: HostTree, path: bytes, found: Version, check: Callable[[], None]
    ) -> FileState | None:
        """Copy what is at `path`. None if it has gone. The caller checks that it is still `found`."""
        status, attributes = tree.status(path), tree.attributes(path)
        if status is None or attributes is None:
            return None
        if found.kind in (wire.FILE, wire.LINK):
            pack = self._pack = self._pack or ContentPack(self._content)
            found = found._replace(pack=pack, offset=pack.end)
            chunks = [tree.read_link(path)] if found.kind == wire.LINK else _chunks(tree, path, found.size)
            for chunk in chunks:
                pack.add(chunk)
                check()
        return FileState(found, status.st_mode, status.st_mtime_ns, attributes)

    def write(self, record: BackupRecord) -> None:
        """Store the record. If it has anything of the user's, all is on the disk when this returns."""
        if self._pack:
            self._pack.flush(durable=True)
        stored = {
            "op": record.op,
            "root": os.fsdecode(record.root),
            "draft_prefix": os.fsdecode(record.temp_prefix),
            "made": [os.fsdecode(folder) for folder in record.made],
            "steps": {os.fsdecode(path): _encode_step(step) for path, step in record.steps.items()},
        }
        save_json(self._record, stored, durable=self._pack is not None)
        for folder in self.folder.parents[:2] if self._pack else ():
            fd = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def read(self) -> BackupRecord:
        """The stored record. Its entries have no pack once their content has expired."""
        pack = None
        with contextlib.suppress(FileNotFoundError):
            pack = ContentPack(self._content, create=False)
        try:
            stored = json.loads(self._record.read_bytes())
            return BackupRecord(
                stored["op"],
                os.fsencode(stored["root"]),
                os.fsencode(stored["draft_prefix"]),
                [os.fsencode(folder) for folder in stored["made"]],
                {os.fsencode(path): _decode_step(step, pack) for path, step in stored["steps"].items()},
            )
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            raise Unsupported(f"{self._record} is damaged, so that transfer can't be undone.") from None

    def delete(self) -> None:
        # First, so that no record is left without its content.
        self._record.unlink(missing_ok=True)
        remove_tree(self.folder)

    def _size(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return self._content.stat().st_size
        return 0

    def _drop_content(self) -> None:
        with contextlib.suppress(Conflict), self.locked():
            self._content.unlink(missing_ok=True)


def backups(root: bytes | None = None) -> list[Backup]:
    """All backups, or those of transfers to `root`, latest first."""
    names = filter(_ID.fullmatch, os.listdir(state_folder(_STORE)))
    mark = "" if root is None else f"-{_hash(root)}-"
    return [Backup(name) for name in sorted(names, reverse=True) if mark in name]


def sweep() -> None:
    """Delete the backups that are too old, and the content of the oldest of those that don't fit.

    One that is over the size limit by itself is not counted, and stays until there is another such.
    """
    (state_folder(_STORE) / "swept").touch(0o600)
    total = oversized = 0
    # What has been put back is the first to go.
    for backup in sorted(backups(), key=lambda backup: backup.undone):
        if backup.age_days > KEPT_DAYS and (backup.age_days > _UNDONE_KEPT_DAYS or not backup.undo_began):
            with contextlib.suppress(Conflict), backup.locked():
                backup.delete()
        elif size := backup._size():
            oversized += size > KEPT_SIZE
            total += 0 if size > KEPT_SIZE else size
            # The record stays, or `sandlot undo` would take an earlier transfer for the latest.
            if backup.age_days > KEPT_DAYS or (oversized > 1 if size > KEPT_SIZE else total > KEPT_SIZE):
                backup._drop_content()


def _hash(root: bytes) -> str:
    return hashlib.sha256(root).hexdigest()[:8]


def _chunks(tree: HostTree, path: bytes, size: int) -> Iterator[bytes]:
    fd = tree.open(path)
    try:
        while size > 0 and (chunk := os.read(fd, min(size, wire.CHUNK))):
            size -= len(chunk)
            yield chunk
    finally:
        os.close(fd)


def _encode_step(step: Step) -> dict[str, object]:
    stored: dict[str, object] = {"pulled": True} if step.pulled else {}
    if step.old:
        entry, mode, mtime, attributes = step.old
        stored["old"] = {
            "mode": mode,
            "size": entry.size,
            "digest": entry.digest.decode(),
            "stamp": (entry.host or b"").decode(),
            "equivalent": entry.equivalent.decode(),
            "offset": entry.offset,
            "mtime": mtime,
            "user": attributes.user,
            "group": attributes.group,
            "extended": {name: value.hex() for name, value in attributes.extended},
        }
    if step.new:
        stored["new"] = {"mode": step.new.mode, "size": step.new.size, "digest": step.new.digest.decode()}
    return stored


def _decode_step(stored: dict[str, Any], pack: ContentPack | None) -> Step:
    old, new = stored.get("old"), stored.get("new")
    version = Version(new["mode"], new["size"], new["digest"].encode()) if new else None
    return Step(_decode_saved(old, pack) if old else None, version, stored.get("pulled", False))


def _decode_saved(stored: dict[str, Any], pack: ContentPack | None) -> FileState:
    entry = Version(
        plain_mode(stored["mode"]),
        stored["size"],
        stored["digest"].encode(),
        host=stored["stamp"].encode(),
        pack=pack if stored["digest"] else None,
        offset=stored["offset"],
        equivalent=stored["equivalent"].encode(),
    )
    extended = tuple((name, bytes.fromhex(value)) for name, value in stored["extended"].items())
    attributes = Attributes(stored["user"], stored["group"], extended)
    return FileState(entry, stored["mode"], stored["mtime"], attributes)
