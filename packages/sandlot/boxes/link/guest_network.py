"""Names and direct connections by way of the guest, for a box with the capability "names" but not "tcp"."""

import contextlib
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Any

from ...base.errors import SandboxGone
from ...base.loop import background
from ...guest import wire
from ..direct import RESOLVER, DirectConnection, DirectNetwork, DnsReply, Gateway, Routing
from ..interface import Connection
from .channel import Channel, Link, encode

_MAX_WAITING = 256


class GuestNetwork(DirectNetwork):
    """The host's side of `guest/names.py`.

    Args:
        settings: The guest's settings, to which this adds what a new guest must know.
        link: Returns the link to the current guest.
    """

    routes_any_address = False

    def __init__(self, settings: dict[str, Any], link: Callable[[], Link]) -> None:
        self.hostname = settings.get("hostname")
        self._settings = settings
        self._link = link
        self._waiting = 0
        self._gateway: Callable[[], Gateway] | None = None
        settings |= {"name_server": RESOLVER, "loopback": []}

    def serve(self, gateway: Callable[[], Gateway]) -> None:
        self._gateway = gateway

    def route(self, routing: Routing) -> bool:
        places = sorted((address, port) for address, port in routing.loopback if port)
        if places != self._settings["loopback"]:
            self._settings["loopback"] = places
            with contextlib.suppress(SandboxGone):
                self._link().open({"op": "route", "loopback": places})
        return len(places) == len(routing.loopback)

    def take(self, channel: Channel, connection: Connection) -> None:
        """Serve a channel that the guest has opened for a query, or for a connection to an address."""
        request = channel.request
        try:
            if self._gateway and "query" in request:
                reply = self._gateway().answer(bytes.fromhex(request["query"])[:512])
                if reply is None or reply.final is None:
                    self._answer(channel, reply)
                elif self._waiting < _MAX_WAITING:
                    self._waiting += 1
                    background(self._answer_later(channel, reply.final))
                    return
            elif self._gateway and type(request["port"]) is int and 0 < request["port"] < 65536:
                # By way of its bytes, so that nothing of the guest's own text is kept.
                address = str(ipaddress.ip_address(ipaddress.ip_address(request["address"]).packed))
                self._gateway().connect(_AcceptedConnection(connection, address, request["port"]))
                return
        except (KeyError, TypeError, ValueError):
            # The guest is not trusted to make sense.
            pass
        channel.close()

    async def _answer_later(self, channel: Channel, final: Callable[[], Awaitable[DnsReply]]) -> None:
        try:
            self._answer(channel, await final())
        finally:
            self._waiting -= 1
            channel.close()

    @staticmethod
    def _answer(channel: Channel, reply: DnsReply | None) -> None:
        if reply:
            message = {"packet": reply.packet.hex(), "address": reply.address, "ports": list(reply.ports)}
            channel.send_frame(wire.CONTROL, encode(message))


class _AcceptedConnection(DirectConnection):
    """A connection that the guest has accepted already, so that refusing it can only reset it."""

    def __init__(self, inner: Connection, address: str, port: int) -> None:
        self.address, self.port = address, port
        self._inner = inner
        self._established = False

    async def establish(self) -> None:
        self._established = True

    async def read(self) -> bytes:
        return await self._inner.read()

    async def write(self, data: bytes) -> None:
        if not self._established:
            # Such as the proxy's 503, which this program would take for the host's words.
            raise ConnectionResetError
        await self._inner.write(data)

    async def end(self) -> None:
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()
