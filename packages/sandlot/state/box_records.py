"""The records of boxes: one JSON file each, with the box's name and its keeper.

A record is written after its box is made, and deleted before it. So a box without one is a leftover.
"""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from ..base.errors import Conflict, InvalidArgument, NotFound, Unsupported
from ..model.spec import did_you_mean
from .files import load_record, remove_tree, save_json
from .home import state_folder, state_home
from .locks import is_locked, locked
from .owned_folder import OwnedFolder, unowned

FORMAT = 1
PROCESSES = "processes-1"
# Each has a folder for a box, which goes with the box's record.
_PER_BOX = ("baselines", PROCESSES)
_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,199}", re.ASCII)


class Record(TypedDict):
    """A box's record. docs/stored.md describes the keys."""

    id: str
    name: str | None
    provider: str
    labels: dict[str, str]
    secrets: dict[str, list[str]]
    keep: bool
    created: float | int
    expires: float | int | None
    keeper: str
    pid: int
    spec: NotRequired[dict[str, Any]]
    access: NotRequired[dict[str, Any] | None]
    sliding: NotRequired[float | None]
    fork_point: NotRequired[dict[str, Any]]


def baselines_of(box_id: str) -> Path:
    return state_home() / "baselines" / box_id


def processes_of(box_id: str) -> Path:
    return state_home() / PROCESSES / box_id


def keeper_folder(record: Record) -> Path:
    """The folder that the box's keeper holds locked for as long as it lives."""
    return state_folder("keepers") / record["keeper"]


def is_running(record: Record) -> bool:
    return is_locked(keeper_folder(record))


def has_record(box_id: str) -> bool:
    try:
        os.stat(state_home() / "records" / f"{box_id}.json")
    except OSError as error:
        # Any other error may pass, and must not cost a box.
        return not isinstance(error, FileNotFoundError)
    return True


def is_kept(box_id: str) -> bool:
    """Whether a record here says that the box is kept, and has time left."""
    record = _read(_path(box_id)) if _ID.fullmatch(box_id) else None
    return record is not None and _is_wanted(record)


def check_name(name: str | None) -> None:
    if name is not None and any(name in (record["name"], record["id"]) for record in records()):
        raise Conflict(f"There is a box named {name!r} already. Attach to it, or choose another name.")


def add(record: Record) -> None:
    if record["name"] is None:
        save(record)
        return
    with locked("records"):
        check_name(record["name"])
        save(record)


def add_unless_there(record: Record) -> None:
    with locked("records"):
        if not _path(record["id"]).exists():
            save(record)


def save(record: Record) -> None:
    """Replace a record. Only the box's keeper may call this."""
    save_json(_path(record["id"]), {"format": FORMAT, **record}, durable=record["keep"])


def take_over(box_id: str, keeper: str) -> Record | None:
    """Become the keeper of a stopped box, and return its record. Returns None if it has a keeper."""
    with locked("records"):
        record = look_up(box_id)
        if is_running(record):
            return None
        record |= {"keeper": keeper, "pid": os.getpid()}
        save(record)
    return record


def forget(box_id: str, home: Path | None = None) -> None:
    home = home or state_home()
    for parent in _PER_BOX:
        if (home / parent / box_id).exists():
            remove_tree(home / parent / box_id)
    (home / "records" / f"{box_id}.json").unlink(missing_ok=True)


def forget_stopped(box_id: str) -> bool:
    """Delete a stopped box's record. Returns False if it has a keeper, which must be asked."""
    with locked("records"):
        if (record := _read(_path(box_id))) and is_running(record):
            return False
        forget(box_id)
    return True


def look_up(key: object) -> Record:
    if not isinstance(key, str):
        raise InvalidArgument(f"id_or_name must be a box's id or name, not {key!r:.80}.")
    # One that was read from a file or a pipe ends in a newline.
    key = key.strip()
    if _ID.fullmatch(key) and _path(key).exists():
        path = _path(key)
        if (record := _read(path)) is None and path.exists():
            raise Unsupported(f"The box {key} is damaged, or was made by a later sandlot. See {path}.")
        if record and _exists(record):
            return record
    known = records()
    for record in known:
        if record["name"] == key:
            return record
    guess = did_you_mean(key, [record["name"] for record in known if record["name"]])
    raise NotFound(f"There is no box {key!r:.210}. It may have ended.{guess} `sandlot ls` lists the boxes.")


def records() -> list[Record]:
    """Return the records that this version can read, oldest first."""
    return sorted(unsorted(), key=lambda record: record["created"])


def unsorted() -> Iterator[Record]:
    """Yield the same records. Each is read only when it is needed."""
    return filter(_exists, _read_all())


def leftovers() -> list[OwnedFolder]:
    """Lock and return the folders that dead keepers left, for `clear`. Kept boxes are not included."""
    return [*unowned("keepers"), *unwanted("boxes")]


def unwanted(parent: str, prefix: str = "") -> list[OwnedFolder]:
    """Lock and return the unowned folders in `parent` that belong to no kept box."""
    found = []
    for folder in unowned(parent, prefix):
        path = _path(folder.id)
        record = _read(path)
        if _is_wanted(record) if record else path.exists():
            folder.release()
        else:
            found.append(folder)
    return found


def clear(folders: list[OwnedFolder]) -> list[str]:
    """Delete these folders and the records of ended boxes, and return the boxes' ids. This blocks."""
    ids = {folder.id for folder in folders if folder.path.parent.name == "boxes"}
    keepers = {folder.id for folder in folders} - ids
    try:
        for record in _read_all():
            orphan = record["id"] in ids or record["keeper"] in keepers or not is_running(record)
            if orphan and not _is_wanted(record):
                forget(record["id"])
                ids.add(record["id"])
        for box_id in ids:
            _path(box_id).with_suffix(".json.draft").unlink(missing_ok=True)
        for path in (path for parent in _PER_BOX for path in (state_home() / parent).glob("*-*")):
            # A client that attached just as the box ended may have made it anew.
            if path.is_dir() and not has_record(path.name):
                remove_tree(path)
    finally:
        for folder in folders:
            folder.remove()
    return sorted(ids)


def _is_wanted(record: Record) -> bool:
    return record["keep"] and not _has_expired(record)


def _exists(record: Record) -> bool:
    return not _has_expired(record) and (record["keep"] or is_running(record))


def _has_expired(record: Record) -> bool:
    if record["expires"] is None or record["expires"] > time.time():
        return False
    # A keeper that is in use moves a sliding expiry on, but not while the machine sleeps.
    return not (record.get("sliding") and is_running(record))


def _path(box_id: str) -> Path:
    return state_folder("records") / f"{box_id}.json"


def _read_all() -> Iterator[Record]:
    return filter(None, map(_read, list(state_folder("records").glob("*.json"))))


def _read(path: Path) -> Record | None:
    record = load_record(path, Record, FORMAT)
    return record if record and record["id"] == path.stem else None
