"""Makes TARGET a tree of empty folders that mirrors SOURCE: `SOURCE TARGET UID [EMPTIED...]`.

It is a script, so that it can run beside the rest of a base's build, and as the box's user. TARGET may hold
an older mirror, since to update one is much faster than to delete it.
"""

import os
import shutil
import sys


def _public_folders(folder: str, device: int) -> dict[str, bool]:
    """Map each subfolder that any user may list to whether it may have subfolders itself."""
    found = {}
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    if status.st_mode & 0o005 == 0o005 and status.st_dev == device:
                        # Where a file system counts a folder's links, two means that it has no subfolders.
                        found[entry.name] = status.st_nlink != 2
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        # The host is changing it, or an ACL keeps this user out.
        pass
    return found


def main(source: str, target: str, uid: str, *emptied: str) -> None:
    # The box's user may not be able to reach it by name.
    os.chdir(target)
    os.umask(0o022)
    if int(uid) != os.geteuid():
        os.setgroups([])
        os.setgid(int(uid))
        os.setuid(int(uid))
    device = os.stat(source).st_dev
    pending = [(".", True, False)]
    while pending:
        folder, has_subfolders, new = pending.pop()
        if folder[2:] in emptied:
            has_subfolders = False
        wanted = _public_folders(f"{source}/{folder}", device) if has_subfolders else {}
        present = set() if new or os.stat(folder).st_nlink == 2 else set(next(os.walk(folder))[1])
        for name in present - wanted.keys():
            shutil.rmtree(f"{folder}/{name}")
        for name, more in wanted.items():
            if name not in present:
                os.mkdir(f"{folder}/{name}")
            pending.append((f"{folder}/{name}", more, name not in present))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(error.errno)
