"""What both sides last agreed on, for each thing that was pushed. It is held on the host."""

import contextlib
import posixpath
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from ...base.errors import InvalidArgument
from ...guest import sync_wire as wire
from ...guest.sync_ignore import Rules
from ..report import some
from .content_store import Pack

if TYPE_CHECKING:
    from .store import Shelf

# A patch replaces anything larger whole, so its old content need not be kept.
LONGEST_TEXT = 8 << 20


def is_text(data: bytes) -> bool:
    """As git decides it."""
    return len(data) <= LONGEST_TEXT and data.find(0, 0, 8000) < 0


class Entry(NamedTuple):
    """One version of a file, link or folder. A side whose stamp is the one here still has this version."""

    mode: int
    size: int = 0
    digest: bytes = b""
    host: bytes | None = None
    box: bytes | None = None
    pack: Pack | None = None
    offset: int = 0
    equivalent: bytes = b""
    """The permissions and digest of what git in the box may write for this version, such as its LF form."""

    @property
    def kind(self) -> int:
        return self.mode & wire.KIND

    def is_checkout(self, mode: int, digest: bytes, mtime: int) -> bool:
        """Whether a file in the box is this version as git has written it anew."""
        if mode & wire.KIND != wire.FILE or self.equivalent != b"%o %s" % (mode & 0o755, digest):
            return False
        return not self.is_chmod(mode, mtime)

    def is_chmod(self, mode: int, mtime: int) -> bool:
        """Whether a file in the box has another mode than this version had there, but the same time."""
        fields = (self.box or b"").split(b" ")
        return fields[0] != b"%d" % mode and fields[2:3] == [b"%d" % mtime]

    def pieces(self) -> Iterator[bytes]:
        assert self.pack is not None
        return self.pack.pieces(self.offset, self.size)

    def text(self) -> bytes | None:
        if self.pack is None or self.size > LONGEST_TEXT:
            return None
        data = b"".join(self.pieces())
        return data if is_text(data) else None


def same(one: Entry | None, other: Entry | None) -> bool:
    """Times don't count, and neither do a folder's permissions."""
    if one is None or other is None:
        return one is other
    return one.kind == other.kind == wire.FOLDER or (one.mode, one.digest) == (other.mode, other.digest)


class Intent(NamedTuple):
    """What a push set out to put at a path, by which it can be recognised there. Mode 0 is a deletion."""

    mode: int
    size: int = 0
    mtime: int = 0
    own: bool = True
    """False if it came from elsewhere than the baseline's folder, and so belongs among the `others`."""


@dataclass(frozen=True)
class Baseline:
    local: bytes
    entries: Mapping[bytes, Entry]
    rules: Rules | None
    """None if a single file was pushed."""
    others: Mapping[bytes, Entry]
    """What the box already had there, or was pushed there from elsewhere. It is no change."""
    pending: Mapping[bytes, Intent] = field(default_factory=dict)
    """What an interrupted push may or may not have written. The next push or diff looks."""
    applies: Mapping[str, tuple[bytes, ...]] = field(default_factory=dict)
    """The backups of the transfers that have moved this baseline, each with the paths that it moved."""


All = MappingProxyType[bytes, Baseline]


