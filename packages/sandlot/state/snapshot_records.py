"""The records of snapshots: one JSON file each. The provider stores the snapshot's files."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypedDict

from ..base.errors import Conflict, Unsupported
from ..model import arguments
from . import locks
from .files import load_record, remove_tree, save_json
from .home import state_folder, state_home

FORMAT = 1
BASELINES = "snapshot-baselines"
_ID = re.compile(r"[a-z]+-[0-9a-f]{12,64}")


class Record(TypedDict):
    """A snapshot's record. `state` is what its provider's `capture` returned."""

    id: str
    name: str | None
    provider: str
    created: str
    state: dict[str, Any]


def check_name(name: object) -> None:
    if name is None:
        return
    arguments.title("name", name)
    if any(name in (record["name"], record["id"]) for record in records()):
        raise Conflict(f"There is a snapshot named {name!r} already. Delete it, or choose another name.")


def save(snapshot_id: str, name: str | None, provider: str, state: Mapping[str, Any]) -> Record:
    created = datetime.now(UTC).isoformat()
    return write(Record(id=snapshot_id, name=name, provider=provider, created=created, state=dict(state)))


def write(record: Record) -> Record:
    with locks.locked("snapshots") as folder:
        check_name(record["name"])
        save_json(folder / f"{record['id']}.json", {"format": FORMAT, **record}, draft="draft")
    return record


def baselines_of(snapshot_id: str) -> Path:
    """Return the folder for a snapshot's baselines. Their writer holds `BASELINES` locked, shared."""
    return state_home() / BASELINES / snapshot_id


def clear_draft() -> None:
    """Delete what a writer that was killed has left: a record's draft, and baselines without a record."""
    with locks.locked("snapshots") as folder:
        (folder / "draft").unlink(missing_ok=True)
    parent = state_home() / BASELINES
    if (lock := locks.take(parent)) is not None:
        try:
            for baselines in parent.iterdir():
                if not (folder / f"{baselines.name}.json").exists():
                    remove_tree(baselines)
        finally:
            locks.release(lock)


def find(id_or_name: str) -> Record | None:
    return find_by_id(id_or_name) or next((each for each in records() if each["name"] == id_or_name), None)


def find_by_id(snapshot_id: str) -> Record | None:
    path = state_folder("snapshots") / f"{snapshot_id}.json"
    if not _ID.fullmatch(snapshot_id) or not path.exists():
        return None
    if record := _read(path):
        return record
    raise Unsupported(f"The snapshot {snapshot_id} is damaged, or was made by a later sandlot. See {path}.")


def records() -> list[Record]:
    """Return the records that this version can read, oldest first."""
    return sorted(filter(None, _read_all()), key=lambda record: record["created"])


def states(provider: str) -> list[dict[str, Any]] | None:
    """Return the states that a provider must keep. None means all, since a record is unreadable."""
    found = _read_all()
    return None if None in found else [r["state"] for r in found if r and r["provider"] == provider]


def forget(snapshot_id: str) -> None:
    if _ID.fullmatch(snapshot_id):
        (state_folder("snapshots") / f"{snapshot_id}.json").unlink(missing_ok=True)
        if baselines_of(snapshot_id).exists():
            remove_tree(baselines_of(snapshot_id))


def _read_all() -> list[Record | None]:
    return [_read(path) for path in state_folder("snapshots").glob("*.json")]


def _read(path: Path) -> Record | None:
    record = load_record(path, Record, FORMAT)
    try:
        return record if record and datetime.fromisoformat(record["created"]) else None
    except ValueError:
        return None
