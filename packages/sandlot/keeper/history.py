"""The recent output of a process, which any number of readers can follow."""

from collections import deque

from ..boxes.interface import Output

MAX_HISTORY = 1 << 20
# Small writes are joined up to this size, so that the number of pieces stays small too.
_JOINED_SIZE = 16 << 10
_MAX_PIECES = 8192


class OutputHistory:
    """The last `MAX_HISTORY` bytes of both streams, in order. A position counts bytes from the very first."""

    def __init__(self) -> None:
        self.start = 0
        self.end = 0
        self._pieces: deque[Output] = deque()

    def add(self, output: Output) -> None:
        last = self._pieces[-1] if self._pieces else None
        if last and last.stream == output.stream and len(last.data) + len(output.data) <= _JOINED_SIZE:
            self._pieces[-1] = Output(last.stream, last.data + output.data)
        else:
            self._pieces.append(output)
        self.end += len(output.data)

    @property
    def excess_end(self) -> int:
        """The position up to which output is over the limits. It is `start` if none is."""
        if len(self._pieces) > _MAX_PIECES:
            return max(self.start + len(self._pieces[0].data), self.end - MAX_HISTORY)
        return max(self.start, self.end - MAX_HISTORY)

    def trim(self) -> None:
        """Drop the output that is over the limits."""
        position = self.excess_end
        while self.start < position:
            stream, data = self._pieces.popleft()
            if rest := data[position - self.start :]:
                self._pieces.appendleft(Output(stream, rest))
            self.start += len(data) - len(rest)

    def start_of_lines(self, count: int) -> int:
        """Return the position of the last `count` lines. It is 0 if there are no more than that."""
        data = b"".join(each.data for each in self._pieces)
        before, *lines = data.removesuffix(b"\n").rsplit(b"\n", count)
        if len(lines) < count:
            return 0
        return self.start + len(before) + 1 if count else self.end

    def since(self, position: int) -> list[Output]:
        """Return what is still kept of the output from `position` on."""
        found, wanted = [], self.end - position
        for stream, data in reversed(self._pieces):
            if wanted <= 0:
                break
            found.append(Output(stream, data[-wanted:]))
            wanted -= len(data)
        return found[::-1]
