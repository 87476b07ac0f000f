"""`Files`: the blocking API for a box's files. It only runs the calls of `AsyncFiles`."""

from __future__ import annotations

import builtins
from collections.abc import Iterable

from ..base.loop import run_sync
from ..model.arguments import StrPath
from ..model.results import FileInfo, Found, Match, Page, Replacements, Text
from ..model.users import User
from .async_files import AsyncFiles


class Files:
    """A box's files, as `box.files`. A relative path starts at the box's working folder.

    The calls raise the builtin errors, such as `FileNotFoundError`. Those for text detect the encoding unless
    you give one, and raise `NotText` for a binary file. With `user`, a name, a uid or `"user:group"`, a
    call has that user's permissions in place of those of the box's own user.
    """

    def __init__(self, aio: AsyncFiles) -> None:
        self.aio = aio

    def read(
        self, path: StrPath, *, offset: int = 0, length: int | None = None, user: User | None = None
    ) -> bytes:
        """Read a file's bytes, from `offset` for `length`. Over 256 MiB at once raises `TooLarge`."""
        return run_sync(self.aio.read(path, offset=offset, length=length, user=user))

    def read_text(self, path: StrPath, *, encoding: str | None = None, user: User | None = None) -> Text:
        """Read a text file. The result is a `str` that also names the `encoding`."""
        return run_sync(self.aio.read_text(path, encoding=encoding, user=user))

    def read_lines(
        self,
        path: StrPath,
        *,
        offset: int = 0,
        limit: int = 2000,
        encoding: str | None = None,
        user: User | None = None,
    ) -> Page:
        """Skip `offset` lines of a text file, and read `limit` more, or at most 512,000 characters."""
        return run_sync(self.aio.read_lines(path, offset=offset, limit=limit, encoding=encoding, user=user))

    def write(
        self, path: StrPath, content: bytes | str, *, encoding: str | None = None, user: User | None = None
    ) -> str:
        """Write `content`, making parent folders. The default `encoding` is UTF-8. Returns the full path."""
        return run_sync(self.aio.write(path, content, encoding=encoding, user=user))

    def edit(
        self,
        path: StrPath,
        old: str,
        new: str,
        *,
        replace_all: bool = False,
        encoding: str | None = None,
        user: User | None = None,
    ) -> Replacements:
        """Replace the text `old` with `new`, and return the count. The rest and the `encoding` stay.

        Raises `EditFailed` if `old` is not there, or is there several times without `replace_all`.
        """
        return run_sync(self.aio.edit(path, old, new, replace_all=replace_all, encoding=encoding, user=user))

    def list(self, path: StrPath = ".", *, user: User | None = None) -> builtins.list[FileInfo]:
        """List a folder's entries, sorted by name."""
        return run_sync(self.aio.list(path, user=user))

    def stat(self, path: StrPath, *, user: User | None = None) -> FileInfo:
        """Return the size, type, permissions and time of a file or folder."""
        return run_sync(self.aio.stat(path, user=user))

    def exists(self, path: StrPath, *, follow_symlinks: bool = False, user: User | None = None) -> bool:
        """Whether `path` exists. A broken symlink does, except with `follow_symlinks`."""
        return run_sync(self.aio.exists(path, follow_symlinks=follow_symlinks, user=user))

    def realpath(self, path: StrPath, *, user: User | None = None) -> str:
        """Return the absolute `path` with every symlink and `..` resolved. It need not exist."""
        return run_sync(self.aio.realpath(path, user=user))

    def mkdir(self, path: StrPath, *, user: User | None = None) -> None:
        """Make a folder and its parents. It may exist already."""
        run_sync(self.aio.mkdir(path, user=user))

    def move(self, source: StrPath, target: StrPath, *, user: User | None = None) -> None:
        """Rename `source`. `target` is the new path: its parents are made, and a file there is replaced."""
        run_sync(self.aio.move(source, target, user=user))

    def copy(self, source: StrPath, target: StrPath, *, user: User | None = None) -> None:
        """Copy the file or folder `source` to the new path `target`, with its permissions and times.

        As in `move`, parents are made, and a file at `target` is replaced. Nothing is there until the copy is
        whole. A symlink is followed if it is `source` itself, and is otherwise copied as a symlink.
        """
        run_sync(self.aio.copy(source, target, user=user))

    def remove(self, path: StrPath, *, recursive: bool = False, user: User | None = None) -> None:
        """Delete a file, a symlink or an empty folder. With `recursive`, delete any folder."""
        run_sync(self.aio.remove(path, recursive=recursive, user=user))

    def glob(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        any_depth: bool = False,
        skip_ignored: bool = False,
        limit: int | None = None,
        user: User | None = None,
    ) -> Found[FileInfo]:
        """Find paths below `path` that match `pattern`, with `*`, `**`, `?`, `[...]` and `{a,b}`.

        With `any_depth`, `*.py` matches in subfolders too. With `limit`, the search may stop early, and sets
        `incomplete`. Without it, a search that is too large raises `TooLarge`. `skip_ignored` leaves out
        `.git` and what ignore files such as `.gitignore` match, unless `path` or the pattern names it.
        """
        return run_sync(
            self.aio.glob(
                pattern, path, any_depth=any_depth, skip_ignored=skip_ignored, limit=limit, user=user
            )
        )

    def grep(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        regex: bool = False,
        glob: str | None = None,
        skip_ignored: bool = False,
        limit: int | None = None,
        encoding: str | None = None,
        user: User | None = None,
    ) -> Found[Match]:
        """Find the lines that contain `pattern`, in the file `path` or the text files below it.

        The pattern is plain text unless `regex` is set. `glob`, such as `"*.py"`, selects files, and
        `encoding` overrides detection. `skip_ignored` and `limit` are as in the `glob` call.
        """
        return run_sync(
            self.aio.grep(
                pattern,
                path,
                regex=regex,
                glob=glob,
                skip_ignored=skip_ignored,
                limit=limit,
                encoding=encoding,
                user=user,
            )
        )

    def rerooted(self, *, apart: Iterable[str] = ()) -> Files:
        """Return a view in which `/a.py` means `a.py`, for frameworks that make every path absolute.

        This applies to a path whose first name does not exist in `/`. Where the box has a root of its own, a
        symlink there gives the shell both names. Names in `apart` are kept out of the working folder.
        """
        return Files(self.aio.rerooted(apart=apart))
