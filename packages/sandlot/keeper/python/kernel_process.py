"""One kernel: a Python process in a box, from its start to its death."""

import asyncio
import functools
import secrets
from collections.abc import Mapping
from pathlib import Path

from ...audit.activity import internal
from ...base.errors import SandboxGone
from ...base.loop import background
from ...boxes.interface import Command
from ...model.results import Stream
from ..context import BoxContext
from ..job import Job
from ..kernel import wire
from .cell_run import CellRun

_ROLLED_BACK = "rollback", "The box was rolled back, which ended Python."
# A module is compiled when it is first imported, so those that few cells need don't slow the start.
_LOADER = """
sys.path[:] = filter(None, sys.path)
from importlib.machinery import ModuleSpec
class Finder:
    sources = {{"_sandlot." + name: source for name, source in {sources!r}}}
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self) if name in self.sources else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        name = module.__name__
        exec(compile(self.sources[name], "<sandlot " + name[9:] + ">", "exec"), vars(module))
sys.meta_path.append(Finder())
sys.modules["_sandlot"] = type(sys)("_sandlot")
sys.modules["_sandlot"].__path__ = []
from _sandlot.main import main
main({marker!r})
"""


class KernelProcess:
    """Starts a kernel in the box, sends it cells, and passes its output to the current one."""

    def __init__(self, context: BoxContext, cell: CellRun) -> None:
        self.cell: CellRun | None = cell
        """The cell that output belongs to. Between cells it is dropped."""
        self.ready = False
        self.death: tuple[str, str] | None = None
        """Once it has ended: a cell's `reason` and `explanation`."""
        self._context = context
        self._marker = b"\xff" + secrets.token_hex(wire.MARKER_SIZE).encode()[1 : wire.MARKER_SIZE]
        self._program = _LOADER.format(sources=sources(), marker=self._marker).encode()
        # From 3.13, `-c` itself would import a linecache.py from the working folder. `send` unsets this.
        safe_path = {} if "PYTHONSAFEPATH" in context.spec.env else {"PYTHONSAFEPATH": "1"}
        self._env: Mapping[str, str] = {**context.egress_env(), **safe_path}
        # The source goes on stdin, since every command line is recorded.
        start = f"import sys; exec(sys.stdin.buffer.read({len(self._program)}))  # box.python"
        command = Command(command=["python", "-u", "-c", start], env=safe_path, stdin=True)
        self._job = Job(context, command, max_output=0)
        self._task = background(self._supervise())

    @property
    def exited(self) -> bool:
        """Whether the process has exited. `death` is set a moment later."""
        return self._job.result is not None

    async def send(self, cell: CellRun) -> None:
        """Send a cell, with the changes that grants have made to the environment since the last one."""
        before, self._env = self._env, self._context.egress_env()
        changes = [f"{name}={value}" for name, value in self._env.items() if before.get(name) != value]
        fields = [cell.code, str(cell.max_text), cell.variables.manifest]
        fields += [*changes, *(before.keys() - self._env.keys())]
        request = wire.pack(*(field.encode(errors="surrogateescape") for field in fields))
        await self._write(wire.pack(request))

    async def send_inputs(self, cell: CellRun) -> None:
        """Pass on the chunks of a cell's inputs as they come. An empty one says that it was stopped."""
        variables = cell.variables
        left = sum(variables.inputs.values())
        while left > 0 and not self.exited:
            while variables.pending is None and not cell.stop_reason:
                await cell.changed.wait()
            chunk, variables.pending = b"" if cell.stop_reason else variables.pending or b"", None
            cell.wake()
            # Little may be queued, or on a slow link the kernel would hear of a stop too late, and be killed.
            await self._job.drain(wire.VARIABLE_CHUNK)
            await self._write(wire.pack(chunk))
            left -= len(chunk) or left

    async def interrupt(self) -> None:
        await self._job.signal("SIGINT")

    async def kill(self) -> None:
        await self._job.abandon()
        await self._context.with_watchdog(asyncio.wait([self._task]))

    async def _write(self, data: bytes) -> None:
        # If it has just died, `_supervise` is about to say why.
        if self._job.result is None:
            await self._job.write(data)

    async def _supervise(self) -> None:
        try:
            death = await self._read_until_exit()
        except SandboxGone:
            # If the whole box has gone, the cell learns that from the keeper.
            death = _ROLLED_BACK
        except wire.BadMessage:
            death = "crash", "Python sent something that made no sense, and was killed."
        except Exception as error:
            death = "crash", str(error)
        try:
            # Its children go with it.
            await self._job.abandon()
        finally:
            self.death = death
            if self.cell:
                self.cell.wake()

    async def _read_until_exit(self) -> tuple[str, str]:
        job = self._job
        with internal("run the Python interpreter"):
            await job.start(None, None)
        await self._write(self._program)
        streams: tuple[Stream, ...] = ("stdout", "stderr")
        splitters = {stream: wire.Splitter(self._marker) for stream in streams}
        while await job.wait_for_output():
            while job.unread:
                stream, data = job.unread.popleft()
                for part in splitters[stream].feed(data):
                    if part == [b"ready"]:
                        self.ready = True
                    if self.cell:
                        await self.cell.feed(stream, part)
            # Nothing here waits while output keeps coming, and other boxes share this thread.
            await asyncio.sleep(0)
        result = job.result
        assert result is not None
        if result.reason == "signal" and self._context.snapshot_lock.locked():
            return _ROLLED_BACK
        what = result.explanation.replace("The command", "Python", 1)
        if result.reason in ("memory", "disk"):
            return result.reason, what
        return "crash", what or f"Python exited with code {result.exit_code}."


@functools.cache
def sources() -> list[tuple[str, str]]:
    """The name and the code of each module of the kernel."""
    folder = Path(wire.__file__).parent
    return [(file.stem, file.read_text("utf-8")) for file in sorted(folder.glob("[a-z]*.py"))]
