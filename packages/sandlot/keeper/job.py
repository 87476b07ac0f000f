"""One command, from its start to its result: its timeout, its input, and its captured and live output."""

import asyncio
import contextlib
import errno
import itertools
import os
import time
from collections import deque

from ..base import signals
from ..base.errors import Conflict, ProviderError, SandboxGone, TooLarge
from ..base.loop import background, log_error, shielded, start_task
from ..base.sizes import format_size
from ..boxes.interface import Box, Command, Exit, Output, Running
from ..model.info import Info
from ..model.results import Reason, Result
from ..model.spec import LimitName
from .capture import Capture
from .context import BoxContext
from .hints import hint_for

# More unread output than this blocks a command or a cell.
MAX_UNREAD = 2 << 20
CHUNK_OVERHEAD = 128
# More unwritten input than this blocks the writer. It is generous, so that writing a command's whole
# input before reading any of its output does not deadlock.
_MAX_UNWRITTEN = 32 << 20
# Output is held in the host's memory, several times over, and a box can write without end.
_MAX_WHOLE_OUTPUT = 256 << 20
_KILL_TRIES = 3
_KILL_RETRY_DELAY = 0.25
_TIMEOUT_EXIT_CODE = 124
_USE_LESS = "Work on less data at a time or with fewer processes"
# These pair a command's start with its exit in the audit log.
_audit_refs = itertools.count(1)


