"""Writes the files that sandlot keeps at fixed paths in a box, for programs that read no variable."""

from __future__ import annotations

import binascii
import os
import stat

from . import linux
from .accounts import UnknownAccount, find

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MARK = b"Written by sandlot"
"""A settings file is only replaced if it has these words, and has not been edited since."""
_AS, _CHECKSUM = MARK + b" as ", b", checksum "
_MAX_HEAD = 1000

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


def write(path: str, content: bytes) -> None:
    """Give a file that content, following symlinks and making folders."""
    if read(path) != content:
        path = os.path.realpath(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace(path, content)


def replace(path: str, content: bytes) -> None:
    """Replace whatever has that name at once, so that no running program reads half of a file."""
    draft = f"{path}.sandlot-{os.urandom(4).hex()}"
    try:
        with open(draft, "xb") as file:
            file.write(content)
        linux.rename(draft, path)
    finally:
        remove(draft)


def remove(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)


def written_as(content: bytes) -> str | None:
    """The path that `write_settings` was given for a file, if it wrote that file."""
    path, found, _ = content[:_MAX_HEAD].partition(_AS)[2].partition(_CHECKSUM)
    return os.fsdecode(path) if found else None


def is_edited(content: bytes) -> bool:
    """Whether this is a file that `write_settings` wrote, and something else has changed."""
    if (path := written_as(content)) is None:
        return False
    before, _, after = content.partition(_AS + os.fsencode(path) + _CHECKSUM)
    return content != _with_checksum(path, before + MARK + after[8:])


def _with_checksum(path: str, content: bytes) -> bytes:
    return content.replace(MARK, _AS + os.fsencode(path) + _CHECKSUM + b"%08x" % binascii.crc32(content), 1)


def write_settings(path: str, content: bytes) -> None:
    """Write a settings file, unless the box has its own. `~/` is every home, and no content removes it."""

    def update(place: str) -> None:
        old = read(place)
        if old is not None and (MARK not in old or is_edited(old)):
            return
        if content:
            write(place, _with_checksum(path, content))
        else:
            remove(place)

    if path.startswith("~/"):
        in_each_home(lambda home: update(home + path[1:]))
    else:
        update(path)


def in_each_home(step: Callable[[str], None]) -> None:
    """Call `step` for each home, with only the rights of its user, who may have put symlinks there."""
    for home, listed in _homes().items():
        try:
            uid = 0 if _is_roots(home) else listed or os.stat(home).st_uid
            if uid and not os.geteuid():
                from . import identity

                identity.ActingAs(find(str(uid))).call(step, home)
            else:
                step(home)
        except (OSError, UnknownAccount):
            # One user's folder must not keep the others from having theirs done.
            continue


def _is_roots(folder: str) -> bool:
    """Whether only root can change a folder, or where its path leads."""
    status, above = os.stat(folder), os.path.dirname(folder)
    if status.st_uid or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    return above in (folder, "") or _is_roots(above)


def _homes() -> dict[str, int]:
    """The homes of root and of the ordinary users, with their uids, and the template for new ones."""
    found = {os.environ.get("HOME", ""): 0, "/etc/skel": 0}
    for line in os.fsdecode(read("/etc/passwd") or b"").splitlines():
        fields = line.split(":")
        if len(fields) == 7 and fields[2].isdecimal() and not 0 < int(fields[2]) < _FIRST_USER:
            found.setdefault(fields[5], int(fields[2]))
    return {home: uid for home, uid in found.items() if home != "/" and os.path.isdir(home)}
