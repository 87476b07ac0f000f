"""The subcommands of `%sandbox`. Their docstrings are their `--help`."""

import math
import sys
from typing import Annotated, Any

import typer

from sandlot import AsyncSandbox, Changes, Conflict, InvalidArgument, Sandbox, TransferReport, save_unapplied
from sandlot.config import BoxFlags, parse_duration, with_box_flags

Patterns = Annotated[list[str] | None, typer.Option(metavar="PATTERN")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that have changed there.")]


def parse_seconds(name: str, given: str | None) -> float | None:
    value = math.inf if given is None else parse_duration(name, given)
    return None if value == math.inf else value


class LineCommands:
    """A notebook's current box, and the commands that act on it."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._box: Sandbox | None = None
        self._created: Sandbox | None = None
        self._created_is_kept = False
        self._last_diff: Changes | None = None
        self._undoable: list[TransferReport] = []
        self._last_snapshots: dict[str, str] = {}

    def all(self) -> list[Any]:
        lifecycle = [with_box_flags(self.create), self.use, self.status, self.close]
        transfers = [self.push, self.pull, self.diff, self.apply, self.undo]
        return [*lifecycle, *transfers, self.snapshot, self.rollback, self.audit]

    def current(self, *, make: bool = False) -> Sandbox:
        if self._box is None and not make:
            raise InvalidArgument("There is no box yet. Make one with %sandbox create.")
        return self._box or self.create(BoxFlags())

    def find(self, name: str) -> Sandbox:
        """Return the box in the notebook's variable `name`."""
        box = self._variables.get(name)
        if not isinstance(box, Sandbox | AsyncSandbox):
            raise InvalidArgument(f"{name!r} is not a variable that holds a box.")
        return box if isinstance(box, Sandbox) else Sandbox(box)

    def close_created(self) -> None:
        """Close the box that `create` made last, so that running its cell again leaves no box behind."""
        if self._created is None:
            return
        # If the work can't be saved, the error leaves the box open.
        if not (self._created_is_kept or self._created.closed) and (saved := save_unapplied(self._created)):
            print(saved, file=sys.stderr)
        self._created.close()

    def create(
        self,
        flags: BoxFlags,
        snapshot: Annotated[str | None, typer.Option(help="Start from this snapshot.")] = None,
        name: Annotated[str | None, typer.Option(help="What `use` and the CLI may call it.")] = None,
        keep: Annotated[bool, typer.Option("--keep", help="Let it outlive this kernel.")] = False,
        ttl: Annotated[str | None, typer.Option(help="Destroy it after this long, such as 2h.")] = None,
        idle_timeout: Annotated[
            str | None, typer.Option(help="Stop a kept box when unused this long.")
        ] = None,
    ) -> Sandbox:
        """Create a box, and make it the current one. The box that this command created before is closed."""
        given: dict[str, Any] = {"snapshot": snapshot, "name": name, "keep": keep}
        given["ttl"] = parse_seconds("--ttl", ttl)
        given["idle_timeout"] = parse_seconds("--idle-timeout", idle_timeout)
        arguments = flags.create_arguments() | {key: given[key] for key in given if given[key]}
        try:
            box = Sandbox.create(**arguments)
        except Conflict:
            if not name or self._created is None or self._created.name != name:
                raise
            # The cell is being run again, and the box from its last run has the name.
            if self._created_is_kept:
                raise Conflict(
                    f"The kept box {name!r} is still there. Go on with `%sandbox use {name}`, "
                    f"or remove it first with `!sandlot rm {name}`."
                ) from None
            self.close_created()
            box = Sandbox.create(**arguments)
        # Only now, so that a mistake in the flags costs no files.
        try:
            self.close_created()
        except BaseException:
            box.destroy()
            raise
        self._box = self._created = box
        self._created_is_kept = keep
        for report in (box.setup, *(each for each in box.pushed if each.secrets or each.refused)):
            if report:
                print(report, file=sys.stderr)
        return box

    def use(self, box: str) -> Sandbox:
        """Make BOX the current box: a variable, or a box's id or name."""
        is_variable = isinstance(self._variables.get(box), Sandbox | AsyncSandbox)
        self._box = self.find(box) if is_variable else Sandbox.attach(box)
        return self._box

    def status(self) -> Sandbox:
        """Show the box."""
        return self.current()

    def close(self) -> None:
        """Close the box. A kept box keeps running."""
        if self._box is self._created:
            self.close_created()
        elif self._box is not None:
            self._box.close()
        self._box = None

    def push(
        self,
        local: str,
        remote: Annotated[str, typer.Argument()] = ".",
        include: Patterns = None,
        exclude: Patterns = None,
        overwrite: Overwrite = False,
    ) -> object:
        """Copy a file, or a folder's contents, into the box."""
        box = self.current(make=True)
        return box.push(local, remote, include=include or (), exclude=exclude or (), overwrite=overwrite)

    def pull(
        self,
        remote: str,
        local: Annotated[str, typer.Argument()] = ".",
        include: Patterns = None,
        exclude: Patterns = None,
        overwrite: Overwrite = False,
    ) -> object:
        """Copy a file, or a folder's contents, out of the box."""
        box = self.current()
        report = box.pull(remote, local, include=include or (), exclude=exclude or (), overwrite=overwrite)
        return self._remember_for_undo(report)

    def diff(self, remote: Annotated[str | None, typer.Argument()] = None) -> object:
        """Show what has changed in a pushed folder."""
        self._last_diff = self.current().diff(remote)
        return self._last_diff

    def apply(self, paths: Annotated[list[str] | None, typer.Argument()] = None) -> object:
        """Write the changes that `diff` last showed, or only those at PATHS, to the pushed folder."""
        if self._last_diff is None:
            raise InvalidArgument("Look at the changes first, with %sandbox diff.")
        return self._remember_for_undo(self._last_diff.apply(paths or None))

    def undo(self, overwrite: Overwrite = False) -> object:
        """Undo the latest `apply` or `pull`. Run it again to go further back."""
        if not self._undoable:
            raise InvalidArgument("This kernel has no %sandbox apply or pull to undo. Try `!sandlot undo`.")
        report = self._undoable[-1].undo(overwrite=overwrite)
        self._undoable.pop()
        return report

    def _remember_for_undo(self, report: TransferReport) -> TransferReport:
        if report.undo_id:
            self._undoable.append(report)
        return report

    def snapshot(self, name: Annotated[str | None, typer.Argument()] = None) -> object:
        """Save the box's files."""
        snapshot = self.current().snapshot(name=name)
        self._last_snapshots[self.current().id] = snapshot.id
        return snapshot

    def rollback(self, snapshot: Annotated[str | None, typer.Argument()] = None) -> None:
        """Go back to a snapshot. By default, to the last that was taken of this box."""
        if not (target := snapshot or self._last_snapshots.get(self.current().id)):
            raise InvalidArgument("Name a snapshot, or take one first with %sandbox snapshot.")
        self.current().rollback(target)

    def audit(self) -> object:
        """Show what the box has done."""
        return self.current().audit()
