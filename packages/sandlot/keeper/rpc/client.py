"""A handle's way to a keeper in another process."""

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import os
import re
import socket
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ...base.errors import NotFound, SandboxGone, SandlotError, Unsupported
from ...base.loop import in_thread, soon
from ...base.retry import retry
from ...boxes.interface import Command, Running
from ...model.info import Info
from ...model.spec import Spec, store_spec
from ...network.access import AccessRequest, ResolvedAccess
from ...network.secret import Secret
from ...providers import discovery
from ...state import box_records
from ..interface import Keeper, Origin
from ..local import stopped
from . import server
from .client_job import RemoteCells, RemoteHelper, RemoteJob
from .other_version import stop_keeper
from .protocol import VERSION, Caller, Lost

T = TypeVar("T")

# How long a keeper may be neither reachable nor dead, as it is while it ends.
_LIMBO = 40.0
_BETWEEN_TRIES = 0.02


class RemoteKeeper(Keeper):
    def __init__(self) -> None:
        super().__init__()
        self.interpreter = RemoteCells(self)
        self.new_number = itertools.count(1).__next__
        self._caller: Caller | None = None
        self._about: dict[str, Any] = {}
        self._grants: dict[ResolvedAccess, int] = {}

    @property
    def info(self) -> Info:
        info: Info = self._about["info"]
        return info

    @property
    def shared_folder(self) -> tuple[Path, str] | None:
        folder: tuple[Path, str] | None = self._about["shared_folder"]
        return folder

    async def attach(
        self, key: object, secrets: Sequence[Secret], revive: Callable[[box_records.Record], Awaitable[None]]
    ) -> None:
        # Weakly, so that a handle which is dropped without `close` lets go of its connection.
        on_news = weakref.WeakMethod(self._on_news)
        async for record in _tries(key):
            if not box_records.is_running(record):
                await revive(record)
            elif caller := await _greet(record, lambda *news: (heed := on_news()) and heed(*news), secrets):
                try:
                    self._about = about = await caller.call("enter", list(secrets))
                except BaseException as error:
                    caller.hang_up("it was not entered")
                    if isinstance(error, SandboxGone):
                        continue
                    raise
                self.id, self.workdir = about["id"], about["workdir"]
                self.name, self.labels, self._caller = about["name"], about["labels"], caller
                weakref.finalize(self, _hang_up, caller, self._pid).atexit = False
                await self.transfers.persist()
                return

    async def call(self, name: str, *arguments: object) -> Any:
        self.check()
        assert self._caller is not None
        try:
            return await self._caller.call(name, *arguments)
        except Lost as error:
            self._on_news("lost", str(error))
            raise SandboxGone(self._obituary) from None

    def tell(self, name: str, *arguments: object) -> None:
        if self._caller is not None and self._pid == os.getpid():
            self._caller.tell(name, *arguments)

    def event(self, kind: str, **detail: object) -> None:
        self.tell("event", kind, detail)

    def job(self, command: Command, max_output: int) -> RemoteJob:
        return RemoteJob(self, command, max_output)

    async def start(self, command: Command, *, confirm: bool) -> Running:
        await self.call("start_helper", number := self.new_number(), command)
        return RemoteHelper(self, number)

    async def with_watchdog(self, work: Awaitable[T]) -> T:
        return await work

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, most: int
    ) -> tuple[dict[str, Any], bytes]:
        outcome, payload = await self.call("file_call", op, arguments, data, most)
        return outcome, payload

    async def widen(self, grant: ResolvedAccess, access: AccessRequest | None = None) -> dict[str, str]:
        self._grants[grant] = number = self.new_number()
        env, _ = await self.call("widen", number, access)
        return dict(env)

    async def narrow(self, grant: ResolvedAccess) -> None:
        if (number := self._grants.pop(grant, None)) and self._pid == os.getpid():
            # A keeper takes back the grants of a client that it has lost.
            with contextlib.suppress(SandboxGone):
                await self.call("narrow", number)

    async def share(self, source: Path) -> str:
        return str(await self.call("share", source))

    async def expose(self, port: int, public: bool) -> str:
        return str(await self.call("expose", port, public))

    async def settle(self) -> None:
        with contextlib.suppress(SandboxGone):
            await self.call("settle")

    async def snapshot(self, snapshot_id: str, name: str | None) -> dict[str, Any]:
        return dict(await self.call("snapshot", snapshot_id, name))

    async def rollback(self, record: dict[str, Any]) -> None:
        await self.call("rollback", record)

    @contextlib.asynccontextmanager
    async def origin(self, count: int, access: AccessRequest | None) -> AsyncIterator[Origin]:
        number = self.new_number()
        try:
            yield await self.call("origin", number, count, access)
        finally:
            with contextlib.suppress(SandboxGone):
                await self.call("release", number)

    async def extend(self, ttl: float | None, sliding: bool) -> None:
        await self.call("extend", ttl, sliding)

    async def stop(self, if_unused: bool) -> None:
        await self.call("stop", if_unused)
        self._let_go(stopped(self.id, "it was told to"))

    async def close(self) -> None:
        if self._pid == os.getpid():
            self._let_go(f"This handle on {self.id} has been closed. Attach to the box again.")

    async def destroy(self) -> None:
        if self.id and self._pid == os.getpid():
            with contextlib.suppress(NotFound):
                await remove(self.id)
            self._let_go(f"The box {self.id} is gone: it was closed. Create a new one.")

    def _let_go(self, obituary: str) -> None:
        self._obituary = self._obituary or obituary
        self.transfers.detach()
        if self._caller is not None:
            self._caller.hang_up("it was closed")

    def _on_news(self, name: str, value: Any) -> None:
        if self._caller is None or self._obituary:
            return
        if name == "info":
            self._about["info"] = value
        elif name == "ended":
            self._obituary = value
            self._caller.part("it has ended")
        elif name == "lost" and self._about["keep"]:
            self._obituary = stopped(self.id, value)
        elif name == "lost":
            self._obituary = f"The box {self.id} is gone: {value}. Create a new one."


