"""One call of a tool, and the base of the tools that need the server's state."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from sandlot.tools import Arguments, RecordedCall, ToolResult, record_call

from . import _network_questions
from ._boxes import BoxManager
from ._host_files import HostFiles
from ._jobs import RunningCall
from ._owner import DEFAULT, ManagedBox, Owner
from ._settings import Settings, Topic
from ._snapshots import SnapshotNamespace

T = TypeVar("T")


@dataclass(frozen=True)
class ServerState:
    """What all calls share."""

    settings: Settings
    manager: BoxManager
    snapshots: SnapshotNamespace
    files: HostFiles


@dataclass(kw_only=True)
class ToolContext:
    """What a tool needs for one call: the server's state, the caller, and the box that was named."""

    state: ServerState
    owner: Owner
    job: RunningCall
    handle: str
    arguments: dict[str, object]
    can_ask: bool
    """Whether the client can put a question to its user."""
    wait_limit: float
    """The most seconds that the client can be kept waiting."""
    record: RecordedCall = field(default_factory=RecordedCall)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def may_ask(self, topic: Topic) -> bool:
        return self.can_ask and topic in self.state.settings.ask

    async def target(self) -> ManagedBox:
        """Return the box that the call is for, which is in use until the call ends, and logs the call."""
        if self.handle != DEFAULT:
            return await self.use(self.owner.find(self.handle))
        self.job.is_starting = True
        try:
            managed = await self.state.manager.default(self.owner)
        finally:
            self.job.is_starting = False
        if self.owner.loss:
            self.owner.notify(self.owner.loss)
            self.owner.loss = ""
        return await self.use(managed)

    async def use(self, managed: ManagedBox) -> ManagedBox:
        """Like `target`, for a box that the call has found in another way."""
        owner, manager = self.owner, self.state.manager
        self.cleanup.enter_context(manager.using(managed))
        if self.may_ask("network"):
            managed.watching = managed.watching or manager.start(_network_questions.watch(managed))
            await asyncio.shield(managed.watching)
        self.record = self.cleanup.enter_context(record_call(managed.box, self.job.tool, self.arguments))
        self.job.box_id = managed.box.id
        owner.questions.wake()
        return managed


class Action(Arguments):
    """The base of the server's own tools: its fields are the arguments, and `act` does the work."""

    async def act(self, call: ToolContext) -> ToolResult:
        raise NotImplementedError

    def max_wait(self, usual: float, limit: float) -> float:
        """Return the seconds until the model gets a handle. The client can wait for at most `limit`."""
        return usual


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
