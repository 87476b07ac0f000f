"""The notes on cached setups: what each depends on, and when it was last used. All of this blocks.

A setup's family is a hash of its arguments. Its snapshot's id is the family and a random suffix, since one
family has a snapshot for each state of the project's files. A note's modification time is its last use.
"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from ..state import snapshot_records
from ..state.files import load_record, save_json
from ..state.home import state_folder
from ..state.snapshot_records import Record
from .inputs import Inputs

FORMAT = 1
# The one before the latest is kept too, for those who switch between two branches.
_MAX_IN_FAMILY = 2
_MAX_IN_PROJECT = 6
_UNUSED_FOR = 30 * 86400
_SUFFIX_SIZE = 4
_PROJECT_SIZE = 16


class Note(TypedDict):
    """What one cached setup was made from."""

    requirements: dict[str, str]
    """The digest of each requirements file."""
    inputs: list[Inputs]


def new_id(family: str) -> str:
    return family + os.urandom(_SUFFIX_SIZE).hex()


def save(snapshot_id: str, project: str, note: Note) -> None:
    """Store a note. `project` is a hash of the paths that were pushed and read, or "" if there are none."""
    name = f"{snapshot_id}.{project[:_PROJECT_SIZE]}.json"
    save_json(_folder() / name, {"format": FORMAT, **note})


def of_family(family: str) -> Iterator[tuple[Record, Note]]:
    """Yield the cached setups of a family, the most recently used first."""
    for _, path in _by_use(f"{family}{'?' * 2 * _SUFFIX_SIZE}.*.json"):
        record, note = snapshot_records.find(_id_of(path)), load_record(path, Note, FORMAT)
        if record and note:
            yield record, note


def mark_used(snapshot_id: str) -> None:
    for path in _folder().glob(f"{snapshot_id}.*.json"):
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)


def superseded(provider: str) -> Iterator[str]:
    """Yield the ids of the provider's cached setups that should go. Notes without a snapshot are deleted."""
    providers = {record["id"]: record["provider"] for record in snapshot_records.records()}
    kept = Counter[str]()
    for used, path in _by_use("*.*.json"):
        snapshot_id, project, _ = path.name.split(".", 2)
        family = snapshot_id[: -2 * _SUFFIX_SIZE]
        if snapshot_id not in providers:
            # Its snapshot may have been saved since the records were read.
            if not (state_folder("snapshots") / f"{snapshot_id}.json").exists():
                path.unlink(missing_ok=True)
        elif providers[snapshot_id] == provider:
            too_many = kept[family] >= _MAX_IN_FAMILY or (project and kept[project] >= _MAX_IN_PROJECT)
            if too_many or used < time.time() - _UNUSED_FOR:
                yield snapshot_id
            else:
                kept.update((family, project))


def _folder() -> Path:
    return state_folder("setups")


def _id_of(path: Path) -> str:
    return path.name.partition(".")[0]


def _by_use(pattern: str) -> list[tuple[float, Path]]:
    found = []
    for path in _folder().glob(pattern):
        with contextlib.suppress(FileNotFoundError):
            found.append((path.stat().st_mtime, path))
    return sorted(found, reverse=True)
