"""Diff against a snapshot or a fork point. The earlier files are read from a second box that has them."""

import dataclasses
import errno
import functools
import os
from collections.abc import Collection, Mapping

from ...guest import sync_wire as wire
from ...guest.sync_ignore import Rules
from ..baselines.baseline import MAX_TEXT_SIZE, Baseline, Version
from ..baselines.content_pack import ContentPack
from ..baselines.manager import Baselines
from ..baselines.nesting import Nesting
from ..box import commits, queries
from ..box.channel import TransferChannel
from ..box.queries import Limits, error_of, failed, kind_of, parse
from ..changes import Changes
from ..paths import all_parents
from .listing import BoxListing, is_cache
from .moves import MoveFinder
from .operation import Comparison

# In place of the digest of a file that both boxes have with the same stamp.
_NOT_READ = b"not read"
_SECOND = 10**9


def diff_since(
    box: TransferChannel,
    earlier: TransferChannel,
    baselines: Baselines,
    since: str,
    remote: bytes | None,
    limits: Limits,
) -> Changes:
    with baselines.locked(box.check):
        root = remote or _default_root(baselines)
        box.connect()
        earlier.connect()
        if not queries.enter_folder(box, root):
            raise FileNotFoundError(errno.ENOENT, "No such folder in the box", os.fsdecode(root))
        past = _EarlierFolder(earlier, root, _as_pushed(baselines, root), limits)
        listing = _listing(box, root, past.baseline, limits)
        # What counts now may have been there all along, ignored.
        past.include(listing.stamps.keys() - past.entries.keys())
        comparison = Comparison(box, past.baseline, limits, None, listing.has_git)

        def compare(stamps: Mapping[bytes, bytes]) -> None:
            stamps = {path: stamp for path, stamp in stamps.items() if not commits.is_repository(path)}
            past.hash([path for path, stamp in stamps.items() if past.stamp(path) != stamp])
            comparison.add(stamps)

        compare(listing.stamps)
        changes = comparison.changes
        past.read_text([path for path, change in changes.items() if change.before])
        changes |= {path: change._replace(old=past.entries.get(path)) for path, change in changes.items()}
        if any(change.before for change in changes.values()):
            # An ignored file that has not changed is no place to which another can have moved.
            listing.expand(listing.hidden)
            for path in past.unchanged_files(listing.hidden):
                del listing.hidden[path]
        moves = MoveFinder(box, listing, past.baseline, changes).run()
        moved_to = listing.unignore(moves.values())
        past.include(moved_to)
        compare(moved_to)
        ignored, ignored_folders = listing.ignored()
        ignored = past.changed_ignored(box, ignored, {*listing.stamps, *all_parents(listing.stamps)})
        comparison.finish(moves, ignored_folders)
        repositories = listing.repositories | past.repositories
        histories, refused = commits.collect(
            box, earlier, root, sorted(repositories), limits, functools.partial(past.changed, box)
        )
        refused |= comparison.refused
        return Changes(baselines, root, b"", comparison.changes, refused, ignored, moves, since, histories)


def _default_root(baselines: Baselines) -> bytes:
    folders = baselines.folders()
    all_in_workdir = not any(root.startswith(b"/") for root in folders)
    return b"." if len(folders) != 1 and all_in_workdir else baselines.choose(None)


def _as_pushed(baselines: Baselines, root: bytes) -> Baseline:
    """The push's rules, and the files that it sent, which count even if they are ignored."""
    pushed = baselines.folders().get(root)
    files = {
        path: each for path, each in baselines.pushed_before(root).items() if not commits.in_repository(path)
    }
    entries = dict.fromkeys(all_parents(files), Version(wire.FOLDER)) | files
    return Baseline(b"", entries, pushed.rules if pushed else Rules(), {})


def _listing(box: TransferChannel, root: bytes, baseline: Baseline, limits: Limits) -> BoxListing:
    # Folders that were pushed into this one are part of it here.
    return BoxListing(box, root, baseline, Nesting(Baselines(lambda: None), root, b""), limits)


