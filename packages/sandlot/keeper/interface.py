"""What a handle asks of a keeper, whether that is in this process or in another."""

import asyncio
import contextlib
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ..base.errors import InvalidArgument, Unsupported
from ..base.loop import run_all
from ..boxes.end_state import EndState
from ..boxes.interface import Command, Output, Running
from ..model.info import Info
from ..model.results import Result
from ..model.spec import Spec
from ..network.access import AccessRequest, ResolvedAccess
from ..project.pushes import Push
from ..project.report import SetupReport
from ..providers import discovery
from ..providers.base import Provider
from ..state import snapshot_records
from ..transfer.report import TransferReport
from ..transfer.transfers import Transfers
from .recipe import Recipe

T = TypeVar("T")

_MAX_PARALLEL_FORKS = 16


def new_key() -> str:
    """Name something before starting it, so that it can be cleaned up even if the reply is missed."""
    return os.urandom(6).hex()


@dataclass(frozen=True)
class SpawnOptions:
    """The arguments of `spawn` that only the keeper needs."""

    labels: Mapping[str, str] = field(default_factory=dict)
    grant: str | None = None
    """The key of a grant, which is not revoked before the process has ended."""
    keep: bool = True


def new_process_id() -> str:
    # It starts with a letter, so that neither it nor its start can be taken for a PID.
    return f"p{new_key()[1:]}"


class ProcessHandle(Protocol):
    """A command that has been started, by this handle or by another."""

    id: str
    unread: deque[Output]
    """Live output. The reader takes it from here in its own thread, so a cancelled wait loses none."""
    reader: object
    """The thread or task that is reading `unread`."""
    skipped: int
    """How many bytes of output were no longer kept when this reader came to them."""

    async def wait_for_output(self) -> bool:
        """Wait until `unread` has something. Returns False once the command has ended and all is read."""

    def stop_reading(self) -> None:
        """Say, from any thread, that the reader has left, so that `wait` does not block on it."""

    async def abandon(self) -> None:
        """Kill the command if this handle started it, and ignore it if the box has ended."""

    def release(self) -> None:
        """Say that this handle will never read again, so that the command does not block on its output."""

    @property
    def result(self) -> Result | None: ...
    @property
    def refusals(self) -> tuple[str, ...]: ...
    async def wait(self, timeout: float | None, waiter: object) -> Result: ...
    async def observe(self) -> Result: ...
    async def recent(self) -> list[Output]: ...
    async def kill(self) -> None: ...
    async def write(self, data: bytes) -> None: ...
    async def close_stdin(self) -> None: ...
    async def signal(self, name: str) -> None: ...
    async def resize(self, rows: int, columns: int) -> None: ...


class JobHandle(ProcessHandle, Protocol):
    """One command in a box. Call one of `run`, `start` and `spawn`, once."""

    async def run(self, timeout: float | None, stdin: bytes | None) -> Result:
        """Run the command to its end, without live output."""

    async def start(self, timeout: float | None, stdin: bytes | None) -> None:
        """Start the command, with live output."""

    async def spawn(self, timeout: float | None, options: SpawnOptions) -> None:
        """Like `start`, for a command that may outlive its caller, and stays listed after it has ended."""


class InterpreterHandle(Protocol):
    """A box's Python interpreter. Arguments and results are plain data, so that they can cross a socket."""

    async def begin(self, key: str, code: str, timeout: float | None, max_output: int, live: bool) -> None:
        """Add a cell, which the first `next` queues. If this or `next` is interrupted, call `cancel`."""

    async def declare(self, key: str, inputs: dict[str, int], outputs: list[str]) -> None:
        """Before a cell is queued: give the names and sizes of its inputs, and the names of its outputs."""

    async def write(self, key: str, chunk: bytes) -> bool:
        """Queue the cell, and give it the next chunk of its inputs. Returns False if it has stopped."""

    async def next(self, key: str) -> dict[str, Any]:
        """Return `{"output": [...]}` with live output and variables' chunks, and last `{"cell": fields}`."""

    async def cancel(self, key: str) -> None:
        """Interrupt the cell, and wait until it has stopped."""


class NetworkHandle(Protocol):
    """Lasting changes to a box's network policy, and the questions that lead to some of them."""

    async def allow(self, request: AccessRequest) -> list[str]:
        """Add entries, and return warnings for the user. Don't cancel this, or `disallow`."""

    async def disallow(self, request: AccessRequest) -> list[str]: ...

    async def watch(self, key: str, timeout: float) -> None:
        """Hold refused connections for an answer, until `unwatch(key)`. Call that even if this fails."""

    async def next_refusal(self, key: str) -> dict[str, Any] | None:
        """Wait for a `Refusal` to `answer`, and return its fields. None after `unwatch`, or the end."""

    async def answer(self, key: str, yes: bool) -> None: ...
    async def unwatch(self, key: str) -> None: ...


@dataclass(frozen=True)
class CreateRequest:
    """The checked arguments of `Sandbox.create`, or their equivalent for a fork."""

    providers: list[Provider]
    """To try in order."""
    spec: Spec
    access: ResolvedAccess | None
    """None if neither `network` nor `secrets` was given."""
    recipe: Recipe | None = None
    pushes: tuple[Push, ...] = ()
    baselines_of: str | None = None
    """The id of the snapshot that `spec` starts from, whose baselines the pushes build on."""


