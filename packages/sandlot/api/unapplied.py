"""Saving the work that a box still holds in its pushed folders, before the box is destroyed."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..audit.activity import internal
from ..base.box_paths import is_within
from ..base.errors import SandboxGone, SandlotError, TooLarge
from ..base.loop import on_loop, run_sync
from ..base.sizes import format_size
from ..providers import discovery
from ..state.home import state_folder
from ..transfer.changes import Changes, ignored_work
from ..transfer.paths import quoted
from .sandbox import Sandbox
from .snapshot import Snapshot
from .unfetched import Unfetched, find_unfetched

_NAME = re.compile(r"unapplied-[0-9a-f]{8}")
_DAYS = 7
_PATCH_DAYS = 30
_MAX_SAVED = 50
# Naming the changes takes a download of them. Past this size, it is enough to know that there are some.
_MAX_DIFF = 256 << 20
_MAX_COMMANDS = 3


@dataclass(frozen=True, kw_only=True)
class SavedWork:
    """What `save_unapplied` saved. It prints as a message for the user, with the box's names escaped."""

    name: str
    """The name of the snapshot, or of the folder."""
    folder: Path | None
    """The copy on this machine, if there is no snapshot."""
    left: list[str]
    """What the host lacks, as one line for each reason."""
    commands: list[tuple[str, str]]
    """Shell commands that fetch the work, as `(purpose, command)`."""

    def __str__(self) -> str:
        place = f"in {str(self.folder)!r}" if self.folder else f"as the snapshot {self.name}"
        return "\n".join(
            [
                "The box had work that was not applied or pulled.",
                *(f"  {line}" for line in self.left),
                f"It is saved {place} for {_DAYS} days, or until {_MAX_SAVED} newer ones are saved.",
                *(f"  {purpose}: {command}" for purpose, command in self.commands),
            ]
        )


def save_unapplied(box: Sandbox, *, has_patch: bool = False) -> SavedWork | None:
    """Save a box's files if a pushed folder holds work that the host lacks. Call it before closing the box.

    Returns None if nothing would be lost. With `has_patch`, the caller has kept the diff's patch, so only
    what a patch leaves out counts. This blocks, and may make unreadable files in the box readable.
    """
    return save_work(box, has_patch=has_patch)


def save_work(
    box: Sandbox, *, has_patch: bool = False, pulled: Sequence[str] = (), unpulled: Sequence[str] = ()
) -> SavedWork | None:
    """`save_unapplied`, given the absolute paths in the box that were `pulled`, and that should have been."""
    remotes = pushed_folders(box)
    if not (remotes or unpulled):
        return None
    name = new_name()
    findings = [_Findings(box, name, remote, len(remotes) > 1, pulled) for remote in remotes]
    for each in findings:
        each.inspect(has_patch)
    for remote in unpulled:
        findings.append(_Findings(box, name, remote, several=False))
        findings[-1].describe_unpulled()
    left = [line for each in findings for line in each.left]
    folder, lost = _store(box, name, [each for each in findings if each.left]) if left else (None, [])
    remove_expired()
    if not left:
        return None
    commands = [command for each in findings for command in each.commands]
    if folder:
        commands = [("Copy it here", shlex.join(["cp", "-RP", str(folder), "."]))]
        repositories = [repository for each in findings for repository in each.repositories]
        commands += [command for each in repositories for command in each.bundle_commands(folder)]
        left += [line for each in repositories for line in each.notes]
    left += [f"Too large to save, and lost with the box: {quoted(lost)}"] if lost else []
    return SavedWork(name=name, folder=folder, left=left, commands=commands)


def new_name() -> str:
    """Return a name that marks a snapshot or a folder as saved work, which expires."""
    return f"unapplied-{os.urandom(4).hex()}"


def pushed_folders(box: Sandbox) -> list[str]:
    """Return the paths in the box to which folders were pushed."""
    baselines = run_sync(on_loop(box.aio._keeper.transfers.state())).baselines
    return [os.fsdecode(root) for root, baseline in baselines.items() if baseline.rules is not None]


