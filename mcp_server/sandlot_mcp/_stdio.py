"""Serving over stdin and stdout.

The SDK's own pipes block in threads, which no signal ends, and cost three hand-offs for each call. Its
queue of answers costs another, so those are written at once.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import anyio
from anyio.abc import AsyncResource
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage


class StdioTransport:
    """Takes over stdin and stdout, so that a stray print or a child process can't corrupt the protocol."""

    def __init__(self) -> None:
        self.closing = asyncio.Event()
        """Is set once the client has gone, before its calls are cancelled."""
        self._in, self._out = os.dup(0), os.dup(1)
        with open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), 0)
        os.dup2(2, 1)
        if os.isatty(self._in):
            print(
                "sandlot: this waits for an MCP client on stdin. See `sandlot mcp --help`.", file=sys.stderr
            )
        # A terminal would stay that way for the shell.
        if not os.isatty(self._out):
            os.set_blocking(self._out, False)

    async def serve(self, server: Server[Any]) -> None:
        """Serve until the client closes either pipe."""
        with anyio.CancelScope() as scope:

            def on_broken() -> None:
                self.closing.set()
                scope.cancel()

            writer = _OutputWriter(self._out, on_broken)
            lines, text = cast(anyio.AsyncFile[str], self), cast(anyio.AsyncFile[str], writer)
            # The SDK still answers a malformed line by itself, through its queue.
            async with stdio_server(lines, text) as (reading, queue), queue:
                await server.run(reading, writer, server.create_initialization_options())
            await writer.flush()

    async def __aiter__(self) -> AsyncIterator[str]:
        line = bytearray()
        while data := await self._read():
            *ends, rest = data.split(b"\n")
            for end in ends:
                if text := (line + end).decode("utf-8-sig", "replace").strip():
                    yield text
                line.clear()
            line += rest
        self.closing.set()

    async def _read(self) -> bytes:
        while True:
            # A plain file can't be waited for, and needn't be.
            with contextlib.suppress(PermissionError):
                await anyio.wait_readable(self._in)
            try:
                return os.read(self._in, 1 << 16)
            except BlockingIOError:
                continue
            except ConnectionError:
                # Node gives its children sockets, which can be reset.
                return b""


class _OutputWriter(AsyncResource):
    """Stdout, as both a stream and a file for the SDK. A cancelled sender's line still goes out whole."""

    def __init__(self, fd: int, on_broken: Callable[[], None]) -> None:
        self._fd = fd
        self._on_broken = on_broken
        self._unsent = bytearray()
        self._empty = asyncio.Event()
        self._empty.set()

    async def send(self, item: SessionMessage) -> None:
        await self.write(item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n")
        await self.flush()

    async def write(self, text: str) -> None:
        self._unsent += text.encode()
        if self._empty.is_set():
            self._write_pending()

    async def flush(self) -> None:
        await self._empty.wait()

    async def aclose(self) -> None:
        """Do nothing: the descriptor lasts as long as the process."""

    def _write_pending(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            self._empty.clear()
            asyncio.get_running_loop().add_writer(self._fd, self._write_pending)
            return
        except OSError:
            self._unsent.clear()
            self._on_broken()
        if not self._empty.is_set():
            asyncio.get_running_loop().remove_writer(self._fd)
            self._empty.set()
