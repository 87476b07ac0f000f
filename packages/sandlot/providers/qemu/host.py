"""What this machine offers a VM: QEMU, a user to run it as, and a jail to run it in. All of this blocks."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.errors import SandlotError, Unavailable
from . import kernel as _kernel

KVM = Path("/dev/kvm")
_PACKAGES = "qemu-system-x86 e2fsprogs skopeo umoci"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/nix/store")


@dataclass(frozen=True, kw_only=True)
class Host:
    qemu: str
    version: str
    kernel: _kernel.Kernel
    busybox: Path
    uid: int | None
    """Whom QEMU runs as, if this is root."""
    jail: tuple[str, ...]
    """The start of a bubblewrap command. Empty where that doesn't work."""

    def credentials(self, *, kvm: bool) -> dict[str, Any]:
        """Arguments for `Popen`."""
        return _credentials(self.uid, [gid] if kvm and (gid := KVM.stat().st_gid) else [])

    def why_no_kvm(self) -> str | None:
        """None if QEMU could open it, which is not yet to say that it works."""
        if not KVM.exists():
            return f"there is no {KVM}"
        if self.uid is None:
            return None if os.access(KVM, os.R_OK | os.W_OK) else f"you may not use {KVM}"
        status = KVM.stat()
        usable = status.st_mode & 0o006 == 0o006 or (status.st_gid and status.st_mode & 0o060 == 0o060)
        return None if usable else f"{KVM} is for root alone, and QEMU is never run as root"


def find(kernel: object = None) -> Host:
    require_platform()
    from ..bubblewrap import host as bubblewrap

    qemu = find_tool("qemu-system-x86_64")
    found, uid = _kernel.find(kernel), bubblewrap.box_uid()
    try:
        bwrap = bubblewrap.find_bwrap()
    except SandlotError:
        bwrap = None
    version, jail = _try_out(qemu, bwrap, uid)
    return Host(
        qemu=qemu, version=version, kernel=found, busybox=_kernel.find_busybox(found), uid=uid, jail=jail
    )


def require_platform() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Unavailable('The qemu provider needs Linux on x86-64. Use "boxlite" or "docker".')


def find_tool(name: str) -> str:
    if not (found := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")):
        raise Unavailable(
            f"{name} is not installed, and a VM needs it. Install it, as with `sudo apt-get install "
            f"--no-install-recommends {_PACKAGES}`."
        )
    return os.path.abspath(found)


@functools.cache
def tsc_khz() -> int | None:
    """The rate of this machine's cycle counter, from which Linux works out its BogoMIPS."""
    found = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return round(float(found[1]) * 500) if found else None


@functools.cache
def _try_out(qemu: str, bwrap: str | None, uid: int | None) -> tuple[str, tuple[str, ...]]:
    """QEMU's version, and the jail if it runs in one."""
    jails: list[tuple[str, ...]] = [()]
    if bwrap:
        prefix = Path(qemu).resolve().parent.parent
        own = [str(prefix / part) for part in ("bin", "lib", "share/qemu")]
        shown = [word for path in (*_SYSTEM, *own, qemu) for word in ("--ro-bind-try", path, path)]
        walls = "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--new-session"
        jails.insert(0, (bwrap, *walls, "--dev", "/dev", *shown))
    said = ""
    for jail in jails:
        try:
            done = subprocess.run(
                [*jail, qemu, "--version"],
                capture_output=True,
                timeout=60,
                check=False,
                cwd="/",
                env={},
                **_credentials(uid, []),
            )
        except (OSError, subprocess.SubprocessError) as error:
            said = str(error)
            continue
        if version := re.search(rb"version ([\d.]+)", done.stdout):
            return version[1].decode(), jail
        said = done.stderr.decode(errors="replace").strip()
    raise Unavailable(f"{qemu} does not run: {said!r:.300}. Install it again, where any user can run it.")


def _credentials(uid: int | None, groups: list[int]) -> dict[str, Any]:
    return {} if uid is None else {"user": uid, "group": uid, "extra_groups": groups}
