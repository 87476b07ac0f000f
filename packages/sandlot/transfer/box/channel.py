"""A byte stream to a transfer's process in the box, for blocking code in a thread of its own."""

import asyncio
import contextlib
import errno
import os
import posixpath
import select
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ...base.errors import SandboxGone, SandlotError
from ...base.loop import background, clock, keep_private, release_private, run_in_own_thread, wait_or_stop
from ...base.progress import Progress
from ...boxes.interface import Command, Exit, Running
from ...guest import sync_wire as wire

T = TypeVar("T")

# The box may be silent for this long. In all it gets that, and a second for every `_MIN_RATE` bytes,
# so that it can't hold the host for ever by sending slowly.
SILENCE_TIMEOUT = 300.0
_MIN_RATE = 16 << 10
_POLL_INTERVAL = 0.05
_CLEANUP_TIMEOUT = 2.0
_BATCH = 128 << 10


class SupportsTransfers(Protocol):
    """What transfers need from a box's keeper, whose interface describes each member."""

    @property
    def id(self) -> str: ...
    @property
    def workdir(self) -> str: ...
    @property
    def shared_folder(self) -> tuple[Path, str] | None: ...
    def check(self) -> None: ...
    def event(self, kind: str, **detail: object) -> None: ...
    async def start(self, command: Command, *, confirm: bool) -> Running: ...
    async def with_watchdog(self, work: Awaitable[T]) -> T: ...


class TransferCancelled(BaseException):
    """Unwinds a transfer's thread once its caller has been cancelled."""


class CommandError(SandlotError):
    """A command that a transfer ran in the box has failed. The message is the end of its stderr, quoted."""


def protocol_error(what: str) -> SandlotError:
    return SandlotError(f"The box sent {what}, so the transfer was stopped. Don't trust this box's files.")


