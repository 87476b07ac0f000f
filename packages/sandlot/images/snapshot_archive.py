"""A snapshot as one tar file in the OCI image layout. All of this blocks. docs/stored.md has the format."""

import contextlib
import hashlib
import json
import os
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, cast

from ..base.errors import InvalidArgument, TooLarge, Unsupported
from ..base.sizes import format_size
from .archives import PARSE_ERRORS, decompressed, open_archive
from .file_tree import FileTree, require_room
from .layer_tar import read_layer, write_layer
from .settings import ImageSettings
from .snapshot_content import SnapshotContent
from .source import DEFAULT_BOX_MARK, is_name

FORMAT = 1
LABEL = "sandlot-snapshot"
_OCI = "application/vnd.oci.image"
# It is no image, so that no engine runs it as one.
_DEFAULT_BOX_CONFIG = "application/vnd.sandlot.default-box.config.v1+json"
_MAX_JSON = 1 << 20
_MAX_MEMBERS = 100
_PIECE = 1 << 20

_Descriptor = dict[str, Any]


@dataclass
class Extras:
    """What an archive holds that is no provider's business."""

    built: bool = False
    """The image's USER and WORKDIR apply to a box, as after a build."""
    keep_owners: bool = False
    """That USER is not given the working folder."""
    baselines: IO[bytes] | None = None


