"""The base of `ScriptedModel` and `RecordedModel`, and the parts of the Messages API that both need."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from ._loopback import LoopbackServer, Response
from ._script import Request

Json = dict[str, Any]

EVENT_STREAM = "text/event-stream"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
# After a 400, Claude's CLI tries other models and forms of request. After this status, no client does.
NO_RETRY_STATUS = 424
_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}


class ModelServer(ABC):
    """Serves the Messages API on loopback inside a `with` block. It checks the key and logs each request."""

    def __init__(self, api_key: str) -> None:
        self.api_key = api_key
        """The key to give a client."""
        self.requests: list[Request] = []
        """Every request so far, refused ones too. Each is added before it is answered."""
        self._server: LoopbackServer | None = None

    @property
    def url(self) -> str:
        """The base URL to give a client."""
        if self._server is None:
            name = type(self).__name__
            raise RuntimeError(f"The model is not running. Use it in `with {name}(...) as model:`.")
        return self._server.url

    def __enter__(self) -> Self:
        if self._server is not None:
            raise RuntimeError("The model is already running.")
        self._prepare()
        self._server = LoopbackServer(self._respond)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._server is not None:
            self._server.stop()
            self._server = None

    def _prepare(self) -> None:  # noqa: B027
        """Called before the server starts."""

    def _complete(self, body: Json) -> Json:
        """Add what the client left out because the server holds it."""
        return body

    @abstractmethod
    def _answer(self, request: Request, target: str) -> Response:
        """Answer a conversation that came with the right key. `target` has the query string too."""

    def _respond(self, method: str, target: str, headers: dict[str, str], body: bytes) -> Response:
        path = target.partition("?")[0]
        request = Request(method=method, path=path, headers=headers, body=self._complete(parse(body)))
        self.requests.append(request)
        if method != "POST" or request.path not in (MESSAGES, COUNT_TOKENS):
            return error_response(404, f"This stand-in serves only POST {MESSAGES} and {COUNT_TOKENS}.")
        if refusal := _check_credentials(headers, self.api_key):
            return error_response(401, refusal)
        if not _is_conversation(request.body.get("messages")):
            why = "The body must be JSON with a list of messages, each with a role and content."
            return error_response(400, why)
        return self._answer(request, target)


def _check_credentials(headers: Mapping[str, str], key: str) -> str | None:
    if "x-api-key" not in headers and "authorization" not in headers:
        return "x-api-key header is required"
    if headers.get("x-api-key", key) != key:
        return "invalid x-api-key"
    scheme, _, token = headers.get("authorization", f"Bearer {key}").partition(" ")
    return None if (scheme.lower(), token) == ("bearer", key) else "Invalid bearer token"


def _is_conversation(messages: object) -> bool:
    if not isinstance(messages, list) or not messages:
        return False
    return all(
        isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str | list)
        for message in messages
    )


def json_response(status: int, value: Json) -> Response:
    headers = {"content-type": "application/json", "request-id": new_id("req"), "x-should-retry": "false"}
    return Response(status, headers, json.dumps(value).encode())


def error_response(status: int, message: str) -> Response:
    return json_response(
        status,
        {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}},
    )


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def parse(body: bytes | str) -> Json:
    """Return the JSON object, or an empty one if `body` is anything else."""
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def read_event(line: str) -> Json:
    """Return the event on one line of a stream, or an empty object if there is none."""
    event = parse(line.removeprefix("data:")) if line.startswith("data:") else {}
    return event if "type" in event else {}
