"""The interface of a live box. All of it is called on sandlot's I/O thread, and must not block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..base.errors import Unsupported
from ..model.info import Info
from ..model.results import Stream
from .written import OnProgram, Written


@dataclass(frozen=True, kw_only=True)
class Command:
    """A process to start."""

    command: str | list[str]
    """A script for bash (else sh), or an argument list."""
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to the box's own."""
    stdin: bool = False
    """Whether input will be written. If not, stdin is at its end from the start."""
    pty: tuple[int, int] | None = None
    """Rows and columns, if the command gets a terminal."""
    helper: bool = False
    """`command` names a module of the guest, whose `main` runs in a fork of it. For the capability "sync"."""


class Output(NamedTuple):
    stream: Stream
    data: bytes


@dataclass(frozen=True, kw_only=True)
class Exit:
    status: int
    """The exit code, or minus the number of the signal that ended the process."""
    stopped_for: Literal["asked", "memory", "disk"] | None = None
    """Why it was ended, or lost a child, if that wasn't its own doing. "asked" means `Running.kill`."""
    short_of_memory: bool = False
    """It was killed when asked, but had lost a process for lack of memory before that."""
    output_cut: bool = False
    """Some of its output is known to be missing, as when a process that it started was still writing."""


class Running(ABC):
    """A process that has been started."""

    @abstractmethod
    async def read(self) -> Output | Exit:
        """The next output, and at last the exit. While this isn't called, the process is held up."""

    @abstractmethod
    async def kill(self) -> None:
        """End the process and all that it started, even after it has exited. Return when they are gone."""

    def on_exit(self, callback: Callable[[], None]) -> None:  # noqa: B027
        """Call this when the process has exited, if that is known before its output has been read."""

    async def started(self) -> None:  # noqa: B027
        """Raise now what the first `read` would raise about a bad `cwd`, if that can be known."""

    async def write(self, data: bytes) -> None:
        """Write to stdin, waiting for room. Input that nobody will read is dropped."""
        raise Unsupported("This provider can't give a command input. Write it to a file in the box.")

    async def close_stdin(self) -> None:  # noqa: B027
        """Called after the last `write`."""

    async def signal(self, name: str) -> None:
        """Send a signal, such as "SIGINT", to the process group."""
        raise Unsupported("This provider can't send signals. Use kill().")

    async def resize(self, rows: int, columns: int) -> None:
        raise Unsupported("This provider has no terminals.")

    async def close(self) -> None:  # noqa: B027
        """Let go of the streams, and leave the process as it is. It may be called twice."""


class Connection(ABC):
    """A two-way byte stream. It raises `OSError` once it is broken."""

    @abstractmethod
    async def read(self) -> bytes:
        """Some bytes, or none at the end."""

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def end(self) -> None:
        """Say that nothing more will be written."""

    @abstractmethod
    def close(self) -> None:
        """Let go. Unless `end` came first, the other side may be told that it was cut short."""


class Box(ABC):
    """A live box. Once it has ended, every pending and later call raises `SandboxGone`."""

    id: str
    workdir: str
    info: Info
    vanished = False
    """It has ended for good, as when it was deleted from outside, so even a kept one can't be revived."""
    shared_folder: tuple[Path, str] | None = None
    """A folder of this box's alone on the host, and the path at which the box can read it."""

    @abstractmethod
    async def start(self, command: Command, *, confirm: bool) -> Running:
        """Start a process. `confirm` says that `Running.started` will be called."""

    @abstractmethod
    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, most: int
    ) -> tuple[dict[str, Any], bytes]:
        """Do one of the file operations in docs/architecture.md, with at most `most` bytes in answer."""

    @abstractmethod
    async def ended(self) -> str:
        """Wait until the box can no longer be used, and say why."""

    @abstractmethod
    async def destroy(self, why: str) -> None:
        """End every process, and free all that the box holds. Called once, also after it has died."""

    async def confirm(self) -> None:  # noqa: B027
        """The box is ready for its user. From now on its `ttl` runs, and it is kept if it is to be."""

    async def extend(self, ttl: float | None) -> None:  # noqa: B027
        """The box now ends that many seconds from now, or never. Move any deadline of the provider's."""

    async def public_url(self, port: int) -> str:
        """For the capability "public": a URL at which anyone can reach that port."""
        raise Unsupported(
            f"The {self.info.provider} provider has no public URLs. Leave out public=True, for one that "
            "only this machine can open."
        )

    def abandon(self) -> bool:
        """The interpreter is exiting, and SDKs no longer work. True if `Provider.sweep` must end the box.

        That is then called in a new process. `destroy` or `stop` is still called here, and must do no I/O.
        """
        return False

    async def stop(self, why: str) -> None:
        """For the capability "keep", in place of `destroy`: let go, but keep the files for `revive`."""
        raise NotImplementedError

    async def capture(self) -> dict[str, Any]:
        """For the capability "snapshots": fix the box's files as they are, and describe them in JSON.

        The box's processes go on. What is described lasts until `release`, unless a snapshot's record or
        another box uses it by then. None of the four snapshot calls is cancelled, or overlaps another.
        """
        raise NotImplementedError

    async def make_durable(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Make what was captured survive a crash of the host."""

    async def release(self) -> None:  # noqa: B027
        """Let go of what was captured."""

    async def restore(self, state: Mapping[str, Any]) -> None:
        """End every process, and go back to what was captured, on this box or another."""
        raise NotImplementedError

    def relay(self, accept: Callable[[Connection], None]) -> str:
        """For the capability "egress": hand over each connection to the box's proxy address.

        Returns that address, as a URL. The box must have no other way out.
        """
        raise NotImplementedError

    async def dial(self, address: str, port: int) -> Connection:
        """For the capability "egress": connect to a loopback address in the box."""
        raise NotImplementedError

    async def put(self, name: str, content: bytes) -> str:
        """For the capability "egress": keep a small file of settings in the box, and give its path."""
        raise NotImplementedError

    def written(self) -> Sequence[Written] | None:
        """For the audit: where the host sees the box's writes. Empty while it is halted; None if nowhere."""
        return None

    async def watch_programs(self, on_program: OnProgram) -> None:
        """For `audit="processes"`: from now on, report every program that starts, also after a `restore`."""
        raise Unsupported(
            'This provider can\'t report the programs that a box starts. Leave out audit="processes".'
        )

    async def share(self, source: Path) -> str:
        """For the capability "share": show a host file or folder read-only, and give its path."""
        raise NotImplementedError
