"""A box that runs the resident guest, for any provider that has a two-way byte stream into it."""

import asyncio
import contextlib
import errno
import functools
import os
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from ...base.errors import InvalidCwd, SandboxGone, SandlotError, TooLarge, Unsupported
from ...base.loop import background
from ...base.printable import printable
from ...base.sizes import format_size
from ...guest import wire
from ...model.file_replies import os_error
from ...model.info import Info
from ..interface import Box, Command, Connection, Exit, Output, Running
from ..written import OnProgram
from .channel import Channel, Link, decode, encode

CAPABILITIES = frozenset({"stdin", "signals", "pty", "sync", "python", "ports"})
# Above the ports that Linux hands out by itself, and not one that any well-known server wants.
_PROXY_PORT = 61080
_PATIENCE = 30.0
_SIGKILL = 9
_SIGXFSZ = 25


def cwd_error(cwd: str | None, workdir: str, why: str) -> InvalidCwd:
    """The error for a command that can't start in `cwd`, where None means the working folder."""
    if cwd is None:
        return InvalidCwd(
            f"The working folder {workdir} can't be entered in the box: {why}. "
            'Repair it with a command that has cwd="/", or with the file calls.'
        )
    return InvalidCwd(f"cwd={cwd!r} can't be entered in the box: {why}. Relative paths start at {workdir}.")


class GuestBox(Box):
    """Connect `protocol` to the stdin and stdout of `sandlot.guest.main`, then await `greeting`."""

    def __init__(
        self, box_id: str, info: Info, *, workdir: str, env: Mapping[str, str], **settings: object
    ) -> None:
        self.id = box_id
        self.info = info
        self.workdir = workdir
        # Random, because boxes that share the host's processes must not take each other's marks.
        self._first_mark = (1 + secrets.randbits(30)) << 32
        settings = {"workdir": workdir, "env": env, "mark": self._first_mark, **settings}
        if "egress" in info.capabilities:
            settings.setdefault("proxy_port", _PROXY_PORT)
        self._settings = settings
        self._link = Link(box_id, settings)
        self._explained_kills = 0
        self._restarts = 0
        self._on_program: OnProgram | None = None

    @property
    def protocol(self) -> asyncio.Protocol:
        return self._link

    async def greeting(self, timeout: float) -> bool:
        """Wait for the guest to start. False if it did not."""
        timer = asyncio.get_running_loop().call_later(timeout, self._link.fail, "it took too long to start")
        try:
            await self._link.greeted.wait()
        finally:
            timer.cancel()
        return not self._link.end_state.ended

    def memory_kills(self) -> int:
        """How many processes the kernel has killed in this box for lack of memory, if that is known."""
        return 0

    async def start(self, command: Command, *, confirm: bool) -> Running:
        kills = self.memory_kills()
        channel = self._link.open({"op": "exec", **vars(command), "confirm": confirm})
        return _GuestProcess(self, channel, command, kills)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, most: int
    ) -> tuple[dict[str, Any], bytes]:
        channel = self._link.open({"op": op, **arguments})
        payload = bytearray()
        try:
            if data is not None:
                await channel.send(data)
                channel.tell(wire.EOF)
            while frame := await channel.receive():
                payload += frame[1]
                if len(payload) > most:
                    raise TooLarge(f"The answer is over {format_size(most)}. Ask for a smaller part.")
        finally:
            channel.tell(wire.CLOSE)
        assert channel.outcome is not None
        return channel.outcome, bytes(payload)

    def relay(self, accept: Callable[[Connection], None]) -> str:
        self._link.on_open = lambda channel: accept(_GuestConnection(channel))
        return f"http://127.0.0.1:{self._settings['proxy_port']}"

    async def dial(self, address: str, port: int) -> Connection:
        channel = self._link.open({"op": "dial", "address": address, "port": port})
        try:
            if not await channel.confirmed():
                raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        except BaseException:
            channel.hang_up()
            raise
        return _GuestConnection(channel)

    async def put(self, name: str, content: bytes) -> str:
        path = f"/tmp/.sandlot/{name}"
        outcome, _ = await self.file_call("write", {"path": path, "apart": None}, content, 0)
        if code := os_error(outcome):
            raise OSError(code, os.strerror(code), path)
        return path

    async def watch_programs(self, on_program: OnProgram) -> None:
        channel = self._follow_programs(on_program)
        if not await channel.confirmed():
            why = printable(str((channel.outcome or {}).get("detail")))[:200]
            raise Unsupported(f'audit="processes" is not possible in this box: {why}. Leave it out.')
        self._on_program = on_program

    async def ended(self) -> str:
        while not self._link.end_state.ended:
            await self._link.end_state.wait()
        return self._link.end_state.reason

    async def destroy(self, why: str) -> None:
        """Hang up, at which the guest ends what it started, and exits. Subclasses make sure of it."""
        self._link.fail(why)

    def _replace_link(self) -> None:
        """For a restart of the guest. Calls made from now on wait for the new one."""
        old, self._link = self._link, Link(self.id, self._settings, after=self._link)
        self._link.on_open = old.on_open
        old.fail("it was rolled back while this call was under way")
        self._restarts += 1
        if self._on_program:
            # It is the new guest's first request, so no program starts unseen.
            self._follow_programs(self._on_program)

    def _follow_programs(self, on_program: OnProgram) -> Channel:
        channel = self._link.open({"op": "watch"})
        channel.standing = True

        async def follow() -> None:
            while frame := await channel.receive():
                with contextlib.suppress(wire.BadFrame):
                    on_program(decode(frame[1]))
            on_program(None)

        background(follow())
        return channel

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[bool]:
        """Nothing in the box moves during the block. Gives whether a restart would go unnoticed."""
        channel = (link := self._link).open({"op": "pause"})
        try:
            answer = await self._promptly(channel)
            if answer is None:
                raise SandlotError("The box could not be paused for a snapshot. End some of its processes.")
            link.may_be_silent = True
            yield answer[1] == b"idle" and link.open_channels == 1
        finally:
            link.may_be_silent = False
            channel.tell(wire.EOF)

    async def _end_everything(self) -> None:
        """So that calls which are under way get their results, rather than a lost link."""
        for _ in range(100):
            await self._promptly(self._end_tree(None, "asked"))
            if not self._link.open_channels:
                return
            await asyncio.sleep(0.02)

    async def _promptly(self, channel: Channel) -> tuple[int, bytes] | None:
        why = f"it did not answer for {_PATIENCE:g} s"
        timer = asyncio.get_running_loop().call_later(_PATIENCE, self._link.fail, why)
        try:
            return await channel.receive()
        finally:
            timer.cancel()

    def _end_tree(self, number: int | str | None, why: str) -> Channel:
        return self._link.open({"op": "kill", "target": number, "why": why})

    def _stop_writing(self, everyone: bool) -> None:
        async def end() -> None:
            await self._end_tree(None if everyone else "writer", "disk").receive()

        background(end())


