"""`sandlot push`, `pull`, `diff`, `apply` and `undo`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from ..api.sandbox import Sandbox
from ..api.snapshot import Snapshot
from ..base.errors import InvalidArgument, NotFound
from ..state import box_records
from ..transfer.paths import quoted
from ..transfer.report import TransferReport
from ..transfer.transfers import MAX_FILES
from .arguments import Box, Json, snapshot_names
from .console import echo, echo_json, echo_paths, one_line, undo_hint
from .review import Review, show_patch, warn_of_omissions
from .run import attach

_Exclude = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Skip paths that match.")]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")]
_MaxSize = Annotated[str, typer.Option(metavar="SIZE", help="Maximum total size to fetch.")]
_MaxFiles = Annotated[int, typer.Option(metavar="COUNT", help="Maximum number of files to fetch.")]
_Remote = Annotated[
    str | None, typer.Option(metavar="DIR", help="The folder in the box, if you pushed several.")
]
_Since = Annotated[
    str | None,
    typer.Option(
        metavar="fork|SNAPSHOT",
        help="Compare with the moment when this fork was made, or with a snapshot, and not with the push.",
        autocompletion=snapshot_names,
    ),
]
_MAX_SIZE = "4GiB"


def push(
    box: Box,
    local: Annotated[str, typer.Argument(metavar="LOCAL", help="A file or folder on this machine.")],
    remote: Annotated[str, typer.Argument(metavar="REMOTE", help="The destination in the box.")] = ".",
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Send these even if they are ignored or look like secrets."),
    ] = None,
    exclude: _Exclude = None,
    git: Annotated[bool, typer.Option("--git", help="Also send the git history.")] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Delete files that only the box has.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete files that you have deleted, unless the box changed them.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files changed in the box.")] = False,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Copy a file, or a folder's contents, into a box. Only changes are sent."""
    options = _options(**locals())
    with attach(box) as attached:
        report = attached.push(**options)
    _print_report(report, as_json)


def pull(
    box: Box,
    remote: Annotated[str, typer.Argument(metavar="REMOTE", help="A file or folder in the box.")],
    local: Annotated[str, typer.Argument(metavar="LOCAL", help="The destination on this machine.")] = ".",
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Write these even if they are protected, as .envrc is."),
    ] = None,
    exclude: _Exclude = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace your existing files.")] = False,
    max_size: _MaxSize = _MAX_SIZE,
    max_files: _MaxFiles = MAX_FILES,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Copy a file, or a folder's contents, out of a box or snapshot."""
    options = _options(**locals())
    with _box_or_snapshot(box) as (attached, _):
        report = attached.pull(**options)
    _print_report(report, as_json)


def diff(
    box: Box,
    remote: _Remote = None,
    since: _Since = None,
    name_status: Annotated[
        bool, typer.Option("--name-status", help="Only list paths, marked A, M or D.")
    ] = False,
    max_size: _MaxSize = _MAX_SIZE,
    max_files: _MaxFiles = MAX_FILES,
    as_json: Json = False,
) -> None:
    """Show a box's changes to a pushed folder, as a patch."""
    with _box_or_snapshot(box) as (attached, source):
        changes = attached.diff(remote, since=since, max_size=max_size, max_files=max_files)
        # First, since quitting a pager half way ends this process.
        Review(source, changes).record(in_full=not (as_json or name_status))
    if as_json:
        keys = ("added", "modified", "deleted", "flagged", "refused", "ignored", "caches")
        commits = {"commits": [dataclasses.asdict(commit) for commit in changes.commits]} if since else {}
        echo_json({key: getattr(changes, key) for key in keys} | commits)
    elif name_status:
        kinds = {"A": changes.added, "M": changes.modified, "D": changes.deleted}
        for path, kind in sorted((path, kind) for kind, paths in kinds.items() for path in paths):
            echo(f"{kind}\t{one_line(path)}")
        warn_of_omissions(changes)
    else:
        show_patch(changes)


def apply(
    box: Box,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Apply only these paths, as `diff` prints them."),
    ] = None,
    remote: _Remote = None,
    since: _Since = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="BOX", help="Write to this box instead. In a fork, --since defaults to fork."),
    ] = None,
    unreviewed: Annotated[
        bool, typer.Option("--unreviewed", help="Apply changes even if they differ from your last diff.")
    ] = False,
    max_size: _MaxSize = _MAX_SIZE,
    max_files: _MaxFiles = MAX_FILES,
    as_json: Json = False,
) -> None:
    """Write a box's changes to the folder that was pushed, or to another box.

    If they are not what `sandlot diff` last showed, nothing is written.
    """
    if since and to is None:
        raise InvalidArgument(
            "--since compares the box with its own past, and not with your files, so nothing was written. "
            "Name a box with --to, or leave out --since."
        )
    with (
        _box_or_snapshot(box) as (attached, source),
        contextlib.nullcontext() if to is None else attach(to) as target,
    ):
        if target and since is None and "fork_point" in box_records.look_up(attached.id):
            since = "fork"
        changes = attached.diff(remote, since=since, max_size=max_size, max_files=max_files)
        report = Review(source, changes).apply(paths or (), unreviewed=unreviewed, to=target)
    _print_report(report, as_json)


def undo(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder that was changed.")] = ".",
    redo: Annotated[bool, typer.Option("--redo", help="Reverse the latest undo instead.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace your later edits too. --redo brings them back.")
    ] = False,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Undo the latest apply or pull in a folder.

    If you have edited one of its files since, nothing is written. Run it again to go further back.
    """
    from ..transfer.undo import latest_backup

    latest = TransferReport(local=folder, undo_id=latest_backup(folder, redo=redo))
    report = latest.undo(overwrite=overwrite, dry_run=dry_run)
    if as_json:
        echo_json(dataclasses.asdict(report))
        return
    echo_paths(restore=report.copied, remove=report.deleted)
    restored, removed = ("Would restore", "remove") if dry_run else ("Restored", "removed")
    place = quoted([report.local or folder])
    echo(f"{restored} {len(report.copied)} and {removed} {len(report.deleted)} in {place}.")


def _options(box: str, as_json: bool, **options: object) -> dict[str, Any]:
    """The arguments for a box's method, which are named as the command's other parameters are."""
    return {name: value for name, value in options.items() if value is not None}


@contextlib.contextmanager
def _box_or_snapshot(name: str) -> Iterator[tuple[Sandbox, Sandbox | Snapshot]]:
    """Yield a box to read from, and the box or snapshot called `name`. A snapshot gets a temporary box."""
    try:
        box, snapshot = attach(name), None
    except NotFound:
        snapshot = next((each for each in Snapshot.list() if name in (each.id, each.name)), None)
        if snapshot is None:
            raise
        box = Sandbox.create(snapshot=snapshot)
    with box:
        yield box, snapshot or box


def _print_report(report: TransferReport, as_json: bool) -> None:
    if as_json:
        echo_json(dataclasses.asdict(report))
        return
    if report.dry_run:
        echo_paths(copy=report.copied, delete=report.deleted)
    echo(f"{report}{undo_hint(report)}")
