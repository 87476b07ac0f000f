"""Snapshots, which are images in the engine.

An engine won't delete an image that a container uses. So one that is no longer wanted is noted, in a file
whose time says from when, and is tried again whenever a box that came from a snapshot has ended.
"""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...base.errors import ProviderError, SandlotError
from ...state.files import save_json
from ...state.home import state_folder
from . import volumes
from .address import Address
from .container import Container
from .engine import Engine

_REPOSITORY = "localhost/sandlot-snapshot"
_TIME = 1800.0


async def commit(container: Container, box_id: str) -> dict[str, Any]:
    """The snapshot's state. It is deleted unless `retain` is called."""
    engine = container.engine
    state: dict[str, Any] = {"tag": os.urandom(8).hex(), "engine": list(engine.address)}
    # In case this process is killed before it can say whether the image is wanted.
    discard({**state, "box": box_id}, after=2 * _TIME)
    state["volumes"] = await volumes.save(container, state["tag"])
    # The guest has paused the box, which a rootless engine may not be able to.
    query = {"container": container.id, "repo": _REPOSITORY, "tag": state["tag"], "pause": False}
    await engine.call("POST /commit", {}, patience=_TIME, **query)
    return state


async def image_of(engine: Engine, state: Mapping[str, Any]) -> str:
    if (image := await engine.find(f"GET /images/{_REPOSITORY}:{state['tag']}/json")) is None:
        raise ProviderError(
            f"{engine} does not have that snapshot, which was made at {state['engine'][1]}. If it has been "
            "pruned, delete it here too: `Snapshot.list()` has it, even if `packages` or `setup` made it."
        )
    return str(image["Id"])


def discard(state: Mapping[str, Any], *, after: float = 0) -> None:
    save_json(note := _note(state), dict(state), durable=False)
    os.utime(note, (time.time() + after,) * 2)


def retain(state: Mapping[str, Any]) -> None:
    _note(state).unlink(missing_ok=True)


async def collect(abandoned: str | None = None) -> None:
    """Delete those that are due, and any that the owner of the box `abandoned` was making when it died."""
    for since, state in _noted():
        due = since <= time.time()
        if due or (abandoned and state.get("box") == abandoned):
            with contextlib.suppress(SandlotError):
                engine = Engine(Address(*state["engine"]))
                # Until it is due, the engine may still be making it.
                if await engine.find(f"DELETE /images/{_REPOSITORY}:{state['tag']}") or due:
                    await volumes.delete(state["tag"])
                    retain(state)


def _noted() -> list[tuple[float, dict[str, Any]]]:
    """Each note's time and snapshot. The latest comes first, since it may be built on an earlier one."""
    found = []
    for note in _notes().glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            found.append((note.stat().st_mtime, json.loads(note.read_bytes())))
    return sorted(found, key=lambda each: -each[0])


def _note(state: Mapping[str, Any]) -> Path:
    return _notes() / f"{Path(state['tag']).name}.json"


def _notes() -> Path:
    return state_folder("docker-unwanted-1")
