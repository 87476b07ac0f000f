"""The flags and arguments of `docker run` that have an exact equivalent, and their translation to it."""

import dataclasses
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ..base.errors import InvalidArgument
from ..images.source import is_name
from .box_flags import BoxFlags
from .flags import flag

# Images that are often named without a tag, and that no program is named after.
_SYSTEM_IMAGES = frozenset(
    {"almalinux", "alpine", "amazonlinux", "archlinux", "centos", "debian", "fedora", "golang", "ubuntu"}
    | {"hello-world", "openjdk", "rockylinux", "rust"}
)
_VOLUME = re.compile(r"(?P<host>.+?):(?P<box>/[^:]*)(?::(?P<options>[\w,]+))?")


@dataclass(frozen=True, kw_only=True)
class DockerFlags:
    """Docker's spellings of the flags for a new box."""

    volume: Sequence[str] = flag("HOST:BOX:ro", "The same as --mount HOST:BOX.", "-v", many=True)
    network: str | None = flag("none", "The same as --allow none.", "--net")

    def added_to(self, box_flags: BoxFlags) -> BoxFlags:
        """Return `box_flags`, with what these flags mean added."""
        if self.network not in (None, "none"):
            raise InvalidArgument(
                f"--network {self.network}: a box joins no network. Name what it may reach: --allow HOST, "
                "--allow public for the internet, or --allow localhost:PORT for a server on this machine."
            )
        if self.network and (wider := [each for each in box_flags.allow if each != "none"]):
            raise InvalidArgument(f"--network none contradicts --allow {wider[0]}. Leave one out.")
        allow = ["none"] if self.network else box_flags.allow
        mounts = [*box_flags.mount, *map(_as_mount, self.volume)]
        return dataclasses.replace(box_flags, allow=allow, mount=mounts)


def is_image(word: str) -> bool:
    """Whether a word is surely an image, and not a program: it has a tag, or is a well-known system."""
    return word in _SYSTEM_IMAGES or (":" in word and is_name(word))


def _as_mount(given: str) -> str:
    found = _VOLUME.fullmatch(given)
    if found and "/" not in found["host"] and not os.path.lexists(os.path.expanduser(found["host"])):
        found = None
    if not found:
        raise InvalidArgument(
            f"-v {given}: give a path on this machine, as in -v ./data:/data:ro. There are no volumes: "
            "for files that last, use a box from `sandlot create`."
        )
    paths = f"{found['host']}:{found['box']}"
    options = set((found["options"] or "").split(","))
    if "rw" in options or options.isdisjoint({"ro", "readonly"}):
        if os.path.isfile(os.path.expanduser(found["host"])):
            change = "To change it, --push its folder and add --apply."
        else:
            change = f"To get its changes back, use --push {shlex.quote(paths)} with --apply."
        raise InvalidArgument(
            f"-v {given}: a box never writes to your files directly. {change} "
            f"To only read it, use -v {shlex.quote(paths + ':ro')}."
        )
    return paths
