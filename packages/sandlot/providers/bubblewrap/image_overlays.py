"""What a box needs that an image may lack, or get wrong. These layers are part of the base.

over/    lies over the image: real folders to mount on, where a hostile image would have symlinks
apt/     likewise, for an image that has apt
under/   lies under it, so it shows only where the image has nothing
under-one-id/  likewise, for a box that has one user id
"""

import os
import posixpath
from pathlib import Path

from ...images.store import StoredImage
from ..local import python_runtime
from . import host_python

POSTGRESQL_TOOLS = Path(__file__).with_name("PgCommon.pm")
"""Lets Debian's PostgreSQL start in a box with one user id."""
APT_CONF = f"""\
// A box may have one user. Then apt can't become another, and packages' scripts need sandlot's `su`.
APT::Sandbox::User "root";
DPkg::Path "{python_runtime.SYSTEM_PATH}";
"""
_HOME = "/root"
_SHIMS = f"{host_python.RUNTIME}/stand-ins"
_PIP = f'#!/bin/sh\nexec python3 {host_python.RUNTIME}/pip/pip "$@"\n'
_PROFILE = f"""\
if command -v python3 >/dev/null && ! {{ command -v python && command -v pip; }} >/dev/null; then
  PATH="$PATH:{_SHIMS}"
fi
"""
_MAX_SYMLINKS = 40


def build(base: Path, workdir: str, etc: dict[str, str]) -> None:
    files = {
        **{f"over/etc/{name}": etc[name] for name in ("hosts", "hostname", "resolv.conf")},
        # The guest's own loader would load what the image lists there.
        "over/etc/ld.so.preload": "",
        "apt/etc/apt/apt.conf.d/99sandlot": APT_CONF,
        "apt/etc/perl/PgCommon.pm": POSTGRESQL_TOOLS.read_text("utf-8"),
        "under/etc/passwd": f"root:x:0:0:root:{_HOME}:/bin/sh\n",
        "under/etc/group": "root:x:0:\nnogroup:x:65534:\n",
        # A login shell's /etc/profile resets PATH, and then reads this.
        "under/etc/profile.d/sandlot.sh": _PROFILE,
        "opt/stand-ins/python": '#!/bin/sh\nexec python3 "$@"\n',
        "opt/stand-ins/pip": _PIP,
        "opt/stand-ins/pip3": _PIP,
    }
    for name, content in files.items():
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(content)
        (base / name).chmod(0o755 if content.startswith("#!") else 0o644)
    for folder in ("/proc", "/dev", "/sys", "/tmp", workdir, host_python.RUNTIME):
        (base / f"over{folder}").mkdir(parents=True)
    (base / f"under{_HOME}").mkdir()


def layers(image: StoredImage, *, one_id: bool) -> list[str]:
    """List the bottom layers of a box with this image, from the top down, as the launcher names them."""
    apt = ["base/apt"] if _has(image.root, "/etc/apt") else []
    return ["base/over", *apt, "image", *(["base/under-one-id"] if one_id else []), "base/under"]


def environment(image: StoredImage, built: dict[str, str], built_layers: list[Path]) -> dict[str, str]:
    """Return the variables of a box with this image, and with what a build has added to it."""
    # The box is disposable, so the system's Python needs no protection from pip.
    defaults = {"PATH": python_runtime.SYSTEM_PATH, "HOME": _HOME, "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    env = python_runtime.SETTINGS | defaults | image.env | built

    def on_path(program: str) -> bool:
        folders = env["PATH"].split(":")[:100]
        return any(
            _has(root, f"{folder}/{program}") for root in (image.root, *built_layers) for folder in folders
        )

    # Debian's python3 comes with neither, and `box.python` and `packages` need them.
    if on_path("python3") and not (on_path("python") and on_path("pip")):
        env["PATH"] += f":{_SHIMS}"
    return env


def _has(root: Path, path: str) -> bool:
    """Whether an image or a layer has `path`. Symlinks are followed as in the box, and so never out of it."""
    here, pending, links = "/", path.split("/")[::-1], 0
    while pending:
        step = posixpath.normpath(posixpath.join(here, pending.pop()))
        real = f"{root}{step}"
        if not os.path.lexists(real):
            return False
        if not os.path.islink(real):
            here = step
        elif links == _MAX_SYMLINKS:
            return False
        else:
            links += 1
            target = os.readlink(real)
            here = "/" if target.startswith("/") else here
            pending += target.split("/")[::-1]
    return True
