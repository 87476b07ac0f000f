"""The commands that list, follow and end a box's processes."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import threading
from collections.abc import Iterable
from typing import Annotated

import typer

from ..api.process import Process, ProcessRecord, make_record, stream_decoders
from ..api.sandbox import Sandbox
from ..base import signals
from ..base.errors import Conflict, InvalidArgument, SandlotError
from ..keeper import stored_processes
from ..model.results import Chunk
from . import boxes
from .arguments import Box, Json, box_names
from .console import echo, echo_error, echo_json, echo_table, from_now, one_line, read_input
from .names import find_box
from .streams import connect, show

_HELP = "Its id or the start of that, or its PID."
_Process = Annotated[
    str | None, typer.Argument(metavar="PROCESS", help=f"{_HELP} By default, the latest one.")
]
_MIN_PREFIX = 3
_OTHER_COLUMNS = 62


def ps(
    box: Annotated[
        str | None, typer.Argument(metavar="BOX", help="The box's id or name.", autocompletion=box_names)
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", "-a", hidden=True, help="For those used to Docker. It changes nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List a box's processes, or without BOX your boxes."""
    if box is None:
        boxes.ls(quiet=quiet, as_json=as_json)
        return
    if _has_stopped(box_id := find_box(box)):
        echo_error(f"{box} has stopped, so no process is running.")
        records = [make_record(each.describe()) for each in stored_processes.load(box_id)]
    else:
        with _attach(box) as attached:
            records = attached.processes(children=True)
    if as_json:
        echo_json([dataclasses.asdict(record) for record in records])
    elif quiet:
        for record in records:
            echo(record.id)
    else:
        echo_table(("ID", "PID", "PARENT", "STATE", "STARTED", "COMMAND"), map(_row, records))


def logs(
    box: Box,
    process: _Process = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the process ends.")] = False,
    tail: Annotated[
        str, typer.Option("--tail", "-n", metavar="N", help="Start with only the last N lines.")
    ] = "all",
) -> None:
    """Print the recent output of a process in a box.

    Ctrl-C leaves the process running.
    """
    if not (tail == "all" or (tail.isascii() and tail.isdigit() and len(tail) < 10)):
        raise InvalidArgument(f"--tail {tail:.40}: give a number of lines, or all.")
    lines = None if tail == "all" else int(tail)
    if _has_stopped(box_id := find_box(box)):
        _show_stored(box, box_id, process, lines)
        return
    with _attach(box) as attached:
        found = attached.process(_find(attached, process).id, tail=lines)
        _show(found, found if follow else found.recent())


def attach(
    box: Box,
    process: _Process = None,
    no_stdin: Annotated[bool, typer.Option("--no-stdin", help="Only read its output.")] = False,
) -> None:
    """Connect your input and output to a process in a box, and exit with its exit code.

    To leave it running, press Ctrl-Z if it has a terminal, and Ctrl-C if not. Its input stays open.
    """
    with _attach(box) as attached:
        record = _find(attached, process)
        found = attached.process(record.id)
        if record.pty and os.isatty(0) and not no_stdin:
            result = connect(found, tty=True)
        else:
            if not no_stdin:
                threading.Thread(target=_pass_input, args=[found], daemon=True).start()
            _show(found, found)
            result = found.wait()
    if result is None:
        echo_error(f"It is still running. To go back: sandlot attach {shlex.quote(box)} {record.id}")
    raise typer.Exit(result.exit_code if result else 0)


def write(
    box: Box,
    process: Annotated[str, typer.Argument(metavar="PROCESS", help=_HELP)],
    close: Annotated[bool, typer.Option("--close", help="Then end the process's input.")] = False,
) -> None:
    """Send standard input to a process in a box, without waiting for its answer."""
    with _attach(box) as attached:
        found = attached.process(_find(attached, process).id)
        for data in read_input():
            found.write(data)
        if close:
            found.close_stdin()


def kill(
    box: Box,
    processes: Annotated[list[str] | None, typer.Argument(metavar="PROCESS", help=_HELP)] = None,
    signal: Annotated[
        str | None,
        typer.Option("--signal", "-s", metavar="NAME", help="Only send this signal, such as TERM."),
    ] = None,
) -> None:
    """End processes in a box, with their children."""
    if not processes:
        raise InvalidArgument(
            f"Name a process from `sandlot ps {box}`. To end all of them, run: sandlot stop {box}"
        )
    name = None if signal is None else signals.name_of(_spelled(signal))
    if signal is not None and name is None:
        raise InvalidArgument(f"--signal {signal:.40}: give a signal such as TERM, SIGINT or 9.")

    with _attach(box) as attached:
        # Listed once, since ending one process may end those that are named after it.
        records = attached.processes(children=True)

        def end(given: str) -> None:
            with contextlib.suppress(ProcessLookupError):
                found = attached.process(_match(records, given, box).id)
                found.send_signal(name) if name else found.kill()

        boxes.for_each(processes, end)


