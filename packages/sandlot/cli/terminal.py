"""Connects the user's terminal to a command in a box, and restores it afterwards."""

import contextlib
import os
import queue
import re
import signal
import termios
import threading
import tty
from collections.abc import Iterator

from ..api.process import Process
from ..base.errors import SandlotError
from .console import read_input, write

# Ctrl-C goes to the box, which may ignore it. Ctrl-] three times is the way out, as in systemd-nspawn.
_DETACH_KEYS = b"\x1d" * 3
# Cursor keys, line wrap, the cursor, the mouse, focus reports, the other screen and bracketed paste.
_DEFAULT_MODES = {b"7": b"h", b"25": b"h"} | dict.fromkeys(
    b"1 9 47 1000 1002 1003 1004 1005 1006 1015 1047 1049 2004 2026".split(), b"l"
)
_MODE_ESCAPE = re.compile(rb"\x1b\[\?([\d;]{1,60})([hl])")
_MAX_ESCAPE = 64
_PLAIN_TEXT = b"\x1b[0m"


def size() -> tuple[int, int]:
    """The terminal's rows and columns."""
    for fd in (0, 1, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            if rows and columns:
                return rows, columns
    return 24, 80


def attach(process: Process, stdout: int) -> None:
    """Pass keys, output and size between the terminal and `process`, until it ends."""
    modes = _ModeTracker()
    with _raw(), _resizing(process):
        threading.Thread(target=_pass_keys, args=[process], daemon=True).start()
        try:
            for chunk in process:
                modes.observe(chunk.data)
                write(stdout, chunk.data)
        finally:
            if os.isatty(stdout):
                with contextlib.suppress(SandlotError):
                    write(stdout, modes.undo())


class _ModeTracker:
    """Tracks the terminal modes that a program sets, so that they can be reset if it doesn't do so."""

    def __init__(self) -> None:
        self._current: dict[bytes, bytes] = {}
        self._tail = b""
        self._styled = False

    def observe(self, data: bytes) -> None:
        self._styled |= b"\x1b" in data
        data = self._tail + data
        for numbers, state in _MODE_ESCAPE.findall(data):
            self._current |= {number: state for number in numbers.split(b";") if number in _DEFAULT_MODES}
        self._tail = data[-_MAX_ESCAPE:]

    def undo(self) -> bytes:
        # Only those: leaving the other screen when not on it moves the cursor.
        changed = [number for number, state in self._current.items() if state != _DEFAULT_MODES[number]]
        return (
            b"".join(b"\x1b[?" + each + _DEFAULT_MODES[each] for each in changed) + _PLAIN_TEXT * self._styled
        )


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        # Not flushed, so that what was typed ahead reaches the box.
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        # Flushed, so that the terminal's answers to the box's questions are not typed into the user's shell.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


@contextlib.contextmanager
def _resizing(process: Process) -> Iterator[None]:
    # A handler may interrupt a call into the box, so another thread makes its call.
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def resize() -> None:
        with contextlib.suppress(SandlotError):
            while wanted.get():
                process.resize(*size())

    before = signal.signal(signal.SIGWINCH, lambda *_: wanted.put(True))
    # It may have changed while the command started.
    wanted.put(True)
    threading.Thread(target=resize, daemon=True).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, before)
        wanted.put(False)


def _pass_keys(process: Process) -> None:
    recent = b""
    with contextlib.suppress(OSError, SandlotError):
        try:
            for data in read_input():
                recent = recent[-len(_DETACH_KEYS) :] + data
                if _DETACH_KEYS in recent:
                    break
                process.write(data)
        finally:
            # The user has left, or the terminal has gone.
            if process.result is None:
                process.kill()
