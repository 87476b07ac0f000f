"""The one host folder that tools may reach, which `--root` names."""

import asyncio
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from sandlot import InvalidArgument, state_folder
from sandlot.config import default_path
from sandlot.tools import likely_secret, runs_unprompted


class SharedFolder:
    """Checks that the paths which a model gives stay inside the folder, and avoid protected files."""

    def __init__(self, folder: Path, private: Sequence[Path], *, writable: bool) -> None:
        self.folder = folder
        self.lock = asyncio.Lock() if writable else contextlib.nullcontext()
        """Held from the check of a path to the end of its use, or another call could put a symlink there."""
        protected = state_folder("empty").parent, default_path().parent, default_path(), *private
        self._protected = [Path(os.path.realpath(place)) for place in protected]

    def resolve(self, given: str) -> str:
        """Return an absolute path in the folder, with no symlink. A last "/" stays, for `pull`."""
        try:
            path = os.path.realpath(self.folder / os.path.expanduser(given))
            # At a symlink that loops, realpath gives up, and leaves the symlinks that follow it.
            inside = os.path.realpath(path) == path and Path(path).is_relative_to(self.folder)
        except ValueError:
            raise InvalidArgument(f"local={given!r:.200} is not a path.") from None
        if not inside:
            raise InvalidArgument(
                f"local={given!r:.200} leads outside {self.folder}, the only host folder that you may reach."
            )
        self.check(path)
        return path + "/" * given.endswith("/")

    def source(self, given: str) -> str:
        """Resolve a path that is to be pushed, and refuse a likely secret."""
        path = self.resolve(given)
        if likely_secret(str(self.folder), os.path.relpath(path, self.folder)):
            raise InvalidArgument(
                f"local={given!r:.200} is likely to hold secrets, so it can't be pushed. "
                "The user can give it with the server's --secret or --mount flag."
            )
        return path

    def protected_patterns(self, folder: str) -> list[str]:
        """Return exclude patterns for the protected files in `folder`. They must come last, to win."""
        below = (str(path.relative_to(folder)) for path in self._protected if path.is_relative_to(folder))
        return ["/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path) for path in below]

    def check(self, path: str) -> None:
        if any(Path(path).is_relative_to(each) for each in self._protected):
            raise InvalidArgument(f"{path!r:.200} holds sandlot's own state, settings or secrets.")
        # One of these is the client's list of servers, with this server's flags in it.
        if runs_unprompted(os.path.relpath(path, self.folder), str(self.folder)):
            raise InvalidArgument(
                f"{path!r:.200} holds settings that programs on the host act on unprompted, so no tool may "
                "name it. Ask the user to copy it."
            )