def write(content: SnapshotContent, extras: Extras, tag: str, into: IO[bytes]) -> None:
    """Write the archive. Engines know its image as `tag`."""
    writer = _Writer(into)
    trees = [content.changes] if content.host else [content.image, content.changes]
    layers, diff_ids, sizes = zip(*(writer.layer(tree) for tree in trees), strict=True)
    own = {"format": FORMAT, "sizes": sizes, "built": extras.built, "host": content.host}
    own["keep_owners"] = extras.keep_owners
    own["image"] = content.image_name if content.image_name and is_name(content.image_name) else None
    if baselines := extras.baselines:
        baselines.seek(0)
        own["baselines"], _, size = writer.compressed(
            "application/gzip", iter(lambda: baselines.read(_PIECE), b"")
        )
        own["baselines_size"] = size
    described = {
        "architecture": content.architecture,
        "os": "linux",
        "config": plain_config(content.config) | {"Labels": {LABEL: json.dumps(own)}},
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        "history": [{"created_by": "sandlot"} for _ in layers],
    }
    config = writer.json_blob(_DEFAULT_BOX_CONFIG if content.host else f"{_OCI}.config.v1+json", described)
    kind = f"{_OCI}.manifest.v1+json"
    manifest = writer.json_blob(
        kind, {"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers}
    )
    manifest["annotations"] = {"org.opencontainers.image.ref.name": tag}
    writer.json_file("index.json", {"schemaVersion": 2, "manifests": [manifest]})
    writer.json_file("oci-layout", {"imageLayoutVersion": "1.0.0"})
    if content.host:
        writer.json_file(DEFAULT_BOX_MARK, content.host)
    else:
        # Docker reads only this before its version 25.
        listed = {"Config": _path_of(config), "RepoTags": [tag], "Layers": list(map(_path_of, layers))}
        writer.json_file("manifest.json", [listed])
    into.write(bytes(2 * tarfile.BLOCKSIZE))


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    """The settings of an image that travel with it, each of the right type."""
    settings = ImageSettings("", config)
    plain: dict[str, Any] = {"Env": [f"{name}={value}" for name, value in settings.env.items()]}
    plain |= {name: settings.text(name) for name in ("User", "WorkingDir")}
    plain |= {name: settings.texts(name) for name in ("Entrypoint", "Cmd")}
    return {name: value for name, value in plain.items() if value}


class Reader:
    """An untrusted archive. Its settings go into `content` at once, and its files with `read_files`."""

    def __init__(self, file: IO[bytes], scratch: IO[bytes], content: SnapshotContent) -> None:
        self._content = content
        self._members: dict[str, tarfile.TarInfo] = {}
        with _parsing("It is no snapshot that sandlot has exported, or it has been cut short"):
            self._archive = open_archive(self._plain(file, scratch), "r:")
            for number, member in enumerate(self._archive):
                if number > _MAX_MEMBERS:
                    raise _foreign()
                if member.isreg() and member.sparse is None:
                    self._members[member.name.removeprefix("./")] = member
            if "index.json" not in self._members:
                raise ValueError("it has no index.json")
        with _parsing():
            (listed,) = _load_json(self._open("index.json"))["manifests"]
            manifest = _load_json(self._blob(listed, _MAX_JSON))
            content.archive, content.archive_digest = file.name, listed["digest"]
            described = _load_json(self._blob(manifest["config"], _MAX_JSON)) if "config" in manifest else {}
            label = ((described.get("config") or {}).get("Labels") or {}).get(LABEL)
            if label is None:
                raise _foreign()
            self._own = own = json.loads(label)
            if own["format"] != FORMAT:
                raise Unsupported("It was exported by a later sandlot. Upgrade this one.")
            content.config = plain_config(described["config"])
            content.architecture = _word(described["architecture"])
            content.host = own["host"] and {name: _word(own["host"][name]) for name in ("system", "python")}
            content.host = content.host or None
            content.image_name = own["image"] if own["image"] and is_name(own["image"]) else None
            self.built = own["built"] is True and not content.host
            self.keep_owners = own.get("keep_owners") is True
            trees = [content.changes] if content.host else [content.image, content.changes]
            parts = trees, manifest["layers"], described["rootfs"]["diff_ids"], own["sizes"]
            self._layers = list(zip(*parts, strict=True))
            sizes = [*own["sizes"], own.get("baselines_size", 0)]
            if not all(type(size) is int and size >= 0 for size in sizes):
                raise ValueError("a size is not a number")
            if sum(sizes) > content.max_size:
                raise too_large(sum(sizes), content.max_size)
        # Once in the spool, and once where the provider keeps them.
        require_room(content.folder, 2 * sum(sizes))

    def read_files(self) -> None:
        with _parsing():
            for tree, descriptor, diff_id, size in self._layers:
                with decompressed(self._blob(descriptor)) as plain:
                    layer = _Bounded(plain, size)
                    read_layer(tree, cast(IO[bytes], layer))
                    while layer.read(_PIECE):
                        self._content.check()
                if f"sha256:{layer.hash.hexdigest()}" != diff_id:
                    raise ValueError("a layer does not match its digest")

    def read_baselines(self, into: IO[bytes]) -> bool:
        """Copy out the baselines. False if there are none: a registry keeps only the image."""
        with _parsing():
            descriptor = self._own.get("baselines")
            if not descriptor or _path_of(descriptor) not in self._members:
                return False
            with decompressed(self._blob(descriptor)) as plain:
                bounded = _Bounded(plain, self._own["baselines_size"])
                while piece := bounded.read(_PIECE):
                    self._content.check()
                    into.write(piece)
        into.seek(0)
        return True

    def _plain(self, file: IO[bytes], scratch: IO[bytes]) -> IO[bytes]:
        """Return the archive, or a copy in `scratch` if it has been compressed."""
        with decompressed(file) as plain:
            if plain is file:
                return file
            while piece := plain.read(_PIECE):
                self._content.check()
                require_room(self._content.folder, 0)
                scratch.write(piece)
                if scratch.tell() > self._content.max_size + _PIECE:
                    raise too_large(scratch.tell(), self._content.max_size)
        scratch.seek(0)
        return scratch

    def _open(self, name: str) -> IO[bytes]:
        file = self._archive.extractfile(self._members[name]) if name in self._members else None
        if file is None:
            raise ValueError(f"{name} is missing")
        return file

    def _blob(self, descriptor: _Descriptor, max_size: int | None = None) -> IO[bytes]:
        """Open a blob, once its digest has been checked."""
        name, digest = _path_of(descriptor), hashlib.sha256()
        file = self._open(name)
        if self._members[name].size != descriptor["size"] or descriptor["size"] > (max_size or 1 << 62):
            raise ValueError(f"{name} has the wrong size")
        while piece := file.read(_PIECE):
            self._content.check()
            digest.update(piece)
        if not name.endswith(digest.hexdigest()):
            raise ValueError(f"{name} does not match its digest")
        file.seek(0)
        return file


def too_large(size: int, max_size: float) -> TooLarge:
    return TooLarge(
        f"Its files take at least {format_size(size)}, and max_size is {format_size(max_size)}. "
        "If you trust it, raise max_size."
    )


class _Bounded:
    """Reads a stream forwards and hashes it. It refuses one that is longer than the archive said."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self.hash = hashlib.sha256()
        self._file = file
        self._size = size
        self._position = 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._position += len(data)
        if self._position > self._size:
            raise ValueError("a part of it is larger than it says")
        self.hash.update(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if not self._position <= position <= self._size:
            raise ValueError("a part of it is larger than it says")
        while self._position < position:
            if not self.read(min(_PIECE, position - self._position)):
                raise EOFError


class _Writer:
    """Writes the members of a tar file. A blob's name is its digest, so its header is written after it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        # Without these, skopeo makes them as root's, which an ordinary user can't.
        for name in ("blobs", "blobs/sha256"):
            member = tarfile.TarInfo(name)
            member.type, member.mode = tarfile.DIRTYPE, 0o755
            file.write(member.tobuf(tarfile.GNU_FORMAT))

    def layer(self, tree: FileTree) -> tuple[_Descriptor, str, int]:
        return self.compressed(
            f"{_OCI}.layer.v1.tar+gzip", write_layer(tree.spool, tree.entries(), sparse=True)
        )

    def compressed(self, media_type: str, pieces: Iterable[bytes]) -> tuple[_Descriptor, str, int]:
        """Write a blob in gzip. Returns its descriptor, and the digest and size of what it holds."""
        digest, size = hashlib.sha256(), 0

        def compress() -> Iterator[bytes]:
            nonlocal size
            compressor = zlib.compressobj(1, wbits=31)
            for piece in pieces:
                digest.update(piece)
                size += len(piece)
                yield compressor.compress(piece)
            yield compressor.flush()

        descriptor = {"mediaType": media_type, **self._add(compress())}
        return descriptor, f"sha256:{digest.hexdigest()}", size

    def json_blob(self, media_type: str, value: object) -> _Descriptor:
        return {"mediaType": media_type, **self._add([json.dumps(value).encode()])}

    def json_file(self, name: str, value: object) -> None:
        self._add([json.dumps(value).encode()], name)

    def _add(self, pieces: Iterable[bytes], name: str | None = None) -> _Descriptor:
        file, digest, start = self._file, hashlib.sha256(), self._file.tell()
        file.write(bytes(tarfile.BLOCKSIZE))
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        size = file.tell() - start - tarfile.BLOCKSIZE
        descriptor = {"digest": f"sha256:{digest.hexdigest()}", "size": size}
        file.write(bytes(-size % tarfile.BLOCKSIZE))
        member = tarfile.TarInfo(name or _path_of(descriptor))
        member.size = size
        file.seek(start)
        # In this format a header is one block, whatever the size.
        file.write(member.tobuf(tarfile.GNU_FORMAT))
        file.seek(0, os.SEEK_END)
        return descriptor


@contextlib.contextmanager
def _parsing(what: str = "It is damaged") -> Iterator[None]:
    try:
        yield
    except (InvalidArgument, TooLarge):
        raise
    except (*PARSE_ERRORS, OSError) as error:
        # bzip2 reports bad data as an OSError with no number.
        if isinstance(error, OSError) and error.errno:
            raise
        why = "it ends too soon" if isinstance(error, EOFError) else ascii(str(error)[:200])[1:-1]
        raise InvalidArgument(f"{what}: {why}.") from None


def _foreign() -> InvalidArgument:
    return InvalidArgument(
        "It is no snapshot that sandlot has exported. If it is an image, pass it as image=."
    )


def _path_of(descriptor: _Descriptor) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", descriptor["digest"]):
        raise ValueError("a digest is not SHA-256")
    return f"blobs/sha256/{descriptor['digest'][7:]}"


def _load_json(file: IO[bytes]) -> Any:
    return json.loads(file.read(_MAX_JSON))


def _word(text: str) -> str:
    """Check a setting that messages quote."""
    if not re.fullmatch(r"[\w .+-]{1,100}", text, re.ASCII):
        raise ValueError("a setting has characters that it may not have")
    return text
