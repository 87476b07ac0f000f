"""Writing the default box's files, and copying those of the host's that any of its users may read.

Paths are absolute, and are the same on the host and in the box, whose `/` is the folder `root`. They are
plain strings, since `pathlib` would slow the start of a first box.
"""

import os
import re
import stat
from pathlib import Path

from ....base.public_files import is_reachable, read

_LOGIN_IN_URL = re.compile(rb"^[ \t]*[^#;\s].*://[^/\s:@]+:[^/\s@]+@", re.MULTILINE)
# As in Java's net.properties.
_PROXY_PASSWORD = re.compile(rb"^[ \t]*[\w.]*proxyPassword[ \t]*[=:][ \t]*\S", re.MULTILINE)


def holds_credential(content: bytes) -> bool:
    """Whether a file has a private key, or outside its comments, a URL's or a proxy's password."""
    return bool(
        b"PRIVATE KEY-----" in content
        or (b"://" in content and _LOGIN_IN_URL.search(content))
        or (b"proxyPassword" in content and _PROXY_PASSWORD.search(content))
    )


def write(root: Path, path: str, content: str | bytes, *, executable: bool = False) -> None:
    """Write a file. A symlink that is there is replaced, since it may lead to the host."""
    path = os.path.normpath(path)
    if make_folder(root, os.path.dirname(path)):
        if os.path.islink(f"{root}{path}"):
            os.unlink(f"{root}{path}")
        with open(f"{root}{path}", "wb") as file:
            file.write(os.fsencode(content))
            if executable:
                os.fchmod(file.fileno(), 0o755)


def link(root: Path, path: str, leads_to: str) -> None:
    """Make a symlink, unless something is there."""
    if make_folder(root, os.path.dirname(path)) and not os.path.lexists(f"{root}{path}"):
        os.symlink(leads_to, f"{root}{path}")


def make_folder(root: Path, path: str) -> bool:
    """Make a folder and its parents. False if a file is in the way, or a symlink, which may leave `root`."""
    folder = str(root)
    for name in filter(None, os.path.normpath(path).split("/")):
        folder = f"{folder}/{name}"
        try:
            if not stat.S_ISDIR(os.lstat(folder).st_mode):
                return False
        except FileNotFoundError:
            os.mkdir(folder)
    return True


def copy(root: Path, path: str) -> None:
    """Copy a file, symlink or folder, without what is private in it."""
    if os.path.lexists(path) and is_reachable(path):
        _copy_reachable(root, path)


def _copy_reachable(root: Path, path: str) -> None:
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        link(root, path, os.readlink(path))
    elif stat.S_ISDIR(mode) and mode & 0o005 == 0o005:
        make_folder(root, path)
        for name in os.listdir(path):
            _copy_reachable(root, f"{path}/{name}")
    elif (content := read(path)) is not None and not holds_credential(content):
        write(root, path, content, executable=bool(mode & stat.S_IXUSR))
