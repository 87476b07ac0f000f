"""The tools for servers and long jobs."""

import asyncio
import contextlib

from pydantic import Field

from sandlot import Conflict, InvalidArgument, SandboxGone
from sandlot.tools import MOST_TEXT, ToolResult

from ._boxes import BackgroundProcess, ManagedBox
from ._call import Action, ToolContext

_MAX_PROCESSES = 32
# Each holds descriptors of the server's, which all callers share.
_MAX_PORTS = 16
_PAGE = MOST_TEXT - 3000
_WAIT = "Seconds to wait for it to end, or for `until`."
_UNTIL = "Return as soon as it prints this text."


class StartProcess(Action):
    """Start a server or a long job in the sandbox, in the background. Gives its id and its first output."""

    command: str = Field(description="A bash script that stays in the foreground.")
    wait: float = Field(1, ge=0, le=3600, description=_WAIT)
    until: str = Field("", description=_UNTIL)

    async def act(self, call: ToolContext) -> ToolResult:
        managed = await call.target()
        async with managed.spawning:
            _free_process_slot(managed)
            # BackgroundProcess keeps the output, so the result need keep none.
            process = await managed.box.spawn(self.command, env={"PYTHONUNBUFFERED": "1"}, max_output=1)
            background = BackgroundProcess(f"process-{next(call.owner.numbers)}", self.command, process)
            managed.processes[background.name] = background
        try:
            await background.wait(self.wait, self.until)
        except asyncio.CancelledError:
            # The model will never learn its id.
            with contextlib.suppress(SandboxGone):
                await process.kill()
            raise
        return _status_result(background)


class ReadProcess(Action):
    """Get a background process's output since the last read, and its exit code if it has ended."""

    process: str
    wait: float = Field(1, ge=0, le=3600, description=_WAIT)
    until: str = Field("", description=_UNTIL)

    async def act(self, call: ToolContext) -> ToolResult:
        background = _find(await call.target(), self.process)
        if len(background.unread) < _PAGE or self.until:
            await background.wait(self.wait, self.until)
        return _status_result(background)


class StopProcess(Action):
    """Kill a background process and all that it started. Gives its unread output."""

    process: str

    async def act(self, call: ToolContext) -> ToolResult:
        background = _find(await call.target(), self.process)
        await background.process.kill()
        await background.wait(30)
        return _status_result(background, stopped=True)


class ExposePort(Action):
    """Get a URL at which the user can open a web server that is listening in the sandbox."""

    port: int = Field(ge=1, le=65535)

    async def act(self, call: ToolContext) -> ToolResult:
        managed = await call.target()
        if self.port not in managed.ports and len(managed.ports) >= _MAX_PORTS:
            raise Conflict(f"This sandbox has exposed all that it may. Use one of {sorted(managed.ports)}.")
        managed.ports.add(self.port)
        url = await managed.box.expose(self.port)
        return ToolResult(text=url, data={"url": url})


def _free_process_slot(managed: ManagedBox) -> None:
    if len(managed.processes) >= _MAX_PROCESSES:
        ended = next((name for name, each in managed.processes.items() if not each.running), None)
        if ended is None:
            raise Conflict(f"This sandbox has {_MAX_PROCESSES} background processes. Stop one first.")
        del managed.processes[ended]


def _find(managed: ManagedBox, name: str) -> BackgroundProcess:
    if background := managed.processes.get(name):
        return background
    for handle, other in managed.owner.boxes.items():
        if name in other.processes:
            raise InvalidArgument(f"{name} is in another sandbox. Pass sandbox={handle!r}.")
    known = ", ".join(managed.processes) or "none"
    raise InvalidArgument(f"There is no process {name!r:.80} in this sandbox. It has: {known}.")


def _status_result(background: BackgroundProcess, *, stopped: bool = False) -> ToolResult:
    output, dropped = background.take(_PAGE)
    result = None if background.running else background.process.result
    notes = list(background.process.refusals)
    if result and result.explanation and not (stopped and result.reason == "signal"):
        notes.append(result.explanation)
    if result and result.hint:
        notes.append(result.hint)
    if dropped:
        notes.append(f"{dropped:,} earlier characters were dropped. To keep it all, send it to a file.")
    if background.unread:
        notes.append("There is more. Call read_process.")
    state = "is running" if background.running else "has ended"
    state += f", with exit code {result.exit_code}" if result else ""
    lines = [output.removesuffix("\n"), *(f"[{note}]" for note in [*notes, f"{background.name} {state}."])]
    return ToolResult(
        text="\n".join(filter(None, lines)),
        data={
            "process": background.name,
            "running": background.running,
            "exit_code": result.exit_code if result else None,
            "output": output,
            "more": bool(background.unread),
            "notes": notes,
        },
    )
