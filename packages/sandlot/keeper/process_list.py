"""The processes that a box's commands have started, as its guest finds them in /proc."""

import asyncio
import contextlib
import json
import time
from collections import deque
from typing import Any, NamedTuple, NoReturn

from ..base.errors import SandboxGone, SandlotError, Unsupported
from ..base.loop import uncancelled
from ..base.printable import printable
from ..boxes.interface import Command, Output
from .context import BoxContext

_TIMEOUT = 20.0
_MAX_REPLY = 16 << 20
_MAX_AGE = 10**9


class SystemProcess(NamedTuple):
    """One process, as the box has described it."""

    pid: int
    parent: int
    """0 if that is the guest, which starts commands and adopts what they leave behind."""
    channel: int
    """The link's channel of the command that it descends from, or 0."""
    ticks: int
    started: float
    argv: list[str]


async def scan(context: BoxContext) -> list[SystemProcess]:
    """Return the box's processes, oldest first. A box without a guest has none to show."""
    try:
        reply, now = await _ask(context, {}), time.time()
    except Unsupported:
        return []
    try:
        found = [
            SystemProcess(
                int(each["pid"]),
                int(each["parent"]),
                int(each["channel"]),
                int(each["ticks"]),
                now - min(_MAX_AGE, max(0.0, float(each["age"]))),
                [str(word) for word in each["argv"]],
            )
            for each in json.loads(reply)
        ]
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        raise SandlotError("The box gave a malformed list of its processes.") from None
    return sorted(found, key=lambda each: (each.ticks, each.pid))


async def _ask(context: BoxContext, request: dict[str, Any]) -> bytes:
    helper = await context.start(Command(command="process_list", helper=True, stdin=True), confirm=False)
    reply = bytearray()
    try:
        async with asyncio.timeout(_TIMEOUT):
            await helper.write(json.dumps(request).encode())
            await helper.close_stdin()
            while isinstance(event := await helper.read(), Output):
                reply += event.data
                if len(reply) > _MAX_REPLY:
                    raise SandlotError("The list of the box's processes is too long.")
    except BaseException as error:
        with contextlib.suppress(SandboxGone):
            await uncancelled(context.with_watchdog(helper.kill()))
        if isinstance(error, TimeoutError):
            raise SandlotError(f"The box's processes could not be reached in {_TIMEOUT:g} s.") from None
        raise
    if event.status:
        why = printable(reply[-200:].decode(errors="replace")) or f"status {event.status}"
        raise SandlotError(f"The box's processes could not be reached: {why}.")
    return bytes(reply)


class ChildHandle:
    """Implements `ProcessHandle` for a process that a command started. It can only be signalled or killed."""

    result = None
    refusals: tuple[str, ...] = ()

    def __init__(self, context: BoxContext, process: SystemProcess) -> None:
        self.id = str(process.pid)
        self.unread: deque[Output] = deque()
        self.reader: object = None
        self.skipped = 0
        self._context = context
        self._process = process

    async def signal(self, name: str | None) -> None:
        await _ask(self._context, {"pid": self._process.pid, "ticks": self._process.ticks, "signal": name})

    async def kill(self) -> None:
        await self.signal(None)

    async def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported(
            f"Process {self.id} was started by another process in the box, so it can only be signalled or "
            "killed. To have its input, output and exit code too, start it with "
            "`sandlot exec -d` or box.spawn, without `&`."
        )

    wait_for_output = wait = observe = recent = write = close_stdin = resize = _refuse

    def stop_reading(self) -> None:
        pass

    def release(self) -> None:
        pass

    async def abandon(self) -> None:
        pass