def _spelled(signal: str) -> int | str:
    is_number = signal.isascii() and signal.isdigit() and len(signal) < 4
    return int(signal) if is_number else "SIG" + signal.upper().removeprefix("SIG")


def _has_stopped(box_id: str) -> bool:
    return any(each.id == box_id and each.state == "stopped" for each in Sandbox.list())


def _attach(box: str) -> Sandbox:
    """Attach to a box, unless that would restart it: it would have no running processes."""
    box_id = find_box(box)
    if _has_stopped(box_id):
        raise Conflict(f"{box} has stopped. Its processes have ended. See: sandlot logs {shlex.quote(box)}")
    return Sandbox.attach(box_id)


def _find(box: Sandbox, given: str | None) -> ProcessRecord:
    return _choose(box.processes(children=given is not None), given, box.name or box.id)


def _choose(records: list[ProcessRecord], given: str | None, name: str) -> ProcessRecord:
    if given is not None:
        return _match(records, given, name)
    commands = [each for each in records if each.id != str(each.pid)]
    if not commands:
        raise InvalidArgument(f"{name} has no command to show. Start one with `sandlot exec -d`.")
    # A server that has crashed in the background is more likely meant than a later `sandlot exec ls`.
    record = max(commands, key=lambda each: (each.running, each.detached, each.started))
    if len(commands) > 1:
        echo_error(f"This is process {record.id}: {_command(record, 60)}")
    return record


def _match(records: list[ProcessRecord], given: str, name: str) -> ProcessRecord:
    given = given.strip()
    found = [each for each in records if given in (each.id, str(each.pid or each.id))]
    # A PID must be whole: that process may just have ended, and no other must be killed in its place.
    if not found and len(given) >= _MIN_PREFIX and not given.isdigit():
        found = [each for each in records if each.id.startswith(given)]
    if len(found) > 1:
        raise InvalidArgument(
            f"{given!r} is the start of several ids: {', '.join(each.id for each in found)}."
        )
    if not found:
        raise InvalidArgument(f"{name} has no process {given!r:.80}. See: sandlot ps {shlex.quote(name)}")
    return found[0]


def _row(record: ProcessRecord) -> tuple[str, ...]:
    ended = "failed" if record.exit_code is None else f"exited ({record.exit_code})"
    width = max(30, shutil.get_terminal_size((160, 0)).columns - _OTHER_COLUMNS)
    state = "running" if record.running else ended
    identity = record.id, str(record.pid or ""), record.parent or ""
    return *identity, state, from_now(record.started), _command(record, width)


def _command(record: ProcessRecord, width: int) -> str:
    text = one_line(record.command if isinstance(record.command, str) else shlex.join(record.command))
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _show(process: Process, chunks: Iterable[Chunk]) -> None:
    reported = 0
    for chunk in chunks:
        if process.skipped > reported:
            _report_skipped(process.skipped - reported)
            reported = process.skipped
        show(chunk, 1 if chunk.stream == "stdout" else 2, exact=False)


def _show_stored(name: str, box_id: str, given: str | None, lines: int | None) -> None:
    """Print the output that a stopped box has left, without restarting it."""
    stored = {each.id: each for each in stored_processes.load(box_id)}
    record = _choose([make_record(each.describe()) for each in stored.values()], given, name)
    history, decoders = stored[record.id].history, stream_decoders()
    origin = 0 if lines is None else history.start_of_lines(lines)
    if history.start > origin:
        _report_skipped(history.start - origin)
    for stream, data in history.since(origin):
        show(Chunk(stream, data, decoders[stream].decode(data)), 1 if stream == "stdout" else 2, exact=False)


def _report_skipped(count: int) -> None:
    echo_error(f"{count:,} bytes of output are no longer kept, and are left out.")


def _pass_input(process: Process) -> None:
    try:
        for data in read_input():
            process.write(data)
    except Conflict as error:
        echo_error(error)
    except (OSError, SandlotError):
        # The process or its box has ended, which reading its output reports.
        pass
