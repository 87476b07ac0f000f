"""The server's boxes: whose each is, how many there may be, and when one has been idle too long."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from sandlot import (
    AsyncProcess,
    AsyncSandbox,
    Changes,
    Conflict,
    InvalidArgument,
    Sandbox,
    SandboxGone,
    SandlotError,
    Snapshot,
    printable,
    save_unapplied,
)

from ._settings import Settings

T = TypeVar("T")
DEFAULT = "default"
_MAX_END_REASONS = 100
_MAX_NOTICES = 3
_MAX_UNREAD = 200_000
_log = logging.getLogger("sandlot.mcp")


class BackgroundProcess:
    """A process from `start_process`. So that it never blocks, its output is read at once and buffered."""

    def __init__(self, name: str, command: str, process: AsyncProcess) -> None:
        self.name = name
        self.command = command[:200]
        self.process = process
        self.unread = ""
        self._dropped = 0
        self._changed = asyncio.Event()
        self._reading = asyncio.create_task(self._read())
        self._reading.add_done_callback(lambda _: self._changed.set())

    @property
    def running(self) -> bool:
        return not self._reading.done()

    async def wait(self, seconds: float, until: str = "") -> None:
        """Wait until the process ends, its unread output contains `until`, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.running and not (until and until in self.unread):
                    self._changed.clear()
                    await self._changed.wait()

    def take(self, maximum: int) -> tuple[str, int]:
        """Remove and return the oldest unread output, and how many characters were dropped before it."""
        text, self.unread = self.unread[:maximum], self.unread[maximum:]
        dropped, self._dropped = self._dropped, 0
        return text, dropped

    async def _read(self) -> None:
        # If the box has ended, the next call on it says so.
        with contextlib.suppress(SandlotError):
            async for chunk in self.process:
                text = self.unread + chunk.text
                self.unread = text[-_MAX_UNREAD:]
                self._dropped += len(text) - len(self.unread)
                self._changed.set()


@dataclass(frozen=True)
class SavedDiff:
    """A diff as the model saw it. `apply` writes these changes, whatever the box has done since."""

    id: str
    changes: Changes
    patch: str


@dataclass(eq=False)
class ManagedBox:
    """A box, and what the server knows of it."""

    box: AsyncSandbox
    owner: "Owner"
    calls: int = 0
    idle: asyncio.TimerHandle | None = None
    processes: dict[str, BackgroundProcess] = field(default_factory=dict)
    spawning: asyncio.Lock = field(default_factory=asyncio.Lock)
    ports: set[int] = field(default_factory=set)
    last_diff: SavedDiff | None = None


@dataclass(eq=False)
class Owner:
    """One caller, identified by its token, with its boxes and snapshots. It can't name anyone else's."""

    boxes: dict[str, ManagedBox] = field(default_factory=dict)
    default: ManagedBox | None = None
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    ended: dict[str, str] = field(default_factory=dict)
    """Why each of its latest boxes is gone."""
    notice: str = ""
    """What became of its default box, until the model has been told."""
    saved_work: list[str] = field(default_factory=list)
    """What was saved of its boxes that have ended, until the model has been told."""
    numbers: Iterator[int] = field(default_factory=lambda: count(1))
    default_starting: asyncio.Task[None] | None = None
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)

    def find(self, handle: str) -> ManagedBox:
        if managed := self.boxes.get(handle):
            return managed
        why = f"The sandbox {handle} {self.ended[handle]}." if handle in self.ended else ""
        raise InvalidArgument(
            f"{why or f'There is no sandbox {handle!r:.80}.'} "
            + (f"Yours are: {', '.join(self.boxes)}. " if self.boxes else "")
            + "Leave out `sandbox` to use the default one."
        )


class BoxManager:
    """Creates and ends every box of a server, and enforces `--max-boxes` and `--idle-timeout`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._managed: set[ManagedBox] = set()
        self._starting = 0
        self._ending: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that `close` cancels and waits for."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._closed:
            task.cancel()
        return task

    async def default(self, owner: Owner) -> ManagedBox:
        """Return the owner's default box. Calls share one start, which goes on if they are cancelled."""

        async def make() -> None:
            owner.default = await self.create(owner)

        while owner.default is None:
            if owner.default_starting is None or owner.default_starting.done():
                owner.default_starting = self.start(make())
            await asyncio.shield(owner.default_starting)
        return owner.default

    async def create(self, owner: Owner) -> ManagedBox:
        async def make() -> list[AsyncSandbox]:
            return [await AsyncSandbox.create(**self._settings.create)]

        return (await self.add(owner, 1, make))[0]

    async def add(
        self, owner: Owner, number: int, make: Callable[[], Awaitable[Sequence[AsyncSandbox]]]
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
            boxes = [ManagedBox(box, owner) for box in await make()]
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
        self._closed = True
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
            owner.notice = (
                f"Your default sandbox {why}. Its files, processes and Python variables are gone, "
                "and this call used a new one."
            )
        task = asyncio.create_task(_save_and_destroy(managed))
        self._ending.add(task)
        task.add_done_callback(self._ending.discard)
        return task

    def _reset_idle_timer(self, managed: ManagedBox) -> None:
        if managed.idle:
            managed.idle.cancel()
            managed.idle = None
        seconds = self._settings.idle_timeout
        if not managed.calls and managed in self._managed and seconds < math.inf:
            why = f"was ended after {seconds:g} s without a call"
            managed.idle = asyncio.get_running_loop().call_later(seconds, self._end, managed, why)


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
            owner.saved_work = [*owner.saved_work[-_MAX_NOTICES + 1 :], message]
        await box.destroy()
