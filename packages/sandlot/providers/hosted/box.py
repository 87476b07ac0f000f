"""A box at a hosted service."""

import asyncio
import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from ...base.errors import ProviderError, SandlotError, Unsupported
from ...boxes.interface import Command, Exit, Output, Running
from ...boxes.stream.stream_box import StreamBox
from ...model.info import Info
from ...model.spec import Spec
from ...state.deletion_queue import DeletionQueue
from ..error_mapping import ErrorMapper
from .resources import BoxResources, deferring_failure, delete_snapshots, get_machine
from .service import Machine, MachineRequest, SupportsPublicUrl, SupportsRenewal, SupportsSnapshots

# A replacement starts with a short life, so that one which is made and lost costs minutes, even if kept.
_REPLACEMENT_LIFETIME = 300.0
_MIN_LIFETIME = 60.0
# Longer than any snapshot, and the forks that start from it, can take.
_SNAPSHOT_TIMEOUT = 3600.0
_FLUSH_TIMEOUT = 120.0


class HostedBox(StreamBox):
    """A box that is one machine of a `Service` at a time: a rollback puts another in its place."""

    def __init__(
        self,
        resources: BoxResources,
        machine: Machine,
        info: Info,
        spec: Spec,
        deletions: DeletionQueue,
        **settings: Any,
    ) -> None:
        self.adds_sudo = not resources.service.wrapped
        super().__init__(resources.box_id, info, spec, **settings)
        self.service = resources.service
        self.max_write = self.service.max_write
        self._resources = resources
        self._deletions = deletions
        self._captured: str | None = None
        """The snapshot that is neither kept nor released yet."""
        self._replaced: set[str] = set()
        self._expires = machine.expires or 0.0
        self._switch_to(machine)

    async def boot(self) -> None:
        try:
            await super().boot()
        except ProviderError as error:
            machine = None
            with contextlib.suppress(SandlotError):
                machine = await get_machine(self.service, self._machine.id)
            if machine and machine.state == "ended" and machine.reason:
                title = self.service.title
                raise ProviderError(f"The {title} sandbox could not be used: {machine.reason}.") from error
            raise

    async def execute(self, argv: list[str]) -> Running:
        calls = self.service.calls.within(self.service.slow_timeout)
        process = await calls.call(lambda: self.service.start(self._machine, argv), idempotent=False)
        self._resources.save()
        return _MappedProcess(process, calls.within(None))

    async def why_gone(self) -> str | None:
        machine = await get_machine(self.service, self._machine.id)
        if machine and machine.state == "running":
            return None
        # A rollback on another computer leaves a successor. One that was replaced here has the wrong files.
        for other in [] if self.service.wrapped else await self._resources.find():
            if other.state == "running" and other.id not in {self._machine.id, *self._replaced}:
                self._switch_to(other)
                return None
        title = self.service.title
        if machine is None or machine.state == "ended":
            return (machine and machine.reason) or f"{title} ended it: it was deleted, or it expired"
        reason = machine.reason or f"it was {machine.state} at {title}"
        if machine.state == "unavailable" and self.spec.keep:
            # Its files are still there, and a box that is reported gone is deleted.
            raise ProviderError(f"{reason}.")
        return reason

    async def renew(self, seconds: float) -> None:
        if isinstance(self.service, SupportsRenewal):
            async with self.service.calls.once():
                await self.service.extend(self._machine, seconds)
            self._expires = time.time() + seconds

    async def extend(self, ttl: float | None) -> None:
        if not isinstance(self.service, SupportsRenewal) and time.time() + (ttl or math.inf) > self._expires:
            raise Unsupported(f"{self.service.title} can't extend a box. Create it with a longer ttl.")
        await super().extend(ttl)

    async def confirm(self) -> None:
        await super().confirm()
        may_be_cut = isinstance(self.service, SupportsRenewal) and self.service.shortens_lifetimes
        if not (may_be_cut and self.spec.keep and self.spec.ttl):
            return
        machine = await get_machine(self.service, self._machine.id)
        if machine and machine.expires:
            lifetime = round(machine.expires - machine.created)
            if lifetime < math.floor(self.spec.ttl):
                raise Unsupported(
                    f"This {self.service.title} account keeps a box for at most {lifetime:,} s. "
                    "Give a shorter ttl."
                )

    async def free(self) -> None:
        if self.vanished:
            machine = await get_machine(self.service, self._machine.id)
            if machine and machine.state == "paused":
                # Whoever paused it wants it back, and it costs nothing meanwhile.
                return
        await self._resources.delete()
        if isinstance(self.service, SupportsSnapshots) and not self.service.wrapped:
            await self._delete_unused_snapshots()

    async def disconnect(self) -> None:
        await self.service.close()

    async def public_url(self, port: int) -> str:
        service = self.service
        if not isinstance(service, SupportsPublicUrl):
            return await super().public_url(port)
        return await service.calls.call(lambda: service.url(self._machine, port))

    async def capture(self) -> dict[str, Any]:
        async with self.service.calls.within(_SNAPSHOT_TIMEOUT).once():
            state = await self._snapshots.snapshot(self._machine, self)
        self.track(self._snapshots.snapshot_id(state))
        return state

    def track(self, snapshot_id: str) -> None:
        """Queue a new snapshot for deletion, in case this process is killed before it is kept or released."""
        self._deletions.add(snapshot_id, delay=_SNAPSHOT_TIMEOUT, box_id=self.id)
        self._captured = snapshot_id

    async def flush(self) -> None:
        """Write the machine's cached files to its disk."""
        process = await self.start(Command(command="sync -f / 2>/dev/null || sync"), confirm=False)
        try:
            async with asyncio.timeout(_FLUSH_TIMEOUT):
                while not isinstance(await process.read(), Exit):
                    pass
        except TimeoutError:
            await process.kill()
            raise ProviderError("The box's files could not be saved: `sync` did not end in it.") from None

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        snapshot_id = self._snapshots.snapshot_id(state)
        await self.service.calls.call(lambda: self._snapshots.keep_snapshot(snapshot_id))
        self._deletions.cancel(snapshot_id)
        self._captured = None

    async def release(self) -> None:
        if self._captured:
            self._deletions.add(self._captured)
            self._captured = None
            if self._snapshots.protects_snapshots:
                await self._delete_unused_snapshots()

    async def restore(self, state: Mapping[str, Any]) -> None:
        current = await get_machine(self.service, self._machine.id)
        # A service may report no labels for a machine that has ended.
        old = current if current and current.state != "ended" else self._machine
        self._expires = old.expires or self._expires
        if not self._expires:
            raise Unsupported(
                f"{self.service.title} doesn't say when this box ends, so it can't be rolled back."
            )
        try:
            # The new machine comes first, so that the box is as it was if the service refuses.
            new = await self._launch_replacement(old, state)
            async with self.restart():
                self._replaced.add(old.id)
                self._switch_to(new)
        finally:
            await self._resources.keep_only(self._machine.id)
        if self._snapshots.protects_snapshots:
            await self._delete_unused_snapshots()

    async def _launch_replacement(self, old: Machine, state: Mapping[str, Any]) -> Machine:
        """Make a machine from a snapshot, which ends when the old one would have."""
        service = self.service
        request = MachineRequest(
            box_id=self.id,
            spec=self.spec,
            labels=old.labels,
            lifetime=_REPLACEMENT_LIFETIME if isinstance(service, SupportsRenewal) else self._time_left(),
            key=os.urandom(16).hex(),
            snapshot=state,
            replaces=old,
        )
        new = await self._resources.launch(request)
        if isinstance(service, SupportsRenewal):
            await service.calls.within(service.slow_timeout).call(
                lambda: service.extend(new, self._time_left())
            )
        return new

    def _time_left(self) -> float:
        return max(self._expires - time.time(), _MIN_LIFETIME)

    def _switch_to(self, machine: Machine) -> None:
        self._machine = machine
        self.info = dataclasses.replace(self.info, native_id=machine.id)

    @property
    def _snapshots(self) -> SupportsSnapshots:
        assert isinstance(self.service, SupportsSnapshots)
        return self.service

    async def _delete_unused_snapshots(self) -> None:
        with deferring_failure(f"A snapshot at {self.service.title}"):
            await delete_snapshots(self.service, self._deletions)


class _MappedProcess(Running):
    """A service's process, whose errors are turned into sandlot's."""

    def __init__(self, process: Running, calls: ErrorMapper) -> None:
        self._process = process
        self._calls = calls

    async def read(self) -> Output | Exit:
        async with self._calls.once():
            return await self._process.read()

    async def write(self, data: bytes) -> None:
        async with self._calls.once():
            await self._process.write(data)

    async def kill(self) -> None:
        async with self._calls.once():
            await self._process.kill()

    async def close(self) -> None:
        async with self._calls.once():
            await self._process.close()
