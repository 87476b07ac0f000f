"""Channels that carry file operations: streamed reads and writes, quick answers, and workers."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import stat

from . import files, linux, spawning, wire
from .children import Child, Children
from .files import Answer
from .link import GuestChannel, GuestLink, Message, error_outcome, write_all
from .paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, BinaryIO, TypeVar

    T = TypeVar("T")
    Runner = Callable[..., Any]
    Operation = Callable[[str, Message, bool], Answer]
    Done = Callable[[Message], Message]


def _search(path: str, request: Message, worker: bool) -> Answer:
    if not worker:
        raise files.NeedsWorker
    from . import search

    return search.FileSearch(path, request).answer()


def _copy(path: str, request: Message, worker: bool) -> Answer:
    if not worker:
        raise files.NeedsWorker
    from . import copying

    return copying.Copier().copy(path, request)


def _adopt(path: str, request: Message, worker: bool) -> Answer:
    from . import users

    return users.adopt(path, request, worker)


def _as_guest(function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


def _runner_for(user: str | None) -> Runner:
    """Return a function that makes a call with the user's access to files."""
    if user is None:
        return _as_guest
    from . import identity, users

    return identity.ActingAs(users.resolve(user)).call


_ANSWERED: dict[str, Operation] = {
    "stat": files.stat_path,
    "realpath": files.resolve,
    "list": files.list_folder,
    "lines": files.read_lines,
    "edit": files.edit,
    "insert": files.edit,
    "mkdir": files.make_folder,
    "move": files.move,
    "copy": _copy,
    "remove": files.remove,
    "glob": _search,
    "grep": _search,
    "sample": _search,
    "adopt": _adopt,
}
OPERATIONS = ("read", "write", *_ANSWERED)
_READ_WRITE = stat.S_IRUSR | stat.S_IWUSR
_MODE_NEEDED = {
    "read": stat.S_IRUSR,
    "lines": stat.S_IRUSR,
    "write": stat.S_IWUSR,
    "edit": _READ_WRITE,
    "insert": _READ_WRITE,
}


def _require_mode(path: str, needed: int) -> None:
    """Refuse a file that root has made read-only or unreadable, as an editor does. The kernel would not."""
    try:
        status = os.stat(path)
    except OSError:
        return
    if stat.S_ISREG(status.st_mode) and status.st_uid == 0 and status.st_mode & needed != needed:
        raise OSError(errno.EACCES, "")


def open_file_channel(children: Children, paths: Paths, number: int, request: Message) -> None:
    link = children.link
    run = _runner_for(request.get("user"))
    path, alias = paths.resolve_request(request)
    if paths.respect_modes and request.get("user") is None and request["op"] in _MODE_NEEDED:
        _require_mode(path, _MODE_NEEDED[request["op"]])

    def done(outcome: Message) -> Message:
        paths.relink(alias)
        return {**outcome, "path": path}

    if request["op"] == "read":
        _read(link, number, run(files.open_regular, path), request, done)
    elif request["op"] == "write":
        _Upload(link, number, run(files.Replacement, path), run, done)
    else:
        operation = _ANSWERED[request["op"]]
        try:
            outcome, payload = run(operation, path, request, False)
            if len(payload) > wire.WINDOW - wire.CHUNK:
                # The rest would wait for credit in the guest's own memory.
                raise files.NeedsWorker
        except files.NeedsWorker:
            if request["op"] == "move":
                children.held.before_process()
            worker = _Worker(children, number, lambda: run(operation, path, request, True), done)
            if request["op"] == "move":
                children.held.announced[worker.pid] = path, request["to"]
        else:
            chunks = (payload[at : at + wire.CHUNK] for at in range(0, len(payload), wire.CHUNK))
            _Download(link, number, lambda: next(chunks, b""), done(outcome)).on_credit()


def _read(link: GuestLink, number: int, file: BinaryIO, request: Message, done: Done) -> None:
    try:
        size = os.fstat(file.fileno()).st_size - request["offset"]
        left = files.read_limit(size, request)
        file.seek(request["offset"])
    except Exception:
        file.close()
        raise

    def more() -> bytes:
        nonlocal left
        data = file.read(min(left, wire.CHUNK, max(size, 4096))) or b""
        left -= len(data)
        return data

    _Download(link, number, more, done({}), file.close).on_credit()


class _Download(GuestChannel):
    """Sends data to the host as its credit allows."""

    def __init__(
        self,
        link: GuestLink,
        number: int,
        more: Callable[[], bytes],
        outcome: Message,
        release: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(link, number)
        self._more = more
        self._outcome = outcome
        self._release = release

    def on_credit(self) -> None:
        while self.credit > 0:
            data = self._more()
            if not data:
                self.close(self._outcome)
                return
            self.send(data)
            self.link.drain()

    def release(self) -> None:
        self._release()


class _Upload(GuestChannel):
    """Receives a file's new content, and commits it at the end."""

    def __init__(
        self, link: GuestLink, number: int, replacement: files.Replacement, run: Runner, done: Done
    ) -> None:
        super().__init__(link, number)
        self._run = run
        self._replacement = replacement
        self._done = done

    def on_data(self, data: bytes) -> None:
        self._replacement.write(data)
        self.consumed(wire.cost(data))

    def on_eof(self) -> None:
        self._run(self._replacement.commit)
        self.close(self._done({}))

    def release(self) -> None:
        self._run(self._replacement.close)


class _Worker(Child):
    """An operation in a forked copy of the guest."""

    def __init__(self, children: Children, number: int, work: Callable[[], Answer], done: Done) -> None:
        super().__init__(children, number)
        self._done = done
        self._outcome = -1
        payload = self.pipe(wire.DATA)
        try:
            self._outcome = linux.memfd_create("outcome")
            children.start(self, lambda: os.fork() or _work(work, payload, self._outcome))
        finally:
            os.close(payload)

    def finish(self, ended: Message) -> None:
        self.flush()
        if ended["status"] == 0:
            self.close(self._done(wire.loads(os.pread(self._outcome, wire.CHUNK, 0))))
        else:
            self.close({"refused": "killed"})

    def release(self) -> None:
        super().release()
        self.children.held.announced.pop(self.pid, None)
        if self._outcome >= 0:
            os.close(self._outcome)


def _work(work: Callable[[], Answer], payload_fd: int, outcome_fd: int) -> int:
    status = 1
    try:
        _signal.set_wakeup_fd(-1)
        # Holding the link or another command's stdin would keep them from ending.
        spawning.close_others([payload_fd, outcome_fd])
        try:
            outcome, payload = work()
        except Exception as error:
            outcome, payload = error_outcome(error), b""
        write_all(payload_fd, payload)
        write_all(outcome_fd, wire.dumps(outcome))
        status = 0
    finally:
        os._exit(status)
