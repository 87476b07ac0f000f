"""The file operations of a box without a guest. They reuse the guest's code, and give the same replies."""

import contextlib
import errno
import os
import posixpath
import stat
import threading
from typing import Any

from ...base.errors import SandlotError
from ...guest import files
from ...guest.copying import Copier
from ...guest.link import RequestRefused, error_outcome
from ...guest.paths import Paths
from ..errors import check_reply_size
from .os_adapter import PIECE, DiskOs, pieces
from .search import HostSearch

Reply = tuple[dict[str, Any], bytes]

# The file's folder can't be written to, or the file is a mount. It is then written in place.
_NO_DRAFT = (errno.EACCES, errno.EBUSY, errno.EROFS, errno.EPERM, errno.ENOENT)


def run_file_call(
    disk_os: DiskOs, request: dict[str, Any], data: bytes | None, max_bytes: int, write_lock: threading.Lock
) -> Reply:
    """Do one file operation. This blocks. `write_lock` keeps two edits of one file from losing either."""
    paths = Paths({"workdir": request["workdir"]}, disk_os)
    try:
        path, alias = paths.resolve_request(request)
        with write_lock if request["op"] in ("write", "edit", "insert") else contextlib.nullcontext():
            outcome, payload = _dispatch(disk_os, path, request, data or b"")
        paths.relink(alias)
    except (OSError, RequestRefused, MemoryError) as error:
        if isinstance(error, SandlotError):
            raise
        return error_outcome(error), b""
    check_reply_size(len(payload), max_bytes)
    return {**outcome, "path": path}, payload


def _dispatch(disk_os: DiskOs, path: str, request: dict[str, Any], data: bytes) -> Reply:
    disk_os.cache_listings = request["op"] in ("list", "glob", "grep")
    match request["op"]:
        case "stat":
            return files.stat_path(path, request, True, disk_os)
        case "realpath":
            return files.resolve(path, request, True, disk_os)
        case "copy":
            return _DiskCopier(disk_os).copy(path, request)
        case "list":
            return files.list_folder(path, request, True, disk_os)
        case "lines":
            return files.read_page(*disk_os.open(path), request)
        case "glob" | "grep" | "sample":
            with contextlib.closing(HostSearch(path, request, disk_os)) as search:
                return search.answer()
        case "read":
            file, size = disk_os.open(path)
            length = files.read_limit(size - request["offset"], request)
            file.seek(request["offset"])
            return {}, b"".join(pieces(file, length))
        case "edit" | "insert":
            edited, count = files.apply_edit(*disk_os.open(path), request)
            _replace(disk_os, path, bytes(edited))
            return {"count": count}, b""
        case "write":
            _replace(disk_os, path, data)
        case "mkdir":
            disk_os.makedirs(path)
        case "move":
            disk_os.lstat(path)
            files.make_parent(request["to"], disk_os)
            disk_os.rename(path, request["to"])
        case "remove" if path.endswith("/.."):
            raise OSError(errno.EINVAL, "")
        case "remove" if stat.S_ISDIR(disk_os.lstat(path).st_mode):
            disk_os.rmdir(path, recursive=request["recursive"])
        case "remove":
            disk_os.unlink(path)
        case unknown:
            raise RequestRefused("failed", detail=f"there is no operation {unknown}")
    return {}, b""


class _DiskCopier(Copier):
    def __init__(self, disk_os: DiskOs) -> None:
        self.system = disk_os

    def _copy_file(self, source: str, target: str) -> None:
        _write(self.system, target, b"")
        self.system.chmod(target, 0o600)
        for piece in pieces(*self.system.open(source)):
            self.system.wait(self.system.disk.write(target, piece, append=True))

    def _rename(self, draft: str, target: str) -> None:
        self.system.rename(draft, target)

    def _discard(self, draft: str) -> None:
        _discard(self.system, draft)


def _replace(disk_os: DiskOs, path: str, data: bytes) -> None:
    """Replace a file's content: atomically, wherever a rename can do that."""
    try:
        real, old = disk_os.resolve(path)
    except FileNotFoundError:
        files.make_parent(path, disk_os)
        real, old = disk_os.resolve(path)
    if old:
        files.require_regular(disk_os.status(real, old))
    # Even for a write in place, a draft shows that there is room before the old content goes.
    draft = posixpath.join(posixpath.dirname(real), f".sandlot-{os.urandom(6).hex()}")
    try:
        _write(disk_os, draft, data)
        if not (old and old.in_place):
            if old:
                disk_os.wait(disk_os.disk.change(draft, permissions=stat.S_IMODE(old.mode)))
            disk_os.wait(disk_os.disk.rename(draft, real))
            return
    except BaseException as error:
        if not (old and isinstance(error, OSError) and error.errno in _NO_DRAFT):
            _discard(disk_os, draft)
            raise
    _discard(disk_os, draft)
    _write(disk_os, real, data, may_stop=False)


def _discard(disk_os: DiskOs, draft: str) -> None:
    with contextlib.suppress(OSError, SandlotError):
        disk_os.wait(disk_os.disk.delete(draft))


def _write(disk_os: DiskOs, real: str, data: bytes, *, may_stop: bool = True) -> None:
    for start in range(0, len(data) or 1, PIECE):
        if may_stop:
            disk_os.checkpoint()
        disk_os.wait(disk_os.disk.write(real, data[start : start + PIECE], append=start > 0))