class TransferChannel:
    """A blocking connection to the transfer's process in the box. It times out if that stalls."""

    def __init__(self, keeper: SupportsTransfers, progress: Progress, user: str | None = None) -> None:
        self.progress = progress
        self._user = user
        self.box_id = keeper.id
        self.workdir = os.fsencode(keeper.workdir)
        self.cancelled = False
        self.writing = False
        """Whether the box may have a file half written, which it removes if it is given a moment."""
        self._keeper = keeper
        self._loop = asyncio.get_running_loop()
        self._running: Running | None = None
        self._ended = False
        self._stderr = b""
        self._socket: socket.socket | None = None
        self._outgoing = bytearray()
        self._incoming = b""
        self._offset = 0
        self._time_left = SILENCE_TIMEOUT
        self._awaiting_outcome = False
        self.main: TransferChannel | None = None
        """For a second box in one transfer: the channel whose cancellation stops this one too."""

    def check(self) -> None:
        if self.main:
            self.main.check()
        if self.cancelled and not self._awaiting_outcome:
            raise TransferCancelled
        if self.cancelled:
            self._time_left = min(self._time_left, _CLEANUP_TIMEOUT)
        self._keeper.check()

    def cancel(self) -> None:
        self.cancelled = True

    def request(self, op: bytes, arguments: list[bytes]) -> None:
        for block in wire.blocks([op, *arguments]):
            self.write(block)
        self.flush()

    def write(self, data: bytes) -> None:
        if len(data) >= _BATCH:
            self.flush()
            self._send(data)
            return
        self._outgoing += data
        if len(self._outgoing) >= _BATCH:
            self.flush()

    def write_file(self, fd: int, size: int) -> bool:
        """Send a file's first `size` bytes. False if it hasn't that many."""
        self.flush()
        # What `sendfile` has queued still changes with the file. A socketful of copies pushes that through.
        offset = 0
        direct = size - self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) if self._socket else 0
        while count := min(size - offset, 4 * wire.CHUNK):
            if offset < direct:
                try:
                    count = self._retry(self._send_part, (fd, offset, min(count, direct - offset)))
                except OSError as error:
                    if error.errno not in (errno.EINVAL, errno.ENOSYS):
                        raise
                    # Not every file system can do it.
                    direct = 0
                    continue
                self._time_left += count / _MIN_RATE
            else:
                chunk = os.pread(fd, min(count, wire.CHUNK), offset)
                self._send(chunk)
                count = len(chunk)
            if not count:
                return False
            offset += count
            self.progress.advance(count)
        return True

    def flush(self) -> None:
        if self._outgoing:
            data, self._outgoing = bytes(self._outgoing), bytearray()
            self._send(data)

    def read_some(self, limit: int) -> bytes:
        if self._offset == len(self._incoming):
            self._incoming, self._offset = self._receive(), 0
        data = self._incoming[self._offset : self._offset + limit]
        self._offset += len(data)
        return data

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += self.read_some(size - len(data))
        return bytes(data)

    def read_block(self) -> bytes:
        size = int.from_bytes(self.read(4))
        if size > wire.MAX_BLOCK:
            raise protocol_error(f"a block of {size} bytes")
        return self.read(size)

    def read_reply(self, count: int, *, exactly: bool = True) -> list[bytes]:
        """Read a list of `count` short fields, or of at most that many."""
        fields: list[bytes] = []
        room = 100 * count + wire.MAX_PATH
        while body := self.read_block():
            room -= len(body)
            if room < 0:
                raise protocol_error("more than was asked for")
            fields += body.split(b"\0")[:-1]
        if len(fields) > count or (exactly and len(fields) < count):
            raise protocol_error(f"{len(fields)} answers to {count} questions")
        return fields

    def finish_writing(self, count: int, *, exactly: bool = True) -> list[bytes]:
        """Read the reply to `count` writes. It says what was written, so a cancellation waits for it."""
        self._awaiting_outcome = True
        stamps = self.read_reply(count, exactly=exactly)
        self._awaiting_outcome = self.writing = False
        return stamps

    def stop_writing(self, count: int) -> list[bytes]:
        """End the input early. Returns the replies to the writes that arrived: at most `count` + 1."""
        self._awaiting_outcome, self._time_left = True, _CLEANUP_TIMEOUT
        if self._socket is None:
            assert self._running is not None
            self._wait(self._running.close_stdin())
        else:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        return self.finish_writing(count + 1, exactly=False)

    def run_command(self, argv: list[str], folder: bytes, env: dict[str, str], limit: int) -> bytes:
        """Run a command in the box, and return its stdout, of at most `limit` bytes."""
        cwd = os.fsdecode(posixpath.join(self.workdir, folder))
        command = Command(command=argv, cwd=cwd, env=env, user=self._user)

        async def run() -> bytes:
            output, running = bytearray(), await self._keeper.start(command, confirm=False)
            try:
                while len(output) <= limit:
                    event = await running.read()
                    if isinstance(event, Exit):
                        return bytes(output)
                    output += event.data if event.stream == "stdout" else b""
                raise protocol_error("more than was asked for")
            except BaseException:
                with contextlib.suppress(SandboxGone):
                    await self._keeper.with_watchdog(running.kill())
                raise

        return self._wait(run())

    def stream_command(
        self, argv: list[str], folder: bytes, env: dict[str, str], stdin: Iterable[bytes] = ()
    ) -> Generator[bytes, None, None]:
        """Run a command in the box, and yield its stdout. A failure raises `CommandError`.

        Closing the generator kills the command.
        """
        cwd = os.fsdecode(posixpath.join(self.workdir, folder))
        # The shell reports a missing folder as it does any other failure.
        argv = ["sh", "-c", 'cd "$0" && exec "$@"', cwd, *argv]
        command = Command(command=argv, cwd="/", env=env, stdin=True, user=self._user)
        running = self._wait(self._keeper.start(command, confirm=False))

        async def feed() -> None:
            # Its exit status says why it stopped reading.
            with contextlib.suppress(SandlotError, OSError):
                for chunk in stdin:
                    await running.write(chunk)
                await running.close_stdin()

        async def kill() -> None:
            with contextlib.suppress(SandboxGone):
                await self._keeper.with_watchdog(running.kill())

        feeding, stderr = asyncio.run_coroutine_threadsafe(feed(), self._loop), b""
        try:
            while not isinstance(event := self._wait(running.read()), Exit):
                if event.stream == "stdout":
                    self._time_left += len(event.data) / _MIN_RATE
                    yield event.data
                else:
                    stderr = (stderr + event.data)[-300:]
        except BaseException:
            asyncio.run_coroutine_threadsafe(kill(), self._loop)
            raise
        finally:
            feeding.cancel()
        if event.status != 0:
            raise CommandError(repr(stderr.decode(errors="replace").strip()))

    def connect(self) -> None:
        """Start the process in the box. On the same kernel, switch to a socket, which is faster."""
        self._wait(self._start())
        if (shared := self._keeper.shared_folder) and sys.platform == "linux":
            self._open_socket(*shared)

    def reconnect(self) -> None:
        """Replace a process that has ended or stalled."""
        self.close()
        self._socket, self._outgoing, self._incoming, self._offset = None, bytearray(), b"", 0
        self._time_left = SILENCE_TIMEOUT
        self._wait(self.finish())
        self._ended = self._awaiting_outcome = self.writing = False
        self.connect()

    def close(self) -> None:
        if self._socket is not None:
            release_private(self._socket.fileno())
            self._socket.close()

    async def finish(self) -> None:
        if self._running is None or self._ended:
            return
        with contextlib.suppress(SandboxGone):
            if self.writing:
                await self._running.close_stdin()
                with contextlib.suppress(TimeoutError, SandlotError):
                    async with asyncio.timeout(_CLEANUP_TIMEOUT):
                        while await self._output():
                            pass
            if not self._ended:
                await self._keeper.with_watchdog(self._running.kill())

    def _open_socket(self, host_folder: Path, box_folder: str) -> None:
        name = f"sync-{os.urandom(8).hex()}"
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            try:
                folder = os.open(host_folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                # A socket's whole path may have only 108 bytes.
                listener.bind(f"/proc/self/fd/{folder}/{name}")
            except OSError:
                # Not every file system can hold a socket, and the link does the same work.
                return
            stack.callback((host_folder / name).unlink, missing_ok=True)
            # The box may run as another user. Nobody else can get to this folder.
            os.chmod(name, 0o666, dir_fd=folder)
            listener.listen(1)
            listener.setblocking(False)
            self.request(b"connect", [os.fsencode(box_folder), name.encode()])
            if self.read_reply(1) == [b""]:
                try:
                    self._socket = listener.accept()[0]
                except BlockingIOError:
                    raise protocol_error("a false report that it had connected") from None
                keep_private(self._socket.fileno())
                self._socket.settimeout(_POLL_INTERVAL)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * wire.CHUNK)

    def _send(self, data: bytes) -> None:
        self._time_left += len(data) / _MIN_RATE
        if self._socket is None:
            assert self._running is not None
            self._wait(self._running.write(data))
            return
        rest, send = memoryview(data), self._socket.send
        while rest:
            rest = rest[self._retry(send, rest) :]

    def _send_part(self, part: tuple[int, int, int]) -> int:
        assert self._socket is not None
        room = select.poll()
        room.register(self._socket, select.POLLOUT)
        if room.poll(_POLL_INTERVAL * 1000):
            with contextlib.suppress(BlockingIOError):
                return os.sendfile(self._socket.fileno(), *part)
        raise TimeoutError

    def _receive(self) -> bytes:
        if self._socket is None:
            data = self._wait(self._output())
        else:
            data = self._retry(self._socket.recv, wire.CHUNK // 4)
        if not data:
            raise self._ended_error()
        self._time_left += len(data) / _MIN_RATE
        return data

    def _retry(self, attempt: Callable[[Any], T], argument: object) -> T:
        start = clock()
        while clock() - start < min(SILENCE_TIMEOUT, self._time_left):
            self.check()
            try:
                result = attempt(argument)
            except TimeoutError:
                continue
            except ConnectionError:
                raise self._ended_error() from None
            self._time_left -= clock() - start
            return result
        raise SandlotError("The box has stopped answering the transfer, or is too slow. Try it again.")

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return self._retry(future.result, _POLL_INTERVAL)
        finally:
            future.cancel()

    def _ended_error(self) -> SandlotError:
        while not self._ended and self._wait(self._output()):
            self._time_left -= _POLL_INTERVAL
        why = repr(self._stderr.decode(errors="replace")) if self._stderr else "it was killed"
        return SandlotError(f"The transfer's process in the box ended early: {why}. Try it again.")

    async def _start(self) -> None:
        command = Command(command="sync", helper=True, stdin=True, user=self._user)
        self._running = await self._keeper.start(command, confirm=False)

    async def _output(self) -> bytes:
        assert self._running is not None
        while True:
            event = await self._running.read()
            if isinstance(event, Exit):
                break
            if event.stream == "stderr":
                self._stderr = (self._stderr + event.data)[-300:]
            elif event.data:
                return event.data
        if event.stopped_for in ("memory", "disk"):
            self._stderr = f"the box ran out of {event.stopped_for}".encode()
        self._ended = True
        return b""


async def run_transfer(
    keeper: SupportsTransfers,
    op: str,
    work: Callable[[TransferChannel], T],
    progress: bool,
    user: str | None = None,
) -> T:
    """From the I/O thread: run blocking `work` on a new channel. A cancellation waits for its clean-up."""
    keeper.check()
    channel = TransferChannel(keeper, Progress(op, enabled=progress), user)

    def run() -> T:
        try:
            with channel.progress, contextlib.closing(channel):
                return work(channel)
        except TransferCancelled:
            raise SandlotError("The transfer was cancelled.") from None

    async def supervise(running: Awaitable[T]) -> T:
        try:
            return await running
        finally:
            await channel.finish()

    running = run_in_own_thread(run, "sandlot-transfer")
    return await wait_or_stop(background(supervise(running)), channel.cancel)
