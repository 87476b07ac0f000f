"""Logs the tool calls of an agent that runs in a box, from its traffic with the model.

A call is taken from the model's answer, so the box can neither forge nor hide it, and history that is sent
again adds nothing. Its result is taken from the box's next request, so that is only the box's word.

This only looks on. It changes no byte, holds none back, and lets no error reach the proxy.
"""

import asyncio
import json
import logging
import os
import re
import time
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import h11

from ..base.sizes import MIB
from ..network.proxy.context import ProxyRequest
from .model_paths import is_for_model
from .model_stream import AnswerReader, Block
from .tool_arguments import without_content

Report = Callable[[str, str, Mapping[str, Any]], object]

# The API's own limit.
_MAX_REQUEST = 32 * MIB
_MAX_HELD = 64 * MIB
# Parsed JSON takes about 100 bytes for each value, however short the text.
_MAX_VALUES = 500_000
_MAX_WAITING = 1000
# All boxes share this thread. Parsing one box's requests gets a twentieth of it, after a first second.
_REST_FACTOR, _BURST = 20, 1.0
_log = logging.getLogger("sandlot")


class ModelWatch:
    """Follows all of one box's exchanges with models."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._waiting: dict[str, tuple[str, float, object]] = {}
        """For each call without a result, by the model's id: its ref in the log, its time and its secret."""
        self._exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()
        self._rested_at = 0.0
        self._gaps: set[str] = set()

    def exchange(self, request: ProxyRequest, secret: object) -> "Exchange | None":
        """Start to follow a request to the host of `secret`, if it is for the Messages API."""
        if request.target is None or not is_for_model(request.method, request.path):
            return None
        exchange = Exchange(self, request.target.host, secret, wants_results=bool(self._waiting))
        self._exchanges.add(exchange)
        return exchange

    def on_revoke(self, secrets: Collection[object]) -> None:
        """End the calls of the agents that had `secrets`. A result that comes even so is still logged."""
        for ref, _, secret in self._waiting.values():
            if secret in secrets:
                self._report("tool", "host", {"of": ref, "reason": "unfinished"})

    def check_memory(self) -> None:
        if sum(exchange.held for exchange in self._exchanges) > _MAX_HELD:
            raise ValueError("too much is being sent at once")

    def on_answer(self, blocks: Iterable[Block], host: str, secret: object) -> None:
        for block in blocks:
            if "tool_use_id" in block:
                self._on_result(block, "host")
                continue
            ref, name = os.urandom(6).hex(), str(block.get("name"))
            self._waiting[str(block.get("id"))] = ref, time.monotonic(), secret
            if len(self._waiting) > _MAX_WAITING:
                del self._waiting[next(iter(self._waiting))]
            call = {"name": name, "arguments": without_content(block.get("input") or {}), "model_host": host}
            self._report("tool", "host", {"ref": ref, "id": block.get("id"), **call})

    def on_request(self, body: bytes, encoding: bytes) -> None:
        began = time.monotonic()
        if self._rested_at - began > _BURST * _REST_FACTOR:
            raise ValueError("there were too many large ones")
        cpu = time.thread_time()
        try:
            inflater = _inflater(encoding)
            body = inflater.decompress(body, _MAX_REQUEST) if inflater else body
            if sum(map(body.count, b"[{,")) > _MAX_VALUES:
                raise ValueError("it is too large")
            for message in json.loads(body.decode(errors="replace"))["messages"]:
                for block in message["content"] if isinstance(message["content"], list) else ():
                    if block.get("type") == "tool_result":
                        self._on_result(block, "box")
        finally:
            self._rested_at = max(self._rested_at, began) + _REST_FACTOR * (time.thread_time() - cpu)

    def on_failure(self, what: str, error: Exception) -> None:
        _log.debug("A model's traffic could not be read for the audit.", exc_info=True)
        # Only sandlot's own words: another error may quote a prompt.
        why = f"{what} could not be read: {error if type(error) is ValueError else 'it is malformed'}."
        if why not in self._gaps:
            self._gaps.add(why)
            self._report("gap", "host", {"why": why})

    def _on_result(self, block: Block, source: str) -> None:
        waiting = self._waiting.pop(str(block.get("tool_use_id")), None)
        if waiting is None:
            return
        error = _error(block)
        ending = {"ok": error is None, "reason": "finished", "error": error, "result_source": source}
        self._report("tool", "host", {"of": waiting[0], **ending, "duration": time.monotonic() - waiting[1]})


class Exchange:
    """One request to a model and its answer, as the proxy passes them on."""

    def __init__(self, watch: ModelWatch, host: str, secret: object, *, wants_results: bool) -> None:
        self._watch = watch
        self._host = host
        self._secret = secret
        self._request = bytearray() if wants_results else None
        self._encoding = b""
        self._answer: AnswerReader | None = None
        self._inflater: Any = None

    @property
    def held(self) -> int:
        return len(self._request or b"") + (self._answer.held if self._answer else 0)

    def to_server(self, event: h11.Event) -> None:
        if isinstance(event, h11.EndOfMessage):
            # Once the last of it has been sent, so that the model works meanwhile.
            asyncio.get_running_loop().call_soon(self._read_request, event)
        else:
            self._read_request(event)

    def to_client(self, event: h11.Event) -> None:
        try:
            if isinstance(event, h11.Response) and event.status_code == 200:
                headers = dict(event.headers)
                self._inflater = _inflater(headers.get(b"content-encoding", b""))
                self._answer = AnswerReader(headers.get(b"content-type", b"").lower())
            elif self._answer and isinstance(event, h11.Data):
                data = self._inflater.decompress(event.data, _MAX_REQUEST) if self._inflater else event.data
                self._watch.on_answer(self._answer.feed(bytes(data)), self._host, self._secret)
                self._watch.check_memory()
            elif self._answer and isinstance(event, h11.EndOfMessage):
                answer, self._answer = self._answer, None
                self._watch.on_answer(answer.finish(), self._host, self._secret)
        except Exception as error:
            self._answer = None
            self._watch.on_failure("Tool calls may be missing, since an answer of the model", error)

    def _read_request(self, event: h11.Event) -> None:
        if self._request is None:
            return
        try:
            if isinstance(event, h11.Request):
                self._encoding = dict(event.headers).get(b"content-encoding", b"")
            elif isinstance(event, h11.Data):
                self._request += event.data
                if len(self._request) > _MAX_REQUEST:
                    raise ValueError("it is too large")
                self._watch.check_memory()
            else:
                body, self._request = bytes(self._request), None
                self._watch.on_request(body, self._encoding)
        except Exception as error:
            self._request = None
            self._watch.on_failure(
                "Results of tool calls may be missing, since a request to the model", error
            )


def _inflater(encoding: bytes) -> Any:
    if encoding.lower() in (b"gzip", b"x-gzip", b"deflate"):
        return zlib.decompressobj(zlib.MAX_WBITS | 32)
    if encoding.lower() not in (b"", b"identity"):
        raise ValueError("it is compressed, and not with gzip")
    return None


def _error(result: Block) -> str | None:
    """The first line of a failed call's result. The rest may be output, or a file's content."""
    match result:
        case {"content": {"error_code": str(text)}}:
            pass
        case {"is_error": True, "content": str(text) | [{"text": str(text)}, *_]}:
            text = re.sub(r"</?tool_use_error>", "", text.lstrip().partition("\n")[0])
        case {"is_error": True}:
            text = ""
        case _:
            return None
    return text or "failed"
