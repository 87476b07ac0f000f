"""The kernel that VMs boot, and the BusyBox that they start with. All of this blocks."""

import functools
import gzip
import lzma
import os
import platform
import re
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import InvalidArgument, Unavailable
from ...state.home import state_home
from ..reporting import NotSetUp

FOLDER = "vm-kernel-1"
SETUP = "Run `sandlot setup qemu`"
# A kernel that has no file for one of these may have it built in.
DRIVERS = ("virtio_mmio", "virtio_console", "virtio_blk", "crc32c_generic", "ext4", "overlay")
_PT_INTERP = 3


@dataclass(frozen=True)
class LinuxKernel:
    """A vmlinuz, and the modules that are installed beside it."""

    path: Path
    version: str

    @functools.cached_property
    def driver_files(self) -> dict[Path, bytes]:
        """The modules that a VM needs, each after those that it needs itself."""
        folders = [self.path.parent.parent / top / "modules" / self.version for top in ("lib", "usr/lib")]
        files = {
            path.name.partition(".")[0].replace("-", "_"): path
            for folder in folders
            for path in folder.glob("kernel/**/*.ko*")
        }
        found: dict[Path, bytes] = {}

        def add(name: str) -> None:
            if path := files.pop(name.replace("-", "_"), None):
                module = _unpacked(path)
                needs = re.search(rb"\0depends=([\w,-]*)\0", module)
                for needed in needs[1].decode().split(",") if needs else ():
                    add(needed)
                found[path] = module

        for name in DRIVERS:
            add(name)
        return found


def find_kernel(chosen: object = None) -> LinuxKernel:
    """Return the kernel that was named, else the one that `setup` fetched, else this machine's own."""
    source = "options['kernel']" if chosen is not None else "SANDLOT_KERNEL"
    if chosen is not None or (chosen := os.environ.get("SANDLOT_KERNEL") or None):
        if isinstance(chosen, str | os.PathLike) and (
            kernel := read_kernel(Path(chosen).expanduser().absolute())
        ):
            return kernel
        raise InvalidArgument(
            f"{source} is {chosen!r:.200}, which is not a Linux kernel that can be read. Give the path of a "
            "vmlinuz for x86-64."
        )
    for path in (state_home() / FOLDER / "boot/vmlinuz", Path(f"/boot/vmlinuz-{platform.release()}")):
        if kernel := read_kernel(path):
            return kernel
    raise NotSetUp(f"There is no kernel for a VM to boot. {SETUP}, or name a vmlinuz in SANDLOT_KERNEL.")


def read_kernel(path: Path) -> LinuxKernel | None:
    try:
        return _read(path, path.stat().st_mtime_ns) if path.is_file() else None
    except (OSError, ValueError):
        return None


@functools.lru_cache(4)
def _read(path: Path, _stamp: int) -> LinuxKernel | None:
    with path.open("rb") as file:
        head = file.read(0x10400)
    # The x86 boot protocol: a signature, and then where the version is.
    version = re.match(rb"\d[\w.+~-]*", head[0x200 + int.from_bytes(head[0x20E:0x210], "little") :])
    return LinuxKernel(path, version[0].decode()) if head[0x202:0x206] == b"HdrS" and version else None


def find_busybox(kernel: LinuxKernel) -> Path:
    places = [kernel.path.parent.parent / "bin/busybox", state_home() / FOLDER / "bin/busybox"]
    for path in (*places, *map(Path, filter(None, map(shutil.which, ("busybox", "busybox.static"))))):
        if _is_static(path):
            return path
    raise NotSetUp(f"A VM starts with a static BusyBox, and there is none. {SETUP}, or install one.")


def _is_static(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
        start, size, count = struct.unpack_from("<Q14xHH", head, 32)
        kinds = [struct.unpack_from("<I", head, start + size * index)[0] for index in range(count)]
    except (OSError, struct.error):
        return False
    return head.startswith(b"\x7fELF") and _PT_INTERP not in kinds


def _unpacked(module: Path) -> bytes:
    content = module.read_bytes()
    try:
        if module.suffix == ".zst":
            return subprocess.run(["zstd", "-d"], input=content, capture_output=True, check=True).stdout
        if module.suffix == ".xz":
            return lzma.decompress(content)
        return gzip.decompress(content) if module.suffix == ".gz" else content
    except (OSError, EOFError, lzma.LZMAError, subprocess.SubprocessError) as error:
        raise Unavailable(f"The driver {module} can't be unpacked: {error}. {SETUP}.") from None
