"""Whether this machine can run bubblewrap, and the remedy if it can't."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from ...base.errors import Unavailable
from ...state.home import state_home
from ..reporting import NotSetUp
from .launch import NO_CAPABILITIES

_OLDEST_BWRAP = (0, 8)
# Before this, RLIMIT_NPROC was counted across all of a user's namespaces.
_OLDEST_KERNEL = (5, 14)
# Where no profile of the system's applies, and only root can write.
_OWN_COPY = "/usr/local/lib/sandlot/bwrap"


def require_linux() -> None:
    if sys.platform != "linux":
        raise NotSetUp(
            "bubblewrap needs Linux. On macOS or Windows, use Docker or Podman, or run sandlot in WSL 2."
        )
    if _parse_version(platform.release()) < _OLDEST_KERNEL:
        raise Unavailable(
            f"The bubblewrap provider needs Linux 5.14 or later, and this is {platform.release()}."
        )


def version(bwrap: str) -> tuple[int, ...]:
    try:
        output = subprocess.run([bwrap, "--version"], capture_output=True, timeout=10, check=False).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    return _parse_version(output.decode(errors="replace")) if output.startswith(b"bubblewrap") else ()


def remedy(bwrap: str, errors: str) -> str:
    """Say what to do about a box that would not start."""
    found = version(bwrap)
    if found < _OLDEST_BWRAP:
        have = ".".join(map(str, found)) or "not bubblewrap"
        return f"{bwrap} is {have}, and 0.8 or later is needed. Set SANDLOT_BWRAP to a newer one."
    restricted = _setting("kernel/apparmor_restrict_unprivileged_userns") == "1"
    if restricted and NO_CAPABILITIES in errors:
        return (
            "AppArmor's profile bwrap-userns-restrict does that, and sandlot needs them to mount a box's "
            f"files. Give it a copy of bubblewrap with a profile of its own: `sudo install -D {bwrap} "
            f"{_OWN_COPY} && {_allow_namespaces(_OWN_COPY)}`. Then set SANDLOT_BWRAP={_OWN_COPY}."
        )
    if restricted:
        return (
            f"AppArmor restricts user namespaces here. Allow bubblewrap them: `{_allow_namespaces(bwrap)}`."
        )
    if _setting("kernel/unprivileged_userns_clone") == "0":
        return "User namespaces are turned off. Run `sudo sysctl kernel.unprivileged_userns_clone=1`."
    if _setting("user/max_user_namespaces") == "0":
        return "User namespaces are turned off. Run `sudo sysctl user.max_user_namespaces=15000`."
    if "mounting overlay" in errors:
        return (
            f"The file system of {state_home()} can't hold an overlay's changes, as NFS and a "
            "container's own root can't. Set SANDLOT_HOME to a folder on a local disk, or on a volume."
        )
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return "This is a container, and those forbid namespaces by default. Run it with --privileged."
    return "`sandlot doctor` shows what works on this machine."


def _allow_namespaces(program: str) -> str:
    """The command that gives a program an AppArmor profile with which it may use user namespaces."""
    profile = f"abi <abi/4.0>, profile sandlot-bwrap {program} flags=(unconfined) {{ userns, }}"
    file = "/etc/apparmor.d/sandlot-bwrap"
    return f"echo '{profile}' | sudo tee {file} && sudo apparmor_parser -r {file}"


def _parse_version(text: str) -> tuple[int, ...]:
    match = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def _setting(name: str) -> str | None:
    try:
        return Path("/proc/sys", name).read_text().strip()
    except OSError:
        return None
