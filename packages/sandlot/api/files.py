"""The blocking face of `AsyncFiles`."""

from __future__ import annotations

import builtins
from collections.abc import Iterable

from ..base.loop import run_sync
from ..model.arguments import StrPath
from ..model.results import FileInfo, Found, Match, Page, Replacements, Text
from .async_files import AsyncFiles


class Files:
    """`Sandbox.files`. A relative path starts at the box's working folder."""

    def __init__(self, aio: AsyncFiles) -> None:
        self.aio = aio

    def read(self, path: StrPath, *, offset: int = 0, length: int | None = None) -> bytes:
        """Read up to 256 MiB. A larger file is read in parts."""
        return run_sync(self.aio.read(path, offset=offset, length=length))

    def read_text(self, path: StrPath, *, encoding: str | None = None) -> Text:
        """Read a text file. Its encoding is detected unless it is given, and the result names it."""
        return run_sync(self.aio.read_text(path, encoding=encoding))

    def read_lines(
        self, path: StrPath, *, offset: int = 0, limit: int = 2000, encoding: str | None = None
    ) -> Page:
        """Skip `offset` lines of a text file of any size, and give `limit` more, or 512,000 characters."""
        return run_sync(self.aio.read_lines(path, offset=offset, limit=limit, encoding=encoding))

    def write(self, path: StrPath, content: bytes | str, *, encoding: str | None = None) -> str:
        """Write a file, and its parent folders. Text is UTF-8 by default. Returns the absolute path."""
        return run_sync(self.aio.write(path, content, encoding=encoding))

    def edit(
        self, path: StrPath, old: str, new: str, *, replace_all: bool = False, encoding: str | None = None
    ) -> Replacements:
        """Replace text, and change no byte outside it. Returns how many times."""
        return run_sync(self.aio.edit(path, old, new, replace_all=replace_all, encoding=encoding))

    def list(self, path: StrPath = ".") -> builtins.list[FileInfo]:
        """A folder's entries, by name."""
        return run_sync(self.aio.list(path))

    def stat(self, path: StrPath) -> FileInfo:
        return run_sync(self.aio.stat(path))

    def exists(self, path: StrPath) -> bool:
        """True of a link too, even a broken one."""
        return run_sync(self.aio.exists(path))

    def mkdir(self, path: StrPath) -> None:
        """Make a folder and its parents, unless it is there."""
        run_sync(self.aio.mkdir(path))

    def move(self, source: StrPath, target: StrPath) -> None:
        """Rename. `target` is the new path: its parents are made, and a file there is replaced."""
        run_sync(self.aio.move(source, target))

    def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """Delete a file, a link or an empty folder; with `recursive`, any folder."""
        run_sync(self.aio.remove(path, recursive=recursive))

    def glob(
        self, pattern: str, path: StrPath = ".", *, any_depth: bool = False, limit: int | None = None
    ) -> Found[FileInfo]:
        """What matches `pattern` below `path`. See `AsyncFiles.glob`."""
        return run_sync(self.aio.glob(pattern, path, any_depth=any_depth, limit=limit))

    def grep(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        regex: bool = False,
        glob: str | None = None,
        limit: int | None = None,
        encoding: str | None = None,
    ) -> Found[Match]:
        """The lines that hold `pattern`, in a file or in the text files below a folder."""
        return run_sync(self.aio.grep(pattern, path, regex=regex, glob=glob, limit=limit, encoding=encoding))

    def rerooted(self, *, apart: Iterable[str] = ()) -> Files:
        """A view for frameworks that turn `a.py` into `/a.py`. See `AsyncFiles.rerooted`."""
        return Files(self.aio.rerooted(apart=apart))
