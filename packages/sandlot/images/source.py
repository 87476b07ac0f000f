"""What `image=` names. A path begins with `/`, `.` or `~`, or ends as a tar or a Dockerfile does."""

import functools
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..base.errors import InvalidArgument, TooLarge
from ..model import arguments

SourceKind = Literal["registry", "oci-layout", "oci-archive", "docker-archive", "rootfs-folder", "rootfs-tar"]

DEFAULT_IMAGE = "python:3.12-slim"
DEFAULT_BOX_MARK = "sandlot-default-box.json"
"""A file in the archive of a default box's snapshot."""
_TRANSPORT = re.compile(r"(oci|oci-archive|docker-archive):(?=.)")
_PATH = re.compile(r"[./~\\]|[A-Za-z]:[/\\]|[^:]*\.(tar(\.\w+)?|tgz|txz)\Z", re.IGNORECASE)
_BUILD_FILE = re.compile(r"[^:]*(Dockerfile|Containerfile|devcontainer\.json)[^:/]*")
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME = re.compile(
    rf"(?:(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?"
    r"(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_MAX_NAME = 512
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/")
_ROOT_FOLDERS = frozenset({"bin", "dev", "etc", "lib", "sbin", "usr"})


@dataclass(frozen=True)
class ImageSource:
    """Where an image comes from: a registry, or a file or folder."""

    name: str
    """A name in a registry, or an absolute path and any tag."""
    path: Path | None = None
    tag: str | None = None
    """Which image, of a layout or an archive that has several."""

    @property
    def on_loopback(self) -> bool:
        """Whether its registry is on this machine, and so needs no TLS, as with docker."""
        return self.path is None and bool(_LOOPBACK.match(self.name))

    @property
    def repository(self) -> str:
        """Its name in a registry, without a tag or a digest."""
        return re.sub(r":[^/:]*$", "", self.name.partition("@")[0])

    @functools.cached_property
    def kind(self) -> SourceKind:
        """Its format. This blocks, as it may read a whole archive."""
        if self.path is None:
            return "registry"
        if self.path.is_dir():
            kind: SourceKind = "oci-layout" if (self.path / "oci-layout").is_file() else "rootfs-folder"
        else:
            kind = _kind_of_tar(self.path)
        if self.tag and kind.startswith("rootfs"):
            raise InvalidArgument(f"image={self.name!r} has a tag, but a root filesystem has none.")
        return kind

    def stamp(self) -> str:
        """Return a hash that changes whenever a local image does. This blocks, as it may walk a folder."""
        digest = hashlib.sha256(os.fsencode(self.name))
        try:
            for name, status in self._parts():
                identity = name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                digest.update(ascii(identity).encode())
        except OSError as error:
            raise unreadable(self.name, error) from None
        return digest.hexdigest()

    def _parts(self) -> Iterator[tuple[str, os.stat_result]]:
        if self.path is None:
            return
        if not self.path.is_dir():
            yield "", self.path.stat()
        elif self.kind == "oci-layout":
            yield "", (self.path / "index.json").stat()
        else:
            yield from walk(self.path)


def absolute(image: object, start: Path = Path()) -> str:
    """Make an image's path absolute, from the folder `start`. Any other name is left to its provider."""
    given = arguments.path("image", image).strip()
    return _as_path(given, image, start) or given


def is_name(text: str) -> bool:
    """Whether `text` is a well-formed name in a registry, which nothing would take for a path."""
    return len(text) <= _MAX_NAME and bool(_NAME.fullmatch(text)) and _as_path(text, text) is None


def identify(image: object) -> ImageSource:
    """Parse `image=`. Raises `InvalidArgument` unless it is a well-formed name, or a path that exists."""
    given = arguments.path("image", image).strip()
    if (text := _as_path(given, image)) is None:
        name = given.removeprefix("docker://")
        if len(name) > _MAX_NAME or not _NAME.fullmatch(name):
            raise InvalidArgument(
                f'image={given!r:.200} is not a name such as "python:3.12-slim", which is in lower case. '
                'A path begins with "/" or "./".'
            )
        return ImageSource(name)
    # A tag may have colons of its own, and so may a path.
    for end in (len(text), *(colon.start() for colon in reversed(list(re.finditer(":", text))))):
        if os.path.isfile(text[:end]) or (end > 1 and os.path.isdir(text[:end])):
            return ImageSource(text, Path(text[:end]), text[end + 1 :] or None)
    if text == os.sep:
        raise InvalidArgument("image='/' would copy this whole machine. Leave image out to use its tools.")
    raise InvalidArgument(f"image={given!r:.200}: there is no such file or folder.")


def walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each relative path, a folder before its content. It follows no symlink, and enters no mount."""
    device, folders = root.stat().st_dev, [""]
    while folders:
        folder = folders.pop()
        for name in sorted(os.listdir(f"{root}/{folder}")):
            status = os.lstat(f"{root}/{folder}{name}")
            yield folder + name, status
            if stat.S_ISDIR(status.st_mode) and status.st_dev == device:
                folders.append(f"{folder}{name}/")


def unreadable(name: str, error: OSError) -> InvalidArgument:
    return InvalidArgument(f"image={name!r} can't be read: {error.filename!r:.200}: {error.strerror}.")


def _as_path(given: str, image: object, start: Path = Path()) -> str | None:
    transport = _TRANSPORT.match(given)
    if not (
        transport or _PATH.match(given) or _BUILD_FILE.fullmatch(given) or isinstance(image, os.PathLike)
    ):
        return None
    return os.path.abspath(start / os.path.expanduser(given[transport.end() if transport else 0 :]))


def _kind_of_tar(path: Path) -> SourceKind:
    from .archives import open_archive

    top_names = set()
    try:
        with path.open("rb") as file, open_archive(file) as archive:
            for member in archive:
                top = member.name.removeprefix("./").lstrip("/").partition("/")[0]
                top_names.add(top)
                if top in _ROOT_FOLDERS:
                    return "rootfs-tar"
    except PermissionError as error:
        raise unreadable(str(path), error) from None
    except TooLarge as error:
        raise TooLarge(f"image={str(path)!r} can't be used. {error}") from None
    except Exception:
        # Each kind of compression has errors of its own.
        raise InvalidArgument(
            f"image={str(path)!r} is not a whole tar file. It may be plain, or compressed with gzip, bzip2 "
            "or xz."
        ) from None
    if DEFAULT_BOX_MARK in top_names:
        raise InvalidArgument(
            f"image={str(path)!r} is a snapshot of a default box, and holds no image. Load it, with "
            "Snapshot.load or `sandlot snapshots load`, and pass that as snapshot."
        )
    # What a recent docker saves is both.
    if "manifest.json" in top_names:
        return "docker-archive"
    return "oci-archive" if "oci-layout" in top_names else "rootfs-tar"
