"""Where version managers keep their installs, and which one each would run. All of this blocks.

Their files are read, and they are never run: a project's folder can make them download or run anything.
A version that a project names only chooses among the installs that exist.
"""

import contextlib
import glob
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..base.errors import InvalidArgument, Unavailable
from ..model import decoding
from .names import PROGRAMS

_MAX_SETTINGS = 1 << 20
_VERSION_FILE = re.compile(r"version|toolchain|mise")
# Each manager's variable for its folder, and the default.
_HOMES = {
    "rustup": ("RUSTUP_HOME", "~/.rustup"),
    "nvm": ("NVM_DIR", "~/.nvm"),
    "fnm": ("FNM_DIR", "{data}/fnm"),
    "volta": ("VOLTA_HOME", "~/.volta"),
    "pyenv": ("PYENV_ROOT", "~/.pyenv"),
    "uv": ("UV_PYTHON_INSTALL_DIR", "{data}/uv/python"),
    "sdkman": ("SDKMAN_DIR", "~/.sdkman"),
    "asdf": ("ASDF_DATA_DIR", "~/.asdf"),
    "mise": ("MISE_DATA_DIR", "{data}/mise"),
}
# A `*` is an install's name. It comes after the name of a manager, or after an absolute path.
_INSTALLS = {
    "cargo": ["rustup/toolchains/*"],
    "node": ["nvm/versions/node/*", "fnm/node-versions/*/installation", "volta/tools/image/node/*"],
    "python": ["pyenv/versions/*", "uv/cpython-*"],
    "go": ["~/sdk/go*", "/usr/lib/go-*"],
    "java": ["sdkman/candidates/java/*", "~/.jdks/*", "/usr/lib/jvm/*"],
    "maven": ["sdkman/candidates/maven/*"],
    "gradle": ["sdkman/candidates/gradle/*"],
}
# What asdf and mise call a tool, where that differs.
_PLUGINS = {"cargo": ("rust",), "node": ("nodejs", "node"), "go": ("golang", "go")}


def home_of(manager: str) -> Path:
    variable, default = _HOMES[manager]
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.path.expanduser(os.environ.get(variable) or default.format(data=data)))


def installs(tool: str, manager: str | None = None) -> dict[Path, str]:
    """The main program of each install, with the install's name. The user's own come first, newest first."""
    patterns = [*_INSTALLS.get(tool, ())]
    for plugin in _PLUGINS.get(tool, (tool,)):
        patterns += [f"{each}/installs/{plugin}/*{sub}" for each in ("asdf", "mise") for sub in ("", "/go")]
    found = {}
    for pattern in patterns:
        first, _, rest = pattern.partition("/")
        if manager not in (None, first):
            continue
        top = home_of(first) if first in _HOMES else Path(os.path.expanduser(first or "/"))
        depth = rest[: rest.index("*")].count("/")
        for folder in glob.glob(rest, root_dir=top):
            if program := program_in(top / folder, tool):
                found[program] = folder.split("/")[depth]
    ranks = {path: (not path.is_relative_to("/usr"), numbers_in(name)) for path, name in found.items()}
    return {path: found[path] for path in sorted(ranks, key=ranks.__getitem__, reverse=True)}


def program_in(folder: Path, tool: str) -> Path | None:
    """The tool's main program in an install's folder, if it is there."""
    program = folder / "bin" / PROGRAMS[tool][0]
    return program if os.path.isfile(program) and os.access(program, os.X_OK) else None


def numbers_in(name: str) -> tuple[int, ...]:
    """The version in a name such as `v20.1.0` or `java-17-openjdk-amd64`."""
    match = re.search(r"(?<![\d_])(?<!-x)(?<!arch)\d+(?:\.\d+)*", name)
    return tuple(map(int, match[0].split("."))) if match else ()


def choose(among: dict[Path, str], version: str) -> Path | None:
    """The install of that name, or else the newest whose version starts so."""
    wanted = numbers_in(version) if re.fullmatch(r"v?\d+(\.\d+)*", version) else None
    exact = (path for path, name in among.items() if name == version)
    near = (
        path
        for path, name in among.items()
        if name.startswith(f"{version}-") or (wanted and numbers_in(name)[: len(wanted)] == wanted)
    )
    return next(exact, None) or next(near, None)


