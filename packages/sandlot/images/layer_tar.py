"""Between a `FileTree` and a tar file in the form of an OCI layer. All of this blocks."""

import dataclasses
import decimal
import heapq
import itertools
import stat
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from ..base.errors import InvalidArgument, TooLarge
from .archives import open_archive
from .file_tree import WHITEOUT, Entry, FileTree, Spool, has_attributes

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_TYPES = {
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFREG: tarfile.REGTYPE,
}
_KINDS = {value: key for key, value in _TYPES.items()}
_SECOND = 10**9
_MAX_TIME = decimal.Decimal(1 << 33)
_MAX_FILE_SIZE = 1 << 44
# The map of a sparse file counts as a header, which readers limit to 1 MiB.
_MAX_PARTS = 20_000
# The holes that do not fit there are filled, with at most this much more than all files' own content.
_MAX_FILLED = 1 << 30
_MAX_PLAIN_SIZE = 8**11 - 1
_END = bytes(2 * tarfile.BLOCKSIZE)


def read_layer(tree: FileTree, file: IO[bytes], *, at: str = "", inside: str = "") -> None:
    """Lay a plain tar file over `tree`, at the path `at`. `file` is only read forwards.

    With `at`, it is a copy of a folder, and has no whiteouts. With `inside`, only that folder of it is taken.
    Devices are left out.
    """
    # A whiteout is for the layers below, wherever it comes in its own.
    deletions: list[tuple[str, Entry]] = []
    own = FileTree(tree.spool, is_layer=True)

    def place(name: str) -> str | None:
        path = "/".join(part for part in name.split("/") if part not in ("", "."))
        if inside and not f"{path}/".startswith(f"{inside}/"):
            return None
        return f"{at}/{path[len(inside) :].lstrip('/')}".strip("/")

    for member in _members(file):
        tree.spool.check()
        if (path := place(member.name)) is None or member.ischr() or member.isblk():
            continue
        folder, _, name = path.rpartition("/")
        if name == _OPAQUE and not at:
            deletions.append((folder, Entry(stat.S_IFDIR, opaque=True)))
        elif name.startswith(_WHITEOUT) and not at:
            deletions.append((f"{folder}/{name.removeprefix(_WHITEOUT)}".lstrip("/") or ".", Entry(WHITEOUT)))
        else:
            entry = (
                _linked(own, member, place(member.linkname)) if member.islnk() else _entry(tree, member, file)
            )
            own.add(path, entry)
            continue
        # So that they count towards the limit as they come.
        own.count(path)
    for path, entry in deletions:
        # Below a file that this layer replaces with a folder, there is nothing to delete.
        if not tree.is_behind_a_file(path):
            tree.add(path, entry)
    for path, entry in own.entries():
        tree.add(path, dataclasses.replace(entry, opaque=False) if entry.kind == stat.S_IFDIR else entry)


def write_layer(spool: Spool, entries: Iterable[tuple[str, Entry]], *, sparse: bool) -> Iterator[bytes]:
    """Yield a tar file. Without `sparse`, holes are written as zeros."""
    first_paths: dict[Entry, str] = {}
    room = _MAX_FILLED
    for path, entry in entries:
        folder, slash, name = path.rpartition("/")
        if entry.kind == WHITEOUT:
            yield _header(tarfile.TarInfo(f"{folder}{slash}{_WHITEOUT}{name}"))
            continue
        member = _member(path or ".", entry)
        if entry.kind != stat.S_IFREG:
            yield _header(member)
        elif first_paths.setdefault(entry, path) != path:
            member.type, member.linkname = tarfile.LNKTYPE, first_paths[entry]
            yield _header(member)
        elif sparse:
            parts, stored = _parts(entry), sum(length for _, length, _ in entry.extents or ())
            filled = sum(end - start for start, end in parts) - stored
            room += stored - filled
            if room < 0:
                raise TooLarge(f"The file {path!r:.200} has too many holes: over {_MAX_PARTS:,} large ones.")
            yield from _file(spool, member, entry, parts)
        else:
            yield from _file(spool, member, entry, [(0, entry.size)])
        if entry.opaque and path:
            yield _header(tarfile.TarInfo(f"{path}/{_OPAQUE}"))
    yield _END


