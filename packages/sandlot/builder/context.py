"""The build context: the one folder on the host that a build may read. All of this blocks."""

import contextlib
import hashlib
import io
import os
import posixpath
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from e2b_dockerfile_utils import PatternMatcher

from ..base.errors import Conflict, InvalidArgument, TooLarge
from ..model import decoding
from ..state.home import state_home

_MAX_TEXT_MIB = 4
_MAX_DEPTH = 128
# A file system's clock is coarse, so a file that changed this recently may change again unnoticed.
_SETTLE_TIME_NS = 2 * 10**9


class ContextFile(NamedTuple):
    """A file, folder or symlink in the context, as it was when the build was planned."""

    name: str
    """Its path from the top of its tree, whose own name is empty."""
    path: str
    status: os.stat_result

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Open it, and raise unless it is still the same file, with the same content."""
        flags = getattr(os, "O_NONBLOCK", 0)
        with open(self.path, "rb", opener=lambda path, usual: os.open(path, usual | flags)) as file:
            self._check(file)
            yield file
            self._check(file)

    def _check(self, file: io.BufferedReader) -> None:
        now, then = os.fstat(file.fileno()), self.status
        if (now.st_ino, now.st_size, now.st_mtime_ns) != (then.st_ino, then.st_size, then.st_mtime_ns):
            raise Conflict(f"{self.path!r} changed during the build. Try again.")


@dataclass(frozen=True)
class ContextTree:
    """A file in the context, or a folder and all that is in it."""

    path: str
    """As the Dockerfile names it, from the top of the context."""
    files: list[ContextFile]


class BuildContext:
    """Lists and hashes the files in a folder, without those that its `.dockerignore` names.

    Args:
        folder: The context.
        dockerfile: The Dockerfile, which may have an ignore file of its own.
        known: The `digests` of an earlier build, which save reading files that have not changed.
    """

    def __init__(self, folder: Path, dockerfile: Path, known: Mapping[str, str]) -> None:
        self.digests: dict[str, str] = {}
        """Maps a hash of some files' sizes, times and inodes to a hash of their content."""
        self._root = Path(os.path.realpath(folder))
        self._known = known
        self._state_home = os.path.realpath(state_home())
        self._ignored = _ignore_rules(folder, dockerfile)

    def list_folder(self, folder: str) -> dict[str, bool]:
        real, inner = self._resolve(folder)
        if not real.is_dir():
            return {}
        with os.scandir(real) as entries:
            found = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        return {
            name: is_folder
            for name, is_folder in found.items()
            if not self._ignored.matches(path := posixpath.join(inner, name))
            or (is_folder and self._ignored.may_match_under(path))
        }

    def tree(self, path: str) -> ContextTree | None:
        """List `path`, following it if it is a symlink. None if it is missing or ignored."""
        real, inner = self._resolve(path)
        if not os.path.lexists(real) or (path != inner and self._ignored.matches(path)):
            return None
        files = self._walk("", str(real), inner)
        return ContextTree(path, files) if files else None

    def missing(self, path: str) -> InvalidArgument:
        if os.path.lexists(self._root / path) and self._ignored.matches(path):
            return InvalidArgument(f"{path!r} is left out of the build context by .dockerignore.")
        return InvalidArgument(
            f"There is no {path!r} in the build context, {self._root}. If the Dockerfile is meant to be "
            "built from another folder, name that with build_context."
        )

    def digest(self, trees: Sequence[ContextTree]) -> str:
        """Hash the trees' names, modes and content. Times and owners don't count, as in Docker."""
        files = [(f"{tree.path}/{file.name}", file) for tree in trees for file in tree.files]
        stamps = [
            (name, file.status.st_ino, file.status.st_size, file.status.st_mtime_ns, file.status.st_ctime_ns)
            for name, file in files
        ]
        stamp = hashlib.sha256(ascii(stamps).encode()).hexdigest()
        settled = all(max(each[3:]) < time.time_ns() - _SETTLE_TIME_NS for each in stamps)
        if (digest := self._known.get(stamp)) is None:
            facts = [(name, file.status.st_mode, _content(file)) for name, file in files]
            digest = hashlib.sha256(ascii(facts).encode()).hexdigest()
        if settled:
            self.digests[stamp] = digest
        return digest

    def _resolve(self, path: str) -> tuple[Path, str]:
        """Return a path with its symlinks followed: on the host, and from the top of the context."""
        real = Path(os.path.realpath(self._root / path))
        if not real.is_relative_to(self._root) or real.is_relative_to(self._state_home):
            raise InvalidArgument(
                f"{path!r} leads outside the build context, {self._root}. Move it inside, or name a wider "
                "folder with build_context."
            )
        return real, "/".join(real.relative_to(self._root).parts)

    def _walk(self, name: str, path: str, inner: str) -> list[ContextFile]:
        ignored = bool(inner) and self._ignored.matches(inner)
        if (ignored and not self._ignored.may_match_under(inner)) or path == self._state_home:
            return []
        file, below = ContextFile(name, path, os.lstat(path)), []
        if stat.S_ISDIR(file.status.st_mode):
            if inner.count("/") >= _MAX_DEPTH:
                raise TooLarge(
                    f"{inner.partition('/')[0]!r} in the build context is over {_MAX_DEPTH} folders deep. "
                    "Name it in .dockerignore."
                )
            name, inner = name and f"{name}/", inner and f"{inner}/"
            for child in sorted(os.listdir(path)):
                below += self._walk(name + child, path + os.sep + child, inner + child)
        elif stat.S_IFMT(file.status.st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
            return []
        return [file, *below] if below or not ignored else []


def read_text(file: Path, within: Path) -> str:
    """Read a Dockerfile or its like, unless a symlink leads it out of the folder `within`."""
    real = Path(os.path.realpath(file))
    if not real.is_relative_to(os.path.realpath(within)):
        raise InvalidArgument(f"{file} leads outside {within}, so a build may not read it.")
    if not real.is_file():
        raise InvalidArgument(f"There is no file {file}.")
    text = decoding.read_settings(decoding.read_bounded(real, _MAX_TEXT_MIB, str(file)), str(file))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def _ignore_rules(folder: Path, dockerfile: Path) -> PatternMatcher:
    own = dockerfile.with_name(f"{dockerfile.name}.dockerignore")
    for file in (own, folder / ".dockerignore", folder / ".containerignore"):
        if file.is_file():
            text = read_text(file, folder if file.is_relative_to(folder) else file.parent)
            try:
                return PatternMatcher(text.split("\n"))
            except ValueError as error:
                raise InvalidArgument(f"{file}: {str(error)!r}.") from None
    return PatternMatcher([])


def _content(file: ContextFile) -> str:
    if stat.S_ISREG(file.status.st_mode):
        with file.open() as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()
    return os.readlink(file.path) if stat.S_ISLNK(file.status.st_mode) else ""
