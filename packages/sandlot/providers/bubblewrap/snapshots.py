"""A bubblewrap box that can be snapshotted and rolled back.

If nothing is running, the box is stopped, its changes become a layer by a rename, and it starts again
on top of that. Otherwise it is paused while its changes are copied.
"""

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...base.errors import InvalidArgument, SandlotError
from ...base.loop import background, in_thread
from ...base.printable import printable
from ...boxes.interface import Written
from ...guest import linux
from ...state.files import remove_tree
from ..local import python_runtime
from . import disk, journal
from . import layers as _layers
from .box import BubblewrapBox
from .launcher import LaunchFailed

# Every look-up of a missing file tries each layer, and the kernel takes only so many.
_MOST_LAYERS = 16
# Read now, because a kept box's keeper may outlive the file.
_SCRIPT = Path(__file__).with_name("layers_main.py").read_text("utf-8")
_log = logging.getLogger("sandlot")


def layers_of(state: Mapping[str, Any]) -> list[str]:
    layers = state.get("layers")
    if not isinstance(layers, list) or not all(re.fullmatch(r"[0-9a-f]{16}", str(name)) for name in layers):
        raise SandlotError("The snapshot's record is damaged. Delete the snapshot.")
    if "image" not in state and state.get("python") != python_runtime.VERSION:
        made_with = printable(str(state.get("python")))
        _log.warning(
            "This snapshot was made with Python %s. Its pip packages must be installed again.", made_with
        )
    return layers


