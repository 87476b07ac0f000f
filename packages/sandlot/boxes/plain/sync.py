"""The box's end of a push, a pull or a diff, run on the host. To the transfer it is a process in the box."""

import asyncio
import contextlib
import errno
import io
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...base.errors import SandlotError
from ...base.loop import start_task
from ...guest import sync_wire as wire
from ...guest.sync import SyncServer, SyncWriter, error_stamp
from ..interface import Exit, Output, Running
from .disk import Disk, Entry
from .os_adapter import PIECE, Cancelled, DiskOs, as_bytes, pieces

_SECOND = 10**9


class SyncProcess(Running):
    """The guest's transfer server, in a thread."""

    def __init__(self, disk: Disk, workdir: str) -> None:
        self._disk_os = _StampingDiskOs(disk, workdir)
        self._input, self._output = _Pipe(), _Pipe()
        self._task = start_task(self._disk_os.run(self._serve))
        self._task.add_done_callback(lambda _: self._close())

    async def read(self) -> Output | Exit:
        if data := await self._output.take(PIECE):
            return Output("stdout", data)
        await asyncio.wait([self._task])
        self._task.result()
        return Exit(status=0)

    async def write(self, data: bytes) -> None:
        await self._input.put(data)

    async def close_stdin(self) -> None:
        self._input.close()

    async def kill(self) -> None:
        self._disk_os.cancel()
        self._close()
        await asyncio.wait([self._task])

    def _close(self) -> None:
        self._input.close()
        self._output.close()

    def _serve(self) -> None:
        with contextlib.suppress(EOFError, Cancelled):
            _DiskServer(self._disk_os, self._input, self._output).serve()


class _Pipe:
    """A bounded buffer of bytes, on the I/O loop."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._closed = False
        self._changed = asyncio.Event()

    async def put(self, data: bytes) -> None:
        await self._until(lambda: len(self._buffer) < PIECE)
        if not self._closed:
            self._buffer += data

    async def take(self, max_bytes: int) -> bytes:
        await self._until(lambda: bool(self._buffer))
        data = bytes(self._buffer[:max_bytes])
        del self._buffer[:max_bytes]
        return data

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not ready() and not self._closed:
            self._changed.clear()
            await self._changed.wait()
        self._changed.set()


class _StampingDiskOs(DiskOs):
    """Makes a file's status change whenever its content does, even on a disk that has no ctime."""

    _latest = _safe_until = 0
    _latest_seen = 0.0

    def status(self, real: str, entry: Entry) -> Any:
        if entry.changed is None and not stat.S_ISDIR(entry.mode):
            checksum = 0
            for piece in self.content(real, entry):
                checksum = zlib.crc32(piece, checksum)
            entry = entry._replace(inode=checksum)
        elif entry.changed and entry.changed > self._latest:
            self._latest, self._latest_seen = entry.changed, time.monotonic()
        return super().status(real, entry)

    def wait_for_ctime(self, changed: int) -> None:
        """Wait until a write would give a later time than this, whatever the box's clock says."""
        if changed > self._safe_until:
            tick = 0.02 if changed % _SECOND else 1.05
            time.sleep(max(0, self._latest_seen + tick - time.monotonic()))
            self._safe_until = self._latest

    def content(self, real: str, entry: Entry) -> Iterator[bytes]:
        if stat.S_ISLNK(entry.mode):
            yield as_bytes(self.wait(self.disk.read_link(real)))[: entry.size]
        elif stat.S_ISREG(entry.mode):
            yield from pieces(self.reader(real), entry.size)


class _PipeWriter:
    """Buffers the server's output on its way to a `_Pipe`."""

    def __init__(self, disk_os: DiskOs, pipe: _Pipe) -> None:
        self._disk_os = disk_os
        self._pipe = pipe
        self._unsent = bytearray()

    def writelines(self, parts: Iterable[bytes]) -> None:
        for part in parts:
            self._unsent += part
            if len(self._unsent) > PIECE // 16:
                self.flush()

    def flush(self) -> None:
        self._disk_os.wait(self._pipe.put(bytes(self._unsent)))
        self._unsent.clear()


