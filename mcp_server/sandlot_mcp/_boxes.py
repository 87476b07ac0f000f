"""The server's boxes: whose each is, how many there may be, and when one has been idle too long."""

import asyncio
import collections
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from sandlot import AsyncSandbox, Conflict, Sandbox, SandboxGone, SandlotError, printable, save_unapplied

from . import _kept
from ._jobs import LABEL, BackgroundProcess
from ._owner import ManagedBox, Owner
from ._preview import BoxPreview
from ._settings import FIRST_CALLER, Settings

T = TypeVar("T")
_MAX_END_REASONS = 100
_log = logging.getLogger("sandlot.mcp")


class BoxManager:
    """Creates and ends every box of a server, and enforces `--max-boxes` and `--idle-timeout`."""

    def __init__(self, settings: Settings, closing: asyncio.Event) -> None:
        self._settings = settings
        self._managed: set[ManagedBox] = set()
        self._starting = 0
        self._ending: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._owners: dict[str, Owner] = collections.defaultdict(Owner)
        self._preparing: asyncio.Task[None] | None = None
        self._closing = closing

    @property
    def closed(self) -> bool:
        return self._closing.is_set()

    def owner(self, name: str | None) -> Owner:
        """Return the caller with that `name`. None is the only caller over stdio, or the first over HTTP."""
        return self._owners[name or FIRST_CALLER]

    async def attach_kept(self) -> ManagedBox | None:
        """Return the box of `--box`, if it exists already."""
        exists = self._settings.box and await _kept.find(self._settings)
        return await self.default(self.owner(None)) if exists else None

    def prepare(self, preview: BoxPreview) -> None:
        """Begin the set-up in the background, unless that would cost money before anyone has asked."""
        if preview.has_setup and not preview.is_billed:
            self._preparing = self.start(self._fill_cache())

    async def _fill_cache(self) -> None:
        try:
            # It is not kept for the first call, which must get the project as it is by then.
            await (await AsyncSandbox.create(**self._settings.create)).destroy()
        except (SandlotError, OSError) as error:
            _log.warning("The set-up failed, and the first call will try again. %s", printable(str(error)))

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that `close` cancels and waits for."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.closed:
            task.cancel()
        return task

    async def default(self, owner: Owner) -> ManagedBox:
        """Return the owner's default box. Calls share one start, which goes on if they are cancelled."""

        async def make() -> None:
            await self._prepared()
            owner.default = await self._make_default(owner)

        while owner.default is None:
            if owner.default_starting is None or owner.default_starting.done():
                owner.default_starting = self.start(make())
            await asyncio.shield(owner.default_starting)
        return owner.default

    async def _prepared(self) -> None:
        if self._preparing:
            await asyncio.wait([self._preparing])

    async def _make_default(self, owner: Owner) -> ManagedBox:
        async def make() -> list[AsyncSandbox]:
            settings = self._settings
            return [
                await (_kept.open_kept(settings) if settings.box else AsyncSandbox.create(**settings.create))
            ]

        (managed,) = await self.add(owner, 1, make, is_kept=bool(self._settings.box))
        if managed.is_kept:
            await _adopt_processes(managed)
        return managed

    async def create(self, owner: Owner) -> ManagedBox:
        async def make() -> list[AsyncSandbox]:
            await self._prepared()
            return [await AsyncSandbox.create(**self._settings.create)]

        return (await self.add(owner, 1, make))[0]

    async def add(
        self,
        owner: Owner,
        number: int,
        make: Callable[[], Awaitable[Sequence[AsyncSandbox]]],
        *,
        is_kept: bool = False,
    ) -> list[ManagedBox]:
        """Register the boxes that `make` creates. Each counts toward the maximum until it is destroyed."""
        maximum = self._settings.max_boxes
        while (room := maximum - len(self._managed) - self._starting) - len(self._ending) < number:
            if room < number:
                free = "Destroy one of yours with destroy_sandbox" if owner.boxes else "Try again later"
                raise Conflict(
                    f"This server runs at most {maximum} sandboxes at once, and has room for {room} more. "
                    f"{free}, or ask the user to raise --max-boxes."
                )
            await asyncio.wait(self._ending, return_when=asyncio.FIRST_COMPLETED)
        self._starting += number
        try:
            boxes = [ManagedBox(box, owner, is_kept) for box in await make()]
        finally:
            self._starting -= number
        for managed in boxes:
            self._managed.add(managed)
            owner.boxes[managed.box.id] = managed
            self._reset_idle_timer(managed)
        return boxes

    @contextlib.contextmanager
    def using(self, managed: ManagedBox) -> Iterator[None]:
        """Hold off a box's idle timeout during a call, and forget the box if it has died."""
        managed.calls += 1
        self._reset_idle_timer(managed)
        try:
            yield
        except SandboxGone as error:
            self._end(managed, "has died")
            raise SandboxGone(f"{error} A call without `sandbox` uses or starts the default one.") from None
        finally:
            managed.calls -= 1
            self._reset_idle_timer(managed)

    async def destroy(self, managed: ManagedBox) -> None:
        if managed.owner.default is managed:
            # The model asked for this, and needs no notice of it.
            managed.owner.default = None
        if ending := self._end(managed, "was destroyed"):
            await asyncio.shield(ending)

    async def close(self) -> None:
        self._closing.set()
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for managed in list(self._managed):
            self._end(managed, "ended with the server")
        await asyncio.gather(*self._ending, return_exceptions=True)

    def _end(self, managed: ManagedBox, why: str) -> asyncio.Task[None] | None:
        """Forget a box now, and save its work and destroy it in a task that no cancellation reaches."""
        if managed not in self._managed:
            return None
        owner = managed.owner
        self._managed.remove(managed)
        self._reset_idle_timer(managed)
        del owner.boxes[managed.box.id]
        owner.ended[managed.box.id] = why
        if len(owner.ended) > _MAX_END_REASONS:
            del owner.ended[next(iter(owner.ended))]
        if owner.default is managed:
            owner.default = None
            owner.loss = f"Your default sandbox {why}. " + (
                "Its processes and Python variables are gone. Its files are there, unless it was deleted."
                if managed.is_kept
                else "Its files, processes and Python variables are gone, and this call used a new one."
            )
        task = asyncio.create_task(managed.box.close() if managed.is_kept else _save_and_destroy(managed))
        self._ending.add(task)
        task.add_done_callback(self._ending.discard)
        return task

    def _reset_idle_timer(self, managed: ManagedBox) -> None:
        if managed.idle:
            managed.idle.cancel()
            managed.idle = None
        seconds = self._settings.idle_timeout
        if not managed.calls and managed in self._managed and not managed.is_kept and seconds < math.inf:
            why = f"was ended after {seconds:g} s without a call"
            managed.idle = asyncio.get_running_loop().call_later(seconds, self._end, managed, why)


async def _adopt_processes(managed: ManagedBox) -> None:
    """Make the handles that an earlier server gave out work again."""
    box = managed.box
    for record in await box.processes():
        if name := record.labels.get(LABEL):
            with contextlib.suppress(ProcessLookupError):
                process = await box.process(record.id)
                managed.owner.keep(BackgroundProcess(name, str(record.command), box.id, process))


async def _save_and_destroy(managed: ManagedBox) -> None:
    box, owner, message = managed.box, managed.owner, ""
    try:
        if not box.closed and (saved := await asyncio.to_thread(save_unapplied, Sandbox(box))):
            message = f"{box.id} has ended. {saved}"
    except (SandlotError, OSError) as error:
        message = printable(f"{box.id} has ended, and any work that was not applied is lost. {error}")
    finally:
        if message:
            # When the server is stopping, the log is the only way to tell the user.
            _log.warning("%s", message)
            owner.notify(f"Tell the user: {message}")
        await box.destroy()
