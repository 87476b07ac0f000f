"""The default box's users and groups: Debian's base accounts, and those that the host's packages made.

People and password hashes are never among them.
"""

import os
import re
from pathlib import Path

from ....base import public_files
from . import public

_NOBODY = 65534
_NO_LOGIN = "/usr/sbin/nologin"
# Debian's base-passwd fixes these numbers. Each user is its uid, its gid and its home.
_BASE_USERS = {
    "daemon": (1, 1, "/usr/sbin"),
    "bin": (2, 2, "/bin"),
    "sys": (3, 3, "/dev"),
    "games": (5, 60, "/usr/games"),
    "man": (6, 12, "/var/cache/man"),
    "lp": (7, 7, "/var/spool/lpd"),
    "mail": (8, 8, "/var/mail"),
    "www-data": (33, 33, "/var/www"),
    "backup": (34, 34, "/var/backups"),
}
_BASE_GROUPS = {
    **{name: gid for name, (_, gid, _) in _BASE_USERS.items()},
    "adm": 4,
    "tty": 5,
    "disk": 6,
    "sudo": 27,
    "shadow": 42,
    "utmp": 43,
    "staff": 50,
    "users": 100,
}


def write(root: Path, home: str) -> tuple[set[str], set[str]]:
    """Write passwd, group and their shadows. Returns the names of the users, and of the groups."""
    people = _people()
    groups = {"root": 0, "nogroup": _NOBODY}
    host_groups = [row for row in _rows("/etc/group", 4) if 0 < int(row[2]) < _first_id("GID")]
    for name, gid in (*((row[0], int(row[2])) for row in host_groups), *_BASE_GROUPS.items()):
        if name not in people and name not in groups and gid not in groups.values():
            groups[name] = gid

    users = {"root": (0, 0, home, "/bin/bash"), "nobody": (_NOBODY, _NOBODY, "/nonexistent", _NO_LOGIN)}
    candidates = [
        *((row[0], int(row[2]), int(row[3]), row[5], row[6]) for row in _users() if row[0] not in people),
        *((name, *entry, _NO_LOGIN) for name, entry in _BASE_USERS.items()),
    ]
    for name, uid, gid, folder, shell in candidates:
        if name not in users and all(uid != user[0] for user in users.values()):
            users[name] = uid, gid if gid in groups.values() else _NOBODY, folder, shell

    members = {row[0]: ",".join(name for name in row[3].split(",") if name in users) for row in host_groups}
    by_uid, by_gid = sorted(users, key=users.__getitem__), sorted(groups, key=groups.__getitem__)
    files = {
        "passwd": ["{0}:x:{1}:{2}:{0}:{3}:{4}".format(name, *users[name]) for name in by_uid],
        "shadow": [f"{name}:*:20000:0:99999:7:::" for name in by_uid],
        "group": [f"{name}:x:{groups[name]}:{members.get(name, '')}" for name in by_gid],
        "gshadow": [f"{name}:*::{members.get(name, '')}" for name in by_gid],
    }
    for name, lines in files.items():
        public.write(root, f"/etc/{name}", "\n".join([*lines, ""]))
    return set(users), set(groups)


def _rows(path: str, width: int) -> list[list[str]]:
    rows = (line.split(":") for line in public_files.read_text(path).splitlines())
    return [row for row in rows if len(row) == width and row[2].isdecimal()]


def _users() -> list[list[str]]:
    return [row for row in _rows("/etc/passwd", 7) if row[3].isdecimal()]


def _people() -> set[str]:
    """The accounts that are not the system's. A person may have a low number, as on an old machine."""
    first = _first_id("UID")
    return {
        name
        for name, _, uid, _, _, home, shell in _users()
        if not 0 < int(uid) < first
        or int(uid) == os.geteuid()
        or (home.startswith("/home/") and not shell.endswith(("nologin", "false")) and os.path.isdir(home))
    }


def _first_id(kind: str) -> int:
    found = re.search(rf"^{kind}_MIN\s+(\d+)", public_files.read_text("/etc/login.defs"), re.MULTILINE)
    return min(int(found[1]), 1000) if found else 1000
