"""The bottom layer of every box: a small generated root, built once and cached.

root/   the box's `/`: symlinks, empty folders, a venv, and the /etc and /var of `system`
opt/    /opt/sandlot: the guest, pip, and places to mount Python
empty/  mounted over what a box must not see

A box with an image has only the last two, and the layers in `image_overlays`.
"""

import functools
import os
import stat
from pathlib import Path

from ...state import cache
from ..local import python_runtime
from . import host_python, image_overlays, stand_ins, usr_mirror

WORKDIR = "/workspace"
HOME = "/home/agent"
VENV = "/opt/venv"
HOSTNAME = "sandlot"
DPKG_INFO = f"{host_python.RUNTIME}/dpkg-info"
"""Where a box sees the lists and scripts of the host's packages, if the base has that folder."""
SYSTEM_FOLDERS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")

_FOLDERS = (
    *(WORKDIR, HOME, "/tmp", "/var/tmp", "/var/log", "/var/cache", "/var/lib", "/run/lock"),
    *("/root", "/mnt", "/srv", "/usr", "/etc", "/proc", "/dev", "/sys", host_python.RUNTIME),
    *("/var/mail", "/var/opt", "/var/spool", "/media"),
)
_MODES = {
    **dict.fromkeys(("root/tmp", "root/var/tmp", "root/run/lock", "over/tmp"), 0o1777),
    # The user `man` writes its index there.
    "root/var/cache/man": 0o1777,
    **dict.fromkeys(("root/etc/shadow", "root/etc/gshadow"), 0o640),
}
_GENERATED_ETC = {
    "hostname": f"{HOSTNAME}\n",
    "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n",
    "resolv.conf": "nameserver 127.0.0.11\n",
    "gitconfig": "[user]\nname = sandlot\nemail = sandlot@localhost\n[safe]\ndirectory = *\n",
}


# A base is out of date when one of these has changed.
_WATCHED = (
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl/certs", "/etc/passwd", "/etc/group"),
    *("/etc/apt/sources.list", *usr_mirror.PACKAGE_DATABASES),
)
_WATCHED_FOLDERS = tuple(
    f"/etc/apt/{name}" for name in ("sources.list.d", "mirrors", "trusted.gpg.d", "keyrings")
)


async def get(uid: int | None) -> Path:
    """Return the base's folder, built if need be. `uid` is the box's user, if that is not the caller."""
    sources = [path for folder in _WATCHED_FOLDERS[:2] for path in _children(folder)]
    kind = f"base-{usr_mirror.stamp([*_WATCHED, *_WATCHED_FOLDERS, *sources])}"
    return await python_runtime.cached(kind, (uid, _code_times()), functools.partial(_build, uid, kind))


def _children(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in sorted(os.listdir(folder))]
    except OSError:
        return []


@functools.cache
def _code_times() -> list[int]:
    """Times that change when the code that builds the base does."""
    system = [path for path in _children(f"{os.path.dirname(__file__)}/system") if path.endswith(".py")]
    paths = (__file__, host_python.__file__, image_overlays.__file__, *stand_ins.sources(), *system)
    return [os.stat(path).st_mtime_ns if os.path.exists(path) else 0 for path in paths]


def _build(uid: int | None, kind: str, base: Path) -> None:
    # Late, since most processes find a base in the cache.
    from .system import build

    cache.discard(lambda name: name.startswith("base-") and not name.startswith(kind))
    python = host_python.find()
    _build_root(base / "root", python)
    (base / "empty").mkdir()
    python_runtime.install(base / "opt")
    (base / "opt" / "shared").mkdir()
    build.build(base, home=HOME, venv=VENV, dpkg_info=DPKG_INFO, generated=_GENERATED_ETC)
    image_overlays.build(base, WORKDIR, _GENERATED_ETC)
    stand_ins.build(base)
    for target, source in python.shares.items():
        point = base / "opt" / os.path.relpath(target, host_python.RUNTIME)
        point.parent.mkdir(parents=True, exist_ok=True)
        point.mkdir() if source.is_dir() else point.touch()

    # Whatever the caller's umask. The cache folder above keeps other users out.
    for folder, folders, files in os.walk(base):
        for path in (folder, *(f"{folder}/{name}" for name in folders + files)):
            mode = os.lstat(path).st_mode
            if not stat.S_ISLNK(mode):
                os.chmod(path, 0o755 if mode & 0o100 else 0o644)
            if uid is not None:
                os.chown(path, uid, uid, follow_symlinks=False)
    for name, mode in _MODES.items():
        if (base / name).exists():
            (base / name).chmod(mode)


def _build_root(root: Path, python: host_python.SharedPython) -> None:
    for folder in _FOLDERS:
        (root / folder[1:]).mkdir(parents=True)
    for folder in SYSTEM_FOLDERS:
        if os.path.islink(folder):
            (root / folder[1:]).symlink_to(os.readlink(folder))
    (root / "etc/mtab").symlink_to("../proc/self/mounts")
    (root / "var/run").symlink_to("../run")
    (root / "var/lock").symlink_to("../run/lock")
    python_runtime.make_venv(
        root / VENV[1:], seen_at=VENV, python=python.executable, runtime=host_python.RUNTIME
    )
    for alias in map(Path, python.aliases):
        link = root / alias.relative_to("/")
        through_symlink = link.parent.resolve() != root.resolve() / alias.parent.relative_to("/")
        if not alias.is_relative_to(WORKDIR) and not through_symlink and not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(host_python.PREFIX)
