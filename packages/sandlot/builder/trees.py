"""The files that a COPY reads, in one form wherever they come from. All of this blocks.

A tar file is only ever read here as a list of members. It is unpacked inside a box, or as an image.
"""

import contextlib
import io
import lzma
import os
import posixpath
import stat
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ..base.errors import InvalidArgument, Unsupported
from ..images.archives import open_archive
from .context import ContextTree

Member = tuple[tarfile.TarInfo, IO[bytes] | None]
Opener = Callable[[], AbstractContextManager[IO[bytes]]]

_TAR_ERRORS = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
_ZSTD = b"\x28\xb5\x2f\xfd"


@dataclass(frozen=True)
class Tree:
    """A file, or a folder and all that is in it."""

    path: str
    """Where it comes from, without a leading slash."""
    is_folder: bool
    members: Callable[[], Iterator[Member]]
    """Yields each entry and its content. Names are relative to the top, whose own name is empty."""


def from_context(tree: ContextTree) -> Tree:
    def members() -> Iterator[Member]:
        for file in tree.files:
            member = _member(file.name, stat.S_IMODE(file.status.st_mode), file.status.st_mtime)
            if stat.S_ISREG(file.status.st_mode):
                member.size = file.status.st_size
                with file.open() as content:
                    yield member, content
            elif stat.S_ISLNK(file.status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(file.path)
                yield member, None
            else:
                member.type = tarfile.DIRTYPE
                yield member, None

    return Tree(tree.path, stat.S_ISDIR(tree.files[0].status.st_mode), members)


def from_text(name: str, text: str, mode: int) -> Tree:
    return from_file(name, lambda: io.BytesIO(text.encode(errors="surrogateescape")), mode)


def from_file(name: str, opener: Opener, mode: int) -> Tree:
    def members() -> Iterator[Member]:
        with opener() as content:
            member = _member("", mode, time.time())
            member.size = content.seek(0, os.SEEK_END)
            content.seek(0)
            yield member, content

    return Tree(name, False, members)


def empty_folder(mode: int = 0o755) -> Tree:
    return Tree("", True, lambda: iter([(folder_member(mode), None)]))


def from_box(path: str, packed: Path) -> Tree:
    """Read what a box has packed: a tar file whose first member is the top."""
    with _named_if_damaged(path), packed.open("rb") as file, open_archive(file, "r:") as archive:
        if (top := archive.next()) is None:
            raise tarfile.ReadError("it is empty")
    return Tree(path, top.isdir(), lambda: _members(path, lambda: packed.open("rb"), top.name))


def from_archive(path: str, opener: Opener) -> Tree | None:
    """Read the content of a tar file, which may be compressed. None if the file is not one."""
    with opener() as file:
        with contextlib.suppress(*_TAR_ERRORS), open_archive(file) as archive:
            if archive.next():
                return Tree(path, True, lambda: _members(path, opener, ""))
        file.seek(0)
        if file.read(len(_ZSTD)) == _ZSTD and path.endswith((".tar.zst", ".tzst")):
            raise Unsupported(f"{path!r} can't be unpacked by this Python. Use COPY, and then RUN tar.")
    return None


def read_member(archive: tarfile.TarFile, found: tarfile.TarInfo, name: str) -> Iterator[Member]:
    """Yield a plain copy of a member under another name, or nothing if it is a device."""
    member = _member(name, found.mode & 0o7777, found.mtime)
    member.uid, member.gid = found.uid, found.gid
    if found.isreg():
        member.size = found.size
        yield member, archive.extractfile(found)
    elif found.isdir() or found.issym() or found.islnk() or found.isfifo():
        member.type, member.linkname = found.type, found.linkname
        yield member, None


def folder_member(mode: int = 0o755) -> tarfile.TarInfo:
    member = _member("", mode, time.time())
    member.type = tarfile.DIRTYPE
    return member


def _members(path: str, opener: Opener, top: str) -> Iterator[Member]:
    def relative(name: str) -> str:
        return normalised(name).removeprefix(normalised(top)).lstrip("/")

    with _named_if_damaged(path), opener() as file, open_archive(file) as archive:
        for found in archive:
            for member, content in read_member(archive, found, relative(found.name)):
                if member.islnk():
                    member.linkname = relative(member.linkname)
                yield member, content


def _member(name: str, mode: int, mtime: float) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.mode, member.mtime = mode, int(mtime)
    return member


def normalised(name: str) -> str:
    """Remove `.` and `..` from a name, so that it can't lead above the top."""
    return posixpath.normpath(f"/{name}").lstrip("/")


@contextlib.contextmanager
def _named_if_damaged(path: str) -> Iterator[None]:
    try:
        yield
    except _TAR_ERRORS as error:
        raise InvalidArgument(f"The archive of {path!r} is damaged: {error}.") from None
