"""A TCP socket as a `Connection`."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable

from ..base.loop import keep_private, release_private
from .interface import Connection

_READ_SIZE = 256 << 10
_RESET = struct.pack("ii", 1, 0)


class Socket(Connection):
    def __init__(self, own: socket.socket, *, resets: bool = False) -> None:
        """With `resets`, closing before the end tells the other side that it was cut short."""
        self._socket = own
        self._resets = resets
        self._loop = asyncio.get_running_loop()
        own.setblocking(False)
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        keep_private(own.fileno())

    async def read(self) -> bytes:
        return await self._loop.sock_recv(self._socket, _READ_SIZE)

    async def write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def end(self) -> None:
        self._resets = False
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            if self._resets:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            _close(self._loop, self._socket)


class Listener:
    def __init__(self, own: socket.socket) -> None:
        self._socket = own
        self._loop = asyncio.get_running_loop()
        own.setblocking(False)
        keep_private(own.fileno())

    @classmethod
    def adopt(cls, fd: int) -> "Listener | None":
        """Take over a descriptor that came from a box, if it is what it should be."""
        try:
            own = socket.socket(fileno=fd)
        except OSError:
            os.close(fd)
            return None
        own.set_inheritable(False)
        if own.family == socket.AF_INET and own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return cls(own)
        own.close()
        return None

    def serve(self, accept: Callable[[Connection], None]) -> None:
        self.serve_sockets(lambda client: accept(Socket(client, resets=True)))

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
        _close(self._loop, self._socket)


def _close(loop: asyncio.AbstractEventLoop, own: socket.socket) -> None:
    # A cancelled read is only unregistered later, when the number may be someone else's.
    loop.remove_reader(own.fileno())
    loop.remove_writer(own.fileno())
    release_private(own.fileno())
    own.close()
