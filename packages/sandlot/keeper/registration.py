"""A keeper's entry in the box records, by which other processes find its box."""

import asyncio
import os
import time
from pathlib import Path

from ..base.loop import in_thread
from ..model.spec import store_spec
from ..network import stored
from ..network.access import ResolvedAccess
from ..state import box_records
from ..state.home import state_home
from .context import BoxContext


class BoxRegistration:
    """Writes one box's record. `record` is set by `add` or `take_over`."""

    def __init__(self, context: BoxContext) -> None:
        self.record: box_records.Record
        self._context = context
        # Where the record was made, once it has been: tests, for one, change SANDLOT_HOME as they go.
        self._home: Path | None = None
        self._updating = asyncio.Lock()

    @property
    def kept(self) -> bool:
        return self._home is not None and self.record["keep"]

    async def add(self, server_name: str) -> None:
        """Write a new box's record. Until `confirm`, even a box that is to be kept ends with its keeper."""
        box, spec = self._context.box, self._context.spec
        self._home = state_home()
        record: box_records.Record = {
            "id": box.id,
            "name": spec.name,
            "provider": box.info.provider,
            "labels": dict(spec.labels),
            "secrets": stored.hosts_of_secrets(self._context.access),
            "keep": False,
            "created": time.time(),
            "expires": None,
            "keeper": server_name,
            "pid": os.getpid(),
        }
        if spec.fork_point is not None:
            record["fork_point"] = dict(spec.fork_point)
        self.record = record
        if spec.name is None:
            box_records.add(record)
        else:
            await in_thread(lambda: box_records.add(record))

    async def take_over(self, box_id: str, server_name: str) -> box_records.Record | None:
        """Become the keeper of a stopped box, and return its record. Returns None if it has a keeper."""
        record = await in_thread(lambda: box_records.take_over(box_id, server_name))
        if record:
            self.record, self._home = record, state_home()
        return record

    async def confirm(self) -> None:
        """Record the box's expiry and, if it is kept, what is needed to restart it."""
        spec, access, record = self._context.spec, self._context.access, self.record.copy()
        if spec.ttl:
            record["created"] = now = time.time()
            record["expires"] = now + spec.ttl
        if spec.keep:
            record |= {
                "keep": True,
                "spec": store_spec(spec),
                "access": stored.store(access) if access else None,
            }
        if record != self.record:
            self.record = record
            await in_thread(lambda: box_records.save(record))

    async def set_expiry(self, expires: float | None, sliding: float | None) -> None:
        """Change the expiry in the record of a box that has not ended."""
        async with self._updating:
            self._context.check()
            record = self.record | {"expires": expires, "sliding": sliding}
            await in_thread(lambda: box_records.save(record))
            self.record = record

    async def set_access(self, access: ResolvedAccess) -> None:
        """Change the access with which a kept box starts again."""
        async with self._updating:
            self._context.check()
            if self.kept:
                record = self.record | {"access": stored.store(access)}
                await in_thread(lambda: box_records.save(record))
                self.record = record

    async def wait_for_update(self) -> None:
        """Wait for a `set_expiry` under way, which could rewrite a record that has been given up."""
        async with self._updating:
            pass

    async def forget(self) -> None:
        await self.wait_for_update()
        if self._home is not None:
            box_id = self.record["id"]
            if (self._home / "baselines" / box_id).exists():
                await in_thread(lambda: box_records.forget(box_id, self._home))
            else:
                box_records.forget(box_id, self._home)
