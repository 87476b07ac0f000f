"""A reply in the Messages API's two forms: one JSON object, or a stream of events."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from ._script import Reply, Request

Json = dict[str, Any]

EVENT_STREAM = "text/event-stream"
# Small, so that even a short reply shows whether a client puts deltas together.
_DELTA_CHARACTERS = 16
_MAX_DELTAS = 200


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def estimate_tokens(value: object) -> int:
    return max(1, len(json.dumps(value)) // 4)


def as_message(reply: Reply, request: Request) -> Json:
    content: list[Json] = [{"type": "text", "text": reply.text}] if reply.text else []
    content += [
        {"type": "tool_use", "id": new_id("toolu"), "name": call.name, "input": dict(call.input)}
        for call in reply.tool_calls
    ]
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": request.body.get("model", "scripted"),
        "content": content,
        "stop_reason": "tool_use" if reply.tool_calls else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": estimate_tokens(request.body),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "output_tokens": estimate_tokens(content),
        },
    }


def as_events(message: Json) -> Iterator[Json]:
    usage = message["usage"]
    opening: Json = {**message, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    yield {"type": "message_start", "message": opening}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty = {**block, "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _split(block["text"])]
        else:
            empty = {**block, "input": {}}
            pieces = ["", *_split(json.dumps(block["input"]))]
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def parse(body: bytes | str) -> Json:
    """The JSON object, or an empty one if `body` is anything else."""
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def read_event(line: str) -> Json:
    """The event on one line of a stream, or an empty object if there is none."""
    event = parse(line.removeprefix("data:")) if line.startswith("data:") else {}
    return event if "type" in event else {}


def _split(text: str) -> list[str]:
    # Clients parse a tool's input again at each delta, so their number is bounded.
    size = max(_DELTA_CHARACTERS, len(text) // _MAX_DELTAS)
    return [text[start : start + size] for start in range(0, len(text), size)]
