"""Serving over streamable HTTP, on loopback, to callers who have a token."""

import asyncio
import contextlib
import hashlib
import os
import secrets
import socket
import sys
from collections.abc import Sequence
from typing import Any

import uvicorn
from mcp.server import Server
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sandlot import Unavailable

from ._settings import TOKEN_VARIABLE, url

_NAMES = ("127.0.0.1", "localhost")


class HttpTransport:
    """Listens on a loopback port. If no token is given, it generates one and prints it."""

    def __init__(self, port: int, tokens: Sequence[str]) -> None:
        try:
            self._socket = socket.create_server(("127.0.0.1", port), backlog=1024)
        except OSError as error:
            why = os.strerror(error.errno or 0)
            raise Unavailable(f"Port {port} can't be used: {why}. Choose another with --port.") from None
        # asyncio sets this only on sockets of its own making. Without it, each answer waits 40 ms.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = self._socket.getsockname()[1]
        self._tokens = tokens or [secrets.token_urlsafe(32)]
        self._greeting = f"sandlot: serving MCP at {url(self._port)}"
        if not tokens:
            self._greeting += f"\nClients need this bearer token: {TOKEN_VARIABLE}={self._tokens[0]}"

    async def serve(self, server: Server[Any]) -> None:
        """Serve until cancelled."""
        # With sessions, since an older client's cancellation must find its request.
        sessions = StreamableHTTPSessionManager(server)
        app = _AuthMiddleware(sessions.handle_request, self._port, self._tokens)
        web = _UvicornServer(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                # Longer than clients keep an idle connection, so that none is closed just as it is reused.
                timeout_keep_alive=120,
            )
        )
        serving = None
        try:
            async with sessions.run():
                serving = asyncio.create_task(web.serve([self._socket]))
                print(self._greeting, file=sys.stderr, flush=True)
                await asyncio.shield(serving)
        finally:
            web.should_exit = True
            for connection in list(web.server_state.connections):
                connection.transport.abort()
            if serving:
                await serving


class _UvicornServer(uvicorn.Server):
    """uvicorn without its signal handlers, which would wait for every call to finish."""

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()


class _AuthMiddleware:
    """Checks every request's Host, Origin, path and bearer token."""

    def __init__(self, app: ASGIApp, port: int, tokens: Sequence[str]) -> None:
        self._app = app
        # Looked up by hash, so that the time it takes says nothing of a token.
        self._users = {
            _digest(token): AuthenticatedUser(AccessToken(token="", client_id=f"token {number}", scopes=[]))
            for number, token in enumerate(tokens, 1)
        }
        # Any port as the Host, for a tunnel. No other port as the Origin: a box's own page may be there.
        self._security = TransportSecurityMiddleware(
            TransportSecuritySettings(
                allowed_hosts=[name + port for name in (*_NAMES, "[::1]") for port in ("", ":*")],
                allowed_origins=[f"http://{name}:{port}" for name in _NAMES],
            )
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        refusal = await self._security.validate_request(request) or self._authenticate(request)
        await (refusal or self._app)(scope, receive, send)

    def _authenticate(self, request: Request) -> Response | None:
        if request.scope["path"].rstrip("/") != "/mcp":
            return PlainTextResponse("The server is at /mcp.", 404)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (user := self._users.get(_digest(token.strip()))) is None:
            needed = "Send one of this server's tokens, as `Authorization: Bearer TOKEN`."
            return PlainTextResponse(needed, 401, {"WWW-Authenticate": "Bearer"})
        # The SDK also keeps each session to the user who began it.
        request.scope["user"] = user
        return None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
