"""Between a snapshot's image in an engine, and the content of an exported snapshot."""

import hashlib
import json
import tarfile
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import IO, Any

from ...base.errors import InvalidArgument, ProviderError, TooLarge, Unsupported
from ...base.loop import uncancelled
from ...images.archives import PARSE_ERRORS, decompressed
from ...images.file_tree import require_room
from ...images.layer_tar import read_layer, write_layer
from ...images.snapshot_archive import too_large
from ...images.snapshot_content import SnapshotContent
from ...images.source import ImageSource
from ..error_mapping import RequestRejected
from . import snapshots
from .address import EngineAddress
from .archive import add_file, add_json
from .engine import Engine
from .options import EngineInfo


async def export(state: Mapping[str, Any], content: SnapshotContent) -> None:
    engine = Engine(EngineAddress(*state["engine"]))
    image = await snapshots.image_of(engine, state)
    described = await engine.call(f"GET /images/{image}/json")
    origin = await _origin(engine, described)
    content.architecture, content.config = described["Architecture"], origin["config"]
    content.image_name = origin["name"]
    podman = bool(state.get("volumes")) and (await EngineInfo.of(engine)).podman
    saved = content.folder / "saved.tar"
    with saved.open("wb") as file:
        await engine.download(f"GET /images/{image}/get", file)

    def read() -> None:
        with tarfile.open(saved, "r:") as archive:
            layers = json.load(_open(archive, "manifest.json"))[0]["Layers"]
            for number, name in enumerate(layers):
                with decompressed(_open(archive, name)) as plain:
                    read_layer(content.image if number < origin["layers"] else content.changes, plain)
        saved.unlink()
        for number, path in enumerate(state.get("volumes", ())):
            with snapshots.volume_archive(state["tag"], number).open("rb") as volume:
                content.add_folder(path, volume, inside="" if podman else PurePosixPath(path).name)

    try:
        await content.run(read)
    except (InvalidArgument, TooLarge):
        raise
    except PARSE_ERRORS as error:
        raise ProviderError(f"What {engine} gave for the snapshot can't be read: {error!r:.200}.") from None


async def load(engine: Engine, facts: EngineInfo, content: SnapshotContent) -> dict[str, Any]:
    if content.architecture != facts.architecture:
        raise Unsupported(f"It is for {content.architecture}, and {engine} runs on {facts.architecture}.")
    # An engine fills in the holes of a sparse file.
    size = await content.run(lambda: content.image.size(holes=True) + content.changes.size(holes=True))
    if size > content.max_size:
        raise too_large(size, content.max_size)
    require_room(content.folder, 2 * size)
    state = snapshots.begin(engine)
    try:
        with (content.folder / "image.tar").open("w+b") as archive:
            await content.run(lambda: _pack(content, snapshots.name_of(state), archive))
            # If this were cancelled, the engine could still store the image after it had been deleted.
            await uncancelled(engine.follow("POST /images/load", archive, quiet=True))
        await snapshots.image_of(engine, state)
    except BaseException as error:
        snapshots.discard(state)
        await uncancelled(snapshots.collect())
        if isinstance(error, RequestRejected):
            raise InvalidArgument(str(error)) from None
        raise
    snapshots.keep(state)
    return state


async def _origin(engine: Engine, described: dict[str, Any]) -> dict[str, Any]:
    """Find the `name` and `config` of the image that a snapshot began with, and how many `layers` are its."""
    config = described.get("Config") or {}
    origin = dict(json.loads((config.get("Labels") or {}).get(snapshots.ORIGIN, "{}")))
    if "id" in origin and (base := await engine.find(f"GET /images/{origin['id']}/json")):
        name = origin["name"] and _pinned(origin["name"], base.get("RepoDigests") or [])
        return {"name": name, "layers": len(base["RootFS"]["Layers"]), "config": base.get("Config") or {}}
    # Without that image, any layer but the first may be a box's. The other settings are the container's.
    unknown = {"name": None, "layers": 1, "config": {"Env": config.get("Env")}}
    return origin if "layers" in origin else unknown


def _pinned(name: str, known: list[str]) -> str | None:
    """Choose among an image's names with a digest, which only one that is in a registry has."""
    if "@" in name:
        return name
    # An engine may add or drop the default registry.
    own = f"/{ImageSource(name).repository.removeprefix('docker.io/').removeprefix('library/')}@"
    return min(known, key=lambda each: (own not in f"/{each}", len(each)), default=None)


def _open(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    file = archive.extractfile(name)
    if file is None:
        raise KeyError(name)
    return file


def _pack(content: SnapshotContent, name: str, into: IO[bytes]) -> None:
    """Write what `docker load` takes. The engine gets the checked files, and never the archive itself."""
    diff_ids, layers = [], ["0.tar", "1.tar"]
    with tarfile.open(fileobj=into, mode="w") as archive:
        for layer, tree in zip(layers, (content.image, content.changes), strict=True):
            with (content.folder / "layer.tar").open("w+b") as file:
                digest = hashlib.sha256()
                # Engines take a sparse file, but then can't save the image again.
                for piece in write_layer(content.spool, tree.entries(), sparse=False):
                    digest.update(piece)
                    file.write(piece)
                add_file(archive, layer, file)
            diff_ids.append(f"sha256:{digest.hexdigest()}")
        origin = {"name": content.image_name, "layers": 1, "config": content.config}
        # With its name in it, each load is an image of its own, which is deleted with its snapshot.
        config = content.config | {"Labels": {snapshots.ORIGIN: json.dumps(origin | {"loaded": name})}}
        described: dict[str, Any] = {"os": "linux", "architecture": content.architecture, "config": config}
        described |= {"created": "2000-01-01T00:00:00Z", "history": [{} for _ in layers]}
        add_json(archive, "config.json", described | {"rootfs": {"type": "layers", "diff_ids": diff_ids}})
        add_json(archive, "manifest.json", [{"Config": "config.json", "RepoTags": [name], "Layers": layers}])
    into.seek(0)
