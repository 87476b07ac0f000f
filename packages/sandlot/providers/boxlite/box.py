"""One BoxLite box, and the guest's process in it."""

import contextlib
from typing import Any

from ...base.errors import ProviderError, SandlotError
from ...base.printable import printable
from ...boxes.interface import Exit, Output, Running
from ...boxes.stream.stream_box import StreamBox
from ...model.info import Info
from ...model.spec import Spec
from ..error_mapping import ResourceMissing
from .sdk import calls

_MAX_OUTPUT = 65536


async def remove(runtime: Any, name: str) -> None:
    with contextlib.suppress(ResourceMissing):
        async with calls.once():
            await runtime.remove(name, force=True)


async def output_of(native: Any, script: str) -> str:
    """Run a short script that must succeed, and return what it prints."""
    process, output = await ExecProcess.start(native, ["sh", "-c", script]), b""
    async with calls.once():
        while isinstance(event := await process.read(), Output) and len(output) < _MAX_OUTPUT:
            output += event.data
    text = output.decode(errors="replace")
    if event != Exit(status=0):
        raise ProviderError(f"`{script}` failed in the BoxLite box: {printable(text[-300:])}")
    return text


class ExecProcess(Running):
    """A process in the VM. The SDK gives output as text, which is all that the guest writes."""

    def __init__(self, execution: Any) -> None:
        self._execution = execution
        self._stdin, self._stdout, self._stderr = execution.stdin(), execution.stdout(), execution.stderr()
        self._ended = False

    @classmethod
    async def start(cls, native: Any, argv: list[str]) -> "ExecProcess":
        async with calls.within(120).once():
            return cls(await native.exec(argv[0], argv[1:], cwd="/"))

    async def read(self) -> Output | Exit:
        async with calls.within(None).once():
            if (text := await anext(self._stdout, None)) is not None:
                return Output("stdout", text.encode())
        # A guest writes to stderr only as it fails, so that needs no reader of its own until now.
        async with calls.once():
            if (text := await anext(self._stderr, None)) is not None:
                return Output("stderr", text.encode())
            result = await self._execution.wait()
        if result.error_message and result.exit_code == -1:
            raise ProviderError(f"BoxLite lost the process: {printable(result.error_message[:300])}")
        self._ended = True
        return Exit(status=result.exit_code)

    async def write(self, data: bytes) -> None:
        # It fails only once the process has ended, and `read` says how.
        with contextlib.suppress(RuntimeError):
            await self._stdin.send_input(data)

    async def kill(self) -> None:
        with contextlib.suppress(SandlotError):
            async with calls.once():
                await self._execution.kill()

    async def close(self) -> None:
        """Close its input, at which the guest exits, and the SDK closes its connection."""
        if not self._ended:
            with contextlib.suppress(RuntimeError):
                await self._stdin.close()


class BoxliteBox(StreamBox):
    """A BoxLite VM, on this machine or on a server."""

    most_per_write = 256 << 10

    def __init__(
        self, box_id: str, info: Info, spec: Spec, runtime: Any, native: Any, *, remote: bool
    ) -> None:
        super().__init__(box_id, info, spec)
        self._runtime = runtime
        self._native = native
        self._remote = remote

    async def execute(self, argv: list[str]) -> Running:
        return await ExecProcess.start(self._native, argv)

    async def why_gone(self) -> str | None:
        try:
            async with calls.once():
                found = await self._runtime.get_info(self._native.id)
        except ResourceMissing:
            found = None
        if found is None:
            return "it was deleted"
        return None if found.state.running else f"BoxLite says that it is {printable(found.state.status)}"

    async def renew(self, seconds: float) -> None:
        """Run an empty command, since a server stops a box that has been idle for a lease."""
        if self._remote:
            await output_of(self._native, ":")

    async def free(self) -> None:
        await remove(self._runtime, self._native.id)
