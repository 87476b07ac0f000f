"""The subcommands of `%sandbox`. Their docstrings are their `--help`."""

import contextlib
import os
import shlex
import sys
from typing import Annotated, Any

import typer

from sandlot import (
    AsyncSandbox,
    Changes,
    Conflict,
    InvalidArgument,
    Sandbox,
    SandlotError,
    Snapshot,
    TransferReport,
    Unsupported,
    WorkTracker,
)
from sandlot.config import BoxFlags, DockerFlags, FileFlags, IdentityFlags, with_box_flags

from . import _advice, _kept
from ._live_output import LiveOutput

Patterns = Annotated[list[str] | None, typer.Option(metavar="PATTERN")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that have changed there.")]


def _say(message: object) -> None:
    print(message, file=sys.stderr)


class LineCommands:
    """A notebook's current box, and the commands that act on it."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._box: Sandbox | None = None
        self._created: Sandbox | None = None
        self._attached: Sandbox | None = None
        self._trackers: dict[str, WorkTracker] = {}
        self._last_diff: Changes | None = None
        self._undoable: list[TransferReport] = []
        self._last_snapshots: dict[str, str] = {}

    def all(self) -> list[Any]:
        lifecycle = [with_box_flags(self.create), self.use, self.status, self.close, self.install, self.allow]
        transfers = [self.push, self.pull, self.diff, self.apply, self.undo]
        return [*lifecycle, *transfers, self.snapshot, self.rollback, self.audit]

    def current(self, *, make: bool = False) -> Sandbox:
        if self._box is None and not make:
            raise InvalidArgument("There is no box yet. Make one with %sandbox create.")
        return self._box or self.create(BoxFlags(), IdentityFlags(), FileFlags(), DockerFlags())

    def find(self, name: str) -> Sandbox:
        """Return the box in the notebook's variable `name`."""
        box = self._variables.get(name)
        if not isinstance(box, Sandbox | AsyncSandbox):
            raise InvalidArgument(f"{name!r} is not a variable that holds a box.")
        return box if isinstance(box, Sandbox) else Sandbox(box)

    def close_created(self, *, hurried: bool = False) -> None:
        """Close the box that `create` made last, so that running its cell again leaves no box behind."""
        if self._created is not None:
            self._close(self._created, hurried=hurried)

    def _close(self, box: Sandbox, *, hurried: bool = False) -> None:
        # If the work can't be saved, the error leaves the box open.
        if not box.closed and _kept.is_kept(box):
            name = shlex.quote(box.name or box.id)
            _say(f"The kept box goes on running. To return to it: %sandbox use {name}")
        elif not box.closed:
            self._save(box, hurried=hurried)
        box.close()
        self._trackers.pop(box.id, None)

    def _tracker(self, box: Sandbox) -> WorkTracker:
        if box.id not in self._trackers:
            self._trackers[box.id] = WorkTracker(box, new=False)
        return self._trackers[box.id]

    def _save(self, box: Sandbox, **options: bool) -> None:
        if saved := self._tracker(box).save(**options):
            _say(_advice.about_saved(saved))

    def create(
        self,
        flags: BoxFlags,
        identity: IdentityFlags,
        files: FileFlags,
        docker: DockerFlags,
        keep: Annotated[bool, typer.Option("--keep", help="Let it outlive this kernel.")] = False,
        replace: Annotated[
            bool, typer.Option("--replace", help="Remove the kept box that has this name, and start anew.")
        ] = False,
    ) -> Sandbox:
        """Create a box, and make it the current one. The box that this command created before is closed."""
        pulls = files.pulls
        arguments = files.create_arguments(docker.added_to(flags)) | identity.arguments()
        if keep:
            arguments = _kept.labelled(arguments)
        if replace and not identity.name:
            raise InvalidArgument("--replace needs the --name of the box.")
        earlier = _kept.find(arguments, self._created)
        if earlier and not replace:
            box = _kept.resume(earlier, arguments, self._created)
            _say(f"This is the kept box from before, with its files. {_kept.how_to_replace(earlier)}")
            reports = [box.push(**push | {"remote": f"{push['remote']}/"}) for push in arguments["push"]]
            if box is not self._created:
                self.close_created()
        else:
            box = self._create_instead(arguments, earlier.id if earlier else None)
            reports = box.pushed
            if box.setup:
                _say(box.setup)
        self._box = self._created = box
        for report in reports:
            if report.secrets or report.refused or report.kept:
                _say(report)
        for pull in pulls:
            _say(self.pull(pull.remote, pull.local, overwrite=files.overwrite))
        return box

    def _create_instead(self, arguments: dict[str, Any], kept_id: str | None) -> Sandbox:
        """Create a box before ending the last, so that a mistake in the flags costs nothing."""
        try:
            box = Sandbox.create(**arguments)
        except Conflict:
            last, name = self._created, arguments["name"]
            if kept_id:
                kept = _kept.attach(kept_id, arguments, last)
                self._save(kept)
                kept.destroy()
            elif name and last and not last.closed and last.name == name:
                # The cell is being run again, and the box from its last run has the name.
                self.close_created()
            else:
                raise
            box = Sandbox.create(**arguments)
        try:
            tracker = WorkTracker(box)
            self.close_created()
        except BaseException:
            box.destroy()
            raise
        self._trackers[box.id] = tracker
        return box

    def use(self, box: str) -> Sandbox:
        """Make BOX the current box: a variable, or a box's id or name."""
        is_variable = isinstance(self._variables.get(box), Sandbox | AsyncSandbox)
        if is_variable:
            self._box = self.find(box)
        elif self._created and not self._created.closed and box in (self._created.id, self._created.name):
            self._box = self._created
        else:
            self._box = self._attached = Sandbox.attach(box)
        return self._box

    def status(self) -> Sandbox:
        """Show the box."""
        return self.current()

    def close(self) -> None:
        """Close the box. A kept box keeps running."""
        if self._box is not None and self._box is self._attached:
            self._box.close()
            self._trackers.pop(self._box.id, None)
        elif self._box is not None:
            self._close(self._box)
        self._box = None

    def install(
        self,
        packages: Annotated[list[str] | None, typer.Argument(metavar="[PACKAGE]...")] = None,
        requirements: Annotated[
            list[str] | None, typer.Option("--requirement", "-r", metavar="FILE", help="A file in the box.")
        ] = None,
        upgrade: Annotated[bool, typer.Option("--upgrade", "-U", help="Get the latest versions.")] = False,
        quiet: Annotated[bool, typer.Option("--quiet", "-q", hidden=True)] = False,
    ) -> None:
        """Install packages with pip, even in a box with no network. It reaches the index only meanwhile."""
        wanted = [*(packages or ()), *(f"-r{file}" for file in requirements or ())]
        if not wanted:
            raise InvalidArgument("Name the packages, as in %sandbox install pandas.")
        box = self.current(make=True)
        words = shlex.join([*wanted, *["--upgrade"] * upgrade])
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(box.grant(network="@pip"))
            except Unsupported:
                # A box whose policy can't be widened may reach the index as it is.
                if box.info.network == "none":
                    raise
            live = stack.enter_context(contextlib.closing(LiveOutput()))
            cell = box.python(
                f"%pip install --quiet --no-cache-dir {words}", timeout=None, on_output=live.show
            )
        if not cell.ok:
            why = _advice.for_notebook(" ".join(cell.notes)) or "pip says why above."
            raise SandlotError(f"The install failed. {why}")
        print(f"Installed {', '.join([*(packages or ()), *(requirements or ())])}.")

    def allow(
        self,
        hosts: Annotated[list[str] | None, typer.Argument(metavar="[HOST]...")] = None,
        remove: Annotated[bool, typer.Option("--remove", help="Take these hosts back instead.")] = False,
    ) -> None:
        """Let the box reach hosts, wildcards, ranges or presets such as @pip, and show what it can reach."""
        if remove and not hosts:
            raise InvalidArgument("--remove needs the hosts to take back.")
        box = self.current(make=bool(hosts))
        if hosts:
            (box.disallow if remove else box.allow)(hosts)
        network = box.info.network
        print(f"The box can reach: {network if isinstance(network, str) else ', '.join(network)}")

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
        report = box.push(local, remote, include=include or (), exclude=exclude or (), overwrite=overwrite)
        self._tracker(box).note_copy(remote, local)
        if os.path.isfile(os.path.expanduser(local)):
            self._tracker(box).note_copy(f"{remote}/{os.path.basename(local)}", local)
        return report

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
        self._tracker(box).note_copy(remote, local)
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
        """Save the box's files. An earlier snapshot of this NAME gives it up."""
        box = self.current()
        if name and (renamed := self._tracker(box).free_name(name)):
            _say(f"The earlier snapshot {name} is now called {renamed}, and stays until you delete it.")
        snapshot = box.snapshot(name=name)
        self._tracker(box).note_snapshot(snapshot)
        self._last_snapshots[box.id] = snapshot.id
        return snapshot

    def rollback(self, snapshot: Annotated[str | None, typer.Argument()] = None) -> None:
        """Go back to a snapshot. By default, to the last that was taken of this box."""
        if not (target := snapshot or self._last_snapshots.get(self.current().id)):
            raise InvalidArgument("Name a snapshot, or take one first with %sandbox snapshot.")
        box, found = self.current(), Snapshot.get(target)
        self._save(box, before_rollback=True)
        box.rollback(found)
        self._tracker(box).note_snapshot(found)

    def audit(self) -> object:
        """Show what the box has done."""
        return self.current().audit()
