"""One container: making it, starting it under the right kernel, and deleting it."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from ...base.errors import ProviderError, Unavailable, Unsupported
from ...base.printable import printable
from ...base.retry import finish
from ...boxes.direct import RESOLVER
from ...boxes.interface import KILLED, Exit, Output, Running
from ...boxes.stream.loader import GUEST_ARGV
from ..error_mapping import RequestRejected
from .connection import EngineConnection
from .engine import TIMEOUT, Engine

KernelKind = Literal["host", "gvisor", "vm"]

HOSTNAME = "box"
# The first process names its kernel, and waits for a line of input. If it is given a path, it leaves a mark
# there for a moment, to show whether the engine can see the box's files. The engine has copied its host's
# names and name servers in, which the box should not see.
_ENTRY = rf"""
read -r kernel </proc/version; [ ! -e /proc/sentry-meminfo ] || kernel="$kernel gvisor"
echo "$kernel"; read -r mark || exit
[ -z "$mark" ] || {{ true >"$mark"; echo; read -r _; rm -f "$mark"; }} 2>/dev/null
printf '127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n' 2>/dev/null >/etc/hosts
echo nameserver {RESOLVER} 2>/dev/null >/etc/resolv.conf
exec "$@"
"""
ARGV = ["sh", "-c", _ENTRY, "sandlot", *GUEST_ARGV]
_GVISOR = ("gvisor", "#1 SMP Sun Jan 10 15:06:54 PST 2016")
_HEADER = 8
_EXIT_TIMEOUT = 20.0


class AttachedProcess(Running):
    """A container's first process. Its output comes in pieces, each after its stream's number and length."""

    def __init__(self, engine: Engine, container: str, connection: EngineConnection, early: bytes) -> None:
        self._engine, self._container, self._connection = engine, container, connection
        self._received = early
        self._stream, self._remaining = 1, 0
        self._exit: Exit | None = None

    async def read(self) -> Output | Exit:
        while self._exit is None:
            if self._remaining and self._received:
                data, self._received = self._received[: self._remaining], self._received[self._remaining :]
                self._remaining -= len(data)
                return Output("stdout" if self._stream == 1 else "stderr", data)
            if not self._remaining and len(self._received) >= _HEADER:
                self._stream, self._remaining = self._received[0], int.from_bytes(self._received[4:_HEADER])
                self._received = self._received[_HEADER:]
            elif more := await self._receive():
                self._received += more
            else:
                self._connection.close()
                self._exit = await self._wait_for_exit()
        return self._exit

    async def write(self, data: bytes) -> None:
        # `read` says why nobody is listening.
        with contextlib.suppress(OSError):
            await self._connection.write(data)

    async def kill(self) -> None:
        """Close its input, at which it exits."""
        self._connection.close()

    async def close(self) -> None:
        self._connection.close()

    async def _receive(self) -> bytes:
        try:
            return await self._connection.read()
        except OSError:
            return b""

    async def _wait_for_exit(self) -> Exit:
        try:
            ended = await self._engine.call(f"POST /containers/{self._container}/wait", timeout=_EXIT_TIMEOUT)
        except RequestRejected:
            # Its container is being deleted.
            return Exit(status=KILLED)
        return Exit(status=int(ended["StatusCode"]))


@dataclass(frozen=True)
class Runtime:
    """An engine's OCI runtime, and the kind of kernel that it should give a box."""

    name: str
    kernel: KernelKind
    host_release: str

    def check_kernel(self, version: str) -> None:
        """Check a box's /proc/version. A runtime's name proves nothing, and Podman even ignores it."""
        release = "".join(version.split()[2:3])
        own = "vm" if release and release != self.host_release else "host"
        if self.kernel not in ("host", "gvisor" if any(words in version for words in _GVISOR) else own):
            wanted = "gVisor" if self.kernel == "gvisor" else "a virtual machine"
            raise Unavailable(
                f"The runtime {self.name!r} did not put the box in {wanted}: its kernel is {release!r:.80}. "
                "See what the engine runs under that name, or name another in options['runtime']."
            )


