"""`Snapshot`: a box's files, saved at one moment."""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ..base.errors import InvalidArgument
from ..base.loop import on_loop, run_sync
from ..base.sizes import parse_size
from ..keeper.snapshots import delete_snapshot
from ..model import arguments
from ..model.spec import unknown
from ..providers import discovery
from ..state import snapshot_records
from ..state.snapshot_records import Record

MAX_SIZE = "20GiB"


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

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        provider: str | None = None,
        options: Mapping[str, object] | None = None,
        max_size: int | str = MAX_SIZE,
    ) -> Snapshot:
        """Store the snapshot that `export` wrote to a file, under a new id. The file is treated as untrusted.

        Args:
            path: The archive.
            name: A name for the snapshot.
            provider: Whose boxes will start from it. The default is chosen as in `Sandbox.create`.
            options: That provider's options, such as the `host` of a container engine.
            max_size: The most that its files may take once they are unpacked.

        Raises:
            InvalidArgument: The file is missing, damaged or no snapshot.
            Unsupported: The provider can't make the same box from it on this machine.
            TooLarge: It is over `max_size`, or has over a million files.
            Conflict: The name is taken.
        """
        return run_sync(cls.aload(path, name=name, provider=provider, options=options, max_size=max_size))

    @classmethod
    async def aload(
        cls,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        provider: str | None = None,
        options: Mapping[str, object] | None = None,
        max_size: int | str = MAX_SIZE,
    ) -> Snapshot:
        """`load`, for async code."""
        from ..keeper import exports

        if not isinstance(options, Mapping | None):
            raise InvalidArgument(f"options must be a mapping, not {type(options).__name__}.")
        limit = float("inf") if max_size == "unlimited" else parse_size("max_size", max_size)
        source, providers = _absolute(path), discovery.choose(provider)
        return from_record(await on_loop(exports.load(source, name, providers, options or {}, limit)))

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the snapshot to a tar file that `load` takes, on any machine, and return its absolute path.

        If its box had an image, the file is also an OCI image. It appears whole, or not at all.

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that is there. If not, that raises `Conflict`.
        """
        return run_sync(self.aexport(path, overwrite=overwrite))

    async def aexport(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """`export`, for async code."""
        from ..keeper import exports

        target, overwrite = _absolute(path), arguments.flag("overwrite", overwrite)
        await on_loop(exports.export(look_up(self), target, overwrite=overwrite))
        return target

    def delete(self) -> None:
        """Delete the snapshot. Boxes and snapshots made from it are not affected. Safe to call twice."""
        delete_snapshot(self.provider, self.id)


def _absolute(path: object) -> Path:
    return Path(os.path.expanduser(arguments.path("path", path))).absolute()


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
