"""Other boxes that a box reaches by name, as the services of a Compose file reach each other."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import Callable, Sequence

from ...base.errors import SandboxGone, SandlotError
from ...base.loop import background
from ...boxes.direct import DirectBox
from ...boxes.interface import Box, Connection
from ..hosts import Target
from .context import ProxyContext

# A line of /proc/net/tcp or tcp6, for a socket that listens on every address or on PEER_ADDRESS.
_LISTENING = re.compile(rb": (?:0+|(?:0{16}FFFF0000)?0C00007F):([0-9A-F]{4}) 0+:0000 0A ")
# Those that listen come first.
_TABLE_BYTES = 1 << 17
_READ_TIME = 2.0
_REFRESH_INTERVAL = 1.0
MAX_PORTS = 64
PEER_ADDRESS = "127.0.0.12"
"""Where connections from its peers arrive in a box, and where they seem to come from."""


async def dial(
    boxes: Sequence[Box], target: Target, addresses: Sequence[str] = (PEER_ADDRESS,)
) -> Connection:
    """Connect to a server in one of `boxes`. By default those on 127.0.0.1, such as a proxy, are left out."""
    from .dialer import DIAL_TIME, NotListening

    why = f"no server listens on port {target.port}, for other services to reach"
    for box, address in itertools.product(boxes, addresses):
        if (
            isinstance(box, DirectBox)
            and box.direct_network
            and box.direct_network.listener_port == target.port
        ):
            continue
        try:
            async with asyncio.timeout(DIAL_TIME):
                return await box.dial(address, target.port)
        except SandboxGone:
            why = "that service has ended"
        except TimeoutError:
            why = "that service did not answer in time"
        except OSError:
            pass
    raise NotListening(f"sandlot can't reach {target}: {why}.")


async def listening_ports(box: Box) -> frozenset[int]:
    """The TCP ports on which `box` takes connections from its peers. None, if it doesn't say."""
    ports: set[int] = set()
    for path in ("/proc/net/tcp", "/proc/net/tcp6"):
        request = {"path": path, "apart": None, "offset": 0, "length": _TABLE_BYTES, "most": _TABLE_BYTES}
        with contextlib.suppress(SandlotError, OSError):
            async with asyncio.timeout(_READ_TIME):
                _, table = await box.file_call("read", request, None, _TABLE_BYTES)
            ports |= {int(port, 16) for port in _LISTENING.findall(table)}
    return frozenset(ports)


class PeerPorts:
    """Tells a box's guest where to listen for its peers, if the box can't route every port to the keeper.

    It follows the ports that a peer really has open, from the first look-up of that peer on. So `connect`
    fails until the server is up, and no port is taken from the box's own servers without need.
    """

    def __init__(self, context: ProxyContext, on_change: Callable[[], None]) -> None:
        self._context = context
        self._on_change = on_change
        self._ports: dict[str, frozenset[int]] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._lock = asyncio.Lock()
        self._closed = False

    @property
    def places(self) -> frozenset[tuple[str, int]]:
        return frozenset((address, port) for address, ports in self._ports.items() for port in ports)

    async def look_up(self, name: str, address: str) -> bool:
        """Make `address` lead to the peer `name`. False if some connections to it would go astray."""
        if address not in self._followers and not self._closed:
            self._followers[address] = background(self._follow(name, address))
        if shared := await self._refresh(name, address):
            self._context.note_lookup(f"sandlot refused to look up {name}: {self._clash(shared)}", name)
        return not shared

    def close(self) -> None:
        self._closed = True
        for task in self._followers.values():
            task.cancel()

    async def _refresh(self, name: str, address: str) -> frozenset[int]:
        """Returns the ports that both boxes have open."""
        async with self._lock:
            ports = await listening_ports(self._context.peers[name])
            self._ports[address] = frozenset(sorted(ports)[:MAX_PORTS])
            self._on_change()
        return ports & await listening_ports(self._context.box)

    async def _follow(self, name: str, address: str) -> None:
        # Programs keep an address, and go on trying it.
        shared: frozenset[int] = frozenset()
        while True:
            await asyncio.sleep(_REFRESH_INTERVAL)
            known, shared = shared, await self._refresh(name, address)
            if shared - known:
                self._context.note_refusal(
                    f"A program that has kept the address of {name} may reach this box instead: "
                    f"{self._clash(shared - known)}"
                )

    def _clash(self, ports: frozenset[int]) -> str:
        return (
            f"that service and this one both listen on port {min(ports)}, which "
            f"{self._context.box.info.provider} can't tell apart. Give one of them another port, use the "
            "proxy in $HTTP_PROXY, or run them on bubblewrap."
        )
