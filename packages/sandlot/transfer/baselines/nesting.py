"""Folders that were pushed into one another. Each path in the box is in the diff of only one of them."""

import os
from collections.abc import Callable, Mapping
from typing import TypeVar

from ...guest import sync_wire as wire
from ..paths import relative
from .baseline import Baseline, Version, WriteIntent
from .manager import Baselines

T = TypeVar("T")


class Nesting:
    """The pushed folders above and below `root`, which is pushed from `local`. Paths are relative to it."""

    def __init__(self, baselines: Baselines, root: bytes, local: bytes) -> None:
        self._baselines = baselines
        self._root = root
        self._local = local
        folders = baselines.folders()
        self.inner = {path: folders[key] for key in sorted(folders) if (path := relative(key, root))}
        """By their paths, each before those that it holds."""
        self._outer = [(path, folders[key]) for key, path in baselines.folders_above(root).items()]

    def foreign_test(self, own: Baseline) -> Callable[[bytes], bool]:
        """A test for the paths that belong in another folder's diff."""

        def is_foreign(path: bytes) -> bool:
            for folder in (path, *wire.parents(path)) if self.inner else ():
                if inner := self.inner.get(folder):
                    rest = path[len(folder) + 1 :]
                    if self._is_part(folder, inner) or rest in inner.entries:
                        return True
                    # What was there before a folder from elsewhere came stays this one's.
                    if path not in own.entries and rest not in inner.others:
                        return True
            if path in own.entries:
                return False
            return any(
                path in own.others or place + b"/" + path in outer.entries
                for place, outer in self._outer
                if os.path.join(outer.local, place) != self._local
            )

        return is_foreign if self.inner or self._outer else lambda _: False

    def inherited(self) -> Baseline | None:
        """This folder's share of the baseline of one above, if it was pushed as a part of that."""
        for place, outer in reversed(self._outer):
            if os.path.join(outer.local, place) == self._local:
                entries, others = _below(place, outer.entries), _below(place, outer.others)
                return Baseline(self._local, entries, outer.rules, others)
        return None

    def latest(self, entries: Mapping[bytes, Version]) -> Mapping[bytes, Version]:
        """`entries`, updated from the subfolders that were also pushed by themselves."""
        for place, inner in self.inner.items():
            if self._is_part(place, inner):
                rest = {path: each for path, each in entries.items() if not relative(path, place)}
                entries = rest | {place + b"/" + path: each for path, each in inner.entries.items()}
        return entries

    def record(self, written: Mapping[bytes, Version], pending: Mapping[bytes, WriteIntent]) -> None:
        """Record in the baselines below what this push wrote there, so that it is no change."""
        for place, inner in self.inner.items():
            own = self._is_part(place, inner)
            updated = inner.with_writes(_below(place, written), _below(place, pending), own=own)
            self._baselines.put(place if self._root == b"." else os.path.join(self._root, place), updated)

    def _is_part(self, place: bytes, inner: Baseline) -> bool:
        """Whether the folder at `place` was pushed from the matching subfolder on the host."""
        return os.path.join(self._local, place) == inner.local


def _below(folder: bytes, found: Mapping[bytes, T]) -> dict[bytes, T]:
    return {rest: value for path, value in found.items() if (rest := relative(path, folder))}
