"""What a handle asks of a keeper, whether that is in this process or another."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ..base.errors import SandboxGone, Unsupported
from ..boxes.interface import Command, Output, Running
from ..model.info import Info
from ..model.results import Result
from ..model.spec import Spec
from ..network.access import AccessRequest, ResolvedAccess
from ..transfer.transfers import Transfers

T = TypeVar("T")


class JobHandle(Protocol):
    """A command, as a handle sees it. `Job` says what each of these does."""

    unread: deque[Output]
    reader: object
    result: Result | None

    @property
    def refusals(self) -> tuple[str, ...]: ...
    async def run(self, timeout: float | None, stdin: bytes | None) -> Result: ...
    async def start(self, timeout: float | None, stdin: bytes | None) -> None: ...
    async def more(self) -> bool: ...
    async def wait(self, timeout: float | None, waiter: object) -> Result: ...
    def leave(self) -> None: ...
    async def kill(self) -> None: ...
    async def abandon(self) -> None: ...
    async def write(self, data: bytes) -> None: ...
    async def close_stdin(self) -> None: ...
    async def signal(self, name: str) -> None: ...
    async def resize(self, rows: int, columns: int) -> None: ...


class InterpreterHandle(Protocol):
    """A box's Python, as a handle sees it. `Interpreter` says what each of these does."""

    async def begin(self, code: str, timeout: float | None, max_output: int, live: bool) -> int: ...
    async def next(self, number: int) -> dict[str, Any]: ...
    async def cancel(self, number: int) -> None: ...


@dataclass(frozen=True)
class Origin:
    """All that a fork starts from, but for diff baselines."""

    provider: str
    spec: Spec
    grant: ResolvedAccess | None
    shared: list[Path]


class Keeper(ABC):
    """The coroutines, and `event`, are for the I/O thread."""

    interpreter: InterpreterHandle

    def __init__(self) -> None:
        self.id = ""
        self.workdir = ""
        self.name: str | None = None
        self.labels: Mapping[str, str] = {}
        self.transfers = Transfers(self)
        self._pid = os.getpid()
        self._obituary = ""

    @property
    def closed(self) -> bool:
        return bool(self._obituary)

    def check(self) -> None:
        if self._pid != os.getpid():
            raise Unsupported(
                f"This handle on {self.id} belongs to the process that this one was forked from. "
                "Use Sandbox.attach(box.id), or create a box in each process."
            )
        if self._obituary:
            raise SandboxGone(self._obituary)

    @property
    @abstractmethod
    def info(self) -> Info: ...

    @property
    @abstractmethod
    def shared_folder(self) -> tuple[Path, str] | None: ...

    @abstractmethod
    def event(self, kind: str, **detail: object) -> None:
        """Every operation passes here. Environments, input and file content never do."""

    @abstractmethod
    def job(self, command: Command, max_output: int) -> JobHandle: ...

    @abstractmethod
    async def start(self, command: Command, *, confirm: bool) -> Running: ...

    @abstractmethod
    async def with_watchdog(self, work: Awaitable[T]) -> T:
        """Await what a healthy box does in good time. If it doesn't, the box is ended."""

    @abstractmethod
    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, most: int
    ) -> tuple[dict[str, Any], bytes]: ...

    @abstractmethod
    async def widen(self, grant: ResolvedAccess, access: AccessRequest | None = None) -> dict[str, str]: ...

    @abstractmethod
    async def narrow(self, grant: ResolvedAccess) -> None: ...

    @abstractmethod
    async def share(self, source: Path) -> str: ...

    @abstractmethod
    async def expose(self, port: int, public: bool) -> str: ...

    @abstractmethod
    async def settle(self) -> None:
        """Bring the audit log up to date, unless the box has ended."""

    @abstractmethod
    async def snapshot(self, snapshot_id: str, name: str | None) -> dict[str, Any]: ...

    @abstractmethod
    async def rollback(self, record: dict[str, Any]) -> None: ...

    @abstractmethod
    def origin(self, count: int, access: AccessRequest | None) -> AbstractAsyncContextManager[Origin]:
        """The box's files at one moment, which `count` forks may start from during the block."""

    @abstractmethod
    async def extend(self, ttl: float | None, sliding: bool) -> None: ...

    @abstractmethod
    async def stop(self, if_unused: bool) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """Let go. A box that is kept, or that another process owns, goes on."""

    @abstractmethod
    async def destroy(self) -> None: ...