class Baselines:
    """A box's baselines, by their paths in the box. Each is replaced and never changed, so forks share."""

    def __init__(self, on_apply: Callable[..., None]) -> None:
        self.on_apply = on_apply
        self.all: All = MappingProxyType({})
        self._pack: Pack | None = None
        self._shelf: Shelf | None = None
        self._turn = threading.Lock()
        self._replacing = threading.Lock()
        self._closed = False
        self.generation = 0
        """It counts rollbacks, after which an earlier diff no longer says what the box has."""

    @property
    def pack(self) -> Pack:
        pack = self._pack = self._shelf.pack if self._shelf else self._pack or Pack()
        return pack

    @contextlib.contextmanager
    def turn(self, check: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Pushes, diffs, applies and snapshots take turns, since each starts from what the last one left."""
        while not self._turn.acquire(timeout=0.05):
            check()
        try:
            with self._in_step(self._shelf, check) if self._shelf else contextlib.nullcontext():
                yield
        finally:
            self._turn.release()

    def shelve(self, folder: Path, check: Callable[[], None]) -> None:
        """From now on, keep them in `folder`, where other processes find them. This blocks."""
        from .store import Shelf

        if self._shelf is not None:
            return
        with self.turn(check):
            if self._shelf is None:
                folder.mkdir(0o700, exist_ok=True)
                shelf = Shelf(folder)
                if self.all:
                    with shelf.turn(check):
                        self.all = shelf.save(self.all, self.generation)
                self._shelf = shelf

    def current(self) -> All:
        """This blocks if they are shelved, but not for a turn."""
        stored = self._shelf and self._shelf.load()
        return stored[0] if stored else self.all

    def put(self, root: bytes, baseline: Baseline) -> None:
        with self._replacing:
            if not self._closed:
                self.all = MappingProxyType(self.all | {root: baseline})

    def adopt(self, state: All) -> None:
        """In a turn: replace them all, because the box's files have been."""
        with self._replacing:
            if not self._closed:
                self.all, self._pack = MappingProxyType({**state}), None
                self.generation += 1

    def save(self) -> None:
        """In a turn: make them outlast this process now, if they are shelved. The turn's end does it too."""
        with self._replacing:
            if self._shelf:
                self.all = self._shelf.save(self.all, self.generation)

    def close(self) -> None:
        with self._replacing:
            self.all, self._pack, self._shelf, self._closed = MappingProxyType({}), None, None, True

    @contextlib.contextmanager
    def _in_step(self, shelf: "Shelf", check: Callable[[], None]) -> Iterator[None]:
        with shelf.turn(check):
            self.all, self.generation = shelf.load() or (MappingProxyType({}), self.generation)
            before = self.all
            try:
                yield
            finally:
                if self.all is not before:
                    self.save()

    def folders(self) -> dict[bytes, Baseline]:
        return {root: baseline for root, baseline in self.all.items() if baseline.rules is not None}

    def choose(self, root: bytes | None) -> bytes:
        folders = self.folders()
        if not folders:
            raise InvalidArgument(
                "No folder has been pushed to this box, so there is no diff. Push one first."
            )
        if root is None and len(folders) > 1:
            raise InvalidArgument(f"Several folders have been pushed. Give one as remote: {some(folders)}.")
        if root is not None and root not in folders:
            raise InvalidArgument(f"No folder was pushed to {some([root])}. Give one of: {some(folders)}.")
        return root or next(iter(folders))

    def pushed_before(self, root: bytes) -> dict[bytes, Entry]:
        """The files below `root` that any push put there, relative to it."""
        found = {}
        # The deepest last: a push into a pushed folder is the later word on what lies there.
        for key, baseline in sorted(self.all.items(), key=lambda item: len(item[0])):
            place = place_of(key, baseline)
            if place == root or relative(place, root) or relative(root, place):
                for path, entry in {**baseline.entries, **baseline.others}.items():
                    inner = relative(path if place == b"." else posixpath.join(place, path), root)
                    if inner and entry.digest and entry.host:
                        found[inner] = entry
        return found

    def pushed_at(self, target: bytes) -> Entry | None:
        """As `pushed_before`, for one file, at a cost that does not grow with the number of others."""
        for key in (target, *_keys_above(target)):
            if baseline := self.all.get(key):
                path = relative(target, place_of(key, baseline)) or b""
                entry = baseline.others.get(path) or baseline.entries.get(path)
                if entry and entry.digest and entry.host:
                    return entry
        return None

    def folders_above(self, target: bytes) -> dict[bytes, bytes]:
        """The pushed folders that hold `target`, nearest last, each with the way down to it."""
        return {
            key: path
            for key in reversed(_keys_above(target))
            if key in self.all and self.all[key].rules is not None and (path := relative(target, key))
        }


def _keys_above(target: bytes) -> list[bytes]:
    """The keys that a pushed folder could have if it holds `target`, nearest first."""
    return [*wire.parents(target), b"/" if target.startswith(b"/") else b"."]


def place_of(key: bytes, baseline: Baseline) -> bytes:
    """The folder in the box at which a baseline's paths start."""
    return key if baseline.rules is not None else posixpath.dirname(key) or b"."


def relative(path: bytes, root: bytes) -> bytes | None:
    """The way down from `root` to `path`, if it lies below."""
    if root == b".":
        return None if path == b"." or path.startswith(b"/") else path
    prefix = root.rstrip(b"/") + b"/"
    return path[len(prefix) :] or None if path.startswith(prefix) else None


def within(path: bytes, folders: set[bytes]) -> bool:
    return bool(folders) and (path in folders or not folders.isdisjoint(wire.parents(path)))
