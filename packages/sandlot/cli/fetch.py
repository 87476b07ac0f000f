"""`sandlot fetch`."""

import dataclasses
from typing import Annotated

import typer

from ..transfer.transfers import MAX_FILES
from .arguments import Box, Json
from .console import UsageError, echo, echo_json
from .transfer import _MAX_SIZE, _box_or_snapshot, _DryRun, _MaxFiles, _MaxSize, _Remote


def fetch(
    box: Box,
    branch: Annotated[
        str | None, typer.Option("--branch", "-b", metavar="NAME", help="The branch to make on this machine.")
    ] = None,
    ref: Annotated[
        str, typer.Option("--ref", metavar="REF", help="The branch, tag or commit in the box.")
    ] = "HEAD",
    uncommitted: Annotated[
        bool, typer.Option("--uncommitted", help="Add what the box has not committed, as one last commit.")
    ] = False,
    remote: _Remote = None,
    max_size: _MaxSize = _MAX_SIZE,
    max_files: _MaxFiles = MAX_FILES,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Bring a box's commits to a new branch of the pushed repository.

    Your files, index and other branches stay as they are.
    """
    if branch is None and not dry_run:
        raise UsageError("Name the new branch with --branch, or only list the commits with --dry-run.")
    with _box_or_snapshot(box) as (attached, _):
        report = attached.fetch(
            branch,
            remote=remote,
            ref=ref,
            uncommitted=uncommitted,
            max_size=max_size,
            max_files=max_files,
            dry_run=dry_run,
        )
    if as_json:
        echo_json(dataclasses.asdict(report))
    else:
        echo(report)
