"""The sockets by which a keeper answers a box's DNS queries, and takes its outgoing connections.

The launcher makes them in the box's network namespace, where the box itself has no privilege.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import struct
from collections.abc import Callable

from ....base.loop import background, in_thread, keep_private, release_private
from ....boxes.direct import RESOLVER, DirectConnection, DirectNetwork, Gateway, Routing
from ....boxes.sockets import Listener, Socket, close_socket
from . import netlink, nftables, routes, syn

_MAX_SOCKETS = 8
# More are ignored for now, and their programs' kernel tries again.
_MAX_WAITING = 4096
_HANDSHAKE_TIME = 5.0
# Other boxes share this thread.
_PACKETS_AT_ONCE = 64
_MAX_QUERY = 512
_FIND_SOCKET, _LISTENING, _ANY_COOKIE = 20, 1 << 10, b"\xff" * 8
_log = logging.getLogger("sandlot")

_Key = tuple[str, int, str, int]


class BoxNetwork(DirectNetwork):
    """A box's network namespace. Each start of the box makes a new one, and calls `open`.

    A connection's SYN is held until the keeper has reached the real host, so `connect` fails in the box
    when it would outside. Until the policy allows something, there are no packet rules to pay for.
    """

    routes_any_address = True

    def __init__(self, hostname: str) -> None:
        self.hostname = hostname
        self._loop = asyncio.get_running_loop()
        self._gateway: Callable[[], Gateway] | None = None
        self._routing = Routing()
        self._obstacle: str | None = None
        self._sockets: list[socket.socket] = []
        self._watching: list[socket.socket] = []
        self.listener_port = 0
        self._replaced_rules = False
        self._waiting: dict[_Key, _HeldConnection] = {}

    def open(self, hand_over: socket.socket) -> None:
        """Take the launcher's sockets, set the namespace up, and tell the guest that it may go on."""
        try:
            _, fds, flags, _ = socket.recv_fds(hand_over, 1, _MAX_SOCKETS)
        except (BlockingIOError, ConnectionError):
            # The launcher has failed, and its own words say why.
            return
        self._sockets = [socket.socket(fileno=keep_private(fd)) for fd in fds]
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        for sock in self._sockets:
            sock.setblocking(False)
            sock.set_inheritable(False)
        self._start_watching()
        if self._routing.open:
            self._apply_routing()
        if self._gateway:
            self.serve(self._gateway)
        with contextlib.suppress(ConnectionError):
            hand_over.send(b"1")

    def serve(self, gateway: Callable[[], Gateway]) -> None:
        self._gateway = gateway
        for sock in self._watching:
            handle = self._answer if sock.type == socket.SOCK_DGRAM else self._hold
            self._loop.add_reader(sock.fileno(), _drain, handle, sock, gateway)

    def route(self, routing: Routing) -> bool:
        changed, self._routing = routing != self._routing, routing
        if changed and self._sockets:
            self._apply_routing()
        return self._obstacle is None

    def close(self) -> None:
        for held in list(self._waiting.values()):
            held.close()
        for sock in self._sockets:
            if self._replaced_rules and sock.proto == netlink.NETFILTER:
                # Closing it waits some milliseconds, for the kernel to free the old rules.
                release_private(sock.fileno())
                background(in_thread(sock.close))
            else:
                close_socket(self._loop, sock)
        self._sockets, self._watching, self.listener_port = [], [], 0
        self._replaced_rules = False

    def _apply_routing(self) -> None:
        try:
            self._set_rules(self._routing)
            self._obstacle = None
        except OSError as error:
            self._obstacle = f"the host's kernel has no usable nftables with tproxy ({error.strerror})"
            _log.info("Programs in a box must use its proxy: %s.", self._obstacle)

    def _start_watching(self) -> None:
        """Do what the kernel allows. Without any of it, a box still has its proxy."""
        with contextlib.suppress(OSError):
            resolver = self._find(socket.SOCK_DGRAM, socket.IPPROTO_UDP)
            # So that a DNS server in the box can still take the port on its other addresses.
            resolver.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            resolver.bind((RESOLVER.encode(), 53))
            self._watching.append(resolver)
        for raw in self._sockets:
            if raw.type == socket.SOCK_RAW:
                with contextlib.suppress(OSError):
                    syn.watch(raw)
                    netlink.request(self._netlink(netlink.ROUTE), routes.for_tcp(raw.family))
                    self._watching.append(raw)
        # An unfiltered raw socket would be given a copy of every packet.
        for sock in [each for each in self._sockets if each not in self._watching]:
            if sock.type == socket.SOCK_RAW or sock.proto == netlink.ROUTE:
                self._sockets.remove(sock)
                close_socket(self._loop, sock)

    def _find(self, kind: int, protocol: int) -> socket.socket:
        for sock in self._sockets:
            if (sock.type, sock.proto) == (kind, protocol):
                return sock
        raise OSError(errno.EPROTONOSUPPORT, os.strerror(errno.EPROTONOSUPPORT))

    def _netlink(self, protocol: int) -> socket.socket:
        return self._find(socket.SOCK_DGRAM, protocol)

    def _set_rules(self, routing: Routing) -> None:
        control = self._netlink(netlink.NETFILTER)
        if self.listener_port:
            self._replaced_rules = True
        else:
            self._listen()
        # The kernel takes a batch only as one message, which must fit in this.
        control.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        try:
            netlink.request(control, nftables.batch(self.listener_port, routing.loopback, own_first=True))
        except FileNotFoundError:
            # With no way to spare the box's own servers, a rule for every port would take them all.
            listed = [place for place in routing.loopback if place[1]]
            netlink.request(control, nftables.batch(self.listener_port, listed, own_first=False))

    def _listen(self) -> None:
        sock = self._find(socket.SOCK_STREAM, socket.IPPROTO_TCP)
        syn.require_admission(sock)
        syn.make_transparent(sock)
        # A connection that it accepts occupies the port that was dialled, which the box's servers may want.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.listen(_MAX_WAITING)
        self.listener_port = sock.getsockname()[1]
        Listener(sock).serve_sockets(self._on_accepted)

    def _answer(self, resolver: socket.socket, gateway: Gateway) -> None:
        query, client = resolver.recvfrom(_MAX_QUERY)
        if reply := gateway.answer(query):
            resolver.sendto(reply.packet, client)

    def _hold(self, raw: socket.socket, gateway: Gateway) -> None:
        request = syn.receive(raw)
        if request is None:
            return
        if held := self._waiting.get(request.key):
            held.request = request
        elif self._is_for_own_server(request):
            syn.refuse(raw, request)
        elif len(self._waiting) < _MAX_WAITING:
            held = self._waiting[request.key] = _HeldConnection(raw, request, self._waiting)
            held.obstacle = self._obstacle
            gateway.connect(held)

    def _is_for_own_server(self, request: syn.Syn) -> bool:
        """Whether the box has a server on that port of localhost, at its other address.

        Programs try both, and one that is meant for the box's server must not get the host's.
        """
        other = {"127.0.0.1": "::1", "::1": "127.0.0.1"}.get(request.address)
        if other is None:
            return False
        family = socket.AF_INET6 if ":" in other else socket.AF_INET
        address = socket.inet_pton(family, other)
        # One look-up, as for a packet from port 0. A list would take as long as the box has sockets.
        query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _LISTENING)
        query += struct.pack("!HH16s16s4x8s", request.port, 0, address, address, _ANY_COOKIE)
        try:
            return bool(
                netlink.request(self._netlink(netlink.SOCK_DIAG), netlink.message(_FIND_SOCKET, 0, query))
            )
        except OSError:
            return False

    def _on_accepted(self, client: socket.socket) -> None:
        try:
            ends = client.getpeername(), client.getsockname()
        except OSError:
            client.close()
            return
        source, destination = ((end[0].removeprefix("::ffff:"), end[1]) for end in ends)
        held = self._waiting.pop((*source, *destination), None)
        if held:
            held.on_accepted(client)
        else:
            client.close()


