"""A box's baselines, and the lock under which transfers read and replace them."""

import contextlib
import posixpath
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import MappingProxyType

from ...base.errors import InvalidArgument
from ...guest import sync_wire as wire
from ..paths import quoted, relative
from .baseline import Baseline, BaselineMap, Version, base_folder
from .content_pack import ContentPack
from .store import BaselineStore


class Baselines:
    """A box's baselines, by their paths in the box. Each is immutable, so forks share them."""

    def __init__(self, on_apply: Callable[..., None]) -> None:
        self.on_apply = on_apply
        self.all: BaselineMap = MappingProxyType({})
        self._pack: ContentPack | None = None
        self._store: BaselineStore | None = None
        self._lock = threading.Lock()
        self._replacing = threading.Lock()
        self._closed = False
        self.generation = 0
        """The number of rollbacks, after which an earlier diff no longer says what the box has."""

    @property
    def pack(self) -> ContentPack:
        pack = self._pack = self._store.pack if self._store else self._pack or ContentPack()
        return pack

    @contextlib.contextmanager
    def locked(self, check: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Hold the lock. Each push, diff, apply and snapshot starts from what the last one left."""
        while not self._lock.acquire(timeout=0.05):
            check()
        try:
            with self._synced(self._store, check) if self._store else contextlib.nullcontext():
                yield
        finally:
            self._lock.release()

    def persist(self, folder: Path, check: Callable[[], None]) -> None:
        """From now on, keep them in `folder`, where other processes find them. This blocks."""
        if self._store is not None:
            return
        with self.locked(check):
            if self._store is None:
                folder.mkdir(0o700, exist_ok=True)
                store = BaselineStore(folder)
                if self.all:
                    with store.locked(check):
                        self.all = store.save(self.all, self.generation)
                self._store = store

    def current(self) -> BaselineMap:
        """The latest baselines. This may read the disk, but does not wait for the lock."""
        stored = self._store and self._store.load()
        return stored[0] if stored else self.all

    def put(self, root: bytes, baseline: Baseline) -> None:
        with self._replacing:
            if not self._closed:
                self.all = MappingProxyType(self.all | {root: baseline})

    def adopt(self, state: BaselineMap) -> None:
        """Under the lock: replace them all, because the box's files have been replaced."""
        with self._replacing:
            if not self._closed:
                self.all, self._pack = MappingProxyType({**state}), None
                self.generation += 1

    def save(self) -> None:
        """Under the lock: save them now, if they are kept on disk. Releasing the lock saves too."""
        with self._replacing:
            if self._store:
                self.all = self._store.save(self.all, self.generation)

    def close(self) -> None:
        with self._replacing:
            self.all, self._pack, self._store, self._closed = MappingProxyType({}), None, None, True

    @contextlib.contextmanager
    def _synced(self, store: BaselineStore, check: Callable[[], None]) -> Iterator[None]:
        with store.locked(check):
            self.all, self.generation = store.load() or (MappingProxyType({}), self.generation)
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
            raise InvalidArgument(f"Several folders have been pushed. Give one as remote: {quoted(folders)}.")
        if root is not None and root not in folders:
            raise InvalidArgument(
                f"No folder was pushed to {quoted([root])}. Give one of: {quoted(folders)}."
            )
        return root or next(iter(folders))

    def pushed_before(self, root: bytes) -> dict[bytes, Version]:
        """The files below `root` that any push put there, relative to it."""
        found = {}
        # The deepest last: a push into a pushed folder is the more recent record of what lies there.
        for key, baseline in sorted(self.all.items(), key=lambda item: len(item[0])):
            place = base_folder(key, baseline)
            if place == root or relative(place, root) or relative(root, place):
                for path, entry in {**baseline.entries, **baseline.others}.items():
                    inner = relative(path if place == b"." else posixpath.join(place, path), root)
                    if inner and entry.digest and entry.host:
                        found[inner] = entry
        return found

    def pushed_at(self, target: bytes) -> Version | None:
        """As `pushed_before`, for one file, at a cost that does not grow with the number of others."""
        for key in (target, *_keys_above(target)):
            if baseline := self.all.get(key):
                path = relative(target, base_folder(key, baseline)) or b""
                entry = baseline.others.get(path) or baseline.entries.get(path)
                if entry and entry.digest and entry.host:
                    return entry
        return None

    def folders_above(self, target: bytes) -> dict[bytes, bytes]:
        """The pushed folders that hold `target`, nearest last, each with its relative path."""
        return {
            key: path
            for key in reversed(_keys_above(target))
            if key in self.all and self.all[key].rules is not None and (path := relative(target, key))
        }


def _keys_above(target: bytes) -> list[bytes]:
    """The keys that a pushed folder could have if it holds `target`, nearest first."""
    return [*wire.parents(target), b"/" if target.startswith(b"/") else b"."]
