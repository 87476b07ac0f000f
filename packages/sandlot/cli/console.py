"""The command's input, output and signals. Text that may come from a box is made safe to print."""

import contextlib
import json
import os
import re
import select
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

from ..base.errors import InvalidArgument, SandlotError
from ..base.printable import printable
from ..transfer.report import TransferReport

# The library's messages name its arguments, and here they are flags.
_ARGUMENT = re.compile(
    r"\b(overwrite|delete|git|approximate_limits|uncommitted)=True\b|(?<=raise )(max_size|max_files)\b"
)

EXIT_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGQUIT")]
# As with `docker run`, so that it can be told from a command's own exit code.
SANDLOT_FAILED = 125
_SIGPIPE = 13


class UsageError(InvalidArgument):
    """A mistake in the command line."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} See --help.")


def read_input(until: int | None = None) -> Iterator[bytes]:
    """Yield standard input until it ends, or the descriptor `until` becomes readable."""
    # The raw descriptor: a thread that is blocked in sys.stdin would hold its lock through shutdown.
    # Whoever set up the pipe may have made it non-blocking.
    watched = [0] if until is None else [0, until]
    while sys.platform == "win32" or until not in select.select(watched, [], [])[0]:
        if not (data := os.read(0, 1 << 18)):
            return
        yield data


def write(fd: int, data: bytes) -> None:
    """Write all of `data`, even if whoever set up the pipe made it non-blocking."""
    rest = memoryview(data)
    try:
        while rest:
            if sys.platform != "win32":
                select.select([], [fd], [])
            with contextlib.suppress(BlockingIOError):
                rest = rest[os.write(fd, rest) :]
    except BrokenPipeError:
        sys.exit(128 + _SIGPIPE)
    except OSError as error:
        raise SandlotError(f"The output could not be written: {error.strerror}.") from None


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Send Ctrl-C and the other signals that would end this process to `handler`, within the block."""
    # Under nohup, or in a script's background job, some are ignored and should stay so.
    numbers = [each for each in (signal.SIGINT, *EXIT_SIGNALS) if signal.getsignal(each) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def echo(text: object) -> None:
    write(1, f"{printable(str(text))}\n".encode())


def echo_stderr(text: object) -> None:
    with contextlib.suppress(SandlotError):
        write(2, f"{printable(str(text))}\n".encode())


def say(message: object) -> None:
    """Print a message of sandlot's own on stderr, with any escape sequence in it shown as text."""
    echo_stderr(f"sandlot: {message}")


def echo_error(problem: object, *, about: str = "") -> None:
    message = str(problem)
    if isinstance(problem, OSError) and problem.strerror:
        path = problem.filename
        message = problem.strerror + (f": {os.fsdecode(path)!r}" if isinstance(path, str | bytes) else "")
    if isinstance(problem, InvalidArgument | OSError):
        message = one_line(message)
    message = f"{one_line(about)}: {message}" if about else message
    echo_stderr(
        "sandlot: " + _ARGUMENT.sub(lambda match: "--" + (match[1] or match[2]).replace("_", "-"), message)
    )


def terminal_size() -> tuple[int, int]:
    """Return the terminal's rows and columns, or 24 and 80 if there is none."""
    for fd in (0, 1, 2):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            if rows and columns:
                return rows, columns
    return 24, 80


def undo_hint(report: TransferReport) -> str:
    """A line that says how to undo a transfer, or nothing if it can't be undone."""
    if not (report.undo_id and report.local):
        return ""
    return f"\nTo take it back: sandlot undo {one_line(shlex.quote(report.local))}"


def one_line(text: str) -> str:
    return printable(text.replace("\n", r"\n").replace("\t", r"\t"))


def echo_wrapped(label: str, text: str) -> None:
    """Print `text` as a paragraph that hangs from `label`."""
    import textwrap

    indent = " " * len(label)
    echo(textwrap.fill(text, 100, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False))


def echo_json(value: object) -> None:
    """Print `value` as ASCII JSON, which is exact and also safe on a terminal."""
    echo(json.dumps(value, indent=2, default=datetime.isoformat))


def echo_paths(**paths_by_verb: Iterable[str]) -> None:
    for verb, paths in paths_by_verb.items():
        for path in paths:
            echo(f"{verb}\t{one_line(path)}")


def echo_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [[one_line(cell) or "-" for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    echo("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def from_now(moment: datetime | None) -> str:
    """A time relative to now, such as "5m ago" or "in 2h"."""
    if moment is None:
        return "never"
    seconds = (moment - datetime.now(UTC)).total_seconds()
    units = (("d", 86400), ("h", 3600), ("m", 60))
    unit, size = next(((unit, size) for unit, size in units if abs(seconds) >= 2 * size), ("s", 1))
    return f"in {seconds / size:.0f}{unit}" if seconds > 0 else f"{-seconds / size:.0f}{unit} ago"
