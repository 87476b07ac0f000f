"""Finding the install that each name in `tools` means on this machine. All of this blocks."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..base.errors import InvalidArgument, Unavailable
from ..model import arguments
from ..model.spec import unknown
from . import managers
from .names import PROGRAMS, UV_PYTHON, tool_for

_ALIASES = {"rust": "cargo", "rustup": "cargo", "nodejs": "node", "nvm": "node", "pyenv": "python"}
_ALIASES |= {"golang": "go", "jdk": "java"}
_NEEDS = {"maven": "java", "gradle": "java"}
_VARIABLES = {"go": "GOROOT", "java": "JAVA_HOME", "maven": "MAVEN_HOME", "gradle": "GRADLE_HOME"}
_DEFAULT_MANAGERS = {"cargo": ("rustup",), "node": ("nvm", "volta"), "python": ("pyenv",)}
_SYSTEM_FOLDERS = ("/usr/bin", "/bin")


def find_tools(value: object) -> dict[str, str]:
    """Check the `tools` argument. Returns the real path of each tool's main program, by the tool's name."""
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidArgument(f'tools must be a list of names, such as ["cargo"], not {value!r:.80}.')
    versions: dict[str, str] = {}
    for entry in given:
        name, _, version = (
            part.strip() for part in arguments.text("An entry in tools", entry).partition("@")
        )
        tool = (
            name.lower() if name.lower() in PROGRAMS else _ALIASES.get(name.lower()) or tool_for(name.lower())
        )
        if tool is None:
            raise unknown("name in tools:", name[:80], PROGRAMS)
        if version and versions.get(tool, "") not in ("", version):
            raise InvalidArgument(f"tools names two versions of {tool}, and a box can have one.")
        versions[tool] = version or versions.get(tool, "")
    versions = {_NEEDS[tool]: "" for tool in versions if tool in _NEEDS} | versions
    found = {
        tool: _version(tool, version) if version else _default(tool) for tool, version in versions.items()
    }
    if "uv" in found:
        for program, name in managers.installs("python", "uv").items():
            found.setdefault(UV_PYTHON + ".".join(map(str, managers.numbers_in(name)[:2])), program)
    return {tool: os.path.realpath(program) for tool, program in found.items()}


def _default(tool: str) -> Path:
    """The one that the user's shell would run, or else the one that it would once set up."""
    on_path = next(_on_path(tool), None)
    if on_path and str(on_path.parent) not in _SYSTEM_FOLDERS:
        return on_path
    # Whoever sets JAVA_HOME means it to win over the system's.
    if (home := os.environ.get(_VARIABLES.get(tool, ""))) and (
        named := managers.program_in(Path(home), tool)
    ):
        return named
    if found := on_path or next(filter(None, _off_path(tool)), None):
        return found
    raise Unavailable(
        f"tools: {PROGRAMS[tool][0]} is not on this machine's PATH, or where version managers keep it. "
        "Install it here, or leave it out of tools and use an image that has it."
    )


def _version(tool: str, version: str) -> Path:
    among = managers.installs(tool)
    for program in _on_path(tool, f"python{version}" if tool == "python" else None, shims=False):
        real = program.resolve()
        among.setdefault(real, real.name if tool == "python" else real.parent.parent.name)
    if found := managers.choose(among, version):
        return found
    names = [name for name in dict.fromkeys(among.values()) if tool == "cargo" or managers.numbers_in(name)]
    have = f"There are: {', '.join(names)}." if names else f"Leave out @{version}, to use the one on PATH."
    raise Unavailable(f"tools: no install of {tool} {version!r} was found on this machine. {have}")


def _on_path(tool: str, name: str | None = None, *, shims: bool = True) -> Iterator[Path]:
    """Yield the programs that PATH leads to, in order, through the shims of version managers."""
    for folder in filter(os.path.isabs, os.get_exec_path()):
        program = Path(folder, name or PROGRAMS[tool][0])
        if not (os.path.isfile(program) and os.access(program, os.X_OK)):
            continue
        manager = _manager_of(program)
        if manager is None:
            yield _base_of(program) if tool == "python" else program
        elif shims and manager and (found := managers.selected(manager, tool)):
            yield found


def _base_of(python: Path) -> Path:
    """The Python that a virtual environment was made from. One made with `--copies` has no symlink to it."""
    settings = python.resolve().parent.parent / "pyvenv.cfg"
    with contextlib.suppress(OSError):
        if home := re.search(r"(?m)^home *= *(.+?)\s*$", os.fsdecode(settings.read_bytes())):
            return Path(home[1], "python3")
    return python


def _manager_of(program: Path) -> str | None:
    """The version manager whose shim this is, or "" for an unknown one. None if it is no shim."""
    real, rustup = program.resolve(), program.with_name("rustup")
    if real.name == "rustup" or (rustup.exists() and rustup.samefile(program)):
        return "rustup"
    if real.name in ("volta-shim", "mise"):
        return real.name.removesuffix("-shim")
    if program.parent.name != "shims":
        return None
    above = program.parent.parent.resolve()
    return next((each for each in ("pyenv", "asdf", "mise") if managers.home_of(each).resolve() == above), "")


def _off_path(tool: str) -> Iterator[Path | None]:
    """Yield what a login shell would have on PATH, for a caller that an editor or a service has started."""
    for manager in (*_DEFAULT_MANAGERS.get(tool, ()), "asdf", "mise"):
        if managers.home_of(manager).is_dir():
            yield managers.selected(manager, tool)
    folders = [
        managers.home_of("fnm") / "aliases/default",
        managers.home_of("sdkman") / f"candidates/{tool}/current",
    ]
    cargo = os.environ.get("CARGO_HOME") or "~/.cargo"
    folders += (
        Path(os.path.expanduser(each)) for each in ("~/.local", cargo, "/usr/local/go", "~/.local/go")
    )
    for folder in folders:
        if (program := managers.program_in(folder, tool)) and _manager_of(program) is None:
            yield program
    yield from managers.installs(tool)
