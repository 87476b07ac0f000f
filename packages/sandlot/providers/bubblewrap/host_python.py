"""How the host's base interpreter appears in a box: read-only, under /opt/sandlot."""

import functools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import Unavailable
from ..local import python_runtime

RUNTIME = "/opt/sandlot"
PREFIX = f"{RUNTIME}/python"
# Not the whole prefix: conda keeps every project's environment in it, and pip its credentials.
_SHARED = ("lib", "lib64", "include", "ssl", "share/terminfo", "share/zoneinfo")
_LOADER = re.compile(r"ld-(linux|musl|\d).*")


@dataclass(frozen=True)
class SharedPython:
    """The mounts and paths by which a box uses the host's Python."""

    shares: dict[str, Path]
    """Box path to host path."""
    hidden: list[str]
    """Box paths to hide."""
    aliases: list[str]
    """Paths that were compiled into it, which must lead to `PREFIX`."""
    executable: str
    """The one that commands use."""
    guest_command: list[str]
    private: bool
    """Whether only its owner may read it."""


@functools.cache
def find() -> SharedPython:
    prefix, stdlib = Path(sys.base_prefix).resolve(), Path(os.__file__).resolve().parent
    executable = python_runtime.EXECUTABLE
    if not executable.is_relative_to(prefix) or not stdlib.is_relative_to(prefix):
        raise Unavailable(
            f"Can't share {executable} with a box: it is not installed in one folder, {prefix}."
        )
    system = prefix.is_relative_to("/usr")
    parts = [stdlib] if system else [prefix / name for name in _SHARED if (prefix / name).is_dir()]
    shares = {f"{PREFIX}/{part.relative_to(prefix)}": part for part in (executable, *parts)}
    hidden = [
        f"{target}/{packages.relative_to(part)}"
        for target, part in shares.items()
        if not system and part.name in ("lib", "lib64")
        for packages in part.glob("python*/site-packages")
        if not packages.is_symlink() and not packages.parent.is_symlink()
    ]
    inside = f"{PREFIX}/{executable.relative_to(prefix)}"

    # The guest gets its loader and libraries from read-only mounts too, so nothing that a command does
    # to the box's own /usr can break it, and an image needs no C library.
    loader, folders = _loaded_libraries()
    search = [] if system else [f"{PREFIX}/lib"]
    command = python_runtime.guest_command(inside, RUNTIME)
    for index, folder in enumerate(_system_folders(folders)):
        shares[f"{RUNTIME}/lib/{index}"] = folder
        search.append(f"{RUNTIME}/lib/{index}")
        if loader and loader.parent == folder:
            command = [f"{search[-1]}/{loader.name}", "--library-path", "", *command]
    if command[0] != inside:
        command[2] = ":".join(search)
    return SharedPython(
        shares=shares,
        hidden=hidden,
        aliases=[] if system else sorted({str(prefix), os.path.normpath(sys.base_prefix)}),
        executable=str(executable) if system else inside,
        guest_command=command,
        private=not all(path.stat().st_mode & 0o001 for path in (executable, stdlib)),
    )


def _system_folders(folders: list[Path]) -> list[Path]:
    """Pick the system's library folders. Where /lib is not a symlink into /usr, both count."""
    outside_usr = [folder for folder in folders if folder.parts[1].startswith("lib")]
    inside_usr = filter(Path.is_dir, (Path("/usr", *folder.parts[1:]) for folder in outside_usr))
    return sorted(
        {*outside_usr, *inside_usr, *(folder for folder in folders if folder.is_relative_to("/usr"))}
    )


def _loaded_libraries() -> tuple[Path | None, list[Path]]:
    """This process's dynamic loader, and the folders of that, of libc and of libpython."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    files = {Path(line[line.index("/") :].removesuffix(" (deleted)")) for line in lines if "/" in line}
    loader = next((path for path in files if _LOADER.fullmatch(path.name)), None)
    wanted = {path for path in files if path.name.startswith(("libc.so", "libpython"))}
    return loader, sorted({path.parent for path in (*wanted, loader) if path})
