"""Answering from a cassette. Nothing here can call out."""

import functools
import json
import threading
from pathlib import Path
from typing import Any

import vcr
from vcr.cassette import Cassette
from vcr.errors import UnhandledHTTPRequestError

from ._cassette import RECORD_AGAIN, CassetteError, Persister
from ._loopback import Response
from ._matching import Matcher, outline
from ._model_server import NO_RETRY_STATUS, error_response
from ._script import Request
from ._scrubbing import Scrubber


class Player:
    """Answers requests from a cassette. `finish` raises if any had no recorded answer."""

    def __init__(self, path: Path, matcher: Matcher, scrubber: Scrubber) -> None:
        self._path = path
        self._matcher = matcher
        self._scrubber = scrubber
        self._misses: list[str] = []
        self._lock = threading.Lock()
        parts = functools.cache(lambda body: matcher.comparable_parts(json.loads(body)))

        def conversation(asked: Any, recorded: Any) -> bool:
            return bool(asked.path == recorded.path and parts(asked.body) == parts(recorded.body))

        self._cassette = Cassette.load(
            path=path, persister=Persister, record_mode=vcr.mode.NONE, match_on=[conversation]
        )

    def answer(self, request: Request, target: str) -> Response:
        # Scrubbed as the recorded ones were, or a prompt that holds a token would never match.
        self._scrubber.add_from_headers(request.headers.items())
        asked = vcr.request.Request("POST", request.path, self._scrubber.json(outline(request)), {})
        with self._lock:
            try:
                response = self._cassette.play_response(asked)
            except UnhandledHTTPRequestError:
                return self._miss(asked)
        (content_type,) = response["headers"]["content-type"]
        headers = {"content-type": content_type, "x-should-retry": "false"}
        return Response(response["status"]["code"], headers, response["body"]["string"])

    def finish(self) -> None:
        # An agent may carry on after an error, as when it was a subagent's.
        if self._misses:
            raise CassetteError(self._misses[0])

    def _miss(self, asked: Any) -> Response:
        recorded = [json.loads(each.body) for each in self._cassette.requests if each.path == asked.path]
        why = self._matcher.explain(json.loads(asked.body), recorded)
        message = f"The cassette {self._path} has no answer to this request. {why} {RECORD_AGAIN}"
        self._misses.append(message)
        return error_response(NO_RETRY_STATUS, message)
