"""A folder on the host, reached one name at a time so that no symlink in it is ever followed."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from ...guest import sync_wire as wire
from ..baselines.baseline import Version, plain_mode

_BLOCKED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# Not `security.capability`: like the setuid bit, it was granted to the old content.
_COPIED_XATTRS = ("user.", "system.posix_acl_", "security.selinux")


class Attributes(NamedTuple):
    """A file's owner, group and extended attributes. The box never sees them. An id of -1 is unset."""

    user: int = -1
    group: int = -1
    extended: tuple[tuple[str, bytes], ...] = ()

    def set_on(self, fd: int) -> None:
        """Set what this user may set, and this disk can hold."""
        if sys.platform == "win32":
            return
        # One who may not give a file away may still be able to set its group.
        for user in dict.fromkeys((self.user, -1)) if (self.user, self.group) != (-1, -1) else ():
            with contextlib.suppress(OSError):
                os.chown(fd, user, self.group)
                break
        if sys.platform == "linux":
            for name, value in self.extended:
                with contextlib.suppress(OSError):
                    os.setxattr(fd, name, value)


class HostTree:
    """Safe access to a folder. Leaving the `with` block removes staged files that were not installed."""

    def __init__(self, root: bytes) -> None:
        self.root = root
        self.temp_prefix = wire.temp_name()
        """How the name of each of this tree's temporary files begins."""
        self._flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        self._root_fd: int | None = None
        self._last: tuple[bytes, int] | None = None
        self._staged: dict[bytes, bytes] = {}
        self._temp_count = 0
        self._latest = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for temp in self._staged.values():
            with contextlib.suppress(OSError):
                self.remove(temp, wire.FILE)
        self._close_last()
        if self._root_fd is not None:
            os.close(self._root_fd)
        wire.wait_for_ctime(self._latest)

    def status(self, path: bytes) -> os.stat_result | None:
        """A path's `lstat`, or None if it is missing or lies behind a symlink."""
        try:
            folder, name = self._parent(path)
            return os.stat(name, dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno in _BLOCKED:
                return None
            raise self._with_path(error, path) from None

    def stamp(self, path: bytes) -> bytes:
        status = self.status(path)
        return wire.stamp(status) if status else b""

    def open(self, path: bytes) -> int:
        try:
            folder, name = self._parent(path)
            return os.open(name, wire.READING, dir_fd=folder)
        except OSError as error:
            raise self._with_path(error, path) from None

    def read_link(self, path: bytes) -> bytes:
        folder, name = self._parent(path)
        return os.readlink(name, dir_fd=folder)

    def version(self, path: bytes, check: Callable[[], None] = lambda: None) -> Version | None:
        """What is there now, with its digest."""
        if (status := self.status(path)) is None:
            return None
        mode, digest, stamp = plain_mode(status.st_mode), b"", wire.stamp(status)
        wire.wait_for_ctime(status.st_ctime_ns)
        if mode & wire.KIND == wire.LINK:
            digest = wire.digest(self.read_link(path))
        elif mode & wire.KIND == wire.FILE:
            fd = self.open(path)
            try:
                stamp = wire.stamp_of_open(fd, status)
                digest = wire.digest_file(fd, status.st_size, check)
            finally:
                os.close(fd)
        return Version(mode, status.st_size, digest, stamp)

    def attributes(self, path: bytes) -> Attributes | None:
        """The owner and extended attributes of what is there now."""
        if (status := self.status(path)) is None:
            return None
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            fd = self.open(path)
            try:
                return _attributes_of(fd)
            finally:
                os.close(fd)
        return Attributes(status.st_uid, status.st_gid)

    def names(self, folder: bytes) -> list[bytes]:
        with self._errors_about(folder):
            return [os.fsencode(name) for name in os.listdir(self._folder(folder))]

    def missing_folders(self) -> list[bytes]:
        """The root and the folders above it that don't exist, deepest first."""
        return [folder for folder in (self.root, *wire.parents(self.root)) if not os.path.lexists(folder)]

    def make_root(self) -> None:
        for folder in reversed(self.missing_folders()):
            above, name = os.path.split(folder)
            with HostTree(above) as tree, tree._errors_about(name):
                tree._folder(name, make=True)

    def distinguishes(self, folder: bytes, names: list[bytes]) -> bool:
        """Whether these names would be different files in `folder`. It tries them in a scratch folder."""
        if missing := self.missing_folders():
            with HostTree(os.path.dirname(missing[-1])) as nearest:
                return nearest.distinguishes(b"", names)
        with self._errors_about(folder), contextlib.ExitStack() as made:
            scratch = self._temp_path(os.path.join(folder, names[0]))
            for path in (scratch, *(os.path.join(scratch, name) for name in names)):
                above, name = self._parent(path)
                try:
                    os.mkdir(name, 0o700, dir_fd=above)
                except FileExistsError:
                    return False
                made.callback(self.remove, path, wire.FOLDER)
        return True

    def obstacle(self, path: bytes) -> bytes | None:
        """The file or symlink that stands where a folder above `path` should be."""
        with contextlib.suppress(OSError):
            self._parent(path)
            return None
        for parent in reversed(list(wire.parents(path))):
            if (status := self.status(parent)) is None:
                break
            if status.st_mode & wire.KIND != wire.FOLDER:
                return parent
        return None

    def stage(
        self,
        path: bytes,
        mode: int,
        content: Iterable[bytes],
        *,
        attributes: Attributes | None,
        durable: bool,
        beside: bytes | None = None,
    ) -> int:
        """Write a temporary file for `install`, in the nearest existing folder above `path` or `beside`.

        Returns the mode that it has, since not every disk keeps the one that was asked for.
        """
        with self._errors_about(path):
            self._staged[path] = self._temp_path(beside or path)
            folder, name = self._parent(self._staged[path])
            attributes = attributes or _inherited_from(folder)
            if mode & wire.KIND == wire.LINK:
                os.symlink(b"".join(content), name, dir_fd=folder)
                with contextlib.suppress(OSError):
                    os.chown(name, attributes.user, attributes.group, dir_fd=folder, follow_symlinks=False)
                return plain_mode(mode)
            with open(os.open(name, wire.CREATING, 0o600, dir_fd=folder), "wb", 8192) as file:
                file.writelines(content)
                file.flush()
                attributes.set_on(file.fileno())
                status = os.fstat(file.fileno())
                # A setuid or setgid bit must not come to stand for someone else.
                same_owner = (status.st_uid, status.st_gid) == (attributes.user, attributes.group)
                os.chmod(file.fileno(), mode & (0o7777 if same_owner else 0o777))
                if durable:
                    os.fsync(file.fileno())
                return plain_mode(os.fstat(file.fileno()).st_mode)

    def install(self, path: bytes, mtime: int) -> bytes:
        """Rename a staged file to `path`, and return its stamp."""
        self.set_time(self._staged[path], mtime)
        with self._errors_about(path):
            folder, temp = self._parent(self._staged[path])
            source = os.dup(folder)
            try:
                folder, name = self._parent(path, make=True)
                os.rename(temp, name, src_dir_fd=source, dst_dir_fd=folder)
            finally:
                os.close(source)
            del self._staged[path]
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        self._latest = max(self._latest, status.st_ctime_ns)
        return wire.stamp(status)

    def make_folder(self, path: bytes, mode: int, attributes: Attributes) -> None:
        with self._errors_about(path):
            fd = self._folder(path, make=True)
            inherited = os.fstat(fd).st_mode & stat.S_ISGID
            attributes.set_on(fd)
            # Its owner must be able to write to it, and to delete it.
            os.chmod(fd, stat.S_IMODE(mode) | inherited | 0o700)

    def set_time(self, path: bytes, mtime: int) -> None:
        with self._errors_about(path):
            folder, name = self._parent(path)
            os.utime(name, ns=(mtime, mtime), dir_fd=folder, follow_symlinks=False)

    def rename_alias(self, path: bytes, name: bytes) -> None:
        """Rename `path` to a `name` that the disk takes for the one it has."""
        with self._errors_about(path):
            folder, old = self._parent(path)
            # Linux does nothing if both names lead to one file. Not `temp_prefix`: an undo deletes those.
            interim = b"sandlot-renaming-" + os.urandom(8).hex().encode()
            os.rename(old, interim, src_dir_fd=folder, dst_dir_fd=folder)
            try:
                os.rename(interim, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.rename(interim, old, src_dir_fd=folder, dst_dir_fd=folder)
                raise

    def remove(self, path: bytes, kind: int) -> None:
        with self._errors_about(path):
            folder, name = self._parent(path)
            (os.rmdir if kind == wire.FOLDER else os.unlink)(name, dir_fd=folder)

    def _temp_path(self, path: bytes) -> bytes:
        self._temp_count += 1
        folder = next((parent for parent in wire.parents(path) if self._is_folder(parent)), b"")
        return os.path.join(folder, b"%s%x" % (self.temp_prefix, self._temp_count))

    def _is_folder(self, path: bytes) -> bool:
        try:
            self._folder(path)
        except OSError as error:
            if error.errno not in _BLOCKED:
                raise
            return False
        return True

    def _parent(self, path: bytes, *, make: bool = False) -> tuple[int, bytes]:
        folder, _, name = path.rpartition(b"/")
        return self._folder(folder, make=make), name

    def _folder(self, path: bytes, *, make: bool = False) -> int:
        """Open a folder. The descriptor is valid until the next call."""
        if self._root_fd is None:
            self._root_fd = os.open(self.root, self._flags)
        if not path:
            return self._root_fd
        if self._last is None or self._last[0] != path:
            self._close_last()
            fd = os.dup(self._root_fd)
            for name in path.split(b"/"):
                above = fd
                try:
                    made = make and _make_folder(above, name)
                    fd = os.open(name, self._flags, dir_fd=above)
                    if made:
                        _inherited_from(above).set_on(fd)
                finally:
                    os.close(above)
            self._last = path, fd
        return self._last[1]

    def _close_last(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            os.close(last[1])

    def _with_path(self, error: OSError, path: bytes) -> OSError:
        return OSError(error.errno, error.strerror, os.fsdecode(os.path.join(self.root, path)))

    @contextlib.contextmanager
    def _errors_about(self, path: bytes) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._with_path(error, path) from None


def _make_folder(above: int, name: bytes) -> bool:
    """Make a folder. False if the name is taken."""
    try:
        os.mkdir(name, dir_fd=above)
    except FileExistsError:
        return False
    return True


def _attributes_of(fd: int) -> Attributes:
    status = os.fstat(fd)
    extended: list[tuple[str, bytes]] = []
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            names = (name for name in os.listxattr(fd) if name.startswith(_COPIED_XATTRS))
            extended += ((name, os.getxattr(fd, name)) for name in names)
    return Attributes(status.st_uid, status.st_gid, tuple(extended))


def _inherited_from(folder: int) -> Attributes:
    """The owner for a new file. Root gives it to the folder's owner, who could not edit it otherwise."""
    if sys.platform != "win32" and os.geteuid() == 0 and (status := os.fstat(folder)).st_uid != 0:
        return Attributes(status.st_uid, status.st_gid)
    return Attributes()