@contextlib.contextmanager
def _explaining_missing_sh() -> Iterator[None]:
    """Podman finds that an image has no `sh` at the attach, and Docker at the start."""
    try:
        yield
    except RequestRejected as error:
        if '"sh"' in error.reason or "`sh`" in error.reason or "executable" in error.reason:
            raise Unsupported(f"The image has no `sh`, which a box needs. {error}") from None
        raise


class Container:
    """A container in an engine."""

    def __init__(self, engine: Engine, container_id: str) -> None:
        self.engine, self.id = engine, container_id
        self.shows_files = True
        """False if the runtime keeps the box's writes to itself, so that they are in no commit or restart."""

    @classmethod
    async def create(cls, engine: Engine, box_id: str, config: Mapping[str, Any]) -> Self:
        # During a rollback a box has two.
        name = f"{box_id}-{os.urandom(2).hex()}"
        return cls(engine, (await finish(engine.call("POST /containers/create", config, name=name)))["Id"])

    async def start(self, runtime: Runtime) -> AttachedProcess:
        """Attach to it, start it, and check its kernel."""
        streams = dict.fromkeys(("stream", "stdin", "stdout", "stderr"), True)
        with _explaining_missing_sh():
            connection, early = await self.engine.hijack(f"POST /containers/{self.id}/attach", **streams)
        process = AttachedProcess(self.engine, self.id, connection, early)
        try:
            with _explaining_missing_sh():
                await finish(self.engine.call(f"POST /containers/{self.id}/start"))
            runtime.check_kernel(await self._read_line(process))
            if runtime.kernel == "gvisor":
                mark = f"/.sandlot-{os.urandom(4).hex()}"
                await process.write(f"{mark}\n".encode())
                await self._read_line(process)
                changes = await self.engine.call(f"GET /containers/{self.id}/changes")
                self.shows_files = any(change["Path"] == mark for change in changes or ())
            await process.write(b"\n")
        except BaseException:
            await process.close()
            raise
        return process

    async def state(self) -> dict[str, Any] | None:
        """Return the engine's `State` of it, or None if it has been deleted."""
        found = await self.engine.find(f"GET /containers/{self.id}/json")
        return None if not found or found["State"]["Status"] in ("removing", "dead") else found["State"]

    async def size(self) -> int:
        """Return how many bytes the box has written."""
        found = await self.engine.call(f"GET /containers/{self.id}/json", size=True)
        return int(found.get("SizeRw") or 0)

    async def was_signalled(self, state: Mapping[str, Any]) -> bool:
        """Whether the engine was asked to end it, since it last started."""
        since, until = (datetime.fromisoformat(state[key]).timestamp() for key in ("StartedAt", "FinishedAt"))
        filters = {"container": [self.id], "event": ["kill", "stop"]}
        # The event may be logged after the end that it caused.
        times = {"since": f"{since:.6f}", "until": f"{max(since, until) + 0.3:.6f}"}
        return bool(await self.engine.follow("GET /events", None, {}, filters=filters, **times))

    async def halt(self) -> None:
        # It may have stopped already.
        with contextlib.suppress(RequestRejected):
            await self.engine.call(f"POST /containers/{self.id}/kill")
        await self.engine.call(f"POST /containers/{self.id}/wait")

    async def delete(self) -> None:
        for tries_left in reversed(range(50)):
            try:
                await self.engine.find(f"DELETE /containers/{self.id}", force=True, v=True)
                return
            except RequestRejected:
                # Somebody else may be deleting it, or it may be half way through starting or stopping.
                if not tries_left:
                    raise
            await asyncio.sleep(0.1)

    async def _read_line(self, process: AttachedProcess) -> str:
        line, stderr = b"", b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                while len(line) < 4096:
                    event = await process.read()
                    if isinstance(event, Exit):
                        break
                    if event.stream == "stderr":
                        stderr = (stderr + event.data)[-500:]
                        continue
                    line += event.data
                    if line.endswith(b"\n"):
                        return line.decode(errors="replace")
        message = printable(stderr.decode(errors="replace").strip())
        raise ProviderError(
            f"The container's `sh` did not start. Is the image for this processor? {message}".strip()
        )