class _DiskServer(SyncServer):
    """The transfer server, with the steps that need descriptors done on a `Disk`."""

    system: _StampingDiskOs

    def __init__(self, disk_os: _StampingDiskOs, source: _Pipe, sink: _Pipe) -> None:
        self.system = disk_os
        self._source = source
        self._output: Any = _PipeWriter(disk_os, sink)
        self._unread = bytearray()

    def on_connect(self, arguments: list[bytes]) -> None:
        self._answer([error_stamp(OSError(errno.ENOSYS, ""))])

    def on_clock(self, _: list[bytes]) -> None:
        """Answer with the box's time, which can only be read off a new file."""
        disk_os = self.system
        try:
            real = disk_os.require_missing(wire.temp_name())
            disk_os.wait(disk_os.disk.write(real, b"", append=False))
            now = disk_os.require_existing(real)[1].modified
            disk_os.wait(disk_os.disk.delete(real))
        except OSError:
            now = time.time_ns()
        # Where times are whole seconds, other files may be up to one later than they seem.
        self._answer([b"%d" % (now + (1 if now % _SECOND else _SECOND))])

    def on_hash(self, paths: list[bytes]) -> None:
        found: list[bytes] = []
        for path in paths:
            try:
                status, content = self._open(path)
                state = wire.hasher(status.st_size)
                for piece in content:
                    state.update(piece)
                found += (wire.stamp(status), state.hexdigest().encode())
            except OSError as error:
                found += (error_stamp(error), b"")
        self._answer(found)

    def on_get(self, paths: list[bytes]) -> None:
        for path in paths:
            self._output.writelines(self._file_blocks(path))

    def _file_blocks(self, path: bytes) -> Iterator[bytes]:
        try:
            status, content = self._open(path)
            # So that a file which can't be opened is reported, and is not taken for one that shrank.
            piece = next(content, b"")
        except OSError as error:
            yield wire.block(error_stamp(error))
            return
        yield wire.block(wire.stamp(status))
        left = status.st_size
        with contextlib.suppress(OSError):
            while piece:
                left -= len(piece)
                yield piece
                piece = next(content, b"")
        for start in range(0, left, PIECE):
            self.system.checkpoint()
            yield bytes(min(PIECE, left - start))
        yield b"-" if left else b"+"

    def _open(self, path: bytes) -> tuple[Any, Iterator[bytes]]:
        real, entry = self.system.require_existing(path, follow=False)
        if entry.mode & wire.KIND not in (wire.FILE, wire.LINK):
            raise OSError(errno.EINVAL, "")
        status = self.system.status(real, entry)
        self.system.wait_for_ctime(status.st_ctime_ns)
        return status, self.system.content(real, entry)

    def _reader(self, path: bytes) -> io.BufferedReader:
        return self.system.open(path)[0]

    def _writer(self) -> SyncWriter:
        return _DiskWriter(self._read, self.system)

    def _read(self, size: int) -> bytes:
        self.system.checkpoint()
        while len(self._unread) < size:
            if not (data := self.system.wait(self._source.take(PIECE // 4))):
                raise EOFError
            self._unread += data
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data


class _DiskWriter(SyncWriter):
    """Writes pushed files to a `Disk`."""

    _system: _StampingDiskOs

    def _wait_for_ctime(self, ctime: int) -> None:
        self._system.wait_for_ctime(ctime)

    def _create(self, path: bytes, mode: int, mtime: int) -> Any:
        disk_os, piece = self._system, self._read_chunk()
        if mode & wire.KIND == wire.LINK:
            disk_os.symlink(piece, path)
            return disk_os.lstat(path)
        real = disk_os.require_missing(path)
        try:
            disk_os.wait(disk_os.disk.write(real, piece, append=False))
            while self._unread:
                disk_os.wait(disk_os.disk.write(real, self._read_chunk(), append=True))
            disk_os.wait(disk_os.disk.change(real, permissions=mode & 0o777, modified=mtime))
            return disk_os.lstat(path)
        except BaseException:
            with contextlib.suppress(OSError, SandlotError):
                disk_os.wait(disk_os.disk.delete(real))
            raise
