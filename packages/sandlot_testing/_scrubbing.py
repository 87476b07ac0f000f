"""Keeps credentials out of a cassette."""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping

from sandlot import mask_secrets

from ._model_server import Json, parse

_ANY_ANTHROPIC_KEY = re.compile(rb"sk-ant-[\w-]{8,}")
_PRIVATE_HEADER = re.compile(r"cookie|authorization|organi[sz]ation|workspace|secret|(key|token)$")
_STREAMED = ("text", "partial_json", "thinking")


class Scrubber:
    """Replaces known secret values, and any Anthropic key, with masks of the same length."""

    def __init__(self, values: Iterable[str]) -> None:
        self._values: frozenset[bytes] = frozenset()
        self._lock = threading.Lock()
        self.add(values)

    def add(self, values: Iterable[str]) -> None:
        with self._lock:
            self._values |= {value.encode() for value in values}

    def add_from_headers(self, headers: Iterable[tuple[str, str]]) -> None:
        """Mask the values of credential headers too. No such header is stored, but a body may repeat one."""
        for name, value in headers:
            if "cookie" in name:
                pairs = value.split(";")[: 1 if name == "set-cookie" else None]
                values = (pair.partition("=")[2].strip() for pair in pairs)
                # A plain word is a setting, and masking it would corrupt the model's answers.
                self.add(value for value in values if not (value.isalpha() and len(value) < 12))
            elif _PRIVATE_HEADER.search(name):
                self.add(value.split()[-1:])

    def text(self, text: str) -> str:
        data = mask_secrets(text.encode(errors="surrogatepass"), self._values)
        data = _ANY_ANTHROPIC_KEY.sub(lambda key: b"*" * len(key[0]), data)
        return data.decode(errors="surrogatepass")

    def json(self, value: Mapping[str, object], *, indent: int | None = None) -> str:
        return self.text(json.dumps(value, indent=indent))

    def body(self, body: str) -> str:
        """Mask a body. JSON is serialised again, so that no unusual escape hides a value."""
        return self.json(value) if (value := parse(body)) else self.text(body)

    def stream(self, events: list[Json]) -> str:
        """Mask a stream. A value may span many deltas, so they are joined, masked, and cut as before."""
        blocks: defaultdict[tuple[object, str], list[Json]] = defaultdict(list)
        for event in events:
            for field in _STREAMED:
                if field in event.get("delta", ()):
                    blocks[event.get("index"), field].append(event["delta"])
        for (_, field), deltas in blocks.items():
            masked, start = self.text("".join(delta[field] for delta in deltas)), 0
            for delta in deltas:
                end = None if delta is deltas[-1] else start + len(delta[field])
                delta[field], start = masked[start:end], end or 0
        return "".join(f"event: {event['type']}\ndata: {self.json(event)}\n\n" for event in events)
