"""`sandlot audit`: what a box did."""

import itertools
import os
from pathlib import Path
from typing import Annotated

import typer

from ..audit.timeline import find, list_logs, read
from ..base.errors import InvalidArgument
from .console import echo_json, echo_stderr, echo_table, one_line
from .names import match

_MAX_LISTED = 20


def audit(
    box: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help="A box's id or name, even if removed. Omit it to list logs."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every event as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write an HTML report to this file.")
    ] = None,
) -> None:
    """Show a box's commands, file changes and network requests."""
    if box is None:
        if html:
            raise InvalidArgument("--html needs a box's id or name. `sandlot audit` lists them.")
        _list(as_json)
        return
    logs = ((box_id, first.detail.get("name") if first else None) for box_id, first in list_logs())
    events = read(find(match(box, logs) or box))
    if html:
        _save(html, events.to_html())
    if as_json:
        print(events.to_json())
    elif not html:
        print(events.summary())


def _save(path: Path, page: str) -> None:
    try:
        # As private as the log that it is made from.
        with open(path.expanduser(), "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(page.encode())
    except OSError as error:
        raise InvalidArgument(f"--html: can't write {str(path)!r}: {error.strerror}.") from None
    echo_stderr(f"Wrote {one_line(str(path))}")


def _list(as_json: bool) -> None:
    logs = [
        {"id": box_id, "name": first and first.detail.get("name"), "created": first and first.time}
        for box_id, first in itertools.islice(list_logs(), None if as_json else _MAX_LISTED + 1)
    ]
    if as_json:
        echo_json(logs)
    elif not logs:
        print("There are no audit logs yet.")
    else:
        rows = [(str(log["id"]), str(log["created"] or "")[:19], str(log["name"] or "")) for log in logs]
        echo_table(("ID", "CREATED (UTC)", "NAME"), rows[:_MAX_LISTED])
        if len(logs) > _MAX_LISTED:
            print("There are older ones, which --json lists too.")
