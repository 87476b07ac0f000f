"""Shows a box's changes, and makes sure that `apply` writes only what was shown."""

import contextlib
import hashlib
import json
import os
import posixpath
from collections.abc import Sequence

from ..api.sandbox import Sandbox
from ..api.snapshot import Snapshot
from ..base.errors import Conflict
from ..base.printable import printable
from ..state.files import save_json
from ..state.home import state_folder
from ..transfer.changes import Changes, ignored_work
from ..transfer.paths import quoted
from ..transfer.report import TransferReport
from .console import echo_stderr, one_line, write

_FORMAT = 1
_MAX_NOTES = 20
_COLOURS = {"diff ": 1, "--- ": 1, "+++ ": 1, "@@": 36, "+": 32, "-": 31}


def show_patch(changes: Changes) -> None:
    """Print the patch: its exact bytes to a pipe, or with colours and no other escapes to a terminal."""
    is_terminal = os.isatty(1)
    for piece in changes.iter_patch():
        write(1, _for_terminal(piece) if is_terminal else piece)
    warn_of_omissions(changes)


def warn_of_omissions(changes: Changes) -> None:
    for commit in changes.commits[:_MAX_NOTES]:
        echo_stderr(one_line(f"sandlot: new commit {commit.id[:8]} {commit.subject}"))
    if changes.commits[_MAX_NOTES:]:
        echo_stderr(f"sandlot: and {len(changes.commits) - _MAX_NOTES} more commits")
    if changes.flagged:
        echo_stderr(
            f"sandlot: applied only when named, since tools run them unprompted: {quoted(changes.flagged)}"
        )
    if ignored := ignored_work(changes):
        echo_stderr(f"sandlot: left out by ignore rules, but `sandlot pull` fetches them: {quoted(ignored)}")
    for path, reason in list(changes.refused.items())[:_MAX_NOTES]:
        echo_stderr(one_line(f"sandlot: {quoted([path])} is left out, and is never applied: {reason}"))


class Review:
    """The changes that `sandlot diff` last showed for one folder of a box or snapshot, by their hashes."""

    def __init__(self, source: Sandbox | Snapshot, changes: Changes) -> None:
        self._changes = changes
        self._name = source.name or source.id
        self._name += f" --since {changes.since}" if changes.since else ""
        # One record for all of a box's diffs with `since`: an apply must match the last, whatever it named.
        folder = "since" if changes.since else _hash(changes.remote, changes.local)
        self._file = state_folder("reviews") / f"{_hash(source.id)}-{folder}.json"
        self._others = set(self._file.parent.glob(f"{_hash(source.id)}-*.json")) - {self._file}
        self._current = changes.fingerprints

    def record(self, *, in_full: bool) -> None:
        # A list of names does not vouch for content that changed after the patch was read.
        if in_full or not self._file.exists():
            self._save(self._current)

    def apply(self, paths: Sequence[str], *, unreviewed: bool, to: Sandbox | None = None) -> TransferReport:
        named = [posixpath.normpath(path) for path in paths] or ["."]

        def is_chosen(path: str) -> bool:
            return any(each == "." or f"{path}/".startswith(f"{each}/") for each in named)

        reviewed = self._load(strict=not unreviewed)
        has_since = self._changes.since is not None
        if (
            reviewed is None
            and not unreviewed
            and any(("-since." in each.name) != has_since for each in self._others)
        ):
            raise Conflict(
                f"Your last diff of this box was {'without' if has_since else 'with'} --since, so it did not "
                f"show these changes. Nothing was written. Run `sandlot diff {self._name}`, or pass "
                "--unreviewed."
            )
        if reviewed is not None and not unreviewed:
            chosen = filter(is_chosen, {*reviewed, *self._current})
            changed = [path for path in chosen if reviewed.get(path) != self._current.get(path)]
            if changed:
                raise Conflict(
                    f"The box has changed since your last diff, at {quoted(changed)}. Nothing was written. "
                    f"Run `sandlot diff {self._name}` again, name the paths to apply, or pass --unreviewed."
                )
        report = self._changes.apply(paths or None, to=to)
        withheld = set(report.flagged)
        if left := {
            path: fingerprint
            for path, fingerprint in (reviewed or {}).items()
            if not is_chosen(path) or path in withheld
        }:
            self._save(left)
        elif reviewed is not None and paths:
            # What was left out may be just what the user had not seen.
            self._save({})
        else:
            self._file.unlink(missing_ok=True)
        return report

    def _load(self, *, strict: bool) -> dict[str, str] | None:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            try:
                stored = json.loads(self._file.read_bytes())
            except FileNotFoundError:
                return None
            if stored["format"] == _FORMAT:
                return dict(stored["changes"])
        if strict:
            raise Conflict(
                f"The record of your last diff can't be read. Run `sandlot diff {self._name}` again."
            )
        return None

    def _save(self, changes: dict[str, str]) -> None:
        draft = f"{self._file.stem}.{os.getpid()}"
        save_json(self._file, {"format": _FORMAT, "changes": changes}, durable=False, draft=draft)


def forget_reviews() -> None:
    """Delete the reviews of boxes and snapshots that are gone."""
    files = list(state_folder("reviews").iterdir())
    if not files:
        return
    live = {_hash(each.id) for each in Sandbox.list()} | {_hash(each.id) for each in Snapshot.list()}
    for file in files:
        if file.name.partition("-")[0] not in live:
            file.unlink(missing_ok=True)


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _for_terminal(patch: bytes) -> bytes:
    lines = map(printable, patch.decode(errors="backslashreplace").split("\n"))
    return "\n".join(lines if os.environ.get("NO_COLOR") else map(_coloured, lines)).encode()


def _coloured(line: str) -> str:
    colour = next((colour for start, colour in _COLOURS.items() if line.startswith(start)), None)
    return f"\x1b[{colour}m{line}\x1b[0m" if colour else line
