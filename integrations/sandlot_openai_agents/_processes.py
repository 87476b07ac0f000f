"""The processes behind the tools `exec_command` and `write_stdin`."""

import asyncio
import contextlib
import time

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from sandlot import AsyncProcess, Result, SandboxGone

# Between two reads, this many characters are kept from each end of the output.
_KEPT = 2**19
_KILLED = 137


def failure_notes(result: Result) -> str:
    """Return what sandlot knows of why a command failed, to add to its output."""
    return "" if result.ok else "".join(f"\n[{note}]" for note in result.notes)


class _Process:
    """A running command, and the output that nobody has taken yet."""

    def __init__(self, process: AsyncProcess, *, tty: bool) -> None:
        self.process = process
        self.tty = tty
        self.last_used = time.monotonic()
        self._start = self._end = ""
        self._omitted = 0
        self.reading = asyncio.create_task(self._read())

    def take_output(self) -> str:
        gap = f"\n[{self._omitted:,} characters left out]\n" if self._omitted else ""
        output = self._start + gap + self._end
        self._start, self._end, self._omitted = "", "", 0
        return output

    async def kill(self) -> None:
        with contextlib.suppress(SandboxGone):
            try:
                if not self.reading.done():
                    await self.process.kill()
            finally:
                self.reading.cancel()
                await asyncio.gather(self.reading, return_exceptions=True)

    async def _read(self) -> int:
        try:
            async for chunk in self.process:
                self._add(chunk.text)
                # Iterating does not yield to the loop while output is waiting.
                await asyncio.sleep(0)
            result = await self.process.wait()
        except SandboxGone:
            # The run can go on, if the box has only stopped.
            self._add("\n[The command ended because the box stopped.]")
            return _KILLED
        self._add(failure_notes(result))
        return result.exit_code

    def _add(self, text: str) -> None:
        room = _KEPT - len(self._start)
        self._start += text[:room]
        end = self._end + text[room:]
        self._omitted += max(0, len(end) - _KEPT)
        self._end = end[-_KEPT:]


class Processes:
    """A session's commands, by the numbers that the model knows them by."""

    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}

    async def add(
        self, process: AsyncProcess, tty: bool, seconds: float, tokens: int | None
    ) -> PtyExecUpdate:
        """Take on a process that has just started, and return its first output."""
        number = pty_types.allocate_pty_process_id(set(self._processes))
        self._processes[number] = _Process(process, tty=tty)
        try:
            if not tty:
                await process.close_stdin()
            if len(self._processes) > pty_types.PTY_PROCESSES_MAX:
                uses = [(key, each.last_used, each.reading.done()) for key, each in self._processes.items()]
                await self._remove(pty_types.process_id_to_prune_from_meta(uses))
            return await self._update(number, pty_types.clamp_pty_yield_time_ms(int(seconds * 1000)), tokens)
        except BaseException:
            # Nobody has been told its number.
            await self._remove(number)
            raise

    async def write(self, number: int, text: str, seconds: float, tokens: int | None) -> PtyExecUpdate:
        """Type `text`, which may be empty, and return the output since the last call."""
        found = self._find(number)
        if text and not found.tty:
            # The SDK's tool looks for these very words.
            raise RuntimeError("stdin is not available for this process")
        if text and not found.reading.done():
            with contextlib.suppress(BrokenPipeError, SandboxGone):
                await found.process.write(text)
            # As in the SDK's own clients, the program has this long to read it, on top of the wait.
            await asyncio.wait([found.reading], timeout=0.1)
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(seconds * 1000), input_empty=not text
        )
        return await self._update(number, wait, tokens)

    async def kill_all(self) -> None:
        await asyncio.gather(*map(self._remove, list(self._processes)))

    def _find(self, number: int) -> _Process:
        if number not in self._processes:
            raise PtySessionNotFoundError(session_id=number)
        return self._processes[number]

    async def _remove(self, number: int | None) -> None:
        if number is not None and number in self._processes:
            await self._processes.pop(number).kill()

    async def _update(self, number: int, milliseconds: int, tokens: int | None) -> PtyExecUpdate:
        found = self._find(number)
        found.last_used = time.monotonic()
        await asyncio.wait([found.reading], timeout=milliseconds / 1000)
        exit_code = None
        if found.reading.done():
            self._processes.pop(number, None)
            exit_code = _KILLED if found.reading.cancelled() else found.reading.result()
        text, original_tokens = pty_types.truncate_text_by_tokens(found.take_output(), tokens)
        return PtyExecUpdate(
            process_id=number if exit_code is None else None,
            output=text.encode(errors="replace"),
            exit_code=exit_code,
            original_token_count=original_tokens,
        )
