"""Makes one overlay layer out of others: `copy TARGET SOURCE`, or `merge TARGET TOP ... BOTTOM`.

It is a script that the launcher runs, because only the launcher may read what a box has made
unreadable. It goes by descriptors and follows no symlink, so a box can't lead it elsewhere. Neither
tar nor shutil keeps the whiteouts and opaque folders that record what was deleted.
"""

import errno
import os
import resource
import stat
import sys

_OPAQUE = "user.overlay.opaque"
_PERMISSIONS = frozenset({"security.capability", "system.posix_acl_access", "system.posix_acl_default"})
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _Builder:
    """Writes a layer under the descriptor `top`. With `link`, files are hard-linked instead of copied."""

    def __init__(self, top: int, *, link: bool) -> None:
        self._top = top
        self._link = link
        self._copied: dict[int, str] = {}

    def folder(self, sources: list[int], name: str, parent: int, path: str) -> None:
        """Merge the folder `name` of each of `sources`, from the top layer down, into `parent`."""
        stack: list[int] = []
        opaque = False
        for source in sources:
            try:
                stack.append(os.open(name, _FOLDER, dir_fd=source))
            except FileNotFoundError:
                continue
            except OSError as error:
                if error.errno not in (errno.ENOTDIR, errno.ELOOP, errno.ENXIO):
                    raise
                opaque = True
            if opaque := opaque or _is_opaque(stack[-1]):
                break
        os.mkdir(name, dir_fd=parent)
        target = os.open(name, _FOLDER, dir_fd=parent)
        done: set[str] = set()
        for index, source in enumerate(stack):
            for child in sorted(set(os.listdir(source)) - done):
                done.add(child)
                status = os.lstat(child, dir_fd=source)
                if stat.S_ISDIR(status.st_mode):
                    self.folder(stack[index:], child, target, f"{path}/{child}")
                else:
                    self._non_folder(source, child, status, target, f"{path}/{child}")
        if opaque:
            os.setxattr(target, _OPAQUE, b"y")
        if stack:
            _copy_attributes(stack[0], target)
        for fd in (*stack, target):
            os.close(fd)

    def _non_folder(self, source: int, name: str, status: os.stat_result, target: int, path: str) -> None:
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        elif not stat.S_ISREG(status.st_mode):
            # A whiteout, which is device 0, or a FIFO or a socket.
            os.mknod(name, status.st_mode, 0, dir_fd=target)
            os.chmod(name, stat.S_IMODE(status.st_mode), dir_fd=target)
        elif self._link:
            os.link(name, name, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
            return
        elif status.st_ino in self._copied:
            os.link(self._copied[status.st_ino], name, src_dir_fd=self._top, dst_dir_fd=target)
            return
        else:
            if status.st_nlink > 1:
                self._copied[status.st_ino] = path
            _copy_file(source, name, target)
            return
        os.chown(name, status.st_uid, status.st_gid, dir_fd=target, follow_symlinks=False)
        os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=target, follow_symlinks=False)


def _is_opaque(fd: int) -> bool:
    return _OPAQUE in _attribute_names(fd) and os.getxattr(fd, _OPAQUE) == b"y"


def _attribute_names(fd: int) -> list[str]:
    try:
        return os.listxattr(fd)
    except OSError:
        return []


def _copy_attributes(source: int, target: int) -> None:
    status = os.fstat(source)
    for name in _attribute_names(source):
        if name.startswith("user.") and not name.startswith("user.overlay."):
            os.setxattr(target, name, os.getxattr(source, name))
    os.chown(target, status.st_uid, status.st_gid)
    # After the owner, since changing that clears capabilities and the setuid bit.
    for name in _PERMISSIONS.intersection(_attribute_names(source)):
        try:
            os.setxattr(target, name, os.getxattr(source, name))
        except OSError as error:
            # An ACL that came from a folder of the host's may name users whom the box does not have.
            if error.errno != errno.EINVAL:
                raise
    os.chmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_file(folder: int, name: str, into: int) -> None:
    source = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    target = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=into)
    size, at = os.fstat(source).st_size, 0
    # Holes are skipped: a sparse file may be far larger than the disk.
    while at < size:
        try:
            at = os.lseek(source, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        length = os.lseek(source, at, os.SEEK_HOLE) - at
        os.lseek(target, at, os.SEEK_SET)
        at += os.sendfile(target, source, at, length) or size
    os.ftruncate(target, size)
    _copy_attributes(source, target)
    os.close(source)
    os.close(target)


def main(how: str, target: str, *sources: str) -> None:
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    sys.setrecursionlimit(100_000)
    top, layers = os.open(target, _FOLDER), [os.open(source, _FOLDER) for source in sources]
    builder = _Builder(top, link=how == "merge")
    for name in ("root", "usr"):
        builder.folder(layers, name, top, name)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(error.strerror)
    print("done")
