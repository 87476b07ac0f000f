"""Writes the files that sandlot keeps at fixed paths in a box, for programs that read no variable."""

from __future__ import annotations

import os
import stat

from . import linux

MARK = b"Written by sandlot"
"""A settings file is only replaced if it has these words."""

_MAX_SIZE = 16 << 20
_FIRST_USER = 1000


def read(path: str) -> bytes | None:
    """The content of a regular file, or None if there is nothing at `path`. Raises OSError."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_SIZE:
        raise OSError(f"{path} is not a small file")
    with open(path, "rb") as file:
        return file.read()


def write(path: str, content: bytes, *, home: str | None = None) -> None:
    """Replace a file at once, so that no running program reads half of it. In a `home`, its user owns it."""
    if read(path) == content:
        return
    path = os.path.realpath(path)
    _make_folder(os.path.dirname(path), home)
    draft = f"{path}.sandlot-{os.urandom(4).hex()}"
    try:
        with open(draft, "xb") as file:
            file.write(content)
        _give(draft, home)
        linux.rename(draft, path)
    finally:
        remove(draft)


def remove(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)


def write_settings(path: str, content: bytes) -> None:
    """Write a settings file, unless the box has its own. `~/` is every home, and no content removes it."""
    places = [(home + path[1:], home) for home in homes()] if path.startswith("~/") else [(path, None)]
    for place, home in places:
        old = read(place)
        if content and (old is None or MARK in old):
            write(place, content, home=home)
        elif old and MARK in old:
            remove(place)


def homes() -> list[str]:
    """The home folders of root and of the ordinary users, and the one that new users' are copied from."""
    found = [os.environ.get("HOME", ""), "/etc/skel"]
    for line in os.fsdecode(read("/etc/passwd") or b"").splitlines():
        fields = line.split(":")
        if len(fields) == 7 and fields[2].isdecimal() and not 0 < int(fields[2]) < _FIRST_USER:
            found.append(fields[5])
    return [home for home in dict.fromkeys(found) if home != "/" and os.path.isdir(home)]


def _make_folder(path: str, home: str | None) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path), home)
        os.mkdir(path)
        _give(path, home)


def _give(path: str, home: str | None) -> None:
    if home is not None and (status := os.stat(home)).st_uid != os.getuid():
        os.chown(path, status.st_uid, status.st_gid, follow_symlinks=False)
