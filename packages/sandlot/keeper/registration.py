"""A keeper's hold on its box's record, by which other processes find it."""

from __future__ import annotations

import asyncio
import os
import time
from typing import TYPE_CHECKING

from ..base.errors import Unsupported
from ..base.loop import in_thread
from ..model.spec import store_spec
from ..network import stored
from ..state import box_records
from .rpc.server import Desk

if TYPE_CHECKING:
    from .local import LocalKeeper


class Tenancy:
    def __init__(self, keeper: LocalKeeper) -> None:
        self.desk = Desk.seat(keeper)
        self.record: box_records.Record | None = None
        self._keeper = keeper
        self._writing = asyncio.Lock()

    @property
    def kept(self) -> bool:
        return bool(self.record and self.record["keep"])

    async def claim(self) -> None:
        """Until `confirm`, even a box that is to be kept goes with its keeper."""
        keeper = self._keeper
        if keeper.spec.keep and self.desk.fault:
            raise Unsupported(
                f"A kept box needs a socket in SANDLOT_HOME: {self.desk.fault}. Move that to a local disk."
            )
        self.record = record = {
            "id": keeper.id,
            "name": keeper.name,
            "provider": keeper.info.provider,
            "labels": dict(keeper.labels),
            "secrets": stored.hosts_of_secrets(keeper.grant),
            "keep": False,
            "created": time.time(),
            "expires": None,
            "keeper": self.desk.name,
            "pid": os.getpid(),
        }
        if keeper.name is None:
            box_records.add(record)
        else:
            await in_thread(lambda: box_records.add(record))

    async def take_over(self, box_id: str) -> box_records.Record | None:
        """None if another process was first."""
        self.record = await in_thread(lambda: box_records.take_over(box_id, self.desk.name))
        return self.record

    async def confirm(self) -> None:
        assert self.record is not None
        spec, grant, record = self._keeper.spec, self._keeper.grant, dict(self.record)
        if spec.ttl:
            record["created"] = now = time.time()
            record["expires"] = now + spec.ttl
        if spec.keep:
            record.update(keep=True, spec=store_spec(spec), access=grant and stored.store(grant))
        if record != self.record:
            self.record = record
            await in_thread(lambda: box_records.save(record))

    async def update(self, **changes: object) -> None:
        """Change the record of a box that has not ended."""
        async with self._writing:
            self._keeper.check()
            assert self.record is not None
            record = self.record | changes
            await in_thread(lambda: box_records.save(record))
            self.record = record

    async def settle(self) -> None:
        """Wait for an `update`, which would otherwise bring back a record that has been given up."""
        async with self._writing:
            pass

    async def forget(self) -> None:
        await self.settle()
        if self.record is not None:
            # Where it was made: tests, for one, change SANDLOT_HOME as they go.
            box_id, home = self.record["id"], self.desk.home
            if (home / "baselines" / box_id).exists():
                await in_thread(lambda: box_records.forget(box_id, home))
            else:
                box_records.forget(box_id, home)

    def leave(self) -> None:
        self.desk.leave(self._keeper)
