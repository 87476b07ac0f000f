"""Where a bubblewrap box finds `sudo` and `start-stop-daemon`, and with one id, `su` and `runuser`.

The scripts are in the read-only /opt/sandlot. The box's own /usr has symlinks to them, which it may replace.
"""

import os
import shutil
from pathlib import Path

from . import host_python

_FOLDER = f"{host_python.RUNTIME}/users"
# /usr/local/bin is before the others on the usual PATH, and no package writes there.
_SUDO = ("local/bin/sudo", "bin/sudo")
_SU = ("local/bin/su", "bin/su", "local/bin/runuser", "sbin/runuser")
_DAEMON_TOOL = Path("/usr/sbin/start-stop-daemon")
_DAEMON_SCRIPT = Path(__file__).with_name("start_stop_daemon.sh")


def build(base: Path) -> None:
    """Add the scripts to a base, and the symlinks to the layers that lie under an image."""
    # Late, since most processes find a base in the cache.
    from ...boxes import sudo

    command = host_python.find().guest_command
    python = command[: command.index("-I")]
    for one_id in (False, True):
        folder = base / "opt" / os.path.relpath(folder_for(one_id), host_python.RUNTIME)
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("sudo", "su", "runuser") if one_id else ("sudo",):
            text = sudo.script("sudo" if name == "sudo" else "su", python, host_python.RUNTIME)
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
    if _DAEMON_TOOL.exists():
        # The symlink to the script hides the host's own.
        for source in (_DAEMON_TOOL, _DAEMON_SCRIPT):
            shutil.copyfile(source, base / "opt" / source.name).chmod(0o755)
    for layer, one_id in (("under", False), ("under-one-id", True)):
        for name in ("local/bin", "bin", "sbin"):
            (base / layer / "usr" / name).mkdir(parents=True, exist_ok=True)
        link(base / layer / "usr", one_id=one_id)
    for layer in ("root", "under"):
        (base / layer / "etc/sudoers.d").mkdir(parents=True, exist_ok=True)


def folder_for(one_id: bool) -> str:
    """The scripts' folder in a box."""
    return f"{_FOLDER}/one-id" if one_id else _FOLDER


def link(usr: Path, *, one_id: bool) -> list[Path]:
    """Make the symlinks in a layer of /usr, wherever that has their folders, and return them."""
    paths = [usr / name for name in (*_SUDO, *(_SU if one_id else ())) if (usr / name).parent.is_dir()]
    for path in paths:
        path.unlink(missing_ok=True)
        path.symlink_to(f"{folder_for(one_id)}/{path.name}")
    return paths


def link_over_host(usr: Path, *, one_id: bool) -> list[Path]:
    """Like `link`, for the layer over the host's /usr, which has one more."""
    paths = link(usr, one_id=one_id)
    tool = usr / _DAEMON_TOOL.relative_to("/usr")
    tool.unlink(missing_ok=True)
    if one_id or not _DAEMON_TOOL.exists() or not tool.parent.is_dir():
        return paths
    tool.symlink_to(f"{host_python.RUNTIME}/{_DAEMON_SCRIPT.name}")
    return [*paths, tool]


def sources() -> list[str]:
    """The files that a base is out of date without."""
    folder = Path(__file__).parents[2] / "boxes/sudo"
    scripts = [folder / name for name in ("__init__.py", "common.sh", "su.sh", "sudo.sh")]
    return [__file__, *map(str, [*scripts, _DAEMON_SCRIPT])]
