"""`sandlot undo`."""

import dataclasses
from typing import Annotated

import typer

from ..transfer.paths import quoted
from ..transfer.report import TransferReport
from .completion import Json
from .output import one_line, say, say_json


def undo(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where the transfer changed something.")] = ".",
    redo: Annotated[bool, typer.Option("--redo", help="Take back the latest undo instead.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace your later edits too. --redo brings them back.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False,
    as_json: Json = False,
) -> None:
    """Take back the latest apply or pull in this folder.

    If you have edited one of its files since, nothing is written. Run it again to go further back.
    """
    from ..transfer.undo import latest_backup

    latest = TransferReport(local=folder, undo_id=latest_backup(folder, redo=redo))
    report = latest.undo(overwrite=overwrite, dry_run=dry_run)
    if as_json:
        say_json(dataclasses.asdict(report))
        return
    for verb, paths in (("restore", report.copied), ("remove", report.deleted)):
        for path in paths:
            say(f"{verb}\t{one_line(path)}")
    restored, removed = ("Would restore", "remove") if dry_run else ("Restored", "removed")
    place = quoted([report.local or folder])
    say(f"{restored} {len(report.copied)} and {removed} {len(report.deleted)} in {place}.")