class _EarlierFolder:
    """The folder as it was. Its `baseline` gains digests and content only as they are needed."""

    def __init__(self, box: TransferChannel, root: bytes, pushed: Baseline, limits: Limits) -> None:
        self.entries: dict[bytes, Version] = {}
        self.baseline = dataclasses.replace(pushed, entries=self.entries)
        self._box = box
        self._limits = limits
        self._exists = queries.enter_folder(box, root)
        self._ignored: dict[bytes, bool] = {}
        self.repositories: set[bytes] = set()
        if self._exists:
            listing = _listing(box, root, pushed, limits)
            self._add(listing.stamps)
            self._ignored, self.repositories = listing.ignored()[0], listing.repositories

    def stamp(self, path: bytes) -> bytes | None:
        return self.entries[path].box if path in self.entries else None

    def include(self, paths: Collection[bytes]) -> None:
        self._add(self._stat(paths))

    def hash(self, paths: list[bytes]) -> None:
        wanted = [path for path in paths if path in self.entries and self.entries[path].digest == _NOT_READ]
        for path, (stamp, digest) in queries.digests(self._box, wanted).items():
            if failed(stamp):
                raise error_of(stamp, path)
            self.entries[path] = self.entries[path]._replace(digest=queries.checked_digest(digest))

    def read_text(self, paths: list[bytes]) -> None:
        """Fetch the old content that a patch shows."""
        pack, entries = ContentPack(), self.entries
        small = (path for path in paths if entries[path].size <= MAX_TEXT_SIZE)
        wanted = {path: parse(entries[path].box or b"") for path in small}
        for path, stamp, content in queries.fetch(self._box, wanted, self._limits):
            if failed(stamp):
                raise error_of(stamp, path)
            entries[path] = queries.store_content(pack, stamp, content, only_text=True)

    def unchanged_files(self, stamps: Mapping[bytes, bytes]) -> list[bytes]:
        files = {path: stamp for path, stamp in stamps.items() if kind_of(stamp) in (wire.FILE, wire.LINK)}
        return [path for path, stamp in self._stat(files).items() if _alike(stamp, files[path])]

    def changed(self, box: TransferChannel, tops: set[bytes]) -> set[bytes]:
        """The paths at and below `tops` that `box` has added, changed or deleted, going by their stamps."""
        now, then = _tree(box, tops), _tree(self._box, tops) if self._exists else {}
        paths = now.keys() | then.keys()
        return {path for path in paths if not _alike(now.get(path, b""), then.get(path, b""))}

    def changed_ignored(
        self, box: TransferChannel, ignored: Mapping[bytes, bool], counted: Collection[bytes]
    ) -> dict[bytes, bool]:
        """Those of the paths that are ignored, now or before, in which something has changed."""
        candidates = {**self._ignored, **ignored}
        changed = self.changed(box, {path.rstrip(b"/") for path in candidates}).difference(counted)
        # Running a program writes caches beside it.
        work = {path for path in changed if not (is_cache(path) or is_cache(path + b"/"))}
        changed, work = changed | all_parents(changed), work | all_parents(work)
        return {path: path.rstrip(b"/") not in work for path in candidates if path.rstrip(b"/") in changed}

    def _stat(self, paths: Collection[bytes]) -> dict[bytes, bytes]:
        return queries.stat(self._box, list(paths)) if self._exists else {}

    def _add(self, stamps: Mapping[bytes, bytes]) -> None:
        for path, stamp in stamps.items():
            if failed(stamp) and stamp != b"!ENAMETOOLONG":
                raise error_of(stamp, path)
            kind = kind_of(stamp)
            if kind and not commits.is_repository(path):
                digest = _NOT_READ if kind in (wire.FILE, wire.LINK) else b""
                self.entries[path] = Version(*parse(stamp)[:2], digest, box=stamp)


def _tree(box: TransferChannel, tops: set[bytes]) -> dict[bytes, bytes]:
    """The stamps of those of `tops` that exist, and of all below them."""
    stamps = {path: stamp for path, stamp in queries.stat(box, list(tops)).items() if stamp}
    return stamps | queries.walk(box, [path for path in stamps if kind_of(stamps[path]) == wire.FOLDER])


def _alike(one: bytes, other: bytes) -> bool:
    """Compare what a copy keeps of two stamps. Some snapshots keep only whole seconds."""
    if kind_of(one) in (0, wire.FOLDER) or not kind_of(other):
        return one == other or kind_of(one) == kind_of(other) == wire.FOLDER
    new, old = parse(one), parse(other)
    unit = 1 if new.mtime % _SECOND and old.mtime % _SECOND else _SECOND
    return new[:2] == old[:2] and new.mtime // unit == old.mtime // unit
