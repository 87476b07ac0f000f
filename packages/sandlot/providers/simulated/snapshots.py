"""A snapshot is a tar file in sandlot's folder. bashkit's own are far slower, and lose the files' times."""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import re
import stat
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...base.errors import Unsupported
from ...state import snapshot_records
from ...state.fork_points import fork_points
from ...state.home import state_folder

if TYPE_CHECKING:
    import bashkit

FORMAT = 1
# One that no record names is being used for a fork, unless it is this old.
_ABANDONED_AFTER = 3600


def save(files: bashkit.FileSystem) -> dict[str, Any]:
    import tarfile

    state = {"format": FORMAT, "file": os.urandom(12).hex()}
    kinds = {"directory": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE, "fifo": tarfile.FIFOTYPE}
    folders = ["/"]
    try:
        with tarfile.open(_path(state), "x", encoding="utf-8") as archive:
            for folder in folders:
                for each in _listing(files, folder):
                    path, metadata = posixpath.join(folder, each["name"]), each["metadata"]
                    member = tarfile.TarInfo(path[1:])
                    member.type = kinds.get(metadata["file_type"], tarfile.REGTYPE)
                    member.mode, member.mtime = metadata["mode"], int(metadata["modified"])
                    # A command that is under way may have deleted it.
                    with contextlib.suppress(RuntimeError):
                        member.linkname = files.read_link(path) if member.issym() else ""
                        data = files.read_file(path) if member.isreg() else b""
                        member.size = len(data)
                        archive.addfile(member, io.BytesIO(data))
                        folders += [path] if member.isdir() and path != "/dev" else []
    except BaseException:
        delete(state)
        raise
    return state


def load(state: Mapping[str, Any]) -> bashkit.FileSystem:
    import shlex
    import tarfile

    import bashkit

    from .disk import new_shell, set_times

    if state.get("format") != FORMAT:
        raise Unsupported("That snapshot was made by a later sandlot.")
    files, times = bashkit.FileSystem(), {}
    try:
        with tarfile.open(_path(state), "r:", encoding="utf-8") as archive:
            for member in archive:
                path = "/" + member.name
                if member.issym():
                    files.symlink(member.linkname, path)
                    continue
                if member.isdir():
                    files.mkdir(path, recursive=True)
                elif member.isfifo():
                    new_shell(files).execute_sync(f"mkfifo {shlex.quote(path)}")
                elif content := archive.extractfile(member):
                    files.write_file(path, content.read())
                files.chmod(path, stat.S_IMODE(member.mode))
                times[path] = int(member.mtime)
    except (OSError, tarfile.TarError, RuntimeError) as error:
        raise Unsupported(f"That snapshot's files are damaged or gone ({error}). Delete it.") from None
    set_times(files, times)
    return files


def make_durable(state: Mapping[str, Any]) -> None:
    with _path(state).open("rb+") as file:
        os.fsync(file.fileno())


def delete(state: Mapping[str, Any]) -> None:
    _path(state).unlink(missing_ok=True)


def release(state: Mapping[str, Any]) -> None:
    """Delete what was captured for forks, unless one of them is left."""
    if dict(state) not in fork_points():
        delete(state)


def collect() -> None:
    if (states := snapshot_records.states("simulated")) is None:
        return
    for path in set(state_folder("simulated").glob("*.tar")) - {
        _path(state) for state in (*states, *fork_points())
    }:
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                path.unlink()


def _path(state: Mapping[str, Any]) -> Path:
    return state_folder("simulated") / f"{re.sub('[^0-9a-f]', '', str(state.get('file')))}.tar"


def _listing(files: bashkit.FileSystem, folder: str) -> list[dict[str, Any]]:
    try:
        return files.read_dir(folder)
    except RuntimeError:
        return []
