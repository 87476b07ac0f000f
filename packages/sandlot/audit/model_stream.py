"""Takes the tool calls out of an answer of the Messages API, in each form that it is sent in.

Nothing else of the answer is kept. All of this may raise if the answer is malformed.
"""

import base64
import json
from collections.abc import Iterator
from typing import Any

from ..base.sizes import MIB

Block = dict[str, Any]

# A model writes at most 128,000 tokens in one answer, but its own tools may return whole documents.
MAX_HELD = 8 * MIB
# An AWS frame starts with its length, that of its headers and a checksum, and ends with another checksum.
_PRELUDE, _CHECKSUM = 12, 4


class AnswerReader:
    """Reads one answer: JSON, server-sent events, or Bedrock's event stream.

    Each method yields the `tool_use` blocks that are now complete, and the results of the API's own tools.
    """

    def __init__(self, content_type: bytes) -> None:
        self._is_events = b"event-stream" in content_type
        self._is_frames = b"amazon.eventstream" in content_type
        self._unread = bytearray()
        self._open: tuple[object, Block] | None = None
        self._input = bytearray()

    @property
    def held(self) -> int:
        """How many bytes it holds."""
        return len(self._unread) + len(self._input)

    def feed(self, data: bytes) -> Iterator[Block]:
        self._unread += data
        if self._is_frames:
            for event in self._frames():
                yield from self._on_event(event)
        elif self._is_events and b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                # Gateways may end a stream with `data: [DONE]`.
                if line.startswith(b"data:") and line[5:].lstrip().startswith(b"{"):
                    yield from self._on_event(json.loads(line[5:]))
        if self.held > MAX_HELD:
            raise ValueError("it is too large")

    def finish(self) -> Iterator[Block]:
        if not (self._is_events or self._is_frames):
            yield from filter(_is_wanted, json.loads(self._unread).get("content") or ())

    def _frames(self) -> Iterator[Block]:
        unread = self._unread
        while len(unread) >= _PRELUDE and len(unread) >= (size := int.from_bytes(unread[:4])):
            payload = json.loads(unread[_PRELUDE + int.from_bytes(unread[4:8]) : max(size - _CHECKSUM, 0)])
            del unread[:size]
            if "bytes" in payload:
                yield json.loads(base64.b64decode(payload["bytes"]))

    def _on_event(self, event: Block) -> Iterator[Block]:
        match event:
            case {"type": "message_start", "message": {"content": list(blocks)}}:
                yield from filter(_is_wanted, blocks)
            case {"type": "content_block_start", "content_block": dict(block)} if _is_wanted(block):
                yield from self._close()
                self._open = event.get("index"), block
            case {"delta": {"type": "input_json_delta", "partial_json": str(part)}} if self._open:
                self._input += part.encode(errors="surrogatepass")
            case {"type": "content_block_stop"} if self._open and self._open[0] == event.get("index"):
                yield from self._close()

    def _close(self) -> Iterator[Block]:
        opened, text = self._open, self._input.decode(errors="replace")
        self._open, self._input = None, bytearray()
        if opened:
            try:
                yield opened[1] | ({"input": json.loads(text)} if text.strip() else {})
            except json.JSONDecodeError:
                # The model ran out of tokens in the middle of it.
                yield opened[1] | {"input": text}


def _is_wanted(block: Block) -> bool:
    return str(block.get("type")).endswith(("tool_use", "tool_result"))
