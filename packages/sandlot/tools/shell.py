"""A shell whose folder, variables and functions persist, with the arguments of Claude's bash tool.

Each command is a new process, which starts from the state that the last one left. So there is no prompt to
wait for and no shell to lose, and a timeout kills only what that command started.
"""

import asyncio
import contextlib
import functools
import shlex
from collections import deque
from collections.abc import Mapping
from typing import Any

from ..api.async_sandbox import AsyncSandbox
from ..api.process import AsyncProcess
from ..api.sandbox import Sandbox
from ..base.errors import InvalidArgument, SandboxGone
from ..base.loop import on_loop, start_task
from ..base.sizes import format_size
from ..model.arguments import timeout as check_timeout
from ..model.results import Chunk, Result
from . import shell_state
from .shell_state import MAX_STATE, ShellState
from .tool import MOST_TEXT, Arguments, Tool, ToolResult

__all__ = ["Shell"]

# How long a shell that is being stopped has to report its state.
_GRACE = 2.0
_REMEMBERED_JOBS = 100
_MAX_OUTPUT = MOST_TEXT - 4000


class Shell:
    """A persistent bash shell for one conversation. It keeps no process in the box, and needs no closing.

    Args:
        sandbox: The box to run commands in.
        timeout: Seconds that each command may take, or None for no limit.

    Example:
        ```python
        shell = Shell(box)
        await shell.call({"command": "cd src; export DEBUG=1"})
        result = await shell.call({"command": "make"})
        ```
    """

    def __init__(self, sandbox: Sandbox | AsyncSandbox, *, timeout: float | None = 600) -> None:
        if not isinstance(sandbox, Sandbox | AsyncSandbox):
            raise InvalidArgument(
                f"sandbox must be a Sandbox or an AsyncSandbox, not {type(sandbox).__name__}."
            )
        self._box = sandbox.aio
        self._timeout = check_timeout(timeout)
        self._state = ShellState()
        self._status = 0
        self._with_jobs: deque[AsyncProcess] = deque(maxlen=_REMEMBERED_JOBS)
        self._lock = asyncio.Lock()
        handle = self._handle

        class Bash(Arguments):
            """Run a command in a bash shell whose state persists, or restart that shell."""

            command: str | None = None
            restart: bool | None = None

            async def do(self, box: AsyncSandbox) -> ToolResult:
                return await on_loop(handle(self.command, bool(self.restart)))

        self._tool = Tool("bash", Bash, read_only=False)

    async def call(self, arguments: Mapping[str, Any]) -> ToolResult:
        """Run `{"command": ...}`, or reset the shell with `{"restart": True}`. Concurrent calls queue.

        Errors are returned or raised as in `Tool.call`.
        """
        return await self._tool.call(self._box, arguments)

    async def _handle(self, command: str | None, restart: bool) -> ToolResult:
        async with self._lock:
            if restart:
                self._state, self._status = ShellState(), 0
                while self._with_jobs:
                    await self._with_jobs.pop().kill()
            if command:
                return await self._run(command)
        if restart:
            return ToolResult(text=f"The shell was restarted, in {self._box.workdir}.")
        return ToolResult(text="Give a command, or set restart to true.", is_error=True)

    async def _run(self, command: str) -> ToolResult:
        report, process = bytearray(), None
        prelude = shell_state.prelude(self._state, self._status)
        if "stdin" in self._box.info.capabilities:
            # The timeout also ends it if the host's process dies, and the box is a kept one.
            seconds = self._timeout and self._timeout + _GRACE
            process = await self._box.spawn(
                shell_state.script(command), timeout=seconds, max_output=_MAX_OUTPUT
            )
            ending = start_task(_follow(process, prelude, report))
        else:
            # The simulated shell forgets the prelude's redirection.
            script = shell_state.script(f"builtin eval -- {shlex.quote(command)} 2>&1")
            collect = functools.partial(_collect_report, report)
            running = self._box.run(
                script, stdin=prelude, timeout=self._timeout, max_output=_MAX_OUTPUT, on_output=collect
            )
            ending = start_task(running)
        try:
            await asyncio.wait([ending], timeout=self._timeout if process else None)
        finally:
            stopped = not ending.done()
            if stopped:
                await _stop(process, ending)
            state = shell_state.parse(bytes(report))
            self._state = state or self._state
        result = await ending
        stopped = stopped or result.reason == "timeout"
        self._status = 124 if stopped else result.exit_code

        notes = [*result.refusals, self._timed_out(result) if stopped else result.explanation, result.hint]
        if len(result.stdout_bytes) >= _MAX_OUTPUT:
            notes.append("The output was cut. To see it all, send it to a file, and view or search that.")
        if state is None:
            lead = f"Its state is over {format_size(MAX_STATE)}, so the" if len(report) > MAX_STATE else "The"
            notes.append(f"{lead} shell's folder and variables are as they were before this command.")
        elif state.jobs and process and not stopped:
            self._with_jobs.append(process)
            notes.append(
                f"Running in the background: pid {', '.join(map(str, state.jobs))}. In later calls use the "
                "pid, not %1, $! or wait. From now on its output is dropped, unless it goes to a file."
            )
        # What comes before the report is from a shell that could not start.
        startup_errors = report.partition(b"\0")[0][:500].decode(errors="replace")
        output = (startup_errors + result.stdout).removesuffix("\n")
        failed = stopped or not result.ok
        if failed or not output:
            notes.append(f"Exit code {self._status}.")
        return ToolResult(
            text="\n".join(filter(None, [output, *(f"[{note}]" for note in notes if note)])), is_error=failed
        )

    def _timed_out(self, result: Result) -> str:
        advice = "Run it in the background with its output sent to a file, and look at that file later."
        return (
            f"The command timed out after {self._timeout:g} s, and was stopped with all that it started. "
            f"{result.explanation if result.reason == 'memory' else advice}"
        )


async def _follow(process: AsyncProcess, prelude: bytes, report: bytearray) -> Result:
    # It may have ended already, if it could not start.
    with contextlib.suppress(BrokenPipeError):
        await process.write(prelude)
    await process.close_stdin()
    async for chunk in process:
        _collect_report(report, chunk)
    return await process.wait()


def _collect_report(report: bytearray, chunk: Chunk) -> None:
    if chunk.stream == "stderr" and len(report) <= MAX_STATE:
        report += chunk.data[: MAX_STATE + 1 - len(report)]


async def _stop(process: AsyncProcess | None, ending: asyncio.Task[Result]) -> None:
    """Stop a command. SIGTERM comes first, so that bash's exit trap reports the state so far."""
    if process is None:
        ending.cancel()
        await asyncio.wait([ending])
        return
    with contextlib.suppress(SandboxGone):
        try:
            await process.send_signal("SIGTERM")
            await asyncio.wait([ending], timeout=_GRACE)
        finally:
            await process.kill()
