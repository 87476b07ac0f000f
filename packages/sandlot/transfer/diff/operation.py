"""Diff: find what differs from the baseline, and bring it to the host, where the box can't change it."""

import dataclasses
import stat
from collections.abc import Mapping

from ...guest import sync_wire as wire
from ..baselines.baseline import Baseline, Version, same
from ..baselines.content_pack import ContentPack
from ..baselines.manager import Baselines
from ..baselines.nesting import Nesting
from ..box import queries
from ..box.channel import TransferChannel
from ..box.pending import resolve_pending
from ..box.queries import FileStatus, Limits, error_of, failed, parse, unreadable
from ..changes import Changes
from ..host.preflight import PathChange, new_symlinks
from ..host.protected_paths import SPECIAL, ProtectedPaths, in_git
from ..host.tree import HostTree
from ..paths import within
from ..rewind import rewind
from .listing import BoxListing
from .moves import MoveFinder


def diff(box: TransferChannel, baselines: Baselines, remote: bytes | None, limits: Limits) -> Changes:
    with baselines.locked(box.check):
        rewind(baselines)
        root = baselines.choose(remote)
        box.connect()
        resolve_pending(box, baselines, root)
        baseline = baselines.all[root]
        listing = BoxListing(box, root, baseline, Nesting(baselines, root, baseline.local), limits)
        with HostTree(baseline.local) as tree:
            comparison = Comparison(box, baseline, limits, tree, listing.has_git)
            comparison.add(listing.stamps)
            moves = MoveFinder(box, listing, baseline, comparison.changes).run()
            comparison.add(listing.unignore(moves.values()))
            ignored, ignored_folders = listing.ignored()
            comparison.finish(moves, ignored_folders)
        if comparison.fresh:
            entries = {**baseline.entries, **comparison.fresh}
            baselines.put(root, dataclasses.replace(baseline, entries=entries))
        changes, refused = comparison.changes, comparison.refused
        return Changes(baselines, root, baseline.local, changes, refused, ignored, moves)


class Comparison:
    """Compares paths in the box with the baseline, and fetches those that differ.

    `tree` is the folder on the host that the changes are for. Without one, they are for another box.
    """

    def __init__(
        self, box: TransferChannel, baseline: Baseline, limits: Limits, tree: HostTree | None, has_git: bool
    ) -> None:
        self.changes: dict[bytes, PathChange] = {}
        self.refused: dict[bytes, str] = {}
        self.fresh: dict[bytes, Version] = {}
        """Unchanged but for their stamps, as after a fork. Noting those saves reading them again."""
        self._box = box
        self._baseline = baseline
        self._limits = limits
        self._protected = ProtectedPaths(tree) if tree else None
        self._has_git = has_git
        self._pack: ContentPack | None = None

    def add(self, stamps: Mapping[bytes, bytes]) -> None:
        entries, others = self._baseline.entries, self._baseline.others
        wanted: dict[bytes, FileStatus] = {}
        for path, stamp in stamps.items():
            old, other = entries.get(path), others.get(path)
            if (old and old.box == stamp) or (other and other.box == stamp):
                continue
            status = parse(stamp) if stamp and not failed(stamp) else None
            if status and status.kind == wire.FOLDER and same(old or other, Version(status.mode)):
                continue
            self._box.check()
            if why := self._protected and self._protected.refusal(path):
                # Git is at work in there all the time, and the whole of it is named once.
                if not in_git(path.rpartition(b"/")[0]):
                    self.refused[path] = why
            elif failed(stamp):
                self._fail(path, stamp)
            elif status is None:
                self.changes[path] = PathChange(old, None, 0)
            elif status.kind == wire.FOLDER:
                self.changes[path] = PathChange(old, Version(status.mode), status.mtime)
            elif status.kind in (wire.FILE, wire.LINK):
                wanted[path] = status
            else:
                self.refused[path] = SPECIAL
        self._drop_identical(wanted)
        self._fetch(wanted)

    def finish(self, moves: Mapping[bytes, bytes], ignored_folders: set[bytes]) -> None:
        """Take out the changes that can't be applied, and those that only make sense with them."""
        others = self._baseline.others
        for path in ignored_folders:
            self.changes.pop(path, None)
        if self._protected:
            self.refused |= self._protected.refused_symlinks(new_symlinks(self.changes), self._box.check)
        for path in [path for path, change in self.changes.items() if change.before and path in others]:
            if others[path].host and others[path].digest:
                self.refused[path] = "a file from elsewhere was pushed in its place"
        blocked = set(self.refused)
        for path, target in moves.items():
            if within(target, blocked):
                self.refused.setdefault(path, "it was moved to a path that is refused")
        # A folder that something refused has replaced is not simply deleted.
        blocked = set(self.refused)
        self.changes = {path: change for path, change in self.changes.items() if not within(path, blocked)}

    def _fail(self, path: bytes, stamp: bytes) -> None:
        """Handle a path that can't be read. Most errors are raised, since its state is unknown."""
        if stamp == b"!ENAMETOOLONG":
            self.refused[path] = unreadable(stamp)
        elif stamp != b"!ENOENT":
            raise error_of(stamp, path)
        elif path in self._baseline.entries:
            raise queries.changed_error(path)

    def _versions(self, path: bytes) -> list[Version]:
        versions = self._baseline.entries.get(path), self._baseline.others.get(path)
        return [version for version in versions if version]

    def _drop_identical(self, wanted: dict[bytes, FileStatus]) -> None:
        alike = [
            path
            for path, status in wanted.items()
            if any(old.size == status.size or old.equivalent for old in self._versions(path))
        ]
        for path, (stamp, digest) in queries.digests(self._box, alike).items():
            if failed(stamp):
                continue
            status, old = parse(stamp), self._baseline.entries.get(path)
            now = Version(self._mode(status, old), digest=digest)
            if old and (same(now, old) or old.is_checkout(status.mode, digest, status.mtime)):
                self.fresh[path] = old._replace(box=stamp)
                del wanted[path]
            elif same(now, self._baseline.others.get(path)):
                del wanted[path]

    def _fetch(self, wanted: dict[bytes, FileStatus]) -> None:
        if not wanted:
            return
        pack = self._pack = self._pack or ContentPack()
        for path, stamp, content in queries.fetch(self._box, wanted, self._limits, fetched=pack.end):
            if failed(stamp):
                self._fail(path, stamp)
                continue
            old, status = self._baseline.entries.get(path), parse(stamp)
            new = queries.store_content(pack, stamp, content)._replace(mode=self._mode(status, old))
            if not same(old, new):
                self.changes[path] = PathChange(old, new, status.mtime)
        pack.flush()

    def _mode(self, status: FileStatus, old: Version | None) -> int:
        """The mode for the host. Git writes files anew as 644 or 755, and that is no edit."""
        if old is None or old.kind != status.kind or status.kind != wire.FILE:
            return status.mode
        if old.mode == status.mode | stat.S_IWGRP:
            return old.mode
        git_mode = wire.FILE | (0o755 if old.mode & stat.S_IXUSR else 0o644)
        by_git = self._has_git and status.mode == git_mode and not old.is_chmod(status.mode, status.mtime)
        return old.mode if by_git else status.mode
