"""The owner of one box: its life, its deadlines, and the hook that every operation passes."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..audit.recorder import AuditRecorder
from ..base.errors import Unsupported
from ..base.loop import background, in_thread, run_all, shielded
from ..boxes.interface import Box, Command, Running
from ..model.info import Info
from ..model.spec import Spec
from ..network import provider_egress
from ..network.access import AccessRequest, ResolvedAccess
from ..network.egress import EgressController
from ..network.secret import Secret
from ..state import box_records
from .at_exit import alive
from .interface import Keeper, Origin
from .job import Job
from .lifetime import Lifetime
from .python.interpreter import Interpreter
from .registration import Tenancy
from .snapshots import History

if TYPE_CHECKING:
    from ..network.ports.forwarder import PortForwarder

T = TypeVar("T")

# How long a box may take over what should be instant, before it is given up for dead. It is
# generous, because a guest shares its CPU limit with its tenants.
PATIENCE = 30.0
FILE_PATIENCE = 300.0
_RECORD_CHECK = 5.0

_events = logging.getLogger("sandlot.events")


class LocalKeeper(Keeper):
    def __init__(self) -> None:
        super().__init__()
        self.gate: EgressController | None = None
        self.history = History(self)
        self.interpreter = Interpreter(self)
        self.trail: AuditRecorder
        self.lifetime = Lifetime(self, self._end)
        self.spec = Spec()
        self.grant: ResolvedAccess | None = None
        """The access that it was created with, which is all that a fork inherits."""
        self.shared: list[Path] = []
        self.tenancy: Tenancy | None = None
        self.borrowed = False
        """The user made the box, and only the user may end it."""
        self.opened = asyncio.Event()
        """Set once other processes may use the box, or it has ended."""
        self.freed = asyncio.Event()
        self.on_policy_change: list[asyncio.Event] = []
        self._box: Box | None = None
        self.ports: PortForwarder | None = None
        self._ending: asyncio.Task[None] | None = None
        self._sleepers: list[asyncio.Event] = []

    @property
    def box(self) -> Box:
        assert self._box is not None
        return self._box

    @property
    def info(self) -> Info:
        if self.gate is None or not (self.gate.policy.rules or self.gate.policy.secrets):
            return self.box.info
        network, secrets = self.gate.describe()
        return dataclasses.replace(self.box.info, network=network, secrets=secrets)

    @property
    def shared_folder(self) -> tuple[Path, str] | None:
        return self.box.shared_folder

    async def take(
        self, box: Box, spec: Spec, grant: ResolvedAccess | None, for_the_gate: ResolvedAccess | None
    ) -> None:
        """From now on the box ends with this keeper, even if this fails."""
        self._box, self.id, self.workdir = box, box.id, box.workdir
        self.spec, self.grant, self.name, self.labels = spec, grant, spec.name, spec.labels
        self.trail = AuditRecorder(
            box,
            spec,
            secrets=self._secrets,
            report_traffic=self._report_traffic,
            with_watchdog=self.with_watchdog,
        )
        alive.add(self)
        background(self._watch())
        if "egress" in box.info.capabilities:
            self.gate = provider_egress.controller_for(box, self.event)
        await self.trail.start()
        self.event(
            "create", provider=box.info.provider, name=spec.name, labels=spec.labels, restarted=self._is_kept
        )
        if for_the_gate is None:
            return
        # A closed network needs no gate, so a box that has none may still be asked for one.
        if for_the_gate.rules or for_the_gate.secrets or self.gate or box.info.network != "none":
            await self.widen(for_the_gate)

    def open(self) -> None:
        assert self.tenancy is not None
        self.opened.set()
        self.lifetime.start()
        if self._is_kept:
            background(self._watch_record())

    async def extend(self, ttl: float | None, sliding: bool) -> None:
        await self.lifetime.extend(ttl, sliding)

    async def stop(self, if_unused: bool) -> None:
        await self.lifetime.stop(if_unused)
        await self.close()

    async def close(self) -> None:
        await self._finish(self._lose, "its keeper was told to end" if self._is_kept else "it was closed")

    async def destroy(self) -> None:
        await self._finish(self._end, "it was closed")

    async def widen(self, grant: ResolvedAccess, access: AccessRequest | None = None) -> dict[str, str]:
        self.require(
            "egress",
            "can't enforce a network policy, or keep secrets from its commands. "
            'Use "bubblewrap" or an image with Python, or leave out network and secrets.',
        )
        assert self.gate is not None
        if access is not None:
            await grant.fill(access)
        env = await self.gate.grant(grant)
        self._wake(self.on_policy_change)
        return env

    async def narrow(self, grant: ResolvedAccess) -> None:
        if self.gate is not None and self._pid == os.getpid():
            self.gate.revoke(grant)
            self._wake(self.on_policy_change)

    async def share(self, source: Path) -> str:
        self.require("share", "can't share host files. Use files.write.")
        self.event("share", path=str(source))
        path = await self.box.share(source)
        self.shared += [] if source in self.shared else [source]
        return path

    async def expose(self, port: int, public: bool) -> str:
        from ..network.ports.forwarder import PortForwarder

        self.check()
        if public:
            url = await self.box.public_url(port)
            self.event("expose", port=port, public=True)
            return url
        self.require("ports", "can't expose a port. That takes a box with Python 3.9 or later.")
        self.ports = self.ports or PortForwarder(self.box, self.event)
        return await self.ports.expose(port)

    def job(self, command: Command, max_output: int) -> Job:
        return Job(self, command, max_output)

    async def start(self, command: Command, *, confirm: bool) -> Running:
        self.check()
        if command.pty:
            self.require("pty", "has no terminals. Leave out pty=True.")
        if self.gate is not None:
            env = {name: value for name, value in self.gate.env.items() if name not in self.spec.env}
            command = dataclasses.replace(command, env=env | dict(command.env))
        return await self.box.start(command, confirm=confirm)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, most: int
    ) -> tuple[dict[str, Any], bytes]:
        self.check()
        self.event("file", op=op, path=arguments["path"])
        return await self.with_watchdog(self.box.file_call(op, arguments, data, most), FILE_PATIENCE)

    async def settle(self) -> None:
        if not self.closed and self._pid == os.getpid():
            await self.trail.flush()

    async def snapshot(self, snapshot_id: str, name: str | None) -> dict[str, Any]:
        return await self.history.snapshot(snapshot_id, name)

    async def rollback(self, record: dict[str, Any]) -> None:
        await self.history.rollback(record)

    def origin(self, count: int, access: AccessRequest | None) -> AbstractAsyncContextManager[Origin]:
        return self.history.origin(count, access)

    async def with_watchdog(self, work: Awaitable[T], patience: float | None = None) -> T:
        patience = patience or PATIENCE
        later = asyncio.get_running_loop().call_later
        timer: asyncio.TimerHandle

        def give_up(excused: bool) -> None:
            nonlocal timer
            # A box is paused for as long as a snapshot takes to copy, and gets its full time afterwards.
            if excused or self.history.busy.locked():
                timer = later(patience, give_up, self.history.busy.locked())
            else:
                self._lose(f"it did not answer for {patience:g} s")

        timer = later(patience, give_up, False)
        try:
            return await work
        finally:
            timer.cancel()

    def require(self, capability: str, otherwise: str) -> None:
        self.check()
        if capability not in self.box.info.capabilities:
            raise Unsupported(f"This {self.box.info.provider} box {otherwise}")

    def event(self, kind: str, **detail: object) -> None:
        _events.debug("%s %s %.1000r", self.id, kind, self.trail.record(kind, detail))

    @contextlib.contextmanager
    def waking(self, event: asyncio.Event) -> Iterator[None]:
        """Have `event` set if the box ends meanwhile."""
        self._sleepers.append(event)
        try:
            yield
        finally:
            self._sleepers.remove(event)

    def _secrets(self) -> list[Secret]:
        holders = (self.gate and self.gate.policy, self.grant)
        return [held.secret for holder in holders if holder for held in holder.secrets]

    def _report_traffic(self) -> None:
        if self.gate:
            self.gate.report_traffic()

    @property
    def _is_kept(self) -> bool:
        return self.tenancy is not None and self.tenancy.kept

    async def _finish(self, end: Callable[[str], asyncio.Task[None]], why: str) -> None:
        # A forked child inherits the handle, but the box stays its parent's.
        if self._pid != os.getpid():
            return
        if self._ending is None:
            await shielded(end(why))
        else:
            await asyncio.wait([self._ending])

    async def _watch(self) -> None:
        self._lose(await self.box.ended())

    async def _watch_record(self) -> None:
        """If SANDLOT_HOME is deleted, nothing could ever reach this keeper to end it."""
        while not self.closed:
            await asyncio.sleep(_RECORD_CHECK)
            if not box_records.has_record(self.id):
                self._end("its record was deleted")

    def _lose(self, why: str) -> asyncio.Task[None]:
        """For an end that nobody asked for, which must not cost a kept box its files."""
        vanished = self._box is not None and self._box.vanished
        return self._end(why, stop=self.borrowed or (self._is_kept and not vanished))

    def _end(self, why: str, *, stop: bool = False) -> asyncio.Task[None]:
        if self._ending is None:
            self._obituary = (
                stopped(self.id, why)
                if stop and self._is_kept
                else f"The box {self.id} is gone: {why}. Create a new one."
            )
            self._ending = background(self._free(why, stop))
            self._wake([*self._sleepers, self.opened])
        return self._ending

    async def _free(self, why: str, stop: bool) -> None:
        # Each of these is done, in reverse, whatever becomes of the others.
        async with contextlib.AsyncExitStack() as steps:
            steps.callback(self.freed.set)
            steps.callback(alive.discard, self)
            if self.tenancy:
                steps.callback(self.tenancy.leave)
                steps.push_async_callback(self.tenancy.settle)
            if self._box is not None:
                steps.callback(self.trail.close)
                steps.push_async_callback(in_thread, self.transfers.close)
                steps.push_async_callback(self._free_box, why, stop)
            if self.gate:
                steps.push_async_callback(self.gate.close)
            if self.ports:
                steps.push_async_callback(self.ports.close)
            if self.tenancy and not (stop and self._is_kept):
                await self.tenancy.forget()

    async def _free_box(self, why: str, stop: bool) -> None:
        async with self.history.busy:
            await self.trail.flush()
            self.event("stop" if stop else "destroy", why=why)
            await (self.box.stop if stop else self.box.destroy)(why)

    @staticmethod
    def _wake(events: Iterable[asyncio.Event]) -> None:
        for event in events:
            event.set()


def stopped(box_id: str, why: str) -> str:
    return f"The box {box_id} has stopped: {why}. Attach to it again, which starts it with its files."


async def close_all(keepers: Iterable[Keeper]) -> None:
    await run_all(keeper.close() for keeper in keepers)


async def destroy_all(keepers: Iterable[Keeper]) -> None:
    await run_all(keeper.destroy() for keeper in keepers)