class _HeldConnection(DirectConnection):
    """A connection whose SYN has had no answer yet, and then the connection itself."""

    waits_freely = True

    def __init__(self, raw: socket.socket, request: syn.Syn, waiting: "dict[_Key, _HeldConnection]") -> None:
        self.address, self.port = request.address, request.port
        self.request = request
        self._raw = raw
        self._waiting = waiting
        self._accepted: Socket | None = None
        self._settled = asyncio.Event()

    async def establish(self) -> None:
        if not self._settled.is_set():
            syn.admit(self._raw, self.request)
            async with asyncio.timeout(_HANDSHAKE_TIME):
                await self._settled.wait()
        self._socket()

    def on_accepted(self, client: socket.socket) -> None:
        self._accepted = Socket(client, reset_on_close=True)
        self._settled.set()

    async def read(self) -> bytes:
        return await self._socket().read()

    async def write(self, data: bytes) -> None:
        await self._socket().write(data)

    async def end(self) -> None:
        await self._socket().end()

    def close(self) -> None:
        if self._accepted:
            self._accepted.close()
        elif not self._settled.is_set():
            self._settled.set()
            del self._waiting[self.request.key]
            with contextlib.suppress(OSError):
                syn.refuse(self._raw, self.request)

    def _socket(self) -> Socket:
        if self._accepted is None:
            raise ConnectionResetError
        return self._accepted


def _drain(
    handle: Callable[[socket.socket, Gateway], None], sock: socket.socket, gateway: Callable[[], Gateway]
) -> None:
    # Nothing is left to read, or the reply found no room. The loop calls again if there is more.
    with contextlib.suppress(OSError):
        for _ in range(_PACKETS_AT_ONCE):
            handle(sock, gateway())
