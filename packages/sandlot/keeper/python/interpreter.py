"""A box's Python: cells take turns in one kernel, which is replaced when it dies.

`begin`, `next` and `cancel` take and give only plain data, so that they can be called over a socket.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...base.errors import Conflict
from ...base.loop import start_task

if TYPE_CHECKING:
    from ..local import LocalKeeper
    from .cell_run import Turn
    from .kernel_process import Kernel

# A cell is interrupted twice, and has this long to stop each time.
GRACE = 2.0
_START_TIME = 60.0
_ERROR_END = 500
_LOST = "Earlier variables and imports are gone."


class Interpreter:
    """Most boxes never run a cell, so what that needs is imported late."""

    def __init__(self, keeper: LocalKeeper) -> None:
        self._keeper = keeper
        self._kernel: Kernel | None = None
        self._turns: dict[int, Turn] = {}
        self._numbers = itertools.count(1)
        self._one_at_a_time = asyncio.Lock()
        # A loss of state that no caller has heard of yet.
        self._untold = ""

    async def begin(self, code: str, timeout: float | None, max_output: int, live: bool) -> int:
        """The cell is queued by the first `next`, so that none runs whose number never reached its caller."""
        from .cell_run import Turn

        self._keeper.require("python", "has no Python. Use run, or an image with Python 3.9 or later.")
        self._turns[number := next(self._numbers)] = Turn(code, timeout, max_output, live)
        return number

    async def next(self, number: int) -> dict[str, Any]:
        """`{"output": [...]}` while there is live output, and at last `{"cell": fields}`."""
        if (turn := self._turns.get(number)) is None:
            raise Conflict("That cell has ended, or was cancelled.")
        if turn.task is None:
            turn.task = start_task(self._take_turn(turn))
            turn.task.add_done_callback(lambda _: turn.wake())
        task = turn.task
        await self._until(turn, lambda: bool(turn.unread) or task.done())
        if turn.unread:
            return {"output": turn.read()}
        if self._turns.pop(number, None) is None:
            raise Conflict("That cell was cancelled.")
        return {"cell": task.result()}

    async def cancel(self, number: int) -> None:
        """Interrupt the cell, and wait until it has stopped."""
        turn = self._turns.pop(number, None)
        if turn is None or turn.task is None:
            return
        turn.stop("cancelled")
        if turn.task.done():
            self._untold = self._untold or turn.loss
        elif not turn.has_kernel:
            turn.task.cancel()
        await asyncio.wait([turn.task])

    async def _take_turn(self, turn: Turn) -> dict[str, Any]:
        async with self._one_at_a_time:
            turn.has_kernel = True
            keeper, ref, began = self._keeper, os.urandom(6).hex(), time.monotonic()
            keeper.event("python", ref=ref, code=turn.code, reason="running")
            refused = keeper.gate.refusal_count if keeper.gate else 0
            reason = "gone"
            try:
                reason, explanation = await self._run(turn)
            finally:
                if self._kernel:
                    self._kernel.turn = None
                cell, duration = turn.outcome(), time.monotonic() - began
                turn.stop("ended")
                ok = reason == "finished" and cell["error"] is None
                keeper.event(
                    "python",
                    of=ref,
                    ok=ok,
                    error=cell["error"] and cell["error"][-_ERROR_END:],
                    reason=reason,
                    restarted=bool(turn.loss),
                    duration=duration,
                )
            if turn not in self._turns.values():
                self._untold = turn.loss
        return cell | {
            "error": cell["error"] or (None if ok else explanation),
            "reason": reason,
            "restarted": bool(turn.loss),
            "explanation": explanation,
            "refusals": list(keeper.gate.refusals_since(refused)) if keeper.gate else [],
            "duration": duration,
        }

    async def _run(self, turn: Turn) -> tuple[str, str]:
        """The cell's reason and explanation."""
        kernel = await self._kernel_for(turn)
        before = turn.loss and f"This cell ran in a new Python. {turn.loss} {_LOST}"

        def over() -> bool:
            return turn.ended or kernel.death is not None

        if not await self._until(turn, lambda: kernel.ready or over(), _START_TIME) or not kernel.ready:
            self._kernel, self._untold, turn.loss = None, turn.loss, ""
            why = kernel.death[1] if kernel.death else f"It did not answer for {_START_TIME:g} s."
            turn.stop("ended")
            await kernel.kill()
            return "crash", f"The box's `python` could not be started. {why}"
        if turn.stopped_for:
            return turn.stopped_for, ""
        await kernel.send(turn)
        if not await self._until(turn, lambda: over() or bool(turn.stopped_for), turn.timeout):
            turn.stop("timeout")
        for _ in range(2):
            # Until it has started, an interrupt would be ignored.
            if await self._until(turn, lambda: turn.started or over(), GRACE) and not over():
                await kernel.interrupt()
                await self._until(turn, over, GRACE)

        reason: str = turn.stopped_for or "finished"
        what = (
            f"The cell timed out after {turn.timeout:g} s" if reason == "timeout" else "A cell was cancelled"
        )
        if turn.ended:
            kept = f"{what}, and was interrupted. Its variables are kept." if turn.stopped_for else ""
            return reason, f"{before} {kept}".strip()
        self._kernel = None
        if kernel.death:
            reason, turn.loss = kernel.death
        else:
            turn.loss = f"{what} and ignored the interrupt, so Python was killed."
            await kernel.kill()
        self._keeper.check()
        return reason, f"{turn.loss} The next cell gets a new Python. {_LOST}"

    async def _kernel_for(self, turn: Turn) -> Kernel:
        from .kernel_process import Kernel

        if self._kernel and self._kernel.ending:
            await self._kernel.kill()
        self._keeper.check()
        if self._kernel and self._kernel.death:
            self._untold = self._kernel.death[1]
            self._kernel = None
        turn.loss, self._untold = self._untold, ""
        self._kernel = self._kernel or Kernel(self._keeper, turn)
        self._kernel.turn = turn
        return self._kernel

    async def _until(self, turn: Turn, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """False if the time was up first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._keeper.check()
                    with self._keeper.waking(turn.changed):
                        await turn.changed.wait()
        return condition()
