"""Plain sockets on the I/O loop, which no forked child inherits."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable

from ..base.loop import keep_private, release_private
from .interface import Connection

_READ_SIZE = 256 << 10
_RESET = struct.pack("ii", 1, 0)
MAX_ACCEPTED = 384
"""While this many of a listener's connections are open, further ones wait in the kernel's queue."""


class Socket(Connection):
    """A TCP connection. With `reset_on_close`, closing before `end` sends the other side a reset."""

    def __init__(self, sock: socket.socket, *, reset_on_close: bool = False) -> None:
        self._socket = sock
        self._reset_on_close = reset_on_close
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        keep_private(sock.fileno())

    async def read(self) -> bytes:
        return await self._loop.sock_recv(self._socket, _READ_SIZE)

    async def write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def end(self) -> None:
        self._reset_on_close = False
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            if self._reset_on_close:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            close_socket(self._loop, self._socket)


class _Accepted(Socket):
    """A connection from a listener, which is told when it closes."""

    def __init__(self, sock: socket.socket, on_close: Callable[[], None]) -> None:
        super().__init__(sock, reset_on_close=True)
        self._on_close = on_close

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            super().close()
            self._on_close()


class Listener:
    """A listening socket that passes each connection to a callback."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._accepted = 0
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        keep_private(sock.fileno())

    @classmethod
    def adopt(cls, fd: int) -> "Listener | None":
        """Take over a descriptor that came from a box, if it is a listening TCP socket."""
        try:
            sock = socket.socket(fileno=fd)
        except OSError:
            os.close(fd)
            return None
        sock.set_inheritable(False)
        if sock.family == socket.AF_INET and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return cls(sock)
        sock.close()
        return None

    def serve(self, accept: Callable[[Connection], None]) -> None:
        def on_close() -> None:
            self._accepted -= 1
            if self._accepted == MAX_ACCEPTED - 1:
                self.serve_sockets(on_client)

        def on_client(client: socket.socket) -> None:
            connection = _Accepted(client, on_close)
            self._accepted += 1
            if self._accepted >= MAX_ACCEPTED:
                self._loop.remove_reader(self._socket.fileno())
            accept(connection)

        self.serve_sockets(on_client)

    def serve_sockets(self, accept: Callable[[socket.socket], None]) -> None:
        def on_readable() -> None:
            try:
                client = self._socket.accept()[0]
            except OSError:
                # Out of descriptors, or the client has gone. Trying again at once would spin.
                self._loop.remove_reader(self._socket.fileno())
                self._loop.call_later(0.05, self.serve_sockets, accept)
            else:
                accept(client)

        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), on_readable)

    def close(self) -> None:
        close_socket(self._loop, self._socket)


def close_socket(loop: asyncio.AbstractEventLoop, sock: socket.socket) -> None:
    # A cancelled read is only unregistered later, when the number may be someone else's.
    loop.remove_reader(sock.fileno())
    loop.remove_writer(sock.fileno())
    release_private(sock.fileno())
    sock.close()
