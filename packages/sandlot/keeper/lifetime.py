"""Ends a box when its `ttl` runs out, and stops it after its `idle_timeout`."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from ..base.errors import Conflict, InvalidArgument, SandlotError
from ..base.loop import background
from ..boxes.end_state import AtLimit
from ..boxes.interface import Command, Exit
from ..providers import discovery
from .context import BoxContext
from .processes import ProcessTable
from .registration import BoxRegistration

# Timers stop while a laptop sleeps, but the wall clock that `ttl` uses does not.
_MAX_SLEEP = 10.0
# A sliding expiry is set a little late, so that most uses need no write and no call to a service.
_MAX_SLACK = 60.0
_ATTACH_GRACE = 10.0
_DETACH_GRACE = 1.0
# A waiting server takes less of a core than this, and so does measuring it.
_BUSY_SHARE = 0.02
_BUSY_TICKS = 10
_TICKS_PER_SECOND = 100
# With a second command, `cat` is the shell's child, by which the audit knows it as sandlot's own.
_READ_STATS = "cat /proc/[0-9]*/stat; :"
_MAX_STATS_SIZE = 4 << 20
# In /proc/PID/stat: the time of the process, and of the children that it has waited for.
_CPU_TIMES = re.compile(rb"\) \S(?: -?\d+){10} (\d{1,18}) (\d{1,18}) (\d{1,18}) (\d{1,18}) ")


class _Activity(NamedTuple):
    """A box's total CPU ticks and bytes moved at one time, and whether it was in the middle of a task."""

    at: float
    ticks: int
    traffic: int
    waiting: bool

    def increased_since(self, earlier: Self) -> bool:
        min_ticks = max(_BUSY_TICKS, _BUSY_SHARE * _TICKS_PER_SECOND * (self.at - earlier.at))
        waited = self.waiting or earlier.waiting
        return waited or self.traffic != earlier.traffic or self.ticks - earlier.ticks > min_ticks


class Lifetime:
    """Tracks a box's expiry and use. An open handle or a request to an exposed port counts as use."""

    def __init__(
        self,
        context: BoxContext,
        registration: BoxRegistration,
        processes: ProcessTable,
        end: Callable[..., Any],
    ) -> None:
        self._context = context
        self._registration = registration
        self._processes = processes
        self._end = end
        self._handles = 0
        self._last_use = 0.0
        self._changed = asyncio.Event()
        self._expiry_lock = asyncio.Lock()

    def start(self) -> None:
        # Whoever started this keeper has yet to attach.
        self._last_use = time.time() + _ATTACH_GRACE
        if self._registration.record["expires"] is not None:
            background(self._end_when_expired())
        if self._context.spec.idle_timeout:
            background(self._stop_when_idle(self._context.spec.idle_timeout))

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
        self._context.check()
        provider = self._context.box.info.provider
        if sliding:
            self._require_kept("have a sliding ttl")
        if ttl is None and self._context.spec.keep and discovery.load(provider).billed:
            raise InvalidArgument(f"A kept {provider} box costs money until it ends. Give a ttl.")
        async with self._expiry_lock:
            had_expiry = self._registration.record["expires"] is not None
            if ttl and sliding:
                await self._slide(ttl, time.time())
            elif ttl or had_expiry:
                await self._set_expiry(ttl and time.time() + ttl, None)
            if ttl and not had_expiry:
                background(self._end_when_expired())
        self._changed.set()

    async def stop(self, if_unused: bool) -> None:
        """Begin to stop the box. For `if_unused`, the caller's own handle does not count."""
        self._require_kept("be stopped")
        # A handle that has just been closed takes a moment to be noticed.
        deadline = time.monotonic() + _DETACH_GRACE
        while if_unused and self._handles > 1:
            if time.monotonic() > deadline:
                raise Conflict(f"The box {self._context.box.id} is in use: another handle on it is open.")
            await asyncio.sleep(_DETACH_GRACE / 50)
        self._end("it was told to", stop=True)

    def _require_kept(self, what: str) -> None:
        self._context.check()
        if not self._context.spec.keep:
            raise InvalidArgument(f"Only a kept box can {what}. Create it with keep=True.")

    def _used_until(self) -> float:
        ports = self._context.ports
        return time.time() if self._handles else max(self._last_use, ports.last_used if ports else 0)

    async def _set_expiry(self, expires: float | None, sliding: float | None) -> None:
        await self._context.box.extend(expires and expires - time.time())
        await self._registration.set_expiry(expires, sliding)

    async def _slide(self, ttl: float, used: float) -> None:
        record = self._registration.record
        if record.get("sliding") != ttl or (record["expires"] or 0) < used + ttl:
            await self._set_expiry(used + ttl + min(ttl / 10, _MAX_SLACK), ttl)

    async def _end_when_expired(self) -> None:
        while not self._context.end_state.ended:
            self._changed.clear()
            async with self._expiry_lock:
                if ttl := self._registration.record.get("sliding"):
                    try:
                        await self._slide(ttl, min(self._used_until(), time.time()))
                    except (SandlotError, OSError) as error:
                        logging.getLogger("sandlot").warning("The ttl was not renewed: %s", error)
                if (expires := self._registration.record["expires"]) is None:
                    return
            left = max(expires, self._used_until() + ttl if ttl else 0) - time.time()
            if left <= 0:
                lifetime = ttl or expires - self._registration.record["created"]
                self._end(AtLimit(f"its ttl of {lifetime:.4g} s ran out"))
            else:
                await self._sleep(min(left, ttl / 4) if ttl else left, self._changed)

    async def _stop_when_idle(self, timeout: float) -> None:
        """Stop the box once it is unused, and has no background work such as a build or a download."""
        before: _Activity | None = None
        while not self._context.end_state.ended:
            used = self._used_until()
            before = before if before and before.at > used else None
            due = (before.at if before else used) + timeout / 2
            if (left := due - time.time()) > 0:
                await self._sleep(min(left, timeout / 2), asyncio.Event())
                continue
            now = await self._measure()
            if before and not now.increased_since(before) and self._used_until() == used:
                self._end(f"it was idle for {timeout:g} s", stop=True)
            before = now

    async def _measure(self) -> _Activity:
        context, stats = self._context, bytearray()

        async def read_stats() -> None:
            context.audit.expect_program(_READ_STATS)
            running = await context.start(Command(command=_READ_STATS, cwd="/"), confirm=False)
            event = await running.read()
            while not isinstance(event, Exit):
                stats.extend(event.data[: _MAX_STATS_SIZE - len(stats)])
                event = await running.read()

        # Without isolation, /proc is the host's.
        if context.box.info.isolation != "process":
            with contextlib.suppress(SandlotError):
                await context.with_watchdog(read_stats())
        ticks = sum(int(number) for times in _CPU_TIMES.findall(stats) for number in times)
        egress, written = context.egress, self._processes.granted_work()
        waiting = written is None or bool(egress and egress.unanswered)
        return _Activity(time.time(), ticks, (egress.traffic if egress else 0) + (written or 0), waiting)

    async def _sleep(self, seconds: float, wake: asyncio.Event) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _MAX_SLEEP)):
                await self._context.wait_for(wake)
