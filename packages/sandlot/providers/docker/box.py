"""A box, which is one container at a time: a rollback puts another in its place."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from ...base.errors import ProviderError, SandlotError, Unsupported
from ...base.loop import background
from ...base.sizes import MIB
from ...boxes.interface import Running
from ...boxes.stream.stream_box import StreamBox
from ...model.info import Info
from ...model.spec import Spec
from ...state.cores import CoreLease
from . import snapshots
from .container import HOSTNAME, AttachedProcess, Container
from .options import ContainerPlan

# About as fast as a disk can be filled. It sets how soon the next measurement must be.
_BYTES_PER_SECOND = 400 * MIB
# A box that has been stopped may still write this much, so that it can clean up.
_GRACE = 4 * MIB
_PER_FILE_ONLY = "the runtime keeps the box's files to itself, so only the size of each file is limited"


class ContainerBox(StreamBox):
    """A container whose first process is the guest, so that nothing in the container can kill that."""

    adds_sudo = True

    def __init__(
        self,
        box_id: str,
        info: Info,
        spec: Spec,
        container: Container,
        config: Mapping[str, Any],
        plan: ContainerPlan,
    ) -> None:
        # A quota alone would leave `nproc` at the engine's count.
        self._cores = CoreLease(info.limits["cpus"].value, plan.engine_cores)
        super().__init__(box_id, info, spec, hostname=HOSTNAME, cores=self._cores.cores, **plan.settings)
        self._config, self._runtime = config, plan.runtime
        self._container = container
        self._init_process: AttachedProcess | None = None
        self._oom_restarts = 0
        self._captured: dict[str, Any] | None = None
        self._disk_watch: asyncio.Task[None] | None = None

    async def boot(self) -> None:
        await super().boot()
        self.info = dataclasses.replace(self.info, native_id=self._container.id)
        disk = self.info.limits["disk"]
        if not self._container.shows_files:
            if self.spec.keep:
                raise Unsupported("gVisor's overlay can't keep a box's files. Give runsc `--overlay2=none`.")
            limits = {**self.info.limits, "disk": dataclasses.replace(disk, how=_PER_FILE_ONLY)}
            self.info = dataclasses.replace(
                self.info,
                capabilities=self.info.capabilities - {"snapshots", "keep"},
                limits=limits if disk.enforcement == "approximate" else self.info.limits,
                waived={8: "gVisor's overlay loses the box's files if a command kills its first process"},
            )
        elif disk.value and disk.enforcement == "approximate":
            self._disk_watch = background(self._watch_disk(disk.value))

    async def execute(self, argv: list[str]) -> Running:
        """Start the container, whose own command is `argv` already."""
        if self._init_process is not None:
            await self._init_process.close()
            await self._container.halt()
            if not self._container.shows_files:
                raise ProviderError("its files went with gVisor's overlay")
        self._init_process = await self._container.start(self._runtime)
        return self._init_process

    async def why_gone(self) -> str | None:
        if (state := await self._container.state()) is None:
            return "its container was deleted"
        if state["Status"] == "running":
            return None
        # gVisor lets a command kill the first process, and a cgroup may. Then it is started again.
        by_itself = self._runtime.kernel == "gvisor" or state.get("OOMKilled")
        if by_itself and state["Status"] == "exited" and not await self._container.was_signalled(state):
            self._oom_restarts += bool(state.get("OOMKilled"))
            return None
        why = f"its container was {'paused' if state['Status'] == 'paused' else 'stopped'}"
        if self.spec.keep:
            # To say that it is gone would cost it its files.
            raise ProviderError(why)
        return why

    def memory_kills(self) -> int:
        return super().memory_kills() + self._oom_restarts

    def abandon(self) -> bool:
        # Looking up a host name takes a thread, which an exiting interpreter can't start. A socket doesn't.
        return not self._container.engine.address.is_local and super().abandon()

    async def capture(self) -> dict[str, Any]:
        async with self.paused():
            self._captured = await snapshots.commit(self._container, self.id)
        return self._captured

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        snapshots.keep(state)
        self._captured = None

    async def release(self) -> None:
        if self._captured:
            snapshots.discard(self._captured)
            self._captured = None

    async def restore(self, state: Mapping[str, Any]) -> None:
        # The new one comes first, so that the box is as it was if the engine refuses.
        engine = self._container.engine
        image = await snapshots.image_of(engine, state)
        # The snapshot may have begun with another image, and says so itself.
        labels = {key: value for key, value in self._config["Labels"].items() if key != snapshots.ORIGIN}
        config = {**self._config, "Image": image, "Labels": labels}
        unused = await snapshots.create_container(engine, self.id, config, state, self.spec.mounts)
        try:
            async with self.restart():
                if self._init_process:
                    await self._init_process.close()
                self._container, unused = unused, self._container
                self._init_process = None
                self.info = dataclasses.replace(self.info, native_id=self._container.id)
        finally:
            await unused.delete()

    async def free(self) -> None:
        await self._container.delete()
        await snapshots.collect()

    async def disconnect(self) -> None:
        self._cores.release()
        if self._disk_watch:
            self._disk_watch.cancel()
            await asyncio.wait([self._disk_watch])
        if self._init_process:
            await self._init_process.close()

    async def _watch_disk(self, limit: float) -> None:
        allowed, used, took = limit, 0, 0.0
        while True:
            # The engine walks the box's files to answer, so it is not asked too often.
            await asyncio.sleep(
                max(0.1, (allowed - used) / _BYTES_PER_SECOND, took if took < 1 else 10 * took)
            )
            began = time.monotonic()
            with contextlib.suppress(SandlotError):
                used = await self._container.size()
            took = time.monotonic() - began
            if used > allowed:
                # Not every runtime tells who has written.
                self._executor.kill_writers(allowed > limit or self._runtime.kernel == "gvisor")
                allowed = used + _GRACE
            elif used <= limit:
                allowed = limit
