"""The host's files that a setup can see, as they are now: a push's, or a mount's. All of this blocks."""

import contextlib
import functools
import hashlib
import os
import posixpath
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable

from ..guest import sync_wire as wire
from ..transfer.push.git_history import add_history
from ..transfer.push.source import PushSource, walk
from .pushes import Push

# A larger file is known by its stamp alone, so touching it counts as a change.
_MAX_HASHED = 64 << 20


def in_git(path: str) -> bool:
    return "/.git/" in f"/{path}/"


class Tree(ABC):
    """Files below one folder of the host. Paths are relative to it."""

    def __init__(self, source: str) -> None:
        source = os.path.realpath(source)
        self.is_file = not os.path.isdir(source)
        self.folder, self.name = os.path.split(source) if self.is_file else (source, "")

    @abstractmethod
    def stamps(self, folders: Iterable[str] | None) -> dict[str, str]:
        """The stamps of what `folders` hold, and perhaps of more. None means everything."""

    def stamp(self, path: str) -> str:
        """A path's stamp at this moment, or "" if it is missing."""
        try:
            return wire.stamp(os.lstat(self._on_host(path))).decode()
        except OSError:
            return ""

    def digest(self, path: str) -> str:
        """A hash of a file's mode and content, or of a symlink's target."""
        try:
            status = os.lstat(self._on_host(path))
            if stat.S_ISLNK(status.st_mode):
                return hashlib.sha256(os.fsencode(os.readlink(self._on_host(path)))).hexdigest()
            if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_HASHED:
                return wire.stamp(status).decode()
            with open(os.open(self._on_host(path), wire.READING), "rb") as file:
                return f"{status.st_mode:o} {hashlib.file_digest(file, 'sha256').hexdigest()}"
        except OSError as error:
            return f"error {error.errno}"

    def start_of(self, path: str, size: int) -> bytes:
        with contextlib.suppress(OSError), open(os.open(self._on_host(path), wire.READING), "rb") as file:
            return file.read(size) or b""
        return b""

    def history(self) -> str:
        """A hash of the git history that is pushed with the files."""
        return ""

    def _on_host(self, path: str) -> str:
        return os.path.join(self.folder, path)


class PushedTree(Tree):
    """What a push takes."""

    def __init__(self, push: Push) -> None:
        super().__init__(push.local)
        self._push = push
        if self.is_file:
            self.name = os.path.basename(push.local)

    def stamps(self, folders: Iterable[str] | None) -> dict[str, str]:
        return self._stamps

    @functools.cached_property
    def _stamps(self) -> dict[str, str]:
        if self.is_file:
            return {self.name: self.stamp(self.name)}
        return {os.fsdecode(path): stamp.decode() for path, stamp in self._walk().stamps.items()}

    def history(self) -> str:
        if not self._push.git:
            return ""
        source, state = self._walk(), hashlib.sha256()
        with source.scratch:
            add_history(source, os.fsencode(self.folder), lambda: None, [])
            for path in sorted({*source.made, *source.host_paths}):
                # The refs and the index say which objects there are.
                if b".git/objects/" not in path:
                    content = source.made.get(path) or self.digest(os.fsdecode(source.host_paths[path]))
                    state.update(repr((path, content)).encode())
        return state.hexdigest()

    def _walk(self) -> PushSource:
        include, exclude = (list(map(os.fsencode, each)) for each in (self._push.include, self._push.exclude))
        return walk(os.fsencode(self.folder), include, exclude, lambda: None)

    def _on_host(self, path: str) -> str:
        return os.path.realpath(self._push.local) if self.is_file else super()._on_host(path)


class MountedTree(Tree):
    """What a mount shows. It may be very large, so only the folders that matter are listed."""

    def stamps(self, folders: Iterable[str] | None) -> dict[str, str]:
        if self.is_file:
            return {self.name: self.stamp(self.name)}
        found, pending = {}, [""] if folders is None else list(folders)
        for folder in pending:
            place = os.path.normpath(self._on_host(folder))
            # The names may have come from a box, and must not lead out of the mount.
            if os.path.realpath(place) != place or ".." in folder.split("/") or folder.startswith("/"):
                continue
            with contextlib.suppress(OSError):
                for name in os.listdir(place):
                    path = posixpath.join(folder, name)
                    if stamp := self.stamp(path):
                        found[path] = stamp
                        pending += [path] if folders is None and kind_of(stamp) == wire.FOLDER else []
        return found


def kind_of(stamp: str) -> int:
    return int(stamp.partition(" ")[0]) & wire.KIND
