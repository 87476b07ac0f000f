"""Looking up users and groups in the box's own /etc/passwd and /etc/group, as Docker does.

The C library is not asked: it is the host's in some boxes, and may load modules that the image names.
"""

from __future__ import annotations

import os

_MAX_SIZE = 16 << 20
_MAX_ID = (1 << 31) - 1


class UnknownAccount(Exception):
    """The box has no such "user" or "group", which `kind` says."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.kind = kind


class Account:
    """A user, with the group and the supplementary groups that its processes get."""

    def __init__(self, name: str, uid: int, gid: int, home: str, shell: str) -> None:
        self.name = name
        self.uid = uid
        self.gid = gid
        self.groups = [gid]
        self.listed_home = home
        self.shell = shell or "/bin/sh"

    @property
    def is_root(self) -> bool:
        return self.uid == 0 and self.gid == 0

    @property
    def spare_home(self) -> str:
        """The home that `create(user=...)` makes for a user who has none."""
        return f"/home/{self.name}"

    @property
    def home(self) -> str:
        if self.listed_home in ("", "/", "/nonexistent") and os.path.isdir(self.spare_home):
            return self.spare_home
        return self.listed_home or "/"

    def environment(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}


def find(user: str) -> Account:
    """Look up a name, a uid or `user:group`. A number need not be listed."""
    name, _, group = user.partition(":")
    number = _number(name)
    for entry in _entries("/etc/passwd", 7):
        uid, gid = _number(entry[2]), _number(entry[3])
        if uid is not None and gid is not None and (entry[0] == name if number is None else uid == number):
            account = Account(entry[0], uid, gid, entry[5], entry[6])
            break
    else:
        if number is None and name != "root":
            raise UnknownAccount("user")
        account = Account(name if number else "root", number or 0, 0, "", "")
    if group:
        account.gid = find_group(group)
        account.groups = [account.gid]
        return account
    for entry in _entries("/etc/group", 4):
        gid = _number(entry[2])
        if gid is not None and gid not in account.groups and account.name in entry[3].split(","):
            account.groups.append(gid)
    return account


def find_group(group: str) -> int:
    """Return the gid of a group's name or number."""
    listed = (entry[2] for entry in _entries("/etc/group", 4) if entry[0] == group)
    for text in (group, *listed):
        gid = _number(text)
        if gid is not None:
            return gid
    raise UnknownAccount("group")


def read_text(path: str) -> str:
    """A file of settings, or nothing if it can't be read. This never blocks, even on a FIFO."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            data = os.read(fd, min(os.fstat(fd).st_size or 1 << 16, _MAX_SIZE))
        finally:
            os.close(fd)
    except OSError:
        return ""
    return os.fsdecode(data.replace(b"\0", b"")).lstrip("\ufeff")


def _entries(path: str, width: int) -> list[list[str]]:
    lines = (line.strip() for line in read_text(path).split("\n"))
    return [(line.split(":") + [""] * width)[:width] for line in lines if line and line[0] != "#"]


def _number(text: str) -> int | None:
    is_number = text.isascii() and text.isdigit() and len(text) <= 10
    return int(text) if is_number and int(text) <= _MAX_ID else None
