"""What a box with `tools` needs besides their files: its variables, and the commands that ready it."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..base.errors import InvalidArgument
from ..model.search_path import expand_path, uses_own_path
from ..model.spec import Spec
from .bundle import mounts_for
from .names import PROGRAMS, ROOT, UV_PYTHON, VENV, is_tool_mount

# Where each tool's global installs go. Its caches are in the home folder too, by its own default.
_INSTALLED = {"cargo": "~/.cargo/bin", "go": "~/go/bin", "node": "~/.local/bin", "uv": "~/.local/bin"}
_VARIABLES = {
    "node": {"NPM_CONFIG_PREFIX": "~/.local", "NPM_CONFIG_UPDATE_NOTIFIER": "false"},
    "python": {"VIRTUAL_ENV": VENV},
    "go": {"GOROOT": f"{ROOT}/go"},
    "java": {"JAVA_HOME": f"{ROOT}/java"},
    "maven": {"MAVEN_HOME": f"{ROOT}/maven"},
}
_VERSION_FLAGS = {"go": "version", "java": "-version"}
# The box's virtual environment moves to the shared Python. $1 is that one's folder here, and $2 on the host,
# where the path that was compiled into it looks for its libraries.
_USE_PYTHON = f"""
grep -qsx "home = $1/bin" {VENV}/pyvenv.cfg && "$1/bin/python3" -V 2>&1 | cmp -s - {VENV}/shared && exit
if [ ! -e "$2" ] && mkdir -p "${{2%/*}}" && ln -sfn "$1" "$2"; then
  above=$2; while above=${{above%/*}}; [ -n "$above" ]; do [ ! -O "$above" ] || chmod go+x "$above"; done
fi
set -e
rm -f {VENV}/bin/python* {VENV}/bin/pip {VENV}/bin/pip3*
"$1/bin/python3" -m venv --without-pip {VENV}
for packages in {VENV}/lib/python*/site-packages; do
  [ ! -d "$1/pip" ] || echo "$1/pip" > "$packages/sandlot-pip.pth"
done
for name in pip pip3; do
  printf '#!/bin/sh\\nexec {VENV}/bin/python -I -m pip "$@"\\n' > {VENV}/bin/$name
  chmod 755 {VENV}/bin/$name
done
"$1/bin/python3" -V > {VENV}/shared 2>&1
"""
# $1 is a user's home folder, and $2 its owner. These are where the tools keep downloads and global installs.
HAND_OVER = """
set -e
for name in .cargo .local .npm .m2 .gradle .cache go; do
  [ -e "$HOME/$name" ] || continue
  [ "$HOME" = "$1" ] || { mkdir -p "$1/$name"; cp -a "$HOME/$name/." "$1/$name"; }
  chown -hR "$2" "$1/$name"
done
"""


def with_tools(spec: Spec, tools: Mapping[str, str]) -> Spec:
    """Add what `find_tools` found to a spec, with the variables that put it on PATH."""
    if clash := [target for target in spec.mounts if is_tool_mount(f"{target}/")]:
        raise InvalidArgument(f"mounts: {clash[0]!r} is where tools go. Try a path such as '/data'.")
    named = [tool for tool in tools if tool in PROGRAMS]
    first = [_INSTALLED[tool] for tool in named if tool in _INSTALLED]
    first += [f"{VENV}/bin" if tool == "python" else f"{ROOT}/{tool}/bin" for tool in named]
    # uv finds them there, and they hide no other Python.
    last = [f"{ROOT}/{tool}/bin" for tool in tools if tool.startswith(UV_PYTHON)]
    path, given = ":".join([*dict.fromkeys(first), "$PATH", *last]), spec.env.get("PATH", "$PATH")
    path = expand_path(given, path) if uses_own_path(given) else expand_path(path, given)
    env = {name: value for tool in named for name, value in _VARIABLES.get(tool, {}).items()}
    return dataclasses.replace(spec, tools=dict(tools), env={**env, **spec.env, "PATH": path})


def with_tool_mounts(spec: Spec, *, restarting: bool = False) -> Spec:
    """Return the spec for the provider, with the toolchains' files as they are now. This blocks."""
    mounts = dict(spec.mounts)
    for tool, program in spec.tools.items():
        if restarting and not os.path.exists(program):
            # The box's own files matter more.
            logging.getLogger("sandlot").warning("%s is gone, so the box starts without %s.", program, tool)
        else:
            mounts |= mounts_for(tool, Path(program))
    return dataclasses.replace(spec, mounts=mounts)


def identity(tools: Mapping[str, str]) -> list[object]:
    """What changes when a toolchain does, for the key of a cached setup. This blocks."""
    return [
        (tool, sorted(map(str, mounts_for(tool, Path(program)).values()))) for tool, program in tools.items()
    ]


def first_commands(tools: Mapping[str, str], *, check: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield each tool with a command that a new box must run for it. With `check`, each is tried too."""
    for tool, program in tools.items():
        if tool == "python":
            yield tool, ["sh", "-c", _USE_PYTHON, "sh", f"{ROOT}/python", str(Path(program).parent.parent)]
        elif check and tool in PROGRAMS:
            yield tool, [f"{ROOT}/{tool}/bin/{PROGRAMS[tool][0]}", _VERSION_FLAGS.get(tool, "--version")]
