"""Finding where the content of deleted files has gone, so that a move to an ignored path is no deletion.

A box records no moves, so they are inferred as git infers renames, and from inodes and times. Ignored
folders also hold copies that builds and package managers made, which must not be taken for moves.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Mapping
from posixpath import basename

from ...base.errors import Conflict
from ...guest import sync_wire as wire
from ..baselines.baseline import MAX_TEXT_SIZE, Baseline, Version, is_text
from ..box import queries
from ..box.channel import TransferChannel
from ..box.queries import FileStatus, Limits, kind_of, parse
from ..host.preflight import ChangeMap, PathChange
from .listing import BoxListing, is_cache

_INSTALLED = re.compile(rb"(?:\A|/)(?:node_modules|site-packages|dist-packages)/")
# What may be read from the box for the sake of comparing edited files.
_BUDGET = Limits(size=64 << 20, files=5000)
_COMPARISONS_PER_FILE = 50
_COPIES_SOUGHT, _COPIES_COMPARED = 500, 5
Lines = collections.Counter[bytes]
_Key = Callable[[bytes], bytes]


class MoveFinder:
    """Finds moved files. `run` returns each one's new path by its old path, ignored or not."""

    def __init__(self, box: TransferChannel, listing: BoxListing, baseline: Baseline, changes: ChangeMap):
        self._box = box
        self._listing = listing
        self._entries = baseline.entries
        self._changes = changes
        self._moves: dict[bytes, bytes] = {}
        self._lost = {path: each.before for path, each in changes.items() if each.before and _is_lost(each)}
        self._hidden: dict[bytes, FileStatus] = {}
        self._lines: dict[bytes, Lines | None] = {}
        self._unmoved: list[bytes] = []
        self._hidden_paths: list[bytes] = []
        self._budget = _BUDGET
        self._has_copies: dict[tuple[bytes, ...], bool] = {}

    def run(self) -> dict[bytes, bytes]:
        if not self._lost:
            return {}
        listing = self._listing
        listing.expand(listing.hidden)
        for path, stamp in listing.hidden.items():
            if kind_of(stamp) in (wire.FILE, wire.LINK):
                self._hidden[path] = parse(stamp)
        self._unmoved = sorted(filter(self._is_unmoved, self._entries))
        self._hidden_paths = sorted(self._hidden)
        # The surest evidence first, and at each degree what is in the diff already before what is ignored.
        self._by_inode(self._same_content)
        self._added_by_digest()
        self._by_digest()
        self._by_folder(if_similar=True)
        for key in (basename, _extension, _anything):
            self._added_by_similarity(key)
            self._by_similarity(key)
        self._by_inode(self._same_name)
        self._by_folder(if_similar=False)
        if any(not self._changes[path].after for path in self._lost):
            for path, stamp in listing.hidden.items():
                if stamp == b"!EACCES":
                    # They may be in there.
                    raise queries.error_of(stamp, path)
        return self._moves

    def _by_inode(self, confirm: Callable[[bytes, bytes], bool]) -> None:
        """Match by inode. Inodes are soon reused, so `confirm` must agree."""
        inodes = {self._listing.hidden[path].rpartition(b" ")[2]: path for path in self._hidden}
        for path, old in list(self._lost.items()):
            target = inodes.get(old.box.rpartition(b" ")[2]) if old.box else None
            if target and self._is_candidate(path, target) and confirm(path, target):
                self._match(path, target)

    def _same_content(self, path: bytes, target: bytes) -> bool:
        if self._same_status(path, target):
            return True
        self._read([target])
        return _similar(_lines_of(self._lost[path]), self._lines.get(target))

    def _same_name(self, path: bytes, target: bytes) -> bool:
        return basename(path) == basename(target) and self._could_be_moved(path, target)

    def _added(self) -> dict[bytes, Version]:
        """What is new in the diff, and not yet known to be a moved file."""
        taken = set(self._moves.values())
        return {path: each.after for path, each in self._changes.items() if each.after and path not in taken}

    def _added_by_digest(self) -> None:
        for key in (basename, _anything):
            groups: dict[tuple[bytes, bytes], list[bytes]] = {}
            for path, new in self._added().items():
                groups.setdefault((new.digest, key(path)), []).append(path)
            for path, old in list(self._lost.items()):
                if old.size and (found := groups.get((old.digest, key(path)))):
                    self._match(path, found.pop())

    def _added_by_similarity(self, key: _Key) -> None:
        added = self._added()
        groups = _grouped({path: new.size for path, new in added.items()}, key)
        lines_of = functools.lru_cache(_BUDGET.files)(lambda target: _lines_of(added[target]))
        taken = set()
        for path, old in list(self._lost.items()):
            self._box.check()
            lines = _lines_of(old)
            for target in _nearest(old, groups.get(key(path), [])) if lines else ():
                if target not in taken and _similar(lines, lines_of(target)):
                    taken.add(target)
                    self._match(path, target)
                    break

    def _by_digest(self) -> None:
        sizes = {old.size for old in self._lost.values()}
        alike = [path for path, status in self._hidden.items() if status.size in sizes]
        # An empty file is told from others by its time alone.
        times = {parse(old.box).mtime for old in self._lost.values() if old.box}
        alike = [
            path
            for path in alike
            if self._hidden[path].mtime in times or (self._hidden[path].size and not _is_installed(path))
        ]
        digests = queries.digests(self._box, alike)
        for key in (_last_two_names, basename, _anything):
            groups: dict[tuple[bytes, bytes], dict[bytes, None]] = {}
            for target, (_, digest) in digests.items():
                if target in self._hidden:
                    groups.setdefault((digest, key(target)), {})[target] = None
            for path, old in list(self._lost.items()):
                self._box.check()
                group = groups.get((old.digest, key(path)), {})
                for target in list(itertools.islice(group, _COMPARISONS_PER_FILE)):
                    untouched = self._same_status(path, target) and self._is_candidate(path, target)
                    by_status = untouched and not self._in_copied_folder(path, target)
                    if by_status or (old.size and self._could_be_moved(path, target)):
                        del group[target]
                        self._match(path, target)
                        break

    def _by_folder(self, *, if_similar: bool) -> None:
        """Match files that were beside a moved file, and are now beside it again."""
        moves = self._moves.items()
        folders = dict(_folders(path, target) for path, target in moves if basename(path) == basename(target))
        pairs = [
            (path, folders[folder] + path[len(folder) :])
            for path in self._lost
            for folder in (*(parent + b"/" for parent in wire.parents(path)), b"")
            if folder in folders
        ]
        if if_similar:
            self._read([target for _, target in pairs])
        for path, target in pairs:
            possible = path in self._lost and self._is_candidate(path, target)
            if possible and (not if_similar or self._same_content(path, target)):
                self._match(path, target)

    def _by_similarity(self, key: _Key) -> None:
        if not self._lost:
            return
        sizes = {path: each.size for path, each in self._hidden.items() if not _is_installed(path)}
        groups = _grouped(sizes, key)
        candidates = {
            path: [
                each for each in _nearest(old, groups.get(key(path), [])) if self._could_be_moved(path, each)
            ]
            for path, old in self._lost.items()
            if old.pack and old.kind == wire.FILE
        }
        self._read([target for targets in candidates.values() for target in targets])
        for path, targets in candidates.items():
            self._box.check()
            lines = _lines_of(self._lost[path])
            for target in targets:
                if target in self._hidden and _similar(lines, self._lines.get(target)):
                    self._match(path, target)
                    break

    def _match(self, path: bytes, target: bytes) -> None:
        self._moves[path] = target
        del self._lost[path]
        self._hidden.pop(target, None)

    def _is_candidate(self, path: bytes, target: bytes) -> bool:
        """Whether `target` is of the same kind, and not an editor's backup, such as `a.txt~`."""
        beside = posixpath.dirname(path) == posixpath.dirname(target)
        backup = self._changes[path].after and beside and basename(path) in basename(target)
        return target in self._hidden and self._hidden[target].kind == self._lost[path].kind and not backup

    def _same_status(self, path: bytes, target: bytes) -> bool:
        stamp = self._lost[path].box
        return bool(stamp and parse(stamp)[1:] == self._hidden[target][1:])

    def _could_be_moved(self, path: bytes, target: bytes) -> bool:
        """Whether likeness alone is enough to make it a move."""
        replacement = self._changes[path].after
        return (
            # What a move leaves in its place is small, such as a module that only points to the new one.
            (replacement is None or 2 * replacement.size <= self._lost[path].size)
            and self._is_candidate(path, target)
            and not _is_installed(target)
            and not self._in_copied_folder(path, target)
        )

    def _in_copied_folder(self, path: bytes, target: bytes) -> bool:
        """Whether the target's folder has copies of files that are still in their place, as a build's has."""
        (stem, old_end), (new_stem, new_end) = posixpath.splitext(path), posixpath.splitext(target)
        if basename(stem) != basename(new_stem):
            return False
        # A compiler changes the ending, as from `.ts` to `.js`.
        ends = (old_end, new_end) if old_end != new_end else (b"", b"")
        old, new = _folders(stem, new_stem)
        pair = old, new, *ends
        if pair not in self._has_copies:
            ours, theirs = _under(old, self._unmoved), _under(new, self._hidden_paths)
            if len(ours) < len(theirs):
                paths, places, start, end = self._unmoved, ours, len(old), ends[0]
            else:
                paths, places, start, end = self._hidden_paths, theirs, len(new), ends[1]
            names = (paths[at][start:].removesuffix(end) for at in places[:_COPIES_SOUGHT])
            pairs = ((old + name + ends[0], new + name + ends[1]) for name in names)
            copies = ((each, copy) for each, copy in pairs if copy in self._hidden and self._is_unmoved(each))
            sample = list(itertools.islice(copies, _COPIES_COMPARED))
            self._read([copy for _, copy in sample])
            self._has_copies[pair] = any(self._is_copy(self._entries[each], copy) for each, copy in sample)
        return self._has_copies[pair]

    def _is_copy(self, entry: Version, target: bytes) -> bool:
        if entry.pack:
            return _similar(_lines_of(entry), self._lines.get(target))
        return entry.size == self._hidden[target].size

    def _is_unmoved(self, path: bytes) -> bool:
        """Whether a pushed file is still in its place. An `__init__.py` is alike in any two packages."""
        gone = path in self._lost or path in self._moves
        is_file = path in self._entries and bool(self._entries[path].digest)
        return is_file and not gone and basename(path) != b"__init__.py"

    def _read(self, paths: list[bytes]) -> None:
        wanted: dict[bytes, FileStatus] = {}
        size, files = self._budget
        for path in paths:
            status = self._hidden.get(path)
            is_new = path not in self._lines and path not in wanted
            if status and is_new and files and status.size <= min(size, MAX_TEXT_SIZE):
                wanted[path], size, files = status, size - status.size, files - 1
        limits, self._budget = Limits(2 * _BUDGET.size, len(wanted)), Limits(size, files)
        for path, _, content in queries.fetch(self._box, wanted, limits):
            self._lines[path] = None
            # One that is being rewritten all the time, such as a database, is no moved file.
            with contextlib.suppress(Conflict):
                data = b"".join(content)
                self._lines[path] = _count_lines(data) if is_text(data) else None