class Job:
    """Runs one command in a box. `JobHandle` describes the public methods."""

    def __init__(self, context: BoxContext, command: Command, max_output: int | None) -> None:
        self.unread: deque[Output] = deque()
        self.reader: object = None
        self.result: Result | None = None
        self.skipped = 0
        self._context = context
        self._command = command
        self._whole = max_output is None
        self._max_output = _MAX_WHOLE_OUTPUT if max_output is None else max_output
        self._capture = Capture(self._max_output)
        self.running: Running | None = None
        self._task: asyncio.Task[Result] | None = None
        self._started_at = 0.0
        self._audit_ref: int | None = None
        self._first_refusal = 0
        self._timed_out_after: float | None = None
        self._exited = False
        self._discarding = False
        self._waiters: list[object] = []
        self._backlog = 0
        self._changed = asyncio.Event()
        self._last_input: asyncio.Task[None] | None = None
        self._unwritten = 0
        self._stdin_closed = False
        self._failure: Exception | None = None
        """An error from one of this command's background tasks, which is raised in place of a result."""
        self._reading: asyncio.Timeout | None = None

    @property
    def refusals(self) -> tuple[str, ...]:
        if self.result is not None:
            return self.result.refusals
        return self._context.refusals_since(self._first_refusal)

    async def run(self, timeout: float | None, stdin: bytes | None) -> Result:
        running = await self._launch(stdin, confirm=False)
        try:
            return await self._collect(running, timeout, live=False)
        except asyncio.CancelledError:
            await self.abandon()
            self._record_exit(None, "cancelled")
            raise

    async def start(self, timeout: float | None, stdin: bytes | None) -> None:
        running = await self._launch(stdin, confirm=True)
        running.on_exit(self._on_exit)
        self._task = start_task(self._collect(running, timeout, live=True))
        self._task.add_done_callback(lambda _: self._changed.set())
        # `running` may be kept for longer than this job's output should be.
        self._task.add_done_callback(lambda _: running.on_exit(lambda: None))
        try:
            await self._context.with_watchdog(running.started())
        except Exception:
            # Reading fails for the same cause, which the caller gets here.
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
            raise

    async def wait_for_output(self) -> bool:
        assert self._task is not None
        self._backlog = 0
        self._changed.set()
        while not self.unread:
            if self._task.done():
                self._task.result()
                return False
            await self._wait_for_change()
        return True

    async def wait(self, timeout: float | None, waiter: object) -> Result:
        assert self._task is not None
        self._waiters.append(waiter)
        self._changed.set()
        timer = self._start_timer(timeout)
        try:
            return await shielded(self._task)
        except asyncio.CancelledError:
            await self.abandon()
            raise
        finally:
            self._waiters.remove(waiter)
            if timer:
                timer.cancel()

    def release(self) -> None:
        self.reader = None
        self._discard_output()

    def stop_reading(self) -> None:
        self.reader = None
        if self._task is not None and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._changed.set)

    async def kill(self) -> None:
        if self.running is not None:
            await kill(self._context, self.running)
            self._on_exit()

    async def abandon(self) -> None:
        with contextlib.suppress(SandboxGone):
            await self.kill()

    async def write(self, data: bytes) -> None:
        self._context.require("stdin", "can't give input to a command that is running. Use run(stdin=...).")
        if self._stdin_closed or not self._command.stdin:
            raise Conflict("This process's stdin has been closed, so nothing more can be written to it.")
        if self._failure is not None:
            raise self._failure
        if self.result is not None:
            raise BrokenPipeError(f"The process has ended, with exit code {self.result.exit_code}.")
        await self.drain(_MAX_UNWRITTEN)
        self._queue_input(data)

    async def drain(self, max_unwritten: int) -> None:
        """Wait until no more than this many bytes of input are still to be sent to the box."""
        while self._unwritten > max_unwritten:
            await self._wait_for_change()

    async def close_stdin(self) -> None:
        if self._command.stdin and not self._stdin_closed:
            # A terminal's end of input is a keystroke, which may be typed again.
            self._stdin_closed = self._command.pty is None
            self._queue_input(None)

    async def signal(self, name: str) -> None:
        assert self.running is not None
        self._context.check()
        await self.running.signal(name)

    async def resize(self, rows: int, columns: int) -> None:
        assert self.running is not None
        self._context.check()
        if self._command.pty is None:
            raise Conflict("This process has no terminal to resize. Spawn it with pty=True.")
        await self.running.resize(rows, columns)

    async def _launch(self, stdin: bytes | None, *, confirm: bool) -> Running:
        self._started_at, at = time.monotonic(), time.time()
        self._first_refusal = self._context.refusal_count
        self.running = await self._context.start(self._command, confirm=confirm)
        # Logged after the request is sent, so that the box works meanwhile.
        self._audit_ref, command = next(_audit_refs), self._command
        user = command.user or self._context.user
        detail = {"cwd": command.cwd, "user": user} if user else {"cwd": command.cwd}
        self._context.event("command", at=at, ref=self._audit_ref, command=command.command, **detail)
        if stdin:
            self._queue_input(stdin)
            await self.close_stdin()
        return self.running

    def _record_exit(self, code: int | None, reason: str, error: str = "") -> None:
        ref, self._audit_ref = self._audit_ref, None
        if ref is not None:
            took = self.result.duration if self.result else time.monotonic() - self._started_at
            output = error or self._output_for_audit()
            self._context.event("exit", of=ref, exit_code=code, reason=reason, duration=took, output=output)

    def _output_for_audit(self) -> str:
        """The output, without any stream that isn't text, such as one with a persistent shell's variables."""
        result, capture = self.result, self._capture
        both = result.output if result else capture.finish()
        if "\0" not in both:
            return both
        return "".join(text for text in (capture.text("stdout"), capture.text("stderr")) if "\0" not in text)

    def _on_exit(self) -> None:
        # What is left to read is bounded now, so the result needn't wait for a reader.
        self._exited = True
        self._changed.set()

    def _queue_input(self, data: bytes | None) -> None:
        running, before, size = self.running, self._last_input, len(data or b"")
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

    def _start_timer(self, timeout: float | None) -> asyncio.TimerHandle | None:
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
            await self._context.with_watchdog(self._wait_until_read())

        if timeout is None:
            return None
        return asyncio.get_running_loop().call_later(timeout, lambda: background(expire()))

    async def _wait_until_read(self) -> None:
        while self._reading is not None:
            await self._wait_for_change()

    def _fail(self, error: Exception) -> None:
        if self.result is not None or self._failure is not None:
            log_error(error)
            return
        self._failure = error
        if self._reading is not None and not self._reading.expired():
            self._reading.reschedule(0)

    async def _read_all(self, running: Running, *, live: bool) -> Exit:
        """Read the command's output until it exits, or one of its background tasks fails."""
        try:
            async with asyncio.timeout(None) as self._reading:
                while not self._failure:
                    event = await running.read()
                    if isinstance(event, Exit):
                        break
                    await self._on_output(event, live=live)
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
                # It must not keep running unobserved, with only part of its input.
                await self.abandon()
            raise self._failure
        assert isinstance(event, Exit)
        return event

    async def _collect(self, running: Running, timeout: float | None, *, live: bool) -> Result:
        timer = self._start_timer(timeout)
        try:
            event = await self._read_all(running, live=live)
        except SandboxGone:
            self._record_exit(None, "unfinished")
            raise
        except Exception as error:
            self._record_exit(None, "unfinished" if self._failure else "not started", str(error))
            raise
        finally:
            if timer:
                timer.cancel()
        info, capture = self._context.box.info, self._capture
        code, reason, explanation = _explain_exit(event, self._context.box, self._timed_out_after)
        refusals = self.refusals
        hints = (hint_for(end, info, failed=code != 0, refused=bool(refusals)) for end in capture.endings())
        self.result = Result(
            exit_code=code,
            reason=reason,
            explanation=explanation,
            start_error=event.start_error,
            refusals=refusals,
            hint=next(filter(None, hints), "") if reason in ("exited", "signal") else "",
            stdout=capture.text("stdout"),
            stderr=capture.text("stderr"),
            output=capture.finish(),
            stdout_bytes=capture.data("stdout"),
            stderr_bytes=capture.data("stderr"),
            truncated=capture.truncated or event.output_cut,
            duration=time.monotonic() - self._started_at,
        )
        self._changed.set()
        self._record_exit(code, reason)
        # An ended command may stay listed for long, and its result has all of this.
        self._capture = Capture(0)
        return self.result

    async def _on_output(self, output: Output, *, live: bool) -> None:
        self._capture.add(*output)
        if self._whole and self._capture.truncated:
            what = f"The command wrote over {format_size(self._max_output)} to {output.stream}"
            self._capture = Capture(0)
            self._fail(TooLarge(f"{what}, and was stopped. Send that to a file, or set max_output."))
        elif live:
            await self._queue_output(output)

    def _discard_output(self) -> None:
        self.unread.clear()
        self._backlog = 0
        self._discarding = True
        self._changed.set()

    async def _queue_output(self, output: Output) -> None:
        while self._backlog > MAX_UNREAD and not self._exited:
            if self._waiters and (self.reader is None or self.reader in self._waiters):
                # Whoever would read this is waiting for the end instead.
                self._discard_output()
            else:
                await self._wait_for_change()
        if self._discarding:
            return
        self._backlog += len(output.data) + CHUNK_OVERHEAD
        self.unread.append(output)
        self._changed.set()

    async def _wait_for_change(self) -> None:
        self._context.check()
        self._changed.clear()
        await self._context.wait_for(self._changed)


