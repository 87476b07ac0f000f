"""Reading a stage that is one tar file, for `--from`. It needs no box, and so no shell in the stage."""

import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..images.archives import open_archive
from . import trees
from .trees import Member, Tree

_MAX_SYMLINKS = 40


class PackedStage:
    """The files in a tar file, of which a later member replaces an earlier one. Opening it blocks."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._members: dict[str, tarfile.TarInfo] = {}
        with file.open("rb") as opened, open_archive(opened, "r:") as archive:
            for member in archive:
                found = self._members.get(trees.normalised(member.linkname)) if member.islnk() else member
                if found:
                    self._members[trees.normalised(member.name)] = found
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
            # A hard link's first name may lie outside the tree, so the first one inside gets the content.
            first_names: dict[int, str] = {}
            with self._file.open("rb") as opened, open_archive(opened, "r:") as archive:
                for name in sorted(
                    name for name in self._members if not top or f"{name}/".startswith(f"{top}/")
                ):
                    found, relative = self._members[name], name[len(top) :].lstrip("/")
                    first = first_names.setdefault(found.offset, relative) if found.isreg() else relative
                    for member, content in trees.read_member(archive, found, relative):
                        if first != relative:
                            member.type, member.linkname, member.size = tarfile.LNKTYPE, first, 0
                        yield member, content if first == relative else None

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
