"""Whether a box has ended, and why."""

import asyncio

from ..base.errors import SandboxGone


class AtLimit(str):
    """A reason for a box's end that is its own doing: it reached a limit, such as its memory or its `ttl`.

    `why_gone` can return one in place of a plain string. `map` then does not try the item again.
    """


class EndState:
    """Records the end of a box, for calls to check and for tasks to wait on. The first reason stays."""

    def __init__(self) -> None:
        self.reason = ""
        """A clause, such as "it was deleted". Empty while the box lives."""
        self.message = ""
        """What `SandboxGone` says. Empty while the box lives."""
        self._event = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self._event.is_set()

    def end(self, box_id: str, reason: str, *, restartable: bool = False, message: str = "") -> None:
        """Record the end. `restartable` is for a kept box that has only stopped, and still has its files.

        `message` replaces the usual sentence.
        """
        if self.ended:
            return
        self.reason = reason
        self.message = message or (
            f"The box {box_id} has stopped: {reason}. Attach to it again, which starts it with its files."
            if restartable
            else f"The box {box_id} is gone: {reason}. Create a new one."
        )
        self._event.set()

    def check(self) -> None:
        """Raise `SandboxGone` if the box has ended."""
        if self.ended:
            raise SandboxGone(self.message)

    async def wait(self) -> str:
        """Wait until the box has ended, and return the reason."""
        await self._event.wait()
        return self.reason
