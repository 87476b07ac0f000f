"""A process in a pod, over a WebSocket. The first byte of each message names its stream."""

import asyncio
import contextlib
import json
from collections.abc import Sequence

import aiohttp

from sandlot import ProviderError, printable
from sandlot.providers import Exit, Output, Running

from .api import TIMEOUT, Api

CONTAINER = "box"
_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = b"\0", b"\1", b"\2", b"\3", b"\xff"
_MAX_OUTPUT = 1 << 16
KILLED = 137


class Exec(Running):
    """A process that was started with the API's `exec`."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def read(self) -> Output | Exit:
        while (message := await self._socket.receive()).type is aiohttp.WSMsgType.BINARY:
            stream, data = message.data[:1], message.data[1:]
            if data and stream in (_STDOUT, _STDERR):
                return Output("stdout" if stream == _STDOUT else "stderr", data)
            if data and stream == _STATUS:
                return _exit(data)
        raise ProviderError("The connection through the Kubernetes API server was closed.", transient=True)

    async def write(self, data: bytes) -> None:
        await self._send(_STDIN + data)

    async def close_stdin(self) -> None:
        await self._send(_CLOSE + _STDIN)

    async def kill(self) -> None:
        """Hang up, which ends the process's input. Kubernetes can't signal an exec."""
        await self.close()

    async def close(self) -> None:
        # A goodbye would wait behind any input that is not being read. Cancelled, it just hangs up.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                await self._socket.close()

    async def _send(self, message: bytes) -> None:
        # `read` reports a broken connection.
        with contextlib.suppress(OSError, aiohttp.ClientError):
            await self._socket.send_bytes(message)


async def run_script(api: Api, pod: str, script: str, arguments: Sequence[str] = ()) -> str:
    """Run a short script of sandlot's own in a pod, and return its stdout."""
    process = Exec(await api.open_exec(pod, CONTAINER, ["sh", "-c", script, "sandlot", *arguments]))
    printed = b""
    try:
        async with asyncio.timeout(2 * TIMEOUT):
            while isinstance(event := await process.read(), Output):
                printed = (printed + event.data * (event.stream == "stdout"))[:_MAX_OUTPUT]
    except TimeoutError:
        raise ProviderError(f"The pod {pod} does not answer. Look at its node.") from None
    finally:
        await process.close()
    # What it printed may be only a part, which must not be taken for a fact about the image.
    if event.status == KILLED:
        raise ProviderError(f"A command of sandlot's was killed in the pod {pod}. Try again.")
    return printed.decode(errors="replace")


def _exit(data: bytes) -> Exit:
    status = json.loads(data)
    if status.get("status") == "Success":
        return Exit(status=0)
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return Exit(status=int(cause["message"]))
    raise ProviderError(f"The pod could not run a command: {printable(str(status.get('message'))):.500}.")