class LayeredBox(BubblewrapBox):
    _restarting: asyncio.Task[None] | None = None
    _half_changed = False

    async def boot(self) -> None:
        try:
            if self._folder.kept:
                await in_thread(self._recover)
            elif self._spec.snapshot is not None:
                self._lowers = layers = layers_of(self._spec.snapshot)
                await in_thread(lambda: _layers.hold(self._folder.path, layers))
        except BaseException:
            await self.destroy("it failed to start")
            raise
        await super().boot()

    async def greeting(self, timeout: float) -> bool:
        greeted = await super().greeting(timeout)
        if greeted and self._spec.keep:
            await in_thread(lambda: self._note(self._lowers))
        return greeted

    async def capture(self) -> dict[str, Any]:
        await self._settled()
        async with self.paused() as idle:
            # A disk of its own vanishes when the box stops.
            if idle and self._means.disk == "folder":
                await self._halt()
                try:
                    await in_thread(lambda: self._change("freeze", [_layers.new_name(), *self._lowers]))
                    layers = await self._bounded(self._lowers)
                    if layers is not self._lowers:
                        await in_thread(lambda: self._change(None, layers))
                finally:
                    # Not awaited: forks can start meanwhile, and calls wait on the new link.
                    self._restarting = background(self._start_again())
                return self._describe(layers)
            copied = await self._build("copy", [self._changes()])
        return self._describe(await self._bounded([copied, *self._lowers]))

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        await in_thread(_layers.flush)

    async def release(self) -> None:
        def clear() -> None:
            self._remove_drafts()
            _layers.hold_only(self._folder.path, self._lowers)

        # The box's files may be in a draft, or in a layer that is not among `_lowers` yet.
        if not self._half_changed:
            await in_thread(clear)

    async def restore(self, state: Mapping[str, Any]) -> None:
        await self._settled()
        layers = layers_of(state)
        if state.get("image") != self._describe(layers).get("image"):
            raise InvalidArgument(
                "That snapshot is of a box with another image. Start a new box from it, with snapshot=."
            )
        await in_thread(lambda: _layers.hold(self._folder.path, layers))
        await self._kill_all()
        await self._halt()
        try:
            await in_thread(lambda: self._change("discard", layers))
        finally:
            self._restarting = background(self._start_again())
        await self._settled()
        await self.release()

    async def destroy(self, why: str) -> None:
        if self._restarting:
            await self._restarting
        await super().destroy(why)
        if self._lowers:
            await in_thread(_layers.collect)

    def written(self) -> list[Written]:
        if self._guest is None:
            return []
        stored = [_layers.path_of(layer) for layer in self._lowers]
        base, image = self._means.base, self._means.image
        if image is None:
            top, under = self._changes(), [*stored, base]
            return [
                Written("/", top / "root", [layer / "root" for layer in under], self._restarts),
                Written(
                    "/usr", top / "usr", [*(layer / "usr" for layer in under), Path("/usr")], self._restarts
                ),
            ]
        bottom = [image.root if name == "image" else base / Path(name).name for name in self._bottom]
        below = [*(layer / "root" for layer in stored), *bottom]
        return [Written("/", self._changes() / "root", below, self._restarts)]

    def _describe(self, layers: list[str]) -> dict[str, Any]:
        if image := self._means.image:
            return {"layers": layers, "image": image.key, "image_name": self._spec.image}
        return {"layers": layers, "python": python_runtime.VERSION}

    async def _settled(self) -> None:
        if self._restarting:
            await self._restarting
        self._link.end_state.check()

    async def _start_again(self) -> None:
        try:
            if self._half_changed:
                raise SandlotError("the host's disk failed, or is full")
            await self._start()
        except (SandlotError, OSError) as error:
            self._link.fail(f"it could not start again ({str(error).rstrip('.')})")

    def _changes(self) -> Path:
        if self._means.disk == "folder":
            return self._folder.path / "layer"
        # It is mounted only where bubblewrap's own process can see it.
        assert self._launching is not None
        return Path(f"/proc/{self._launching.result().pid}/root/tmp/layer")

    def _note(self, layers: list[str], step: journal.Step = None) -> None:
        if self._spec.keep:
            journal.write(self._folder.path, layers, step, self._guest.pid if self._guest else None)

    def _change(self, step: journal.Step, layers: list[str]) -> None:
        """Put the halted box on `layers`. A kept box first notes that, so that `_recover` can finish it."""
        if freezing := step == "freeze" and not _layers.path_of(layers[0]).exists():
            # If the host's disk is full, this fails while the box is still whole.
            _layers.draft(self._folder.path, layers[0])
        self._note(layers, step)
        try:
            if freezing:
                self._freeze(layers[0])
            if step:
                self._set_aside()
            self._lowers = layers
            self._note(layers)
        except OSError:
            self._half_changed = True
            raise

    def _recover(self) -> None:
        layers, step = journal.read_when_still(self._folder.path)
        disk.recover(self._folder.path)
        self._change(step, layers)
        self._remove_drafts()

    def _remove_drafts(self) -> None:
        for draft in list(self._folder.path.glob("draft-*")):
            remove_tree(draft)

    def _set_aside(self) -> None:
        old = _layers.draft(self._folder.path)
        for path in (self._folder.path / "layer", disk.image_of(self._folder.path)):
            with contextlib.suppress(FileNotFoundError):
                path.rename(old / path.name)

    def _freeze(self, layer: str) -> None:
        frozen = _layers.draft(self._folder.path, layer)
        for path in filter(os.path.isdir, (self._changes() / name for name in ("root", "usr"))):
            # A folder can't be moved without leave to write to it.
            path.chmod(path.stat().st_mode | 0o700)
            path.rename(frozen / path.name)
        _layers.store(self._folder.path, frozen, layer)

    async def _bounded(self, layers: list[str]) -> list[str]:
        if len(layers) <= _MOST_LAYERS:
            return layers
        # The first is left as it is, since it is often by far the largest.
        return [await self._build("merge", [_layers.path_of(layer) for layer in layers[:-1]]), layers[-1]]

    async def _build(self, how: str, sources: list[Path]) -> str:
        target = _layers.draft(self._folder.path)
        command = [
            str(python_runtime.EXECUTABLE),
            "-I",
            "-S",
            "-c",
            _SCRIPT,
            how,
            str(target),
            *map(str, sources),
        ]
        with os.fdopen(linux.memfd_create("answer"), "rb") as answer:
            try:
                process = await self._means.launcher.launch({"run": command}, [answer.fileno()] * 2)
                with contextlib.closing(process):
                    await process.exited(timeout=None)
                said = printable(os.pread(answer.fileno(), 2000, 0).decode(errors="replace").strip())
            except LaunchFailed as error:
                said = str(error)
        if said != "done":
            await in_thread(lambda: remove_tree(target))
            raise SandlotError(
                f"The snapshot could not be made: {said or 'it was killed'}. The box is unchanged."
            )
        return await in_thread(lambda: _layers.store(self._folder.path, target, _layers.new_name()))
