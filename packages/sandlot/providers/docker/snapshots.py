"""Snapshots, which are images in the engine.

An engine won't delete an image that a container uses. So one that is no longer wanted is queued, and is
tried again whenever a box has ended.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from ...base.errors import ProviderError, SandlotError
from ...state.deletion_queue import DeletionQueue
from . import volumes
from .address import EngineAddress
from .container import Container
from .engine import Engine

_REPOSITORY = "localhost/sandlot-snapshot"
_COMMIT_TIMEOUT = 1800.0
_deletions = DeletionQueue("docker-unwanted-1", ".json")


async def commit(container: Container, box_id: str) -> dict[str, Any]:
    """Take a snapshot, and return its state. It is deleted unless `keep` is called."""
    engine, tag = container.engine, os.urandom(8).hex()
    state: dict[str, Any] = {"tag": tag, "engine": list(engine.address)}
    # In case this process is killed before it can say whether the image is wanted.
    _deletions.add(tag, state, delay=2 * _COMMIT_TIMEOUT, box_id=box_id)
    state["volumes"] = await volumes.save(container, tag)
    # The guest has paused the box, which a rootless engine may not be able to.
    query = {"container": container.id, "repo": _REPOSITORY, "tag": tag, "pause": False}
    await engine.call("POST /commit", {}, timeout=_COMMIT_TIMEOUT, **query)
    return state


async def image_of(engine: Engine, state: Mapping[str, Any]) -> str:
    if (image := await engine.find(f"GET /images/{_REPOSITORY}:{state['tag']}/json")) is None:
        raise ProviderError(
            f"{engine} does not have that snapshot, which was made at {state['engine'][1]}. If it has been "
            "pruned, delete it here too: `Snapshot.list()` has it, even if `packages` or `setup` made it."
        )
    return str(image["Id"])


def discard(state: Mapping[str, Any]) -> None:
    _deletions.add(state["tag"], state)


def keep(state: Mapping[str, Any]) -> None:
    _deletions.cancel(state["tag"])


async def collect(abandoned: str | None = None) -> None:
    """Delete those that are due, and any that the owner of the box `abandoned` was making when it died."""
    if abandoned:
        _deletions.abandon(abandoned)
    for entry in _deletions.ready():
        with contextlib.suppress(SandlotError):
            engine = Engine(EngineAddress(*entry.data["engine"]))
            # Until it is due, the engine may still be making it.
            if await engine.find(f"DELETE /images/{_REPOSITORY}:{entry.name}") or entry.is_due:
                await volumes.delete(entry.name)
                _deletions.cancel(entry.name)