def selected(manager: str, tool: str) -> Path | None:
    """The program that a manager's shim would run in the current folder. None if it leaves that to PATH."""
    versions = [each for each in _SELECTIONS[manager](tool) if each != "system"]
    among = installs("python" if manager == "pyenv" else tool, manager)
    for version in versions:
        program = next(iter(among), None) if version in ("latest", "node") else choose(among, version)
        # pyenv has shims for whatever pip has installed, such as uv.
        if program and (found := program_in(program.parent.parent, tool)):
            return found
    if versions and (manager != "pyenv" or tool == "python"):
        have = f" It has: {', '.join(among.values())}." if among else ""
        raise Unavailable(
            f"tools: {manager} is set to {tool} {versions[0]!r:.80}, which is not installed.{have}"
        )
    return None


def _rustup(_: str) -> list[str]:
    if name := os.environ.get("RUSTUP_TOOLCHAIN"):
        return [name]
    settings = _toml(home_of("rustup") / "settings.toml")
    for folder in _upwards():
        if name := _at(settings, "overrides", str(folder)):
            return [str(name)]
        for file in (folder / "rust-toolchain", folder / "rust-toolchain.toml"):
            words = _words(file)
            if name := words[0] if len(words) == 1 else _at(_toml(file), "toolchain", "channel"):
                return [str(name)]
    return [str(name)] if (name := settings.get("default_toolchain")) else []


def _pyenv(_: str) -> list[str]:
    if names := os.environ.get("PYENV_VERSION"):
        return names.split(":")
    files = [*(folder / ".python-version" for folder in _upwards()), home_of("pyenv") / "version"]
    return next(filter(None, map(_words, files)), [])


def _nvm(_: str) -> list[str]:
    name, seen = "default", set()
    while name not in seen and (words := _words(home_of("nvm") / "alias" / name)):
        seen.add(name)
        name = words[0]
    return [] if name == "default" else ["latest" if name == "stable" else name]


def _volta(_: str) -> list[str]:
    pins = [(folder / "package.json", "volta", "node") for folder in _upwards()]
    for file, *keys in (*pins, (home_of("volta") / "tools/user/platform.json", "node", "runtime")):
        with contextlib.suppress(ValueError, RecursionError):
            if version := _at(json.loads(_text(Path(file))), *map(str, keys)):
                return [str(version)]
    return []


def _asdf(tool: str, tomls: Iterable[str] = ()) -> list[str]:
    plugins = _PLUGINS.get(tool, (tool,))
    for variable in (f"{each}_{plugin.upper()}_VERSION" for each in ("ASDF", "MISE") for plugin in plugins):
        if os.environ.get(variable):
            return os.environ[variable].split()
    for folder in (*_upwards(), Path.home()):
        for entry in (_at(_toml(folder / name), "tools", plugin) for name in tomls for plugin in plugins):
            entries = entry if isinstance(entry, list) else [entry] if entry else []
            if entries:
                return [str(each.get("version") if isinstance(each, dict) else each) for each in entries]
        for line in _text(folder / ".tool-versions").splitlines():
            words = line.partition("#")[0].split()
            if words and words[0] in plugins:
                return words[1:]
    return []


def _mise(tool: str) -> list[str]:
    return _asdf(tool, ("mise.local.toml", "mise.toml", ".mise.toml", ".config/mise/config.toml"))


_SELECTIONS: dict[str, Callable[[str], list[str]]] = {
    "rustup": _rustup,
    "pyenv": _pyenv,
    "nvm": _nvm,
    "volta": _volta,
    "asdf": _asdf,
    "mise": _mise,
}


def _upwards() -> Iterator[Path]:
    with contextlib.suppress(FileNotFoundError):
        here = Path.cwd()
        yield from (here, *here.parents)


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        if file.is_file():
            _check_symlink(file)
            with file.open("rb") as source:
                text = decoding.read_settings(source.read(_MAX_SETTINGS), f"tools: {file}")
            return decoding.with_newlines(text)
    return ""


def _check_symlink(file: Path) -> None:
    """An error quotes the version, so a project must not be able to pass off a credential as one."""
    real = file.resolve()
    is_own = any(file.is_relative_to(home_of(manager)) for manager in _HOMES)
    if not (is_own or real.name == file.name or _VERSION_FILE.search(real.name)):
        raise InvalidArgument(
            f"tools: {file} is a symlink to {real}, which is not named like a file that chooses a version. "
            "Replace the symlink with a copy."
        )


def _words(file: Path) -> list[str]:
    return re.sub("#.*", "", _text(file)).split()


def _toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(file))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"tools: {file} chooses a version, and is not TOML: {error}.") from None


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
