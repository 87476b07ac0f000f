"""What confines a process on this machine: bubblewrap, and a user who owns nothing."""

import os
import shutil
from pathlib import Path

from ...base.errors import InvalidArgument, Unavailable
from ...state import subordinate_ids
from ...state.home import state_home
from ..reporting import NotSetUp

# Above what distributions and container tools hand out, so that it owns nothing on the host.
SPARE_UID = 2_000_000_000
_NOBODY = 65534
INSTALL_COMMANDS = {
    "apt-get": ["apt-get", "install", "-y", "--no-install-recommends", "bubblewrap"],
    "dnf": ["dnf", "install", "-y", "bubblewrap"],
    "pacman": ["pacman", "-S", "--noconfirm", "bubblewrap"],
    "zypper": ["zypper", "--non-interactive", "install", "bubblewrap"],
    "apk": ["apk", "add", "bubblewrap"],
}


def find_bwrap(chosen: object = None) -> str:
    """Return the path of bubblewrap: `chosen`, else SANDLOT_BWRAP, else the system's."""
    source = "options['bwrap']" if chosen else "SANDLOT_BWRAP"
    if chosen := chosen or os.environ.get("SANDLOT_BWRAP"):
        if not isinstance(chosen, str | os.PathLike) or not (found := shutil.which(chosen)):
            raise InvalidArgument(f"{source} is {chosen!r}, which is not a program. Give the path of bwrap.")
        return os.path.abspath(found)
    # One that `setup` fetched is only a fallback: the system's own gets security updates.
    found = shutil.which("bwrap") or shutil.which("bwrap", path=f"{os.defpath}:{state_home() / 'bin'}")
    if not found:
        raise NotSetUp(f"bubblewrap is not installed. Run `sandlot setup`, or {install_command()}.")
    return os.path.abspath(found)


def box_uid() -> int | None:
    """Return the host user that root's boxes run as. None for anyone else, whose boxes run as themselves."""
    if os.geteuid() != 0:
        return None
    for uid in (SPARE_UID, _NOBODY):
        if _are_mapped(uid, 1):
            return uid
    # Root of a user namespace, such as `unshare -Ur` makes. That is only safe if it is not real root.
    if os.stat("/proc/sys/kernel/hostname").st_uid == 0:
        raise Unavailable(
            "This user namespace has no user but the host's root, and a box never runs as that. "
            "Run sandlot outside it, or map more users."
        )
    return None


def has_spare_ids() -> bool:
    """Whether root's boxes can have other users, whose ids on the host follow `box_uid()`."""
    return _are_mapped(SPARE_UID, subordinate_ids.COUNT)


def install_command() -> str:
    """How the user can install bubblewrap, as words for a message."""
    for manager, command in INSTALL_COMMANDS.items():
        if shutil.which(manager):
            return f"`{'sudo ' if os.geteuid() else ''}{' '.join(command)}`"
    return "install the bubblewrap package of your distribution"


def _are_mapped(first: int, count: int) -> bool:
    return all(
        any(start <= first and first + count <= start + size for start, _, size in _id_ranges(name))
        for name in ("uid_map", "gid_map")
    )


def _id_ranges(name: str) -> list[list[int]]:
    return [list(map(int, line.split())) for line in Path("/proc/self", name).read_text().splitlines()]
