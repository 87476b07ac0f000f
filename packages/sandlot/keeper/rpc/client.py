"""The stand-in for a keeper that is in another process."""

import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...audit import activity
from ...base.errors import NotFound, SandboxGone, SandlotError
from ...base.loop import in_thread, uncancelled
from ...base.retry import retry
from ...boxes.end_state import AtLimit
from ...boxes.interface import Command, Running
from ...model.info import Info
from ...network import stored
from ...network.access import AccessRequest
from ...network.secret import Secret
from ...providers import discovery
from ...state import box_records
from ..interface import CreateRequest, ForkSource, Keeper, new_key
from .client_job import RemoteFollower, RemoteHelper, RemoteInterpreter, RemoteJob, forward, when_dropped
from .client_network import RemoteNetwork
from .connect import connect, poll_record, start_daemon
from .protocol import ConnectionLost, RpcClient


class RemoteKeeper(Keeper):
    """Forwards a handle's calls to the process that owns the box. `ClientConnection` lists the calls."""

    file_call = forward("file_call")
    grant = forward("grant")
    share = forward("share")
    spec = forward("spec")
    expose = forward("expose")
    flush_audit = forward("flush_audit", ignore_gone=True)
    snapshot = forward("snapshot")
    rollback = forward("rollback")
    extend = forward("extend")
    processes = forward("job.list")

    def __init__(self) -> None:
        super().__init__()
        self.interpreter = RemoteInterpreter(self)
        self.unkept: set[str] = set()
        self.network = RemoteNetwork(self)
        self._client: RpcClient | None = None
        self._info: Info
        self._shared_folder: tuple[Path, str] | None = None
        self._is_kept = False

    @property
    def info(self) -> Info:
        return self._info

    @property
    def shared_folder(self) -> tuple[Path, str] | None:
        return self._shared_folder

    async def create(self, request: CreateRequest) -> None:
        names = [provider.name for provider in request.providers]
        secrets = [each.secret for each in request.access.user_secrets()] if request.access else []
        async with start_daemon(secrets) as daemon:
            try:
                fields = request.spec, request.access, request.recipe, request.pushes, request.baselines_of
                box_id, self.setup, self.pushed = await daemon.call("create", names, *fields)
                await self.attach(box_id, ())
            except BaseException:
                with contextlib.suppress(ConnectionLost):
                    await uncancelled(daemon.call("abort"))
                raise

    async def attach(self, id_or_name: object, secrets: Sequence[Secret]) -> None:
        """Connect to a box's keeper, and start one first if the box has stopped."""
        # Weak, so that a handle that is dropped without `close` releases its connection.
        method = weakref.WeakMethod(self._on_notification)

        def on_notification(name: str, value: object) -> None:
            if handler := method():
                handler(name, value)

        async for record in poll_record(id_or_name):
            if not box_records.is_running(record):
                await _revive(record, secrets)
            elif client := await connect(record, secrets, on_notification):
                try:
                    box = await client.call("attach", list(secrets))
                except BaseException as error:
                    client.disconnect("attaching to it failed")
                    if isinstance(error, SandboxGone):
                        continue
                    raise
                self.id, self.workdir, self.name = box["id"], box["workdir"], box["name"]
                self.labels, self._info, self._is_kept = box["labels"], box["info"], box["keep"]
                self._shared_folder, self._client = box["shared_folder"], client
                when_dropped(self, partial(client.disconnect, "its handle was dropped"))
                await self.transfers.persist()
                return

    async def call(self, name: str, *arguments: object) -> Any:
        self.check()
        assert self._client is not None
        if reason := activity.current():
            name, arguments = "within", (*reason, name, *arguments)
        try:
            return await self._client.call(name, *arguments)
        except ConnectionLost as error:
            self._on_notification("lost", str(error))
            raise SandboxGone(self.end_state.message) from None

    def notify(self, name: str, *arguments: object) -> None:
        if self._client is not None and not self._inherited:
            self._client.notify(name, *arguments)

    def event(self, kind: str, **detail: object) -> None:
        self.notify("event", kind, detail)

    def job(self, command: Command, max_output: int | None) -> RemoteJob:
        return RemoteJob(self, command, max_output)

    async def process(self, process_id: str, tail: int | None) -> RemoteFollower:
        follower = RemoteFollower(self)
        await follower.follow(process_id, tail)
        return follower

    async def start(self, command: Command, *, confirm: bool) -> Running:
        helper = RemoteHelper(self)
        await helper.call("helper.start", command)
        return helper

    async def revoke(self, key: str) -> None:
        if not self._inherited:
            # A keeper revokes the grants of a client that has disconnected.
            with contextlib.suppress(SandboxGone):
                await self.call("revoke", key)

    @contextlib.asynccontextmanager
    async def fork_source(self, count: int, network: AccessRequest | None) -> AsyncIterator[ForkSource]:
        key = new_key()
        try:
            yield await self.call("fork.capture", key, count, network)
        finally:
            with contextlib.suppress(SandboxGone):
                await self.call("fork.release", key)

    async def stop(self, if_unused: bool) -> None:
        await self.call("stop", if_unused)
        self.end_state.end(self.id, "it was told to", restartable=True)
        await self.close()

    async def close(self) -> None:
        if not self._inherited:
            # Disconnecting kills them too, but only a moment after this has returned.
            while self.unkept:
                with contextlib.suppress(SandlotError):
                    await self.call("job.kill", self.unkept.pop())
            message = f"This handle on {self.id} has been closed. Attach to the box again."
            self.end_state.end(self.id, "its handle was closed", message=message)
            self.transfers.detach()
            if self._client is not None:
                self._client.disconnect("it was closed")

    async def destroy(self) -> None:
        if self.id and not self._inherited:
            try:
                await remove(self.id)
            except NotFound:
                # The box may still run, if SANDLOT_HOME has changed since, as it does between tests.
                if self._client is not None and not self.closed:
                    with contextlib.suppress(ConnectionLost):
                        await self._client.call("destroy")
            self.end_state.end(self.id, "it was closed")
            await self.close()

    def _on_notification(self, name: str, value: Any) -> None:
        if self._client is None or self.closed:
            return
        if name == "info":
            self._info = value
        elif name in ("ended", "at limit"):
            reason = AtLimit("it reached a limit") if name == "at limit" else "it has ended"
            self.end_state.end(self.id, reason, message=value)
            self._client.disconnect_when_idle("it has ended")
        elif name == "lost":
            self.end_state.end(self.id, value, restartable=self._is_kept)


