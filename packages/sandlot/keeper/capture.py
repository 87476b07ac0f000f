"""Captures the head and the tail of output that may be endless."""

import codecs

from ..model.results import Stream
from .hints import MAX_READ

# With less room than this, a note about the gap would crowd out the output itself.
_MIN_SIZE_FOR_NOTE = 256


class _HeadAndTail:
    """A buffer that keeps the first and last bytes of a stream, `max_bytes` in all."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.total = 0
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        self.total += len(data)
        room = self.max_bytes - len(self._head) - self.max_bytes // 2
        if room > 0:
            self._head += data[:room]
            data = data[room:]
        self._tail += data
        if (excess := len(self._tail) - self.max_bytes // 2) > 0:
            del self._tail[:excess]

    def ends(self, max_bytes: int) -> tuple[bytes, bytes]:
        kept = bytes(self._head + self._tail)
        if self.total <= max_bytes:
            return kept, b""
        return kept[: max_bytes - max_bytes // 2], kept[len(kept) - max_bytes // 2 :]

    def text(self, max_bytes: int) -> str:
        note = "\n[... {:,} bytes left out ...]\n"
        if self.total <= max_bytes or max_bytes < _MIN_SIZE_FOR_NOTE:
            note = ""
        head, tail = self.ends(max_bytes - len(note.format(self.total)))
        left_out = self.total - len(head) - len(tail)
        return head.decode(errors="replace") + note.format(left_out) + tail.decode(errors="replace")


class Capture:
    """A command's stdout and stderr, separate and combined, in at most `4 * max_bytes` bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._streams = {"stdout": _HeadAndTail(max_bytes), "stderr": _HeadAndTail(max_bytes)}
        self._combined = _HeadAndTail(2 * max_bytes)
        self._partial = {"stdout": b"", "stderr": b""}
        self._endings = {"stderr": b"", "stdout": b""}

    def add(self, stream: Stream, data: bytes) -> None:
        self._endings[stream] = (self._endings[stream] + data[-MAX_READ:])[-MAX_READ:]
        self._streams[stream].add(data)
        # Half a character waits for its other half, or the other stream could land inside it.
        data = self._partial[stream] + data
        whole = _whole_characters(data)
        self._combined.add(data[:whole])
        self._partial[stream] = data[whole:]

    @property
    def truncated(self) -> bool:
        return any(stream.total > self._max_bytes for stream in self._streams.values())

    def data(self, stream: Stream) -> bytes:
        return b"".join(self._streams[stream].ends(self._max_bytes))

    def text(self, stream: Stream) -> str:
        return self._streams[stream].text(self._max_bytes)

    def endings(self) -> list[str]:
        """Return the end of stderr and of stdout, for hints. They are kept however small `max_bytes` is."""
        return [ending.decode(errors="replace") for ending in self._endings.values()]

    def finish(self) -> str:
        """Return the text of both streams, in the order in which it came."""
        for rest in self._partial.values():
            self._combined.add(rest)
        sizes = (min(stream.total, self._max_bytes) for stream in self._streams.values())
        return self._combined.text(sum(sizes))


def _whole_characters(data: bytes) -> int:
    """The length of `data` without a UTF-8 sequence that is cut short at its end."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-3:])
    return len(data) - len(decoder.getstate()[0])
