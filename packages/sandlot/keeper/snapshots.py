"""Snapshots, rollbacks and the capture that forks start from."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from ..base.errors import InvalidArgument, SandlotError
from ..base.loop import in_thread, on_loop, run_sync
from ..network.access import AccessRequest, ResolvedAccess
from ..providers import discovery
from ..state import snapshot_records
from ..state.snapshot_records import Record
from ..transfer.transfers import Transfers
from .context import BoxContext
from .interface import ForkSource


class SnapshotManager:
    """Takes and restores a box's snapshots, one at a time. Don't cancel a call: the box may stay paused."""

    def __init__(self, context: BoxContext, transfers: Transfers) -> None:
        self.shared: list[Path] = []
        """The host paths that were shared with the box, and so are with its forks."""
        self._context = context
        self._transfers = transfers

    async def snapshot(self, snapshot_id: str, name: str | None, *, restart: bool = False) -> Record:
        """Save the box's files. With `restart`, it then continues from them without its processes."""
        box = self._context.box
        await in_thread(lambda: snapshot_records.check_name(name))
        async with self._captured() as state:
            await box.make_durable(state)
            record = await self._transfers.store(
                snapshot_id, lambda: snapshot_records.save(snapshot_id, name, box.info.provider, state)
            )
            self._context.event("snapshot", id=snapshot_id, name=name)
            if restart:
                await box.restore(state)
        if restart:
            await self._update_stores()
        return record

    async def rollback(self, record: Record) -> None:
        box = self._context.box
        self.require_support()
        if record["provider"] != box.info.provider:
            raise InvalidArgument(f"That snapshot is of a {record['provider']} box, and this is not one.")
        if _settings(record["state"].get("built")) != _settings(self._context.spec.built):
            raise InvalidArgument(
                "That snapshot is of another build, whose variables, user or working folder are not this "
                "box's. Start a new box from it, with snapshot=."
            )
        async with self._exclusive():
            await self._transfers.roll_back(record["id"], lambda: box.restore(record["state"]))
            self._context.event("rollback", id=record["id"])
        await self._update_stores()

    @contextlib.asynccontextmanager
    async def fork_source(self, count: int, network: AccessRequest | None) -> AsyncIterator[ForkSource]:
        context, access = self._context, self._context.access
        self.require_support()
        if network is not None:
            access = await (access or ResolvedAccess()).narrowed(network)
        async with self._captured() as state:
            context.event("fork", count=count)
            spec = dataclasses.replace(context.spec, snapshot=state)
            yield ForkSource(context.box.info.provider, spec, access, list(self.shared))

    async def _update_stores(self) -> None:
        # The files may trust another box's authority, or have a new JDK.
        if self._context.egress:
            await self._context.egress.update_stores()

    def require_support(self) -> None:
        why = self._context.box.why_no_snapshots or 'Use "bubblewrap".'
        self._context.require(
            "snapshots", f"has no snapshots, which fork, packages and setup need too. {why}"
        )

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        async with self._transfers.paused(), self._context.snapshot_lock:
            self._context.check()
            await self._context.audit.flush()
            try:
                yield
            except OSError as error:
                raise SandlotError(f"The box's files could not be saved or started from: {error}.") from None
            finally:
                self._context.audit.schedule_scan()

    @contextlib.asynccontextmanager
    async def _captured(self) -> AsyncIterator[dict[str, Any]]:
        self.require_support()
        async with self._exclusive():
            try:
                state, built = await self._context.box.capture(), self._context.spec.built
                # A box that starts from it gets the build's settings, as it would an image's.
                yield {**state, "built": built} if built else state
            finally:
                await self._context.box.release()


def _settings(built: Mapping[str, Any] | None) -> list[object] | None:
    """What a build gives to the commands in a box."""
    return [built[key] for key in ("file", "env", "user", "workdir")] if built else None


def delete_snapshot(provider_name: str, snapshot_id: str) -> None:
    """Delete a snapshot, if it still exists. This blocks, so never call it on the I/O thread."""
    provider = discovery.load(provider_name)
    for record in snapshot_records.records():
        if record["id"] == snapshot_id:
            run_sync(on_loop(provider.delete_snapshot(record["state"]), cancellable=False))
    snapshot_records.forget(snapshot_id)
    run_sync(on_loop(provider.collect(), cancellable=False))
