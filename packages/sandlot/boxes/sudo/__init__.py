"""The scripts that stand in for `sudo` in a box, and for `su` and `runuser` in one that has a single id.

The real `sudo` is set-uid, which has no effect in a box. Unlike the real ones, these keep the environment,
since it holds the box's proxy, certificates and `PATH`.
"""

import functools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ... import guest
from ...guest import wire

_GUEST_MODULES = ("__init__", "accounts", "identity", "switch_user", "wire")
_LIBRARY = "/usr/local/lib/sandlot"
_START = "import sys; sys.path.insert(0, sys.argv.pop(1)); from guest.switch_user import main; main()"
# Without Python, root can still use the image's own `su`.
_BY_SU = """[ "$_s_caller" = 0 ] && [ -z "$_s_group" ] ||
        _s_fail "in an image without Python, only root can use sudo, and without -g"
    shift
    exec su -m -s /bin/sh -c 'exec "$@"' -- "$_s_user" sh "$@"
"""
PATH = "/usr/local/bin/sudo"
"""Where a box finds it before any real one."""


def script(name: Literal["sudo", "su"], python: Sequence[str] = (), library: str = _LIBRARY) -> str:
    """Return a script. `python` starts an interpreter in the box, and `library` has the guest's modules."""
    start = shlex.join([*python, "-I", "-S", "-B", "-X", "utf8", "-c", _START, library])
    switch = f'exec {start} "$_s_name" "$@"\n' if python else _BY_SU
    head = f"#!/bin/sh\n# sandlot's stand-in for {name}.\n_s_return='\r'\n_s_switch() {{\n    {switch}}}\n"
    return "\n".join([head, _source("common"), _source(name)])


@functools.cache
def for_guest() -> dict[str, str]:
    """The files, by path, that a guest writes where its provider has no layers to put them in."""
    folder = Path(guest.__file__).parent
    files = {
        f"{_LIBRARY}/guest/{name}.py": (folder / f"{name}.py").read_text("utf-8") for name in _GUEST_MODULES
    }
    return files | {PATH: script("sudo", [wire.OWN_PYTHON])}


@functools.cache
def _source(name: str) -> str:
    return Path(__file__).with_name(f"{name}.sh").read_text("utf-8")


def shell_installer() -> list[str]:
    """A command that writes `sudo` in an image that has neither it nor Python."""
    write = 'mkdir -p "${1%/*}" && printf %s "$2" >"$1" && chmod 755 "$1" && ln -s "$1" /usr/bin/sudo'
    return ["sh", "-c", f"command -v sudo || {{ {write}; }}", "sh", PATH, script("sudo")]
