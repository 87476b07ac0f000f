"""What local boxes get of the host's Python: the base interpreter, the guest, and a venv with pip."""

import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from ... import guest
from ...base.errors import Unavailable
from ...base.loop import in_thread
from ...state import cache
from ...state.home import state_home
from . import guest_bundle

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
EXECUTABLE = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_PIP_SCRIPT = """#!/bin/sh
exec {python} -I -m pip "$@"
"""
SETTINGS = {
    "LANG": "C.UTF-8",
    # Or a script that is stopped by its timeout would lose all that it had printed.
    "PYTHONUNBUFFERED": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
}
_built: dict[tuple[Path, str], Path] = {}


def guest_command(python: str, runtime: str) -> list[str]:
    """The guest's command line. -I and -S keep the box's files, such as a `json.py`, out of its imports."""
    start = (
        "import sys; sys.path.append(sys.argv[1]); import guest_bundle; from guest.main import main; main()"
    )
    return [python, "-I", "-S", "-X", "utf8", "-c", start, runtime]


def environment(*, home: str, venv: str) -> dict[str, str]:
    return {"PATH": f"{venv}/bin:{SYSTEM_PATH}", "HOME": home, "VIRTUAL_ENV": venv, **SETTINGS}


def install(folder: Path) -> None:
    """Put the compiled guest and a copy of pip in `folder`."""
    guest_bundle.write(_guest_sources(), folder)
    # Another process that runs pip writes its bytecode under such names, and renames it at once.
    shutil.copytree(_pip(), folder / "pip" / "pip", ignore=shutil.ignore_patterns("*.pyc.*"))
    for metadata in _pip().parent.glob("pip-*.dist-info/METADATA"):
        (folder / "pip" / metadata.parent.name).mkdir()
        shutil.copy(metadata, folder / "pip" / metadata.parent.name)


def make_venv(folder: Path, *, seen_at: str, python: str, runtime: str) -> None:
    """Write a venv in `folder`, which the box sees at `seen_at`. One that exists is moved to `python`.

    `python -m venv` takes seconds, and writes this machine's paths where a box has others.
    """
    packages = folder / "lib" / f"python{VERSION}" / "site-packages"
    packages.mkdir(parents=True, exist_ok=True)
    (packages / "sandlot-pip.pth").write_text(f"{runtime}/pip\n")
    if not os.path.lexists(folder / "lib64"):
        (folder / "lib64").symlink_to("lib")
    (folder / "pyvenv.cfg").write_text(
        f"home = {os.path.dirname(python)}\n"
        "include-system-site-packages = false\n"
        f"version = {VERSION}.{sys.version_info.micro}\n"
    )
    (folder / "bin").mkdir(exist_ok=True)
    for suffix in ("", "3", VERSION):
        (folder / "bin" / f"python{suffix}").unlink(missing_ok=True)
        (folder / "bin" / f"python{suffix}").symlink_to(python)
        script = folder / "bin" / f"pip{suffix}"
        script.write_text(_PIP_SCRIPT.format(python=shlex.quote(f"{seen_at}/bin/python")))
        script.chmod(0o755)


async def cached(kind: str, inputs: object, build: Callable[[Path], None]) -> Path:
    """Return a cached folder, which `build` makes again when the guest, Python, pip or `inputs` changes."""
    key = (state_home(), f"{kind}:{inputs!r}")
    if key not in _built or not _built[key].is_dir():

        def find() -> Path:
            digest = hashlib.sha256(repr((inputs, _fingerprint())).encode()).hexdigest()
            return cache.cached(f"{kind}-{digest[:16]}", build)

        _built[key] = await in_thread(find)
    return _built[key]


def _guest_sources() -> list[Path]:
    return sorted(Path(guest.__file__).parent.glob("*.py"))


def _pip() -> Path:
    spec = importlib.util.find_spec("pip")
    if spec is None or spec.origin is None:
        raise Unavailable("pip is not installed beside sandlot, and boxes need a copy. Reinstall sandlot.")
    return Path(spec.origin).parent


@functools.cache
def _fingerprint() -> object:
    sources = [
        *_guest_sources(),
        Path(__file__),
        Path(guest_bundle.__file__),
        _pip() / "__init__.py",
    ]
    return sys.version, str(EXECUTABLE), [hashlib.sha256(path.read_bytes()).digest() for path in sources]


if hasattr(os, "register_at_fork"):
    # A child must take its own locks on what it uses.
    os.register_at_fork(after_in_child=_built.clear)
