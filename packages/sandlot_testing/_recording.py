"""Records a cassette from the real API. This is the only module that reads or sends a real key."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import vcr

from sandlot import InvalidArgument

from ._cassette import CassetteError, as_response, check_writable, save_cassette
from ._loopback import Response
from ._matching import outline
from ._model_server import EVENT_STREAM, MESSAGES, NO_RETRY_STATUS, Json, error_response, parse, read_event
from ._script import Request
from ._scrubbing import Scrubber

_PASSED_BACK = ("content-type", "request-id", "retry-after", "retry-after-ms", "x-should-retry")
# A client may answer these by asking in another way, and must be led to do so again in a replay.
_PERMANENT_ERRORS = (400, 404, 413, 422)
_API = "https://api.anthropic.com"
_NOT_PASSED_ON = {
    *("x-api-key", "authorization", "proxy-authorization", "host", "accept-encoding"),
    *("connection", "keep-alive", "content-length", "transfer-encoding", "expect"),
}


class Upstream:
    """A client for the real API, which replaces the caller's dummy key with the real one."""

    def __init__(self, api_key: str | None, base_url: str | None) -> None:
        self.credentials = _credentials(api_key)
        self.url = (base_url or os.environ.get("ANTHROPIC_BASE_URL") or _API).strip().rstrip("/")
        local = _host(self.url) in ("localhost", "127.0.0.1", "::1")
        # Redirects are not followed, so the key goes to this host alone.
        self._client = httpx.Client(
            timeout=httpx.Timeout(600, connect=30),
            limits=httpx.Limits(max_connections=None),
            # A proxy could not reach this machine's loopback, and would be shown the key.
            mounts={f"all://{httpx.URL(self.url).netloc.decode()}": None} if local else None,
        )

    def post(self, target: str, request: Request) -> httpx.Response:
        """Send a request, and return as soon as the response's headers have arrived."""
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_PASSED_ON}
        headers |= self.credentials
        sent = httpx.Request(
            "POST",
            self.url + target,
            headers=httpx.Headers(headers, encoding="latin-1"),
            content=json.dumps(request.body),
            extensions={"timeout": self._client.timeout.as_dict()},
        )
        return self._client.send(sent, stream=True)

    def close(self) -> None:
        self._client.close()


def _credentials(api_key: str | None) -> dict[str, str]:
    key = (os.environ.get("ANTHROPIC_API_KEY", "") if api_key is None else api_key).strip()
    token = os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip() if api_key is None else ""
    if not key and not token:
        raise InvalidArgument(
            "Recording needs a key. Pass api_key=, or set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN."
        )
    if not ((key + token).isascii() and (key + token).isprintable()):
        raise InvalidArgument("The key must be one line of ASCII. Check how it was pasted.")
    return ({"x-api-key": key} if key else {}) | ({"authorization": f"Bearer {token}"} if token else {})


def _host(url: str) -> str:
    try:
        parts = httpx.URL(url)
        if parts.scheme in ("http", "https") and parts.host and not (parts.userinfo or parts.query):
            return parts.host
    except httpx.InvalidURL:
        pass
    raise InvalidArgument(f"The API's URL must be like {_API}, with no user, password or query.")


@dataclass
class _Exchange:
    """One request, and what came of it."""

    path: str
    asked: Json
    status: int = 0
    answer: str | list[Json] | None = None
    """A body or a stream's events, if it is to be kept."""
    problem: str | None = "An answer was not received to its end."


class Recorder:
    """Passes requests on to the API. `finish` writes the cassette, if every turn was answered."""

    def __init__(self, path: Path, upstream: Upstream, scrubber: Scrubber) -> None:
        check_writable(path)
        scrubber.add_from_headers(upstream.credentials.items())
        self._path = path
        self._upstream = upstream
        self._scrubber = scrubber
        self._exchanges: list[_Exchange] = []

    def answer(self, request: Request, target: str) -> Response:
        exchange = _Exchange(request.path, outline(request))
        self._exchanges.append(exchange)
        self._scrubber.add_from_headers(request.headers.items())
        try:
            reply = self._upstream.post(target, request)
            self._scrubber.add_from_headers(reply.headers.multi_items())
            exchange.status = reply.status_code
            headers = {
                name: self._scrubber.text(reply.headers[name])
                for name in _PASSED_BACK
                if name in reply.headers
            }
            if reply.status_code == 200 and headers.get("content-type", "").startswith(EVENT_STREAM):
                return Response(200, headers, self._relay(reply, exchange))
            body = self._scrubber.body(reply.read().decode(errors="replace"))
        except httpx.HTTPError as error:
            exchange.problem = self._scrubber.text(f"{self._upstream.url} could not be reached: {error}.")
            return error_response(NO_RETRY_STATUS, exchange.problem)
        answered = reply.status_code == 200 and bool(parse(body))
        exchange.answer = body if answered or reply.status_code in _PERMANENT_ERRORS else None
        exchange.problem = None if answered else f"The API answered {reply.status_code}: {body[:300]}"
        return Response(reply.status_code, headers, body.encode())

    def finish(self) -> None:
        turns = [each for each in self._exchanges if each.path == MESSAGES]
        answered = [each.asked["messages"] for each in turns if each.problem is None]
        problems = [each.problem for each in turns if each.asked["messages"] not in answered]
        if problems or not answered:
            why = problems[-1] if problems else "No request came with the model's url and api_key."
            raise CassetteError(f"The recording failed, so {self._path} was left as it was. {why}")
        requests, responses = [], []
        # Only now is every cookie and id known that an earlier answer may have held.
        for each in self._exchanges:
            if each.answer is not None:
                asked = self._scrubber.json(each.asked, indent=1)
                requests.append(vcr.request.Request("POST", each.path, asked, {}))
                responses.append(self._stored(each.status, each.answer))
        save_cassette(self._path, requests, responses)

    def _stored(self, status: int, answer: str | list[Json]) -> Json:
        if isinstance(answer, str):
            return as_response(status, "application/json", self._scrubber.body(answer))
        return as_response(status, EVENT_STREAM, self._scrubber.stream(answer))

    def _relay(self, reply: httpx.Response, exchange: _Exchange) -> Iterator[bytes]:
        events: list[Json] = []
        try:
            for line in _lines(reply):
                if event := read_event(line):
                    events.append(event)
                    # Before it is passed on, since the client may then finish at once.
                    if event["type"] == "message_stop":
                        exchange.answer, exchange.problem = events, None
                    elif event["type"] == "error":
                        exchange.problem = f"The API sent an error: {self._scrubber.json(event)[:300]}"
                yield f"{self._scrubber.text(line)}\n".encode()
        except httpx.HTTPError as error:
            # The client must see a broken stream too, and not a short one.
            raise ConnectionAbortedError from error
        finally:
            reply.close()


def _lines(reply: httpx.Response) -> Iterator[str]:
    # httpx's own iter_lines also splits at U+2028 and the like, which a model may well write.
    rest = b""
    for piece in reply.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
