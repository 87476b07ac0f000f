"""A cached layer of empty folders that lies over the host's /usr, so that a box can install anywhere in it.

An overlay takes a folder's owner from its top layer. So a box can add to these folders, and delete from them,
while the host's files in them stay as readable as they are to any other user. Mapping the host's root to the
box's would make all of /usr writable too, but would also open root's private files. A folder that not every
user may list is not looked into, and one that the box could not enter is empty in it.
"""

import asyncio
import functools
import hashlib
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from ...base.loop import in_thread, start_task
from ...state import cache
from ...state.home import state_home
from ..local import python_runtime
from . import stand_ins

INSTALL_FOLDERS = (
    *("", "bin", "sbin", "lib", "lib/node_modules", "libexec", "include", "share", "src", "local"),
    *("local/bin", "local/sbin", "local/lib", "local/lib/node_modules", "local/include", "local/share"),
    *("local/src", "local/share/man", "local/share/doc", "local/libexec"),
)
"""The folders of /usr that software is installed in."""
EMPTIED = ("etc", "local/etc", "local/var")
"""Configuration and data that happen to live in /usr, where world-readable tokens are common."""
PACKAGE_DATABASES = (
    *("/var/lib/dpkg/status", "/var/lib/rpm/rpmdb.sqlite", "/usr/lib/sysimage/rpm/Packages.db"),
    *("/var/lib/pacman/local", "/lib/apk/db/installed"),
)

_SCRIPT = Path(__file__).with_name("usr_mirror_main.py")
_WATCHED = (
    *PACKAGE_DATABASES,
    *(f"/usr/{name}" for name in (*INSTALL_FOLDERS, *EMPTIED)),
    *(f"/usr/local/lib/python{python_runtime.VERSION}/{name}-packages" for name in ("dist", "site")),
)
# As in Debian's container images: installing a service does not start it.
_POLICY = "#!/bin/sh\nexit 101\n"
_tasks: dict[tuple[Path, str], asyncio.Task[Path]] = {}


def stamp(paths: Iterable[str]) -> str:
    """Return a short text that changes when any of `paths` does."""
    times = []
    for path in paths:
        try:
            times.append(os.stat(path).st_ctime_ns)
        except OSError:
            times.append(0)
    return hashlib.sha256(repr(times).encode()).hexdigest()[:12]


def start(uid: int | None, *, one_id: bool) -> asyncio.Task[Path]:
    """Find the layer, or start to update it if the host's software has changed. `uid` is the box's root.

    Boxes share the task, so don't cancel it.
    """
    kind = f"usr-{_version()}-{uid}-{one_id:d}-"
    key = state_home(), kind + stamp(_WATCHED)
    task = _tasks.get(key)
    if task is None or (task.done() and (task.cancelled() or task.exception() or not task.result().is_dir())):
        build = functools.partial(_build, uid, one_id, kind)
        task = _tasks[key] = start_task(in_thread(lambda: cache.cached(key[1], build) / "usr"))
    return task


def is_emptied(layer: Path, path: str) -> bool:
    """Whether the layer hides all that the host has in the folder `path`."""
    try:
        return os.getxattr(layer / os.path.relpath(path, "/usr"), "user.overlay.opaque") == b"y"
    except OSError:
        return False


@functools.cache
def _version() -> str:
    sources = (Path(__file__), _SCRIPT, Path(stand_ins.__file__))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]


def _build(uid: int | None, one_id: bool, kind: str, draft: Path) -> None:
    layer = draft / "usr"
    for old in cache.withdraw(lambda name: name.startswith(kind)):
        if (old / "usr").is_dir() and not layer.exists():
            (old / "usr").rename(layer)
    layer.mkdir(exist_ok=True)
    layer.chmod(0o755)
    if uid is not None:
        os.chown(layer, uid, uid)
    command = [str(python_runtime.EXECUTABLE), "-I", "-S", str(_SCRIPT), "/usr", str(layer)]
    command += [str(os.geteuid() if uid is None else uid), *EMPTIED]
    # In its own session, so that Ctrl-C at a terminal reaches the owner alone.
    if code := subprocess.run(command, env={}, start_new_session=True, check=False).returncode:
        raise OSError(code, os.strerror(code), str(layer))
    for link in stand_ins.link_over_host(layer, one_id=one_id):
        if uid is not None:
            os.chown(link, uid, uid, follow_symlinks=False)
    if os.path.exists("/etc/debian_version") and (layer / "sbin").is_dir():
        policy = layer / "sbin/policy-rc.d"
        policy.write_text(_POLICY)
        policy.chmod(0o755)
        if uid is not None:
            os.chown(policy, uid, uid)


if hasattr(os, "register_at_fork"):
    # A child must take its own locks on what it uses.
    os.register_at_fork(after_in_child=_tasks.clear)
