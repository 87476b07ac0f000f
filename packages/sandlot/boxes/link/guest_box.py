"""A box that runs the resident guest, for any provider that has a two-way byte stream into it."""

import asyncio
import contextlib
import errno
import functools
import os
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any

from ...base.errors import SandboxGone, SandlotError, Unsupported
from ...base.loop import background
from ...base.printable import printable
from ...guest import wire
from ...model import users
from ...model.file_replies import os_error
from ...model.info import Info
from ..direct import DirectBox
from ..errors import check_reply_size, cwd_error
from ..interface import FILE_TOO_LARGE, KILLED, Box, Command, Connection, Exit, OnProgram, Output, Running
from .channel import Channel, Link, decode, encode

if TYPE_CHECKING:
    from .guest_network import GuestNetwork

GUEST_CAPABILITIES = frozenset({"stdin", "signals", "pty", "sync", "python", "ports"})
"""What every box with a guest can do."""
# Above the ports that Linux hands out by itself, and not one that any well-known server wants.
_PROXY_PORT = 61080
_REPLY_TIMEOUT = 30.0


class GuestBox(Box, DirectBox):
    """A box whose guest the provider starts itself, on a two-way byte stream of its own.

    Copy the `sandlot/guest` folder into the box, and run `guest.main.main()` with the stream as its stdin
    and stdout. Connect `protocol` to the stream, and await `greeting`. Extend `destroy` to free the rest.

    Args:
        box_id: The box's id.
        info: What the box is. It may declare all of `GUEST_CAPABILITIES`.
        workdir: Where commands start.
        env: The variables that every command gets.
        settings: For the guest. `watch_memory=BYTES` has it kill the largest command past that.
    """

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
        self._guest_network: GuestNetwork | None = None
        if "names" in info.capabilities and "tcp" not in info.capabilities:
            from . import guest_network

            self.direct_network = self._guest_network = guest_network.GuestNetwork(
                settings, lambda: self._link
            )
        self._settings = settings
        self._link = Link(box_id, settings)
        self._explained_kills = 0
        self._restarts = 0
        self._on_program: OnProgram | None = None

    @property
    def protocol(self) -> asyncio.Protocol:
        """The host's end of the stream, for a call such as `loop.create_connection`."""
        return self._link

    async def greeting(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the guest to start. Returns False if it did not."""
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
        return GuestProcess(self, command, confirm=confirm)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, max_bytes: int
    ) -> tuple[dict[str, Any], bytes]:
        channel = self._link.open({"op": op, **arguments})
        payload = bytearray()
        try:
            if data is not None:
                await channel.send(data)
                channel.send_frame(wire.EOF)
            while frame := await channel.receive():
                payload += frame[1]
                check_reply_size(len(payload), max_bytes)
        finally:
            channel.send_frame(wire.CLOSE)
        assert channel.outcome is not None
        return channel.outcome, bytes(payload)

    def relay(self, accept: Callable[[Connection], None]) -> str:
        def on_open(channel: Channel) -> None:
            if self._guest_network and channel.request != {"op": "proxy"}:
                self._guest_network.take(channel, _GuestConnection(channel))
            else:
                accept(_GuestConnection(channel))

        self._link.on_open = on_open
        return f"http://127.0.0.1:{self._settings['proxy_port']}"

    async def dial(self, address: str, port: int) -> Connection:
        channel = self._link.open({"op": "dial", "address": address, "port": port})
        try:
            if not await channel.confirmed():
                raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        except BaseException:
            channel.close()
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
        """Close the stream, at which the guest kills its commands and exits. Subclasses make sure of it."""
        self._link.fail(why)

    def _replace_link(self) -> None:
        """Prepare for a restart of the guest. Calls made from now on wait for the new one."""
        old, self._link = self._link, Link(self.id, self._settings, after=self._link)
        self._link.on_open = old.on_open
        old.fail("it was rolled back while this call was under way")
        self._restarts += 1
        if self._on_program:
            # It is the new guest's first request, so no program starts unseen.
            self._follow_programs(self._on_program)

    def _follow_programs(self, on_program: OnProgram) -> Channel:
        channel = self._link.open({"op": "watch"})
        channel.permanent = True

        async def follow() -> None:
            while frame := await channel.receive():
                with contextlib.suppress(wire.BadFrame):
                    on_program(decode(frame[1]))
            on_program(None)

        background(follow())
        return channel

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[bool]:
        """Stop the box's processes during the block. Yields whether it is idle, and so could restart."""
        link = self._link
        channel = link.open({"op": "pause"})
        try:
            answer = await self._receive_in_time(channel)
            if answer is None:
                raise SandlotError("The box could not be paused for a snapshot. End some of its processes.")
            link.may_be_silent = True
            yield answer[1] == b"idle" and link.open_channels == 1
        finally:
            link.may_be_silent = False
            channel.send_frame(wire.EOF)

    async def _kill_all(self) -> None:
        """Kill every command, so that calls which are under way get their results, and not a lost link."""
        for _ in range(100):
            await self._receive_in_time(self._kill_tree(None, "asked"))
            if not self._link.open_channels:
                return
            await asyncio.sleep(0.02)

    async def _receive_in_time(self, channel: Channel) -> tuple[int, bytes] | None:
        why = f"it did not answer for {_REPLY_TIMEOUT:g} s"
        timer = asyncio.get_running_loop().call_later(_REPLY_TIMEOUT, self._link.fail, why)
        try:
            return await channel.receive()
        finally:
            timer.cancel()

    def _kill_tree(self, number: int | str | None, why: str) -> Channel:
        """Kill the command on channel `number`, the "writer" that fills the disk, or with None, all."""
        return self._link.open({"op": "kill", "target": number, "why": why})

    def _kill_writers(self, everyone: bool) -> None:
        """Kill the command that is filling the disk, or every command."""

        async def end() -> None:
            await self._kill_tree(None if everyone else "writer", "disk").receive()

        background(end())


class _GuestConnection(Connection):
    """A TCP connection in the box, carried by a channel."""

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
        self._channel.send_frame(wire.EOF)

    def close(self) -> None:
        self._channel.close()

    def _check(self) -> None:
        if self._channel.outcome is not None:
            raise ConnectionResetError


class GuestProcess(Running):
    """A command that the guest runs."""

    def __init__(self, box: GuestBox, command: Command, *, confirm: bool) -> None:
        self._box = box
        self._command = command
        self._kills_before = box.memory_kills()
        self._channel = box._link.open({"op": "exec", **vars(command), "confirm": confirm})

    @property
    def channel_number(self) -> int:
        """The guest marks all of the command's processes with this."""
        return self._channel.number

    async def read(self) -> Output | Exit:
        if frame := await self._channel.receive():
            return Output("stdout" if frame[0] == wire.DATA else "stderr", frame[1])
        outcome = self._outcome()
        status, why = outcome["status"], outcome.get("stopped_for")
        out_of_memory = self._ran_out_of_memory(outcome)
        end = functools.partial(Exit, status=status, output_cut=outcome.get("cut") is True)
        if code := os_error(outcome):
            return end(start_error=errno.errorcode[code])
        if why == "asked":
            return end(stopped_for=why, short_of_memory=out_of_memory)
        if out_of_memory or why == "memory":
            return end(stopped_for="memory")
        capped = self._box.info.limits["disk"].enforcement == "approximate"
        if why == "disk" or (capped and status in FILE_TOO_LARGE):
            return end(stopped_for="disk")
        return end()

    def on_exit(self, callback: Callable[[], None]) -> None:
        self._channel.on_close = callback

    async def started(self) -> None:
        await self._channel.confirmed()
        if self._channel.outcome is not None:
            self._outcome()

    async def kill(self) -> None:
        await self._box._kill_tree(self._channel.number, "asked").receive()

    async def write(self, data: bytes) -> None:
        await self._channel.send(data)

    async def close_stdin(self) -> None:
        self._channel.send_frame(wire.EOF)

    async def signal(self, name: str) -> None:
        self._channel.send_frame(wire.CONTROL, encode({"signal": name}))

    async def resize(self, rows: int, columns: int) -> None:
        self._channel.send_frame(wire.CONTROL, encode({"size": [rows, columns]}))

    def _outcome(self) -> dict[str, Any]:
        outcome = self._channel.outcome or {}
        status = outcome.get("status")
        if type(status) is int and -128 < status < 256:
            return outcome
        code = os_error(outcome)
        why = os.strerror(code) if code else repr(outcome.get("detail"))[:500]
        if outcome.get("refused") == "user":
            raise users.refusal(self._command.user, outcome.get("detail"))
        if outcome.get("refused") == "cwd":
            raise cwd_error(self._command.cwd, self._box.workdir, why)
        raise SandlotError(f"The box could not start the command: {why}. End some of its processes.")

    def _ran_out_of_memory(self, outcome: Mapping[str, Any]) -> bool:
        """Guess whether this command was the victim of a kill for memory. The kernel only counts those."""
        box, kills = self._box, self._box.memory_kills()
        if kills <= self._kills_before:
            return False

        def large(name: str) -> bool:
            size = outcome.get(name)
            return isinstance(size, int) and size > (box.info.limits["memory"].value or 0) / 4

        killed = outcome["status"] in (KILLED, 128 - KILLED) and not outcome.get("stopped_for")
        # Page faults add up over many small processes, but also over any long script. So they, and a
        # command that hung, only count while no other command has been found to be the victim.
        suspect = kills > box._explained_kills and (large("touched") or bool(outcome.get("stopped_for")))
        if victim := killed or large("peak") or suspect:
            box._explained_kills = kills
        return victim
