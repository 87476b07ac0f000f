"""What a box and its keeper exchange, so that programs reach allowed hosts without proxy settings."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from .interface import Connection

RESOLVER = "127.0.0.11"
"""The name server in a box's /etc/resolv.conf."""


class DirectConnection(Connection):
    """A connection that a program is making to an address. Closing it before `establish` refuses it."""

    address: str
    port: int
    obstacle: str | None = None
    """Why this box can't establish it, whatever the policy allows."""
    waits_freely = False
    """Until it is established it takes no descriptor or buffer, and the box limits how many there are."""

    @abstractmethod
    async def establish(self) -> None:
        """Let the program's `connect` succeed. Raises `OSError` if it has given up."""


class DnsReply(NamedTuple):
    """The answer to a DNS query from the box."""

    packet: bytes
    address: str | None = None
    """The made-up address in the answer, if there is one."""
    ports: frozenset[int | None] = frozenset()
    """The ports that are allowed at that address. None among them stands for any."""
    final: "Callable[[], Awaitable[DnsReply]] | None" = None
    """If it is set, it gives the reply to send instead. Only for a network that can't route any address."""


class Routing(NamedTuple):
    """Which connections the policy may allow."""

    open: bool = False
    """It allows something."""
    loopback: frozenset[tuple[str, int | None]] = frozenset()
    """The loopback addresses and ports that lead to the host's, or to a peer. A port of None is any."""


class Gateway(ABC):
    """The keeper's side: it answers a box's DNS queries, and takes its direct connections."""

    @abstractmethod
    def answer(self, query: bytes) -> DnsReply | None:
        """Answer a DNS query. None means that it is not one."""

    @abstractmethod
    def connect(self, connection: DirectConnection) -> None:
        """Take a connection, and in time either establish it or refuse it."""


class DirectNetwork(ABC):
    """The box's side: it catches DNS queries, and connections that don't go to the proxy's address."""

    hostname: str | None
    routes_any_address: bool
    """If not, it catches only connections to loopback addresses."""
    listener_port = 0
    """A port that it occupies on every address in the box, and on which a connection gets no answer."""

    @abstractmethod
    def serve(self, gateway: Callable[[], Gateway]) -> None:
        """Pass all that it catches to `gateway()`, from now on and after any restart."""

    @abstractmethod
    def route(self, routing: Routing) -> bool:
        """Follow a change of policy before the next command starts. False if some of it can't be done."""


class DirectBox:
    """A mixin for a `Box` that may have a `DirectNetwork`."""

    direct_network: DirectNetwork | None = None