def _is_installed(path: bytes) -> bool:
    """Whether a path is in packages or a cache. There, only an inode or a time proves a move."""
    return bool(_INSTALLED.search(path)) or is_cache(path)


def _is_lost(change: PathChange) -> bool:
    """Whether a file or symlink was deleted, or replaced by something else altogether."""
    old, new = change.before, change.after
    if old is None or new is None:
        return new is None
    return old.digest != new.digest and not _similar(_lines_of(old), _lines_of(new))


def _lines_of(entry: Version) -> Lines | None:
    text = entry.text()
    return None if text is None else _count_lines(text)


def _count_lines(text: bytes) -> Lines:
    """Count the bytes that each distinct line makes up."""
    lines: Lines = collections.Counter()
    for line in map(bytes.strip, text.split(b"\n")):
        lines[line] += len(line)
    return lines


def _similar(one: Lines | None, other: Lines | None) -> bool:
    """Whether half of the larger is in both, which is git's rule for a rename."""
    if not one or not other:
        return False
    return 2 * (one & other).total() >= max(one.total(), other.total()) > 0


def _grouped(sizes: Mapping[bytes, int], key: _Key) -> dict[bytes, list[tuple[int, bytes]]]:
    groups: dict[bytes, list[tuple[int, bytes]]] = {}
    for size, path in sorted((size, path) for path, size in sizes.items()):
        groups.setdefault(key(path), []).append((size, path))
    return groups


