"""The second step of renaming a lower folder: replace each folder with a new one that has its entries.

The entries are moved to a draft beside the folder, and the draft then takes the folder's place. That runs in
the guest itself with all other processes stopped, so none can see it or cut it short, and no snapshot can be
taken meanwhile. Only the box's end can. A journal then names the draft, and the next boot undoes the moves.

A hostile process can keep itself running, with a timer that sends SIGCONT. So every folder is `Pinned`.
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
from .pinned import Pinned
from .working_folders import FolderUsers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_TURN = 0.2
_MOVED = (FileNotFoundError, NotADirectoryError)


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
    try:
        with Pinned(os.path.dirname(path)) as parent:
            _undo(parent, name, os.path.basename(path))
    except _MOVED:
        # Whatever is in the draft stays there.
        pass
    os.unlink(JOURNAL)


def _undo(parent: bytes, draft_name: bytes, name: bytes) -> None:
    if not stat.S_ISDIR(os.lstat(parent + draft_name).st_mode):
        os.unlink(parent + draft_name)
        return
    with Pinned(draft_name, inside=parent) as draft, Pinned(name, inside=parent) as folder:
        entries = os.listdir(draft)
        if entries and _access(draft) != _access(folder):
            # One of them has been swapped, and a move could open the entries to another user.
            return
        for entry in entries:
            # Something that was still inside a system call may have made another of that name.
            taken = os.path.lexists(folder + entry)
            linux.rename(draft + entry, folder + (entry[:200] + draft_name if taken else entry))
    os.rmdir(parent + draft_name)


def _access(folder: bytes) -> tuple[int, int, int]:
    status = os.stat(folder)
    return status.st_uid, status.st_gid, status.st_mode


def _replace(parent: bytes, path: bytes, fill: Callable[[bytes], None]) -> None:
    """Have `fill` make a draft of a given name in `parent`, to replace `path`. The parent keeps its times."""
    name, before = temporary_name(), os.stat(parent)
    os.symlink(name + b":" + path, JOURNAL)
    try:
        fill(name)
        linux.rename(parent + name, parent + os.path.basename(path))
    finally:
        recover()
        _set_times(parent, before)


def _join(first: bytes, first_version: object, twin: bytes, twin_version: object) -> None:
    """Make `twin` a hard link to `first` again, unless either has been changed."""
    try:
        with Pinned(os.path.dirname(first)) as first_parent, Pinned(os.path.dirname(twin)) as parent:
            source, target = first_parent + os.path.basename(first), parent + os.path.basename(twin)
            if (version(os.lstat(source)), version(os.lstat(target))) == (first_version, twin_version):
                _replace(parent, twin, lambda name: os.link(source, parent + name, follow_symlinks=False))
    except _MOVED:
        pass


def _rebuild(path: bytes) -> None:
    def fill(name: bytes) -> None:
        os.mkdir(parent + name, 0o700)
        with Pinned(name, inside=parent) as draft:
            if os.stat(draft).st_uid != os.geteuid() or os.listdir(draft):
                raise OSError(errno.EEXIST, "")
            _copy_attributes(folder, draft, status)
            try:
                for entry in os.listdir(folder):
                    linux.rename(folder + entry, draft + entry)
            finally:
                _set_times(draft, status)

    try:
        with Pinned(os.path.dirname(path)) as parent, Pinned(path) as folder:
            status = os.stat(folder)
            try:
                _replace(parent, path, fill)
            except OSError:
                _set_times(folder, status)
                raise
    except _MOVED:
        pass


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
