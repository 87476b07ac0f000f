"""Reading a stage that is one tar file, for `--from`. It needs no box, and so no shell in the stage."""

import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from . import trees
from .trees import Member, Tree

_MAX_SYMLINKS = 40


class PackedStage:
    """The files in a tar file, of which a later member replaces an earlier one. Opening it blocks."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with tarfile.open(file, "r:") as archive:
            self._members = {trees.normalised(member.name): member for member in archive}
        # A tar file need not list the folders above its members.
        implied = {trees.normalised(str(up)) for name in self._members for up in PurePosixPath(name).parents}
        self._members = dict.fromkeys({"", *implied}, trees.folder_member()) | self._members

    async def list_folder(self, folder: str) -> dict[str, bool]:
        """List a folder for `wildcards.expand`."""
        real = self._resolve(folder)
        return {
            posixpath.basename(name): member.isdir()
            for name, member in self._members.items()
            if name and posixpath.dirname(name) == real
        }

    async def tree(self, path: str) -> Tree | None:
        """Return a file or a folder, following symlinks inside the stage. None if it is missing."""
        top = self._resolve(path)

        def members() -> Iterator[Member]:
            with tarfile.open(self._file, "r:") as archive:
                for name, member in sorted(self._members.items()):
                    if f"{name}/".startswith(f"{top}/") or not top:
                        # The other name of a hard link may lie outside the tree.
                        linked = (
                            self._members.get(trees.normalised(member.linkname)) if member.islnk() else None
                        )
                        yield from trees.read_member(archive, linked or member, name[len(top) :].lstrip("/"))

        return Tree(path, self._members[top].isdir(), members) if top in self._members else None

    def _resolve(self, path: str) -> str:
        here, pending, links = "", path.split("/")[::-1], 0
        while pending:
            step = trees.normalised(f"{here}/{pending.pop()}")
            member = self._members.get(step)
            if member and member.issym() and links < _MAX_SYMLINKS:
                links += 1
                here = "" if member.linkname.startswith("/") else here
                pending += member.linkname.split("/")[::-1]
            else:
                here = step
        return here
