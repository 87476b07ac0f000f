"""Runs a `StreamBox`'s commands and file calls on the guest, whose process may be lost and replaced."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ...base.errors import ProviderError, SandboxGone, SandlotError
from ..errors import interrupted
from ..interface import KILLED, Box, Command, Exit, Output, Running
from ..link.channel import Channel
from ..link.guest_box import GuestBox, GuestProcess
from .transport import ProcessTransport


class GuestExecutor(GuestBox):
    """The guest of a `StreamBox`. `ShellExecutor` has the same methods, for an image without Python."""

    def __init__(
        self,
        box: Box,
        settings: Mapping[str, Any],
        *,
        memory_kills: Callable[[], int],
        reconnected: Callable[[], Awaitable[None]],
    ) -> None:
        """`reconnected` waits until a lost process has been replaced, and raises if the box is gone."""
        super().__init__(box.id, box.info, **settings)
        self.reconnected = reconnected
        self.in_flight: set[int] = set()
        """The channels of the commands that are running."""
        self.was_killed = False
        """The last guest was killed, and its commands with it. If not, only the connection was lost."""
        self.loss_reason = "it was rolled back"
        self._count_memory_kills = memory_kills
        self._transport: ProcessTransport | None = None
        self._first_kills: int | None = None
        self._orphan_kills: list[Channel] = []

    async def connect(
        self, process: Running, max_write: int, timeout: float, on_lost: Callable[[str], None]
    ) -> bool:
        """Send the guest to a new process, and wait for its greeting. False if that has no Python."""
        link = self._link
        self._transport = transport = ProcessTransport(process, link, max_write=max_write)
        if not await self.greeting(timeout):
            if transport.no_python:
                self._replace_link()
                return False
            raise transport.error or ProviderError(
                f"The box's guest did not start: {link.end_state.reason}. {transport.stderr}".strip()
            )
        if self._first_kills is None:
            self._first_kills = transport.first_kills
        link.on_lost = lambda: self._on_lost(transport, on_lost)
        kills, self._orphan_kills = self._orphan_kills, []
        for kill in kills:
            with contextlib.suppress(SandboxGone):
                await kill.receive()
        return True

    @property
    def can_change_user(self) -> bool:
        return self._link.greeting.get("setuid") is True

    async def release_process(self) -> None:
        """Forget the process without closing it, for a shell to take over once no write is under way."""
        if self._transport and self._transport.early_write:
            await asyncio.wait([self._transport.early_write])
        self._transport = None

    def ignore_loss(self) -> None:
        """Stop reporting the loss of the current process."""
        self._link.on_lost = lambda: None

    def reset(self) -> None:
        """Prepare for a guest on a machine that has been rolled back. Calls wait for it from now on."""
        self.ignore_loss()
        self.was_killed, self._first_kills = True, None
        self._settings["predecessor"] = None
        self._replace_link()

    async def detach(self) -> None:
        """Disconnect, and leave the guest running for as long as its commands do."""
        if self._transport:
            await self._transport.shut_down(bye=True)

    async def disconnect(self, why: str) -> None:
        if self._transport:
            await self._transport.shut_down()

    def end(self, why: str) -> None:
        self.ignore_loss()
        self._link.fail(why)

    def memory_kills(self) -> int:
        return self._count_memory_kills()

    def reported_memory_kills(self) -> int:
        """How many processes have been killed for lack of memory since the boot, as the guest counts."""
        if self._transport is None or self._first_kills is None:
            return 0
        return self._transport.notes.get(b"kills", self._first_kills) - self._first_kills

    async def start(self, command: Command, *, confirm: bool) -> Running:
        return _InterruptibleProcess(self, command, confirm=confirm)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, max_bytes: int
    ) -> tuple[dict[str, Any], bytes]:
        try:
            return await super().file_call(op, arguments, data, max_bytes)
        except SandboxGone:
            await self.reconnected()
            raise interrupted(self.id, self.loss_reason, command=False) from None

    async def kill_all(self) -> None:
        await self._kill_all()

    def kill_writers(self, everyone: bool) -> None:
        self._kill_writers(everyone)

    def _on_lost(self, transport: ProcessTransport, report: Callable[[str], None]) -> None:
        self.loss_reason = self._link.end_state.reason
        self.was_killed = transport.exit is not None
        self._settings["predecessor"] = transport.notes.get(b"pid")
        self._replace_link()
        # Their output can no longer be had, so they must not run on unseen.
        self._orphan_kills = [self._kill_tree(number, "asked") for number in self.in_flight]
        self.in_flight.clear()
        report(self.loss_reason)


class _InterruptibleProcess(GuestProcess):
    """A command that tells the loss of its guest from the end of its box."""

    _box: GuestExecutor

    def __init__(self, box: GuestExecutor, command: Command, *, confirm: bool) -> None:
        super().__init__(box, command, confirm=confirm)
        box.in_flight.add(self._channel.number)

    async def read(self) -> Output | Exit:
        box = self._box
        try:
            event = await super().read()
        except SandboxGone:
            await box.reconnected()
            if not box.was_killed:
                raise interrupted(box.id, box.loss_reason, command=True) from None
            out_of_memory = box.memory_kills() > self._kills_before
            return Exit(status=KILLED, stopped_for="memory" if out_of_memory else None)
        except SandlotError:
            box.in_flight.discard(self._channel.number)
            raise
        if isinstance(event, Exit):
            box.in_flight.discard(self._channel.number)
        return event

    async def started(self) -> None:
        await self._unless_lost(super().started())

    async def kill(self) -> None:
        await self._unless_lost(super().kill())

    async def write(self, data: bytes) -> None:
        await self._unless_lost(super().write(data))

    async def _unless_lost(self, call: Awaitable[None]) -> None:
        """Ignore a lost guest: `read` reports that, and the new guest ends the command."""
        try:
            await call
        except SandboxGone:
            await self._box.reconnected()
