"""Makes the guest the box's name server, where the host can't reach into the box's network."""

from __future__ import annotations

import _socket

from .link import GuestChannel, GuestLink, Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .names import Listeners


def start(link: GuestLink, address: str, loopback: list[tuple[str, int]]) -> None:
    """Take DNS queries at `address`. Most boxes never ask it, so `names` is imported late."""
    made: list[Listeners] = []

    def listeners() -> Listeners:
        from .names import Listeners

        if not made:
            made.append(Listeners(link))
        return made[0]

    def route(number: int, request: Message) -> None:
        listeners().route(request["loopback"])
        GuestChannel(link, number).close({})

    link.operations["route"] = route
    if loopback:
        listeners().route(loopback)
    resolver = _socket.socket(type=_socket.SOCK_DGRAM)
    try:
        resolver.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        resolver.bind((address.encode(), 53))
    except OSError:
        # The box still has its proxy.
        resolver.close()
        return
    resolver.setblocking(False)
    link.loop.watch(resolver.fileno(), lambda: listeners().on_query(resolver))
