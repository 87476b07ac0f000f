"""`sandlot push`, `pull`, `diff` and `apply`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ..api.sandbox import Sandbox
from ..api.snapshot import Snapshot
from ..base.errors import NotFound
from ..transfer.report import TransferReport
from ..transfer.transfers import MAX_FILES
from .completion import Box, Json
from .output import one_line, say, say_json, undo_hint
from .review import Review, show_patch, warn
from .run import attach

_Exclude = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Leave these out.")]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")]
_MaxSize = Annotated[str, typer.Option(metavar="SIZE", help="Refuse to fetch more.")]
_MaxFiles = Annotated[int, typer.Option(metavar="COUNT", help="Refuse to fetch more.")]
_Remote = Annotated[
    str | None, typer.Option(metavar="DIR", help="Which pushed folder in the box, if there are several.")
]
_MAX_SIZE = "4GiB"


def push(
    box: Box,
    local: Annotated[str, typer.Argument(metavar="LOCAL", help="A file, or a folder whose contents go.")],
    remote: Annotated[str, typer.Argument(metavar="REMOTE", help="Where in the box.")] = ".",
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Send these, though ignored or likely secrets."),
    ] = None,
    exclude: _Exclude = None,
    git: Annotated[bool, typer.Option("--git", help="Send the repository's history too.")] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Delete what only the box has.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what the box has changed.")] = False,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Copy files into a box. Only what has changed is sent."""
    options = _options(**locals())
    with attach(box) as attached:
        report = attached.push(**options)
    _tell(report, as_json)


def pull(
    box: Box,
    remote: Annotated[str, typer.Argument(metavar="REMOTE", help="A file, or a folder whose contents come.")],
    local: Annotated[str, typer.Argument(metavar="LOCAL", help="Where on this machine.")] = ".",
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Write these, though tools run them unprompted."),
    ] = None,
    exclude: _Exclude = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files of your own.")] = False,
    max_size: _MaxSize = _MAX_SIZE,
    max_files: _MaxFiles = MAX_FILES,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Copy files out of a box, or a snapshot."""
    options = _options(**locals())
    with _box_or_snapshot(box) as (attached, _):
        report = attached.pull(**options)
    _tell(report, as_json)


def diff(
    box: Box,
    remote: _Remote = None,
    name_status: Annotated[
        bool, typer.Option("--name-status", help="Print A, M or D and each path.")
    ] = False,
    max_size: _MaxSize = _MAX_SIZE,
    max_files: _MaxFiles = MAX_FILES,
    as_json: Json = False,
) -> None:
    """Print a patch of what a box has changed in a pushed folder."""
    with _box_or_snapshot(box) as (attached, source):
        changes = attached.diff(remote, max_size=max_size, max_files=max_files)
        # First, since quitting a pager half way ends this process.
        Review(source, changes).record(in_full=not (as_json or name_status))
    if as_json:
        keys = ("added", "modified", "deleted", "flagged", "refused", "ignored", "caches")
        say_json({key: getattr(changes, key) for key in keys})
    elif name_status:
        kinds = {"A": changes.added, "M": changes.modified, "D": changes.deleted}
        for path, kind in sorted((path, kind) for kind, paths in kinds.items() for path in paths):
            say(f"{kind}\t{one_line(path)}")
        warn(changes)
    else:
        show_patch(changes)


def apply(
    box: Box,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="PATH", help="Only these, as `diff` names them.")
    ] = None,
    remote: _Remote = None,
    unreviewed: Annotated[
        bool, typer.Option("--unreviewed", help="Apply them even if they differ from your last diff.")
    ] = False,
    max_size: _MaxSize = _MAX_SIZE,
    max_files: _MaxFiles = MAX_FILES,
    as_json: Json = False,
) -> None:
    """Write a box's changes to the folder that was pushed.

    If they are not what `sandlot diff` last showed, nothing is written.
    """
    with _box_or_snapshot(box) as (attached, source):
        changes = attached.diff(remote, max_size=max_size, max_files=max_files)
        report = Review(source, changes).apply(paths or (), unreviewed=unreviewed)
    _tell(report, as_json)


def _options(box: str, as_json: bool, **options: object) -> dict[str, Any]:
    """The arguments for a box's method, which are named as the command's other parameters are."""
    return {name: value for name, value in options.items() if value is not None}


@contextlib.contextmanager
def _box_or_snapshot(name: str) -> Iterator[tuple[Sandbox, Sandbox | Snapshot]]:
    """A box to read from, and what `name` names. A snapshot is read through a temporary box."""
    try:
        box, snapshot = attach(name), None
    except NotFound:
        snapshot = next((each for each in Snapshot.list() if name in (each.id, each.name)), None)
        if snapshot is None:
            raise
        box = Sandbox.create(snapshot=snapshot)
    with box:
        yield box, snapshot or box


def _tell(report: TransferReport, as_json: bool) -> None:
    if as_json:
        say_json(dataclasses.asdict(report))
        return
    if report.dry_run:
        for verb, paths in (("copy", report.copied), ("delete", report.deleted)):
            for path in paths:
                say(f"{verb}\t{one_line(path)}")
    say(f"{report}{undo_hint(report)}")
