"""`RUN --mount`, done by copying, since a box may not mount anything."""

import contextlib
import posixpath
from pathlib import Path

from ..base.loop import in_thread
from .layer import Layer
from .step_box import StepBox
from .trees import Tree


class MountPoint:
    """A path that shows other files during one step, and afterwards is as it was."""

    def __init__(self, box: StepBox, target: str) -> None:
        self._box = box
        self._path = target
        self._hidden: Tree | None = None
        self._new_parents: list[str] = []

    async def mount(self, content: Tree, owner: str | None) -> None:
        box = self._box
        self._path = await box.resolve(self._path)
        self._hidden = await box.tree(self._path[1:])
        if self._hidden:
            await self._clear()
        parent = posixpath.dirname(self._path)
        while not await box.stat(parent) and parent != "/":
            self._new_parents.append(parent)
            parent = posixpath.dirname(parent)
        await self._place(content, owner)

    async def save(self, file: Path) -> None:
        """Store what is there now in `file`, on the host."""
        if await self._box.stat(self._path):
            packed = await self._box.pack(self._path)
            await in_thread(lambda: packed.replace(file))

    async def unmount(self) -> None:
        await self._clear()
        if self._hidden:
            await self._place(self._hidden, None)
        for parent in self._new_parents:
            # It stays if the step has put something in it.
            with contextlib.suppress(OSError):
                await self._box.remove(parent, recursive=False)

    async def _clear(self) -> None:
        """Delete what is there. A folder that was there before is only emptied, since it may be in use."""
        found = await self._box.stat(self._path)
        if found and found.is_dir and not found.is_symlink and self._hidden:
            for name in await self._box.list_folder(self._path):
                await self._box.remove(posixpath.join(self._path, name))
        else:
            await self._box.remove(self._path)

    async def _place(self, content: Tree, owner: str | None) -> None:
        with self._box.spool() as spool:
            layer = Layer(spool, self._box)
            await layer.place(content, self._path, owner)
            await layer.finish()
