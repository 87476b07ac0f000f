"""The tools that run code. Unlike the core's, they can go on after their request has been answered."""

import asyncio
import contextlib
from typing import Annotated

from pydantic import Field

from sandlot import Result, SandlotError
from sandlot.tools import MAX_OUTPUT, TOOLS, ToolResult, describe_cell, describe_result

from ._call import Action, ToolContext
from ._jobs import LABEL, RunningCall
from ._owner import ManagedBox
from ._resources import link_new_files

_TIMEOUT = 3600
_DESCRIPTIONS = {tool.name: tool.description for tool in TOOLS}
_Wait = Annotated[float | None, Field(ge=0, le=3600, description="Seconds until it goes to the background.")]


class _RunsCode(Action):
    """The base of the tools whose `wait` says when the model gets a handle."""

    def max_wait(self, usual: float, limit: float) -> float:
        wait: float | None = vars(self)["wait"]
        return usual if wait is None else min(wait, limit)


class Run(_RunsCode):
    __doc__ = _DESCRIPTIONS["run"]

    command: str = Field(description="A bash script.")
    timeout: float = Field(_TIMEOUT, gt=0, le=86400, description="Seconds until it is killed.")
    wait: _Wait = None

    async def act(self, call: ToolContext) -> ToolResult:
        managed = await call.target()
        if managed.is_kept:
            result = await self._spawn(call, managed)
        else:
            result = await managed.box.run(
                self.command, timeout=self.timeout, max_output=MAX_OUTPUT, on_output=call.job.add_output
            )
        return await link_new_files(managed, self.command, describe_result(result), result.duration)

    async def _spawn(self, call: ToolContext, managed: ManagedBox) -> Result:
        """Run the command so that it outlives this server, and the next one can read it by its handle."""
        process = await managed.box.spawn(
            self.command, timeout=self.timeout, max_output=MAX_OUTPUT, labels={LABEL: call.job.name}
        )
        try:
            await process.close_stdin()
            async for chunk in process:
                call.job.add_output(chunk)
            return await process.wait()
        except asyncio.CancelledError:
            if not call.state.manager.closed:
                with contextlib.suppress(SandlotError):
                    await process.kill()
            raise


class Python(_RunsCode):
    __doc__ = _DESCRIPTIONS["python"]

    code: str
    timeout: float = Field(_TIMEOUT, gt=0, le=86400, description="Seconds until it is interrupted.")
    wait: _Wait = None

    async def act(self, call: ToolContext) -> ToolResult:
        managed, job = await call.target(), call.job
        job.ahead = [each for each in call.owner.calls() if _is_earlier_cell(each, job)]
        cell = await managed.box.python(
            self.code, timeout=self.timeout, max_output=2 * MAX_OUTPUT, on_output=job.add_output
        )
        return await link_new_files(managed, self.code, await describe_cell(cell), cell.duration)


def _is_earlier_cell(other: RunningCall, job: RunningCall) -> bool:
    return (
        (other.tool, other.box_id) == (job.tool, job.box_id) and other.running and other.started < job.started
    )
