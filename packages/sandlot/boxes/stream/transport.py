"""The link to a guest, carried by a provider's process: its input in batches, and its output as it comes."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

from ...base.errors import SandlotError
from ...base.loop import background, shielded
from ...base.printable import printable
from ...base.retry import end_tasks, retry
from ...guest import wire
from ...guest.text_frames import TextFramer
from ..interface import Exit, Running
from ..link.channel import Link
from . import loader

# A stream that is silent for three of these is given up.
PING_INTERVAL = 12.0
_MAX_UNSENT = 2 * wire.WINDOW
_CLOSE_TIMEOUT = 5.0


class ProcessTransport(asyncio.WriteTransport):
    """Carries a `Link` as lines of text over a process's stdin and stdout. The guest's code goes first.

    If the process says that it has no Python, the link fails, and the process is left running for a shell.
    """

    def __init__(self, process: Running, link: Link, *, max_write: int) -> None:
        super().__init__()
        self.notes: dict[bytes, int] = {}
        """The guest's latest report of its `pid`, and of memory `kills`."""
        self.first_kills: int | None = None
        self.exit: Exit | None = None
        self.error: SandlotError | None = None
        self.no_python = False
        self.early_write: asyncio.Task[None] | None = None
        """The last write before the greeting. It outlives the link, so that a shell gets it whole."""
        self._early_output = b""
        self._process = process
        self._link = link
        self._max_batch = max_write * 3 // 4 - 4096
        self._framer = TextFramer()
        self._unsent = bytearray()
        self._unsent_notes: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self._stderr = b""
        self._missed_pings = 0
        self._closing = False
        self._writing = background(self._guarded(self._write))
        self._tasks = [self._writing, background(self._guarded(self._read)), background(self._heartbeat())]
        link.connection_made(self)

    @property
    def stderr(self) -> str:
        return printable(self._stderr.decode(errors="replace").strip())

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._unsent += data
        self._has_unsent.set()
        if len(self._unsent) > _MAX_UNSENT:
            self._link.pause_writing()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        pass

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def is_closing(self) -> bool:
        return self._closing

    def abort(self) -> None:
        self._closing = True
        for task in self._tasks:
            task.cancel()

    async def shut_down(self, *, bye: bool = False) -> None:
        """Close the process. With `bye`, the guest first learns to stay for as long as its commands do."""
        if bye and not self._closing:
            self._unsent_notes.append(b"bye")
            self._has_unsent.set()
            await asyncio.wait([self._writing], timeout=_CLOSE_TIMEOUT)
        self.abort()
        await end_tasks(self._tasks)
        if self.early_write:
            self.early_write.cancel()
        with contextlib.suppress(SandlotError, OSError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self._process.close()

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except wire.BadFrame as error:
            self._link.fail(f"its guest sent {error}")
        except Exception as error:
            self.error = error if isinstance(error, SandlotError) else None
            self._link.fail(f"its stream broke ({str(self.error or repr(error)).rstrip('.'):.300})")

    async def _write(self) -> None:
        text = loader.payload()
        while await self._has_unsent.wait():
            part = bytes(self._unsent[: self._max_batch - len(text)])
            del self._unsent[: len(part)]
            if not self._unsent:
                self._has_unsent.clear()
            notes, self._unsent_notes = self._unsent_notes, []
            text += self._framer.encode(part) + b"".join(map(self._framer.encode_note, notes))
            # Safe to repeat, because the guest skips what it has received.
            await retry(functools.partial(self._write_once, text))
            if b"bye" in notes:
                return
            text = b""
            if self._link.congested and len(self._unsent) < _MAX_UNSENT // 2:
                self._link.resume_writing()

    async def _write_once(self, text: bytes) -> None:
        if self._link.greeted.is_set():
            await self._process.write(text)
        else:
            self.early_write = background(self._process.write(text))
            await shielded(self.early_write)

    async def _read(self) -> None:
        while True:
            event = await self._process.read()
            if isinstance(event, Exit):
                self.exit = event
                break
            if not self._link.greeted.is_set():
                self._early_output = self._early_output[-100:] + event.data
                self.no_python = loader.NO_PYTHON.encode() in self._early_output
                if self.no_python:
                    break
            if not event.data:
                # The provider has resumed its stream. The answer shows at once whether a part is missing.
                self._ping()
            if event.stream == "stderr":
                self._stderr = (self._stderr + event.data)[-2000:]
                continue
            for name, number, data in self._framer.decode(event.data):
                self._missed_pings = 0
                if data:
                    self._link.data_received(data)
                elif name in (b"pid", b"kills"):
                    self.notes[name] = number
                    if name == b"kills" and self.first_kills is None:
                        self.first_kills = number
            # A provider's read need not wait while data keeps coming, and other boxes share this thread.
            await asyncio.sleep(0)
        self._link.fail("its guest process ended")

    async def _heartbeat(self) -> None:
        await self._link.greeted.wait()
        while self._missed_pings < 3:
            self._missed_pings += 1
            await asyncio.sleep(PING_INTERVAL)
            if self._link.may_be_silent:
                self._missed_pings = 0
            else:
                # Even while output comes, so that the guest knows that it still has a host.
                self._ping()
        self._link.fail("its guest stopped answering")

    def _ping(self) -> None:
        self._unsent_notes.append(b"ping")
        self._has_unsent.set()
