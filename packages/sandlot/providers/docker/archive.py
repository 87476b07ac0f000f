"""Any image on disk, as the one kind of archive that every engine loads. All of this blocks.

It is made afresh even from a `docker save` archive, whose own names would replace the user's images.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import stat
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ...base.errors import InvalidArgument
from ...images.archives import PARSE_ERRORS, decompressed
from ...images.source import ImageSource, unreadable, walk

_OpenPart = Callable[[str], IO[bytes]]

_MAX_JSON = 16 << 20
_NAME = "org.opencontainers.image.ref.name"


def pack(source: ImageSource, name: str, architecture: str, into: IO[bytes]) -> None:
    """Write the image to `into`, as an archive that `docker load` tags with `name`."""
    try:
        with tarfile.open(fileobj=into, mode="w") as archive:
            if source.kind.startswith("rootfs"):
                layers = _add_root(archive, source, architecture)
            else:
                layers = _add_image(archive, source, architecture)
            add_json(
                archive, "manifest.json", [{"Config": "config.json", "RepoTags": [name], "Layers": layers}]
            )
    except InvalidArgument:
        raise
    except PARSE_ERRORS as error:
        raise InvalidArgument(f"image={source.name!r} is damaged: {error!r:.200}.") from None
    except OSError as error:
        raise unreadable(source.name, error) if error.filename else error from None
    into.seek(0)


def _add_image(archive: tarfile.TarFile, source: ImageSource, architecture: str) -> list[str]:
    with _opened(source) as open_part:
        if source.kind == "docker-archive":
            images = _json(open_part, "manifest.json")
            image = _choose(source, [(each.get("RepoTags") or [], each) for each in images])
            config, layers = image["Config"], image["Layers"]
        else:
            config, layers = _parts_of_layout(open_part, source, architecture)
        names = [f"{number}.tar" for number in range(len(layers))]
        for name, part in zip(["config.json", *names], [config, *layers], strict=True):
            with open_part(part) as file:
                add_file(archive, name, file)
    return names


def _parts_of_layout(open_part: _OpenPart, source: ImageSource, architecture: str) -> tuple[str, list[str]]:
    def blob(descriptor: dict[str, Any]) -> str:
        if not re.fullmatch(r"\w+:[0-9a-f]+", descriptor["digest"]):
            raise ValueError("a bad digest")
        return "blobs/" + str(descriptor["digest"]).replace(":", "/")

    def for_platform(index: dict[str, Any]) -> list[dict[str, Any]]:
        ours = {"os": "linux", "architecture": architecture}
        found = [each for each in index["manifests"] if ours.items() <= each.get("platform", ours).items()]
        if not found:
            raise InvalidArgument(f"image={source.name!r} has nothing for linux/{architecture}.")
        return found

    entries = for_platform(_json(open_part, "index.json"))
    named = [([name] if (name := each.get("annotations", {}).get(_NAME)) else [], each) for each in entries]
    manifest = _json(open_part, blob(_choose(source, named)))
    if "manifests" in manifest:
        manifest = _json(open_part, blob(for_platform(manifest)[0]))
    return blob(manifest["config"]), [blob(layer) for layer in manifest["layers"]]


def _choose(source: ImageSource, images: list[tuple[list[str], dict[str, Any]]]) -> dict[str, Any]:
    wanted = (f"/{source.tag}", f"/{source.tag}:latest", f":{source.tag}")
    fits = [
        image for names, image in images if not source.tag or any(f"/{n}".endswith(wanted) for n in names)
    ]
    if len(fits) == 1:
        return fits[0]
    tags = ", ".join(repr(name) for names, _ in images for name in names)[:500] or "none"
    raise InvalidArgument(
        f"image={source.name!r} fits {len(fits)} images. Add a colon and a tag to the path. It has: {tags}."
    )


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[_OpenPart]:
    assert source.path is not None
    path = source.path
    if path.is_dir():
        yield lambda name: (path / name).open("rb")
        return
    with tarfile.open(path) as archive:
        members = {member.name.removeprefix("./"): member for member in archive}

        def open_part(name: str) -> IO[bytes]:
            if (file := archive.extractfile(members[name])) is None:
                raise KeyError(name)
            return file

        yield open_part


def _add_root(archive: tarfile.TarFile, source: ImageSource, architecture: str) -> list[str]:
    assert source.path is not None
    with _layer(source.path) as layer:
        digest = hashlib.sha256()
        with decompressed(layer) as plain:
            while piece := plain.read(1 << 20):
                digest.update(piece)
        add_file(archive, "0.tar", layer)
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest.hexdigest()}"]}
    config = {"os": "linux", "architecture": architecture, "config": {}, "rootfs": rootfs, "history": [{}]}
    add_json(archive, "config.json", {"created": "2000-01-01T00:00:00Z", **config})
    return ["0.tar"]


@contextlib.contextmanager
def _layer(path: Path) -> Iterator[IO[bytes]]:
    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        if member.uid == owner:
            member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    if not path.is_dir():
        with path.open("rb") as file:
            yield file
        return
    owner = path.stat().st_uid
    with tempfile.TemporaryFile() as layer:
        with tarfile.open(fileobj=layer, mode="w") as archive:
            for name, status in walk(path):
                if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    archive.add(path / name, name, recursive=False, filter=as_root)
        yield layer


def _json(open_part: _OpenPart, name: str) -> Any:
    with open_part(name) as file:
        return json.loads(file.read(_MAX_JSON))


def add_json(archive: tarfile.TarFile, name: str, value: object) -> None:
    add_file(archive, name, io.BytesIO(json.dumps(value).encode()))


def add_file(archive: tarfile.TarFile, name: str, file: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = file.seek(0, os.SEEK_END)
    file.seek(0)
    archive.addfile(member, file)
