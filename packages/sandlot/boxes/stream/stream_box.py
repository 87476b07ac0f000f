"""A box in a container, a VM or a service, where the guest runs over one process that the provider starts."""

import asyncio
import contextlib
import functools
import logging
import math
import random
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from ...base.errors import ProviderError, SandboxGone, SandlotError, Unsupported
from ...base.loop import background, in_thread
from ...base.retry import end_tasks, retry
from ...model.info import Info
from ...model.spec import Spec
from ...state.owned_folder import OwnedFolder
from ..end_state import EndState
from ..interface import Command, Exit, Output, Running
from ..limits import guest_settings
from ..link.channel import Channel
from ..link.guest_box import GuestBox
from ..shell.shell_detector import Handover
from ..written import OnProgram
from . import loader
from .transport import Stream

if TYPE_CHECKING:
    from ..shell.executor import ShellBox

_KILLED = -9
_MOST_RESTARTS_A_MINUTE = 12
# Time for the keeper to end a box itself, and to say why, before the service does.
_GRACE = 60.0
_LONGEST_NAP = 5.0
_log = logging.getLogger("sandlot")


class StreamBox(GuestBox):
    """If the stream is lost while the box lives, the guest is started again, and calls under way fail.

    In an image without Python a shell stands in for the guest, on the same stream, and `boot` narrows `info`.
    """

    most_per_write = 2 << 20
    """The most bytes that `Running.write` is given at once. At least 128 KiB."""
    boot_time = 120.0

    def __init__(
        self, box_id: str, info: Info, spec: Spec, *, workdir: str = "/workspace", **settings: object
    ):
        """`settings` are the guest's. `watch_memory=BYTES` has it kill the largest command past that."""
        # The cores that the host would pick are its own.
        limits = {key: value for key, value in guest_settings(info.limits).items() if key != "cores"}
        settings = limits | {"pids": None, "own_disk": False} | settings
        if "egress" in info.capabilities:
            # Several keepers may use one box, from different machines.
            settings["proxy_port"] = random.randrange(61081, 65000)
        super().__init__(box_id, info, workdir=workdir, env=dict(spec.env), **settings)
        self.spec = spec
        self.claim: OwnedFolder | None = None
        self._stream: Stream | None = None
        self._shell: ShellBox | None = None
        self._booted = False
        self._first_kills: int | None = None
        self._under_way: set[int] = set()
        self._mending: asyncio.Task[None] | None = None
        self._mended: deque[float] = deque(maxlen=_MOST_RESTARTS_A_MINUTE)
        self._leasing: asyncio.Task[None] | None = None
        self._why_lost = ""
        self._was_killed = False
        self._abandoned = False
        self._put: dict[str, bytes] = {}
        self._end_state = EndState()

    @abstractmethod
    async def execute(self, argv: list[str]) -> Running:
        """Start the guest's process, with live stdin. Its `read`, `write` and `close` are used.

        Raise `ProviderError` for a fault. If that is transient, `write` is called again with the same bytes.
        """

    @abstractmethod
    async def why_gone(self) -> str | None:
        """Ask the provider. None if the box is running; else a clause, such as "it was deleted"."""

    @abstractmethod
    async def free(self) -> None:
        """Delete the box, and all that belongs to it. It may be gone already."""

    async def disconnect(self) -> None:
        """Close clients and the like. It is the last call, whether or not `free` was made."""

    async def renew(self, seconds: float) -> None:
        """Have the provider end the box that long from now, unless this is called again."""

    async def boot(self) -> None:
        """Start the guest. If this fails, the caller ends the box."""
        await self._connect()
        self._booted = True

    def hold_lease(self, seconds: float) -> None:
        async def renew_for_ever() -> None:
            while True:
                await _sleep_by_the_wall_clock(seconds / 5)
                if self._end_state.ended:
                    return
                try:
                    async with asyncio.timeout(seconds / 5):
                        await retry(lambda: self.renew(seconds))
                except (SandlotError, TimeoutError) as error:
                    why = str(error) or "There was no answer."
                    _log.warning("The lease of %s could not be renewed, so the box may end. %s", self.id, why)

        self._leasing = background(renew_for_ever())

    async def confirm(self) -> None:
        if self.spec.keep:
            await self._drop_lease()
            await self.extend(self.spec.ttl)

    async def extend(self, ttl: float | None) -> None:
        # Any other box has its lease.
        if self.spec.keep and ttl:
            await retry(lambda: self.renew(ttl + _GRACE))

    @contextlib.asynccontextmanager
    async def restart(self) -> AsyncIterator[None]:
        """For `restore`: ends every process, runs the block, and starts the guest in what is there then."""
        await self._recovered()
        with contextlib.suppress(SandboxGone):
            await (self._shell.end_everything() if self._shell else self._end_everything())
        await self._recovered()
        stream, self._link.on_lost = self._stream, lambda: None
        self._was_killed, self._first_kills = True, None
        self._settings["predecessor"] = None
        self._replace_link()
        try:
            if stream:
                await stream.close_down()
            if self._shell:
                await self._shell.disconnect("it was rolled back")
            yield
            await self._connect()
        except Exception as error:
            self._end(f"it could not be rolled back ({str(error).rstrip('.')})")
            raise
        # The snapshot may be older than these, or another box's.
        for name, content in list(self._put.items()):
            await self.put(name, content)

    async def put(self, name: str, content: bytes) -> str:
        self._put[name] = content
        return await super().put(name, content)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[bool]:
        async with self._shell.paused() if self._shell else super().paused() as idle:
            yield idle

    async def watch_programs(self, on_program: OnProgram) -> None:
        if self._shell:
            raise Unsupported('audit="processes" needs an image with Python 3.9 or later. Leave it out.')
        await super().watch_programs(on_program)

    def memory_kills(self) -> int:
        if self._stream is None or self._first_kills is None:
            return 0
        return self._stream.notes.get(b"kills", self._first_kills) - self._first_kills

    async def start(self, command: Command, *, confirm: bool) -> Running:
        if self._shell:
            return await self._shell.start(command, confirm=confirm)
        number = self._link._last_number + 2
        process = await super().start(command, confirm=confirm)
        self._under_way.add(number)
        return _Process(self, process, number)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, most: int
    ) -> tuple[dict[str, Any], bytes]:
        if self._shell:
            return await self._shell.file_call(op, arguments, data, most)
        try:
            return await super().file_call(op, arguments, data, most)
        except SandboxGone:
            await self._recovered()
            raise self._interruption("It is not known whether this call took effect. Try it again.") from None

    async def ended(self) -> str:
        return await self._end_state.wait()

    def abandon(self) -> bool:
        self._abandoned = True
        return self.claim is not None and not self.spec.keep

    async def stop(self, why: str) -> None:
        await self._let_go(why, delete=False)

    async def destroy(self, why: str) -> None:
        await self._let_go(why, delete=True)

    async def _let_go(self, why: str, *, delete: bool) -> None:
        deleted, self._link.on_lost = False, lambda: None
        if self._abandoned:
            self._end(why)
            if self.claim:
                self.claim.release()
            return
        try:
            if self._mending:
                await end_tasks([self._mending])
            await self._drop_lease()
            if self._stream and not delete:
                await self._stream.close_down(bye=True)
            if self._shell and not delete:
                await self._shell.part()
            self._end(why)
            if delete:
                await retry(self.free)
                deleted = True
        except ProviderError as error:
            error.args = (f"The box {self.id} could not be deleted. {error} `sandlot gc` tries again.",)
            raise
        finally:
            self._end(why)
            if claim := self.claim:
                self.claim = None
                await in_thread(claim.remove if deleted else claim.release)
            if self._stream:
                await self._stream.close_down()
            if self._shell:
                await self._shell.disconnect(why)
            await self.disconnect()

    async def _drop_lease(self) -> None:
        if self._leasing:
            await end_tasks([self._leasing])

    async def _connect(self) -> None:
        link = self._link
        process = Handover(await self.execute(list(loader.GUEST_ARGV)))
        self._stream = stream = Stream(process, link, most_per_write=self.most_per_write)
        if not await self.greeting(self.boot_time):
            if process.is_shell:
                return await self._connect_shell(process)
            raise stream.error or ProviderError(
                f"The box's guest did not start: {link.end_state.reason}. {stream.complaints}".strip()
            )
        process.watching = False
        if self._shell:
            # Python has been installed since. What the box was said to lack stays off.
            self._shell.end("its guest took over from its shell while this call was under way")
            self._shell = None
        if self._first_kills is None:
            self._first_kills = stream.first_kills
        link.on_lost = self._on_lost
        return None

    async def _connect_shell(self, handover: Handover) -> None:
        from ..shell.executor import ShellBox, without_guest

        if self._booted and self._shell is None:
            raise ProviderError("Its Python is gone.")
        shell = self._shell or ShellBox(self.id, self.info, self._settings, self._recovered)
        try:
            async with asyncio.timeout(self.boot_time):
                process = await handover.take()
                self._stream, self._shell = None, shell
                await shell.connect(process, self.most_per_write, self._on_shell_lost)
        except TimeoutError:
            raise ProviderError("The image has no Python, and its shell took too long to start.") from None
        if not self._booted:
            self.info = without_guest(self.info, self.spec, self._settings, marks=shell.has_marks)

    def _on_shell_lost(self, why: str) -> None:
        assert self._shell is not None
        self._why_lost = why
        self._replace_link()
        self._mending = background(self._mend(functools.partial(self._shell.disconnect, why), []))

    def _stop_writing(self, everyone: bool) -> None:
        if self._shell:
            background(self._shell.end_everything(for_disk=True))
        else:
            super()._stop_writing(everyone)

    def _on_lost(self) -> None:
        stream, self._why_lost = self._stream, self._link.end_state.reason
        assert stream is not None
        self._was_killed = stream.exit is not None
        self._settings["predecessor"] = stream.notes.get(b"pid")
        self._replace_link()
        # Their output can no longer be had, so they must not run on unseen.
        endings = [self._end_tree(number, "asked") for number in self._under_way]
        self._under_way.clear()
        self._mending = background(self._mend(stream.close_down, endings))

    async def _mend(self, close: Callable[[], Awaitable[None]], endings: list[Channel]) -> None:
        try:
            await close()
            self._mended.append(now := time.monotonic())
            if len(self._mended) == self._mended.maxlen and now - self._mended[0] < 60:
                self._end(f"its guest was lost again and again ({self._why_lost})")
            elif not await self._has_vanished():
                await self._connect()
                for ending in endings:
                    with contextlib.suppress(SandboxGone):
                        await ending.receive()
        except Exception as error:
            # A box that is being deleted may pass for a running one at first.
            with contextlib.suppress(Exception):
                await self._has_vanished()
            self._end(f"{self._why_lost}, and it could not be reached again ({str(error).rstrip('.')})")

    async def _has_vanished(self) -> bool:
        if why := await retry(self.why_gone):
            self.vanished = True
            self._end(why)
        return self.vanished

    async def _recovered(self) -> None:
        """Wait out a restart of the guest. Raises if the box is gone."""
        while self._mending and not self._mending.done():
            await asyncio.wait([self._mending])
        self._end_state.check()

    def _interruption(self, consequence: str) -> ProviderError:
        why = self._why_lost or "it was rolled back"
        return ProviderError(f"The connection to {self.id} was lost, since {why}, and is back. {consequence}")

    def _end(self, why: str) -> None:
        self._end_state.end(self.id, why)
        self._link.on_lost = lambda: None
        self._link.fail(why)
        if self._shell:
            self._shell.end(why)


