"""When a box ends or stops by itself: its `ttl` and its `idle_timeout`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..base.errors import Conflict, InvalidArgument, SandlotError
from ..base.loop import background
from ..boxes.interface import Command, Exit
from ..providers import discovery
from ..state import box_records

if TYPE_CHECKING:
    from .local import LocalKeeper

# A timer stands still while a laptop sleeps, and the clock that `ttl` goes by does not.
_MAX_SLEEP = 10.0
# A sliding expiry is set a little late, so that most uses need no write and no call to a service.
_MOST_SLACK = 60.0
_TIME_TO_ATTACH = 10.0
_TIME_TO_DETACH = 1.0
# A waiting server takes less of a core than this, and so does measuring it.
_BUSY_SHARE = 0.02
_BUSY_TICKS = 10
_TICKS_A_SECOND = 100
_MOST_STATS = 4 << 20
# In /proc/PID/stat: the time of the process, and of the children that it has waited for.
_CPU_TIMES = re.compile(rb"\) \S(?: -?\d+){10} (\d{1,18}) (\d{1,18}) (\d{1,18}) (\d{1,18}) ")


class _Work(NamedTuple):
    """How much a box had done by some time."""

    at: float
    ticks: int
    traffic: int

    def went_on_since(self, earlier: _Work) -> bool:
        least = max(_BUSY_TICKS, _BUSY_SHARE * _TICKS_A_SECOND * (self.at - earlier.at))
        return self.traffic != earlier.traffic or self.ticks - earlier.ticks > least


class Lifetime:
    """A box is in use while a handle on it is open, or an exposed port has a request."""

    def __init__(self, keeper: LocalKeeper, end: Callable[..., object]) -> None:
        self._keeper = keeper
        self._end = end
        self._handles = 0
        self._last_use = 0.0
        self._changed = asyncio.Event()
        self._moving = asyncio.Lock()

    def start(self) -> None:
        # Whoever started this keeper has yet to attach.
        self._last_use = time.time() + _TIME_TO_ATTACH
        if self._record["expires"] is not None:
            background(self._expire())
        if self._keeper.spec.idle_timeout:
            background(self._stop_when_idle(self._keeper.spec.idle_timeout))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._handles += 1
        try:
            yield
        finally:
            self._handles -= 1
            self._last_use = time.time()
            self._changed.set()

    async def extend(self, ttl: float | None, sliding: bool) -> None:
        keeper = self._keeper
        keeper.check()
        if sliding:
            self._require_kept("have a sliding ttl")
        if ttl is None and keeper.spec.keep and discovery.load(keeper.info.provider).billed:
            raise InvalidArgument(f"A kept {keeper.info.provider} box costs money until it ends. Give a ttl.")
        async with self._moving:
            was_watched = self._record["expires"] is not None
            if ttl and sliding:
                await self._slide(ttl, time.time())
            elif ttl or was_watched:
                await self._move(ttl and time.time() + ttl, None)
            if ttl and not was_watched:
                background(self._expire())
        self._changed.set()

    async def stop(self, if_unused: bool) -> None:
        """Begin to stop the box. The caller's own handle is no use of it."""
        self._require_kept("be stopped")
        own = 1
        # A handle that has just been closed takes a moment to be missed.
        deadline = time.monotonic() + _TIME_TO_DETACH
        while if_unused and self._handles > own:
            if time.monotonic() > deadline:
                raise Conflict(f"The box {self._keeper.id} is in use: another handle on it is open.")
            await asyncio.sleep(_TIME_TO_DETACH / 50)
        self._end("it was told to", stop=True)

    @property
    def _record(self) -> box_records.Record:
        tenancy = self._keeper.tenancy
        assert tenancy is not None and tenancy.record is not None
        return tenancy.record

    def _require_kept(self, what: str) -> None:
        self._keeper.check()
        if not self._keeper.spec.keep:
            raise InvalidArgument(f"Only a kept box can {what}. Create it with keep=True.")

    def _used_until(self) -> float:
        ports = self._keeper.ports
        return time.time() if self._handles else max(self._last_use, ports.last_used if ports else 0)

    async def _move(self, expires: float | None, sliding: float | None) -> None:
        assert self._keeper.tenancy is not None
        await self._keeper.box.extend(expires and expires - time.time())
        await self._keeper.tenancy.update(expires=expires, sliding=sliding)

    async def _slide(self, ttl: float, used: float) -> None:
        if self._record.get("sliding") != ttl or self._record["expires"] < used + ttl:
            await self._move(used + ttl + min(ttl / 10, _MOST_SLACK), ttl)

    async def _expire(self) -> None:
        while not self._keeper.closed:
            self._changed.clear()
            async with self._moving:
                if ttl := self._record.get("sliding"):
                    try:
                        await self._slide(ttl, min(self._used_until(), time.time()))
                    except (SandlotError, OSError) as error:
                        logging.getLogger("sandlot").warning("The ttl was not renewed: %s", error)
                if (expires := self._record["expires"]) is None:
                    return
            left = max(expires, self._used_until() + ttl if ttl else 0) - time.time()
            if left <= 0:
                self._end(f"its ttl of {ttl or expires - self._record['created']:.4g} s ran out")
            else:
                await self._nap(min(left, ttl / 4) if ttl else left, self._changed)

    async def _stop_when_idle(self, timeout: float) -> None:
        """Work in the background, such as a build or a download, puts the stop off too."""
        before: _Work | None = None
        while not self._keeper.closed:
            used = self._used_until()
            before = before if before and before.at > used else None
            due = (before.at if before else used) + timeout / 2
            if (left := due - time.time()) > 0:
                await self._nap(min(left, timeout / 2), asyncio.Event())
                continue
            now = await self._measure()
            if before and not now.went_on_since(before) and self._used_until() == used:
                self._end(f"it was idle for {timeout:g} s", stop=True)
            before = now

    async def _measure(self) -> _Work:
        keeper, stats = self._keeper, bytearray()

        async def read_stats() -> None:
            running = await keeper.start(Command(command="cat /proc/[0-9]*/stat", cwd="/"), confirm=False)
            while not isinstance(event := await running.read(), Exit):
                stats.extend(event.data[: _MOST_STATS - len(stats)])

        # Without isolation, /proc is the host's.
        if keeper.info.isolation != "process":
            with contextlib.suppress(SandlotError):
                await keeper.with_watchdog(read_stats())
        ticks = sum(int(number) for times in _CPU_TIMES.findall(stats) for number in times)
        return _Work(time.time(), ticks, keeper.gate.traffic if keeper.gate else 0)

    async def _nap(self, seconds: float, alarm: asyncio.Event) -> None:
        with self._keeper.waking(alarm), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _MAX_SLEEP)):
                await alarm.wait()
