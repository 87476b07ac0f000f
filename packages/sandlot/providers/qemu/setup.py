"""`sandlot setup qemu`: a kernel and a BusyBox from the system's packages, unpacked and not installed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from ...base.errors import Unavailable
from ...base.printable import printable
from ...state.home import state_home
from ...state.owned_folder import OwnedFolder, unowned
from . import kernel as _kernel

# Debian's and Ubuntu's kernels for VMs. Each name stands for the latest.
_KERNELS = ("linux-image-cloud-amd64", "linux-image-virtual")
_PART = re.compile(r"Depends: (linux-(?:image|modules|binary)-\d\S+)")
_ELSEWHERE = "Install a static BusyBox, and name a vmlinuz in SANDLOT_KERNEL."


def fetch_kernel() -> str:
    """It needs no root, and replaces what it fetched before. This blocks."""
    if not shutil.which("apt-get") or not shutil.which("dpkg-deb"):
        raise Unavailable(f"A kernel can be fetched only where there is apt. {_ELSEWHERE}")
    for leftover in unowned("vm-setup"):
        leftover.remove()
    scratch = OwnedFolder.create("draft", parent="vm-setup")
    try:
        kernel = _keep_what_is_needed(_download(scratch.path), scratch.path / "kept")
        target = state_home() / _kernel.FOLDER
        if target.exists():
            target.rename(scratch.path / "old")
        (scratch.path / "kept").rename(target)
    finally:
        scratch.remove()
    return f"Unpacked Linux {kernel.version} and BusyBox to {target}."


def _download(scratch: Path) -> Path:
    try:
        _run(scratch, "apt-get", "download", "busybox-static", *_packages(scratch))
    except Unavailable:
        # The system's package lists are missing or stale, and only root may update those.
        (scratch / "lists/partial").mkdir(parents=True)
        own = "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"
        _run(scratch, "apt-get", *own, "update", check=False)
        _run(scratch, "apt-get", *own, "download", "busybox-static", *_packages(scratch, *own))
    for package in scratch.glob("*.deb"):
        _run(scratch, "dpkg-deb", "-x", package.name, "files")
    return scratch / "files"


def _packages(scratch: Path, *options: str) -> list[str]:
    def parts(name: str) -> list[str]:
        return _PART.findall(_run(scratch, "apt-cache", *options, "depends", name, check=False))

    for name in _KERNELS:
        if found := parts(name):
            return sorted({*found, *(part for each in found for part in parts(each))})
    raise Unavailable(f"apt knows no {' or '.join(_KERNELS)}. Check the network. Or else: {_ELSEWHERE}")


def _keep_what_is_needed(files: Path, kept: Path) -> _kernel.Kernel:
    kernel = next(filter(None, map(_kernel.read, files.glob("boot/vmlinuz*"))), None)
    busybox = next((path for path in files.glob("**/bin/busybox") if not path.is_symlink()), None)
    if kernel is None or busybox is None:
        raise Unavailable(f"The system's packages are not laid out as expected. {_ELSEWHERE}")
    wanted = {"boot/vmlinuz": kernel.path, "bin/busybox": busybox}
    wanted |= {str(path.relative_to(files)): path for path in kernel.driver_files}
    for name, source in wanted.items():
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        source.rename(kept / name).chmod(0o644)
    return kernel


def _run(folder: Path, *command: str, check: bool = True) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=600,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{command[0]} gave no answer in ten minutes. Check the network.") from None
    if done.returncode and check:
        said = printable(done.stderr.decode(errors="replace").strip()[-1000:])
        raise Unavailable(f"{command[0]} could not get a kernel: {said}")
    return done.stdout.decode(errors="replace")
