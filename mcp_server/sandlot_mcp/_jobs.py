"""Work that goes on between calls: a background process, or a call that has outlasted its request."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mcp import types

from sandlot import AsyncProcess, Chunk, SandlotError
from sandlot.tools import MOST_TEXT, ToolResult

from ._questions import Question

LABEL = "mcp-process"
"""The label of a spawned process that holds its name, by which a later server finds it in a kept box."""
PAGE = MOST_TEXT - 3000


@dataclass(frozen=True, kw_only=True)
class Reply(ToolResult):
    """A tool's result, with links to files in a box."""

    links: tuple[types.ResourceLink, ...] = ()


class Job:
    """The base of all that `read_process` can read. Its output is buffered, so that it never blocks."""

    max_unread = 200_000
    task: asyncio.Task[Any]

    def __init__(self, name: str, command: str, box_id: str = "") -> None:
        self.name = name
        self.command = command[:200]
        self.box_id = box_id
        self.unread = ""
        self.ended = 0.0
        """When it ended, if it has."""
        self._dropped = 0
        self._changed = asyncio.Event()

    @property
    def running(self) -> bool:
        return not self.task.done()

    @property
    def subjects(self) -> set[str]:
        """The subjects of the questions that may be holding it up."""
        return {self.name, self.box_id}

    def begin(self, task: asyncio.Task[Any]) -> None:
        self.task = task
        task.add_done_callback(self._on_end)

    def _on_end(self, _: object) -> None:
        self.ended = time.monotonic()
        self._changed.set()

    def add_output(self, chunk: Chunk) -> None:
        text = self.unread + chunk.text
        self.unread = text[-self.max_unread :]
        self._dropped += len(text) - len(self.unread)
        self._changed.set()

    async def wait(self, seconds: float, until: str = "") -> None:
        """Wait until it ends, its unread output contains `until`, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.running and not (until and until in self.unread):
                    self._changed.clear()
                    await self._changed.wait()

    async def stop(self) -> None:
        raise NotImplementedError

    def read(self, *, stopped: bool = False) -> Reply:
        """Remove the oldest page of unread output, and return it with the job's state."""
        raise NotImplementedError

    def _page(self, notes: list[str], exit_code: int | None = None, ending: str = "") -> Reply:
        output, self.unread = self.unread[:PAGE], self.unread[PAGE:]
        if ending:
            output = "\n".join(filter(None, [output.removesuffix("\n"), ending]))
        dropped, self._dropped = self._dropped, 0
        if dropped:
            notes.append(f"{dropped:,} earlier characters were dropped. To keep it all, send it to a file.")
        if self.unread:
            notes.append("There is more. Call read_process.")
        state = "is running" if self.running else "has ended"
        state += "" if exit_code is None else f", with exit code {exit_code}"
        lines = [output.removesuffix("\n"), *(f"[{note}]" for note in [*notes, f"{self.name} {state}."])]
        data = {"process": self.name, "running": self.running, "exit_code": exit_code, "output": output}
        return Reply(
            text="\n".join(filter(None, lines)), data=data | {"more": bool(self.unread), "notes": notes}
        )


class BackgroundProcess(Job):
    """A process from `start_process`, or one that an earlier server left in a kept box."""

    def __init__(self, name: str, command: str, box_id: str, process: AsyncProcess) -> None:
        super().__init__(name, command, box_id)
        self._process = process
        self.begin(asyncio.create_task(self._follow()))

    async def stop(self) -> None:
        await self._process.kill()

    def read(self, *, stopped: bool = False) -> Reply:
        result = None if self.running else self._process.result
        notes = list(self._process.refusals)
        if result and result.explanation and not (stopped and result.reason == "signal"):
            notes.append(result.explanation)
        if result and result.hint:
            notes.append(result.hint)
        return self._page(notes, result.exit_code if result else None)

    async def _follow(self) -> None:
        # If the box has ended, the next call on it says so.
        with contextlib.suppress(SandlotError):
            async for chunk in self._process:
                self.add_output(chunk)


class RunningCall(Job):
    """One call of a tool. Its `task` gives a `Reply`."""

    # Of a build's or a test's output, the end matters most, and the result must have room too.
    max_unread = PAGE // 2

    def __init__(self, name: str, tool: str, arguments: Mapping[str, object]) -> None:
        super().__init__(name, str(arguments.get("command") or arguments.get("code") or tool))
        self.tool = tool
        self.arguments = arguments
        self.key = secrets.token_hex(16)
        """What the protocol knows it by, as a task or as the state of a request."""
        self.started = time.monotonic()
        self.max_wait = 0.0
        """Seconds until the model gets a handle, if there is no result yet."""
        self.questions: list[Question] = []
        """Those that have been sent as results, in order."""
        self.is_suspended = False
        """Whether its last result was a question, so that the client owes another request."""
        self.is_starting = False
        """Whether it is waiting for its box."""
        self.ahead: list[RunningCall] = []
        """The calls that must end before it can run."""
        self.followed: Job | None = None
        self.late_reply: Callable[[], Reply] | None = None
        """Makes the result when a request is there to take it, in place of the one that `task` gave."""
        self._was_read = False

    @property
    def subjects(self) -> set[str]:
        return super().subjects | (self.followed.subjects if self.followed else set())

    @property
    def result(self) -> Reply:
        if self.task.cancelled():
            return Reply(text="The call was cancelled.", is_error=True)
        reply: Reply = self.late_reply() if self.late_reply else self.task.result()
        return reply

    async def stop(self) -> None:
        # The SDK repeats a cancellation at every await, and a second one would cut the clearing up short.
        if not self.task.cancelling():
            self.task.cancel()

    def read(self, *, stopped: bool = False) -> Reply:
        self._was_read, was_read = True, self._was_read
        if self.running:
            notes = ["It is waiting for the sandbox's set-up."] * self.is_starting
            notes += [f"It is waiting for {each.name} to end." for each in self.ahead if each.running][:1]
            advice = f"call read_process with process={self.name!r} and wait=60, or end it with stop_process"
            return self._page([*notes, f"This {self.tool} goes on. Don't repeat it: {advice}."])
        if self.task.cancelled():
            return self._page(["It was stopped. A write that had begun may have been completed."])
        result = self.result
        if was_read and "reason" in result.data:
            # The model has had the start of the output, which the result would repeat.
            ending = "\n".join(filter(None, map(result.data.get, ("displayed", "value", "error"))))
            notes = [note for note in result.data["notes"] if not note.startswith("The output was cut")]
            page = self._page(notes, result.data.get("exit_code"), ending)
        else:
            if "reason" in result.data:
                self.unread, self._dropped = "", 0
            page = self._page([], result.data.get("exit_code"), result.text)
        return dataclasses.replace(result, text=page.text, data=page.data)
