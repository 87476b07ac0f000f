"""The three-way comparison behind a push."""

import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass

from ...guest import sync_wire as wire
from ...guest.sync_ignore import Rules
from ..baselines.baseline import Version, same
from ..box import queries
from ..box.channel import TransferChannel
from ..box.queries import failed, kind_of, parse
from ..host.protected_paths import in_git
from ..host.tree import HostTree
from ..paths import within
from .likely_secrets import has_secret_name
from .source import PushSource

MAX_BOX_FILES = 2_000_000
_UNKNOWN = Version(0)
_LOOSE_OBJECT = re.compile(rb"objects/\w\w/\w+")
# Git rewrites these in passing, on either side: the index even for `git status`.
_VOLATILE = (b"index", b"logs/HEAD")


@dataclass
class PushPlan:
    """What a push must send, delete or keep, and where it conflicts."""

    _box: TransferChannel
    tree: HostTree
    source: PushSource
    _base: Mapping[bytes, Version]
    stamps: dict[bytes, bytes]
    related: bool
    """Whether `_base` came from this same source. If not, it only protects the box's changes."""

    def __post_init__(self) -> None:
        self.entries = dict(self._base) if self.related else {}
        self.send: list[bytes] = []
        self.adopt: list[bytes] = []
        """Already the same in the box, so only the baseline needs them."""
        self.rebase: list[bytes] = []
        """The box has edited the host's version, which it has from git. The baseline needs that version."""
        self.remove: set[bytes] = set()
        self.kept: list[bytes] = []
        self.conflicts: list[bytes] = []
        self.unchanged = 0
        self.in_box: dict[bytes, Version | None] = {}
        """What the box has at the paths that had to be compared."""
        self._committed: set[bytes] = set()
        """The `.git/` folders in which the box has moved `HEAD`, or the branch that the host is on."""

    def make(self, *, overwrite: bool, mirror: bool) -> None:
        doubtful = []
        handled = self._plan_git_objects() | self.source.held
        for path, stamp in self.source.stamps.items():
            entry, theirs = self.entries.get(path), self.stamps.get(path)
            if path in handled:
                continue
            if entry is None and not theirs and path not in self.source.shared:
                self.send.append(path)
            elif entry is None or entry.host != stamp or entry.box != theirs:
                doubtful.append(path)
            elif entry.digest:
                self.unchanged += 1
            elif overwrite or mirror:
                # A folder's permissions are no change, but a mirror has the host's.
                doubtful.append(path)
        self.in_box = self._in_box(doubtful)
        for path in doubtful:
            self._decide(path, self.in_box[path], overwrite or path in self.source.replaceable, mirror)
        self._update_equivalents()
        self._drop_deleted(overwrite)
        for index in {folder + b"index" for folder in self._committed}.intersection(self.send):
            # Under the box's own commits, the host's index would stage their reversal.
            self.send.remove(index)
            self.source.refused[index] = "the box has commits of its own, so it keeps its own index"
        self._resolve_obstacles(overwrite or mirror)

    def send_all(self) -> None:
        """Plan to send every path, whatever the box has there."""
        self.send = [*self.source.stamps]
        self._resolve_obstacles(force=True)

    def mirror(self, listed: Mapping[bytes, bytes], nested: set[bytes], *, overwrite: bool) -> None:
        """Delete what the host doesn't have. What a push leaves out is left alone."""
        extra = self._not_on_host({*listed, *self.entries}, nested)
        in_box = self._in_box(
            [path for path in extra if path in self.entries and path not in self.source.replaceable]
        )
        for path in extra:
            if not self.stamps.get(path):
                self.entries.pop(path, None)
            elif path in in_box and not overwrite and not same(in_box[path], self.entries[path]):
                self.conflicts.append(path)
            elif not failed(self.stamps[path]):
                self.remove.add(path)

    def prune(self, nested: set[bytes], *, overwrite: bool) -> None:
        """Delete the files that the host has deleted. Folders stay, since the box may have added to them."""
        known = self.entries.keys() | self.source.replaceable
        for path, theirs in self._in_box(self._not_on_host(known, nested)).items():
            if theirs is None or theirs is _UNKNOWN or theirs.kind == wire.FOLDER:
                continue
            if overwrite or path in self.source.replaceable or same(theirs, self.entries[path]):
                self.remove.add(path)
            else:
                self.kept.append(path)

    def _not_on_host(self, paths: set[bytes], nested: set[bytes]) -> list[bytes]:
        source = self.source
        spared = nested | {path.rstrip(b"/") for path in (*source.ignored, *source.secrets, *source.refused)}
        absent = paths - source.stamps.keys() - source.held
        return [
            path for path in absent if not (within(path, spared) or in_git(path) or has_secret_name(path))
        ]

    def is_shared(self, path: bytes, version: Version) -> bool:
        return self.source.shared.get(path) == (version.mode & stat.S_IXUSR, version.digest)

    def others(self, listed: Mapping[bytes, bytes]) -> dict[bytes, Version]:
        paths = [path for path in listed if path not in self.source.stamps and path not in self.remove]
        return {path: entry for path, entry in self._in_box(paths).items() if entry}

    def _plan_git_objects(self) -> set[bytes]:
        """Plan the files of `.git` that need no comparison, and return their paths."""
        handled = set()
        for path in (*self.source.made, *self.source.host_paths):
            folder, name = _split_git(path)
            if not folder:
                continue
            if self.stamps.get(path):
                if _LOOSE_OBJECT.fullmatch(name):
                    # It is the same object, even if the box has compressed it differently.
                    handled.add(path)
            elif name.startswith(b"objects/") or not self.stamps.get(folder + b"HEAD"):
                # The box has pruned it, or lost the whole repository.
                handled.add(path)
                self.send.append(path)
        return handled

    def _decide(self, path: bytes, theirs: Version | None, overwrite: bool, mirror: bool) -> None:
        base, ours = self._base.get(path), self._on_host(path)
        if ours is None:
            return
        if same(ours, theirs):
            known = theirs if overwrite or mirror else base
            if ours.kind == wire.FOLDER and (base is None or known is None or known.mode != ours.mode):
                self.send.append(path)
            elif self.related and base is not None and same(ours, base):
                self.entries[path] = base._replace(host=ours.host, box=self.stamps[path])
            else:
                self.adopt.append(path)
            self.unchanged += ours.kind != wire.FOLDER
        elif self.is_shared(path, ours) and not (overwrite or mirror):
            self.rebase.append(path)
            self.kept.append(path)
        elif overwrite or same(theirs, base) or (base is None and not self.related):
            self.send.append(path)
        elif self.related and same(ours, base):
            if mirror and not in_git(path):
                self.send.append(path)
            elif ours.kind != wire.FOLDER and not in_git(path):
                self.kept.append(path)
            folder, name = _split_git(path)
            if name == b"HEAD" or self.source.made.get(folder + b"HEAD") == b"ref: %s\n" % name:
                self._committed.add(folder)
        elif _split_git(path)[1] in _VOLATILE:
            self.send.append(path)
        else:
            self.conflicts.append(path)

    def _update_equivalents(self) -> None:
        """Update them for unchanged files too, since they depend on git's settings."""
        for path, equivalent in self.source.equivalents.items():
            entry = self.entries.get(path)
            if entry and entry.equivalent != equivalent and entry.host == self.source.stamps.get(path):
                self.entries[path] = entry._replace(equivalent=equivalent)

    def _drop_deleted(self, overwrite: bool) -> None:
        deleted = self.entries.keys() - self.source.stamps.keys() - self.source.held
        for path in [path for path in deleted if not self.stamps.get(path)]:
            del self.entries[path]
            deleted.remove(path)
        # A branch that the host has deleted goes, and so does the state of a merge that it has finished.
        stale = []
        for path in deleted:
            folder, name = _split_git(path)
            if folder + b"HEAD" in self.source.made and name.partition(b"/")[0] != b"objects":
                stale.append(path)
        for path, theirs in self._in_box(stale).items():
            if overwrite or same(theirs, self.entries[path]):
                self.remove.add(path)

    def _resolve_obstacles(self, force: bool) -> None:
        """Deal with files that have become folders or the reverse, and with folders that the box deleted."""
        if not self.stamps:
            return
        sending = set(self.send)
        for folder in {path.rpartition(b"/")[0] for path in sending} - {b""}:
            for parent in {folder, *wire.parents(folder)} - sending:
                if not self.stamps.get(parent):
                    sending.add(parent)
                elif kind_of(self.stamps[parent]) != wire.FOLDER:
                    self.conflicts.append(parent)
        self.send = list(sending)
        emptied = set()
        for path in sending:
            if kind := kind_of(self.stamps.get(path, b"")):
                if (kind == wire.FOLDER) != (kind_of(self.source.stamps[path]) == wire.FOLDER):
                    self.remove.add(path)
                    emptied |= {path} if kind == wire.FOLDER else set()
            elif self.stamps.get(path):
                raise queries.error_of(self.stamps[path], path)
        if emptied:
            found = queries.scan(self._box, Rules(), MAX_BOX_FILES)
            inside = {path: stamp for path, stamp in found.items() if within(path, emptied)}
            self.stamps |= inside
            self.remove |= inside.keys()
            if not force:
                now = self._in_box(list(inside))
                self.conflicts += [path for path in inside if not same(now[path], self._base.get(path))]

    def _on_host(self, path: bytes) -> Version | None:
        stamp, entry = self.source.stamps[path], self.entries.get(path)
        if entry is not None and entry.host == stamp:
            return entry
        status = parse(stamp)
        if status.kind == wire.FOLDER:
            return Version(status.mode, host=stamp)
        if path in self.source.made:
            return Version(status.mode, status.size, wire.digest(self.source.made[path]), stamp)
        if path not in self.source.host_paths:
            return self.tree.version(path, self._box.check)
        folder, name = os.path.split(self.source.host_paths[path])
        with HostTree(folder) as tree:
            return tree.version(name, self._box.check)

    def _in_box(self, paths: list[bytes]) -> dict[bytes, Version | None]:
        found: dict[bytes, Version | None] = {}
        to_read = []
        for path in paths:
            stamp, base = self.stamps.get(path, b""), self._base.get(path)
            if not stamp:
                found[path] = None
            elif base is not None and base.digest and base.box == stamp:
                found[path] = base
            elif kind_of(stamp) in (wire.FILE, wire.LINK):
                to_read.append(path)
            else:
                found[path] = _UNKNOWN if failed(stamp) else Version(parse(stamp).mode)
        for path, (stamp, digest) in queries.digests(self._box, to_read).items():
            found[path] = _UNKNOWN
            if not failed(stamp):
                self.stamps[path], status = stamp, parse(stamp)
                found[path], base = Version(status.mode, status.size, digest, box=stamp), self._base.get(path)
                if self.related and base and base.is_checkout(status.mode, digest, status.mtime):
                    found[path] = base
        return found


def _split_git(path: bytes) -> tuple[bytes, bytes]:
    """The `.git/` folder that a path is in, and its name there. Both are empty for any other path."""
    above, found, name = (b"/" + path).partition(b"/.git/")
    return ((above + found)[1:], name) if found else (b"", b"")
