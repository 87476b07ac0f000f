"""The file operations of a box without a guest. They give what the guest's give, mostly by its code."""

import contextlib
import errno
import os
import posixpath
import stat
import threading
from typing import Any

from ...base.errors import SandlotError, TooLarge
from ...base.sizes import format_size
from ...guest import files
from ...guest.link import RequestRefused, error_outcome
from ...guest.paths import Paths
from .os_adapter import PIECE, View, pieces
from .search import HostSearch

Answer = tuple[dict[str, Any], bytes]

_NO_DRAFT = (errno.EACCES, errno.EBUSY, errno.EROFS, errno.EPERM, errno.ENOENT)


def answer(
    view: View, request: dict[str, Any], data: bytes | None, most: int, turn: threading.Lock
) -> Answer:
    """It blocks. Writes and edits take `turn`, so that two edits of one file both land."""
    paths = Paths({"workdir": request["workdir"]}, view)
    try:
        path, alias = paths.resolve_request(request)
        with turn if request["op"] in ("write", "edit", "insert") else contextlib.nullcontext():
            outcome, payload = _do(view, path, request, data or b"")
        paths.relink(alias)
    except (OSError, RequestRefused, MemoryError) as error:
        if isinstance(error, SandlotError):
            raise
        return error_outcome(error), b""
    if len(payload) > most:
        raise TooLarge(f"The answer is over {format_size(most)}. Ask for a smaller part.")
    return {**outcome, "path": path}, payload


def _do(view: View, path: str, request: dict[str, Any], data: bytes) -> Answer:
    view.remembers = request["op"] in ("list", "glob", "grep")
    match request["op"]:
        case "stat":
            return files.stat_path(path, request, True, view)
        case "list":
            return files.list_folder(path, request, True, view)
        case "lines":
            return files.read_page(*view.open(path), request)
        case "glob" | "grep" | "sample":
            with contextlib.closing(HostSearch(path, request, view)) as search:
                return search.answer()
        case "read":
            file, size = view.open(path)
            most = files.read_limit(size - request["offset"], request)
            file.seek(request["offset"])
            return {}, b"".join(pieces(file, most))
        case "edit" | "insert":
            edited, count = files.apply_edit(*view.open(path), request)
            _replace(view, path, bytes(edited))
            return {"count": count}, b""
        case "write":
            _replace(view, path, data)
        case "mkdir":
            view.makedirs(path)
        case "move":
            view.lstat(path)
            files.make_parent(request["to"], view)
            view.rename(path, request["to"])
        case "remove" if path.endswith("/.."):
            raise OSError(errno.EINVAL, "")
        case "remove" if stat.S_ISDIR(view.lstat(path).st_mode):
            view.rmdir(path, recursive=request["recursive"])
        case "remove":
            view.unlink(path)
        case unknown:
            raise RequestRefused("failed", detail=f"there is no operation {unknown}")
    return {}, b""


def _replace(view: View, path: str, data: bytes) -> None:
    """The new content takes the old content's place whole, or not at all, wherever a rename can do that."""
    try:
        real, old = view.find(path)
    except FileNotFoundError:
        files.make_parent(path, view)
        real, old = view.find(path)
    if old:
        files.require_regular(view.status(real, old))
    # Even for a write in place, a draft shows that there is room before the old content goes.
    draft = posixpath.join(posixpath.dirname(real), f".sandlot-{os.urandom(6).hex()}")
    try:
        _write(view, draft, data)
        if not (old and old.in_place):
            if old:
                view.wait(view.disk.change(draft, permissions=stat.S_IMODE(old.mode)))
            view.wait(view.disk.rename(draft, real))
            return
    except BaseException as error:
        # Its folder can't be written to, or it is a mount.
        if not (old and isinstance(error, OSError) and error.errno in _NO_DRAFT):
            _discard(view, draft)
            raise
    _discard(view, draft)
    _write(view, real, data, may_stop=False)


def _discard(view: View, draft: str) -> None:
    with contextlib.suppress(OSError, SandlotError):
        view.wait(view.disk.delete(draft))


def _write(view: View, real: str, data: bytes, *, may_stop: bool = True) -> None:
    for start in range(0, len(data) or 1, PIECE):
        if may_stop:
            view.go_on()
        view.wait(view.disk.write(real, data[start : start + PIECE], append=start > 0))
