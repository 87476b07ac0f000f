"""The first step of renaming a lower folder: in a fork, have the overlay copy its files to the top layer.

The kernel copies each file whole or not at all, with its owner, mode, times, attributes and holes, and open
descriptors follow it. So the fork may be killed, and other programs may use the files meanwhile.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import errno
import marshal
import os
import resource
import stat
import struct

from . import linux, processes, spawning
from .link import write_all
from .rename_call import EXCHANGE, Rename, may_be_lower, reported

Version = tuple[int, int, int]
Twin = tuple[bytes, Version, bytes, Version]
"""A file that has been copied up, and a hard link to what it was, each with the version that was seen."""
_NO_REPLACE = 1
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_UTIME_OMIT, _AT_SYMLINK_NOFOLLOW = (1 << 30) - 2, 0x100
_libc = ctypes.CDLL(None, use_errno=True)


def start(rename: Rename, started: int) -> int:
    """Start the fork. Returns a pipe on which it sends an errno, the twins, and the folders to rebuild."""
    sides = [rename.side(0), rename.side(1)]
    read_end, write_end = os.pipe()
    try:
        if not os.fork():
            try:
                _leave_guest(rename.pid, [write_end, *(fd for fd, _ in sides if fd is not None)])
                write_all(write_end, marshal.dumps(_plan(rename, sides, started)))
            finally:
                os._exit(0)
    except OSError:
        os.close(read_end)
        raise
    finally:
        os.close(write_end)
    os.set_blocking(read_end, False)
    return read_end


def version(status: os.stat_result) -> Version:
    return status.st_ino, status.st_size, status.st_mtime_ns


def temporary_name() -> bytes:
    return b".sandlot-" + os.urandom(6).hex().encode()


def _leave_guest(caller: int, kept: list[int]) -> None:
    _signal.set_wakeup_fd(-1)
    spawning.close_others(kept)
    # As a part of the caller's command, it is killed with that, and what it writes counts against that.
    mark = processes.mark_of(caller)
    if mark >= 0:
        resource.setrlimit(processes.MARK, (mark, resource.getrlimit(processes.MARK)[1]))


def _plan(
    rename: Rename, sides: list[tuple[int | None, bytes]], started: int
) -> tuple[int, list[Twin], list[bytes]]:
    copier = _Copier(started)
    try:
        with _AsCaller(rename.pid):
            places = [_Place(*side) for side in sides]
            refused = _refused_sides(places, rename.flags)
        if not rename.flags & EXCHANGE and places[0].is_folder and refused and places[1].has_entries():
            # The overlay would say EXDEV first.
            return errno.ENOTEMPTY, [], []
        for place in refused:
            copier.copy(place)
    except OSError as error:
        return reported(error), [], []
    return 0, copier.twins, copier.folders


class _AsCaller:
    """A block in which this process has the ids with which another reaches files."""

    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/status", "rb") as file:
            fields = {line.partition(b":")[0]: line.split()[1:] for line in file}
        self._uid, self._gid = int(fields[b"Uid"][3]), int(fields[b"Gid"][3])
        self._groups = list(map(int, fields[b"Groups"]))
        self._own = os.geteuid()

    def __enter__(self) -> None:
        if self._uid != self._own:
            os.setgroups(self._groups)
            os.setegid(self._gid)
            os.seteuid(self._uid)

    def __exit__(self, *_: object) -> None:
        if self._uid != self._own:
            os.seteuid(self._own)
            os.setegid(os.getgid())


class _Place:
    """One side of a rename: an open folder, and a name in it."""

    def __init__(self, start: int | None, path: bytes) -> None:
        parent, self.name = os.path.split(path)
        if self.name in (b"", b".", b".."):
            raise OSError(errno.EBUSY, "")
        self.parent = os.open(parent or b".", os.O_PATH | os.O_DIRECTORY, dir_fd=start)
        self.path = os.path.join(os.readlink(b"/proc/self/fd/%d" % self.parent), self.name)
        try:
            self.status: os.stat_result | None = os.lstat(self.name, dir_fd=self.parent)
        except FileNotFoundError:
            self.status = None
        self.is_folder = self.status is not None and stat.S_ISDIR(self.status.st_mode)

    def has_entries(self) -> bool:
        return self.is_folder and bool(os.listdir(os.open(self.name, _FOLDER, dir_fd=self.parent)))


def _refused_sides(places: list[_Place], flags: int) -> list[_Place]:
    """The sides that only the overlay keeps from moving. None, if the call would fail for another reason."""
    source, target = places
    mounts = _mounts()
    on = [_mount_id(place.parent) for place in places]
    if flags not in (0, _NO_REPLACE, EXCHANGE) or on[0] != on[1] or mounts[on[0]][1] != b"overlay":
        return []
    if flags == EXCHANGE:
        moves = [(source, target), (target, source)]
        possible = target.status is not None
    else:
        moves = [(source, target)]
        possible = target.status is None or (not flags and target.is_folder == source.is_folder)
    if not possible or source.path == target.path:
        return []
    refused = [moved for moved, to in moves if _is_refused(moved, to)]
    # A mount can't be moved to a new folder.
    inside = tuple(place.path + b"/" for place in refused)
    return [] if any(point.startswith(inside) for point, _ in mounts.values()) else refused


def _is_refused(moved: _Place, to: _Place) -> bool:
    """Whether it needs copying. Raises what the kernel says if the caller may not move it there.

    A rename onto a folder that is not empty never happens, but fails only after all the other checks.
    """
    name = temporary_name()
    os.mkdir(name, dir_fd=to.parent)
    try:
        os.chmod(name, 0o700, dir_fd=to.parent)
        os.mknod(name + b"/entry", dir_fd=to.parent)
        try:
            linux.rename(
                *(b"/proc/self/fd/%d/%s" % at for at in ((moved.parent, moved.name), (to.parent, name)))
            )
        finally:
            os.unlink(name + b"/entry", dir_fd=to.parent)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EISDIR, errno.ENOTEMPTY, errno.EEXIST):
            raise
        return error.errno in (errno.EXDEV, errno.EISDIR)
    finally:
        os.rmdir(name, dir_fd=to.parent)
    return False


def _mounts() -> dict[int, tuple[bytes, bytes]]:
    """Each mount's place and type, by its id."""
    mounts = {}
    with open("/proc/self/mountinfo", "rb") as file:
        for line in file:
            fields = line.split(b" ")
            first, *escaped = fields[4].split(b"\\")
            point = first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in escaped)
            mounts[int(fields[0])] = point, fields[fields.index(b"-") + 1]
    return mounts


