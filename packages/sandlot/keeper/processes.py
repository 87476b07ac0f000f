"""The table of a box's commands, through which any handle can list, follow and end them."""

import asyncio
import contextlib
import copy
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..base.errors import SandboxGone, SandlotError
from ..base.loop import background, in_thread, soon
from ..boxes.interface import Command, Output, Running
from ..boxes.link.guest_box import GuestProcess
from ..model.results import Result
from . import process_list, stored_processes
from .context import BoxContext
from .history import OutputHistory
from .interface import ProcessHandle, SpawnOptions, new_process_id
from .job import Job
from .stored_processes import StoredProcess

MAX_ENDED = 32
_MAX_ENDED_BYTES = 48 << 20
_KILLED_EXIT_CODE = 137
# Running commands are stored this long after they write, or later, to stay under these bytes a second.
_STORE_DELAY, _STORE_RATE = 1.0, 256 << 10
_END_NOT_STORED = (
    "The command's end was not stored, because its keeper died or the disk was full. "
    "Its last output may be missing."
)
# How long a process waits for a follower that is behind. One that takes longer misses output.
_FOLLOWER_GRACE = 1.0


class ProcessTable:
    """A box's running commands, and the last spawned ones that have ended. A kept box stores spawned ones."""

    def __init__(self, context: BoxContext, revoke: Callable[[str], Awaitable[None]]) -> None:
        self._context = context
        self._revoke = revoke
        self._jobs: dict[str, ListedJob] = {}
        self._postponed: set[str] = set()
        """The grants whose blocks have ended, and that processes still hold."""
        self._stored: dict[str, object] | None = None
        """The `version` of each command on disk. None until they have been read."""
        self._store_is_due = False
        self._storing = asyncio.Lock()

    def job(self, command: Command, max_output: int | None) -> "ListedJob":
        return ListedJob(self._context, command, max_output, self)

    async def list(self, children: bool) -> list[dict[str, Any]]:
        """Describe the commands and what they have left in the background, and with `children` all others."""
        began = time.time()
        try:
            found = await process_list.scan(self._context)
        except SandboxGone:
            raise
        except SandlotError as error:
            logging.getLogger("sandlot").warning("Only commands are listed. %s", error)
            found = []
        await self._restore()
        records = {job.id: job.describe() for job in self._jobs.values()}
        by_channel = {job.channel: job.id for job in self._jobs.values()}
        commands = self._commands_by_pid(found, began)
        for each in found:
            if each.pid in commands:
                record = records[commands[each.pid]]
                record["pid"] = each.pid if record["running"] else None
            elif children or not each.parent:
                parent = commands.get(each.parent, str(each.parent)) if each.parent else None
                records[str(each.pid)] = {
                    "id": str(each.pid),
                    "pid": each.pid,
                    "parent": parent or by_channel.get(each.channel),
                    "command": each.argv,
                    "started": each.started,
                }
        return [*records.values()]

    async def follow(self, process_id: str, tail: int | None) -> ProcessHandle:
        """Return a new handle on the process with that id or PID."""
        self._context.check()
        await self._restore()
        if process_id not in self._jobs and process_id.isdigit():
            began, found = time.time(), await process_list.scan(self._context)
            commands = self._commands_by_pid(found, began)
            if process := next((each for each in found if str(each.pid) == process_id), None):
                if process.pid not in commands:
                    return process_list.ChildHandle(self._context, process)
                process_id = commands[process.pid]
        if process_id not in self._jobs:
            raise ProcessLookupError(
                f"The box {self._context.box.id} has no process {process_id!r:.80}. It may be too old."
            )
        return Follower(self._jobs[process_id], tail)

    def granted_work(self) -> int | None:
        """Measure the work of the processes that hold a grant, which a stop would take from them for good.

        Returns the bytes that those with a terminal have written, since they may only be waiting for a user,
        or None if there is one without.
        """
        holders = [job for job in self._jobs.values() if job.options.grant and job.ended_at is None]
        return sum(job.history.end for job in holders) if all(job.has_pty for job in holders) else None

    def postpone_revoking(self, grant: str) -> bool:
        """If a running process holds `grant`, return True, and revoke it when the last such process ends."""
        held = any(job.options.grant == grant and job.ended_at is None for job in self._jobs.values())
        (self._postponed.add if held else self._postponed.discard)(grant)
        return held

    def add(self, job: "ListedJob") -> None:
        self._jobs[job.id] = job
        self.on_progress(job)

    def on_progress(self, job: "ListedJob") -> None:
        """Store a running command soon, since a killed keeper or a full disk would leave no later chance."""
        if job.spawned and self._context.spec.keep and not self._store_is_due:
            running = [each.history for each in self._jobs.values() if each.spawned and not each.ended_at]
            delay = _STORE_DELAY + sum(each.end - each.start for each in running) / _STORE_RATE
            asyncio.get_running_loop().call_later(delay, self._on_store_due)
            self._store_is_due = True

    def _on_store_due(self) -> None:
        self._store_is_due = False
        background(self._store())

    def on_end(self, job: "ListedJob", *, stays: bool) -> None:
        if stays:
            self._drop_old()
            if self._context.spec.keep:
                background(self._store())
        else:
            self._jobs.pop(job.id, None)
        if job.options.grant in self._postponed:
            background(self._revoke_unless_ended(job.options.grant))

    async def store_at_stop(self) -> None:
        """Store the commands of a kept box that has just stopped, with those that the stop has killed."""
        for job in [job for job in self._jobs.values() if job.spawned and job.result is None]:
            self._jobs[job.id] = RestoredJob(self._context, job.to_stored(), self)
        await self._store(at_stop=True)

    async def wait_until_stored(self) -> None:
        """Wait for a write under way, which could outlast the files of a box that is being destroyed."""
        async with self._storing:
            pass

    async def _restore(self) -> None:
        """Add the commands of the box's earlier keepers, when they are first needed, and drop old ones."""
        if self._stored is None and self._context.spec.keep:
            found = await in_thread(lambda: stored_processes.load(self._context.box.id))
            if self._stored is None:
                restored = {each.id: RestoredJob(self._context, each, self) for each in found}
                self._stored = {key: job.version for key, job in restored.items()}
                self._jobs = {**restored, **self._jobs}
        self._drop_old()

    async def _store(self, *, at_stop: bool = False) -> None:
        async with self._storing:
            if not self._jobs or (self._context.end_state.ended and not at_stop):
                return
            await self._restore()
            wanted: dict[str, object] = {job.id: job.version for job in self._jobs.values() if job.spawned}
            stored = self._stored or {}
            changed = [self._jobs[key].to_stored() for key in wanted if wanted[key] != stored.get(key)]
            box_id, masker = self._context.box.id, self._context.audit.masker()
            if await in_thread(lambda: stored_processes.update(box_id, changed, wanted, masker)):
                self._stored = wanted

    async def _revoke_unless_ended(self, grant: str) -> None:
        if not self._context.end_state.ended:
            await self._revoke(grant)

    def _commands_by_pid(self, found: Sequence[process_list.SystemProcess], at: float) -> dict[int, str]:
        """Return the id of each command that was running `at` that time, by the PID of its oldest process."""
        running = {job.channel: job.id for job in self._jobs.values() if (job.ended_at or at) >= at}
        return {
            each.pid: running.pop(each.channel)
            for each in found
            if not each.parent and each.channel in running
        }

    def _drop_old(self) -> None:
        ended = [(job.detached, job.ended_at, job.id) for job in self._jobs.values() if job.ended_at]
        size = 0
        # Those whose end nobody saw are the last to go: they are the ones that people come to look for.
        for rank, (*_, key) in enumerate(sorted(ended, reverse=True)):
            size += self._jobs[key].size
            if rank >= MAX_ENDED or size > _MAX_ENDED_BYTES:
                del self._jobs[key]


