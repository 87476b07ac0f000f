"""One command. bashkit runs it on threads of its own, and calls back on sandlot's."""

import asyncio
import contextlib
import functools
import shlex
from collections.abc import Callable, Mapping

import bashkit

from ...base.errors import InvalidArgument
from ...base.loop import run_in_own_thread, start_task
from ...boxes.interface import Command, Exit, Output, Running
from ...model.results import Stream
from .disk import new_shell

# These two bound what ignores a cancellation: an empty loop in awk, and any filter in jq.
MAX_ITERATIONS = 1_000_000
JQ_SECONDS = 10.0
_NO_LIMIT = 10**8
_STOP_TIMEOUT = 1.0
_MAX_UNREAD = 16


class ScriptProcess(Running):
    """A script in a bashkit shell of its own. It starts at the first `read`."""

    def __init__(
        self,
        command: Command,
        files: bashkit.FileSystem,
        *,
        cwd: str,
        env: Mapping[str, str],
        check: Callable[[], None],
    ) -> None:
        code = command.command if isinstance(command.command, str) else _quote(command.command)
        try:
            "".join([code, *env, *env.values()]).encode()
        except UnicodeEncodeError:
            raise InvalidArgument("A simulated box takes only UTF-8 in a command and in env.") from None
        limits = {
            "max_commands": _NO_LIMIT,
            "max_loop_iterations": MAX_ITERATIONS,
            "timeout_seconds": _NO_LIMIT,
        }
        self._shell = new_shell(files, cwd=cwd, env=env, **limits)
        self._shell.add_command("jq", functools.partial(_jq, files))
        self._check = check
        self._input: bytearray | None = None
        self._input_ends = asyncio.Event()
        self._unread: asyncio.Queue[Output | None] = asyncio.Queue()
        self._slots = asyncio.Semaphore(_MAX_UNREAD)
        self._exit: Exit | None = None
        self._begin = asyncio.Event()
        self.task = start_task(self._run(code))
        self.task.add_done_callback(lambda _: self._unread.put_nowait(None))

    async def read(self) -> Output | Exit:
        self._begin.set()
        output = await self._unread.get()
        self._check()
        if output is not None:
            self._slots.release()
            return output
        self._unread.put_nowait(None)
        return self._exit or self.task.result()

    def on_exit(self, callback: Callable[[], None]) -> None:
        self.task.add_done_callback(lambda _: callback())

    async def write(self, data: bytes) -> None:
        self._input = (self._input or bytearray()) + data

    async def close_stdin(self) -> None:
        self._input_ends.set()

    async def kill(self) -> None:
        if self.task.done():
            return
        self._exit = Exit(status=-9, stopped_for="asked")
        self._shell.cancel()
        self._begin.set()
        self._input_ends.set()
        self._slots.release()
        await asyncio.wait([self.task], timeout=_STOP_TIMEOUT)
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _run(self, code: str) -> Exit:
        await self._begin.wait()
        # Input that was given with the command is on its way before the first `read`.
        await asyncio.sleep(0)
        if self._input is not None:
            await self._input_ends.wait()
            self._shell.add_command("sandlot-input", self._give_input)
            code = f"sandlot-input | bash -c {shlex.quote(code)}"
        sinks = [functools.partial(self._on_output, stream) for stream in ("stdout", "stderr")]
        try:
            result = await self._shell.execute(code, capture=0, stdout=sinks[0], stderr=sinks[1])
            status, error_text = result.exit_code % 256, result.error
        except Exception as error:
            status, error_text = 1, str(error)
        if error_text:
            await self._on_output("stderr", f"bash: {error_text}\n".encode())
        return Exit(status=status)

    async def _on_output(self, stream: Stream, data: bytes) -> None:
        if not self._exit:
            await self._slots.acquire()
        if self._exit:
            self._slots.release()
        else:
            self._unread.put_nowait(Output(stream, data))

    async def _give_input(self, context: bashkit.CommandContext) -> int:
        # The command need not read it all.
        with contextlib.suppress(OSError, RuntimeError):
            await context.stdout.write(bytes(self._input or b""))
        return 0


async def _jq(files: bashkit.FileSystem, context: bashkit.CommandContext) -> int:
    """In a thread of its own: a filter that never ends would take one of the few that all boxes share."""
    given = b"".join([piece async for piece in context.stdin])
    code = f"{_quote(['jq', *context.argv])} </.jq/in >/.jq/out 2>/.jq/err"
    cwd, env, scratch = context.cwd, context.env, bashkit.FileSystem()

    def run() -> bashkit.ExecResult:
        for name, content in {"/in": given, "/out": b"", "/err": b""}.items():
            scratch.write_file(name, content)
        shell = new_shell(files, cwd=cwd, env=env, timeout_seconds=JQ_SECONDS)
        shell.mount("/.jq", scratch)
        return shell.execute_sync(code)

    result = await run_in_own_thread(run, "sandlot-files")
    await context.stdout.write(scratch.read_file("/out"))
    await context.stderr.write(scratch.read_file("/err") + (result.error or result.stderr).encode())
    return result.exit_code


def _quote(argv: list[str]) -> str:
    """Quote every word, or the first might be taken for a keyword or an assignment."""
    return " ".join("'" + word.replace("'", "'\\''") + "'" for word in argv)