def _mount_id(fd: int) -> int:
    return int(processes.read_proc(os.getpid(), f"fdinfo/{fd}").partition(b"mnt_id:")[2].split()[0])


class _Copier:
    """Copies files up, and notes what is left for the second step."""

    def __init__(self, started: int) -> None:
        self.twins: list[Twin] = []
        self.folders: list[bytes] = []
        """Each comes before the folder that it is in."""
        self._started = started
        self._linked: dict[tuple[int, int], tuple[bytes, Version]] = {}

    def copy(self, place: _Place) -> None:
        if place.status is not None and not place.is_folder:
            self._file(place.parent, place.name, place.path, place.status)
            return
        # For each folder on the way down: its descriptor, its path, and the names that it still has.
        levels = [self._enter(place.parent, place.name, place.path)]
        while levels:
            folder, path, names = levels[-1]
            if not names:
                os.close(levels.pop()[0])
                self.folders.append(path)
                continue
            name = names.pop()
            try:
                status = os.lstat(name, dir_fd=folder)
                if may_be_lower(status, self._started):
                    levels.append(self._enter(folder, name, path + b"/" + name))
                elif not stat.S_ISDIR(status.st_mode):
                    self._file(folder, name, path + b"/" + name, status)
            except FileNotFoundError:
                continue

    @staticmethod
    def _enter(parent: int, name: bytes, path: bytes) -> tuple[int, bytes, list[bytes]]:
        folder = os.open(name, _FOLDER, dir_fd=parent)
        _touch(parent, name, os.fstat(folder))
        return folder, path, list(map(os.fsencode, os.listdir(folder)))

    def _file(self, folder: int, name: bytes, path: bytes, status: os.stat_result) -> None:
        inode = status.st_dev, status.st_ino
        if status.st_nlink > 1 and inode in self._linked:
            # A copy of its own would part it from the first.
            self.twins.append((*self._linked[inode], path, version(status)))
            return
        try:
            _touch(folder, name, status)
        except OSError as error:
            if error.errno not in (errno.EOVERFLOW, errno.EPERM):
                raise
            _replace_with_copy(folder, name, status)
        if status.st_nlink > 1:
            copied = os.lstat(name, dir_fd=folder)
            if (copied.st_dev, copied.st_ino) != inode and version(copied)[1:] == version(status)[1:]:
                self._linked[inode] = path, version(copied)


def _touch(folder: int, name: bytes, status: os.stat_result) -> None:
    """Set a file's access time to what it is, which copies it up. `os.utime` could undo a writer's mtime."""
    times = struct.pack("=4q", *divmod(status.st_atime_ns, 10**9), 0, _UTIME_OMIT)
    if _libc.utimensat(folder, name, times, _AT_SYMLINK_NOFOLLOW):
        raise OSError(ctypes.get_errno(), "")


def _replace_with_copy(folder: int, name: bytes, status: os.stat_result) -> None:
    """Copy a file whose owner has no id in the box, which the kernel won't. Nothing can be writing to it."""
    draft = temporary_name()
    try:
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=folder), draft, dir_fd=folder)
        elif stat.S_ISREG(status.st_mode):
            source = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            target = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            while os.sendfile(target, source, None, 1 << 30):
                pass
            os.fchmod(target, status.st_mode & 0o777)
            os.close(source)
            os.close(target)
        else:
            raise OSError(errno.EOVERFLOW, "")
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=folder, follow_symlinks=False)
        linux.rename(*(b"/proc/self/fd/%d/%s" % (folder, each) for each in (draft, name)))
    finally:
        if os.access(draft, os.F_OK, dir_fd=folder, follow_symlinks=False):
            os.unlink(draft, dir_fd=folder)
