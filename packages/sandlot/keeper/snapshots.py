"""A keeper's snapshots, rollbacks and forks. One of them is under way at a time."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from ..base.errors import InvalidArgument, SandlotError
from ..base.loop import in_thread
from ..network.access import AccessRequest, ResolvedAccess
from ..state import snapshot_records
from ..state.snapshot_records import Record
from .interface import Origin

if TYPE_CHECKING:
    from .local import LocalKeeper


class History:
    """None of these may be cancelled: each leaves the box stopped or paused half way through."""

    def __init__(self, keeper: LocalKeeper) -> None:
        self.busy = asyncio.Lock()
        self._keeper = keeper

    async def snapshot(self, snapshot_id: str, name: str | None, *, alone: bool = False) -> Record:
        """With `alone`, the box then goes on from the snapshot without its processes."""
        keeper = self._keeper
        await in_thread(lambda: snapshot_records.check_name(name))
        async with self._captured() as state:
            await keeper.box.make_durable(state)
            record = await keeper.transfers.store(
                snapshot_id, lambda: snapshot_records.save(snapshot_id, name, keeper.info.provider, state)
            )
            keeper.event("snapshot", id=snapshot_id, name=name)
            if alone:
                await keeper.box.restore(state)
        return record

    async def rollback(self, record: Record) -> None:
        keeper = self._keeper
        self.require()
        if record["provider"] != keeper.info.provider:
            raise InvalidArgument(f"That snapshot is of a {record['provider']} box, and this is not one.")
        async with self._turn():
            await keeper.transfers.roll_back(record["id"], lambda: keeper.box.restore(record["state"]))
            keeper.event("rollback", id=record["id"])

    @contextlib.asynccontextmanager
    async def origin(self, count: int, access: AccessRequest | None) -> AsyncIterator[Origin]:
        keeper = self._keeper
        self.require()
        grant = keeper.grant if access is None else await (keeper.grant or ResolvedAccess()).narrowed(access)
        async with self._captured() as state:
            keeper.event("fork", count=count)
            spec = dataclasses.replace(keeper.spec, snapshot=state)
            yield Origin(keeper.info.provider, spec, grant, list(keeper.shared))

    def require(self) -> None:
        self._keeper.require(
            "snapshots", 'has no snapshots, which fork, packages and setup need too. Use "bubblewrap".'
        )

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._keeper.transfers.paused(), self.busy:
            self._keeper.check()
            await self._keeper.trail.flush()
            try:
                yield
            except OSError as error:
                raise SandlotError(f"The box's files could not be saved or started from: {error}.") from None
            finally:
                self._keeper.trail.schedule_scan()

    @contextlib.asynccontextmanager
    async def _captured(self) -> AsyncIterator[dict[str, Any]]:
        self.require()
        async with self._turn():
            try:
                yield await self._keeper.box.capture()
            finally:
                await self._keeper.box.release()