def _nearest(old: Version, group: list[tuple[int, bytes]]) -> list[bytes]:
    """The paths in a group whose sizes are closest to a file's, and close enough for them to be similar."""
    middle, reach = bisect.bisect(group, (old.size, b"")), _COMPARISONS_PER_FILE // 2
    near = sorted(group[max(0, middle - reach) : middle + reach], key=lambda each: abs(each[0] - old.size))
    return [path for size, path in near if old.size <= 3 * size <= 9 * old.size]


def _under(folder: bytes, paths: list[bytes]) -> range:
    """Where the paths below a folder are in a sorted list. The folder is "" or ends in "/"."""
    if not folder:
        return range(len(paths))
    return range(bisect.bisect_left(paths, folder), bisect.bisect_left(paths, folder[:-1] + b"0"))


def _folders(path: bytes, target: bytes) -> tuple[bytes, bytes]:
    """The two paths without the names that both end in. Each is "" or ends in "/"."""
    old, new = path.split(b"/"), target.split(b"/")
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    return b"".join(name + b"/" for name in old), b"".join(name + b"/" for name in new)


def _last_two_names(path: bytes) -> bytes:
    return b"/".join(path.split(b"/")[-2:])


def _extension(path: bytes) -> bytes:
    return posixpath.splitext(path)[1]


def _anything(path: bytes) -> bytes:
    return b""
