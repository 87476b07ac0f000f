"""A box's Python interpreter: cells run one at a time in a kernel, which is replaced when it dies."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...base.errors import Conflict
from ...base.loop import background, start_task
from ..context import BoxContext
from ..hints import hint_for

if TYPE_CHECKING:
    from .cell_run import CellRun
    from .kernel_process import KernelProcess

# A cell is interrupted twice, and has this long to stop each time.
INTERRUPT_TIMEOUT = 2.0
_START_TIMEOUT = 60.0
_AUDITED_ERROR_SIZE = 500
_STATE_LOST = "Earlier variables and imports are gone."


class Interpreter:
    """Implements `InterpreterHandle`. Most boxes never run a cell, so what that needs is imported late."""

    def __init__(self, context: BoxContext) -> None:
        self._context = context
        self._kernel: KernelProcess | None = None
        self._cells: dict[str, CellRun] = {}
        self._lock = asyncio.Lock()
        self._unreported_restart = ""  # Why the last kernel died. The next cell reports it.

    async def begin(self, key: str, code: str, timeout: float | None, max_output: int, live: bool) -> None:
        from .cell_run import CellRun

        self._context.require("python", "has no Python. Use run, or an image with Python 3.9 or later.")
        self._cells[key] = CellRun(code, timeout, max_output, live)

    async def declare(self, key: str, inputs: dict[str, int], outputs: list[str]) -> None:
        from .cell_variables import CellVariables

        self._find(key).variables = CellVariables(inputs, outputs)

    async def write(self, key: str, chunk: bytes) -> bool:
        cell = self._find(key)
        task, variables = self._queue(key, cell), cell.variables
        await self._wait_until(cell, lambda: variables.pending is None or task.done())
        if task.done() or cell.stop_reason:
            return False
        variables.pending = chunk
        cell.wake()
        return True

    async def next(self, key: str) -> dict[str, Any]:
        cell = self._find(key)
        task = self._queue(key, cell)
        await self._wait_until(cell, lambda: bool(cell.unread) or task.done())
        if cell.unread:
            return {"output": cell.read()}
        if self._cells.pop(key, None) is None:
            raise Conflict("That cell was cancelled.")
        return {"cell": task.result()}

    async def cancel(self, key: str) -> None:
        cell = self._cells.pop(key, None)
        if cell is None or cell.task is None:
            return
        cell.stop("cancelled")
        if cell.task.done():
            self._unreported_restart = self._unreported_restart or cell.restart_message
        elif not cell.has_kernel:
            cell.task.cancel()
        await asyncio.wait([cell.task])

    def _find(self, key: str) -> CellRun:
        if key not in self._cells:
            raise Conflict("That cell has ended, or was cancelled.")
        return self._cells[key]

    def _queue(self, key: str, cell: CellRun) -> asyncio.Task[dict[str, Any]]:
        if cell.task is None:
            cell.task = start_task(self._run_when_free(key, cell))
            cell.task.add_done_callback(lambda _: cell.wake())
        return cell.task

    async def _run_when_free(self, key: str, cell: CellRun) -> dict[str, Any]:
        async with self._lock:
            cell.has_kernel = True
            context, began = self._context, time.monotonic()
            inputs = {"inputs": cell.variables.inputs} if cell.variables.inputs else {}
            context.event("python", ref=key, code=cell.code, reason="running", **inputs)
            first_refusal = context.refusal_count
            reason = "gone"
            try:
                reason, explanation = await self._run(cell)
            finally:
                if self._kernel:
                    self._kernel.cell = None
                fields, duration = cell.fields(), time.monotonic() - began
                cell.stop("ended")
                ok = reason == "finished" and fields["error"] is None
                ending = {"reason": reason, "restarted": bool(cell.restart_message), "duration": duration}
                error = fields["error"] and fields["error"][-_AUDITED_ERROR_SIZE:]
                outputs = {"outputs": cell.variables.outputs} if cell.variables.outputs else {}
                context.event("python", of=key, ok=ok, error=error, **ending, **outputs)
            if key not in self._cells:
                self._unreported_restart = cell.restart_message
        refusals, output = context.refusals_since(first_refusal), fields["output"] + (fields["error"] or "")
        return {
            **fields,
            **ending,
            "error": fields["error"] or (None if ok else explanation),
            "explanation": explanation,
            "refusals": refusals,
            "hint": hint_for(output, context.box.info, failed=not ok, refused=bool(refusals)),
        }

    async def _run(self, cell: CellRun) -> tuple[str, str]:
        """Run a cell in the kernel, and return its `reason` and `explanation`."""
        kernel = await self._kernel_for(cell)
        restart = cell.restart_message
        before = restart and f"This cell ran in a new Python. {restart} {_STATE_LOST}"

        def finished() -> bool:
            return cell.ended or kernel.death is not None

        await self._wait_until(cell, lambda: kernel.ready or finished(), _START_TIMEOUT)
        if not kernel.ready:
            self._kernel = None
            self._unreported_restart, cell.restart_message = cell.restart_message, ""
            why = kernel.death[1] if kernel.death else f"It did not answer for {_START_TIMEOUT:g} s."
            cell.stop("ended")
            await kernel.kill()
            return "crash", f"The box's `python` could not be started. {why}"
        if cell.stop_reason:
            return cell.stop_reason, ""
        await kernel.send(cell)
        if cell.variables.inputs:
            # It ends by itself, once the cell is stopped or has ended.
            background(kernel.send_inputs(cell))
        if not await self._wait_until(cell, lambda: finished() or bool(cell.stop_reason), cell.timeout):
            cell.stop("timeout")
        for _ in range(2):
            # Until it has started, an interrupt would be ignored.
            await self._wait_until(cell, lambda: cell.started or finished(), INTERRUPT_TIMEOUT)
            if cell.started and not finished():
                await kernel.interrupt()
                await self._wait_until(cell, finished, INTERRUPT_TIMEOUT)

        reason: str = cell.stop_reason or "finished"
        what = (
            f"The cell timed out after {cell.timeout:g} s" if reason == "timeout" else "A cell was cancelled"
        )
        if cell.ended:
            kept = f"{what}, and was interrupted. Its variables are kept." if cell.stop_reason else ""
            return reason, f"{before} {kept}".strip()
        self._kernel = None
        if kernel.death:
            reason, cell.restart_message = kernel.death
        else:
            cell.restart_message = f"{what} and ignored the interrupt, so Python was killed."
            await kernel.kill()
        self._context.check()
        return reason, f"{cell.restart_message} The next cell gets a new Python. {_STATE_LOST}"

    async def _kernel_for(self, cell: CellRun) -> KernelProcess:
        from .kernel_process import KernelProcess

        if self._kernel and self._kernel.exited:
            await self._kernel.kill()
        self._context.check()
        if self._kernel and self._kernel.death:
            self._unreported_restart = self._kernel.death[1]
            self._kernel = None
        cell.restart_message, self._unreported_restart = self._unreported_restart, ""
        self._kernel = self._kernel or KernelProcess(self._context, cell)
        self._kernel.cell = cell
        return self._kernel

    async def _wait_until(
        self, cell: CellRun, condition: Callable[[], bool], seconds: float | None = None
    ) -> bool:
        """Wait until `condition` holds. Returns False if `seconds` pass first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._context.check()
                    await self._context.wait_for(cell.changed)
        return condition()
