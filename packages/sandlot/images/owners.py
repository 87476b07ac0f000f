"""Who owns an image's files. They are unpacked as one user's, and given away afterwards. This blocks."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..state import subordinate_ids
from . import owners_main

FILE = "owners.json"
"""In an image's folder: a list of [path, uid, gid, mode], for what was not unpacked as the image has it."""
_NOBODY = 65534
# Where `umoci --rootless` notes an owner, as a protocol buffer. This number stands for root.
_ATTRIBUTE, _UNCHANGED = "user.rootlesscontainers", 0xFFFFFFFF


@dataclass(frozen=True)
class Owners:
    """Whose an unpacked image's files are on the host."""

    root: int | None = None
    """The id of the image's root, if that is not this user."""
    others: str = ""
    """Names the ids that its other users get. If empty, their files are root's."""


def noted_by_umoci(path: str) -> tuple[int, int]:
    """Return the uid and gid that an unpacked file has in its image."""
    fields: dict[int, int] = {}
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            numbers = _varints(os.getxattr(path, _ATTRIBUTE, follow_symlinks=False))
            fields = dict(zip(numbers, numbers, strict=False))
    uid, gid = (fields.get(tag, 0) for tag in (0x08, 0x10))
    return in_box(0 if uid == _UNCHANGED else uid), in_box(0 if gid == _UNCHANGED else gid)


def in_box(number: int) -> int:
    """Return the id that a box has for one in an image."""
    return number if number < subordinate_ids.COUNT else _NOBODY


def listed(folder: Path) -> list[tuple[str, int, int, int]]:
    """Read `FILE`. An image that was stored without one has only root's files."""
    try:
        return [tuple(entry) for entry in json.loads((folder / FILE).read_bytes())]
    except FileNotFoundError:
        return []


def give_away(folder: Path, owners: Owners) -> None:
    """Give the files of the image in `folder` the owners and modes that `FILE` lists."""
    arguments = str(folder / "root"), str(folder / FILE)
    if owners.root is not None:
        owners_main.main(*arguments, first_id=owners.root)
    elif listed(folder) and subordinate_ids.run_script(owners_main.__file__, *arguments) is None:
        raise PermissionError(0, "its files could not be given to this user's subordinate ids")


def _varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data[:32]:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0
