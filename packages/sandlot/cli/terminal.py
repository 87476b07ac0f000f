"""Connects the user's terminal to a command in a box, and restores it afterwards."""

import contextlib
import os
import queue
import re
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from ..api.process import Process
from ..base.errors import SandlotError
from .console import read_input, terminal_size, write
from .escapes import EscapeFilter

# Ctrl-C goes to the box, which may ignore it. Ctrl-] three times is the way out, as in systemd-nspawn.
# A program can have the terminal send keys in kitty's form or xterm's.
_EXIT_KEYS = re.compile(rb"(?:\x1d|\x1b\[93;5u|\x1b\[27;5;93~){3}")
# A program that suspended itself would hang, since it has no shell to go back to.
_SUSPEND_KEY = re.compile(rb"\x1a|\x1b\[122;5u|\x1b\[27;5;122~")
# Cursor keys, line wrap, the cursor, the mouse, focus reports, the other screen and bracketed paste.
_DEFAULT_MODES = {b"7": b"h", b"25": b"h"} | dict.fromkeys(
    b"1 9 47 1000 1002 1003 1004 1005 1006 1015 1016 1047 1049 2004 2026 2031".split(), b"l"
)
_MODE_ESCAPE = re.compile(rb"\x1b\[\?([\d;]{1,60})([hl])")
_KEY_ENCODING = re.compile(rb"\x1b\[(?:>\d+u|>4;[12]m)")
_PLAIN_KEYS = b"\x1b[<9u\x1b[>4m"
_MAX_ESCAPE = 64
_PLAIN_TEXT = b"\x1b[0m"


def attach(process: Process, stdout: int, *, leave: Callable[[], None] | None = None) -> None:
    """Pass keys, output and size between the terminal and `process`, until it ends.

    When the user presses the exit keys or the terminal goes, the process is killed. With `leave`, another
    thread calls that instead, also for Ctrl-Z.
    """
    modes, escapes, tidy = _ModeTracker(), EscapeFilter(), b""
    with _raw(), _resizing(process), _passing_keys(process, leave):
        try:
            for number, chunk in enumerate(process):
                if number == 0 and process.skipped:
                    # Its start is no longer kept. As after `fg`, a program sets its modes and draws again.
                    with contextlib.suppress(OSError, SandlotError):
                        process.send_signal(signal.SIGCONT)
                    # Until it has done so, it draws on the user's own screen.
                    tidy = b"\r\n\x1b[J"
                data = escapes.feed(chunk.data)
                modes.observe(data)
                write(stdout, data)
        finally:
            if os.isatty(stdout):
                with contextlib.suppress(SandlotError):
                    write(stdout, modes.undo() + tidy)


class _ModeTracker:
    """Tracks the terminal modes that a program sets, so that they can be reset if it doesn't do so."""

    def __init__(self) -> None:
        self._current: dict[bytes, bytes] = {}
        self._tail = b""
        self._styled = False
        self._keys_encoded = False

    def observe(self, data: bytes) -> None:
        self._styled |= b"\x1b" in data
        data = self._tail + data
        self._keys_encoded |= bool(_KEY_ENCODING.search(data))
        for numbers, state in _MODE_ESCAPE.findall(data):
            self._current |= {number: state for number in numbers.split(b";") if number in _DEFAULT_MODES}
        self._tail = data[-_MAX_ESCAPE:]

    def undo(self) -> bytes:
        # Only those: leaving the other screen when not on it moves the cursor.
        changed = [number for number, state in self._current.items() if state != _DEFAULT_MODES[number]]
        modes = b"".join(b"\x1b[?" + each + _DEFAULT_MODES[each] for each in changed)
        # Each of the two screens has its own way to send keys.
        keys = _PLAIN_KEYS * self._keys_encoded
        return keys + modes + keys + _PLAIN_TEXT * self._styled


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
                process.resize(*terminal_size())

    before = signal.signal(signal.SIGWINCH, lambda *_: wanted.put(True))
    # It may have changed while the command started.
    wanted.put(True)
    threading.Thread(target=resize, daemon=True).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, before)
        wanted.put(False)


@contextlib.contextmanager
def _passing_keys(process: Process, leave: Callable[[], None] | None) -> Iterator[None]:
    # The thread must stop reading with the block, or it would take the answer to a later question.
    over, end = os.pipe()

    def pass_keys() -> None:
        recent = b""
        with contextlib.suppress(OSError, SandlotError):
            try:
                for data in read_input(until=over):
                    recent = recent[-_MAX_ESCAPE:] + data
                    if _EXIT_KEYS.search(recent) or (leave and _SUSPEND_KEY.fullmatch(data)):
                        break
                    process.write(data)
            finally:
                is_over = select.select([over], [], [], 0)[0]
                os.close(over)
                if process.result is None and not is_over:
                    (leave or process.kill)()

    threading.Thread(target=pass_keys, daemon=True).start()
    try:
        yield
    finally:
        os.close(end)