def remove_expired() -> None:
    """Delete saved work and patches that are too old, or beyond the maximum number."""
    saved: list[tuple[float, Snapshot | Path]] = [
        (each.created.timestamp(), each) for each in Snapshot.list() if _NAME.fullmatch(each.name or "")
    ]
    for path in state_folder("unapplied").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _NAME.fullmatch(path.name):
                saved.append((path.stat().st_mtime, path))
            elif path.suffix == ".patch" and path.stat().st_mtime < time.time() - _PATCH_DAYS * 86400:
                path.unlink()
    saved.sort(key=lambda each: each[0], reverse=True)
    for index, (made, each) in enumerate(saved):
        if index < _MAX_SAVED and made > time.time() - _DAYS * 86400:
            continue
        if isinstance(each, Path):
            shutil.rmtree(each, ignore_errors=True)
        else:
            # Its engine or service may be out of reach now. The next call tries again.
            with contextlib.suppress(SandlotError, ImportError):
                each.delete()


@dataclass
class _Findings:
    """The unapplied work in one pushed folder, and the commands that fetch it from the snapshot."""

    box: Sandbox
    name: str
    remote: str
    several: bool
    pulled: Sequence[str] = ()
    left: list[str] = field(default_factory=list)
    commands: list[tuple[str, str]] = field(default_factory=list)
    repositories: list[Unfetched] = field(default_factory=list)

    @property
    def _root(self) -> str:
        return posixpath.normpath(posixpath.join(self.box.workdir, self.remote))

    def inspect(self, has_patch: bool) -> None:
        self.repositories = find_unfetched(self.box, self.remote, _MAX_DIFF)
        for repository in self.repositories:
            self.left += repository.left
            for purpose, words in repository.commands(self.name):
                self._offer(purpose, *words)
        try:
            self._describe(self._diff(), has_patch)
        except SandboxGone:
            raise
        except TooLarge:
            self._describe_large()
        except FileNotFoundError:
            self._add("Moved or deleted", "the pushed folder itself")
            self._offer("Look around", "shell", "--snapshot", self.name)
        except (SandlotError, OSError) as error:
            self._add("Could not be compared", repr(str(error)))
            self._offer_copy()

    def describe_unpulled(self) -> None:
        self._add("Not pulled, or not all of it", quoted([self.remote]))
        if self.box.files.exists(self.remote):
            self._offer("Fetch it", "pull", self.name, self.remote, f"{self.name}/")
        else:
            self._offer("Look around", "shell", "--snapshot", self.name)

    def large_files(self) -> list[str]:
        with contextlib.suppress(SandlotError, OSError), internal("look for large files"):
            find = ["find", ".", "-type", "f", "-size", f"+{_MAX_DIFF >> 10}k", "-print0"]
            return [path[2:] for path in self.box.run(find, cwd=self._root).stdout.split("\0")[:-1]][:20]
        return []

    def _diff(self) -> Changes:
        with contextlib.suppress(PermissionError):
            changes = self.box.diff(self.remote, max_size=_MAX_DIFF)
            if not changes.refused:
                return changes
        # Files that are unreadable now could not be fetched from the snapshot either.
        with internal("make unapplied work readable"):
            self.box.run(["chmod", "-R", "u+rX", self._root], cwd="/")
        return self.box.diff(self.remote, max_size=_MAX_DIFF)

    def _describe(self, changes: Changes, has_patch: bool) -> None:
        target = [self.name, *(["--remote", self.remote] if self.several else [])]
        written = {path for path in (*changes.added, *changes.modified) if not self._is_in_pulled(path)}
        fetched = {path for repository in self.repositories for path in repository.fetched}
        changed = (written | set(changes.deleted)) - fetched
        if changed and not has_patch:
            flagged = [path for path in changes.flagged if path not in fetched]
            plain = changed - set(flagged)
            self._offer("Review the changes", "diff", *target)
            if plain:
                self._add("Changed", quoted(plain))
                self._offer("Apply them", "apply", *target)
            if flagged:
                self._add("Changed, and run by tools unprompted", quoted(flagged))
                self._offer("Apply those that tools run", "apply", *target, *map(_as_argument, flagged[:20]))
            self._offer_copy()
        if ignored := [path for path in ignored_work(changes) if not self._was_pulled(changes, path)]:
            self._add("Ignored", quoted(ignored))
            if len(ignored) > _MAX_COMMANDS or not all(map(str.isprintable, ignored)):
                self._offer_copy()
            else:
                for path in ignored:
                    remote = _as_argument(posixpath.join(self.remote, path).removeprefix("./"))
                    # Not into the project, where a path of the box's choosing would pass the guards.
                    self._offer("Fetch an ignored path", "pull", self.name, remote, f"{self.name}/{path}")
        if changes.refused:
            self._add("Never written to this machine", quoted(changes.refused))
            self._offer("Look around", "shell", "--snapshot", self.name)

    def _describe_large(self) -> None:
        self._add("Changed", f"more than {format_size(_MAX_DIFF)}, or too many files to list")
        large = self.large_files()
        unlimited = ["--max-size", "unlimited", "--max-files", str(10**7)]
        if large:
            self._add("Large files", quoted(large))
            patterns = [f"--exclude={_as_pattern(path)}" for path in large]
            self._offer("Copy all but the large files", "pull", self.name, self.remote, self.name, *patterns)
        which = ["--remote", self.remote] if self.several else []
        self._offer("Apply everything", "apply", self.name, *which, *unlimited)

    def _is_in_pulled(self, path: str) -> bool:
        return any(is_within(posixpath.join(self._root, path), each) for each in self.pulled)

    def _was_pulled(self, changes: Changes, path: str) -> bool:
        if self._is_in_pulled(path):
            return True
        local = os.path.join(changes.local, path)
        with contextlib.suppress(SandlotError, OSError):
            if changes.local and os.path.lexists(local):
                report = self.box.pull(posixpath.join(self.remote, path), local, dry_run=True, progress=False)
                return not (report.copied or report.flagged or report.refused)
        return False

    def _add(self, reason: str, what: str) -> None:
        self.left.append(f"{reason}{f', in {quoted([self.remote])}' if self.several else ''}: {what}")

    def _offer_copy(self) -> None:
        self._offer("Copy the whole folder", "pull", self.name, self.remote, self.name)

    def _offer(self, purpose: str, *words: str) -> None:
        command = (purpose, shlex.join(["sandlot", *words]))
        # A name with a control character can't be shown as it must be typed.
        if command[1].isprintable() and command not in self.commands:
            self.commands.append(command)


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _as_pattern(path: str) -> str:
    return "/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path)


