"""What `image=` names. A path begins with `/`, `.` or `~`, or ends as a tar does. The rest are names."""

import functools
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..base.errors import InvalidArgument
from ..model import arguments

Kind = Literal["registry", "oci-layout", "oci-archive", "docker-archive", "rootfs-folder", "rootfs-tar"]

_TRANSPORT = re.compile(r"(oci|oci-archive|docker-archive):(?=.)")
_PATH = re.compile(r"[./~\\]|[A-Za-z]:[/\\]|[^:]*\.(tar(\.\w+)?|tgz|txz)\Z", re.IGNORECASE)
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME = re.compile(
    rf"(?:(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?"
    r"(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/")
_IN_A_ROOT = frozenset({"bin", "dev", "etc", "lib", "sbin", "usr"})


@dataclass(frozen=True)
class Source:
    name: str
    """It means the same from any folder: a name in a registry, or an absolute path and any tag."""
    path: Path | None = None
    tag: str | None = None
    """Which image, of a layout or an archive that has several."""

    @property
    def on_loopback(self) -> bool:
        """Such a registry needs no TLS, as with docker."""
        return self.path is None and bool(_LOOPBACK.match(self.name))

    @functools.cached_property
    def kind(self) -> Kind:
        """This blocks, as it may read a whole archive."""
        if self.path is None:
            return "registry"
        if self.path.is_dir():
            kind: Kind = "oci-layout" if (self.path / "oci-layout").is_file() else "rootfs-folder"
        else:
            kind = _kind_of_tar(self.path)
        if self.tag and kind.startswith("rootfs"):
            raise InvalidArgument(f"image={self.name!r} has a tag, but a root filesystem has none.")
        return kind

    def stamp(self) -> str:
        """It changes whenever a local image does. This blocks, as it may walk a whole folder."""
        digest = hashlib.sha256(os.fsencode(self.name))
        try:
            for name, status in self._parts():
                facts = name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                digest.update(ascii(facts).encode())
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
    """The same image, as named from any folder. Whatever is not a path is left for its provider to judge."""
    given = arguments.path("image", image).strip()
    return _as_path(given, image, start) or given


def identify(image: object) -> Source:
    """Raises `InvalidArgument` if it is neither a well-formed name nor a path that exists."""
    given = arguments.path("image", image).strip()
    if (text := _as_path(given, image)) is None:
        name = given.removeprefix("docker://")
        if len(name) > 512 or not _NAME.fullmatch(name):
            raise InvalidArgument(
                f'image={given!r:.200} is not a name such as "python:3.12-slim", which is in lower case. '
                'A path begins with "/" or "./".'
            )
        return Source(name)
    # A tag may have colons of its own, and so may a path.
    for end in (len(text), *(colon.start() for colon in reversed(list(re.finditer(":", text))))):
        if os.path.isfile(text[:end]) or (end > 1 and os.path.isdir(text[:end])):
            return Source(text, Path(text[:end]), text[end + 1 :] or None)
    if text == os.sep:
        raise InvalidArgument("image='/' would copy this whole machine. Leave image out to use its tools.")
    raise InvalidArgument(f"image={given!r:.200}: there is no such file or folder.")


def walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Each relative path, a folder before what is in it. It follows no link, and enters no mount."""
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
    if not transport and not _PATH.match(given) and not isinstance(image, os.PathLike):
        return None
    return os.path.abspath(start / os.path.expanduser(given[transport.end() if transport else 0 :]))


def _kind_of_tar(path: Path) -> Kind:
    import tarfile

    tops = set()
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                tops.add(top := member.name.removeprefix("./").lstrip("/").partition("/")[0])
                if top in _IN_A_ROOT:
                    return "rootfs-tar"
    except PermissionError as error:
        raise unreadable(str(path), error) from None
    except Exception:
        # Each kind of compression has errors of its own.
        raise InvalidArgument(
            f"image={str(path)!r} is not a whole tar file. It may be plain, or compressed with gzip, bzip2 "
            "or xz."
        ) from None
    # What a recent docker saves is both.
    if "manifest.json" in tops:
        return "docker-archive"
    return "oci-archive" if "oci-layout" in tops else "rootfs-tar"
