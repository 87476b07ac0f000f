"""Keeping the head and the tail of output that may have no end."""

from ..model.results import Stream

# With less room than this, a note about the gap would crowd out the output itself.
_ROOM_FOR_NOTE = 256


class _Ends:
    def __init__(self, most: int) -> None:
        self.most = most
        self.total = 0
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        self.total += len(data)
        room = self.most - len(self._head) - self.most // 2
        if room > 0:
            self._head += data[:room]
            data = data[room:]
        self._tail += data
        if (excess := len(self._tail) - self.most // 2) > 0:
            del self._tail[:excess]

    def ends(self, most: int) -> tuple[bytes, bytes]:
        kept = bytes(self._head + self._tail)
        if self.total <= most:
            return kept, b""
        return kept[: most - most // 2], kept[len(kept) - most // 2 :]

    def text(self, most: int) -> str:
        note = "\n[... {:,} bytes left out ...]\n"
        if self.total <= most or most < _ROOM_FOR_NOTE:
            note = ""
        head, tail = self.ends(most - len(note.format(self.total)))
        left_out = self.total - len(head) - len(tail)
        return head.decode(errors="replace") + note.format(left_out) + tail.decode(errors="replace")


class Capture:
    """Both streams of a command, apart and together, in at most `4 * most` bytes."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._streams = {"stdout": _Ends(most), "stderr": _Ends(most)}
        self._both = _Ends(2 * most)
        self._unfinished = {"stdout": b"", "stderr": b""}

    def add(self, stream: Stream, data: bytes) -> None:
        self._streams[stream].add(data)
        # Half a character waits for its other half, or the other stream could land inside it.
        data = self._unfinished[stream] + data
        whole = _whole_characters(data)
        self._both.add(data[:whole])
        self._unfinished[stream] = data[whole:]

    @property
    def truncated(self) -> bool:
        return any(stream.total > self._most for stream in self._streams.values())

    def data(self, stream: Stream) -> bytes:
        return b"".join(self._streams[stream].ends(self._most))

    def text(self, stream: Stream) -> str:
        return self._streams[stream].text(self._most)

    def finish(self) -> str:
        """The text of both streams, in the order it came."""
        for rest in self._unfinished.values():
            self._both.add(rest)
        return self._both.text(sum(min(stream.total, self._most) for stream in self._streams.values()))


def _whole_characters(data: bytes) -> int:
    """The length of `data` without a UTF-8 sequence that is cut short at its end."""
    for back, byte in enumerate(reversed(data[-3:]), 1):
        if byte >= 0xC0:
            needed = 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4
            return len(data) - back if back < needed else len(data)
        if byte < 0x80:
            break
    return len(data)
