"""`Snapshot`: a box's files, saved at one moment."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from datetime import datetime

from ..base.errors import InvalidArgument
from ..keeper.snapshots import delete_snapshot
from ..model.spec import unknown
from ..state import snapshot_records
from ..state.snapshot_records import Record


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A box's saved files, from `box.snapshot()`. It lasts until you delete it.

    Pass it, or its id or name, to `box.rollback` or to `Sandbox.create(snapshot=...)`.
    """

    id: str
    name: str | None
    provider: str
    created: datetime

    @classmethod
    def list(cls) -> builtins.list[Snapshot]:
        """List all your snapshots, oldest first."""
        return [from_record(record) for record in snapshot_records.records()]

    @classmethod
    def get(cls, id_or_name: str) -> Snapshot:
        """Find a snapshot by `id_or_name`. An unknown one raises `InvalidArgument`."""
        return from_record(look_up(id_or_name))

    def delete(self) -> None:
        """Delete the snapshot. Boxes and snapshots made from it are not affected. Safe to call twice."""
        delete_snapshot(self.provider, self.id)


def from_record(record: Record) -> Snapshot:
    created = datetime.fromisoformat(record["created"])
    return Snapshot(id=record["id"], name=record["name"], provider=record["provider"], created=created)


def look_up(snapshot: object) -> Record:
    """Find the record for a `snapshot` argument: a `Snapshot`, an id or a name."""
    key = snapshot.id if isinstance(snapshot, Snapshot) else snapshot
    if not isinstance(key, str):
        raise InvalidArgument(f"snapshot must be a Snapshot, or its id or name, not {snapshot!r:.80}.")
    if record := snapshot_records.find(key):
        return record
    if isinstance(snapshot, Snapshot):
        raise InvalidArgument(f"The snapshot {snapshot.name or snapshot.id} has been deleted.")
    raise unknown("snapshot", key, [each["name"] or each["id"] for each in snapshot_records.records()[-20:]])
