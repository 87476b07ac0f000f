"""Where the content of baselines and diffs is kept."""

import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from ...guest import sync_wire as wire
from ...state.home import state_folder


class ContentPack:
    """An append-only file of contents. Without a `path` it is unnamed, and freed with its last user."""

    def __init__(self, path: Path | None = None, *, create: bool = True) -> None:
        self.path = path
        if path:
            self._fd = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
        else:
            import tempfile

            with tempfile.TemporaryFile(dir=state_folder("baselines"), buffering=0) as file:
                self._fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._written = os.fstat(self._fd).st_size
        self._pending = bytearray()
        self._lock = threading.Lock()

    @property
    def end(self) -> int:
        return self._written + len(self._pending)

    def is_at(self, path: Path | None) -> bool:
        try:
            return path is not None and os.path.samestat(os.fstat(self._fd), os.stat(path))
        except FileNotFoundError:
            return False

    def seek_end(self) -> None:
        """Drop unwritten data, and continue after what other processes have added."""
        with self._lock:
            self._written = os.fstat(self._fd).st_size
            self._pending.clear()

    def add(self, data: bytes) -> int:
        """Append `data`, and return its offset."""
        with self._lock:
            offset = self.end
            self._pending += data
        if len(self._pending) > wire.CHUNK:
            self.flush()
        return offset

    def flush(self, *, durable: bool = False) -> None:
        with self._lock:
            while self._pending:
                written = os.pwrite(self._fd, self._pending, self._written)
                self._written += written
                del self._pending[:written]
        if durable:
            os.fsync(self._fd)

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        self.flush()
        for start in range(0, size, wire.CHUNK):
            yield os.pread(self._fd, min(wire.CHUNK, size - start), offset + start)
