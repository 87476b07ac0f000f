"""The folders that an image declares as a VOLUME, in snapshots.

An engine leaves them out of a commit. So each is kept in SANDLOT_HOME, as the tar file that the engine gives.
Only an engine ever unpacks one.
"""

from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ...base.errors import ProviderError, Unsupported
from ...base.loop import in_thread, uncancelled
from ...state.files import remove_tree
from ...state.home import state_folder, state_home
from .container import Container
from .engine import Engine
from .options import EngineInfo

_FOLDER = "docker-volumes-1"


async def save(container: Container, tag: str) -> list[str]:
    """Store the container's volumes for the snapshot `tag`, and return their paths."""
    engine = container.engine
    mounts = (await engine.call(f"GET /containers/{container.id}/json")).get("Mounts") or ()
    paths = sorted(each["Destination"] for each in mounts if each["Type"] == "volume")
    _check_not_nested(paths, [each["Destination"] for each in mounts if each["Type"] == "bind"])
    for number, path in enumerate(paths):
        (state_folder(_FOLDER) / tag).mkdir(exist_ok=True)
        source, _ = await _archive_paths(engine, path)
        with _archive(tag, number).open("wb") as archive:
            await engine.download(f"GET /containers/{container.id}/archive", archive, path=source)
    return paths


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
            await _fill(container, path, _archive(snapshot["tag"], number))
    except BaseException:
        await uncancelled(container.delete())
        raise
    return container


async def delete(tag: str) -> None:
    folder = _archive(tag, 0).parent
    if folder.exists():
        await in_thread(lambda: remove_tree(folder))


async def _fill(container: Container, path: str, source: Path) -> None:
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


def _archive(tag: str, number: int) -> Path:
    return state_home() / _FOLDER / Path(tag).name / f"{number}.tar"
