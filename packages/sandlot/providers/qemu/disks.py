"""A VM's disks, which are raw ext4 files. The host never looks into one that a VM has written. This blocks.

images/KEY/disk-1     the image, shared by all its boxes
vm-layers/ID          a copy of a box's own disk, made for a snapshot or a fork
boxes/ID/own-ID       what the box has changed, as the upper layer of an overlay
boxes/ID/layer-ID     a hard link to each layer that the box uses
"""

import contextlib
import os
import re
import stat
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from ...base.errors import Conflict, SandlotError
from ...base.loop import keep_private, release_private
from ...base.printable import printable
from ...base.sizes import GIB, MIB
from ...images import owners
from ...images.source import walk
from ...images.store import StoredImage
from ...state.shared_store import SharedStore
from .host import find_tool

LAYERS = SharedStore("vm-layers", link_prefix="layer-", ref="", providers=["qemu"], state_key="layers")
_BLOCK = 4096
_FIRST_INODE = 11
_LOCK_TIME = 60.0
_PLAIN_PATH = re.compile(r'[^"\x00-\x1f\ud800-\udfff]{1,1000}')
# Named in full, since this machine's defaults may be newer than the VM's kernel.
_FEATURES = (
    "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,large_file,huge_file,uninit_bg,dir_nlink"
)


def of_image(image: StoredImage, scratch: Path) -> Path:
    """Return the image as a disk, which is made on first use, in the folder `scratch`."""
    import fcntl

    disk = image.folder / "disk-1"
    with (image.folder / "ref").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not disk.exists():
            sizes = [status.st_size for _, status in walk(image.root)]
            room = sum(sizes) * 11 // 10 + 2 * _BLOCK * len(sizes) + 32 * MIB
            draft, inodes = scratch / "image", _FIRST_INODE + len(sizes) + 1
            _format(draft, room, _FEATURES, "-N", str(inodes + 1024), "-d", str(image.root))
            script = "rmdir lost+found\n"
            if os.geteuid() or os.getegid():
                # The files were copied with their owner, who in the box must be root.
                numbers = range(_FIRST_INODE, inodes)
                script += "".join(f"sif <{n}> {field} 0\n" for n in numbers for field in ("uid", "gid"))
            script += "".join(_restore_owners(image))
            _run(find_tool("debugfs"), "-w", "-f", "-", str(draft), script=script)
            flush(draft)
            draft.rename(disk)
    return disk


def _restore_owners(image: StoredImage) -> Iterator[str]:
    """Yield the lines with which debugfs gives the image's files their own owners and modes."""
    for name, uid, gid, mode in owners.listed(image.folder):
        # Another name could end the line and add a command, which may write to the host. It stays root's.
        if _PLAIN_PATH.fullmatch(name):
            kind = stat.S_IFMT((image.root / name).lstat().st_mode)
            for field, value in (("uid", uid), ("gid", gid), ("mode", kind | mode)):
                yield f'sif "/{name}" {field} {value}\n'


def make_own(path: Path, size: int, *, journal: bool) -> None:
    """Format a disk for a box to write to. Only a kept box's is used after a crash, and needs a journal."""
    features = _FEATURES + (",has_journal" if journal else "")
    # A small disk gets more inodes for its size, so that many small files don't fill it early.
    _format(path, size, features, "-i", str(16384 if size >= GIB else 8192))


def copy(source: Path, target: Path) -> None:
    _run("cp", "--reflink=auto", "--", str(source), str(target))


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def opened(path: Path, *, writing: bool) -> Iterator[int]:
    """Open a disk. For writing, wait for the lock of any VM that is still saving its files to it."""
    import fcntl

    fd = keep_private(os.open(path, os.O_RDWR if writing else os.O_RDONLY))
    try:
        deadline = time.monotonic() + _LOCK_TIME
        while writing:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise Conflict(f"Another VM still uses {path}. Try again.")
            time.sleep(0.02)
        yield fd
    finally:
        os.close(release_private(fd))


def _format(path: Path, size: int, features: str, *options: str) -> None:
    with path.open("wb") as file:
        file.truncate(size)
    extended = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"
    layout = "-b", str(_BLOCK), "-I", "256", "-m", "0", "-O", features, "-E", extended
    _run(find_tool("mke2fs"), "-q", "-F", *layout, *options, str(path))


def _run(*command: str, script: str = "") -> None:
    done = subprocess.run(command, input=script.encode(), capture_output=True, check=False)
    if done.returncode:
        output = printable(done.stderr.decode(errors="replace").strip()[-500:])
        raise SandlotError(f"A VM's disk could not be made: {output}\nCheck for room in SANDLOT_HOME.")
