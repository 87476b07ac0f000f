"""Deleting snapshots. E2B refuses while a sandbox that came from one runs, so each is noted until it goes."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import e2b

from sandlot import state_folder
from sandlot.providers import delete_each

from .sdk import Refused, call, defaults


def doom(name: str, *, after: float = 0, box_id: str | None = None) -> None:
    """Have `collect` delete it, once that many seconds have passed, or that box is abandoned."""
    _write(name, {"format": 1, "due": time.time() + after, "box": box_id})


def abandon(box_id: str) -> None:
    """Have `collect` delete any snapshot that this box's owner was making when it died."""
    for name, note in _notes().items():
        if note.get("box") == box_id:
            _write(name, {**note, "abandoned": True})


def spare(name: str) -> None:
    _path(name).unlink(missing_ok=True)


async def collect() -> None:
    notes, now = _notes(), time.time()

    async def delete(name: str) -> None:
        try:
            was_there = await call(lambda: e2b.AsyncSandbox.delete_snapshot(name, **defaults()))
        except Refused as refusal:
            # Either may say that it is in use.
            if refusal.status not in (400, 409):
                raise
            return
        # Until it is due, E2B may still be making it.
        if was_there or notes[name]["due"] <= now:
            spare(name)

    unwanted = [name for name, note in notes.items() if note["due"] <= now or note.get("abandoned")]
    await delete_each(unwanted, delete, "snapshots")


def _notes() -> dict[str, dict[str, Any]]:
    found = {}
    for path in state_folder("e2b-snapshots").glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            note = json.loads(path.read_bytes())
            if note.get("format") == 1:
                found[path.stem] = note
    return found


def _write(name: str, note: dict[str, Any]) -> None:
    draft = _path(name).with_suffix(".new")
    draft.write_text(json.dumps(note))
    draft.replace(_path(name))


def _path(name: str) -> Path:
    return state_folder("e2b-snapshots") / f"{name}.json"
