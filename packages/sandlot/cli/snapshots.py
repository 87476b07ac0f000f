"""`sandlot snapshot`, `snapshots` and `rollback`."""

import dataclasses
import os
from typing import Annotated

import typer

from ..api.snapshot import MAX_SIZE, Snapshot
from ..base.errors import InvalidArgument
from ..base.sizes import format_size
from ..config.flags import unique_pairs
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
    """List your snapshots. Or delete, export or load one."""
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


@snapshots.command("export")
def _export(
    snapshot: Annotated[str, typer.Argument(metavar="SNAPSHOT", autocompletion=snapshot_names)],
    file: Annotated[str, typer.Argument(metavar="FILE", help="The tar file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write a snapshot to a file, for another machine or another provider."""
    path = Snapshot.get(snapshot).export(file, overwrite=overwrite)
    say(f"Wrote {format_size(path.stat().st_size)} to {file!r}.")


@snapshots.command("load")
def _load(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file from `sandlot snapshots export`.")],
    name: Name = None,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="The provider whose boxes will start from it.")
    ] = None,
    max_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that its files may take, unpacked.")
    ] = MAX_SIZE,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option of the provider, such as pushed_as."),
    ] = None,
) -> None:
    """Store the snapshot in a file, and print its new id."""
    if not all("=" in each for each in option or ()):
        raise InvalidArgument("--option takes KEY=VALUE, as in pushed_as=registry.example.com/shop:1.")
    options = unique_pairs("--option", (each.partition("=")[::2] for each in option or ()))
    echo(Snapshot.load(file, name=name, provider=provider, options=options, max_size=max_size).id)
