"""What this machine offers: a bubblewrap, a user to run boxes as, and remedies for what it lacks."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ...base.errors import InvalidArgument, Unavailable
from ...base.printable import printable
from ...state.home import state_folder, state_home

OLDEST = (0, 8)
# Before this, RLIMIT_NPROC was counted across all of a user's namespaces.
_OLDEST_KERNEL = (5, 14)
# Above what distributions and container tools hand out, so that it owns nothing on the host.
_SPARE_UID = 2_000_000_000
_NOBODY = 65534
NO_CAPABILITIES = "its children are denied their capabilities"
# Where no profile of the system's applies, and only root can write.
_OWN_COPY = "/usr/local/lib/sandlot/bwrap"
_INSTALL = {
    "apt-get": ["apt-get", "install", "-y", "--no-install-recommends", "bubblewrap"],
    "dnf": ["dnf", "install", "-y", "bubblewrap"],
    "pacman": ["pacman", "-S", "--noconfirm", "bubblewrap"],
    "zypper": ["zypper", "--non-interactive", "install", "bubblewrap"],
    "apk": ["apk", "add", "bubblewrap"],
}


def require_linux() -> None:
    if sys.platform != "linux":
        raise Unavailable(
            "bubblewrap needs Linux. On macOS or Windows, use Docker or Podman, or run sandlot in WSL 2."
        )
    if _numbers(platform.release()) < _OLDEST_KERNEL:
        raise Unavailable(
            f"The bubblewrap provider needs Linux 5.14 or later, and this is {platform.release()}."
        )


def find_bwrap(chosen: object = None) -> str:
    source = "options['bwrap']" if chosen else "SANDLOT_BWRAP"
    if chosen := chosen or os.environ.get("SANDLOT_BWRAP"):
        if not isinstance(chosen, str | os.PathLike) or not (found := shutil.which(chosen)):
            raise InvalidArgument(f"{source} is {chosen!r}, which is not a program. Give the path of bwrap.")
        return os.path.abspath(found)
    # One that `setup` fetched is only a stand-by: the system's own gets security updates.
    found = shutil.which("bwrap") or shutil.which("bwrap", path=f"{os.defpath}:{state_home() / 'bin'}")
    if not found:
        raise Unavailable(f"bubblewrap is not installed. Run `sandlot setup`, or {install_command()}.")
    return os.path.abspath(found)


def version(bwrap: str) -> tuple[int, ...]:
    try:
        said = subprocess.run([bwrap, "--version"], capture_output=True, timeout=10, check=False).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    return _numbers(said.decode(errors="replace")) if said.startswith(b"bubblewrap") else ()


def box_uid() -> int | None:
    """The host user that root's boxes run as. None for anyone else, whose boxes run as themselves."""
    if os.geteuid() != 0:
        return None
    uids, gids = (_ranges(name) for name in ("uid_map", "gid_map"))
    for uid in (_SPARE_UID, _NOBODY):
        if all(any(start <= uid < start + count for start, _, count in ranges) for ranges in (uids, gids)):
            return uid
    # Root of a user namespace, such as `unshare -Ur` makes. That is only safe if it is not real root.
    if os.stat("/proc/sys/kernel/hostname").st_uid == 0:
        raise Unavailable(
            "This user namespace has no user but the host's root, and a box never runs as that. "
            "Run sandlot outside it, or map more users."
        )
    return None


def install_command() -> str:
    for manager, command in _INSTALL.items():
        if shutil.which(manager):
            return f"`{'sudo ' if os.geteuid() else ''}{' '.join(command)}`"
    return "install the bubblewrap package of your distribution"


def remedy(bwrap: str, errors: str) -> str:
    """What to do about a box that would not start."""
    found = version(bwrap)
    if found < OLDEST:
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


def install() -> str:
    """Get bubblewrap from the system's packages: installed if this is root, else unpacked for this user."""
    if os.geteuid() != 0:
        if not shutil.which("apt-get") or not shutil.which("dpkg-deb"):
            raise Unavailable(f"This system can't give bubblewrap without root. Run {install_command()}.")
        return f"Unpacked bubblewrap to {_unpack_debian_package()}."
    manager = next((name for name in _INSTALL if shutil.which(name)), None)
    if manager is None:
        raise Unavailable(f"No known package manager was found. Please {install_command()}.")
    if manager == "apt-get":
        # One broken source fails the update, though the others may well have the package.
        _run(["apt-get", "update"], check=False)
    _run(_INSTALL[manager])
    return f"Installed bubblewrap with {manager}."


def _unpack_debian_package() -> Path:
    target = state_folder("bin") / "bwrap"
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        if not _run(["apt-get", "download", "bubblewrap"], cwd=scratch, check=False):
            # The system's package lists are missing or stale, and only root may update those.
            os.makedirs(f"{scratch}/lists/partial")
            own = ["-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
            _run(["apt-get", *own, "update"], check=False)
            _run(["apt-get", *own, "download", "bubblewrap"], cwd=scratch)
        _run(["dpkg-deb", "-x", str(next(Path(scratch).glob("*.deb"))), f"{scratch}/files"])
        return Path(scratch, "files/usr/bin/bwrap").replace(target)


def _run(command: list[str], *, cwd: str | None = None, check: bool = True) -> bool:
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    try:
        done = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=600, check=False
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{command[0]} gave no answer in ten minutes. Check the network.") from None
    if done.returncode and check:
        said = printable(done.stderr.decode(errors="replace").strip()[-1000:])
        raise Unavailable(f"{command[0]} could not get bubblewrap: {said}\nTry {install_command()}.")
    return not done.returncode


def _numbers(text: str) -> tuple[int, ...]:
    match = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def _ranges(name: str) -> list[list[int]]:
    return [list(map(int, line.split())) for line in Path("/proc/self", name).read_text().splitlines()]


def _setting(name: str) -> str | None:
    try:
        return Path("/proc/sys", name).read_text().strip()
    except OSError:
        return None
