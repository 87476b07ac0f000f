"""A server that speaks Anthropic's Messages API, and takes its answers from a script."""

import json
from collections.abc import Iterator, Mapping, Sequence

from ._loopback import Response
from ._model_server import (
    COUNT_TOKENS,
    EVENT_STREAM,
    Json,
    ModelServer,
    error_response,
    json_response,
    new_id,
)
from ._script import Reply, Request, ScriptFailed, Turn, check_script, choose_reply

# Small, so that even a short reply shows whether a client puts deltas together.
_DELTA_CHARACTERS = 16
_MAX_DELTAS = 200


class ScriptedModel(ModelServer):
    """A local server that answers like Claude from a script, so that real agents run with no account.

    Use it in a `with` block, and give its `url` and `api_key` to your client. A conversation that already
    holds n of the model's turns gets `script[n]`. So retries and parallel or resumed conversations work,
    and a sub-agent starts at the first turn too. If a turn is missing or raises, the client gets a 400.

    Args:
        script: The model's turns. Each is a str, a `ToolCall`, a `Reply`, or a function that makes one
            of those from the `Request`. A function runs in its connection's thread, and may block.
        api_key: The only credential that is accepted, in `x-api-key` or as a bearer token.

    Example:
        ```python
        script = [ToolCall("execute", {"command": "date"}), lambda request: request.tool_results[0]]
        with ScriptedModel(script) as model:
            chat = ChatAnthropic(model="any", base_url=model.url, api_key=model.api_key)
        ```
    """

    def __init__(self, script: Sequence[Turn], *, api_key: str = "scripted-model-dummy-key") -> None:
        super().__init__(api_key)
        self._script = check_script(script)
        # For each reply in a thread, by its id: the request that it answered, with the reply added.
        self._threads: dict[str, Json] = {}

    def _complete(self, body: Json) -> Json:
        earlier, sent = self._threads.get(_continued(body) or ""), body.get("messages")
        if earlier is None or not isinstance(sent, list):
            return body
        kept: Json = {name: earlier[name] for name in ("system", "tools") if name in earlier}
        return {**kept, **body, "messages": [*earlier["messages"], *sent]}

    def _answer(self, request: Request, target: str) -> Response:
        if request.path == COUNT_TOKENS:
            return json_response(200, {"input_tokens": _estimate_tokens(request.body)})
        if (previous := _continued(request.body)) and previous not in self._threads:
            return error_response(404, f"No thread ends with the message {previous!r:.100}.")
        try:
            message = _as_message(choose_reply(self._script, request), request)
        except ScriptFailed as error:
            return error_response(400, str(error))
        except (TypeError, ValueError) as error:
            return error_response(400, f"A ToolCall's input must be a JSON object: {error}")
        if request.body.get("thread"):
            messages = [*request.body["messages"], {"role": "assistant", "content": message["content"]}]
            self._threads[message["id"]] = {**request.body, "messages": messages}
        return _stream(message) if request.body.get("stream") else json_response(200, message)


def _continued(body: Mapping[str, object]) -> str | None:
    """Return the id of the reply that a request continues. The SDK's tool runner sends only the rest."""
    match body.get("thread"):
        case {"type": "continue", "previous_message_id": str(previous)}:
            return previous
    return None


def _stream(message: Json) -> Response:
    headers = {"content-type": f"{EVENT_STREAM}; charset=utf-8", "request-id": new_id("req")}
    events = (
        f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in _as_events(message)
    )
    return Response(200, headers, events)


def _estimate_tokens(value: object) -> int:
    return max(1, len(json.dumps(value)) // 4)


def _as_message(reply: Reply, request: Request) -> Json:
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
            "input_tokens": _estimate_tokens(request.body),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "output_tokens": _estimate_tokens(content),
        },
    }


def _as_events(message: Json) -> Iterator[Json]:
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


def _split(text: str) -> list[str]:
    # Clients parse a tool's input again at each delta, so their number is bounded.
    size = max(_DELTA_CHARACTERS, len(text) // _MAX_DELTAS)
    return [text[start : start + size] for start in range(0, len(text), size)]
