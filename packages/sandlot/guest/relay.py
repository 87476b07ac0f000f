"""TCP connections carried over the link: to the host's proxy, and from the host to a port in the box."""

from __future__ import annotations

import _socket
import os

from . import wire
from .link import WRITE, GuestChannel, GuestLink, Message, error_outcome

OWN_PORTS_ONLY = 5
"""The priority of a socket whose connection must stay in the box. No type of service implies this one."""
_SO_PRIORITY = 12
_NO_LINGER = (1).to_bytes(4, "little") + bytes(4)


class RelayChannel(GuestChannel):
    """One TCP connection, relayed in both directions."""

    def __init__(self, link: GuestLink, number: int, fd: int) -> None:
        super().__init__(link, number)
        self._socket = _socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self._socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._reading = fd
        # The loop watches a descriptor for one thing at a time.
        self._writing = os.dup(fd)
        self._pending: list[bytes] = []
        self._written = 0
        self._input_over = self._ending = self._closing = False
        self.on_credit()

    def on_credit(self) -> None:
        if not self._input_over:
            self.loop.watch(self._reading, self._read)

    def on_data(self, data: bytes) -> None:
        self._pending.append(data)
        self._write()

    def on_eof(self) -> None:
        self._ending = True
        self._write()

    def on_cancel(self) -> None:
        self._closing = True
        if self._ending:
            self._write()
        else:
            # Cut short. A reset keeps the program from taking what it has for the whole.
            self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, _NO_LINGER)
            self._input_over = True
            self.close({})

    def release(self) -> None:
        self.loop.close(self._writing)
        self._socket.detach()
        if self._input_over:
            self.loop.close(self._reading)
        else:
            # Closing with input unread would reset the connection, and lose an answer on its way.
            self.loop.discard(self._reading)

    def _read(self) -> None:
        if self.credit <= 0:
            self.loop.unwatch(self._reading)
            return
        try:
            data = self._socket.recv(120 << 10)
        except BlockingIOError:
            return
        except OSError:
            self._input_over = True
            self.close({})
            return
        if data:
            self.send(data)
        else:
            self._input_over = True
            self.loop.unwatch(self._reading)
            self.link.send(wire.frame(wire.EOF, self.number))

    def _write(self) -> None:
        try:
            while self._pending:
                self._written += self._socket.send(memoryview(self._pending[0])[self._written :])
                if self._written == len(self._pending[0]):
                    self._written = 0
                    self.consumed(wire.cost(self._pending.pop(0)))
            self.loop.unwatch(self._writing)
            if self._ending:
                self._socket.shutdown(_socket.SHUT_WR)
        except BlockingIOError:
            self.loop.watch(self._writing, self._write, WRITE)
            return
        except OSError:
            self._closing = True
        if self._closing:
            self.close({})


def listen(link: GuestLink, port: int, hand_over: int | None) -> None:
    """Carry every connection to this loopback port to the host's proxy.

    A host on the same kernel takes the listening socket itself, through the Unix socket `hand_over`.
    That is several times faster, and spends none of the box's CPU or memory.
    """
    server = bind("127.0.0.1", port)
    if hand_over is None:
        serve(link, server, {"op": "proxy"})
        return
    host = _socket.socket(fileno=hand_over)
    # The host sets up the box's network while the guest starts, and no command may run before it has.
    host.recv(1)
    descriptor = server.fileno().to_bytes(4, "little")
    host.sendmsg([b"1"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
    host.close()
    server.close()


def bind(address: str, port: int) -> _socket.socket:
    """Return a socket that listens there."""
    server = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
    try:
        # An earlier guest's connections may linger on this port.
        server.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        server.bind((address.encode(), port))
        server.listen(1024)
    except OSError:
        server.close()
        raise
    server.setblocking(False)
    return server


def serve(link: GuestLink, server: _socket.socket, request: Message) -> None:
    """Relay each connection to `server` on a channel that opens with `request`."""

    def accept() -> None:
        try:
            fd, _ = server._accept()  # type: ignore[attr-defined]
            RelayChannel(link, link.open(request), fd)
        except OSError:
            # Out of descriptors, or the client has gone. Trying again at once would spin.
            link.loop.unwatch(server.fileno())
            link.loop.later(0.05, watch)

    def watch() -> None:
        if server.fileno() >= 0:
            link.loop.watch(server.fileno(), accept)

    watch()


def dial(link: GuestLink, number: int, request: Message) -> None:
    """The `dial` operation: connect the host to a loopback address in the box."""
    client = _socket.socket(_socket.AF_INET6 if ":" in request["address"] else _socket.AF_INET)
    try:
        client.setblocking(False)
        try:
            client.setsockopt(_socket.SOL_SOCKET, _SO_PRIORITY, OWN_PORTS_ONLY)
        except OSError:
            # gVisor lacks the option, and the packet rules that read it.
            pass
        if request["address"] not in ("127.0.0.1", "::1"):
            # Servers such as PostgreSQL trust 127.0.0.1, and this may come from another box.
            client.bind((request["address"].encode(), 0))
        # As bytes, which spares importing the IDNA codec.
        client.connect((request["address"].encode(), request["port"]))
    except BlockingIOError:
        pass
    except BaseException:
        client.close()
        raise
    _Dialling(link, number, client)


class _Dialling(GuestChannel):
    """A connection whose outcome is not known yet. Under gVisor, or at a busy server, that takes a while."""

    def __init__(self, link: GuestLink, number: int, client: _socket.socket) -> None:
        super().__init__(link, number)
        self._client = client
        self.loop.watch(client.fileno(), self._finish, WRITE)

    def release(self) -> None:
        self.loop.unwatch(self._client.fileno())
        self._client.close()

    def _finish(self) -> None:
        try:
            code = self._client.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
            if code:
                raise OSError(code, "")
            RelayChannel(self.link, self.number, os.dup(self._client.fileno()))
        except OSError as error:
            self.close(error_outcome(error))
            return
        self.release()
        self.link.send(wire.frame(wire.CONTROL, self.number, b"{}"))
