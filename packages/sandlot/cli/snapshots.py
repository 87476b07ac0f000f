"""`sandlot snapshot`, `snapshots` and `rollback`."""

import dataclasses
from typing import Annotated

import typer

from ..api.snapshot import Snapshot
from .boxes import for_each
from .completion import Box, Json, snapshot_names
from .output import from_now, say, say_json, say_table
from .run import attach

snapshots = typer.Typer()


def snapshot(
    box: Box,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="To use in place of its id.")
    ] = None,
) -> None:
    """Save a box's files, and print the snapshot's id."""
    with attach(box) as attached:
        say(attached.snapshot(name=name).id)


def rollback(
    box: Box, snapshot: Annotated[str, typer.Argument(metavar="SNAPSHOT", autocompletion=snapshot_names)]
) -> None:
    """End a box's processes, and put its files back as a snapshot has them."""
    with attach(box) as attached:
        attached.rollback(snapshot)


@snapshots.callback(invoke_without_command=True)
def _list(context: typer.Context, as_json: Json = False) -> None:
    """List your snapshots, or delete some with `snapshots rm`."""
    if context.invoked_subcommand:
        return
    found = Snapshot.list()
    if as_json:
        say_json([dataclasses.asdict(each) for each in found])
    else:
        rows = ((each.id, each.name or "", each.provider, from_now(each.created)) for each in found)
        say_table(("ID", "NAME", "PROVIDER", "CREATED"), rows)


@snapshots.command("rm")
def _remove(
    names: Annotated[list[str], typer.Argument(metavar="SNAPSHOT", autocompletion=snapshot_names)],
) -> None:
    """Delete snapshots. Boxes that came from them are not affected."""
    for_each(names, lambda name: Snapshot.get(name).delete())
