"""One cell's output, as it comes from a kernel. None of that is trusted, so all of it is bounded here."""

import asyncio
import itertools
import re
from typing import Any

from ...model.results import Stream
from ..capture import Capture
from ..kernel import wire

# Unread live output past this holds the cell up.
_BACKLOG = 2 << 20
# A cell that is being stopped is not held up, or a slow reader would cost it its state.
_LAST_BACKLOG = 16 << 20
_CHUNK_COST = 128
_TEXT_SIZES = (1000, 16 << 20)
_MIME_TYPE = re.compile(rb"[\w.+-]{1,100}/[\w.+-]{1,100}")


class Turn:
    def __init__(self, code: str, timeout: float | None, max_output: int, live: bool) -> None:
        self.code = code
        self.timeout = timeout
        self.most_text = min(max(max_output, _TEXT_SIZES[0]), _TEXT_SIZES[1])
        """The size of a value or a traceback."""
        self.task: asyncio.Task[dict[str, Any]] | None = None
        self.has_kernel = False
        self.started = False
        self.stopped_for = ""
        self.loss = ""
        """What this cell has to tell of lost state."""
        self.unread: list[tuple[str, Any]] = []
        self.changed = asyncio.Event()
        self._live = live
        self._backlog = 0
        self._capture = Capture(max_output)
        self._ended: set[Stream] = set()
        self._texts: dict[str, str | None] = {"value": None, "error": None}
        self._displays: list[dict[str, Any]] = []
        self._displayed = 0
        self._truncated = False

    @property
    def ended(self) -> bool:
        return len(self._ended) == 2

    def wake(self) -> None:
        # A new event for each change, so that no waiter clears it for another.
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    def stop(self, why: str) -> None:
        self.stopped_for = self.stopped_for or why
        self.wake()

    def read(self) -> list[list[Any]]:
        """The live output so far: `[stream, bytes]`, or `["display", fields]`."""
        unread, self.unread, self._backlog = self.unread, [], 0
        self.wake()
        merged: list[list[Any]] = []
        for kind, group in itertools.groupby(unread, lambda item: item[0]):
            parts = [part for _, part in group]
            merged += [[kind, part] for part in (parts if kind == "display" else [b"".join(parts)])]
        return merged

    def outcome(self) -> dict[str, Any]:
        return self._texts | {
            "stdout": self._capture.text("stdout"),
            "stderr": self._capture.text("stderr"),
            "output": self._capture.finish(),
            "displays": self._displays,
            "truncated": self._truncated or self._capture.truncated,
        }

    async def take(self, stream: Stream, part: bytes | list[bytes]) -> None:
        if stream in self._ended:
            return
        if isinstance(part, list):
            self._understand(stream, part)
            self.wake()
            return
        self._capture.add(stream, part)
        while self._live and self._backlog > _BACKLOG and not self.stopped_for:
            await self.changed.wait()
        if self._live and self._backlog < _LAST_BACKLOG:
            self._backlog += len(part) + _CHUNK_COST
            self.unread.append((stream, part))
            self.wake()

    def _understand(self, stream: Stream, message: list[bytes]) -> None:
        match message:
            case [b"ready"]:
                pass
            case [b"started"]:
                self.started = True
            case [b"end"]:
                self._ended.add(stream)
            case [b"end", b"value" | b"error" as kind, text, cut]:
                self._texts[kind.decode()] = wire.shorten(text, self.most_text).decode(errors="replace")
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
        if len(self._displays) >= wire.MOST_DISPLAYS or self._displayed + size > wire.MOST_DISPLAYED:
            self._truncated = True
            return
        self._displayed += size
        data = {
            mime.decode(): content if wire.is_binary(mime.decode()) else content.decode(errors="replace")
            for mime, content in zip(fields[::2], fields[1::2], strict=True)
            if _MIME_TYPE.fullmatch(mime)
        }
        self._displays.append({"data": data, "is_value": is_value})
        if self._live:
            self.unread.append(("display", self._displays[-1]))