async def kill(context: BoxContext, running: Running) -> None:
    """Kill a command and all that it started, also if it has ended itself."""
    for tries_left in reversed(range(_KILL_TRIES)):
        try:
            await context.with_watchdog(running.kill())
            break
        except (ProviderError, OSError):
            if not tries_left:
                raise
        await asyncio.sleep(_KILL_RETRY_DELAY)


def _explain_exit(end: Exit, box: Box, timed_out_after: float | None) -> tuple[int, Reason, str]:
    """Return a result's `exit_code`, `reason` and `explanation`, which a model should be able to act on."""
    code = end.status if end.status >= 0 else 128 - end.status
    if end.stopped_for == "asked" and timed_out_after is not None:
        what = f"The command timed out after {timed_out_after:g} s, and was stopped with all that it started."
        advice = "Give it a longer timeout, or run it in the background with its output sent to a file."
        if end.short_of_memory:
            limit, use_less = _explain_memory(box)
            advice = f"Before that, a process was killed for lack of memory ({limit}). {use_less}"
        return _TIMEOUT_EXIT_CODE, "timeout", f"{what} {advice}"
    if end.stopped_for == "memory":
        limit, use_less = _explain_memory(box)
        what = f"The command ran out of memory ({limit})"
        return code, "memory", f"{what}, and it or one of its processes was killed. {use_less}"
    if end.stopped_for == "disk":
        what = f"The command was stopped because disk space ran out ({_describe_limit(box.info, 'disk')})."
        return code, "disk", f"{what} Delete files, or use a box with more disk."
    if end.start_error:
        why = os.strerror(getattr(errno, end.start_error, errno.EIO))
        return code, "exited", f"The program could not be started: {why}."
    if end.status < 0:
        name = signals.LINUX_NAMES.get(-end.status, f"signal {-end.status}")
        return code, "signal", f"The command was ended by {name}."
    if end.output_cut:
        what = f"The command exited with code {code}, but a process that it started had more to write."
        return code, "exited", f"{what} That output is missing: send it to a file, or `wait` for the process."
    return code, "exited", ""


def _explain_memory(box: Box) -> tuple[str, str]:
    """Return which memory ran out, and what to do about it."""
    if box.stayed_below_memory_limit():
        return "the host has no more, though the box is below its limit", f"{_USE_LESS}."
    return _describe_limit(box.info, "memory"), f"{_USE_LESS}, or use a box with more memory."


def _describe_limit(info: Info, name: LimitName) -> str:
    size = info.limits[name].value
    return f"the box's {name} limit is {format_size(size)}" if size else "the host has no more"