def _store(box: Sandbox, name: str, findings: list[_Findings]) -> tuple[Path | None, list[str]]:
    """Save the files in the first way that works. Returns the folder if that is a copy, and what it lacks."""
    has_snapshots = "snapshots" in box.info.capabilities
    # A service would bill for a snapshot until sandlot next ran, and that may be never.
    if has_snapshots and discovery.load(box.info.provider).billed:
        with contextlib.suppress(SandlotError, OSError):
            return _copy(box, name, findings), []
    if has_snapshots:
        with contextlib.suppress(SandlotError, OSError):
            box.snapshot(name=name)
            return None, []
    with contextlib.suppress(TooLarge):
        return _copy(box, name, findings), []
    large = [path for each in findings for path in each.large_files()]
    return _copy(box, name, findings, [_as_pattern(path) for path in large]), large


def _copy(box: Sandbox, name: str, findings: list[_Findings], exclude: Sequence[str] = ()) -> Path:
    import tempfile

    folder = state_folder("unapplied") / name
    # A pull never writes in the state folder.
    with tempfile.TemporaryDirectory(prefix="sandlot-") as scratch:
        Path(scratch, name).mkdir()
        for repository in (repository for each in findings for repository in each.repositories):
            repository.bundle(Path(scratch, name))
        room = min(shutil.disk_usage(each).free for each in (scratch, folder.parent)) // 2
        # A folder that is gone may have been renamed.
        for remote in {each.remote if box.files.exists(each.remote) else "." for each in findings}:
            place = Path(scratch, name, remote.lstrip("/"))
            local = f"{place if box.files.stat(remote).is_dir else place.parent}/"
            room -= box.pull(remote, local, include="*", exclude=exclude, max_size=room, max_files=10**7).size
        shutil.move(Path(scratch, name), folder)
    # Its age is counted from now, and a pull keeps the box's times.
    folder.touch()
    return folder
