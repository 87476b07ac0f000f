"""`sandlot snapshot`, `snapshots` and `rollback`."""

import dataclasses
import os
from typing import Annotated

import typer

from ..api.snapshot import Snapshot
from ..state.home import state_folder
from .arguments import Box, Json, Name, snapshot_names
from .boxes import for_each
from .console import echo, echo_json, echo_table, from_now, say
from .names import find_box
from .run import attach

snapshots = typer.Typer()


def snapshot(box: Box, name: Name = None) -> None:
    """Save a box's files as a snapshot, and print its id."""
    with attach(box) as attached:
        echo(attached.snapshot(name=name).id)


def rollback(
    box: Box, snapshot: Annotated[str, typer.Argument(metavar="SNAPSHOT", autocompletion=snapshot_names)]
) -> None:
    """Restore a box's files from a snapshot. Its processes are killed."""
    with attach(find_box(box, destructive=True)) as attached:
        attached.rollback(snapshot)


@snapshots.callback(invoke_without_command=True)
def _list(context: typer.Context, as_json: Json = False) -> None:
    """List your snapshots, or delete some with `snapshots rm`."""
    if context.invoked_subcommand:
        return
    found = Snapshot.list()
    if as_json:
        echo_json([dataclasses.asdict(each) for each in found])
    else:
        rows = ((each.id, each.name or "", each.provider, from_now(each.created)) for each in found)
        echo_table(("ID", "NAME", "PROVIDER", "CREATED"), rows)
        for folder in sorted(state_folder("unapplied").glob("unapplied-*/"), key=os.path.getmtime):
            say(f"Saved work is also in the folder {folder}")


@snapshots.command("rm")
def _remove(
    names: Annotated[list[str], typer.Argument(metavar="SNAPSHOT", autocompletion=snapshot_names)],
) -> None:
    """Delete snapshots. Boxes created from them are not affected."""
    for_each(names, lambda name: Snapshot.get(name).delete())