async def remove(key: object) -> None:
    """Destroy a box, running or stopped."""
    box_id = None
    try:
        async for record in _tries(key):
            box_id = record["id"]
            if await in_thread(lambda: box_records.forget_stopped(record["id"])):  # noqa: B023
                await in_thread(lambda: box_records.clear(box_records.leftovers()))
                await _remove_stopped(record)
            elif caller := await _greet(record, lambda *_: None, None):
                try:
                    await caller.call("destroy")
                except Lost:
                    continue
                finally:
                    caller.hang_up("it was destroyed")
    except NotFound:
        if box_id is None:
            raise


async def _remove_stopped(record: box_records.Record) -> None:
    """Delete what its provider has of a box. Another box's leftovers can't make this fail."""
    provider = discovery.load(record["provider"])
    await retry(lambda: provider.remove(record["id"]))
    try:
        await provider.sweep()
        await provider.collect()
    except SandlotError as error:
        logging.getLogger("sandlot").warning("%s", error)


async def _tries(key: object) -> AsyncIterator[box_records.Record]:
    """The box's record as it is now, again and again. It raises `NotFound` once there is none."""
    try:
        record = await in_thread(lambda: box_records.look_up(key))
    except NotFound:
        if not await _note_from_provider(str(key).strip()):
            raise
        record = await in_thread(lambda: box_records.look_up(key))
    for tries in itertools.count():
        yield record
        if tries * _BETWEEN_TRIES > _LIMBO:
            raise Unsupported(
                f"The keeper of {record['id']}, process {record['pid']}, takes no calls from here. "
                "It must be in the same PID namespace, and SANDLOT_HOME on a local disk."
            )
        await asyncio.sleep(_BETWEEN_TRIES * bool(tries))
        record = await in_thread(lambda: box_records.look_up(record["id"]))  # noqa: B023


async def _note_from_provider(box_id: str) -> bool:
    """A box that another machine made gets a record here, as a kept box that has no keeper."""
    name = box_id.rpartition("-")[0]
    if not re.fullmatch(r"\w+-[0-9a-f]{12}", box_id) or name not in discovery.installed():
        return False
    for found in await discovery.load(name).list({}) or ():
        if found.id == box_id and not (found.keep and (found.expires or math.inf) <= time.time()):
            record: box_records.Record = {
                "id": box_id,
                "name": None,
                "provider": name,
                "labels": dict(found.labels),
                "secrets": {},
            }
            record |= {
                "keep": True,
                "created": found.created,
                "expires": found.expires if found.keep else None,
            }
            record |= {"keeper": "none", "pid": 0, "spec": store_spec(Spec()), "access": None}
            await in_thread(functools.partial(box_records.add_unless_there, record))
            return True
    return False


async def _greet(
    record: box_records.Record, on_news: Callable[[str, Any], None], secrets: Sequence[Secret] | None
) -> Caller | None:
    """None if the keeper is not there just now. One of another version is stopped: see `stop_keeper`."""
    own = socket.socket(server.require_sockets())
    own.setblocking(False)
    try:
        with server.address(box_records.keeper_folder(record)) as path:
            own.connect(path)
    except (FileNotFoundError, ConnectionError, BlockingIOError):
        own.close()
        return None
    except OSError as error:
        own.close()
        raise SandlotError(f"The keeper of {record['id']} could not be reached: {error}.") from None
    caller, known = await Caller.over(own, on_news), False
    try:
        known = await caller.call("hello", VERSION, record["id"])
    except Lost as error:
        if "suspended" in str(error):
            raise SandlotError(
                f"The keeper of {record['id']}, process {record['pid']}, does not answer. Resume or end it."
            ) from None
    except Unsupported:
        caller.hang_up("it is of another version")
        await stop_keeper(record, secrets)
    finally:
        if not known:
            caller.hang_up("it was not there")
    return caller if known else None


def _hang_up(caller: Caller, pid: int) -> None:
    if pid == os.getpid():
        soon(lambda: caller.hang_up("its handle was dropped"))
