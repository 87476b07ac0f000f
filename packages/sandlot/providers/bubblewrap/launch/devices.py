"""A box's /dev. Bubblewrap's `--dev` makes the same, but reads the mount table again for each device."""

from __future__ import annotations

import os

from .kernel import checked, libc
from .mounts import mount

_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT, _MS_BIND = 0x1, 0x2, 0x4, 0x8, 0x20, 0x1000
_DEVICES = (b"null", b"zero", b"full", b"random", b"urandom", b"tty")
_SYMLINKS = {
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "fd": "/proc/self/fd",
    "core": "/proc/kcore",
    "ptmx": "pts/ptmx",
}


def make(shared_memory: int) -> None:
    """Make a read-only `dev` in the working folder: harmless devices, terminals, and `shm` of that size."""
    os.mkdir("dev")
    mount("tmpfs", "dev", "mode=755")
    for name in _DEVICES:
        os.mknod(b"dev/" + name)
        checked("mounting a device", libc.mount, b"/dev/" + name, b"dev/" + name, None, _MS_BIND, None)
    for link, target in _SYMLINKS.items():
        os.symlink(target, f"dev/{link}")
    os.mkdir("dev/shm")
    mount("tmpfs", "dev/shm", f"mode=1777,size={shared_memory}")
    os.mkdir("dev/pts")
    options = b"newinstance,ptmxmode=0666,mode=620"
    checked("mounting devpts", libc.mount, b"devpts", b"dev/pts", b"devpts", _MS_NOSUID | _MS_NOEXEC, options)
    read_only = _MS_REMOUNT | _MS_BIND | _MS_RDONLY | _MS_NOSUID | _MS_NODEV
    checked("mounting /dev read-only", libc.mount, None, b"dev", None, read_only, None)
