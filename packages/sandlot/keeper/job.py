"""One command, from its start to its result: the deadline, the output cap, and any live reader."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import deque
from typing import TYPE_CHECKING

from ..base.errors import Conflict, ProviderError, SandboxGone
from ..base.loop import background, log_error, shielded, start_task
from ..boxes.interface import Command, Exit, Output, Running
from ..model.results import Result
from .capture import Capture
from .exit_reason import verdict

if TYPE_CHECKING:
    from .local import LocalKeeper

# Unread output past this holds the command up.
_BACKLOG = 2 << 20
_CHUNK_COST = 128
# Unwritten input past this holds the writer up. It is generous, so that writing a command's whole
# input before reading any of its output does not deadlock.
_INPUT_BACKLOG = 32 << 20
_KILL_TRIES = 3
_BETWEEN_KILLS = 0.25
# What pairs a command's start with its end in the audit.
_refs = itertools.count(1)


class Job:
    def __init__(self, keeper: LocalKeeper, command: Command, max_output: int) -> None:
        self.unread: deque[Output] = deque()
        """Live output. The reader takes it from here in its own thread, so a cancelled wait loses none."""
        self.reader: object = None
        """The thread or task that is reading it."""
        self.result: Result | None = None
        self._keeper = keeper
        self._command = command
        self._capture = Capture(max_output)
        self._running: Running | None = None
        self._task: asyncio.Task[Result] | None = None
        self._began = 0.0
        self._ref: int | None = None
        self._refused_before = 0
        self._timed_out_after: float | None = None
        self._over = False
        self._discarding = False
        self._waiters: list[object] = []
        self._backlog = 0
        self._changed = asyncio.Event()
        self._last_input: asyncio.Task[None] | None = None
        self._unwritten = 0
        self._stdin_closed = False
        self._failure: Exception | None = None
        """An error of a task that works for this command. Its caller gets it in place of a result."""
        self._reading: asyncio.Timeout | None = None

    @property
    def refusals(self) -> tuple[str, ...]:
        if self.result is not None:
            return self.result.refusals
        gate = self._keeper.gate
        return gate.refusals_since(self._refused_before) if gate and gate.refusal_count else ()

    async def run(self, timeout: float | None, stdin: bytes | None) -> Result:
        """Start the command and see it through, with nobody reading live."""
        running = await self._launch(stdin, confirm=False)
        try:
            return await self._pump(running, timeout, live=False)
        except asyncio.CancelledError:
            await self.abandon()
            self._note_end(None, "cancelled")
            raise

    async def start(self, timeout: float | None, stdin: bytes | None) -> None:
        """Start the command, for a live reader."""
        running = await self._launch(stdin, confirm=True)
        running.on_exit(self._on_exit)
        self._task = start_task(self._pump(running, timeout, live=True))
        self._task.add_done_callback(lambda _: self._changed.set())
        try:
            await self._keeper.with_watchdog(running.started())
        except Exception:
            # Reading fails for the same cause, which the caller gets here.
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
            raise

    async def more(self) -> bool:
        """Wait for something in `unread`. False once the command has ended and all has been read."""
        assert self._task is not None
        self._backlog = 0
        self._changed.set()
        while not self.unread:
            if self._task.done():
                self._task.result()
                return False
            await self._wait()
        return True

    async def wait(self, timeout: float | None, waiter: object) -> Result:
        assert self._task is not None
        self._waiters.append(waiter)
        self._changed.set()
        timer = self._deadline(timeout)
        try:
            return await shielded(self._task)
        except asyncio.CancelledError:
            await self.abandon()
            raise
        finally:
            self._waiters.remove(waiter)
            if timer:
                timer.cancel()

    async def outcome(self) -> Result:
        """The result, for an onlooker: this neither ends live reading nor, if cancelled, the command."""
        assert self._task is not None
        return await shielded(self._task)

    def leave(self) -> None:
        """From any thread: the reader has stopped, so `wait` should not hold the command up for it."""
        self.reader = None
        if self._task is not None and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._changed.set)

    async def kill(self) -> None:
        if self._running is None:
            return
        for tries_left in reversed(range(_KILL_TRIES)):
            try:
                await self._keeper.with_watchdog(self._running.kill())
                break
            except (ProviderError, OSError):
                if not tries_left:
                    raise
            await asyncio.sleep(_BETWEEN_KILLS)
        self._on_exit()

    async def abandon(self) -> None:
        """Kill the command for a caller that is leaving, and has no use for an error."""
        with contextlib.suppress(SandboxGone):
            await self.kill()

    async def write(self, data: bytes) -> None:
        self._keeper.require("stdin", "can't give input to a command that is running. Use run(stdin=...).")
        if self._stdin_closed:
            raise Conflict("This process's stdin has been closed, so nothing more can be written to it.")
        if self._failure is not None:
            raise self._failure
        if self.result is not None:
            raise BrokenPipeError(f"The process has ended, with exit code {self.result.exit_code}.")
        while self._unwritten > _INPUT_BACKLOG:
            await self._wait()
        self._queue_input(data)

    async def close_stdin(self) -> None:
        if not self._stdin_closed:
            # A terminal's end of input is a keystroke, which may be typed again.
            self._stdin_closed = self._command.pty is None
            self._queue_input(None)

    async def signal(self, name: str) -> None:
        assert self._running is not None
        self._keeper.check()
        await self._running.signal(name)

    async def resize(self, rows: int, columns: int) -> None:
        assert self._running is not None
        self._keeper.check()
        if self._command.pty is None:
            raise Conflict("This process has no terminal to resize. Spawn it with pty=True.")
        await self._running.resize(rows, columns)

    async def _launch(self, stdin: bytes | None, *, confirm: bool) -> Running:
        self._began, at = time.monotonic(), time.time()
        self._refused_before = self._keeper.gate.refusal_count if self._keeper.gate else 0
        self._running = await self._keeper.start(self._command, confirm=confirm)
        # Once the request is on its way, so that the box works while this is written down.
        self._ref, command = next(_refs), self._command
        self._keeper.event("command", at=at, ref=self._ref, command=command.command, cwd=command.cwd)
        if stdin:
            self._queue_input(stdin)
            await self.close_stdin()
        return self._running

    def _note_end(self, code: int | None, reason: str, complaint: str = "") -> None:
        ref, self._ref = self._ref, None
        if ref is not None:
            duration = self.result.duration if self.result else time.monotonic() - self._began
            self._keeper.event(
                "exit",
                of=ref,
                exit_code=code,
                reason=reason,
                duration=duration,
                output=complaint or self._said(),
            )

    def _said(self) -> str:
        """The output, less any stream that isn't text, such as the one with a lasting shell's variables."""
        result, capture = self.result, self._capture
        both = result.output if result else capture.finish()
        if "\0" not in both:
            return both
        return "".join(text for text in (capture.text("stdout"), capture.text("stderr")) if "\0" not in text)

    def _on_exit(self) -> None:
        # What is left to read is bounded now, so the result needn't wait for a reader.
        self._over = True
        self._changed.set()

    def _queue_input(self, data: bytes | None) -> None:
        running, before, size = self._running, self._last_input, len(data or b"")
        assert running is not None

        async def send() -> None:
            try:
                if before:
                    await before
                if self._failure is None:
                    await (running.close_stdin() if data is None else running.write(data))
            except (BrokenPipeError, ConnectionResetError, SandboxGone):
                # The command has stopped reading, or the box has ended. Reading its output tells which.
                pass
            except Exception as error:
                self._fail(error)
            finally:
                self._unwritten -= size
                self._changed.set()

        self._unwritten += size
        self._last_input = background(send())

    def _deadline(self, timeout: float | None) -> asyncio.TimerHandle | None:
        async def expire() -> None:
            self._timed_out_after = timeout
            try:
                await self.kill()
            except SandboxGone:
                return
            except Exception as error:
                error.add_note(f"The command timed out after {timeout:g} s, and could not be stopped.")
                self._fail(error)
                return
            # The kill was acknowledged, so the exit is due. A guest that withholds it is broken.
            await self._keeper.with_watchdog(self._ended())

        if timeout is None:
            return None
        return asyncio.get_running_loop().call_later(timeout, lambda: background(expire()))

    async def _ended(self) -> None:
        while self._reading is not None:
            await self._wait()

    def _fail(self, error: Exception) -> None:
        if self.result is not None or self._failure is not None:
            log_error(error)
            return
        self._failure = error
        if self._reading is not None and not self._reading.expired():
            self._reading.reschedule(0)

    async def _read_all(self, running: Running, *, live: bool) -> Exit:
        """Take the command's output, up to its exit or to a failure of one of its tasks."""
        try:
            async with asyncio.timeout(None) as self._reading:
                while not self._failure and not isinstance(event := await running.read(), Exit):
                    self._capture.add(*event)
                    if live:
                        await self._offer(event)
                if self._unwritten:
                    # A quick command may have ended before its input was even tried.
                    await asyncio.sleep(0)
        except TimeoutError:
            if self._failure is None:
                raise
        finally:
            self._reading = None
            self._changed.set()
        if self._failure is not None:
            if self._timed_out_after is None:
                # It must not go on unseen, with a part of its input.
                await self.abandon()
            raise self._failure
        assert isinstance(event, Exit)
        return event

    async def _pump(self, running: Running, timeout: float | None, *, live: bool) -> Result:
        timer = self._deadline(timeout)
        try:
            event = await self._read_all(running, live=live)
        except SandboxGone:
            self._note_end(None, "unfinished")
            raise
        except Exception as error:
            self._note_end(None, "unfinished" if self._failure else "not started", str(error))
            raise
        finally:
            if timer:
                timer.cancel()
        code, reason, explanation = verdict(event, self._keeper.box.info, self._timed_out_after)
        capture = self._capture
        self.result = Result(
            exit_code=code,
            reason=reason,
            explanation=explanation,
            refusals=self.refusals,
            stdout=capture.text("stdout"),
            stderr=capture.text("stderr"),
            output=capture.finish(),
            stdout_bytes=capture.data("stdout"),
            stderr_bytes=capture.data("stderr"),
            truncated=capture.truncated or event.output_cut,
            duration=time.monotonic() - self._began,
        )
        self._changed.set()
        self._note_end(code, reason)
        return self.result

    async def _offer(self, output: Output) -> None:
        while self._backlog > _BACKLOG and not self._over:
            if self._waiters and (self.reader is None or self.reader in self._waiters):
                # Whoever would read this is waiting for the end instead.
                self.unread.clear()
                self._backlog = 0
                self._discarding = True
            else:
                await self._wait()
        if self._discarding:
            return
        self._backlog += len(output.data) + _CHUNK_COST
        self.unread.append(output)
        self._changed.set()

    async def _wait(self) -> None:
        self._keeper.check()
        self._changed.clear()
        with self._keeper.waking(self._changed):
            await self._changed.wait()
