"""Lets a folder from an overlay's lower layer be renamed, which the kernel refuses with EXDEV.

The call is held while the folder is made into one of the box's own, with the same content at the same path.
Then the kernel's own rename goes on, so it still decides what is allowed. There are two steps:

1. `copy_up`, in a fork, copies the files to the top layer. That is slow, but changes nothing that shows.
2. `rebuild` replaces each folder with a new one, a few at a time, while the box's processes are stopped.
   Between those turns the tree is whole, and the guest answers the host.
"""

from __future__ import annotations

import marshal
import os

from .held_call import Call
from .link import Loop, read_available
from .rename_call import EXCHANGE, Rename, may_be_lower, reported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# The owner that a file shows when its real one has no id in the box, as with the host's files in /usr.
_UNMAPPED = 65534
_BETWEEN_TURNS = 0.01


class Renames:
    """Answers held renames: most of them at once, and those that need work one after another."""

    def __init__(self, loop: Loop, announced: dict[int, tuple[str, str]], started: int) -> None:
        self._loop = loop
        self._announced = announced
        self._started = started
        self._waiting: list[Call] = []
        self._current: Call | None = None
        # A caller may leave its call and make it again: see `working_folders`. Old kernels do so at a signal.
        self._outcome: tuple[object, int] = None, 0

    def on_call(self, call: Call) -> None:
        if self._outcome[0] == _identity(call):
            error, self._outcome = self._outcome[1], (None, 0)
            call.answer(error)
        elif self._needs_work(call):
            self._waiting.append(call)
            if self._current is None:
                self._start(call)
        else:
            call.answer()

    def _needs_work(self, call: Call) -> bool:
        try:
            with Rename(call, self._announced.get(call.pid)) as rename:
                for index in range(2 if rename.flags & EXCHANGE else 1):
                    start, path = rename.side(index)
                    status = os.lstat(path, dir_fd=start)
                    unmapped = _UNMAPPED in (status.st_uid, status.st_gid)
                    if may_be_lower(status, self._started) or (
                        unmapped and status.st_ctime_ns <= self._started
                    ):
                        return True
        except (OSError, OverflowError):
            # The kernel will say what is wrong with it, if anything is.
            pass
        return False

    def _start(self, call: Call) -> None:
        self._current = call
        try:
            from . import copy_up

            with Rename(call, self._announced.get(call.pid)) as rename:
                plan = copy_up.start(rename, self._started)
        except (OSError, OverflowError):
            self._finish(0)
            return
        received = bytearray()

        def on_readable() -> None:
            data = read_available(plan)
            received.extend(data or b"")
            if data == b"":
                self._loop.close(plan)
                self._on_plan(bytes(received))

        self._loop.watch(plan, on_readable)

    def _on_plan(self, data: bytes) -> None:
        try:
            error, twins, folders = marshal.loads(data)
        except (EOFError, ValueError):
            # The fork was killed.
            error, twins, folders = 0, [], []
        if twins or folders:
            from . import rebuild

            self._take_turn(rebuild.turns(twins, folders, self._waiting))
        else:
            self._finish(error)

    def _take_turn(self, turns: Iterator[bool]) -> None:
        assert self._current is not None
        try:
            if os.path.exists(f"/proc/{self._current.pid}") and next(turns, False):
                self._loop.later(_BETWEEN_TURNS, lambda: self._take_turn(turns))
                return
        except OSError as error:
            self._finish(reported(error))
        else:
            self._finish(0)

    def _finish(self, error: int) -> None:
        assert self._current is not None
        self._outcome, self._current = (_identity(self._current), error), None
        waiting = self._waiting[:]
        self._waiting.clear()
        # The last of a thread's calls is the one that it is still in.
        for call in {call.pid: call for call in waiting}.values():
            self.on_call(call)


def _identity(call: Call) -> object:
    return call.pid, call.name, call.arguments[: 2 if call.name == "rename" else 4]
