"""Reading a tar file that a project, an image or a box has made, in bounded memory. This blocks.

`tarfile` reads a header of any size whole, and remembers every member. Compressed, gigabytes of either are a
small file.
"""

import bz2
import contextlib
import gzip
import lzma
import tarfile
import zlib
from typing import IO, Any, Literal, Self

from ..base.errors import TooLarge

PARSE_ERRORS = (
    *(LookupError, TypeError, ValueError, AttributeError, EOFError, RecursionError, ArithmeticError),
    *(tarfile.TarError, zlib.error, lzma.LZMAError, gzip.BadGzipFile),
)
"""What reading a bad archive, or the JSON in it, may raise."""
_XATTR = "SCHILY.xattr."
_MAX_NAME = 4096
_MAX_HEADER = 1 << 20
_MAX_LISTING = 1 << 30
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def open_archive(file: IO[bytes], mode: Literal["r:*", "r:"] = "r:*") -> tarfile.TarFile:
    """Open a tar file that raises `TooLarge` once its headers pass the limits."""
    return _Archive.open(fileobj=file, mode=mode)


def decompressed(file: IO[bytes]) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Open a file from its start, through gzip, bzip2 or xz if it needs that."""
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    found = [expand for magic, expand in _COMPRESSIONS.items() if start.startswith(magic)]
    return found[0](file) if found else contextlib.nullcontext(file)


class _HeaderReader:
    """Stands for an archive's file while one member's headers are read."""

    def __init__(self, file: Any) -> None:
        self.size = 0
        self.tell = file.tell
        self._read = file.read

    def read(self, size: int) -> bytes:
        self.size += size
        if size < 0 or self.size > _MAX_HEADER:
            raise TooLarge("A tar file has a header of over 1 MiB.")
        return bytes(self._read(size))


class _Member(tarfile.TarInfo):
    __slots__ = ("attributes", "exact_mtime")
    exact_mtime: str | None
    attributes: tuple[str, ...]
    """The names of its extended attributes."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        file = archive.fileobj
        if isinstance(file, _HeaderReader):
            # One header has led to another.
            return super().fromtarfile(archive)
        archive.fileobj = headers = _HeaderReader(file)
        try:
            member = super().fromtarfile(archive)
        except RecursionError:
            raise TooLarge("A tar file has too many headers for one file.") from None
        finally:
            archive.fileobj = file
        if max(len(member.name), len(member.linkname)) > _MAX_NAME:
            raise TooLarge(f"A tar file has a name of over {_MAX_NAME} characters.")
        # Whoever lists the folders above a member keeps a name for each.
        archive.listed += max(headers.size, len(member.name) * member.name.count("/") // 2)
        if archive.listed > _MAX_LISTING:
            raise TooLarge("A tar file has too many files and folders: their list is over 1 GiB.")
        # `mtime` is a float, which has no room for nanoseconds.
        member.exact_mtime = member.pax_headers.get("mtime")
        member.attributes = tuple(key[len(_XATTR) :] for key in member.pax_headers if key.startswith(_XATTR))
        # They have been applied. Each later member would get a copy of the global ones, which Docker ignores.
        member.pax_headers, archive.pax_headers = {}, {}
        return member


class _Archive(tarfile.TarFile):
    tarinfo = _Member
    listed = 0