class _GuestConnection(Connection):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def read(self) -> bytes:
        try:
            while frame := await self._channel.receive():
                if frame[1]:
                    return frame[1]
        except SandboxGone:
            raise ConnectionResetError from None
        self._check()
        return b""

    async def write(self, data: bytes) -> None:
        try:
            await self._channel.send(data)
        except SandboxGone:
            raise ConnectionResetError from None
        self._check()

    async def end(self) -> None:
        self._channel.tell(wire.EOF)

    def close(self) -> None:
        self._channel.hang_up()

    def _check(self) -> None:
        if self._channel.outcome is not None:
            raise ConnectionResetError


class _GuestProcess(Running):
    def __init__(self, box: GuestBox, channel: Channel, command: Command, kills: int) -> None:
        self._box = box
        self._channel = channel
        self._command = command
        self._kills_before = kills

    async def read(self) -> Output | Exit:
        if frame := await self._channel.receive():
            return Output("stdout" if frame[0] == wire.DATA else "stderr", frame[1])
        outcome = self._outcome()
        status, why = outcome["status"], outcome.get("stopped_for")
        starved = self._ran_out_of_memory(outcome)
        end = functools.partial(Exit, status=status, output_cut=outcome.get("cut") is True)
        if why == "asked":
            return end(stopped_for=why, short_of_memory=starved)
        if starved or why == "memory":
            return end(stopped_for="memory")
        capped = self._box.info.limits["disk"].enforcement == "approximate"
        if why == "disk" or (capped and status in (-_SIGXFSZ, 128 + _SIGXFSZ)):
            return end(stopped_for="disk")
        return end()

    def on_exit(self, callback: Callable[[], None]) -> None:
        self._channel.on_close = callback

    async def started(self) -> None:
        await self._channel.confirmed()
        if self._channel.outcome is not None:
            self._outcome()

    async def kill(self) -> None:
        await self._box._end_tree(self._channel.number, "asked").receive()

    async def write(self, data: bytes) -> None:
        await self._channel.send(data)

    async def close_stdin(self) -> None:
        self._channel.tell(wire.EOF)

    async def signal(self, name: str) -> None:
        self._channel.tell(wire.CONTROL, encode({"signal": name}))

    async def resize(self, rows: int, columns: int) -> None:
        self._channel.tell(wire.CONTROL, encode({"size": [rows, columns]}))

    def _outcome(self) -> dict[str, Any]:
        outcome = self._channel.outcome or {}
        status = outcome.get("status")
        if type(status) is int and -128 < status < 256:
            return outcome
        code = os_error(outcome)
        why = os.strerror(code) if code else repr(outcome.get("detail"))[:500]
        if outcome.get("refused") == "cwd":
            raise cwd_error(self._command.cwd, self._box.workdir, why)
        raise SandlotError(f"The box could not start the command: {why}. End some of its processes.")

    def _ran_out_of_memory(self, outcome: Mapping[str, Any]) -> bool:
        """The kernel only counts its kills, so they are put down to a command that is a likely victim."""
        box, kills = self._box, self._box.memory_kills()
        if kills <= self._kills_before:
            return False

        def large(name: str) -> bool:
            size = outcome.get(name)
            return isinstance(size, int) and size > (box.info.limits["memory"].value or 0) / 4

        killed = outcome["status"] in (-_SIGKILL, 128 + _SIGKILL) and not outcome.get("stopped_for")
        # Page faults add up over many small processes, but also over any long script. So they, and a
        # command that hung, only count while no other command has been found to be the victim.
        suspect = kills > box._explained_kills and (large("touched") or bool(outcome.get("stopped_for")))
        if victim := killed or large("peak") or suspect:
            box._explained_kills = kills
        return victim
