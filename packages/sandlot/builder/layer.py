"""The tar file that carries a step's files into its box, with the names, owners and modes that COPY gives."""

import posixpath
import tarfile
from collections.abc import Sequence

from e2b_dockerfile_utils import PatternMatcher

from ..base.errors import InvalidArgument
from ..base.loop import in_thread
from . import trees
from .modes import change_mode
from .spool import Spool
from .step_box import PROVIDED, StepBox
from .steps import Copy
from .trees import Tree

_Owner = tuple[int, int]
_SHELLS = ("/bin/sh", "/usr/bin/sh")
_BELOW_PROVIDED = tuple(f"{path}/" for path in PROVIDED)


class Layer:
    """Writes files to `spool`, to be unpacked at the root of `box`. With no box, they make a new image."""

    def __init__(self, spool: Spool, box: StepBox | None) -> None:
        self._spool = spool
        self._box = box
        self._archive = tarfile.open(fileobj=spool, mode="w", format=tarfile.GNU_FORMAT)  # noqa: SIM115
        self._written = {"/": True}
        """Whether each path is a folder."""
        self._accounts: dict[str, bytes] = {}

    @property
    def has_shell(self) -> bool:
        return any(path in self._written for path in _SHELLS)

    async def copy(self, step: Copy, sources: Sequence[Sequence[Tree]]) -> None:
        """Add the files of a COPY. `sources` has what each of its sources has matched."""
        destination = posixpath.normpath(step.destination)
        count = sum(map(len, sources))
        into_folder = step.destination.endswith("/") or count > 1 or await self._is_folder(destination)
        if not step.sources:
            await self.make_folder(destination, step.owner)
        owner = await self._resolve(step.owner) if step.owner and count else None
        excluded = PatternMatcher(list(step.exclude))
        for index, matched in enumerate(sources):
            for tree in matched:
                if step.parents is not None:
                    path = posixpath.join(destination, *tree.path.split("/")[step.parents[index] :])
                elif tree.is_folder or not into_folder:
                    path = destination
                else:
                    path = posixpath.join(destination, posixpath.basename(tree.path))
                if tree.is_folder or not excluded.matches(posixpath.basename(tree.path)):
                    await self.make_folder(path if tree.is_folder else posixpath.dirname(path), step.owner)
                    await self._add(tree, path, owner, step.mode, excluded, with_top=not tree.is_folder)

    async def place(self, tree: Tree, path: str, owner: str | None = None) -> None:
        """Add a file or a folder as it is, at exactly `path`."""
        await self.make_folder(posixpath.dirname(path))
        await self._add(tree, path, await self._resolve(owner) if owner else None)

    async def make_folder(self, path: str, owner: str | None = None) -> None:
        """Add those of a folder and its parents that are missing."""
        path = posixpath.normpath(path)
        if (is_folder := await self._is_folder(path)) is None:
            await self.make_folder(posixpath.dirname(path), owner)
            await self._add(trees.empty_folder(), path, await self._resolve(owner) if owner else None)
        elif not is_folder:
            raise InvalidArgument(f"{path!r} is in the way: it must be a folder, and is not.")

    async def finish(self) -> None:
        """Complete the tar file, and unpack it if there is a box."""
        await in_thread(self._archive.close)
        if self._box:
            await self._box.unpack(self._spool.path)

    async def _is_folder(self, path: str) -> bool | None:
        """Whether `path` is a folder. None if it is missing."""
        if path not in self._written and self._box and (found := await self._box.stat(path)):
            self._written[path] = found.is_dir
        return self._written.get(path)

    async def _add(
        self,
        tree: Tree,
        top: str,
        owner: _Owner | None,
        mode: str | None = None,
        excluded: PatternMatcher | None = None,
        *,
        with_top: bool = True,
    ) -> None:
        def write() -> None:
            for member, content in tree.members():
                path = posixpath.normpath(posixpath.join(top, member.name))
                skipped = excluded and excluded.matches(member.name) if member.name else not with_top
                if skipped or f"{path}/".startswith(_BELOW_PROVIDED):
                    continue
                member.name = path[1:]
                if member.islnk():
                    member.linkname = posixpath.join(top, member.linkname)[1:]
                member.uid, member.gid = owner or (member.uid, member.gid)
                if mode and not member.issym():
                    member.mode = change_mode(mode, member.mode, is_folder=member.isdir())
                if content and not self._box and path in ("/etc/passwd", "/etc/group"):
                    self._accounts[path] = content.read(min(member.size, 1 << 20))
                    content.seek(0)
                self._archive.addfile(member, content)
                self._written[path] = member.isdir()
                # A tar file need not list the folders above its members.
                while (path := posixpath.dirname(path)) not in self._written:
                    self._written[path] = True

        await in_thread(write)

    async def _resolve(self, owner: str) -> _Owner:
        """Find the ids of `user[:group]`. A user alone has its own group, or its number as the group's."""
        user, _, group = owner.partition(":")
        uid, gid = await self._look_up(user or "0", "/etc/passwd", "user")
        return uid, (await self._look_up(group, "/etc/group", "group"))[0] if group else gid

    async def _look_up(self, name: str, file: str, kind: str) -> _Owner:
        if name == "root" or name.isdecimal():
            number = 0 if name == "root" else int(name)
            return number, number
        if self._box and file not in self._accounts:
            self._accounts[file] = await self._box.read(file)
        for line in self._accounts.get(file, b"").decode(errors="replace").splitlines():
            found, _, first, second, *_ = f"{line}:::".split(":")
            if found == name and first.isdecimal():
                return int(first), int(second if second.isdecimal() else first)
        raise InvalidArgument(f"There is no {kind} {name!r:.80} in {file}. Add it first, or give a number.")
