"""What earlier pushes put in a `.git` in the box. It is read from the host's baseline, and so is trusted."""

from collections.abc import Iterable, Mapping
from urllib.parse import quote_from_bytes, unquote_to_bytes

from ..baselines.baseline import Version
from .repository import lines_of

WITHHELD = b"sandlot/withheld"
"""Where in `.git` the tracked files that the push left out are listed."""


def withheld_file(paths: Iterable[bytes]) -> bytes:
    """The content of `WITHHELD`. It has no NUL, since a baseline keeps only text."""
    return lines_of(quote_from_bytes(path).encode() for path in sorted(paths))


def resolve(refs: Mapping[bytes, bytes], name: bytes) -> bytes:
    """The id that a ref has among these contents of ref files. Empty if there is none."""
    value = refs.get(name, b"").strip()
    if value.startswith(b"ref: "):
        value = refs.get(value[5:], b"").strip()
    return b"" if value.startswith(b"ref: ") else value


class PushedRepository:
    """One repository in a baseline. `prefix` is its folder there: "", or ending in "/"."""

    def __init__(self, entries: Mapping[bytes, Version], prefix: bytes) -> None:
        folder = prefix + b".git/"
        wanted = (folder + b"HEAD", folder + b"refs/", folder + WITHHELD)
        self.refs = {
            path[len(folder) :]: entry.text() or b""
            for path, entry in entries.items()
            if path.startswith(wanted) and entry.digest
        }
        """The content of `HEAD` and of each ref's file. Empty if no history was pushed."""
        self.withheld = set(map(unquote_to_bytes, self.refs.pop(WITHHELD, b"").split()))

    @property
    def head(self) -> bytes:
        """The commit that was checked out, if there was one."""
        return resolve(self.refs, b"HEAD")

    @property
    def tips(self) -> list[bytes]:
        """The ids of `HEAD`, the branches, the remote-tracking branches and the tags, in that order."""
        found = (resolve(self.refs, name) for name in sorted(self.refs))
        return list(dict.fromkeys(filter(None, found)))
