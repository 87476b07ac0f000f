"""The socket on which other processes reach this one's keepers."""

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from ...base.errors import Unsupported
from ...base.loop import background
from ...boxes.sockets import Listener
from ...state.home import state_home
from ...state.owned_folder import OwnedFolder
from ..context import BoxContext
from ..interface import Keeper
from ..lifetime import Lifetime

_UNIX_SOCKET = getattr(socket, "AF_UNIX", None)
_servers: dict[Path, "KeeperServer"] = {}


class KeeperServer:
    """A Unix socket, in a folder that this process holds locked. It closes with its last keeper."""

    def __init__(self) -> None:
        self._keepers: dict[Keeper, tuple[BoxContext, Lifetime]] = {}
        self.connections: set[asyncio.Task[None]] = set()
        self._error: OSError | None = None
        """Why there is no socket. Not every file system can hold one."""
        self._home = state_home()
        self._folder = OwnedFolder.create("keeper", parent="keepers")
        self.name = self._folder.id
        self._listener: Listener | None = None
        if _UNIX_SOCKET is not None:
            self._listen(socket.socket(_UNIX_SOCKET))

    def _listen(self, sock: socket.socket) -> None:
        try:
            with address(self._folder.path) as path:
                sock.bind(path)
            sock.listen(1024)
        except OSError as error:
            self._error = error
        self._listener = Listener(sock)
        if not self._error:
            self._listener.serve_sockets(self._accept)

    @classmethod
    def register(cls, keeper: Keeper, context: BoxContext, lifetime: Lifetime) -> "KeeperServer":
        home = state_home()
        server = _servers[home] = _servers.get(home) or cls()
        server._keepers[keeper] = context, lifetime
        return server

    def unregister(self, keeper: Keeper) -> None:
        self._keepers.pop(keeper, None)
        if not self._keepers:
            del _servers[self._home]
            if self._listener:
                self._listener.close()
            self._folder.remove()

    @property
    def has_socket(self) -> bool:
        return self._listener is not None and not self._error

    def require_socket(self) -> None:
        if self._error:
            raise Unsupported(
                f"A kept box needs a socket in SANDLOT_HOME: {self._error}. Move that to a local disk."
            )

    def _accept(self, client: socket.socket) -> None:
        from .connection import ClientConnection

        if _is_outside_any_box(client):
            task = background(ClientConnection(self._keepers).serve(client))
            self.connections.add(task)
            task.add_done_callback(self.connections.discard)
        else:
            client.close()


def socket_family() -> int:
    """Return `AF_UNIX`, or raise `Unsupported` where there is none."""
    if _UNIX_SOCKET is None:
        raise Unsupported(
            "On Windows a box can't be kept, or reached from another process. Use it where it was created, "
            "or run sandlot in WSL 2."
        )
    return int(_UNIX_SOCKET)


@contextlib.contextmanager
def address(folder: Path) -> Iterator[str]:
    """Give a short path to the socket in `folder`, since a socket's path may have only about 100 bytes."""
    if sys.platform != "linux":
        yield str(folder / "socket")
        return
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/socket"
    finally:
        os.close(fd)


def _is_outside_any_box(client: socket.socket) -> bool:
    """Whether a client is this user's, and not in a box, which could connect through a mount of the home.

    An ordinary user's box has that user's uid. But every box has a PID namespace of its own.
    """
    if sys.platform != "linux":
        return True
    pid, uid, _ = struct.unpack("iII", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        return uid == os.geteuid() and _pid_namespace_depth(str(pid)) == _pid_namespace_depth("self")
    except OSError:
        return False


def _pid_namespace_depth(process: str) -> int:
    with open(f"/proc/{process}/status", "rb") as status:
        return len(next((line for line in status if line.startswith(b"NSpid:")), b"").split())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_servers.clear)
