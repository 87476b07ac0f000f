"""One box, which is one VM at a time: a rollback boots another."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...base.errors import InvalidArgument, ProviderError, SandlotError, Unavailable, Unsupported
from ...base.loop import in_thread
from ...boxes.interface import Running
from ...boxes.stream.stream_box import StreamBox
from ...images import store
from ...images.source import DEFAULT_IMAGE
from ...model.info import Info
from ...model.spec import Spec
from ...state.files import save_json
from ...state.owned_folder import OwnedFolder
from . import disks
from .disks import LAYERS
from .host import QemuHost
from .machine import QemuProcess, VmConfig

FORMAT = 1
_RECORD = "vm.json"
# From this depth on, a snapshot's top layer is copied to be the box's own disk, and not stacked on.
_COPY_FROM_DEPTH = 4
# A microvm has slots for 24 devices.
_MAX_LAYERS = 20
_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class QemuBox(StreamBox):
    """A VM whose root is an overlay of the image, any snapshot layers, and a disk of its own."""

    adds_sudo = True

    def __init__(
        self, folder: OwnedFolder, spec: Spec, info: Info, host: QemuHost, config: VmConfig, disk_size: int
    ) -> None:
        super().__init__(folder.id, info, spec, own_disk=True, hostname="sandlot")
        self.claim = folder
        self._path = folder.path
        self._host = host
        self._config = config
        self._disk_size = disk_size
        self._machine: QemuProcess | None = None
        self._layers: list[str] = []
        self._own = "own"

    async def create_disks(self) -> None:
        """Make a new box's disks."""
        state = self.spec.snapshot
        if state is None:
            name, pull = self.spec.image or DEFAULT_IMAGE, self.spec.options.get("pull") is True
            image = await store.fetch(name, self._path, pull=pull)
            state = {"format": FORMAT, "image": image.key, "layers": []}
        await in_thread(lambda: self._use_disks(*self._prepare(state)))

    def reopen(self) -> None:
        """Find a stopped box's disks. This blocks."""
        try:
            record = json.loads((self._path / _RECORD).read_bytes())
            if record["format"] != FORMAT:
                raise ValueError
            key, self._layers, self._own = record["image"], record["layers"], record["own"]
        except (OSError, ValueError, KeyError, TypeError):
            raise Unsupported(f"The box {self.id} is damaged, or was made by a later sandlot.") from None
        self._image = store.hold(key, self._path)
        self._disk_size = (self._path / self._own).stat().st_size

    async def execute(self, argv: list[str]) -> Running:
        layers = {f"layer{n}": self._layer_path(layer) for n, layer in enumerate(self._layers)}
        image = await in_thread(lambda: disks.of_image(self._image, self._path))
        env = _ENV | self._image.env
        config = dataclasses.replace(
            self._config,
            settings=dataclasses.replace(self._config.settings, argv=argv, env=env, layers=list(layers)),
            disks={"own": self._path / self._own, "image": image, **layers},
        )
        self._machine = machine = QemuProcess()
        try:
            await machine.start(self._host, config, self.boot_time)
        except ProviderError as error:
            raise Unavailable(f"The VM did not boot: {error}. `sandlot doctor` may say more.") from None
        self.info = dataclasses.replace(self.info, native_id=str(machine.pid))
        return machine

    async def why_gone(self) -> str | None:
        """Always give a reason: a VM ends with its guest, and a new boot would lose unsaved writes."""
        output = self._machine and self._machine.console_tail
        return f"its VM stopped, or no longer answers{f' ({output[-300:]})' if output else ''}"

    async def _has_vanished(self) -> bool:
        gone = await super()._has_vanished()
        # Its disks are still here, so a kept box can be started again.
        self.vanished = False
        return gone

    def abandon(self) -> bool:
        return False

    async def stop(self, why: str) -> None:
        # The folder must stay locked until the VM has closed its disk.
        folder, self.claim = self.claim, None
        try:
            await super().stop(why)
        finally:
            if folder:
                folder.release()

    async def destroy(self, why: str) -> None:
        await super().destroy(why)
        if self._layers:
            await in_thread(LAYERS.collect)

    async def free(self) -> None:
        await self._disconnect_executors("its VM was stopped")
        if self._machine:
            await self._machine.end()

    async def disconnect(self) -> None:
        if self._machine:
            await self._machine.end(saving=True)

    async def capture(self) -> dict[str, Any]:
        layer, machine = os.urandom(12).hex(), self._machine
        assert machine is not None
        async with self.paused():
            try:
                if not await machine.send_command("freeze"):
                    raise SandlotError("The box's disk could not be frozen for a snapshot. Try again.")
                await in_thread(lambda: disks.copy(self._path / self._own, self._layer_path(layer)))
            finally:
                if not await machine.send_command("unfreeze"):
                    await machine.kill()
        os.link(self._layer_path(layer), LAYERS.path_of(layer))
        layers = [layer, *self._layers]
        return {"format": FORMAT, "image": self._image.key, "layers": layers, "journal": self.spec.keep}

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        for layer in state["layers"]:
            await in_thread(lambda: disks.flush(self._layer_path(layer)))  # noqa: B023

    async def release(self) -> None:
        await in_thread(self._remove_unused_disks)

    async def restore(self, state: Mapping[str, Any]) -> None:
        try:
            # The new disk comes first, so that the box is as it was if that fails.
            prepared = await in_thread(lambda: self._prepare(state))
            async with self.restart():
                await self.free()
                await in_thread(lambda: self._use_disks(*prepared))
        finally:
            await self.release()

    def _prepare(self, state: Mapping[str, Any]) -> tuple[store.StoredImage, list[str], str]:
        """Make a disk for the box to write to, on top of `state`."""
        if state.get("format") != FORMAT:
            raise Unsupported("That snapshot was made by a later sandlot.")
        image, layers = store.hold(state["image"], self._path), list(state["layers"])
        LAYERS.hold(self._path, layers)
        own = self._path / f"own-{os.urandom(4).hex()}"
        top = self._layer_path(layers[0]) if len(layers) >= _COPY_FROM_DEPTH else None
        if top and top.stat().st_size == self._disk_size and state.get("journal", False) >= self.spec.keep:
            disks.copy(top, own)
            del layers[0]
        elif len(layers) > _MAX_LAYERS:
            raise InvalidArgument(
                "That snapshot has too many layers. Use the disk size that it was made with."
            )
        else:
            disks.make_own(own, self._disk_size, journal=self.spec.keep)
        return image, layers, own.name

    def _use_disks(self, image: store.StoredImage, layers: list[str], own: str) -> None:
        """Switch to these disks. A kept box records that durably."""
        if self.spec.keep:
            for path in (self._path / own, *map(self._layer_path, layers)):
                disks.flush(path)
            record = {"format": FORMAT, "image": image.key, "layers": layers, "own": own}
            save_json(self._path / _RECORD, record)
        self._image, self._layers, self._own = image, layers, own

    def _layer_path(self, layer: str) -> Path:
        return LAYERS.link_of(self._path, layer)

    def _remove_unused_disks(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            for path in set(self._path.glob("own-*")) - {self._path / self._own}:
                path.unlink()
            LAYERS.hold_only(self._path, self._layers)
        LAYERS.collect()
