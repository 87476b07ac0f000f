"""The interface of a live box. All of it is called on sandlot's I/O thread, and must not block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..base.errors import Unsupported
from ..model.info import Info
from ..model.results import Stream

# Exit statuses. The numbers are Linux's, whatever the host is.
KILLED = -9
FILE_TOO_LARGE = (-25, 128 + 25)

OnProgram = Callable[[Mapping[str, object] | None], None]
"""Receives each report of a program's start, as the box made it, unchecked. None means no more will come."""


@dataclass(frozen=True, kw_only=True)
class Command:
    """A process to start. sandlot has checked its arguments, and enforces the timeout and output limit."""

    command: str | list[str]
    """A script for bash (or sh, if there is no bash), or an argument list."""
    cwd: str | None = None
    """Where it starts. None is the box's `workdir`, and a relative path starts there."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables to add to the box's own."""
    stdin: bool = False
    """Whether input will be written. If not, stdin is at its end from the start."""
    pty: tuple[int, int] | None = None
    """Rows and columns, if the command gets a terminal."""
    helper: bool = False
    """`command` names a module of the guest, whose `main` runs in a fork of it. For the capability "sync"."""
    user: str | None = None
    """A name, a uid or `user:group`, unless `info.users` is "none". None is the user that the box runs as."""


class Output(NamedTuple):
    """Some bytes that a process wrote to "stdout" or "stderr"."""

    stream: Stream
    data: bytes


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How a process ended."""

    status: int
    """The exit code, or minus the number of the signal that ended the process."""
    stopped_for: Literal["asked", "memory", "disk"] | None = None
    """Why it was ended, or lost a child, if that wasn't its own doing. "asked" means `Running.kill`."""
    short_of_memory: bool = False
    """It was killed when asked, but had lost a process for lack of memory before that."""
    output_cut: bool = False
    """Some of its output is known to be missing, as when a process that it started was still writing."""
    start_error: str | None = None
    """The name of the errno, such as "ENOENT", if the program of an argument list could not be started."""


class Running(ABC):
    """A process that has been started in a box.

    Implement `read` and `kill`, and the rest as the box's capabilities need. The process that
    `StreamBox.execute` returns also needs `write` and `close`.
    """

    @abstractmethod
    async def read(self) -> Output | Exit:
        """Wait for the next output, and at last return the exit. Unread output may block the process."""

    @abstractmethod
    async def kill(self) -> None:
        """End the process and all that it started, even after it has exited. Return when they are gone."""

    def on_exit(self, callback: Callable[[], None]) -> None:  # noqa: B027
        """Have `callback` called when the process exits, if that is known before its output has been read."""

    async def started(self) -> None:  # noqa: B027
        """Wait until it has started. Raise `InvalidCwd` now, if the first `read` would."""

    async def write(self, data: bytes) -> None:
        """For the capability "stdin": write input, waiting for room. Drop input that nobody will read."""
        raise Unsupported("This provider can't give a command input. Write it to a file in the box.")

    async def close_stdin(self) -> None:  # noqa: B027
        """End the input. This is called after the last `write`."""

    async def signal(self, name: str) -> None:
        """For the capability "signals": send a signal, such as "SIGINT", to the process group."""
        raise Unsupported("This provider can't send signals. Use kill().")

    async def resize(self, rows: int, columns: int) -> None:
        """For the capability "pty": change the size of the terminal."""
        raise Unsupported("This provider has no terminals.")

    async def close(self) -> None:  # noqa: B027
        """Close the streams, and leave the process as it is. It may be called twice."""


class Connection(ABC):
    """A two-way byte stream. It raises `OSError` once it is broken."""

    @abstractmethod
    async def read(self) -> bytes:
        """Wait for some bytes. Returns none at the end."""

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Send all of `data`, waiting for room."""

    @abstractmethod
    async def end(self) -> None:
        """Tell the other side that nothing more will be written."""

    @abstractmethod
    def close(self) -> None:
        """Close both directions. Unless `end` came first, the other side may see a reset."""


class Written(NamedTuple):
    """A folder on the host that takes the box's writes to one of its trees."""

    box_path: str
    """The tree's path in the box."""
    folder: Path
    below: Sequence[Path] = ()
    """If `folder` is the top of an overlay: the layers under it, from the top down."""
    generation: int = 0
    """Changes whenever `folder` has been replaced by an empty one."""