class ListedJob(Job):
    """A `Job` that is in its box's table, and keeps its recent output for followers."""

    def __init__(
        self, context: BoxContext, command: Command, max_output: int | None, table: ProcessTable
    ) -> None:
        super().__init__(context, command, max_output)
        self.id = new_process_id()
        self.options = SpawnOptions()
        self.history = OutputHistory()
        self.followers: set[Follower] = set()
        self.ended_at: float | None = None
        self.has_pty = command.pty is not None
        self.channel: int | None = None
        self.spawned = False
        self._attended = False
        self._table = table
        self._began = time.time()
        self._error: BaseException | None = None

    @property
    def detached(self) -> bool:
        """Whether whoever spawned it has never read it or waited for it, or left before its end."""
        return self.spawned and not self._attended

    @property
    def version(self) -> tuple[object, ...]:
        """Changes whenever the command must be stored again."""
        return self.ended_at, self.history.end, self.detached

    @property
    def size(self) -> int:
        """About how many bytes of output it holds. A result has the output three times."""
        captured = len(self.result.stdout_bytes) + len(self.result.stderr_bytes) if self.result else 0
        return 3 * captured + self.history.end - self.history.start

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
            "pty": self.has_pty,
            "detached": self.detached,
            "has_reader": running and (self.reader is not None or bool(self.followers)),
        }

    def to_stored(self) -> StoredProcess:
        """Return what outlasts the keeper."""
        ended, result, command = self.ended_at or time.time(), self.result, self._command.command
        # The copy stays as it is, whatever output is still on its way.
        history = copy.deepcopy(self.history)
        error = ""
        if self.ended_at is None and not self._context.end_state.ended:
            result, error = None, _END_NOT_STORED
        elif result is None and self._error and not isinstance(self._error, SandboxGone):
            error = str(self._error) or repr(self._error)
        elif result is None:
            why = self._context.end_state.reason or "it failed"
            result = stored_processes.result_from(
                history,
                self._max_output,
                exit_code=_KILLED_EXIT_CODE,
                reason="signal",
                explanation=f"The command was killed when its box stopped: {why}.",
                refusals=self.refusals,
                duration=ended - self._began,
            )
        return StoredProcess(
            id=self.id,
            command=command if isinstance(command, str) else [*command],
            labels=dict(self.options.labels),
            started=self._began,
            ended=ended,
            pty=self.has_pty,
            detached=self.detached or self.ended_at is None,
            max_output=self._max_output,
            history=history,
            result=result,
            error=error,
        )

    async def spawn(self, timeout: float | None, options: SpawnOptions) -> None:
        self.options, self.spawned = options, True
        try:
            await self.start(timeout, None)
        except Exception:
            self.spawned = False
            self._table.on_end(self, stays=False)
            raise

    async def wait_for_output(self) -> bool:
        self._attended = True
        return await super().wait_for_output()

    async def wait(self, timeout: float | None, waiter: object) -> Result:
        self._attended = True
        return await super().wait(timeout, waiter)

    def release(self) -> None:
        self._attended &= self.ended_at is not None
        super().release()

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
        self.channel = running.channel_number if isinstance(running, GuestProcess) else None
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
            self.ended_at = time.time()
            self._changed.set()
            self._table.on_end(self, stays=self.spawned)

    async def _on_output(self, output: Output, *, live: bool) -> None:
        self.history.add(output)
        self._table.on_progress(self)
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


