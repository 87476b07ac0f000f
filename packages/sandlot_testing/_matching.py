"""Which parts of a request must be as they were when it was recorded.

`outline` is what a cassette stores, so a change to it needs a new format version. `Matcher` works on
outlines at replay, and can be improved without one.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, zip_longest
from typing import Any

from ._model_server import Json
from ._script import Request, as_blocks

_ADDED_BY_THE_CLI = re.compile(
    r"<system-reminder>.*?</system-reminder>|\Ax-anthropic-billing-header:[^\n]*", re.DOTALL
)
_VARYING = (
    r"sandlot-placeholder-[0-9a-f]+",
    r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    r"\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d([.,]\d+)?)?(Z|[+-]\d\d:?\d\d)?",
    # Any other date may be just what the prompt is about.
    r"(?i)\b(today('s date)?|current date)( is|:) \d{4}-\d\d-\d\d",
    r"(?<![\w/])(/private)?(/tmp|/var/tmp|/var/folders)/[\w./@+-]+",
    r"\b(127\.0\.0\.1|localhost):\d+",
    # A scrubbed value, which is as long as the key of the day was.
    r"\*{6,}",
)
_CONTEXT = 30


def outline(request: Request) -> Json:
    """Return a request's prompts and earlier model turns. Tool output is left out, and so is never stored."""
    from_cli = request.headers.get("user-agent", "").startswith("claude-cli/")
    # The CLI describes the machine and the day in system messages.
    messages = [m for m in request.body["messages"] if not (from_cli and m["role"] == "system")]
    turns = []
    for role, group in groupby(messages, lambda message: str(message["role"])):
        parts = [part for message in group for part in _parts(message["content"])]
        turns.append({"role": role, "content": parts})
    system = list(_parts(request.body.get("system") or ""))
    return {"stream": bool(request.body.get("stream")), "system": system, "messages": turns}


def _parts(content: Any) -> Iterator[str]:
    # Results, thinking and the like are left out. A call's id comes from the cassette, and implies its input.
    for block in as_blocks(content):
        match block:
            case {"type": "text", "text": str(text)} if words := _ADDED_BY_THE_CLI.sub("", text).strip():
                yield words
            case {"type": "tool_use", "name": name, "id": call}:
                yield f"[call {name} {call}]"
            case {"type": "image" | "document" as kind, "source": source}:
                digest = hashlib.sha256(json.dumps(source, sort_keys=True).encode()).hexdigest()
                yield f"[{kind} {digest[:16]}]"


class Matcher:
    """Compares request outlines, ignoring text that differs from run to run."""

    def __init__(self, ignore: Iterable[str | re.Pattern[str]], *, match_system: bool) -> None:
        self._patterns = [re.compile(pattern) for pattern in (*ignore, *_VARYING)]
        self._match_system = match_system

    def comparable_parts(self, outlined: Mapping[str, Any]) -> list[tuple[str, str]]:
        """Return (name, text) pairs. Two requests match if these are equal."""
        parts = [("the system prompt", self._normalize(outlined["system"]))] if self._match_system else []
        for number, message in enumerate(outlined["messages"], 1):
            parts.append((f"message {number} ({message['role']})", self._normalize(message["content"])))
        return [*parts, ("streaming", "on" if outlined["stream"] else "off")]

    def explain(self, asked: Mapping[str, Any], recorded: Iterable[Mapping[str, Any]]) -> str:
        """Describe how `asked` differs from the most similar recorded request."""
        ours = self.comparable_parts(asked)

        def similarity(theirs: list[tuple[str, str]]) -> tuple[int, int]:
            return sum(a == b for a, b in zip(ours, theirs, strict=False)), -abs(len(ours) - len(theirs))

        nearest = max(map(self.comparable_parts, recorded), key=similarity, default=[])
        for (name, now), (other, then) in zip_longest(ours, nearest, fillvalue=("", "")):
            if name != other:
                return f"This turn, at message {len(asked['messages'])}, was not recorded."
            if now != then:
                return f"There is a change in {name}: {_difference(then, now)}."
        return "It has been asked more often than it was recorded."

    def _normalize(self, parts: Iterable[str]) -> str:
        text = "\n".join(parts).replace("\r\n", "\n")
        for pattern in self._patterns:
            text = pattern.sub("...", text)
        return text


def _difference(then: str, now: str) -> str:
    at = next(index for index, (a, b) in enumerate(zip_longest(then, now)) if a != b)
    around = slice(max(0, at - _CONTEXT), at + _CONTEXT)
    return f"{then[around]!r} was recorded, and it is now {now[around]!r}"