class Box(ABC):
    """A live box, as a provider returns it.

    Subclass `StreamBox`, `GuestBox` or `PlainBox`, which implement the abstract methods. Most other methods
    belong to a capability, and are called only if `info.capabilities` has it.

    sandlot calls `confirm` once the box is set up, and ends it with one call of `destroy` or `stop`. Once
    the box has ended, every pending and later call must raise `SandboxGone`.
    """

    id: str
    """Its id, which starts with the provider's name and a hyphen."""
    workdir: str
    """Where commands start, and relative paths with them."""
    info: Info
    """Its isolation level, limits and capabilities."""
    vanished = False
    """It has ended for good, as when it was deleted from outside, so even a kept one can't be revived."""
    why_no_snapshots = ""
    """If it lacks snapshots that its provider's other boxes have: sentences that say why, and what to do."""
    shared_folder: tuple[Path, str] | None = None
    """A folder of this box's alone on the host, and the path at which the box can read it."""
    venv: tuple[str, str] | None = None
    """The path in the box of the virtual environment that sandlot made, and the version of its Python."""

    @abstractmethod
    async def start(self, command: Command, *, confirm: bool) -> Running:
        """Start a process. `confirm` says that `Running.started` will be called."""

    @abstractmethod
    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, max_bytes: int
    ) -> tuple[dict[str, Any], bytes]:
        """Do one of the file operations in docs/architecture.md, such as "read". `data` is what to write.

        Returns:
            The outcome, which has an "errno" if the operation failed, and the reply's data.

        Raises:
            TooLarge: That data is over `max_bytes`.
        """

    @abstractmethod
    async def ended(self) -> str:
        """Wait until the box can no longer be used. Returns why, as a clause such as "it was deleted"."""

    @abstractmethod
    async def destroy(self, why: str) -> None:
        """End every process, and free all that the box holds. Called once, also after it has died."""

    async def confirm(self) -> None:  # noqa: B027
        """Note that the box is ready for its user. From now on its `ttl` runs, and `keep` holds."""

    async def extend(self, ttl: float | None) -> None:  # noqa: B027
        """Move any deadline at the backend: the box now ends that many seconds from now, or never."""

    def stayed_below_memory_limit(self) -> bool:
        """Whether it is known that a kill for memory was the host's doing, and not the box's limit's."""
        return False

    async def public_url(self, port: int) -> str:
        """For the capability "public": return a URL at which anyone can reach that port."""
        raise Unsupported(
            f"The {self.info.provider} provider has no public URLs. Leave out public=True, for one that "
            "only this machine can open."
        )

    def abandon(self) -> bool:
        """Note that the interpreter is exiting, so SDKs no longer work.

        Returns:
            True to have `Provider.sweep` end the box, in a new process. `destroy` or `stop` is still called
            in this one, and must then do no I/O.
        """
        return False

    async def stop(self, why: str) -> None:
        """For the capability "keep", in place of `destroy`: disconnect, and keep the files for `revive`."""
        raise NotImplementedError

    async def capture(self) -> dict[str, Any]:
        """For the capability "snapshots": save the box's files as they are. Its processes go on.

        None of `capture`, `make_durable`, `release` and `restore` is cancelled, or overlaps another.

        Returns:
            JSON that says where the files are, for `restore` and `Spec.snapshot`. They last until `release`,
            unless a snapshot's record or another box uses them by then.
        """
        raise NotImplementedError

    async def make_durable(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Make what was captured survive a crash of the host. A fork alone does not call this."""

    async def release(self) -> None:  # noqa: B027
        """Delete what was captured, unless it has been made durable or is in use."""

    async def restore(self, state: Mapping[str, Any]) -> None:
        """End every process, and go back to what was captured, on this box or another."""
        raise NotImplementedError

    def relay(self, accept: Callable[[Connection], None]) -> str:
        """For the capability "egress": pass each connection to the box's proxy address on to `accept`.

        Returns that address, as a URL. The box must have no other way out.
        """
        raise NotImplementedError

    async def dial(self, address: str, port: int) -> Connection:
        """For the capabilities "egress" and "ports": connect to a loopback address in the box."""
        raise NotImplementedError

    async def put(self, name: str, content: bytes) -> str:
        """For the capability "egress": keep a small file of settings in the box, and return its path."""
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
        """For the capability "share": show a host file or folder read-only, and return its path."""
        raise NotImplementedError
