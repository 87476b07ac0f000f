"""The second step of renaming a lower folder: replace each folder with a new one that has its entries.

The entries are moved to a draft beside the folder, and the draft then takes the folder's place. That runs in
the guest itself with all other processes stopped, so none can see it or cut it short, and no snapshot can be
taken meanwhile. Only the box's end can. A journal then names the draft, and the next boot undoes the moves.
"""

from __future__ import annotations

import errno
import os
import stat
import time

from . import linux
from .copy_up import Twin, temporary_name, version
from .held_call import Call
from .paths import JOURNAL
from .pause import Stopped
from .working_folders import FolderUsers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_TURN = 0.2


def turns(twins: list[Twin], folders: list[bytes], held: list[Call]) -> Iterator[bool]:
    """Do the work in turns, and yield True after each but the last. `held` are the calls that wait."""
    twins, folders = twins[::-1], folders[::-1]
    while True:
        recover()
        users = FolderUsers(set(folders))
        with Stopped({call.pid for call in held}) as stopped:
            users.find(held, stopped)
            try:
                deadline = time.monotonic() + _TURN
                while (twins or folders) and time.monotonic() < deadline:
                    if twins:
                        _join(*twins.pop())
                    else:
                        _rebuild(folders.pop())
            finally:
                users.reopen()
        if not twins and not folders:
            return
        yield True


def recover() -> None:
    """Undo the replacement that the journal names, if there is one."""
    try:
        if os.lstat(JOURNAL).st_uid != os.geteuid():
            return
        name, _, path = os.readlink(JOURNAL).partition(b":")
    except FileNotFoundError:
        return
    draft = os.path.join(os.path.dirname(path), name)
    if os.path.isdir(draft) and not os.path.islink(draft):
        for entry in os.listdir(draft):
            # Something that was still inside a system call may have made another of that name.
            taken = os.path.lexists(os.path.join(path, entry))
            linux.rename(
                os.path.join(draft, entry), os.path.join(path, entry[:200] + name if taken else entry)
            )
        os.rmdir(draft)
    elif os.path.lexists(draft):
        os.unlink(draft)
    os.unlink(JOURNAL)


def _replace(path: bytes, fill: Callable[[bytes], None]) -> None:
    """Have `fill` make a draft, and put that in the place of `path`. The parent keeps its times."""
    parent, name = os.path.dirname(path), temporary_name()
    draft, before = os.path.join(parent, name), os.lstat(parent)
    os.symlink(name + b":" + path, JOURNAL)
    try:
        fill(draft)
        linux.rename(draft, path)
    finally:
        recover()
        _set_times(parent, before)


def _join(first: bytes, first_version: object, twin: bytes, twin_version: object) -> None:
    """Make `twin` a hard link to `first` again, unless either has been changed."""
    for path, seen in ((first, first_version), (twin, twin_version)):
        status = _status(path)
        if status is None or version(status) != seen:
            return
    _replace(twin, lambda draft: os.link(first, draft, follow_symlinks=False))


def _rebuild(path: bytes) -> None:
    status = _status(path)
    if status is None or not stat.S_ISDIR(status.st_mode):
        return

    def fill(draft: bytes) -> None:
        os.mkdir(draft, 0o700)
        _copy_attributes(path, draft, status)
        try:
            for entry in os.listdir(path):
                linux.rename(path + b"/" + entry, draft + b"/" + entry)
        finally:
            _set_times(draft, status)

    try:
        _replace(path, fill)
    except OSError:
        _set_times(path, status)
        raise


def _status(path: bytes) -> os.stat_result | None:
    """None if it has gone, or a symlink has been put on the way to it."""
    try:
        parent = os.open(os.path.dirname(path), os.O_PATH)
        try:
            direct = os.readlink(b"/proc/self/fd/%d" % parent) == os.path.dirname(path)
        finally:
            os.close(parent)
        return os.lstat(path) if direct else None
    except (FileNotFoundError, NotADirectoryError):
        return None


def _copy_attributes(source: bytes, target: bytes, status: os.stat_result) -> None:
    os.chown(target, status.st_uid, status.st_gid)
    # It may have inherited an access control list.
    for name in _attribute_names(target):
        if name.startswith("system.posix_acl"):
            os.removexattr(target, name)
    for name in _attribute_names(source):
        # Labels are the kernel's to give.
        if not name.startswith("security."):
            os.setxattr(target, name, os.getxattr(source, name))
    os.chmod(target, stat.S_IMODE(status.st_mode))


def _attribute_names(path: bytes) -> list[str]:
    try:
        return os.listxattr(path)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def _set_times(path: bytes, status: os.stat_result) -> None:
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
