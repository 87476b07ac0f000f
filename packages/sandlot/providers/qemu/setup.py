"""`sandlot setup qemu`: a kernel and a BusyBox from the system's packages, unpacked and not installed."""

import re
from pathlib import Path

from ...base.errors import Unavailable
from ...state.home import state_home
from ...state.owned_folder import scratch_folder
from ..local.system_packages import PackageTools, has_apt
from .kernel import FOLDER, LinuxKernel, read_kernel

# Debian's and Ubuntu's kernels for VMs. Each name stands for the latest.
_KERNELS = ("linux-image-cloud-amd64", "linux-image-virtual")
_PART = re.compile(r"Depends: (linux-(?:image|modules|binary)-\d\S+)")
_ELSEWHERE = "Install a static BusyBox, and name a vmlinuz in SANDLOT_KERNEL."
_TOOLS = PackageTools("a kernel")


def fetch_kernel() -> str:
    """Fetch both, without root, in place of any fetched before. Returns what was done. This blocks."""
    if not has_apt():
        raise Unavailable(f"A kernel can be fetched only where there is apt. {_ELSEWHERE}")
    with scratch_folder("vm-setup") as scratch:
        kernel = _keep_what_is_needed(_TOOLS.unpack(scratch, _packages), scratch / "kept")
        target = state_home() / FOLDER
        if target.exists():
            target.rename(scratch / "old")
        (scratch / "kept").rename(target)
    return f"Unpacked Linux {kernel.version} and BusyBox to {target}."


def _packages(*options: str) -> list[str]:
    def parts(name: str) -> list[str]:
        return _PART.findall(_TOOLS.run("apt-cache", *options, "depends", name, check=False))

    for name in _KERNELS:
        if found := parts(name):
            return sorted({"busybox-static", *found, *(part for each in found for part in parts(each))})
    raise Unavailable(f"apt knows no {' or '.join(_KERNELS)}. Check the network. Or else: {_ELSEWHERE}")


def _keep_what_is_needed(files: Path, kept: Path) -> LinuxKernel:
    kernel = next(filter(None, map(read_kernel, files.glob("boot/vmlinuz*"))), None)
    busybox = next((path for path in files.glob("**/bin/busybox") if not path.is_symlink()), None)
    if kernel is None or busybox is None:
        raise Unavailable(f"The system's packages are not laid out as expected. {_ELSEWHERE}")
    wanted = {"boot/vmlinuz": kernel.path, "bin/busybox": busybox}
    wanted |= {str(path.relative_to(files)): path for path in kernel.driver_files}
    for name, source in wanted.items():
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        source.rename(kept / name).chmod(0o644)
    return kernel
