"""Serves a connection that a program made straight to a host, with no word to the proxy."""

import asyncio
from collections.abc import Awaitable, Callable

from ...boxes.interface import Connection
from .. import loopback
from ..hosts import Target
from ..policy import PolicyViolation
from . import streams
from .connection import IDLE_TIME, ProxyConnection
from .context import ProxyContext, ProxyRequest
from .dialer import Unreachable


class DirectHandler(ProxyConnection):
    """Treats a connection as a CONNECT to `target`, except that it has no way to send an error message.

    The host is dialled first, and only then is `establish` called. So the program's own `connect` fails
    if the host is down, and a server that speaks first is heard at once.
    """

    def __init__(
        self,
        context: ProxyContext,
        target: Target,
        establish: Callable[[], Awaitable[None]],
        connection: Connection,
    ) -> None:
        super().__init__(context, connection)
        self._target = target
        self._establish = establish

    async def _begin(self) -> None:
        self._request = ProxyRequest(self._target, "CONNECT")
        try:
            await self._ask_owner(self._target)
            self._target = loopback.as_listed(self._context.policy, self._target)
            loopback.check_host_name(self._context.policy, self._target)
            await self._open(self._target)
        except (PolicyViolation, Unreachable) as error:
            self._note_error(error)

    async def _open(self, target: Target) -> None:
        policy = self._context.policy
        # A secret with `paths` allows no tunnel, but its requests need a connection too.
        rule = policy.choose([held.rule_for(target) for held in policy.secrets_for(target)], target)
        if rule is None or policy.tunnel_rule(target):
            rule = self._require_tunnel(target)
        outside = await self._dial_ahead(target, rule)
        await self._establish()
        if not self._context.policy.secrets_for(target):
            await self._tunnel(self._connection, target)
            return
        inside = streams.ReadAhead(self._connection)
        try:
            client_first = await self._client_speaks_first(inside, outside)
            rest = await self._intercept(inside, target) if client_first else inside
            if rest:
                await self._tunnel(rest, target)
        finally:
            inside.stop_reading()

    async def _client_speaks_first(self, inside: streams.ReadAhead, outside: streams.ReadAhead) -> bool:
        """Wait for either side. Only what the client begins can be HTTP or TLS, and so carry a secret."""
        client, server = inside.first_read(), outside.first_read()
        await asyncio.wait([client, server], timeout=IDLE_TIME, return_when=asyncio.FIRST_COMPLETED)
        if server.done() and not self._context.policy.tunnel_rule(self._target):
            # Nothing that it has said may be passed on.
            self._drop_spare()
            await asyncio.wait([client], timeout=IDLE_TIME)
        return client.done()
