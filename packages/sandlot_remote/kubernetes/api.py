"""One namespace of the API server. Its failures become sandlot's errors here, and no call waits for ever."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, Self

import aiohttp

from sandlot import (
    AuthFailed,
    Conflict,
    InvalidArgument,
    NotFound,
    ProviderError,
    QuotaExceeded,
    RateLimited,
    SandlotError,
    Unsupported,
    printable,
)
from sandlot.providers import ErrorMapper

from .login import Address, Login, log_in

Json = dict[str, Any]

TIMEOUT = 30.0
# Shorter than the life of any usual token. One that ends sooner is replaced when it is refused.
_LOGIN_MAX_AGE = 300.0
_PAGE = 500
_RBAC = "Grant the Role in sandlot's deploy/kubernetes.yaml, or choose another with options['namespace']."

_logins: dict[Address, tuple[float, asyncio.Future[Login]]] = {}


class Api:
    """A client for one namespace. It makes each request once."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    async def call(self, method: str, path: str, body: Json | None = None, **query: str | int) -> Json:
        """Make a request, and return its JSON. `path` starts with the kind, as "pods/NAME" does."""
        async with self._guarded() as login, await self._send(login, method, path, body, query) as answer:
            return dict(await answer.json())

    async def items(self, kind: str, **query: str) -> list[Json]:
        found: list[Json] = []
        while True:
            page = await self.call("GET", kind, None, limit=_PAGE, **query)
            found += page["items"]
            if not (rest := page["metadata"].get("continue")):
                return found
            query["continue"] = rest

    async def watch(self, pod: str, seconds: int) -> AsyncGenerator[Json]:
        """Yield the pod as it is, and then after each change."""
        query = {"watch": "1", "fieldSelector": f"metadata.name={pod}", "timeoutSeconds": seconds}
        # From the server's cache, which spares its database.
        query["resourceVersion"] = "0"
        async with self._guarded() as login:
            answer = await self._send(login, "GET", "pods", None, query)
        async with answer:
            while True:
                async with self._guarded(TIMEOUT + seconds):
                    line = await answer.content.readline()
                event = json.loads(line) if line.endswith(b"\n") else None
                if event is None or event["type"] == "ERROR":
                    return
                yield event["object"]

    async def open_exec(
        self, pod: str, container: str, argv: Sequence[str]
    ) -> aiohttp.ClientWebSocketResponse:
        query = [("container", container), *(("command", part) for part in argv)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
        async with self._guarded() as login:
            url = self._url(login, f"pods/{pod}/exec")
            try:
                socket: aiohttp.ClientWebSocketResponse = await self._session.ws_connect(
                    url, params=query, protocols=["v5.channel.k8s.io"], **login.request
                )
            except aiohttp.WSServerHandshakeError as error:
                # aiohttp does not keep the body of the refusal.
                verbs = (
                    f'cannot get or create resource "pods/exec" in the namespace "{self.address.namespace}"'
                )
                other = f"{pod} can't run a command. It may have ended, or the cluster be older than 1.30"
                # 400 is also the answer for a pod that is ending, so it is no fault of the caller's.
                status = 500 if error.status == 400 else error.status
                raise self._error_for(status, f"You {verbs}" if status == 403 else other) from None
        return socket

    async def _send(
        self, login: Login, method: str, path: str, body: Json | None, query: dict[str, Any]
    ) -> aiohttp.ClientResponse:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        data = None if body is None else aiohttp.JsonPayload(body, content_type=kind)
        url = self._url(login, path)
        answer = await self._session.request(
            method, url, params=query, data=data, allow_redirects=False, **login.request
        )
        if answer.status < 300:
            return answer
        async with answer:
            text = await answer.text(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            text = str(json.loads(text)["message"])
        raise self._error_for(answer.status, text)

    def _url(self, login: Login, path: str) -> str:
        group = "apis/networking.k8s.io/v1" if path.startswith("networkpolicies") else "api/v1"
        return f"{login.server}/{group}/namespaces/{self.address.namespace}/{path}"

    @contextlib.asynccontextmanager
    async def _guarded(self, timeout: float | None = None) -> AsyncIterator[Login]:
        """Log in, and give a block a deadline and sandlot's errors."""
        login = await self._login()
        where, remedy = f"The Kubernetes API server at {login.server}", "Check it with `kubectl get pods`."

        def classify(error: Exception, message: str) -> ProviderError | None:
            if not isinstance(error, aiohttp.ClientError | OSError):
                return None
            # A cluster that is made again keeps its context's name, but not its port or its keys.
            _logins.pop(self.address, None)
            why = calls.text(
                str(getattr(error, "strerror", None) or getattr(error, "message", None) or message)
            )
            transient = not isinstance(error, aiohttp.ClientSSLError | aiohttp.InvalidURL)
            return ProviderError(f"{where} can't be reached: {why}. {remedy}", transient=transient)

        calls = ErrorMapper(where, classify, timeout=timeout or TIMEOUT, remedy=remedy, secrets=[login.token])
        async with calls.once():
            yield login

    async def _login(self) -> Login:
        """Log in, or share a recent login, since a credential plugin takes a second."""
        made, work = _logins.get(self.address, (0.0, None))
        if work is None or time.time() - made > _LOGIN_MAX_AGE or (work.done() and work.exception()):
            work = asyncio.ensure_future(asyncio.to_thread(log_in, self.address))
            _logins[self.address] = time.time(), work
        await asyncio.wait([work], timeout=4 * TIMEOUT)
        if not work.done():
            raise AuthFailed(f"The credential plugin of {self.address.context!r} hangs. Log in with kubectl.")
        return work.result()

    def _error_for(self, status: int, text: str) -> SandlotError:
        message = f"The cluster says: {printable(text).strip().rstrip('.'):.800}."
        if status == 401:
            age = time.time() - _logins.pop(self.address, (0.0, None))[0]
            return AuthFailed(
                f"{message} Its credentials are wrong or old. Log in again.", transient=age > 10
            )
        if status == 403 and '"system:anonymous"' in text:
            _logins.pop(self.address, None)
            return AuthFailed(
                f"{message} It was sent no credentials. Log in again, and try them with kubectl."
            )
        if status == 403 and "exceeded quota" in text:
            # Boxes that have just been closed count for a moment longer.
            return QuotaExceeded(f"{message} Close some boxes, or have the quota raised.", transient=True)
        if status == 403 and "cannot " in text and " resource " in text:
            return AuthFailed(f"{message} {_RBAC}")
        if status == 403:
            return Unsupported(f"{message} Change the box's options, or ask the cluster's operator.")
        if status == 404:
            return NotFound(message)
        if status == 409 and "already exists" in text:
            return Conflict(message)
        if status in (400, 422):
            return InvalidArgument(message)
        if status == 429:
            return RateLimited(f"{message} Make fewer boxes at once.", retry_after=2)
        return ProviderError(message, transient=status == 409 or status >= 500)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_logins.clear)
