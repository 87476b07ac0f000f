"""One run of a cell, and its output. The kernel is not trusted, so everything from it is bounded here."""

import asyncio
import itertools
import re
from typing import Any

from ...model.results import Stream
from ..capture import Capture
from ..job import CHUNK_OVERHEAD, MAX_UNREAD
from ..kernel import wire
from .cell_variables import CellVariables

# A cell that is being stopped is not blocked, or a slow reader would get its kernel killed.
_MAX_UNREAD_WHILE_STOPPING = 16 << 20
_MIN_TEXT, _MAX_TEXT = 1000, 16 << 20
_STREAMS = ("stdout", "stderr")
_MIME_TYPE = re.compile(rb"[\w.+-]{1,100}/[\w.+-]{1,100}")


class CellRun:
    """The state of one cell, from its place in the queue to its result."""

    def __init__(self, code: str, timeout: float | None, max_output: int, live: bool) -> None:
        self.code = code
        self.timeout = timeout
        self.max_text = min(max(max_output, _MIN_TEXT), _MAX_TEXT)
        """The maximum size of a value or a traceback."""
        self.task: asyncio.Task[dict[str, Any]] | None = None
        self.has_kernel = False
        self.started = False
        self.stop_reason = ""
        self.restart_message = ""
        """Why the kernel was restarted, if this cell has to report that."""
        self.variables = CellVariables({}, [])
        self.unread: list[tuple[str, Any]] = []
        self.changed = asyncio.Event()
        self._live = live
        self._backlog = 0
        self._capture = Capture(max_output)
        self._ended: set[Stream] = set()
        self._texts: dict[str, str | None] = {"value": None, "error": None}
        self._displays: list[dict[str, Any]] = []
        self._display_bytes = 0
        self._truncated = False

    @property
    def ended(self) -> bool:
        return len(self._ended) == 2

    def wake(self) -> None:
        # A new event for each change, so that no waiter clears it for another.
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self.wake()

    def read(self) -> list[list[Any]]:
        """Take the live output so far. An item is `[stream, bytes]`, or a display or a chunk of an output."""
        unread, self.unread, self._backlog = self.unread, [], 0
        self.wake()
        merged: list[list[Any]] = []
        for kind, group in itertools.groupby(unread, lambda item: item[0]):
            parts = [part for _, part in group]
            merged += [[kind, part] for part in ([b"".join(parts)] if kind in _STREAMS else parts)]
        return merged

    def fields(self) -> dict[str, Any]:
        problems = "\n".join(self.variables.problems)
        return {
            "value": self._texts["value"],
            "error": self._texts["error"] or problems or None,
            "stdout": self._capture.text("stdout"),
            "stderr": self._capture.text("stderr"),
            "output": self._capture.finish(),
            "displays": self._displays,
            "truncated": self._truncated or self._capture.truncated,
        }

    async def feed(self, stream: Stream, part: bytes | list[bytes]) -> None:
        """Accept output (bytes) or a message (a list) from the kernel."""
        if stream in self._ended:
            return
        if isinstance(part, bytes):
            self._capture.add(stream, part)
            if self._live:
                await self._queue(stream, part, len(part))
        elif part[:1] not in ([b"variable"], [b"chunk"], [b"problem"]):
            self._handle_message(stream, part)
            self.wake()
        elif chunk := self.variables.accept(part):
            await self._queue("variable", list(chunk), len(chunk[2]))

    async def _queue(self, kind: str, content: object, size: int) -> None:
        while self._backlog > MAX_UNREAD and not self.stop_reason:
            await self.changed.wait()
        if self._backlog < _MAX_UNREAD_WHILE_STOPPING:
            self._backlog += size + CHUNK_OVERHEAD
            self.unread.append((kind, content))
            self.wake()

    def _handle_message(self, stream: Stream, message: list[bytes]) -> None:
        match message:
            case [b"ready"]:
                pass
            case [b"started"]:
                self.started = True
            case [b"end"]:
                self._ended.add(stream)
            case [b"end", b"value" | b"error" as kind, text, cut]:
                self._texts[kind.decode()] = wire.shorten(text, self.max_text).decode(errors="replace")
                self._truncated |= bool(cut)
                self._ended.add(stream)
            case [b"display" | b"value" as kind, *fields] if len(fields) % 2 == 0:
                self._add_display(fields, is_value=kind == b"value")
            case [b"too large"]:
                self._truncated = True
            case _:
                raise wire.BadMessage

    def _add_display(self, fields: list[bytes], *, is_value: bool) -> None:
        size = sum(map(len, fields))
        if len(self._displays) >= wire.MAX_DISPLAYS or self._display_bytes + size > wire.MAX_DISPLAY_BYTES:
            self._truncated = True
            return
        self._display_bytes += size
        data = {
            mime.decode(): content if wire.is_binary(mime.decode()) else content.decode(errors="replace")
            for mime, content in zip(fields[::2], fields[1::2], strict=True)
            if _MIME_TYPE.fullmatch(mime)
        }
        self._displays.append({"data": data, "is_value": is_value})
        if self._live:
            self.unread.append(("display", self._displays[-1]))
