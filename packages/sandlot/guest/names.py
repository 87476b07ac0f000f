"""Names and direct connections in a box that has no privilege over its network.

The host answers each DNS query with a made-up loopback address. The guest then listens there, on the
ports that programs are likely to want, and relays each connection as it does those to the proxy.
"""

from __future__ import annotations

import _socket
import time

from . import relay
from .link import GuestChannel, GuestLink, Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# For a host that is allowed on any port. Those that a project's own servers tend to take are left out.
USUAL_PORTS = (22, 25, 80, 443, 465, 587, 993, 1433, 3306, 5432, 5672, 6379, 8443, 9418, 27017)
# A listener keeps the box's own servers from having its port on 0.0.0.0, so one that was a guess is brief.
_GUESS_TIME = 60.0
_MAX_LISTENERS = 600
_MAX_QUERIES = 256

Place = tuple[str, int]


class Listeners:
    """The guest's listening sockets, other than the proxy's."""

    def __init__(self, link: GuestLink) -> None:
        self._link = link
        self._for_loopback: dict[Place, _socket.socket] = {}
        self._for_names: dict[Place, _socket.socket] = {}
        self._expiry: dict[Place, float] = {}
        self._queries = 0

    def route(self, loopback: list[Place]) -> None:
        """Listen on these loopback addresses and ports, which lead to the host's, and on no others."""
        wanted = {(address, port) for address, port in loopback}
        for place in set(self._for_loopback) - wanted:
            self._close(self._for_loopback, place)
        for place in wanted:
            self._open(self._for_loopback, place)

    def on_query(self, resolver: _socket.socket) -> None:
        try:
            query, client = resolver.recvfrom(512)
        except OSError:
            return
        if self._queries < _MAX_QUERIES:
            self._queries += 1
            _Query(self._link, query, lambda reply: self._on_reply(resolver, client, reply))

    def _on_reply(self, resolver: _socket.socket, client: Place, reply: Message | None) -> None:
        self._queries -= 1
        if reply is None:
            return
        address, ports = reply["address"], reply["ports"]
        if None in ports:
            if not self._expiry:
                self._link.loop.later(_GUESS_TIME, self._expire)
            self._expiry.update({(address, port): time.monotonic() + _GUESS_TIME for port in USUAL_PORTS})
        for port in (*(USUAL_PORTS if None in ports else ()), *filter(None, ports)):
            self._open(self._for_names, (address, port))
            if port in ports:
                self._expiry.pop((address, port), None)
        while len(self._for_names) > _MAX_LISTENERS:
            oldest = next(iter(self._for_names))
            self._expiry.pop(oldest, None)
            self._close(self._for_names, oldest)
        try:
            resolver.sendto(bytes.fromhex(reply["packet"]), (client[0].encode(), client[1]))
        except OSError:
            pass

    def _expire(self) -> None:
        for place in [place for place, when in self._expiry.items() if when <= time.monotonic()]:
            del self._expiry[place]
            self._close(self._for_names, place)
        if self._expiry:
            self._link.loop.later(min(self._expiry.values()) - time.monotonic(), self._expire)

    def _open(self, servers: dict[Place, _socket.socket], place: Place) -> None:
        if place in servers:
            servers[place] = servers.pop(place)
            return
        try:
            servers[place] = relay.bind(*place)
        except OSError:
            # A server in the box has that port, or the box has no IPv6.
            return
        relay.serve(self._link, servers[place], {"op": "proxy", "address": place[0], "port": place[1]})

    def _close(self, servers: dict[Place, _socket.socket], place: Place) -> None:
        server = servers.pop(place, None)
        if server is not None:
            self._link.loop.unwatch(server.fileno())
            server.close()


class _Query(GuestChannel):
    """One DNS query, on its way to the host. `on_reply` is called once, with None if there is no answer."""

    def __init__(self, link: GuestLink, query: bytes, on_reply: Callable[[Message | None], None]) -> None:
        super().__init__(link, link.open({"op": "proxy", "query": query.hex()}))
        self._on_reply = on_reply
        self._reply: Message | None = None

    def on_control(self, message: Message) -> None:
        self._reply = message

    def release(self) -> None:
        self._on_reply(self._reply)
