"""The tools for servers and long jobs."""

import asyncio
import contextlib
import functools
import time

from pydantic import Field

from sandlot import Conflict, InvalidArgument, SandboxGone
from sandlot.tools import ToolResult

from ._call import Action, ToolContext
from ._jobs import LABEL, PAGE, BackgroundProcess, Job

_MAX_PROCESSES = 32
# Each holds descriptors of the server's, which all callers share.
_MAX_PORTS = 16
_STOP_WAIT = 30
_GRACE = 2
_WAIT = "Seconds to wait for it to end, or for `until`."
_UNTIL = "Return as soon as it prints this text."


class _Waits(Action):
    """The base of the tools that end their own wait in time, and so need no handle for it."""

    def max_wait(self, usual: float, limit: float) -> float:
        return limit + _GRACE


class StartProcess(_Waits):
    """Start a server or a long job in the sandbox, in the background. Gives its id and its first output."""

    command: str = Field(description="A bash script that stays in the foreground.")
    wait: float = Field(1, ge=0, le=3600, description=_WAIT)
    until: str = Field("", description=_UNTIL)

    async def act(self, call: ToolContext) -> ToolResult:
        managed, owner = await call.target(), call.owner
        async with managed.spawning:
            jobs = [job for job in owner.jobs.values() if isinstance(job, BackgroundProcess) and job.running]
            if sum(job.box_id == managed.box.id for job in jobs) >= _MAX_PROCESSES:
                raise Conflict(f"This sandbox has {_MAX_PROCESSES} background processes. Stop one first.")
            name = owner.new_name("process")
            # BackgroundProcess keeps the output, so the result need keep none.
            process = await managed.box.spawn(
                self.command, env={"PYTHONUNBUFFERED": "1"}, max_output=1, labels={LABEL: name}
            )
            owner.keep(job := BackgroundProcess(name, self.command, managed.box.id, process))
        try:
            await job.wait(_in_time(call, self.wait), self.until)
        except asyncio.CancelledError:
            # The model will never learn its id. After a restart, it can list those of a kept box.
            if not (managed.is_kept and call.state.manager.closed):
                with contextlib.suppress(SandboxGone):
                    await process.kill()
            raise
        return _read_on_delivery(call, job)


class ReadProcess(_Waits):
    """Get a background process's output since the last read, and its exit code if it has ended."""

    process: str
    wait: float = Field(1, ge=0, le=3600, description=_WAIT)
    until: str = Field("", description=_UNTIL)

    async def act(self, call: ToolContext) -> ToolResult:
        job = call.job.followed = await _find(call, self.process)
        call.owner.questions.wake()
        if len(job.unread) < PAGE or self.until:
            await job.wait(_in_time(call, self.wait), self.until)
        return _read_on_delivery(call, job)


class StopProcess(_Waits):
    """Kill a background process and all that it started. Gives its unread output."""

    process: str

    async def act(self, call: ToolContext) -> ToolResult:
        job = await _find(call, self.process)
        await job.stop()
        await job.wait(_in_time(call, _STOP_WAIT))
        return _read_on_delivery(call, job, stopped=True)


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


def _read_on_delivery(call: ToolContext, job: Job, *, stopped: bool = False) -> ToolResult:
    """A read removes output, and a client that was sent a question or a task may never come back."""
    call.job.late_reply = functools.cache(functools.partial(job.read, stopped=stopped))
    return ToolResult(text="")


def _in_time(call: ToolContext, seconds: float) -> float:
    """Cut a wait short, if the client would give up before its end."""
    return min(seconds, call.job.started + call.wait_limit - time.monotonic())


async def _find(call: ToolContext, name: str) -> Job:
    """Return a job of any of the caller's boxes. It may be waiting for one, so this starts none."""
    if (job := call.owner.jobs.get(name)) is None or job is call.job:
        known = ", ".join(call.owner.jobs) or "none"
        raise InvalidArgument(f"There is no process {name!r:.80}. Yours are: {known}.")
    if managed := call.owner.boxes.get(job.box_id):
        await call.use(managed)
    return job
