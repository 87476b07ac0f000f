"""Resolving the paths in file requests."""

from __future__ import annotations

import errno
import os

from .link import Message, RequestRefused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

JOURNAL = b"/.sandlot-rebuilding"
"""A symlink that is there while `rebuild` replaces a folder."""
# Names in `/` that projects use too. Nobody means to put a new file in the system's own.
_PROJECT_NAMES = ("bin", "sbin", "lib", "lib32", "lib64")
_SYSTEM_NAMES = ("boot", "dev", "etc", "home", "opt", "root", "run", "srv", "tmp", "usr", "var")


class Paths:
    """Maps a request's paths to real ones, and keeps the working folder usable."""

    def __init__(self, settings: Message, system: Any = os) -> None:
        self._system = system
        self.workdir: str = settings["workdir"]
        # Set when `/` belongs to the host: the folder that stands in for it.
        self._spare_root: str | None = settings.get("spare_root")
        self.respect_modes = bool(settings.get("respect_modes"))
        """Whether a file call is refused what the mode of root's own file denies, unless it names a user."""

    def absolute(self, path: str) -> str:
        """Make a path absolute. `..` is left for the kernel, which knows about symlinks."""
        if not path.startswith("/"):
            path = f"{self.workdir}/{path}"
            self._restore_workdir()
        return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))

    def enter(self, cwd: str | None) -> None:
        # By name and every time: the folder may have been deleted or replaced.
        if cwd is not None:
            os.chdir(self.absolute(cwd))
            return
        try:
            os.chdir(self.workdir)
        except OSError:
            self._restore_workdir()
            # As in a shell that was there before a `chmod`: the command is refused the files.
            mode = os.stat(self.workdir).st_mode
            if mode & 0o100 or not os.path.isdir(self.workdir):
                os.chdir(self.workdir)
                return
            os.chmod(self.workdir, mode | 0o100)
            try:
                os.chdir(self.workdir)
            finally:
                os.chmod(self.workdir, mode)

    def resolve_request(self, request: Message) -> tuple[str, str]:
        """`resolve` a file request's path, and fill in its other paths."""
        reserved = request["apart"]
        path, alias = self.resolve(request["path"], reserved)
        request["workdir"] = self.workdir
        if "to" in request:
            request["to"] = self.resolve(request["to"], reserved)[0]
        is_system = path[1:] in _PROJECT_NAMES + _SYSTEM_NAMES
        if request["op"] == "remove" and reserved is not None and is_system:
            raise RequestRefused("system folder")
        if request["op"] == "write" and request["path"].endswith("/"):
            raise OSError(errno.EISDIR, "")
        return path, alias

    def resolve(self, path: str, reserved: list[str] | None) -> tuple[str, str]:
        """Return the path to use, and the name in `/` that `relink` should maintain, if any.

        `reserved` is None for a plain request. Otherwise `/name`, if `/` has no such name and it is not
        reserved, means `name` in the working folder. So does a path that exists only there.
        """
        path = self.absolute(path)
        top = path.split("/")[1]
        if reserved is None or not top or (path + "/").startswith(self.workdir + "/"):
            return path, ""
        if top in reserved:
            return (self._spare_root or "") + path, ""
        if self._system.path.lexists("/" + top) and not self._is_alias(top):
            meant_here = top in _PROJECT_NAMES or self._system.path.lexists(self.workdir + path)
            return (self.workdir + path if meant_here and not self._system.path.lexists(path) else path), ""
        return self.workdir + path, "" if self._spare_root else top

    def relink(self, top: str) -> None:
        """Let the shell reach by `/top` what a file call just reached by that name."""
        if not top:
            return
        try:
            if self._system.path.lexists(f"{self.workdir}/{top}"):
                self._system.symlink(f"{self.workdir}/{top}", "/" + top)
            elif self._is_alias(top):
                self._system.unlink("/" + top)
        except OSError:
            pass

    def _is_alias(self, top: str) -> bool:
        try:
            return bool(self._system.readlink("/" + top) == f"{self.workdir}/{top}")
        except OSError:
            return False

    def _restore_workdir(self) -> None:
        if not self._system.path.lexists(self.workdir):
            try:
                self._system.makedirs(self.workdir)
            except OSError:
                pass
