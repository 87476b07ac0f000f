"""Connects a command in a box to this process's input, output and signals."""

import contextlib
import dataclasses
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from ..api.process import Process
from ..base.errors import SandlotError, Unsupported
from ..base.printable import printable
from ..model.results import Chunk, Result
from .console import handling_signals, read_input, terminal_size, write

# As long as `docker stop` waits.
_GRACE = 10
_NO_TERMINAL = "On Windows, sandlot can't connect your terminal to a box. Run it in WSL 2."


def run_attached(
    spawn: Callable[..., Process], *, tty: bool, interactive: bool, stdout: int
) -> tuple[Result, bool]:
    """Run a command to its end. Returns its result, and whether a signal was forwarded to it."""
    if tty:
        if sys.platform == "win32":
            raise Unsupported(_NO_TERMINAL)
        from . import terminal
    process = spawn(pty=tty and terminal_size(), max_output=0)
    signals: list[int] = []
    try:
        if tty and os.isatty(0):
            terminal.attach(process, stdout)
        else:
            with _forwarding_signals(process, signals):
                threading.Thread(target=_forward_input, args=[process, interactive], daemon=True).start()
                for chunk in process:
                    show(chunk, stdout if chunk.stream == "stdout" else 2, exact=tty)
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


def connect(process: Process, *, tty: bool) -> Result | None:
    """Connect this program's streams to a process in a box, which may outlive it. Call it in the main thread.

    Args:
        process: From `spawn`, or from `box.process`.
        tty: Whether the process has a terminal. Yours is then handed to it. Otherwise it gets piped
            input, its output is escaped for a terminal, and Ctrl-C and SIGTERM end it.

    Returns:
        The result. It is None if the user left the process running, by closing the terminal, or with `tty`
        by pressing Ctrl-Z, or Ctrl-] three times.
    """
    if sys.platform == "win32":
        raise Unsupported(_NO_TERMINAL)
    from . import terminal

    main, listening = threading.get_ident(), True

    def leave() -> None:
        signal.pthread_kill(main, signal.SIGUSR1)

    def raise_left(*_: object) -> None:
        nonlocal listening
        if listening:
            listening = False
            raise _Left

    signals: list[int] = []
    with contextlib.ExitStack() as stack, contextlib.suppress(_Left):
        if not tty:
            stack.enter_context(_forwarding_signals(process, signals))
        # The first stays in place, since the thread that reads keys may send it late.
        signal.signal(signal.SIGUSR1, raise_left)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, raise_left))
        try:
            if tty:
                terminal.attach(process, 1, leave=leave)
            else:
                threading.Thread(target=_forward_input, args=[process, False], daemon=True).start()
                for chunk in process:
                    show(chunk, 1 if chunk.stream == "stdout" else 2, exact=False)
        except SystemExit:
            if not tty:
                with contextlib.suppress(SandlotError):
                    process.kill()
            raise
        finally:
            listening = False
        result = process.wait()
        if signals:
            # A script's background jobs ignore Ctrl-C, and a program that tidies up may exit with 0.
            process.kill()
            return dataclasses.replace(
                result, exit_code=result.exit_code or 128 + signals[0], reason="signal"
            )
        return result
    return process.result


class _Left(BaseException):
    """The user has left the process running."""


@contextlib.contextmanager
def _forwarding_signals(process: Process, received: list[int]) -> Iterator[None]:
    """Forward the first signal, so that the command can clean up. Exit on a second, or after `_GRACE`."""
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
    on_alarm = signal.signal(signal.SIGALRM, handle)
    try:
        with handling_signals(handle):
            yield
    finally:
        signal.alarm(0)
        first.put(0)
        signal.signal(signal.SIGALRM, on_alarm)


def _forward_input(process: Process, interactive: bool) -> None:
    with contextlib.suppress(OSError, SandlotError):
        try:
            if interactive or not os.isatty(0):
                for data in read_input():
                    process.write(data)
        finally:
            process.close_stdin()


def show(chunk: Chunk, fd: int, *, exact: bool) -> None:
    data = chunk.data
    if not exact and os.isatty(fd):
        # A terminal obeys escapes, which can fake a prompt or fill the clipboard. A CR only redraws a line.
        data = "\r".join(map(printable, chunk.text.split("\r"))).encode()
    write(fd, data)
