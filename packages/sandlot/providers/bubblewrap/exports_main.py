"""Reads a stored layer or image, or writes one: `read|write ROOT LIST DATA FIRST_ID IDS`.

It is a script that the launcher runs, because only the launcher may read, and give away, the files of all of
a box's users. LIST has a line of JSON for each path, after the line of its folder. DATA holds the content.
A box's root is FIRST_ID here, and it has IDS ids. No box is writing to ROOT.
"""

import contextlib
import errno
import json
import os
import stat
import sys
from collections.abc import Iterator
from typing import IO, Any

_OPAQUE = "user.overlay.opaque"
# Where a box has only one id, a file's owner is noted here, for the next export.
_OWNER = "user.sandlot.owner"
_WHITEOUT = 0
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


def _attribute(path: str, name: str) -> bytes:
    try:
        return os.getxattr(path, name, follow_symlinks=False)
    except OSError:
        return b""


def _copy(source: int, offset: int, length: int, target: int) -> None:
    end = offset + length
    while offset < end:
        sent = os.sendfile(target, source, offset, end - offset)
        if not sent:
            raise OSError(errno.EIO, "a file is shorter than it was")
        offset += sent


def _store(path: str, size: int, data: int) -> Iterator[list[int]]:
    """Append all of a file but its holes to `data`, and yield where each part is."""
    source, at = os.open(path, os.O_RDONLY | os.O_NOFOLLOW), 0
    while at < size:
        try:
            at = os.lseek(source, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        length = os.lseek(source, at, os.SEEK_HOLE) - at
        yield [at, length, os.lseek(data, 0, os.SEEK_END)]
        _copy(source, at, length, data)
        at += length
    os.close(source)


def _owner(path: str, status: os.stat_result, first_id: int, ids: int) -> list[int]:
    noted = _attribute(path, _OWNER).split(b":") if ids == 1 else []
    if len(noted) == 2 and all(part.isdigit() and len(part) < 6 for part in noted):
        return [int(part) for part in noted]
    return [each - first_id if 0 <= each - first_id < ids else 0 for each in (status.st_uid, status.st_gid)]


def read(listing: IO[str], data: int, first_id: int, ids: int) -> None:
    pending, first_paths = [""], dict[int, str]()
    while pending:
        path = pending.pop()
        here = path or "."
        status = os.lstat(here)
        kind = stat.S_IFMT(status.st_mode)
        uid, gid = _owner(here, status, first_id, ids)
        entry: dict[str, Any] = {"kind": kind, "mode": status.st_mode, "uid": uid, "gid": gid}
        entry["mtime"] = status.st_mtime_ns
        with contextlib.suppress(OSError):
            entry["attributes"] = os.listxattr(here, follow_symlinks=False)
        if kind == stat.S_IFDIR:
            entry["opaque"] = bool(path) and _attribute(here, _OPAQUE) == b"y"
            pending += (os.path.join(path, name) for name in os.listdir(here))
        elif kind == stat.S_IFLNK:
            entry["link"] = os.readlink(here)
        elif kind == stat.S_IFREG:
            if status.st_nlink > 1 and first_paths.setdefault(status.st_ino, path) != path:
                entry = {"same_as": first_paths[status.st_ino]}
            else:
                entry |= {"size": status.st_size, "extents": list(_store(here, status.st_size, data))}
        elif kind != stat.S_IFIFO:
            # A socket means nothing without its process, but it too hides what is below it.
            entry = {"kind": _WHITEOUT}
        listing.write(json.dumps([path, entry]) + "\n")


def write(listing: IO[str], data: int, first_id: int, ids: int) -> None:
    def describe(path: str, entry: dict[str, Any]) -> None:
        uid, gid = (entry["uid"], entry["gid"]) if ids > 1 else (0, 0)
        if (uid, gid) != (entry["uid"], entry["gid"]):
            # A symlink can't have one.
            with contextlib.suppress(OSError):
                os.setxattr(path, _OWNER, b"%d:%d" % (entry["uid"], entry["gid"]), follow_symlinks=False)
        os.chown(path, first_id + uid, first_id + gid, follow_symlinks=False)
        if entry["kind"] != stat.S_IFLNK:
            os.chmod(path, entry["mode"])
        os.utime(path, ns=(entry["mtime"] or 0,) * 2, follow_symlinks=False)

    # Nothing is replaced, and each parent is a folder that was made here. So no path leads through a symlink.
    folders: dict[str, dict[str, Any]] = {}
    files = set()
    for path, entry in map(json.loads, listing):
        above, _, name = path.rpartition("/")
        if path and (above not in folders or name in ("", ".", "..") or path.startswith("/")):
            raise OSError(errno.EINVAL, "a path is not in a folder")
        if entry.get("same_as") in files:
            os.link(entry["same_as"], path, follow_symlinks=False)
        elif entry["kind"] == stat.S_IFDIR:
            if path:
                os.mkdir(path, 0o700)
            if entry["opaque"]:
                os.setxattr(path, _OPAQUE, b"y")
            folders[path] = entry
        else:
            _make(path, entry, data)
            describe(path, entry)
            if entry["kind"] == stat.S_IFREG:
                files.add(path)
    for path, entry in reversed(folders.items()):
        describe(path or ".", entry)


def _make(path: str, entry: dict[str, Any], data: int) -> None:
    if entry["kind"] == stat.S_IFLNK:
        os.symlink(entry["link"], path)
    elif entry["kind"] == stat.S_IFREG:
        target = os.open(path, _CREATE, 0o600)
        for offset, length, place in entry["extents"]:
            os.lseek(target, offset, os.SEEK_SET)
            _copy(data, place, length, target)
        os.ftruncate(target, entry["size"])
        os.close(target)
    else:
        os.mknod(path, stat.S_IFIFO if entry["kind"] == stat.S_IFIFO else stat.S_IFCHR, 0)


def main(how: str, root: str, list_file: str, data_file: str, *numbers: str) -> None:
    with open(list_file, "w" if how == "read" else "r", encoding="ascii") as listing:
        data = os.open(data_file, os.O_RDWR)
        os.chdir(root)
        (read if how == "read" else write)(listing, data, *map(int, numbers))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"{error.filename!a:.200}: {error.strerror}" if error.filename else error.strerror)
    print("done")
