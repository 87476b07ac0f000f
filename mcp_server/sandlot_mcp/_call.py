"""One call of a tool, and the base of the tools that need the server's state."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from sandlot.tools import Arguments, RecordedCall, ToolResult, record_call

from ._boxes import DEFAULT, BoxManager, ManagedBox, Owner
from ._shared_folder import SharedFolder
from ._snapshots import SnapshotNamespace

T = TypeVar("T")


@dataclass(kw_only=True)
class ToolContext:
    """What a tool needs for one call: the server's state, the caller, and the box that was named."""

    manager: BoxManager
    snapshots: SnapshotNamespace
    root: SharedFolder | None
    owner: Owner
    handle: str
    tool: str
    arguments: dict[str, object]
    record: RecordedCall = field(default_factory=RecordedCall)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    notice: str = ""

    async def target(self) -> ManagedBox:
        """Return the box that the call is for, which is in use until the call ends, and logs the call."""
        if self.handle == DEFAULT:
            managed = await self.manager.default(self.owner)
            self.notice, self.owner.notice = self.owner.notice, ""
        else:
            managed = self.owner.find(self.handle)
        self.cleanup.enter_context(self.manager.using(managed))
        self.record = self.cleanup.enter_context(record_call(managed.box, self.tool, self.arguments))
        return managed

    @contextlib.asynccontextmanager
    async def lock_root(self) -> AsyncIterator[SharedFolder]:
        """Lock the shared folder on the host for this call."""
        assert self.root
        async with self.root.lock:
            yield self.root


class Action(Arguments):
    """The base of the server's own tools: its fields are the arguments, and `act` does the work."""

    async def act(self, call: ToolContext) -> ToolResult:
        raise NotImplementedError


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread. A cancellation waits for it, so that locks are held until it is done."""
    return await run_to_completion(asyncio.to_thread(work))


async def run_to_completion(work: Awaitable[T]) -> T:
    """Await `work`. If cancelled, let it finish first."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await future
        raise
