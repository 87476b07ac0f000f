"""Answering from a cassette. Nothing here can call out."""

import json
from collections import defaultdict, deque
from pathlib import Path

from ._cassette import RECORD_AGAIN, CassetteError, load_cassette
from ._loopback import Response
from ._matching import Matcher, outline
from ._model_server import NO_RETRY_STATUS, Json, error_response
from ._script import Request
from ._scrubbing import Scrubber


class Player:
    """Answers requests from a cassette, using each answer once. `finish` raises if a request had none."""

    def __init__(self, path: Path, matcher: Matcher, scrubber: Scrubber) -> None:
        self._path = path
        self._matcher = matcher
        self._scrubber = scrubber
        self._misses: list[str] = []
        self._exchanges = load_cassette(path)
        # Requests come in several threads, and each takes its answer with one `popleft`.
        self._unplayed: defaultdict[object, deque[Json]] = defaultdict(deque)
        for request, response in self._exchanges:
            self._unplayed[request.path, *matcher.comparable_parts(json.loads(request.body))].append(response)

    def answer(self, request: Request, target: str) -> Response:
        # Scrubbed as the recorded ones were, or a prompt that holds a token would never match.
        self._scrubber.add_from_headers(request.headers.items())
        asked = json.loads(self._scrubber.json(outline(request)))
        try:
            response = self._unplayed[request.path, *self._matcher.comparable_parts(asked)].popleft()
        except IndexError:
            return self._miss(request.path, asked)
        (content_type,) = response["headers"]["content-type"]
        headers = {"content-type": content_type, "x-should-retry": "false"}
        return Response(response["status"]["code"], headers, response["body"]["string"])

    def finish(self) -> None:
        # An agent may carry on after an error, as when it was a sub-agent's.
        if self._misses:
            raise CassetteError(self._misses[0])

    def _miss(self, path: str, asked: Json) -> Response:
        recorded = [json.loads(request.body) for request, _ in self._exchanges if request.path == path]
        why = self._matcher.explain(asked, recorded)
        message = f"The cassette {self._path} has no answer to this request. {why} {RECORD_AGAIN}"
        self._misses.append(message)
        return error_response(NO_RETRY_STATUS, message)
