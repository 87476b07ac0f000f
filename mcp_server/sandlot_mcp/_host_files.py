"""The paths on the host that tools may reach: the `--root` folder, and what a user has agreed to share."""

import asyncio
import contextlib
import os
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from sandlot import InvalidArgument, state_folder
from sandlot.config import default_path
from sandlot.tools import likely_secret, runs_unprompted

_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev")


class HostFiles:
    """Resolves the paths that a model gives, and refuses protected files wherever they are."""

    def __init__(self, root: Path | None, private: Sequence[Path], *, writable: bool) -> None:
        self.root = root
        self.lock = asyncio.Lock() if writable else contextlib.nullcontext()
        """Held from the check of a path to the end of its use, or another call could put a symlink there."""
        protected = state_folder("empty").parent, default_path().parent, default_path(), *private
        self._protected = [Path(os.path.realpath(place)) for place in protected]

    def absolute(self, given: str) -> str:
        """Return `given` as an absolute path, without looking at any file."""
        return os.path.join(self.root or os.getcwd(), os.path.expanduser(given))

    def resolve(self, given: str) -> str:
        """Return an absolute path with no symlink. A last "/" stays, for `pull`."""
        try:
            path = os.path.realpath(self.absolute(given))
        except ValueError:
            raise InvalidArgument(f"local={given!r:.200} is not a path.") from None
        # At a symlink that loops, realpath gives up, and leaves the symlinks that follow it.
        if os.path.realpath(path) != path:
            raise InvalidArgument(
                f"local={given!r:.200} leads outside its folder, through a loop of symlinks."
            )
        return os.path.join(path, "") if given.endswith("/") else path

    def covers(self, path: str, shared: Collection[Path] = ()) -> bool:
        """Whether the resolved `path` is in the root, or in one of the `shared` paths."""
        return any(Path(path).is_relative_to(each) for each in (self.root, *shared) if each)

    def not_shared(self, given: str, *, write: bool = False) -> str:
        """Say that `given` is out of reach, and which flags would change that."""
        if write and self.covers(self.resolve(given)):
            return f"{self.root} is read-only. The user can change that with the server's flag --allow-write."
        # By its name alone, since the model may not learn what is there.
        path = Path(self.as_spelled(given))
        flags = shlex.join(["--root", str(path.parent if path.suffix else path), *["--allow-write"] * write])
        where = f"leads outside {self.root}, the shared folder" if self.root else "is not shared"
        return f"local={given!r:.200} {where}. The user can share it by starting the server with: {flags}"

    def as_spelled(self, given: str) -> str:
        """Return `given` as a normal path, without looking at any file."""
        return os.path.normpath(self.absolute(given))

    def check_source(self, path: str, *, by_name: bool = False) -> None:
        """Refuse a path that is to be read, if it is protected or likely to be a secret."""
        self.check(path, by_name=by_name)
        if likely_secret(*self._split(path, by_name)):
            raise InvalidArgument(
                f"{path!r:.200} is likely to hold secrets, so it can't be pushed. "
                "The user can give it with the server's --secret or --mount flag."
            )

    def check(self, path: str, *, by_name: bool = False) -> None:
        """Refuse a resolved path that no tool may name, even with the user's yes.

        With `by_name` no file is looked at, so that a refusal tells the model nothing of what is there.
        """
        if any(Path(path).is_relative_to(each) for each in self._protected):
            raise InvalidArgument(f"{path!r:.200} holds sandlot's own state, settings or secrets.")
        if not self.covers(path) and any(map(Path(path).is_relative_to, _SYSTEM_FOLDERS)):
            raise InvalidArgument(f"{path!r:.200} belongs to the host's system, and can't be shared.")
        folder, relative = self._split(path, by_name)
        # One of these is the client's list of servers, with this server's flags in it.
        if runs_unprompted(relative, folder):
            raise InvalidArgument(
                f"{path!r:.200} holds settings that programs on the host act on unprompted, so no tool may "
                "name it. Ask the user to copy it."
            )

    def protected_patterns(self, folder: str) -> list[str]:
        """Return exclude patterns for the protected files in `folder`. They must come last, to win."""
        return [
            exactly(str(path.relative_to(folder))) for path in self._protected if path.is_relative_to(folder)
        ]

    def _split(self, path: str, by_name: bool) -> tuple[str, str]:
        folder = str(self.root) if self.covers(path) else "/"
        return os.devnull if by_name else folder, os.path.relpath(path, folder)


def exactly(path: str) -> str:
    """Return the ignore pattern that matches only the relative `path`."""
    return "/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path)
