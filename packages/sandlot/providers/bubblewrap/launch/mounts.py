"""Making, copying and attaching mounts, without following a symlink that a box may have left."""

from __future__ import annotations

import errno
import os
import struct

from .kernel import NEW_MOUNTS, checked, libc

_MS_NOSUID_NODEV, _MS_REC, _MS_PRIVATE = 0x6, 0x4000, 0x40000
_READ_ONLY, _NOSUID_NODEV, _IDMAP = 0x1, 0x6, 0x100000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_TREE_CLONE, _FROM_FD, _TO_FD = 0x1, 0x4, 0x40


def enter_namespace() -> None:
    """Enter a new mount namespace, from which no mount spreads to another."""
    checked("unshare", libc.unshare, NEW_MOUNTS)
    checked("making mounts private", libc.mount, None, b"/", None, _MS_REC | _MS_PRIVATE, None)


def mount(kind: str, target: str, options: str) -> None:
    arguments = kind.encode(), os.fsencode(target), kind.encode(), _MS_NOSUID_NODEV, options.encode()
    checked(f"mounting {kind}", libc.mount, *arguments)


def _set_attributes(tree: int, attributes: int, namespace: int = 0) -> None:
    # Private, or a mount made on this copy would appear on the original too.
    request = struct.pack("=4Q", attributes, 0, _MS_PRIVATE, namespace)
    flags = _AT_EMPTY_PATH | _AT_RECURSIVE
    checked("mount_setattr", libc.syscall, _MOUNT_SETATTR, tree, b"", flags, request, len(request))


def clone(path: str, *, writable: bool = False, id_map: int | None = None) -> int:
    """Return a detached copy of the mounts at `path`. With `id_map`, a user namespace, owners are mapped."""
    flags = _TREE_CLONE | os.O_CLOEXEC | _AT_RECURSIVE
    tree = checked(path, libc.syscall, _OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags)
    _set_attributes(tree, _NOSUID_NODEV | (0 if writable else _READ_ONLY))
    if id_map is not None:
        try:
            _set_attributes(tree, _IDMAP, id_map)
        except OSError as error:
            # Not every file system can. The box then reads what any user may, if that is anything.
            if not os.stat(path).st_mode & 0o004:
                why = "only its owner may read it, and its file system can't show it under another"
                raise OSError(error.errno, why, path) from None
    return tree


def attach(tree: int, root: str, target: str, *, repair: bool = False) -> None:
    """Mount at `target`, making it if need be. No symlink is followed: one could lead out of `root`.

    With `repair`, whatever the box left in the way is moved aside, so that any snapshot can boot.
    """
    names = target.strip("/").split("/")
    is_folder = os.path.isdir(f"/proc/self/fd/{tree}")
    parent_fd = os.open(root, os.O_PATH)
    try:
        for index, name in enumerate(names, 1):
            folder = is_folder or index < len(names)
            if repair:
                _move_obstacle(parent_fd, name, folder)
            above, parent_fd = parent_fd, _open_or_make(parent_fd, name, folder)
            os.close(above)
            if os.stat(parent_fd).st_mode & 0o170000 == 0o120000:
                raise OSError(errno.ELOOP, f"/{'/'.join(names[:index])} is a symlink in the box")
        checked(target, libc.syscall, _MOVE_MOUNT, tree, b"", parent_fd, b"", _FROM_FD | _TO_FD)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None
    finally:
        os.close(parent_fd)


def _open_or_make(parent_fd: int, name: str, folder: bool) -> int:
    try:
        return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent_fd)
    except FileNotFoundError:
        if folder:
            os.mkdir(name, dir_fd=parent_fd)
        else:
            os.mknod(name, dir_fd=parent_fd)
        return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent_fd)


def _move_obstacle(parent_fd: int, name: str, folder: bool) -> None:
    try:
        mode = os.lstat(name, dir_fd=parent_fd).st_mode
    except FileNotFoundError:
        return
    if folder and mode & 0o170000 != 0o040000:
        os.rename(name, f"{name}.moved", src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
