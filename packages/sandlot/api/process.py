"""A command that is running in a box."""

import codecs
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Self

from ..base import signals
from ..base.errors import InvalidArgument
from ..base.loop import caller, on_loop, run_sync
from ..keeper.interface import ProcessHandle
from ..keeper.rpc.client_job import when_dropped
from ..model import arguments
from ..model.results import Chunk, Result, Stream


def stream_decoders() -> dict[Stream, codecs.IncrementalDecoder]:
    decoder = codecs.getincrementaldecoder("utf-8")
    return {"stdout": decoder("replace"), "stderr": decoder("replace")}


@dataclass(frozen=True, kw_only=True)
class ProcessRecord:
    """A process in a box, as `Sandbox.processes` lists it."""

    id: str
    """For `Sandbox.process`."""
    command: str | list[str]
    started: datetime
    labels: Mapping[str, str] = field(default_factory=dict)
    running: bool = True
    exit_code: int | None = None
    pty: bool = False
    """Whether it has a terminal."""
    has_reader: bool = False
    """Whether some handle is reading its output now."""
    detached: bool = False
    """Whether whoever spawned it has never read it or waited for it, or left before its end."""
    pid: int | None = None
    """Its PID in the box, while it runs. For a process that another one started, this is also the `id`."""
    parent: str | None = None
    """The id of the listed process that started it, if any."""


def make_record(given: Mapping[str, Any]) -> ProcessRecord:
    # A newer keeper may send more.
    known = {each.name: given[each.name] for each in fields(ProcessRecord) if each.name in given}
    known["started"] = datetime.fromtimestamp(given["started"], UTC)
    return ProcessRecord(**known)


def check_id(process_id: object) -> str:
    if type(process_id) is int:
        return str(process_id)
    if not isinstance(process_id, str) or not process_id.strip():
        raise InvalidArgument(f"id={process_id!r:.80} is not a process's id. Take one from box.processes().")
    return process_id.strip()


class AsyncProcess:
    """A command, from `AsyncSandbox.spawn` or `AsyncSandbox.process`.

    `async for` gives each `Chunk` of output. One from `spawn` is killed at the end of an `async with` block.
    """

    def __init__(self, job: ProcessHandle) -> None:
        self._job = job
        self._decoders = stream_decoders()
        when_dropped(self, job.release)

    @property
    def id(self) -> str:
        """The process's id, with which any handle on the box can find it."""
        return self._job.id

    @property
    def skipped(self) -> int:
        """How many bytes iterating has left out, since they were no longer kept. See `Sandbox.process`."""
        return self._job.skipped

    @property
    def result(self) -> Result | None:
        """The result, or None while the process is running."""
        return self._job.result

    @property
    def refusals(self) -> tuple[str, ...]:
        """The last few requests that the network policy has refused since the process began."""
        return self._job.refusals

    async def recent(self) -> list[Chunk]:
        """Return the last 1 MiB of output, without waiting for more. Iterating is not affected."""
        decoders, outputs = stream_decoders(), await on_loop(self._job.recent())
        return [Chunk(stream, data, decoders[stream].decode(data)) for stream, data in outputs]

    async def write(self, data: bytes | str) -> None:
        """Write `data` to the process's stdin."""
        await on_loop(self._job.write(arguments.encoded("data", data)))

    async def close_stdin(self) -> None:
        """End the input. On a terminal this types Ctrl-D."""
        await on_loop(self._job.close_stdin())

    async def send_signal(self, signal: int | str) -> None:
        """Send a `signal`, such as `"SIGINT"`, to the process and its group."""
        if (name := signals.name_of(signal)) is None:
            raise InvalidArgument(f'signal={signal!r} is not a signal. Give one such as "SIGINT".')
        await on_loop(self._job.signal(name))

    async def resize(self, rows: int, columns: int) -> None:
        """Set the `rows` and `columns` of the process's terminal."""
        await on_loop(self._job.resize(*arguments.terminal(rows, columns)))

    async def kill(self) -> None:
        """Kill the process and its children. Returns when they are gone."""
        await on_loop(self._job.kill(), cancellable=False)

    async def wait(self, timeout: arguments.Seconds | None = None) -> Result:
        """Wait for the process to end. A `timeout` kills it, as does a cancellation if from `spawn`."""
        return await on_loop(self._job.wait(arguments.timeout(timeout), caller()))

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        try:
            while chunk := await self._next():
                yield chunk
        finally:
            self._job.stop_reading()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await on_loop(self._job.abandon(), cancellable=False)

    async def _next(self) -> Chunk | None:
        job = self._job
        job.reader = caller()
        while len(job.unread) or await on_loop(job.wait_for_output()):
            try:
                stream, data = job.unread.popleft()
            except IndexError:
                continue
            return Chunk(stream, data, self._decoders[stream].decode(data))
        for stream, decoder in self._decoders.items():
            if rest := decoder.decode(b"", final=True):
                return Chunk(stream, b"", rest)
        return None


class Process:
    """A command, from `Sandbox.spawn` or `Sandbox.process`.

    Iterating gives each `Chunk` of output. One from `spawn` is killed at the end of a `with` block.
    """

    def __init__(self, aio: AsyncProcess) -> None:
        self.aio = aio

    @property
    def id(self) -> str:
        """The process's id, with which any handle on the box can find it."""
        return self.aio.id

    @property
    def skipped(self) -> int:
        """How many bytes iterating has left out, since they were no longer kept. See `Sandbox.process`."""
        return self.aio.skipped

    @property
    def result(self) -> Result | None:
        """The result, or None while the process is running."""
        return self.aio.result

    @property
    def refusals(self) -> tuple[str, ...]:
        """The last few requests that the network policy has refused since the process began."""
        return self.aio.refusals

    def recent(self) -> list[Chunk]:
        """Return the last 1 MiB of output, without waiting for more. Iterating is not affected."""
        return run_sync(self.aio.recent())

    def write(self, data: bytes | str) -> None:
        """Write `data` to the process's stdin."""
        run_sync(self.aio.write(data))

    def close_stdin(self) -> None:
        """End the input. On a terminal this types Ctrl-D."""
        run_sync(self.aio.close_stdin())

    def send_signal(self, signal: int | str) -> None:
        """Send a `signal`, such as `"SIGINT"`, to the process and its group."""
        run_sync(self.aio.send_signal(signal))

    def resize(self, rows: int, columns: int) -> None:
        """Set the `rows` and `columns` of the process's terminal."""
        run_sync(self.aio.resize(rows, columns))

    def kill(self) -> None:
        """Kill the process and its children. Returns when they are gone."""
        run_sync(self.aio.kill())

    def wait(self, timeout: arguments.Seconds | None = None) -> Result:
        """Wait for the process to end. A `timeout` kills it, and so does Ctrl-C if it is from `spawn`."""
        return run_sync(self.aio.wait(timeout))

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while chunk := run_sync(self.aio._next()):
                yield chunk
        finally:
            self.aio._job.stop_reading()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        run_sync(self.aio.__aexit__())