async def _sleep_by_the_wall_clock(seconds: float) -> None:
    """A service's clock goes on while this process is suspended or its machine sleeps, unlike the loop's."""
    due = time.time() + seconds
    # Counted too, in case the wall clock is put back.
    for _ in range(math.ceil(seconds / _LONGEST_NAP)):
        await asyncio.sleep(max(0, min(due - time.time(), seconds, _LONGEST_NAP)))


class _Process(Running):
    """Tells the loss of a guest from the end of its box."""

    def __init__(self, box: StreamBox, inner: Running, number: int) -> None:
        self._box = box
        self._inner = inner
        self._number = number
        self._kills_before = box.memory_kills()

    async def read(self) -> Output | Exit:
        try:
            event = await self._inner.read()
        except SandboxGone:
            await self._box._recovered()
            if not self._box._was_killed:
                raise self._box._interruption(
                    "The command was stopped, its output is incomplete, and it has not been run again."
                ) from None
            starved = self._box.memory_kills() > self._kills_before
            return Exit(status=_KILLED, stopped_for="memory" if starved else None)
        except SandlotError:
            self._box._under_way.discard(self._number)
            raise
        if isinstance(event, Exit):
            self._box._under_way.discard(self._number)
        return event

    def on_exit(self, callback: Callable[[], None]) -> None:
        self._inner.on_exit(callback)

    async def started(self) -> None:
        await self._unless_lost(self._inner.started)

    async def kill(self) -> None:
        await self._unless_lost(self._inner.kill)

    async def write(self, data: bytes) -> None:
        await self._unless_lost(lambda: self._inner.write(data))

    async def close_stdin(self) -> None:
        await self._inner.close_stdin()

    async def signal(self, name: str) -> None:
        await self._inner.signal(name)

    async def resize(self, rows: int, columns: int) -> None:
        await self._inner.resize(rows, columns)

    async def _unless_lost(self, call: Callable[[], Any]) -> None:
        """`read` reports a loss, and the new guest ends the command."""
        try:
            await call()
        except SandboxGone:
            await self._box._recovered()
