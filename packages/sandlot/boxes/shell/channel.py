"""The host's end of the stream to the shell. The shell lives in the box, so nothing it sends is trusted."""

import asyncio
import base64
import binascii
import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path

from ...base.errors import SandlotError
from ...base.loop import background, shielded
from ..interface import Exit, Running

# A shell reads a line a byte at a time, so longer code goes as a request's data.
_MAX_INLINE = 6000
MAX_REPLY = 64 << 20
_REPLY_TIMEOUT = 120.0
_MAX_LINE = 8192
_LINE = re.compile(rb"(\d{1,9}) ([a-z]{1,10})(?: (.*))?")

Reply = dict[bytes, list[bytes]]
"""The text of each line of a reply, by the line's kind."""


class ChannelLost(Exception):
    """The stream has ended."""


def quoted(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"


def inline(text: str) -> str | None:
    """`text` as one word on one line of ASCII, which any stream carries, if it is short and plain enough."""
    if len(text) > _MAX_INLINE or not text.isascii() or not text.replace("\n", "").isprintable():
        return None
    return quoted(text).replace("\n", "'\"$_s_newline\"'")


def decoded(text: bytes) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except binascii.Error:
        raise ValueError("output that is not base64") from None


@functools.cache
def script(name: str) -> str:
    """The code of `common.sh` and `NAME.sh`, without comments or indentation."""
    here = Path(__file__).parent
    lines = "".join((here / f"{part}.sh").read_text() for part in ("common", name)).splitlines()
    return "".join(f"{line.strip()}\n" for line in lines if line and not line.lstrip().startswith("#"))


class ShellChannel:
    """Sends requests to `server.sh` one at a time, so that `head` can't read past a request's data."""

    def __init__(self, process: Running, *, max_write: int, on_lost: Callable[[], None]) -> None:
        self._process = process
        self.loss_reason = ""
        self.was_killed = self.may_be_silent = False
        self.listeners: dict[int, Callable[[bytes, bytes], None]] = {}
        """By command number: a callback for each line's kind and text. It may raise `ValueError`."""
        self._max_write = max_write
        self._on_lost = on_lost
        self._lock = asyncio.Lock()
        self._reply: Reply = {}
        self._reply_budget = 0
        self._answered = asyncio.Event()
        self._sending: asyncio.Task[None] | None = None
        self._reading = background(self._read())

    async def request(self, code: str, data: bytes | None = None, *, in_child: bool = False) -> Reply:
        """Run a line of ASCII in the server, or in a child shell. If cancelled, it still runs to its end."""
        sign = "+" * in_child
        if data is None:
            return await self.send(f"{sign}{code}\n".encode())
        text = b"#" + base64.b64encode(data) + b"\n"
        return await self.send(f"{sign}_s_recv {len(text)} && {code}\n".encode() + text)

    async def send(self, text: bytes) -> Reply:
        await self._lock.acquire()
        exchange = background(self._exchange(text))
        exchange.add_done_callback(lambda _: self._lock.release())
        return await shielded(exchange)

    def fail(self, why: str) -> None:
        if not self.loss_reason:
            self.loss_reason = why
            self._answered.set()
            for task in filter(None, (self._reading, self._sending)):
                task.cancel()
            self._on_lost()

    async def close(self, why: str) -> None:
        self.fail(why)
        await asyncio.wait([self._reading])
        with contextlib.suppress(SandlotError, OSError, TimeoutError):
            async with asyncio.timeout(5):
                await self._process.close()

    async def _exchange(self, text: bytes) -> Reply:
        if not self.loss_reason:
            self._reply, self._reply_budget = {}, MAX_REPLY
            self._answered.clear()
            self._sending = background(self._write(text))
            await self._wait_for_reply()
            await asyncio.wait([self._sending])
        if self.loss_reason:
            raise ChannelLost
        return self._reply

    async def _wait_for_reply(self) -> None:
        while not self._answered.is_set():
            was_paused = self.may_be_silent
            try:
                async with asyncio.timeout(_REPLY_TIMEOUT):
                    await self._answered.wait()
            except TimeoutError:
                if not was_paused and not self.may_be_silent:
                    self.fail("its shell stopped answering")

    async def _write(self, text: bytes) -> None:
        try:
            # Never repeated, since the shell could not tell a repeat from a new request.
            for start in range(0, len(text), self._max_write):
                await self._process.write(text[start : start + self._max_write])
        except Exception as error:
            self.fail(f"its stream broke ({str(error).rstrip('.'):.300})")

    async def _read(self) -> None:
        rest = b""
        try:
            while True:
                event = await self._process.read()
                if isinstance(event, Exit):
                    break
                if not event.data:
                    return self.fail("a part of its stream may be missing")
                if event.stream == "stdout":
                    *lines, rest = (rest + event.data).split(b"\n")
                    for line in lines:
                        self._dispatch(line)
                    if len(rest) > _MAX_LINE:
                        raise ValueError("an endless line")
                await asyncio.sleep(0)
        except ValueError as error:
            return self.fail(f"its shell sent {error}")
        except Exception as error:
            return self.fail(f"its stream broke ({str(error).rstrip('.'):.300})")
        self.was_killed = True
        return self.fail("its shell ended")

    def _dispatch(self, line: bytes) -> None:
        if not (found := _LINE.fullmatch(line)):
            return
        number, kind, text = int(found[1]), found[2], found[3] or b""
        if number:
            if listener := self.listeners.get(number):
                listener(kind, text)
        elif kind == b"done":
            self._answered.set()
        else:
            self._reply_budget -= len(line) + 64
            if self._reply_budget < 0:
                raise ValueError("an endless answer")
            self._reply.setdefault(kind, []).append(text)
