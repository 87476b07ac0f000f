"""A box in a container, a VM or a service, where the guest runs over one process that the provider starts."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import random
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from ...base.errors import ProviderError, SandboxGone, SandlotError
from ...base.loop import background, in_thread
from ...base.retry import end_tasks, retry
from ...model.info import Info
from ...model.spec import Spec
from ...state.owned_folder import OwnedFolder
from .. import sudo
from ..direct import DirectBox
from ..end_state import EndState
from ..interface import Box, Command, Connection, Exit, OnProgram, Running
from ..limits import guest_settings
from . import loader
from .guest_executor import GuestExecutor

if TYPE_CHECKING:
    from ..shell.executor import ShellExecutor

_Executor: TypeAlias = "GuestExecutor | ShellExecutor"

_MAX_RECONNECTS_PER_MINUTE = 12
# Time for the keeper to end a box itself, and to say why, before the service does.
_TTL_GRACE = 60.0
_MAX_SLEEP = 5.0
_log = logging.getLogger("sandlot")


class StreamBox(Box, DirectBox):
    """A box that is reached through one process with live stdin, such as `docker exec` or `ssh`.

    Implement `execute`, `why_gone` and `free`. sandlot sends its guest over that process, which gives every
    command, file call, transfer and private port. If the process is lost while the box lives, `execute` is
    called again, and the calls that were under way fail.

    In an image without Python, a shell stands in for the guest on the same process, and `boot` removes from
    `info` what that can't do.

    Args:
        box_id: The id that `StreamProvider.provision` or `connect` was given.
        info: What the box is, and what it can do.
        spec: What was asked for.
        workdir: Where commands start, unless `spec` says. It is made if it is missing.
        settings: For the guest. `watch_memory=BYTES` has it kill the largest command past that.
    """

    max_write = 2 << 20
    """The maximum number of bytes that `Running.write` is given at once. At least 128 KiB."""
    boot_time = 120.0
    """How many seconds the guest may take to start."""
    adds_sudo = False
    """Whether sandlot may write its own `sudo` in /usr, if the box has none that works. Set this only if the
    machine is made for the box alone."""

    def __init__(
        self, box_id: str, info: Info, spec: Spec, *, workdir: str = "/workspace", **settings: object
    ):
        self.id = box_id
        self.info = info
        self.workdir = workdir = spec.workdir or workdir
        self.spec = spec
        self.claim: OwnedFolder | None = None
        """The folder by which `gc` finds the box if its owner dies. `StreamProvider` sets it."""
        own = {"pids": None, "own_disk": False, "workdir": workdir, "env": spec.built_env | dict(spec.env)}
        self._settings = guest_settings(info.limits) | own | settings
        if self.adds_sudo:
            self._settings["sudo_files"] = sudo.for_guest()
        if "egress" in info.capabilities:
            # Several keepers may use one box, from different machines.
            self._settings["proxy_port"] = random.randrange(61081, 65000)
        self._guest_executor = GuestExecutor(
            self, self._settings, memory_kills=self.memory_kills, reconnected=self._reconnected
        )
        self._executor: _Executor = self._guest_executor
        self.direct_network = self._guest_executor.direct_network
        self._booted = False
        self._abandoned = False
        self._reconnecting: asyncio.Task[None] | None = None
        self._reconnect_times: deque[float] = deque(maxlen=_MAX_RECONNECTS_PER_MINUTE)
        self._renewing: asyncio.Task[None] | None = None
        self._put_files: dict[str, bytes] = {}
        self._end_state = EndState()

    @abstractmethod
    async def execute(self, argv: list[str]) -> Running:
        """Start `argv` in the box, with live stdin. Only its `read`, `write` and `close` are used.

        The process need only carry ASCII. If `write` raises a transient `ProviderError`, it is called again
        with the same bytes. If `read` has had to reconnect, it returns an empty `Output`, and sandlot checks
        that nothing is missing.
        """

    @abstractmethod
    async def why_gone(self) -> str | None:
        """Ask the backend whether the box has ended. This is called when its process has been lost.

        Returns:
            None if the box is running. Otherwise a clause, such as "it was deleted".
        """

    @abstractmethod
    async def free(self) -> None:
        """Delete the box, and all that belongs to it. It may be gone already."""

    async def disconnect(self) -> None:
        """Close clients and the like. It is the last call, whether or not `free` was made."""

    async def renew(self, seconds: float) -> None:
        """Have the backend end the box that long from now, unless this is called again."""

    async def boot(self) -> None:
        """Start the guest. If this fails, the caller ends the box."""
        await self._connect()
        if self._executor is self._guest_executor and self._guest_executor.can_change_user:
            self.info = dataclasses.replace(self.info, users="enforced")
        if self.adds_sudo and self._executor is not self._guest_executor:
            writing = await self.start(Command(command=sudo.shell_installer(), cwd="/"), confirm=False)
            async with asyncio.timeout(self.boot_time):
                while not isinstance(await writing.read(), Exit):
                    pass
        self._booted = True

    def hold_lease(self, seconds: float) -> None:
        """Keep calling `renew(seconds)` in the background, until the box ends or is confirmed as kept."""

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

        self._renewing = background(renew_for_ever())

    async def confirm(self) -> None:
        if self.spec.keep:
            await self._stop_renewing()
            await self.extend(self.spec.ttl)

    async def extend(self, ttl: float | None) -> None:
        # A box that is not kept lives by its lease instead.
        if self.spec.keep and ttl:
            await retry(lambda: self.renew(ttl + _TTL_GRACE))

    @contextlib.asynccontextmanager
    async def restart(self) -> AsyncIterator[None]:
        """For `restore`: end every process, run the block, and then call `execute` again.

        Put the files back, or switch to another machine, in the block. If that raises, the box ends.
        """
        await self._reconnected()
        with contextlib.suppress(SandboxGone):
            await self._executor.kill_all()
        await self._reconnected()
        self._guest_executor.reset()
        try:
            await self._disconnect_executors("it was rolled back")
            yield
            await self._connect()
        except Exception as error:
            self._end(f"it could not be rolled back ({str(error).rstrip('.')})")
            raise
        # The snapshot may be older than these, or another box's.
        for name, content in list(self._put_files.items()):
            await self.put(name, content)

    def paused(self) -> contextlib.AbstractAsyncContextManager[bool]:
        """For `capture`: stop the box's processes during the block. Yields whether it was idle."""
        return self._executor.paused()

    def memory_kills(self) -> int:
        """How many processes have been killed in this box for lack of memory, as far as is known."""
        return self._guest_executor.reported_memory_kills()

    async def start(self, command: Command, *, confirm: bool) -> Running:
        return await self._executor.start(command, confirm=confirm)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, max_bytes: int
    ) -> tuple[dict[str, Any], bytes]:
        return await self._executor.file_call(op, arguments, data, max_bytes)

    async def watch_programs(self, on_program: OnProgram) -> None:
        await self._executor.watch_programs(on_program)

    def relay(self, accept: Callable[[Connection], None]) -> str:
        return self._executor.relay(accept)

    async def dial(self, address: str, port: int) -> Connection:
        return await self._executor.dial(address, port)

    async def put(self, name: str, content: bytes) -> str:
        self._put_files[name] = content
        return await self._executor.put(name, content)

    async def ended(self) -> str:
        return await self._end_state.wait()

    def abandon(self) -> bool:
        self._abandoned = True
        return self.claim is not None and not self.spec.keep

    async def stop(self, why: str) -> None:
        await self._shut_down(why, delete=False)

    async def destroy(self, why: str) -> None:
        await self._shut_down(why, delete=True)

    async def _shut_down(self, why: str, *, delete: bool) -> None:
        deleted = False
        self._guest_executor.ignore_loss()
        if self._abandoned:
            self._end(why)
            if self.claim:
                self.claim.release()
            return
        try:
            if self._reconnecting:
                await end_tasks([self._reconnecting])
            await self._stop_renewing()
            if not delete:
                await self._executor.detach()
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
            await self._disconnect_executors(why)
            await self.disconnect()

    async def _stop_renewing(self) -> None:
        if self._renewing:
            await end_tasks([self._renewing])

    async def _connect(self) -> None:
        """Start a process, and choose the executor by what answers on it."""
        guest = self._guest_executor
        process = await self.execute(list(loader.GUEST_ARGV))
        if not await guest.connect(process, self.max_write, self.boot_time, self._on_lost):
            await self._connect_shell(process)
        elif self._executor is not guest:
            # Python has been installed since. The capabilities that `boot` removed stay off.
            self._executor.end("its guest took over from its shell while this call was under way")
            self._executor = guest

    async def _connect_shell(self, process: Running) -> None:
        from ..shell.executor import ShellExecutor, without_guest

        if isinstance(self._executor, ShellExecutor):
            shell = self._executor
        elif self._booted:
            raise ProviderError("Its Python is gone.")
        else:
            shell = ShellExecutor(self, self._settings, reconnected=self._reconnected)
        try:
            async with asyncio.timeout(self.boot_time):
                await self._guest_executor.release_process()
                self._executor = shell
                await shell.connect(process, loader.TO_SHELL, self.max_write, self._on_lost)
        except TimeoutError:
            raise ProviderError("The image has no Python, and its shell took too long to start.") from None
        if not self._booted:
            self.info = without_guest(self.info, self.spec, self._settings, marks=shell.has_marks)

    def _on_lost(self, why: str) -> None:
        self._reconnecting = background(self._reconnect(why))

    async def _reconnect(self, why: str) -> None:
        try:
            await self._executor.disconnect(why)
            times = self._reconnect_times
            times.append(time.monotonic())
            if len(times) == times.maxlen and times[-1] - times[0] < 60:
                self._end(f"its guest was lost again and again ({why})")
            elif not await self._has_vanished():
                await self._connect()
        except Exception as error:
            # A box that is being deleted may pass for a running one at first.
            with contextlib.suppress(Exception):
                await self._has_vanished()
            self._end(f"{why}, and it could not be reached again ({str(error).rstrip('.')})")

    async def _has_vanished(self) -> bool:
        if why := await retry(self.why_gone):
            self.vanished = True
            self._end(why)
        return self.vanished

    async def _reconnected(self) -> None:
        """Wait until a lost process has been replaced. Raises if the box is gone."""
        while self._reconnecting and not self._reconnecting.done():
            await asyncio.wait([self._reconnecting])
        self._end_state.check()

    def _all_executors(self) -> Iterable[_Executor]:
        """Each new process is offered to the guest first, so that may hold one even while a shell serves."""
        return dict.fromkeys((self._guest_executor, self._executor))

    async def _disconnect_executors(self, why: str) -> None:
        for executor in self._all_executors():
            await executor.disconnect(why)

    def _end(self, why: str) -> None:
        self._end_state.end(self.id, why)
        for executor in self._all_executors():
            executor.end(why)


async def _sleep_by_the_wall_clock(seconds: float) -> None:
    """Sleep by a service's clock, which goes on while this process or its machine is suspended."""
    due = time.time() + seconds
    # Counted too, in case the wall clock is put back.
    for _ in range(math.ceil(seconds / _MAX_SLEEP)):
        await asyncio.sleep(max(0, min(due - time.time(), seconds, _MAX_SLEEP)))
