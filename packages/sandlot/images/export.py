"""Packing a stored image's files again, with the owners and modes that the image gave them."""

import tarfile
from typing import IO

from . import owners
from .store import StoredImage


def export(image: StoredImage, into: IO[bytes]) -> None:
    """Write an image whose files are all this user's to `into`, as a tar file. This blocks."""
    original = {name: rest for name, *rest in owners.listed(image.folder)}

    def restore(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.mode = original.get(
            member.name.removeprefix("./"), (0, 0, member.mode)
        )
        return member

    with tarfile.open(fileobj=into, mode="w") as archive:
        archive.add(image.root, ".", filter=restore)
