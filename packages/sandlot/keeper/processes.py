"""The table of a box's commands, through which any handle can list, follow and end them."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from ..base.errors import InvalidArgument
from ..base.loop import background, soon
from ..boxes.interface import Command, Output, Running
from ..model.results import Result
from .context import BoxContext
from .history import OutputHistory
from .interface import SpawnOptions, new_key
from .job import Job

MAX_ENDED = 32
_ENDED_SECONDS = 24 * 3600
# How long a process waits for a follower that is behind. One that takes longer misses output.
_FOLLOWER_GRACE = 1.0


class ProcessTable:
    """A box's running commands, and the last spawned ones that have ended."""

    def __init__(self, context: BoxContext, revoke: Callable[[str], Awaitable[None]]) -> None:
        self._context = context
        self._revoke = revoke
        self._jobs: dict[str, ListedJob] = {}
        self._postponed: set[str] = set()
        """The grants whose blocks have ended, and that processes still hold."""

    def job(self, command: Command, max_output: int) -> "ListedJob":
        return ListedJob(self._context, command, max_output, self)

    async def list(self) -> list[dict[str, Any]]:
        self._context.check()
        self._drop_old()
        return [job.describe() for job in self._jobs.values()]

    async def follow(self, process_id: str) -> "Follower":
        """Return a new reader of the process whose id is, or starts with, `process_id`."""
        self._context.check()
        self._drop_old()
        found = [job for job in self._jobs.values() if job.id.startswith(process_id)]
        if len(found) > 1:
            ids = ", ".join(job.id for job in found)
            raise InvalidArgument(f"{process_id!r} is the start of several processes' ids: {ids}.")
        if not found:
            raise ProcessLookupError(
                f"The box {self._context.box.id} has no process {process_id!r:.80}. It may have ended "
                "long ago, or before the box was restarted."
            )
        return Follower(found[0])

    def postpone_revoking(self, grant: str) -> bool:
        """If a running process holds `grant`, return True, and revoke it when the last such process ends."""
        held = any(job.options.grant == grant and job.ended_at is None for job in self._jobs.values())
        (self._postponed.add if held else self._postponed.discard)(grant)
        return held

    def add(self, job: "ListedJob") -> None:
        self._jobs[job.id] = job

    def on_end(self, job: "ListedJob", *, stays: bool) -> None:
        if stays:
            self._drop_old()
        else:
            self._jobs.pop(job.id, None)
        if job.options.grant in self._postponed:
            background(self._revoke_unless_ended(job.options.grant))

    async def _revoke_unless_ended(self, grant: str) -> None:
        if not self._context.end_state.ended:
            await self._revoke(grant)

    def _drop_old(self) -> None:
        ended = [(job.unattended, job.ended_at, job.id) for job in self._jobs.values() if job.ended_at]
        # Those whose end nobody saw are the last to go: they are the ones that people come to look for.
        for rank, (_, ended_at, key) in enumerate(sorted(ended, reverse=True)):
            if rank >= MAX_ENDED or ended_at < time.time() - _ENDED_SECONDS:
                del self._jobs[key]


class ListedJob(Job):
    """A `Job` that is in its box's table, and keeps its recent output for followers."""

    def __init__(self, context: BoxContext, command: Command, max_output: int, table: ProcessTable) -> None:
        super().__init__(context, command, max_output)
        self.id = new_key()
        self.options = SpawnOptions()
        self.history = OutputHistory()
        self.followers: set[Follower] = set()
        self.ended_at: float | None = None
        self.unattended = False
        """Whether its `Process` had been dropped, or that program had exited, when it ended."""
        self._table = table
        self._spawned = False
        self._began = time.time()
        self._error: BaseException | None = None

    def describe(self) -> dict[str, Any]:
        """Return the fields of its `ProcessRecord`."""
        running = self.ended_at is None
        return {
            "id": self.id,
            "command": self._command.command,
            "labels": self.options.labels,
            "started": self._began,
            "running": running,
            "exit_code": self.result and self.result.exit_code,
            "pty": self._command.pty is not None,
            "has_reader": running and (self.reader is not None or bool(self.followers)),
        }

    async def spawn(self, timeout: float | None, options: SpawnOptions) -> None:
        self.options, self._spawned = options, True
        try:
            await self.start(timeout, None)
        except Exception:
            self._spawned = False
            self._table.on_end(self, stays=False)
            raise

    async def recent(self) -> list[Output]:
        return self.history.since(0)

    async def wait_past(self, position: int) -> bool:
        """Wait until there is output after `position`. Returns False if the command has ended without any."""
        while self.history.end <= position:
            if self.ended_at is not None:
                await self.observe()
                return False
            await self._wait_for_change()
        return True

    async def observe(self) -> Result:
        while self.ended_at is None:
            await self._wait_for_change()
        if self._error is not None:
            raise self._error
        assert self.result is not None
        return self.result

    async def observe_for(self, timeout: float | None) -> Result:
        """Wait for the result, and kill the command after `timeout`. A cancellation leaves it running."""
        timer = self._start_timer(timeout)
        try:
            return await self.observe()
        finally:
            if timer:
                timer.cancel()

    def wake(self) -> None:
        self._changed.set()

    async def _launch(self, stdin: bytes | None, *, confirm: bool) -> Running:
        running = await super()._launch(stdin, confirm=confirm)
        self._table.add(self)
        return running

    async def _collect(self, running: Running, timeout: float | None, *, live: bool) -> Result:
        try:
            return await super()._collect(running, timeout, live=live)
        except asyncio.CancelledError:
            self._error = ProcessLookupError("The command was killed, since its caller was cancelled.")
            raise
        except Exception as error:
            self._error = error
            raise
        finally:
            self.ended_at, self.unattended = time.time(), self._released
            self._changed.set()
            self._table.on_end(self, stays=self._spawned)

    async def _on_output(self, output: Output, *, live: bool) -> None:
        self.history.add(output)
        self._changed.set()
        if self._followers_behind():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FOLLOWER_GRACE):
                    while self._followers_behind():
                        await self._wait_for_change()
        self.history.trim()
        await super()._on_output(output, live=live)

    def _followers_behind(self) -> bool:
        """Whether trimming would cost a follower output. One that has missed some already doesn't count."""
        return any(self.history.start <= each.position < self.history.excess_end for each in self.followers)


class Follower:
    """Implements `ProcessHandle` for one more reader of a command. Leaving never kills the command."""

    def __init__(self, job: ListedJob) -> None:
        self.id = job.id
        self.unread: deque[Output] = deque()
        self.reader: object = None
        self.position = 0
        self.skipped = 0
        self._job = job
        self.kill, self.signal, self.resize = job.kill, job.signal, job.resize
        self.write, self.close_stdin = job.write, job.close_stdin
        self.observe, self.recent = job.observe, job.recent

    @property
    def result(self) -> Result | None:
        return self._job.result

    @property
    def refusals(self) -> tuple[str, ...]:
        return self._job.refusals

    async def wait_for_output(self) -> bool:
        job = self._job
        if self.reader is not None:
            job.followers.add(self)
        if not self.unread and await job.wait_past(self.position):
            self.skipped += max(0, job.history.start - self.position)
            self.unread += job.history.since(self.position)
            self.position = job.history.end
            job.wake()
        return bool(self.unread)

    async def wait(self, timeout: float | None, waiter: object) -> Result:
        return await self._job.observe_for(timeout)

    def stop_reading(self) -> None:
        self.reader = None
        soon(self.release)

    def release(self) -> None:
        self._job.followers.discard(self)
        self._job.wake()

    async def abandon(self) -> None:
        self.release()
