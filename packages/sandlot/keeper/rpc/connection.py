"""The keeper's end of one client's connection: the table of calls, and what that client has under way."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, cast

from ...audit import activity
from ...base.errors import SandboxGone, Unsupported
from ...base.loop import background, shielded, uncancelled
from ...boxes.end_state import AtLimit
from ...boxes.interface import Command, Exit, Output, Running
from ...network import stored
from ...network.access import AccessRequest
from ...network.secret import Secret
from ..context import BoxContext
from ..interface import ForkSource, Keeper, ProcessHandle, SpawnOptions
from ..job import kill
from ..lifetime import Lifetime
from ..processes import ListedJob
from .protocol import VERSION, RpcServer

Handler = Callable[..., Coroutine[Any, Any, object]]

# How long a box that is ending waits for a client's forks to start.
_FORK_GRACE = 10.0


class ClientConnection(RpcServer):
    """Serves one client, for the box that its `hello` names."""

    _keeper: Keeper
    _context: BoxContext
    _lifetime: Lifetime

    def __init__(self, keepers: Mapping[Keeper, tuple[BoxContext, Lifetime]]) -> None:
        self.handlers = {"hello": self._hello}
        self._keepers = keepers
        self._jobs: dict[str, ProcessHandle] = {}
        self._runs: set[str] = set()
        """The jobs that are a `run` with live output, and not a `spawn`."""
        self._unkept: dict[str, Running] = {}
        """What was spawned with `keep=False`, until it is killed. Not the jobs, which hold its output."""
        self._unended: dict[object, str] = {}
        """The kind of each event that this client has begun in the audit, by its ref."""
        self._helpers: dict[str, Running] = {}
        self._grants: set[str] = set()
        self._cells: set[str] = set()
        self._fork_sources: dict[str, contextlib.AsyncExitStack] = {}
        self._on_disconnect = contextlib.ExitStack()

    def _box_handlers(self, keeper: Keeper) -> dict[str, Handler]:
        """The calls that follow `hello`. Their names are part of the protocol."""
        return {
            "attach": self._attach,
            "event": self._event,
            "within": self._within,
            "file_call": keeper.file_call,
            "share": keeper.share,
            "spec": keeper.spec,
            "expose": keeper.expose,
            "flush_audit": keeper.flush_audit,
            "snapshot": _uncancellable(keeper.snapshot),
            "rollback": _uncancellable(keeper.rollback),
            "extend": _uncancellable(keeper.extend),
            "stop": _uncancellable(keeper.stop),
            "destroy": _uncancellable(keeper.destroy),
            "grant": self._grant,
            "revoke": self._revoke,
            "allow": _uncancellable(keeper.network.allow),
            "disallow": _uncancellable(keeper.network.disallow),
            "refusals.watch": self._watch_refusals,
            "refusals.next": keeper.network.next_refusal,
            "refusals.answer": keeper.network.answer,
            "refusals.unwatch": keeper.network.unwatch,
            "fork.capture": self._capture_for_forks,
            "fork.release": self._release_fork_source,
            "run": lambda command, max_output, *rest: keeper.job(command, max_output).run(*rest),
            "job.start": self._start_job,
            "job.spawn": self._spawn_job,
            "job.list": keeper.processes,
            "job.follow": self._follow_job,
            "job.recent": lambda key: self._jobs[key].recent(),
            "job.read": self._read_job,
            "job.read_on": self._read_followed_job,
            "job.stop_reading": self._stop_reading_job,
            "job.result": lambda key: self._jobs[key].observe(),
            "job.wait": self._wait_for_job,
            "job.forget": self._forget_job,
            "job.kill": self._kill_job,
            "job.write": partial(self._call_job, "write"),
            "job.close_stdin": partial(self._call_job, "close_stdin"),
            "job.signal": partial(self._call_job, "signal"),
            "job.resize": partial(self._call_job, "resize"),
            "helper.start": self._start_helper,
            "helper.read": self._read_helper,
            "helper.write": lambda key, data: self._helpers[key].write(data),
            "helper.close_stdin": lambda key: self._helpers[key].close_stdin(),
            "helper.kill": self._kill_helper,
            "cell.begin": self._begin_cell,
            "cell.variables": keeper.interpreter.declare,
            "cell.write": keeper.interpreter.write,
            "cell.next": self._next_of_cell,
            "cell.cancel": self._cancel_cell,
        }

    async def serve(self, sock: socket.socket) -> None:
        try:
            await super().serve(sock)
        finally:
            self._on_disconnect.close()
            for ref, kind in self._unended.items():
                ending = {"ok": False, "reason": "cancelled"} if kind == "tool" else {}
                self._keeper.event(kind, of=ref, error="its caller ended", **ending)
            # Spawned processes keep running. Everything else was for this client alone.
            for table, drop in (
                (self._grants, self._revoke),
                (self._fork_sources, self._release_fork_source),
                (self._unkept, self._kill_job),
                (self._jobs, self._forget_job),
                (self._helpers, self._kill_helper),
                (self._cells, self._cancel_cell),
            ):
                for key in list(table):
                    background(drop(key))

    async def dispatch(self, name: str, arguments: list[Any]) -> object:
        try:
            return await super().dispatch(name, arguments)
        except SandboxGone:
            # The keeper learns of it a moment later, and knows whether the files are kept.
            await asyncio.sleep(0.01)
            self._keeper.check()
            raise

    async def _hello(self, version: int, box_id: str) -> bool:
        if version != VERSION:
            raise Unsupported(f"The keeper of {box_id} is from another version of sandlot. Use that one.")
        for keeper, parts in self._keepers.items():
            if keeper.id == box_id:
                self._keeper = keeper
                self._context, self._lifetime = parts
                self.handlers |= self._box_handlers(keeper)
                return True
        return False

    async def _attach(self, secrets: list[Secret]) -> dict[str, object]:
        keeper, context = self._keeper, self._context
        await context.opened.wait()
        keeper.check()
        self._on_disconnect.enter_context(self._lifetime.in_use())
        stored.rotate_secrets(context.access, secrets, context.box.info.secrets)
        await keeper.transfers.persist()
        context.policy_listeners.append(self._report_policy)
        self._on_disconnect.callback(context.policy_listeners.remove, self._report_policy)
        self._on_disconnect.callback(background(self._report_end()).cancel)
        identity = {"id": keeper.id, "workdir": keeper.workdir, "name": keeper.name, "labels": keeper.labels}
        state = {"info": keeper.info, "shared_folder": keeper.shared_folder, "keep": context.spec.keep}
        return {**identity, **state}

    async def _within(self, kind: str, label: str, name: str, *arguments: object) -> object:
        with activity.within(activity.Activity(kind, label)):
            return await self.dispatch(name, list(arguments))

    async def _event(self, kind: str, detail: dict[str, object]) -> None:
        if "ref" in detail:
            self._unended[detail["ref"]] = kind
        self._unended.pop(detail.get("of"), None)
        self._keeper.event(kind, **detail)

    async def _grant(self, key: str, request: AccessRequest) -> dict[str, str]:
        self._grants.add(key)
        return await self._keeper.grant(key, request)

    async def _revoke(self, key: str) -> None:
        self._grants.discard(key)
        await self._keeper.revoke(key)

    async def _watch_refusals(self, key: str, timeout: float) -> None:
        self._on_disconnect.callback(lambda: background(self._keeper.network.unwatch(key)))
        await self._keeper.network.watch(key, timeout)

    async def _capture_for_forks(self, key: str, count: int, network: AccessRequest | None) -> ForkSource:
        self._fork_sources[key] = stack = contextlib.AsyncExitStack()

        async def capture() -> ForkSource:
            source = await stack.enter_async_context(self._keeper.fork_source(count, network))
            stack.callback(background(self._release_after_end(key)).cancel)
            return source

        return await uncancelled(capture())

    async def _release_fork_source(self, key: str) -> None:
        if stack := self._fork_sources.pop(key, None):
            await uncancelled(stack.aclose())

    async def _release_after_end(self, key: str) -> None:
        """Release a fork source once the box is ending, so that a suspended client can't block that."""
        await self._context.end_state.wait()
        await asyncio.sleep(_FORK_GRACE)
        await self._release_fork_source(key)

    async def _start_job(
        self, key: str, command: Command, max_output: int | None, timeout: float | None, stdin: bytes | None
    ) -> None:
        self._runs.add(key)
        await self._add_job(key, command, max_output).start(timeout, stdin)

    async def _spawn_job(
        self,
        key: str,
        command: Command,
        max_output: int | None,
        timeout: float | None,
        fields: dict[str, Any],
    ) -> None:
        job, options = self._add_job(key, command, max_output), SpawnOptions(**fields)
        try:
            await job.spawn(timeout, options)
        finally:
            if job.running and not options.keep:
                self._unkept[key] = job.running

    def _add_job(self, key: str, command: Command, max_output: int | None) -> ListedJob:
        self._jobs[key] = job = cast(ListedJob, self._keeper.job(command, max_output))
        job.id = key
        return job

    async def _follow_job(self, key: str, process_id: str, tail: int | None) -> tuple[object, ...]:
        self._jobs[key] = job = await self._keeper.process(process_id, tail)
        return job.id, job.result, job.skipped

    async def _call_job(self, method: str, key: str, *arguments: object) -> None:
        if job := self._jobs.get(key):
            await getattr(job, method)(*arguments)

    async def _kill_job(self, key: str) -> None:
        if job := self._jobs.get(key):
            await job.kill()
        elif running := self._unkept.get(key):
            await kill(self._context, running)
        self._unkept.pop(key, None)

    async def _read_job(self, key: str, reader: int | None) -> tuple[list[Output], tuple[str, ...]]:
        job = self._jobs[key]
        job.reader = reader
        await job.wait_for_output()
        return [job.unread.popleft() for _ in range(len(job.unread))], job.refusals

    async def _read_followed_job(self, key: str, reader: int | None) -> tuple[object, ...]:
        job = self._jobs[key]
        return *await self._read_job(key, reader), job.skipped

    async def _stop_reading_job(self, key: str) -> None:
        self._jobs[key].stop_reading()

    async def _wait_for_job(self, key: str, timeout: float | None, waiter: int) -> None:
        job = self._jobs[key]
        waiting = job.wait(timeout, waiter)
        # A client that exits while it waits leaves the process running. A follower's wait does so by itself.
        await (shielded(background(waiting)) if isinstance(job, ListedJob) else waiting)

    async def _forget_job(self, key: str) -> None:
        """Kill a `run`. Let a `spawn` continue, without blocking on output that nobody will read."""
        job = self._jobs.pop(key, None)
        if job:
            job.release()
            if job.result is None and key in self._runs:
                background(job.abandon())
        self._runs.discard(key)

    async def _start_helper(self, key: str, command: Command) -> None:
        self._helpers[key] = await self._keeper.start(command, confirm=False)

    async def _read_helper(self, key: str) -> Output | Exit:
        event = await self._helpers[key].read()
        if isinstance(event, Exit):
            del self._helpers[key]
        return event

    async def _kill_helper(self, key: str) -> None:
        if helper := self._helpers.pop(key, None):
            await self._keeper.with_watchdog(helper.kill())

    async def _begin_cell(self, key: str, *arguments: Any) -> None:
        self._cells.add(key)
        await self._keeper.interpreter.begin(key, *arguments)

    async def _next_of_cell(self, key: str) -> dict[str, Any]:
        step = await self._keeper.interpreter.next(key)
        if "cell" in step:
            self._cells.discard(key)
        return step

    async def _cancel_cell(self, key: str) -> None:
        self._cells.discard(key)
        await self._keeper.interpreter.cancel(key)

    def _report_policy(self) -> None:
        # A notification, and not part of a grant's reply, which the client may read after a later change.
        self.notify("info", self._keeper.info)

    async def _report_end(self) -> None:
        await self._context.freed.wait()
        end = self._context.end_state
        self.notify("at limit" if isinstance(end.reason, AtLimit) else "ended", end.message)


def _uncancellable(handler: Handler) -> Handler:
    return lambda *arguments: uncancelled(handler(*arguments))
