"""A shell whose folder, variables and functions last, with the arguments of Claude's bash tool.

    shell = Shell(box)
    await shell.call({"command": "cd src; export DEBUG=1"})
    result = await shell.call({"command": "make"})

Each command is a process of its own, which starts from the state that the last one left. So there is no
prompt to wait for and no shell to lose, and a timeout ends one command's tree and no other's.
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
from ..model import arguments as _arguments
from ..model.results import Chunk, Result
from . import _shell_state
from ._shell_state import MOST_STATE, State
from ._tool import MOST_TEXT, Arguments, Tool, ToolResult

__all__ = ["Shell"]

# How long a shell that is being stopped has to report its state.
_GRACE = 2.0
_REMEMBERED_JOBS = 100
_MOST_OUTPUT = MOST_TEXT - 4000


class Shell:
    """One conversation's shell. It keeps no process in the box, and needs no closing.

    Args:
        sandbox: A `Sandbox` or an `AsyncSandbox`.
        timeout: Seconds that each command gets. None is for ever.
    """

    def __init__(self, sandbox: Sandbox | AsyncSandbox, *, timeout: float | None = 600) -> None:
        if not isinstance(sandbox, Sandbox | AsyncSandbox):
            raise InvalidArgument(
                f"sandbox must be a Sandbox or an AsyncSandbox, not {type(sandbox).__name__}."
            )
        self._box = sandbox.aio
        self._timeout = _arguments.timeout(timeout)
        self._state = State()
        self._status = 0
        self._with_jobs: deque[AsyncProcess] = deque(maxlen=_REMEMBERED_JOBS)
        self._turn = asyncio.Lock()
        take_turn = self._take_turn

        class Bash(Arguments):
            """Run a command in a bash shell whose state lasts, or restart that shell."""

            command: str | None = None
            restart: bool | None = None

            async def do(self, box: AsyncSandbox) -> ToolResult:
                return await on_loop(take_turn(self.command, bool(self.restart)))

        self._tool = Tool("bash", Bash, read_only=False)

    async def call(self, arguments: Mapping[str, Any]) -> ToolResult:
        """Take `{"command": ...}` or `{"restart": True}`. Calls that come at once take turns.

        Only a dead box or a cancellation raises. For sync code, wrap this in `sandlot.run_sync`.
        """
        return await self._tool.call(self._box, arguments)

    async def _take_turn(self, command: str | None, restart: bool) -> ToolResult:
        async with self._turn:
            if restart:
                self._state, self._status = State(), 0
                while self._with_jobs:
                    await self._with_jobs.pop().kill()
            if command:
                return await self._run(command)
        if restart:
            return ToolResult(text=f"The shell was restarted, in {self._box.workdir}.")
        return ToolResult(text="Give a command, or set restart to true.", is_error=True)

    async def _run(self, command: str) -> ToolResult:
        report, process = bytearray(), None
        prelude = _shell_state.prelude(self._state, self._status)
        if "stdin" in self._box.info.capabilities:
            # The timeout also ends it if the host's process dies, and the box is a kept one.
            seconds = self._timeout and self._timeout + _GRACE
            process = await self._box.spawn(
                _shell_state.script(command), timeout=seconds, max_output=_MOST_OUTPUT
            )
            ending = start_task(_follow(process, prelude, report))
        else:
            # The simulated shell forgets the prelude's redirection.
            script = _shell_state.script(f"builtin eval -- {shlex.quote(command)} 2>&1")
            note = functools.partial(_note, report)
            whole = self._box.run(
                script, stdin=prelude, timeout=self._timeout, max_output=_MOST_OUTPUT, on_output=note
            )
            ending = start_task(whole)
        try:
            await asyncio.wait([ending], timeout=self._timeout if process else None)
        finally:
            if stopped := not ending.done():
                await _stop(process, ending)
            state = _shell_state.parse(bytes(report))
            self._state = state or self._state
        result = await ending
        stopped = stopped or result.reason == "timeout"
        self._status = 124 if stopped else result.exit_code

        notes = [*result.refusals, self._timed_out(result) if stopped else result.explanation]
        if len(result.stdout_bytes) >= _MOST_OUTPUT:
            notes.append("The output was cut. To see it all, send it to a file, and view or search that.")
        if state is None:
            why = f"Its state is over {format_size(MOST_STATE)}, so t" if len(report) > MOST_STATE else "T"
            notes.append(f"{why}he shell's folder and variables are as they were before this command.")
        elif state.jobs and process and not stopped:
            self._with_jobs.append(process)
            notes.append(
                f"Running in the background: pid {', '.join(map(str, state.jobs))}. In later calls use the "
                "pid, not %1, $! or wait. From now on its output is dropped, unless it goes to a file."
            )
        # What comes before the report is from a shell that could not start.
        output = (report.partition(b"\0")[0][:500].decode(errors="replace") + result.stdout).removesuffix(
            "\n"
        )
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
        _note(report, chunk)
    return await process.wait()


def _note(report: bytearray, chunk: Chunk) -> None:
    if chunk.stream == "stderr" and len(report) <= MOST_STATE:
        report += chunk.data[: MOST_STATE + 1 - len(report)]


async def _stop(process: AsyncProcess | None, ending: asyncio.Task[Result]) -> None:
    """On SIGTERM bash runs its exit trap at once, which reports the state as far as the command got."""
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
