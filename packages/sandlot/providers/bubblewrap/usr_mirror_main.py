"""Makes TARGET a tree of empty folders that mirrors SOURCE: `SOURCE TARGET UID [EMPTIED...]`.

It is a script, so that it can run beside the rest of a base's build, and as the box's user. TARGET may hold
an older mirror, since to update one is much faster than to delete it.
"""

import os
import shutil
import sys

_OPAQUE = "user.overlay.opaque"
# What a folder of the mirror has: subfolders too, the host's files alone, or nothing of the host's.
_BRANCH, _LEAF, _EMPTY = range(3)


def _subfolders(folder: str, device: int) -> dict[str, int]:
    """Map the name of each subfolder to be mirrored to its kind."""
    found = {}
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False) if entry.is_dir(follow_symlinks=False) else None
                if status is None or status.st_dev != device:
                    continue
                if status.st_mode & 0o005 == 0o005:
                    # Where a file system counts a folder's links, two means that it has no subfolders.
                    found[entry.name] = _LEAF if status.st_nlink == 2 else _BRANCH
                elif not os.access(entry.path, os.X_OK):
                    # The box could use nothing in it, but packages install there, as in polkit's rules.d.
                    found[entry.name] = _EMPTY
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        # The host is changing it, or an ACL keeps this user out.
        pass
    return found


def _set_opaque(folder: str, opaque: bool) -> None:
    try:
        if opaque:
            os.setxattr(folder, _OPAQUE, b"y")
        elif _OPAQUE in os.listxattr(folder):
            os.removexattr(folder, _OPAQUE)
    except OSError:
        # Then the box sees the host's own folder, which is closed to it or covered by a mount.
        if opaque:
            shutil.rmtree(folder)


def main(source: str, target: str, uid: str, *emptied: str) -> None:
    # The box's user may not be able to reach it by name.
    os.chdir(target)
    os.umask(0o022)
    if int(uid) != os.geteuid():
        os.setgroups([])
        os.setgid(int(uid))
        os.setuid(int(uid))
    device = os.stat(source).st_dev
    pending = [(".", _BRANCH, False)]
    while pending:
        folder, kind, new = pending.pop()
        kind = _EMPTY if folder[2:] in emptied else kind
        wanted = _subfolders(f"{source}/{folder}", device) if kind == _BRANCH else {}
        present = set() if new or os.stat(folder).st_nlink == 2 else set(next(os.walk(folder))[1])
        for name in present - wanted.keys():
            shutil.rmtree(f"{folder}/{name}")
        for name, child_kind in wanted.items():
            if name not in present:
                os.mkdir(f"{folder}/{name}")
            pending.append((f"{folder}/{name}", child_kind, name not in present))
        if kind == _EMPTY or not new:
            _set_opaque(folder, kind == _EMPTY)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(error.errno)
