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
from . import disk, journal, layer_store
from .box import BubblewrapBox
from .launcher import LaunchFailed

# Every look-up of a missing file tries each layer, and the kernel takes only so many.
_MAX_LAYERS = 16
# Read now, because a kept box's keeper may outlive the file.
_SCRIPT = Path(__file__).with_name("layers_main.py").read_text("utf-8")
_log = logging.getLogger("sandlot")


def layers_of(state: Mapping[str, Any]) -> list[str]:
    """Return a snapshot's layers, and warn if it was made with another Python."""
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
    """A bubblewrap box whose root is a stack of stored layers, under its own changes."""

    _restarting: asyncio.Task[None] | None = None
    _switch_failed = False

    async def boot(self) -> None:
        try:
            if self._folder.kept:
                await in_thread(self._recover)
            elif self._spec.snapshot is not None:
                self._lowers = layers = layers_of(self._spec.snapshot)
                await in_thread(lambda: layer_store.hold(self._folder.path, layers))
        except BaseException:
            await self.destroy("it failed to start")
            raise
        await super().boot()

    async def greeting(self, timeout: float) -> bool:
        greeted = await super().greeting(timeout)
        if greeted and self._spec.keep:
            await in_thread(lambda: self._write_journal(self._lowers))
        return greeted

    async def capture(self) -> dict[str, Any]:
        await self._wait_for_restart()
        async with self.paused() as idle:
            # A disk of its own vanishes when the box stops.
            if idle and self._setup.disk_kind == "folder":
                await self._halt()
                try:
                    await in_thread(
                        lambda: self._switch_layers("freeze", [layer_store.new_name(), *self._lowers])
                    )
                    layers = await self._merge_if_too_many(self._lowers)
                    if layers is not self._lowers:
                        await in_thread(lambda: self._switch_layers(None, layers))
                finally:
                    # Not awaited: forks can start meanwhile, and calls wait on the new link.
                    self._restarting = background(self._start_again())
                return self._snapshot_state(layers)
            copied = await self._build_layer("copy", [self._changes_folder()])
        return self._snapshot_state(await self._merge_if_too_many([copied, *self._lowers]))

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        await in_thread(layer_store.flush)

    async def release(self) -> None:
        def clear() -> None:
            self._remove_drafts()
            layer_store.hold_only(self._folder.path, self._lowers)

        # The box's files may be in a draft, or in a layer that is not among `_lowers` yet.
        if not self._switch_failed:
            await in_thread(clear)

    async def restore(self, state: Mapping[str, Any]) -> None:
        await self._wait_for_restart()
        layers = layers_of(state)
        if state.get("image") != self._snapshot_state(layers).get("image"):
            raise InvalidArgument(
                "That snapshot is of a box with another image. Start a new box from it, with snapshot=."
            )
        await in_thread(lambda: layer_store.hold(self._folder.path, layers))
        await self._kill_all()
        await self._halt()
        try:
            await in_thread(lambda: self._switch_layers("discard", layers))
        finally:
            self._restarting = background(self._start_again())
        await self._wait_for_restart()
        await self.release()

    async def destroy(self, why: str) -> None:
        if self._restarting:
            await self._restarting
        await super().destroy(why)
        if self._lowers:
            await in_thread(layer_store.collect)

    def written(self) -> list[Written]:
        if self._guest is None:
            return []
        stored = [layer_store.path_of(layer) for layer in self._lowers]
        base, image = self._setup.base, self._setup.image
        if image is None:
            top, under = self._changes_folder(), [*stored, base]
            root, usr = ([layer / name for layer in under] for name in ("root", "usr"))
            return [
                Written("/", top / "root", root, self._restarts),
                Written("/usr", top / "usr", [*usr, Path("/usr")], self._restarts),
            ]
        bottom = [image.root if name == "image" else base / Path(name).name for name in self._bottom]
        below = [*(layer / "root" for layer in stored), *bottom]
        return [Written("/", self._changes_folder() / "root", below, self._restarts)]

    def _snapshot_state(self, layers: list[str]) -> dict[str, Any]:
        if image := self._setup.image:
            return {"layers": layers, "image": image.key, "image_name": self._spec.image}
        return {"layers": layers, "python": python_runtime.VERSION}

    async def _wait_for_restart(self) -> None:
        if self._restarting:
            await self._restarting
        self._link.end_state.check()

    async def _start_again(self) -> None:
        try:
            if self._switch_failed:
                raise SandlotError("the host's disk failed, or is full")
            await self._start()
        except (SandlotError, OSError) as error:
            self._link.fail(f"it could not start again ({str(error).rstrip('.')})")

    def _changes_folder(self) -> Path:
        if self._setup.disk_kind == "folder":
            return self._folder.path / "layer"
        # It is mounted only where bubblewrap's own process can see it.
        assert self._launching is not None
        return Path(f"/proc/{self._launching.result().pid}/root/tmp/layer")

    def _write_journal(self, layers: list[str], step: journal.Step = None) -> None:
        if self._spec.keep:
            journal.write(self._folder.path, layers, step, self._guest.pid if self._guest else None)

    def _switch_layers(self, step: journal.Step, layers: list[str]) -> None:
        """Put the halted box on `layers`. A kept box journals that first, so `_recover` can finish it."""
        if freezing := step == "freeze" and not layer_store.path_of(layers[0]).exists():
            # If the host's disk is full, this fails while the box is still whole.
            layer_store.draft(self._folder.path, layers[0])
        self._write_journal(layers, step)
        try:
            if freezing:
                self._freeze(layers[0])
            if step:
                self._set_aside()
            self._lowers = layers
            self._write_journal(layers)
        except OSError:
            self._switch_failed = True
            raise

    def _recover(self) -> None:
        layers, step = journal.read_after_exit(self._folder.path)
        disk.recover(self._folder.path)
        self._switch_layers(step, layers)
        self._remove_drafts()

    def _remove_drafts(self) -> None:
        for draft in list(self._folder.path.glob("draft-*")):
            remove_tree(draft)

    def _set_aside(self) -> None:
        """Move the box's own changes to a draft, which is deleted later."""
        old = layer_store.draft(self._folder.path)
        for path in (self._folder.path / "layer", disk.image_of(self._folder.path)):
            with contextlib.suppress(FileNotFoundError):
                path.rename(old / path.name)

    def _freeze(self, layer: str) -> None:
        """Store the box's own changes as a layer."""
        frozen = layer_store.draft(self._folder.path, layer)
        for path in filter(os.path.isdir, (self._changes_folder() / name for name in ("root", "usr"))):
            # A folder can't be moved without permission to write to it.
            path.chmod(path.stat().st_mode | 0o700)
            path.rename(frozen / path.name)
        layer_store.store(self._folder.path, frozen, layer)

    async def _merge_if_too_many(self, layers: list[str]) -> list[str]:
        if len(layers) <= _MAX_LAYERS:
            return layers
        # The first is left as it is, since it is often by far the largest.
        return [
            await self._build_layer("merge", [layer_store.path_of(layer) for layer in layers[:-1]]),
            layers[-1],
        ]

    async def _build_layer(self, how: str, sources: list[Path]) -> str:
        target = layer_store.draft(self._folder.path)
        command = [str(python_runtime.EXECUTABLE), "-I", "-S", "-c", _SCRIPT, how, str(target)]
        command += map(str, sources)
        with os.fdopen(linux.memfd_create("answer"), "rb") as answer:
            try:
                process = await self._setup.launcher.launch({"run": command}, [answer.fileno()] * 2)
                with contextlib.closing(process):
                    await process.exited(timeout=None)
                output = printable(os.pread(answer.fileno(), 2000, 0).decode(errors="replace").strip())
            except LaunchFailed as error:
                output = str(error)
        if output != "done":
            await in_thread(lambda: remove_tree(target))
            raise SandlotError(
                f"The snapshot could not be made: {output or 'it was killed'}. The box is unchanged."
            )
        return await in_thread(lambda: layer_store.store(self._folder.path, target, layer_store.new_name()))
