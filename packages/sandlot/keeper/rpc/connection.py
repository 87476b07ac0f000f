"""One client's connection to a keeper, and what that client has under way."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from typing import TYPE_CHECKING, Any

from ...base.errors import SandboxGone, SandlotError, Unsupported
from ...base.loop import background, shielded, uncancelled
from ...boxes.interface import Command, Exit, Output, Running
from ...model.info import Info
from ...model.results import Result
from ...network import stored
from ...network.access import AccessRequest, ResolvedAccess
from ...network.secret import Secret
from ..interface import Origin
from ..job import Job
from .protocol import VERSION, Answerer, Lost

if TYPE_CHECKING:
    from ..local import LocalKeeper
    from .server import Desk

# How long a box that is ending waits for a client's forks to start.
_TIME_TO_FORK = 10.0


class Visit(Answerer):
    """The client numbers what it starts, so that it can clear up after a call whose answer it missed."""

    def __init__(self, desk: Desk) -> None:
        self.handlers = {"hello": self.do_hello}
        self._desk = desk
        self._keeper: LocalKeeper
        self._jobs: dict[int, Job] = {}
        self._runs: set[int] = set()
        """Those of the jobs that are a `run` with live output."""
        self._helpers: dict[int, Running] = {}
        self._grants: dict[int, ResolvedAccess] = {}
        self._cells: dict[int, int] = {}
        self._origins: dict[int, contextlib.AsyncExitStack] = {}
        self._use = contextlib.ExitStack()
        self._reporting: list[asyncio.Task[None]] = []

    def _box_handlers(self, keeper: LocalKeeper) -> dict[str, Any]:
        return {
            "file_call": keeper.file_call,
            "share": keeper.share,
            "expose": keeper.expose,
            "settle": keeper.settle,
            "enter": self.do_enter,
            "destroy": self.do_destroy,
            "extend": self.do_extend,
            "stop": self.do_stop,
            "event": self.do_event,
            "run": self.do_run,
            "spawn": self.do_spawn,
            "job": self.do_job,
            "more": self.do_more,
            "leave": self.do_leave,
            "result": self.do_result,
            "wait": self.do_wait,
            "forget": self.do_forget,
            "start_helper": self.do_start_helper,
            "helper": self.do_helper,
            "end_helper": self.do_end_helper,
            "widen": self.do_widen,
            "narrow": self.do_narrow,
            "begin_cell": self.do_begin_cell,
            "next_of_cell": self.do_next_of_cell,
            "cancel_cell": self.do_cancel_cell,
            "snapshot": self.do_snapshot,
            "rollback": self.do_rollback,
            "origin": self.do_origin,
            "release": self.do_release,
        }

    async def serve(self, own: socket.socket) -> None:
        try:
            await super().serve(own)
        finally:
            self._use.close()
            for task in self._reporting:
                task.cancel()
            # Spawned processes go on. All else was for this client alone.
            for table, drop in (
                (self._grants, self.do_narrow),
                (self._origins, self.do_release),
                (self._jobs, self.do_forget),
                (self._helpers, self.do_end_helper),
                (self._cells, self.do_cancel_cell),
            ):
                for number in list(table):
                    background(drop(number))

    async def dispatch(self, name: str, arguments: list[Any]) -> object:
        try:
            return await super().dispatch(name, arguments)
        except Lost:
            raise
        except SandboxGone:
            # The keeper hears of it a moment later, and knows whether the files are kept.
            await asyncio.sleep(0.01)
            self._keeper.check()
            raise

    async def do_hello(self, version: int, box_id: str) -> bool:
        if version != VERSION:
            raise Unsupported(f"The keeper of {box_id} is from another version of sandlot. Use that one.")
        for keeper in self._desk.keepers:
            if keeper.id == box_id:
                self._keeper = keeper
                self.handlers |= self._box_handlers(keeper)
                return True
        return False

    async def do_enter(self, secrets: list[Secret]) -> dict[str, object]:
        keeper = self._keeper
        await keeper.opened.wait()
        keeper.check()
        self._use.enter_context(keeper.lifetime.in_use())
        stored.rotate_secrets(keeper.grant, secrets, keeper.box.info.secrets)
        await keeper.transfers.persist()
        self._reporting = [background(self._report_policy()), background(self._report_end())]
        names = ("id", "workdir", "name", "labels", "info", "shared_folder")
        return {name: getattr(keeper, name) for name in names} | {"keep": keeper.spec.keep}

    async def do_destroy(self) -> None:
        await uncancelled(self._keeper.destroy())

    async def do_extend(self, ttl: float | None, sliding: bool) -> None:
        await uncancelled(self._keeper.extend(ttl, sliding))

    async def do_stop(self, if_unused: bool) -> None:
        await uncancelled(self._keeper.stop(if_unused))

    async def do_event(self, kind: str, detail: dict[str, object]) -> None:
        self._keeper.event(kind, **detail)

    async def do_run(self, command: Command, most: int, timeout: float | None, stdin: bytes | None) -> Result:
        return await Job(self._keeper, command, most).run(timeout, stdin)

    async def do_spawn(
        self, number: int, command: Command, most: int, timeout: float | None, stdin: bytes | None
    ) -> None:
        self._jobs[number] = job = Job(self._keeper, command, most)
        # Only `spawn` leaves the input open.
        if stdin or not command.stdin:
            self._runs.add(number)
        await job.start(timeout, stdin)

    async def do_job(self, number: int, name: str, *arguments: object) -> None:
        if job := self._jobs.get(number):
            calls: dict[str, Any] = {"kill": job.kill, "write": job.write, "close_stdin": job.close_stdin}
            calls |= {"signal": job.signal, "resize": job.resize}
            await calls[name](*arguments)

    async def do_more(self, number: int, reader: int | None) -> tuple[list[Output], tuple[str, ...]]:
        job = self._jobs[number]
        job.reader = reader
        await job.more()
        return [job.unread.popleft() for _ in range(len(job.unread))], job.refusals

    async def do_leave(self, number: int) -> None:
        self._jobs[number].leave()

    async def do_result(self, number: int) -> Result:
        return await self._jobs[number].outcome()

    async def do_wait(self, number: int, timeout: float | None, waiter: int) -> None:
        # Shielded: a client that exits while it waits leaves the process running.
        await shielded(background(self._jobs[number].wait(timeout, waiter)))

    async def do_forget(self, number: int) -> None:
        """Nobody will read its output now, which must not hold it up."""
        if (job := self._jobs.pop(number, None)) and job.result is None:
            job.leave()
            background(job.abandon() if number in self._runs else job.wait(None, self))
        self._runs.discard(number)

    async def do_start_helper(self, number: int, command: Command) -> None:
        self._helpers[number] = await self._keeper.start(command, confirm=False)

    async def do_helper(self, number: int, name: str, *arguments: object) -> object:
        helper = self._helpers[number]
        calls: dict[str, Any] = {
            "read": helper.read,
            "write": helper.write,
            "close_stdin": helper.close_stdin,
        }
        value = await calls[name](*arguments)
        if isinstance(value, Exit):
            del self._helpers[number]
        return value

    async def do_end_helper(self, number: int) -> None:
        if helper := self._helpers.pop(number, None):
            await self._keeper.with_watchdog(helper.kill())

    async def do_widen(self, number: int, access: AccessRequest) -> tuple[dict[str, str], Info]:
        self._grants[number] = ResolvedAccess()
        return await self._keeper.widen(self._grants[number], access), self._announce_info()

    async def do_narrow(self, number: int) -> Info:
        if grant := self._grants.pop(number, None):
            await self._keeper.narrow(grant)
        return self._announce_info()

    async def do_begin_cell(self, number: int, *arguments: Any) -> None:
        self._cells[number] = await self._keeper.interpreter.begin(*arguments)

    async def do_next_of_cell(self, number: int) -> dict[str, Any]:
        news = await self._keeper.interpreter.next(self._cells[number])
        if "cell" in news:
            self._cells.pop(number, None)
        return news

    async def do_cancel_cell(self, number: int) -> None:
        if number in self._cells:
            await self._keeper.interpreter.cancel(self._cells.pop(number))

    async def do_snapshot(self, snapshot_id: str, name: str | None) -> dict[str, Any]:
        return await uncancelled(self._keeper.snapshot(snapshot_id, name))

    async def do_rollback(self, record: dict[str, Any]) -> None:
        await uncancelled(self._keeper.rollback(record))

    async def do_origin(self, number: int, count: int, access: AccessRequest | None) -> Origin:
        self._origins[number] = held = contextlib.AsyncExitStack()

        async def hold() -> Origin:
            origin = await held.enter_async_context(self._keeper.origin(count, access))
            held.callback(background(self._release_at_the_end(number)).cancel)
            return origin

        return await uncancelled(hold())

    async def do_release(self, number: int) -> None:
        if held := self._origins.pop(number, None):
            await uncancelled(held.aclose())

    async def _release_at_the_end(self, number: int) -> None:
        """A client that is suspended, as by Ctrl-Z, must not keep the box from being removed or expiring."""
        with self._keeper.waking(ending := asyncio.Event()):
            if not self._keeper.closed:
                await ending.wait()
        await asyncio.sleep(_TIME_TO_FORK)
        await self.do_release(number)

    def _announce_info(self) -> Info:
        """News is heeded in order. An answer may be read after later news."""
        self.announce("info", info := self._keeper.info)
        return info

    async def _report_policy(self) -> None:
        self._keeper.on_policy_change.append(changed := asyncio.Event())
        try:
            while await changed.wait():
                changed.clear()
                self._announce_info()
        finally:
            self._keeper.on_policy_change.remove(changed)

    async def _report_end(self) -> None:
        await self._keeper.freed.wait()
        try:
            self._keeper.check()
        except SandlotError as error:
            self.announce("ended", str(error))