async def stop(id_or_name: object) -> None:
    """Stop a kept box, if it is running. This needs no secrets, even for a keeper of another version."""
    async for record in poll_record(id_or_name):
        if not box_records.is_running(record):
            return
        await _tell_keeper(record, "stop", False)


async def _tell_keeper(record: box_records.Record, name: str, *arguments: object) -> None:
    """Make a call that ends a box's keeper. It may have no effect, so the caller must look again."""
    if client := await connect(record, None):
        try:
            with contextlib.suppress(SandboxGone):
                await client.call(name, *arguments)
        finally:
            client.disconnect("it was told to end")


async def remove(id_or_name: object) -> None:
    """Destroy a box, running or stopped."""
    found = False
    try:
        async for record in poll_record(id_or_name):
            found = True
            if await in_thread(partial(box_records.forget_stopped, record["id"])):
                await _remove_stopped(record)
            else:
                await _tell_keeper(record, "destroy")
    except NotFound:
        if not found:
            raise


async def _remove_stopped(record: box_records.Record) -> None:
    """Delete a stopped box's files, here and at its provider. Other boxes' leftovers can't make it fail."""
    await in_thread(lambda: box_records.clear(box_records.leftovers()))
    provider = discovery.load(record["provider"])
    await retry(lambda: provider.remove(record["id"]))
    try:
        await provider.sweep()
        await provider.collect()
    except SandlotError as error:
        logging.getLogger("sandlot").warning("%s", error)


async def _revive(record: box_records.Record, secrets: Sequence[Secret]) -> None:
    if record["keep"]:
        stored.check_secrets(record["access"], secrets, complete=True)
        async with start_daemon(secrets) as daemon:
            await daemon.call("revive", record["id"], list(secrets))
