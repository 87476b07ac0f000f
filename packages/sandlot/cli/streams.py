"""Joining a command in a box to this process's input, output and signals."""

import contextlib
import os
import queue
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..api.process import Process
from ..base.errors import SandlotError, Unsupported
from ..base.printable import printable
from ..model.results import Chunk, Result
from .output import ENDING_SIGNALS, write

_PASSED_ON = (signal.SIGINT, *ENDING_SIGNALS)
# As long as `docker stop` waits.
_GRACE = 10


def follow(spawn: Callable[[Any], Process], *, tty: bool, typed: bool, stdout: int) -> tuple[Result, bool]:
    """Start a command and stay with it. Gives its result, and whether a signal was passed on to it."""
    if tty:
        if sys.platform == "win32":
            raise Unsupported("On Windows, sandlot can't lend its terminal to a box. Run it in WSL 2.")
        from . import tty as _tty
    process = spawn(tty and _tty.size())
    signals: list[int] = []
    try:
        if tty and os.isatty(0):
            _tty.converse(process, stdout)
        else:
            with _passing_signals(process, signals):
                threading.Thread(target=_pass_input, args=[process, typed], daemon=True).start()
                for chunk in process:
                    _show(chunk, stdout if chunk.stream == "stdout" else 2, exact=tty)
        result = process.wait()
        if signals:
            # A script's background jobs ignore Ctrl-C.
            process.kill()
        return result, bool(signals)
    except BaseException:
        # Not in a `finally`: what a command that ran to its end left in a kept box runs on.
        with contextlib.suppress(SandlotError):
            process.kill()
        raise


@contextlib.contextmanager
def _passing_signals(process: Process, received: list[int]) -> Iterator[None]:
    """The first signal goes to the command, so that it can tidy up. A second, or the grace's end, exits."""
    if sys.platform == "win32":
        # It has no alarm. Ctrl-C then ends the command at once.
        yield
        return
    # A handler may interrupt a call into the box, so another thread makes its call.
    first: queue.SimpleQueue[int] = queue.SimpleQueue()

    def send() -> None:
        with contextlib.suppress(SandlotError):
            if number := first.get():
                process.send_signal(number)

    def handle(number: int, _: object) -> None:
        if received or number == signal.SIGALRM:
            sys.exit(128 + (received or [number])[0])
        received.append(number)
        first.put(number)
        signal.alarm(_GRACE)

    threading.Thread(target=send, daemon=True).start()
    # Under nohup, or in a script's background job, some are ignored and should stay so.
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in (*numbers, signal.SIGALRM)}
    try:
        yield
    finally:
        signal.alarm(0)
        first.put(0)
        for number, handler in before.items():
            signal.signal(number, handler)


def read_input() -> Iterator[bytes]:
    # The raw descriptor: a thread that is blocked in sys.stdin would hold its lock through shutdown.
    # Whoever set up the pipe may have made it non-blocking.
    while (sys.platform == "win32" or select.select([0], [], [])) and (data := os.read(0, 1 << 18)):
        yield data


def _pass_input(process: Process, typed: bool) -> None:
    with contextlib.suppress(OSError, SandlotError):
        try:
            if typed or not os.isatty(0):
                for data in read_input():
                    process.write(data)
        finally:
            process.close_stdin()


def _show(chunk: Chunk, fd: int, *, exact: bool) -> None:
    data = chunk.data
    if not exact and os.isatty(fd):
        # A terminal obeys escapes, which can fake a prompt or fill the clipboard. A CR only redraws a line.
        data = "\r".join(map(printable, chunk.text.split("\r"))).encode()
    write(fd, data)
