"""Writing to the user. Whatever may have come from a box is made harmless on the way."""

import contextlib
import json
import os
import re
import select
import shlex
import signal
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from ..base.errors import InvalidArgument, SandlotError
from ..base.printable import printable
from ..transfer.report import TransferReport

# The library's messages name its arguments, and here they are flags.
_ARGUMENT = re.compile(
    r"\b(overwrite|delete|git|approximate_limits)=True\b|(?<=raise )(max_size|max_files)\b"
)

ENDING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGQUIT")]
# As with `docker run`, so that it can be told from a command's own exit code.
OWN_FAILURE = 125
_SIGPIPE = 13


def write(fd: int, data: bytes) -> None:
    """All of `data`, even if whoever set up the pipe made it non-blocking."""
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


def say(text: object) -> None:
    write(1, f"{printable(str(text))}\n".encode())


def note(text: object) -> None:
    """For the person, not for the pipe."""
    with contextlib.suppress(SandlotError):
        write(2, f"{printable(str(text))}\n".encode())


def complain(problem: object) -> None:
    message = str(problem)
    if isinstance(problem, OSError) and problem.strerror:
        path = problem.filename
        message = problem.strerror + (f": {os.fsdecode(path)!r}" if isinstance(path, str | bytes) else "")
    if isinstance(problem, InvalidArgument | OSError):
        message = one_line(message)
    note("sandlot: " + _ARGUMENT.sub(lambda match: "--" + (match[1] or match[2]).replace("_", "-"), message))


def undo_hint(report: TransferReport) -> str:
    """A line to add to a report, if the transfer can be taken back."""
    if not (report.undo_id and report.local):
        return ""
    return f"\nTo take it back: sandlot undo {one_line(shlex.quote(report.local))}"


def one_line(text: str) -> str:
    return printable(text.replace("\n", r"\n").replace("\t", r"\t"))


def say_json(value: object) -> None:
    """It is ASCII, so it is exact and also safe on a terminal."""
    say(json.dumps(value, indent=2, default=datetime.isoformat))


def say_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [[one_line(cell) or "-" for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    say("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def from_now(moment: datetime | None) -> str:
    """Such as "5m ago" or "in 2h"."""
    if moment is None:
        return "never"
    seconds = (moment - datetime.now(UTC)).total_seconds()
    units = (("d", 86400), ("h", 3600), ("m", 60))
    unit, size = next(((unit, size) for unit, size in units if abs(seconds) >= 2 * size), ("s", 1))
    return f"in {seconds / size:.0f}{unit}" if seconds > 0 else f"{-seconds / size:.0f}{unit} ago"
