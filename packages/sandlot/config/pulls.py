"""`--pull`, and `pull` in `sandlot.toml`: the paths to bring back from a box."""

import os
import posixpath
from dataclasses import dataclass

from ..base.errors import InvalidArgument
from ..model import arguments
from ..model.arguments import StrPath


@dataclass(frozen=True)
class Pull:
    """One file or folder to copy out of a box, with the arguments of `Sandbox.pull`."""

    remote: str
    local: str
    """An absolute path."""


def parse_pull(given: str, start: StrPath) -> Pull:
    """Parse `PATH[:LOCAL]`. Without `LOCAL`, a relative path goes to the same place below `start`."""
    remote, _, local = given.partition(":")
    if not remote or "*" in remote:
        raise InvalidArgument(f"--pull {given}: name a file or a folder in the box, such as dist or out.csv.")
    remote = posixpath.normpath(arguments.path("pull", remote))
    if not local:
        is_outside = remote.partition("/")[0] in ("", "..")
        name = posixpath.basename(remote) if is_outside else remote
        if name in ("", ".."):
            raise InvalidArgument(f"--pull {given}: say where it goes, as in --pull {remote}:out.")
        return Pull(remote, os.path.join(start, name))
    return Pull(remote, os.path.join(start, os.path.expanduser(arguments.path("pull", local))))
