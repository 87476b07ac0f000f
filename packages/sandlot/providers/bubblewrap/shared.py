"""Showing host files to a box that is already running, without copying them.

A mount can't be added to a live box. But each box has a read-only view of one folder on the host, and
a hard link put there appears inside at once.
"""

import hashlib
import os
import shutil
import stat
from pathlib import Path

from ...base.errors import InvalidArgument
from ...state.cache import cached
from ...state.files import remove_tree
from . import host_python

BOX_PATH = f"{host_python.RUNTIME}/shared"


def folder_of(box_folder: Path) -> Path:
    return box_folder / "shared"


def put(box_folder: Path, name: str, content: bytes) -> str:
    """Write a small file for the box, and return its path there. It replaces any of that name."""
    path = folder_of(box_folder) / name
    if not path.exists() or path.read_bytes() != content:
        draft = box_folder / "shared.draft"
        draft.write_bytes(content)
        draft.chmod(0o644)
        draft.replace(path)
    return f"{BOX_PATH}/{name}"


def share(box_folder: Path, source: Path) -> str:
    """Show a file or folder, without symlinks or special files. Returns its path in the box. This blocks."""
    try:
        status = source.stat()
        if not stat.S_ISDIR(status.st_mode) and not stat.S_ISREG(status.st_mode):
            raise InvalidArgument(f"path={str(source)!r} is neither a folder nor a regular file.")
        place = f"{_stamp(source, status)}/{source.name or 'root'}"
        target = folder_of(box_folder) / place
        if not target.parent.exists():
            # Built aside, so that the box and other callers see all of it or none.
            draft = box_folder / f"sharing-{os.urandom(6).hex()}"
            _make_folder(draft)
            _link_tree(source, draft / target.name)
            try:
                draft.rename(target.parent)
            except OSError:
                remove_tree(draft)
    except OSError as error:
        raise InvalidArgument(
            f"path: {error.filename or source} can't be shared: {error.strerror}."
        ) from None
    return f"{BOX_PATH}/{place}"


def _stamp(source: Path, status: os.stat_result) -> str:
    facts = (str(source), status.st_ino, status.st_size, status.st_mtime_ns)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _make_folder(path: Path) -> None:
    path.mkdir()
    path.chmod(0o755)


def _link_tree(source: Path, target: Path) -> None:
    status = source.lstat()
    if stat.S_ISDIR(status.st_mode):
        _make_folder(target)
        for child in source.iterdir():
            _link_tree(child, target / child.name)
    elif stat.S_ISREG(status.st_mode):
        try:
            # Root's boxes run as another user, who must be able to do what the owner can.
            # And a box's root could read a file of this user's that the user can't.
            if status.st_mode >> 6 & ~status.st_mode & 0o5 or not os.access(source, os.R_OK):
                raise PermissionError
            os.link(source, target)
        except OSError:
            _link_copy(source, target, status)


def _link_copy(source: Path, target: Path, status: os.stat_result) -> None:
    """Copy a file that can't be linked, as from another disk. A large one is copied once for all boxes."""

    def copy(to: Path) -> None:
        shutil.copyfile(source, to)
        to.chmod(0o755 if status.st_mode & 0o100 else 0o644)

    if status.st_size < 16 << 20:
        copy(target)
    else:
        folder = cached(f"file-{_stamp(source, status)}", lambda draft: copy(draft / "file"))
        os.link(folder / "file", target)