def _members(file: IO[bytes]) -> Iterator[Any]:
    archive: Any
    with open_archive(file, "r:") as archive:
        archive.encoding = "utf-8"
        while member := archive.next():
            # The tree has limits of its own.
            archive.members.clear()
            archive.listed = 0
            stored = member.size if member.sparse is None else sum(size for _, size in member.sparse)
            if stored < 0:
                raise ValueError("a size is negative")
            if member.isreg():
                # tarfile gets this wrong for a sparse file with over 8 GiB of data.
                archive.offset = member.offset_data + stored + -stored % tarfile.BLOCKSIZE
            yield member


def _linked(layer: FileTree, member: tarfile.TarInfo, target: str | None) -> Entry:
    entry = None if target is None else layer.find(target)
    if entry is None or entry.kind == stat.S_IFDIR:
        raise InvalidArgument(
            f"{member.name!r:.200} is a hard link to {member.linkname!r:.200}, which is no file in its layer."
        )
    return entry


def _entry(tree: FileTree, member: Any, file: IO[bytes]) -> Entry:
    kind = stat.S_IFREG if member.isreg() else _KINDS[member.type]
    seconds = decimal.Decimal(member.exact_mtime or member.mtime)
    mtime = int(max(-_MAX_TIME, min(_MAX_TIME, seconds)) * _SECOND)
    if min(member.uid, member.gid) < 0:
        raise ValueError("an owner is negative")
    entry = Entry(
        kind, member.mode, member.uid, member.gid, mtime, stripped=has_attributes(member.attributes)
    )
    if kind == stat.S_IFLNK:
        entry.link = member.linkname
        if not entry.link or "\0" in entry.link:
            raise ValueError("a symlink has no proper target")
    elif kind == stat.S_IFREG:
        parts = [(0, member.size)] if member.sparse is None else [each for each in member.sparse if each[1]]
        edges = [0, *(edge for start, size in parts for edge in (start, start + size)), member.size]
        if edges != sorted(edges) or member.size > _MAX_FILE_SIZE:
            raise ValueError("a file's size, or the map of its holes, is impossible")
        entry.size, entry.extents = member.size, tree.spool.add(file.read, parts)
    return entry


def _member(path: str, entry: Entry) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path)
    member.type, member.mode, member.linkname = _TYPES[entry.kind], entry.mode, entry.link
    member.uid, member.gid, member.mtime = entry.uid, entry.gid, (entry.mtime or 0) // _SECOND
    if entry.mtime and entry.mtime % _SECOND:
        member.pax_headers = {"mtime": f"{decimal.Decimal(entry.mtime).scaleb(-9):f}"}
    return member


def _parts(entry: Entry) -> list[tuple[int, int]]:
    """The start and the end of each part of a file to write. Small holes are filled if there are too many."""
    extents = [
        (offset, offset + length) for offset, length, _ in (*(entry.extents or ()), (entry.size, 0, 0))
    ]
    holes = [(end, start) for (_, end), (start, _) in itertools.pairwise(extents) if end < start]
    kept = sorted(heapq.nlargest(_MAX_PARTS - 1, holes, key=lambda hole: hole[1] - hole[0]))
    edges = [extents[0][0], *itertools.chain(*kept), entry.size]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _file(
    spool: Spool, member: tarfile.TarInfo, entry: Entry, parts: list[tuple[int, int]]
) -> Iterator[bytes]:
    holes = b""
    if parts != [(0, entry.size)]:
        # GNU's format 1.0, which tarfile reads but does not write.
        numbers = [len(parts), *(number for start, end in parts for number in (start, end - start))]
        holes = "".join(f"{number}\n" for number in numbers).encode()
        holes += bytes(-len(holes) % tarfile.BLOCKSIZE)
    member.size = len(holes) + sum(end - start for start, end in parts)
    if holes:
        fields = {"major": "1", "minor": "0", "name": member.name, "realsize": str(entry.size)}
        # Before the real size, which must win.
        stored = {"size": str(member.size)} if member.size > _MAX_PLAIN_SIZE else {}
        member.pax_headers = {
            **member.pax_headers,
            **stored,
            **{f"GNU.sparse.{k}": v for k, v in fields.items()},
        }
        member.name = "GNUSparseFile.0/file"
    yield _header(member) + holes
    yield from spool.chunks(entry, parts)
    yield bytes(-member.size % tarfile.BLOCKSIZE)


def _header(member: tarfile.TarInfo) -> bytes:
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
