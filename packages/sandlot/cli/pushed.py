"""`run --push`: check what a new box was given, and show, apply or save its changes when the command ends."""

import contextlib
import os
import posixpath
import shlex
import sys
from collections.abc import Sequence
from pathlib import PurePosixPath

from ..api.sandbox import Sandbox
from ..api.unapplied import pushed_folders, save_work
from ..base.errors import Conflict, InvalidArgument, SandlotError
from ..project.pushes import Push
from ..state.home import state_folder
from ..transfer.changes import Changes
from ..transfer.paths import quoted
from .console import echo_error, echo_stderr, handling_signals, undo_hint
from .review import show_patch


def check_pushes(box: Sandbox, given: Sequence[Push]) -> dict[str, str]:
    """Show what was left out, and refuse a push that replaced another's file. Returns each path's source."""
    origins: dict[str, str] = {}
    folders: dict[str, str] = {}
    for push, report in zip(given, box.pushed, strict=True):
        local, remote = push.local, push.remote
        if report.secrets or report.refused or report.kept:
            echo_stderr(report)
        if len(given) == 1:
            break
        lost = origins.keys() & {_in_box(box, remote, path) for path in report.deleted}
        if lost and push.delete:
            raise InvalidArgument(
                f"With --delete, --push {local} would remove {quoted(lost)} of --push {origins[min(lost)]}. "
                "Give each a folder of its own."
            )
        paths = [_in_box(box, remote, path) for path in report.copied]
        parents = {str(parent) for path in paths for parent in PurePosixPath(path).parents}
        if clashes := (origins.keys() | folders.keys()) & set(paths) | origins.keys() & parents:
            other = (folders | origins)[min(clashes)]
            place = shlex.quote(f"{local}:{os.path.basename(os.path.abspath(local))}")
            raise InvalidArgument(
                f"--push {other} and --push {local} differ at {quoted(clashes)}. "
                f"Give one a folder of its own, as in --push {place}."
            )
        origins |= dict.fromkeys(paths, local)
        folders |= dict.fromkeys(parents, local)
    return origins


class PushedWork:
    """The changes in a temporary box that files were pushed to."""

    def __init__(self, box: Sandbox, origins: dict[str, str]) -> None:
        self._box = box
        self._origins = origins
        self._has_patch = False

    def deliver(self, *, show: bool, apply: bool, succeeded: bool) -> None:
        """Print the changes if `show`, and write them to the host if `apply` and the command `succeeded`."""
        diffs = [self._box.diff(remote) for remote in pushed_folders(self._box)]
        if show:
            for changes in diffs:
                if changes and len(diffs) > 1:
                    echo_stderr(f"sandlot: In {quoted([changes.local])}:")
                show_patch(changes)
            # A terminal only shows it.
            self._has_patch = not (apply or os.isatty(1))
        if apply and succeeded:
            for changes in diffs:
                if changes or changes is diffs[0]:
                    self._apply(changes)
        elif apply:
            for changes in filter(None, diffs):
                saved = self._save_patch(changes)
                echo_stderr(f"sandlot: The command failed, so nothing was applied. {saved}")

    def save_unapplied(self, pulled: Sequence[str] = (), unpulled: Sequence[str] = ()) -> bool:
        """Save whatever was not applied. Prints an error and returns False if work may have been lost."""
        try:
            if saved := save_work(self._box, has_patch=self._has_patch, pulled=pulled, unpulled=unpulled):
                echo_stderr(f"sandlot: {saved}")
        except (SandlotError, OSError) as error:
            echo_error(f"The box's files could not be saved, so any work that it still held is lost. {error}")
            return False
        return True

    def _apply(self, changes: Changes) -> None:
        changed = {*changes.added, *changes.modified, *changes.deleted}
        # Sources may share a folder in the box, and an edit to one's file does not belong in another.
        sources = {path: self._origins.get(_in_box(self._box, changes.remote, path)) for path in changed}
        foreign = {path for path, local in sources.items() if local and not _is_same(local, changes.local)}
        try:
            report = changes.apply(changed - foreign - set(changes.flagged) if foreign else None)
        except (SandlotError, OSError) as error:
            raise Conflict(f"{error} {self._save_patch(changes)}") from None
        echo_stderr(f"{report}{undo_hint(report)}")
        if foreign:
            echo_stderr(f"sandlot: Not applied, since they came from another --push: {quoted(foreign)}")
        if report.flagged:
            echo_stderr(f"sandlot: {self._save_patch(changes)}")

    def _save_patch(self, changes: Changes) -> str:
        file = state_folder("unapplied") / f"{os.urandom(16).hex()}.patch"
        changes.write_patch(file)
        return f"The box's changes are saved as a patch: {shlex.quote(str(file))}"


def _in_box(box: Sandbox, remote: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(box.workdir, remote, path))


def _is_same(given: str, folder: str) -> bool:
    return os.path.realpath(os.path.expanduser(given)) == os.path.realpath(folder)


def ignoring_first_signal() -> contextlib.AbstractContextManager[None]:
    """Survive one Ctrl-C, which was probably meant for the command. A second one exits."""
    received = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            sys.exit(128 + number)
        echo_stderr("sandlot: Saving the box's work. Interrupt again to lose it.")

    return handling_signals(handle)
