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
from ..local.jail import box_uid, find_bwrap
from ..reporting import NotSetUp
from .kernel import LinuxKernel, find_busybox, find_kernel

KVM = Path("/dev/kvm")
_PACKAGES = "qemu-system-x86 e2fsprogs skopeo umoci"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/nix/store")


@dataclass(frozen=True, kw_only=True)
class QemuHost:
    """The programs and files that VMs are started with."""

    qemu: str
    version: str
    kernel: LinuxKernel
    busybox: Path
    uid: int | None
    """Whom QEMU runs as, if this is root."""
    jail: tuple[str, ...]
    """The start of a bubblewrap command. Empty where that doesn't work."""

    def credentials(self, *, kvm: bool) -> dict[str, Any]:
        """Return the arguments for `Popen` that make QEMU run as that user."""
        gid = KVM.stat().st_gid if kvm else 0
        return _credentials(self.uid, [gid] if gid else [])

    def why_no_kvm(self) -> str | None:
        """Return why QEMU can't open /dev/kvm, or None. None does not yet mean that KVM works."""
        if not KVM.exists():
            return f"there is no {KVM}"
        if self.uid is None:
            return None if os.access(KVM, os.R_OK | os.W_OK) else f"you may not use {KVM}"
        status = KVM.stat()
        usable = status.st_mode & 0o006 == 0o006 or (status.st_gid and status.st_mode & 0o060 == 0o060)
        return None if usable else f"{KVM} is for root alone, and QEMU is never run as root"


def find_host(kernel: object = None) -> QemuHost:
    require_platform()
    qemu = find_tool("qemu-system-x86_64")
    found, uid = find_kernel(kernel), box_uid()
    try:
        bwrap = find_bwrap()
    except SandlotError:
        bwrap = None
    version, jail = _probe(qemu, bwrap, uid)
    return QemuHost(qemu=qemu, version=version, kernel=found, busybox=find_busybox(found), uid=uid, jail=jail)


def require_platform() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise NotSetUp('The qemu provider needs Linux on x86-64. Use "boxlite" or "docker".')


def find_tool(name: str) -> str:
    if not (found := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")):
        raise NotSetUp(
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
def _probe(qemu: str, bwrap: str | None, uid: int | None) -> tuple[str, tuple[str, ...]]:
    """Run QEMU, in a jail if that works. Returns its version, and that jail."""
    jails: list[tuple[str, ...]] = [()]
    if bwrap:
        prefix = Path(qemu).resolve().parent.parent
        own = [str(prefix / part) for part in ("bin", "lib", "share/qemu")]
        shown = [word for path in (*_SYSTEM, *own, qemu) for word in ("--ro-bind-try", path, path)]
        isolation = (
            "--unshare-all",
            "--unshare-user",
            "--disable-userns",
            "--die-with-parent",
            "--new-session",
        )
        jails.insert(0, (bwrap, *isolation, "--dev", "/dev", *shown))
    output = ""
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
            output = str(error)
            continue
        if version := re.search(rb"version ([\d.]+)", done.stdout):
            return version[1].decode(), jail
        output = done.stderr.decode(errors="replace").strip()
    raise Unavailable(f"{qemu} does not run: {output!r:.300}. Install it again, where any user can run it.")


def _credentials(uid: int | None, groups: list[int]) -> dict[str, Any]:
    return {} if uid is None else {"user": uid, "group": uid, "extra_groups": groups}
