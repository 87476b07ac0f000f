"""`sandlot setup`: bubblewrap from the system's packages."""

import os
import shutil
import tempfile
from pathlib import Path

from ...base.errors import Unavailable
from ...state.home import state_folder
from ..local.jail import INSTALL_COMMANDS, install_command
from ..local.system_packages import PackageTools, has_apt


def install_bubblewrap() -> str:
    """Install it if this is root, or else unpack it for this user. Returns what was done. This blocks."""
    tools = PackageTools("bubblewrap", f"\nTry {install_command()}.")
    if os.geteuid() != 0:
        if not has_apt():
            raise Unavailable(f"This system can't give bubblewrap without root. Run {install_command()}.")
        target = state_folder("bin") / "bwrap"
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            files = tools.unpack(Path(scratch), lambda *_: ["bubblewrap"])
            (files / "usr/bin/bwrap").replace(target)
        return f"Unpacked bubblewrap to {target}."
    manager = next((name for name in INSTALL_COMMANDS if shutil.which(name)), None)
    if manager is None:
        raise Unavailable(f"No known package manager was found. Please {install_command()}.")
    if manager == "apt-get":
        # One broken source fails the update, though the others may well have the package.
        tools.run("apt-get", "update", check=False)
    tools.run(*INSTALL_COMMANDS[manager])
    return f"Installed bubblewrap with {manager}."