@dataclass(frozen=True)
class ForkSource:
    """Everything that a fork starts from, except diff baselines."""

    provider: str
    spec: Spec
    access: ResolvedAccess | None
    shared: list[Path]


class Keeper(ABC):
    """Owns one box, or stands in for its owner. Call the coroutines, and `event`, on the I/O thread.

    A method without a docstring does what `Sandbox`'s method of that name does.
    """

    interpreter: InterpreterHandle
    network: NetworkHandle

    def __init__(self) -> None:
        self.id = ""
        self.workdir = ""
        self.name: str | None = None
        self.labels: Mapping[str, str] = {}
        self.transfers = Transfers(self)
        self.setup: SetupReport | None = None
        self.pushed: list[TransferReport] = []
        self._pid = os.getpid()
        self.end_state = EndState()

    @property
    def closed(self) -> bool:
        return self.end_state.ended

    @property
    def _inherited(self) -> bool:
        """Whether this process is a fork of the one that made the keeper. The box stays the parent's."""
        return self._pid != os.getpid()

    def check(self) -> None:
        """Raise if the box has ended, or if this process may not use it."""
        if self._inherited:
            raise Unsupported(
                f"This handle on {self.id} belongs to the process that this one was forked from. "
                "Use Sandbox.attach(box.id), or create a box in each process."
            )
        self.end_state.check()

    async def with_watchdog(self, work: Awaitable[T]) -> T:
        """Await something that a healthy box does quickly. The box's owner ends it if that takes too long."""
        return await work

    async def fork(
        self, children: Sequence["Keeper"], network: AccessRequest | None, identify: Callable[[Spec], Spec]
    ) -> None:
        """Give each of `children` a copy of this box. Don't cancel this. If it fails, destroy them."""
        slots = asyncio.Semaphore(_MAX_PARALLEL_FORKS)

        async def create(child: Keeper) -> None:
            async with slots:
                await child.create(CreateRequest([provider], spec, source.access and source.access.copy()))
                await child.transfers.inherit(baselines)
                for path in source.shared:
                    # It may have been deleted on the host since.
                    with contextlib.suppress(InvalidArgument):
                        await child.share(path)

        async with self.fork_source(len(children), network) as source:
            baselines = await self.transfers.state()
            provider, spec = discovery.load(source.provider), identify(source.spec)
            await run_all(map(create, children))

    @abstractmethod
    async def create(self, request: CreateRequest) -> None:
        """Make this keeper's box. If this fails or is cancelled, call `destroy`."""

    @property
    @abstractmethod
    def info(self) -> Info: ...

    @property
    @abstractmethod
    def shared_folder(self) -> tuple[Path, str] | None: ...

    @abstractmethod
    async def spec(self) -> Spec:
        """What the box was created with."""

    @abstractmethod
    def event(self, kind: str, **detail: object) -> None:
        """Record an operation in the audit log. Never pass environments, input or file content."""

    @abstractmethod
    def job(self, command: Command, max_output: int | None) -> JobHandle: ...

    @abstractmethod
    async def processes(self, children: bool) -> list[dict[str, Any]]:
        """Return the fields of each `ProcessRecord`."""

    @abstractmethod
    async def process(self, process_id: str, tail: int | None) -> ProcessHandle: ...

    @abstractmethod
    async def start(self, command: Command, *, confirm: bool) -> Running:
        """Start a process for sandlot's own use, with no timeout, output capture or audit event."""

    @abstractmethod
    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, max_bytes: int
    ) -> tuple[dict[str, Any], bytes]: ...

    @abstractmethod
    async def grant(self, key: str, request: AccessRequest) -> dict[str, str]:
        """Widen the network policy until `revoke(key)`. Call that even if this fails or is cancelled."""

    @abstractmethod
    async def revoke(self, key: str) -> None: ...

    @abstractmethod
    async def share(self, source: Path) -> str: ...

    @abstractmethod
    async def expose(self, port: int, public: bool) -> str: ...

    @abstractmethod
    async def flush_audit(self) -> None:
        """Bring the audit log up to date, unless the box has ended."""

    @abstractmethod
    async def snapshot(self, snapshot_id: str, name: str | None) -> snapshot_records.Record: ...

    @abstractmethod
    async def rollback(self, record: snapshot_records.Record) -> None: ...

    @abstractmethod
    def fork_source(
        self, count: int, network: AccessRequest | None
    ) -> contextlib.AbstractAsyncContextManager[ForkSource]:
        """Capture the box's files, for `count` forks to start from during the block."""

    @abstractmethod
    async def extend(self, ttl: float | None, sliding: bool) -> None: ...

    @abstractmethod
    async def stop(self, if_unused: bool) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def destroy(self) -> None: ...


async def close_all(keepers: Iterable[Keeper]) -> None:
    await run_all(keeper.close() for keeper in keepers)


async def destroy_all(keepers: Iterable[Keeper]) -> None:
    await run_all(keeper.destroy() for keeper in keepers)
