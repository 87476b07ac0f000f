"""The helper that moves files in and out of a build step's box, whose image may have no tar or curl.

It reads one line of JSON, which names the operation. A tar stream or a download follows, on stdin or stdout.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import tarfile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

_STALL_TIME = 120


def main() -> None:
    with open(0, "rb") as source, open(1, "wb") as target:
        request = json.loads(source.readline())
        try:
            if request["op"] == "unpack":
                _unpack(source)
            elif request["op"] == "pack":
                _pack(request["path"], request["skip"], target)
            else:
                _download(request["url"], request["env"], target)
        except OSError as error:
            os.write(2, os.fsencode(str(error)))
            os._exit(1)


def _pack(path: str, skip: list[str], target: BinaryIO) -> None:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if os.path.join(top, member.name.partition("/")[2]) in skip else member

    top = os.path.realpath(path)
    with tarfile.open(fileobj=target, mode="w|") as archive:
        archive.add(top, "top", filter=wanted)


def _unpack(source: BinaryIO) -> None:
    """Unpack at `/`. Unlike `extractall`, this replaces a file instead of writing through it."""
    os.umask(0o022)
    folders = []
    with tarfile.open(fileobj=source, mode="r|") as archive:
        for member in archive:
            path = f"/{member.name}"
            if member.isdir() and os.path.isdir(path):
                folders += [] if os.path.islink(path) else [member]
                continue
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.lexists(path):
                os.unlink(path)
            if member.isdir():
                os.mkdir(path)
                folders.append(member)
            elif member.islnk():
                os.link(f"/{member.linkname}", path, follow_symlinks=False)
            else:
                _create(archive, member, path)
                _set_attributes(member)
    # Last, since filling a folder changes its time.
    for member in reversed(folders):
        _set_attributes(member)
    while source.read(1 << 16):
        pass


def _create(archive: Any, member: tarfile.TarInfo, path: str) -> None:
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.isfifo():
        os.mkfifo(path)
    else:
        with open(path, "xb") as file:
            shutil.copyfileobj(archive.extractfile(member), file, 1 << 20)


def _set_attributes(member: tarfile.TarInfo) -> None:
    path = f"/{member.name}"
    try:
        os.chown(path, member.uid, member.gid, follow_symlinks=False)
    except OSError as error:
        # The box has no such id, as when it has only one.
        if error.errno != errno.EINVAL:
            raise
    if not os.path.islink(path):
        os.chmod(path, member.mode)
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _download(url: str, env: dict[str, str], target: BinaryIO) -> None:
    os.environ.update(env)
    import urllib.request

    with urllib.request.urlopen(url, timeout=_STALL_TIME) as response:
        shutil.copyfileobj(response, target, 1 << 20)
        if response.length:
            raise OSError("the server closed the connection before the end of the file")
