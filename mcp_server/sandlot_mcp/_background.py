"""The processes that `start_process` starts."""

import asyncio
import contextlib
from collections import deque

from sandlot import AsyncProcess, SandlotError

MAX_UNREAD = 200_000


class BackgroundProcess:
    """A process whose output is buffered as it comes, so that it never blocks. The oldest is dropped."""

    def __init__(self, name: str, command: str, process: AsyncProcess) -> None:
        self.name = name
        self.command = command[:200]
        self.process = process
        self.unread = 0  # In characters.
        self._pieces: deque[str] = deque()
        self._dropped = 0
        self._changed = asyncio.Event()
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(lambda _: self._changed.set())

    @property
    def running(self) -> bool:
        return not self._reading.done()

    async def wait(self, seconds: float, until: str = "") -> None:
        """Wait until the process ends, its unread output contains `until`, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.running and not (until and until in "".join(self._pieces)):
                    self._changed.clear()
                    await self._changed.wait()

    def take(self, maximum: int) -> tuple[str, int]:
        """Remove and return the oldest unread output, and how many characters were dropped before it."""
        text = "".join(self._pieces)
        self._pieces = deque([text[maximum:]])
        self.unread = len(self._pieces[0])
        dropped, self._dropped = self._dropped, 0
        return text[:maximum], dropped

    async def _read(self) -> None:
        # If the box has ended, the next call on it says so.
        with contextlib.suppress(SandlotError):
            async for chunk in self.process:
                self._pieces.append(chunk.text)
                self.unread += len(chunk.text)
                while (excess := self.unread - MAX_UNREAD) > 0:
                    oldest = self._pieces.popleft()
                    if rest := oldest[excess:]:
                        self._pieces.appendleft(rest)
                    self.unread -= len(oldest) - len(rest)
                    self._dropped += len(oldest) - len(rest)
                self._changed.set()
