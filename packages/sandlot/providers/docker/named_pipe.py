"""A Windows named pipe, as a socket.

Only a proactor loop can open a pipe, and sandlot's I/O loop must be a selector loop, since the proxy watches
sockets. So a proactor loop on a thread of its own relays between the pipe and a socket pair.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import socket
import sys
import threading
from typing import Any

_READ_SIZE = 256 << 10

_relays: set[asyncio.Future[Any]] = set()


async def connect(path: str) -> socket.socket:
    """Open a pipe, or raise `OSError`. Closing the returned socket closes the pipe."""
    ours, theirs = socket.socketpair()
    try:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_open(path, theirs), _proactor()))
    except BaseException:
        ours.close()
        raise
    return ours


@functools.cache
def _proactor() -> asyncio.AbstractEventLoop:
    made: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()

    def run() -> None:
        if sys.platform == "win32":
            # If it were made on the main thread, it would take over the program's wake-ups for signals.
            loop = asyncio.ProactorEventLoop()
            made.set_result(loop)
            loop.run_forever()

    threading.Thread(target=run, name="sandlot-pipes", daemon=True).start()
    return made.result(timeout=30)


async def _open(path: str, own: socket.socket) -> None:
    loop: Any = asyncio.get_running_loop()
    from_socket, to_socket = await asyncio.open_connection(sock=own, limit=_READ_SIZE)
    from_pipe = asyncio.StreamReader(_READ_SIZE)
    try:
        pipe, protocol = await loop.create_pipe_connection(
            lambda: asyncio.StreamReaderProtocol(from_pipe), path
        )
    except BaseException:
        to_socket.close()
        raise
    to_pipe = asyncio.StreamWriter(pipe, protocol, from_pipe, loop)
    relay = asyncio.gather(_copy(from_socket, to_pipe), _copy(from_pipe, to_socket))
    _relays.add(relay)
    relay.add_done_callback(_relays.discard)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # A break on either side reaches the other as a hang-up.
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(_READ_SIZE):
            writer.write(data)
            await writer.drain()
