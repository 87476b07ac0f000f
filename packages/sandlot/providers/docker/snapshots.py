"""Snapshots, which are images in the engine.

An engine won't delete an image that a container uses. So one that is no longer wanted is queued, and is
tried again whenever a box has ended.

A commit leaves out the folders that an image declares as a VOLUME. So each is kept in SANDLOT_HOME, as the
tar file that the engine gives. Only an engine ever unpacks one.
"""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ...base.errors import ProviderError, SandlotError, Unsupported
from ...base.loop import in_thread, uncancelled
from ...state.deletion_queue import DeletionQueue
from ...state.files import remove_tree
from ...state.home import state_folder, state_home
from .address import EngineAddress
from .container import Container
from .engine import Engine
from .options import EngineInfo

ORIGIN = "sandlot-origin"
"""A label that a container passes on to its snapshots: JSON that tells which image it began with."""
_REPOSITORY = "localhost/sandlot-snapshot"
_VOLUMES = "docker-volumes-1"
_COMMIT_TIMEOUT = 1800.0
_deletions = DeletionQueue("docker-unwanted-1", ".json")


def begin(engine: Engine, box_id: str | None = None) -> dict[str, Any]:
    """Return the state of a snapshot that is about to be made. It is deleted unless `keep` is called."""
    state: dict[str, Any] = {"tag": os.urandom(8).hex(), "engine": list(engine.address)}
    # In case this process is killed before it can say whether the image is wanted.
    _deletions.add(state["tag"], state, delay=2 * _COMMIT_TIMEOUT, box_id=box_id)
    return state


def name_of(state: Mapping[str, Any]) -> str:
    return f"{_REPOSITORY}:{state['tag']}"


async def commit(container: Container, box_id: str) -> dict[str, Any]:
    """Take a snapshot, and return its state. It is deleted unless `keep` is called."""
    engine = container.engine
    state = begin(engine, box_id)
    tag = state["tag"]
    state["volumes"] = await _save_volumes(container, tag)
    # The guest has paused the box, which a rootless engine may not be able to.
    query = {"container": container.id, "repo": _REPOSITORY, "tag": tag, "pause": False}
    await engine.call("POST /commit", {}, timeout=_COMMIT_TIMEOUT, **query)
    return state


async def image_of(engine: Engine, state: Mapping[str, Any]) -> str:
    if (image := await engine.find(f"GET /images/{name_of(state)}/json")) is None:
        raise ProviderError(
            f"{engine} does not have that snapshot, which was made at {state['engine'][1]}. If it has been "
            "pruned, delete it here too: `Snapshot.list()` has it, even if `packages` or `setup` made it."
        )
    return str(image["Id"])


async def create_container(
    engine: Engine,
    box_id: str,
    config: Mapping[str, Any],
    snapshot: Mapping[str, Any],
    mounts: Collection[str],
) -> Container:
    """Create a container whose volumes are as in the snapshot. `mounts` are the paths of the box's own."""
    paths: list[str] = snapshot.get("volumes", [])
    if not paths:
        return await Container.create(engine, box_id, config)
    _check_not_nested(paths, mounts)
    # Or the engine would first fill them from the image, and files that were deleted would be back.
    empty = [{"Type": "volume", "Target": path, "VolumeOptions": {"NoCopy": True}} for path in paths]
    host = {**config["HostConfig"], "Mounts": [*config["HostConfig"].get("Mounts", ()), *empty]}
    container = await Container.create(engine, box_id, {**config, "HostConfig": host})
    try:
        for number, path in enumerate(paths):
            await _fill_volume(container, path, volume_archive(snapshot["tag"], number))
    except BaseException:
        await uncancelled(container.delete())
        raise
    return container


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
                await _delete_volumes(entry.name)
                _deletions.cancel(entry.name)


async def _save_volumes(container: Container, tag: str) -> list[str]:
    """Store the container's volumes for the snapshot `tag`, and return their paths."""
    engine = container.engine
    mounts = (await engine.call(f"GET /containers/{container.id}/json")).get("Mounts") or ()
    paths = sorted(each["Destination"] for each in mounts if each["Type"] == "volume")
    _check_not_nested(paths, [each["Destination"] for each in mounts if each["Type"] == "bind"])
    for number, path in enumerate(paths):
        (state_folder(_VOLUMES) / tag).mkdir(exist_ok=True)
        source, _ = await _archive_paths(engine, path)
        with volume_archive(tag, number).open("wb") as archive:
            await engine.download(f"GET /containers/{container.id}/archive", archive, path=source)
    return paths


async def _delete_volumes(tag: str) -> None:
    folder = volume_archive(tag, 0).parent
    if folder.exists():
        await in_thread(lambda: remove_tree(folder))


async def _fill_volume(container: Container, path: str, source: Path) -> None:
    if not await in_thread(source.exists):
        raise ProviderError(f"The snapshot's copy of {path} is missing from {source}. Delete the snapshot.")
    _, target = await _archive_paths(container.engine, path)
    with source.open("rb") as archive:
        await container.engine.follow(f"PUT /containers/{container.id}/archive", archive, {}, path=target)


async def _archive_paths(engine: Engine, volume: str) -> tuple[str, str]:
    """Return the path to pack a volume from, and the one to unpack it at."""
    # Podman writes to a volume only if it is named. Docker restores a folder's owner only from its parent.
    if (await EngineInfo.of(engine)).podman:
        return f"{volume}/.", volume
    return volume, str(PurePosixPath(volume).parent)


def _check_not_nested(volumes: Collection[str], mounts: Collection[str]) -> None:
    for volume in volumes:
        for mount in mounts:
            if PurePosixPath(mount).is_relative_to(volume):
                raise Unsupported(
                    f"A snapshot can't hold the image's volume {volume} while {mount} is mounted in it. "
                    "Mount that elsewhere."
                )


def volume_archive(tag: str, number: int) -> Path:
    return state_home() / _VOLUMES / Path(tag).name / f"{number}.tar"
