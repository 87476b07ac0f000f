"""The two processes that sandlot has in a sandbox: the main one, which holds its lease, and the guest."""

import contextlib
import math

from modal.container_process import ContainerProcess
from modal.io_streams import StreamWriter

from sandlot.providers import ErrorMapper, Exit, Output, Running

from .errors import GONE

NO_SHELL = 2
# Modal can't extend a timeout, and never finds a sandbox idle while the guest runs. But a sandbox ends with
# its main process. So that waits for as many seconds as the last line of its input says, and then exits.
# It uses builtins alone, so that neither `pkill python` nor a deleted file touches it. dash has no `read -t`.
_WAIT = f'left=$1; while :; do read -r -t "$left" left || exit $(($? == {NO_SHELL} ? $? : 0)); done'
_IN_BASH_IF_ANY = 'exec "$(command -v bash || echo sh)" -c "$@"'


def main_process(seconds: float) -> list[str]:
    """The command that ends its sandbox after that many seconds, unless it is sent another number."""
    return ["sh", "-c", _IN_BASH_IF_ANY, "sandlot", _WAIT, "sandlot-lease", str(max(1, math.ceil(seconds)))]


class Stdin:
    """A process's input, on which a failed write can be repeated.

    The SDK keeps what it failed to send, and Modal knows a repeat by its offset.
    """

    def __init__(self, writer: StreamWriter) -> None:
        self._writer = writer
        self._unsent = b""

    async def write(self, data: bytes) -> None:
        if self._unsent and self._unsent != data:
            await self._writer.drain.aio()
        if self._unsent != data:
            self._writer.write(data)
            self._unsent = data
        await self._writer.drain.aio()
        self._unsent = b""


class ModalProcess(Running):
    """The guest's process. When a stream drops, the SDK opens it again at the same offset."""

    def __init__(self, process: ContainerProcess[bytes], calls: ErrorMapper) -> None:
        self._process = process
        self._calls = calls
        self._stdin = Stdin(process.stdin)
        self._stdout, self._stderr = aiter(process.stdout), aiter(process.stderr)

    async def read(self) -> Output | Exit:
        if data := await anext(self._stdout, b""):
            return Output("stdout", data)
        # A guest writes to stderr only as it fails, so that needs no stream of its own until now.
        async with self._calls.once():
            if data := await anext(self._stderr, b""):
                return Output("stderr", data)
            return Exit(status=await self._process.wait.aio())

    async def write(self, data: bytes) -> None:
        # If the process has ended, `read` says how.
        with contextlib.suppress(*GONE):
            await self._stdin.write(data)

    async def kill(self) -> None:
        """Close its input, which ends the guest. Modal can't kill a command."""
        with contextlib.suppress(*GONE):
            self._process.stdin.write_eof()
            await self._process.stdin.drain.aio()

    async def close(self) -> None:
        await self._stdout.aclose()
        await self._stderr.aclose()
