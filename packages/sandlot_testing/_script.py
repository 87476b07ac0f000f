"""What a script is made of, and which of its turns answers a request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """A turn in which the model calls the tool `name` with the arguments `input`."""

    name: str
    input: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """A turn in which the model says `text`, and then makes all of `tool_calls` at once."""

    text: str = ""
    tool_calls: Sequence[ToolCall] = ()


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request that a client sent to a `ScriptedModel` or a `RecordedModel`."""

    method: str
    path: str
    """Without the query string."""
    # A failing test prints this object, and a real key may have been sent by mistake.
    headers: Mapping[str, str] = field(repr=False)
    """Names are in lower case."""
    body: Mapping[str, Any]
    """The JSON object, or an empty one if the body was anything else."""

    @property
    def tool_results(self) -> list[str]:
        """The text of each result of the model's latest tool calls, in the order of the calls."""
        calls: list[str] = []
        results: dict[str, str] = {}
        for from_model, messages in groupby(self.body.get("messages", ()), _from_model):
            blocks = [block for message in messages for block in as_blocks(message["content"])]
            if from_model:
                calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
            else:
                results = {b["tool_use_id"]: _text(b) for b in blocks if b["type"] == "tool_result"}
        return [results[call] for call in calls if call in results]


Answer = str | ToolCall | Reply
Turn = Answer | Callable[[Request], Answer]


class ScriptFailed(Exception):
    """The script has no answer to a request."""


def check_script(script: Sequence[Turn]) -> tuple[Turn, ...]:
    if isinstance(script, str) or not isinstance(script, Sequence):
        raise TypeError(f"script must be a list of turns, not a {type(script).__name__}.")
    for index, turn in enumerate(script):
        if not callable(turn):
            _as_reply(turn, f"script[{index}]")
    return tuple(script)


def choose_reply(script: Sequence[Turn], request: Request) -> Reply:
    # As in the real API, neighbouring assistant messages are one turn, and a last one is a prefill.
    speakers = [from_model for from_model, _ in groupby(request.body["messages"], _from_model)]
    index = sum(speakers[:-1])
    if index >= len(script):
        raise ScriptFailed(
            f"The script ran out: this conversation needs turn {index + 1}, and it has {len(script)}."
        )
    turn = script[index]
    try:
        return _as_reply(turn(request) if callable(turn) else turn, "its result")
    # Not only Exception: pytest.fail raises outside that tree, and the client must still get an answer.
    except BaseException as error:
        raise ScriptFailed(
            f"Turn {index + 1} of the script raised {type(error).__name__}: {error}"
        ) from error


def _as_reply(answer: object, name: str) -> Reply:
    match answer:
        case str():
            return Reply(answer)
        case ToolCall():
            return Reply(tool_calls=[answer])
        case Reply(str(), [*calls]) if all(isinstance(call, ToolCall) for call in calls):
            return answer
    raise TypeError(f"{name} must be a str, a ToolCall or a Reply(text, [ToolCall, ...]), not {answer!r}.")


def _from_model(message: Mapping[str, Any]) -> bool:
    return bool(message["role"] == "assistant")


def as_blocks(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(result: Mapping[str, Any]) -> str:
    return "\n".join(
        block["text"] for block in as_blocks(result.get("content", "")) if block["type"] == "text"
    )