class RestoredJob(ListedJob):
    """A command that ended before this keeper began, or with its box."""

    def __init__(self, context: BoxContext, stored: StoredProcess, table: ProcessTable) -> None:
        super().__init__(context, Command(command=stored.command, stdin=True), stored.max_output, table)
        self.id, self.options, self.has_pty = stored.id, SpawnOptions(stored.labels), stored.pty
        self.history, self.result = stored.history, stored.result
        self._began, self.ended_at = stored.started, stored.ended
        self.spawned, self._attended = True, not stored.detached
        self._error = self._failure = SandlotError(stored.error) if stored.error else None

    async def _ignore(self, *_: object, **__: object) -> None:
        pass

    close_stdin = signal = resize = _ignore


class Follower:
    """Implements `ProcessHandle` for one more reader of a command. Leaving never kills the command."""

    def __init__(self, job: ListedJob, tail: int | None) -> None:
        self.id = job.id
        self.unread: deque[Output] = deque()
        self.reader: object = None
        self._origin = 0 if tail is None else job.history.start_of_lines(tail)
        self.position = max(self._origin, job.history.start)
        self.skipped = self.position - self._origin
        self._job = job
        self.kill, self.signal, self.resize = job.kill, job.signal, job.resize
        self.write, self.close_stdin = job.write, job.close_stdin
        self.observe = job.observe

    @property
    def result(self) -> Result | None:
        return self._job.result

    @property
    def refusals(self) -> tuple[str, ...]:
        return self._job.refusals

    async def recent(self) -> list[Output]:
        return self._job.history.since(self._origin)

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
