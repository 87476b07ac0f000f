"""Where other processes reach this one's keepers: a socket, in a folder that this process holds locked."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...base.errors import Unsupported
from ...base.loop import background
from ...boxes.sockets import Listener
from ...state.home import state_home
from ...state.owned_folder import OwnedFolder

if TYPE_CHECKING:
    from ..local import LocalKeeper

_UNIX_SOCKET = getattr(socket, "AF_UNIX", None)
_desks: dict[Path, Desk] = {}


class Desk:
    """It lasts for as long as it has a keeper."""

    def __init__(self) -> None:
        self.keepers: set[LocalKeeper] = set()
        self.visits: set[asyncio.Task[None]] = set()
        self.fault: OSError | None = None
        """Why there is no socket. Not every file system can hold one."""
        self.home = state_home()
        self._folder = OwnedFolder.create("keeper", parent="keepers")
        self.name = self._folder.id
        self._listener: Listener | None = None
        if _UNIX_SOCKET is not None:
            self._listen(socket.socket(_UNIX_SOCKET))

    def _listen(self, own: socket.socket) -> None:
        try:
            with address(self._folder.path) as path:
                own.bind(path)
            own.listen(1024)
        except OSError as error:
            self.fault = error
        self._listener = Listener(own)
        if not self.fault:
            self._listener.serve_sockets(self._receive)

    @classmethod
    def seat(cls, keeper: LocalKeeper) -> Desk:
        home = state_home()
        desk = _desks[home] = _desks.get(home) or cls()
        desk.keepers.add(keeper)
        return desk

    def leave(self, keeper: LocalKeeper) -> None:
        self.keepers.discard(keeper)
        if not self.keepers:
            del _desks[self.home]
            if self._listener:
                self._listener.close()
            self._folder.remove()

    def _receive(self, visitor: socket.socket) -> None:
        from .connection import Visit

        if _is_outside_any_box(visitor):
            self.visits.add(task := background(Visit(self).serve(visitor)))
            task.add_done_callback(self.visits.discard)
        else:
            visitor.close()


def require_sockets() -> int:
    """The family of a desk's socket."""
    if _UNIX_SOCKET is None:
        raise Unsupported(
            "On Windows a box can't be kept, or reached from another process. Use it where it was created, "
            "or run sandlot in WSL 2."
        )
    return int(_UNIX_SOCKET)


@contextlib.contextmanager
def address(folder: Path) -> Iterator[str]:
    """A socket's whole path may have only about 100 bytes."""
    if sys.platform != "linux":
        yield str(folder / "socket")
        return
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/socket"
    finally:
        os.close(fd)


def _is_outside_any_box(visitor: socket.socket) -> bool:
    """A read-only mount of the user's home would show a box this socket, and let it connect.

    An ordinary user's box has that user's uid. But every box has a PID namespace of its own.
    """
    if sys.platform != "linux":
        return True
    pid, uid, _ = struct.unpack("iII", visitor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        return uid == os.geteuid() and _depth(str(pid)) == _depth("self")
    except (OSError, StopIteration):
        return False


def _depth(process: str) -> int:
    with open(f"/proc/{process}/status", "rb") as status:
        return len(next((line for line in status if line.startswith(b"NSpid:")), b"").split())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_desks.clear)
