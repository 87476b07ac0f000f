"""The tools that reach the host's files."""

import os
import posixpath
import shlex
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field

from sandlot import Conflict, InvalidArgument, TransferReport
from sandlot.tools import MOST_TEXT, ToolResult

from ._boxes import ManagedBox, SavedDiff
from ._call import Action, ToolContext, in_thread
from ._shared_folder import SharedFolder

# The patch of its text files is held in memory.
_MAX_DIFF_SIZE = "128MiB"
_PAGE = MOST_TEXT - 6000
_MAX_NAMED = 50

_Local = Annotated[str, Field(description="On the host, in the shared folder or relative to it.")]
_Exclude = Annotated[list[str], Field(default_factory=list, description="Patterns, as in .gitignore.")]


class Push(Action):
    """Copy a file, or a folder's contents, from the user's machine into the sandbox. Of a folder, what git
    ignores, .git and likely secrets are left out. Pushing again sends only what has changed."""

    local: _Local = "."
    remote: str = Field(".", description="Where it goes in the sandbox.")
    exclude: _Exclude
    overwrite: bool = Field(False, description="Replace files that were edited in the sandbox.")

    async def act(self, call: ToolContext) -> ToolResult:
        box = (await call.target()).box
        async with call.lock_root() as root:
            local = root.source(self.local)
            return _report(await box.push(local, self.remote, **_options(self, root, local)))


class Pull(Action):
    """Copy a file, or a folder's contents, from the sandbox to the user's machine. For edits to a pushed
    folder, use diff and apply."""

    remote: str = Field(description="In the sandbox.")
    local: _Local = "."
    exclude: _Exclude
    overwrite: bool = Field(False, description="Replace the user's files where they differ.")

    async def act(self, call: ToolContext) -> ToolResult:
        box = (await call.target()).box
        async with call.lock_root() as root:
            local = root.resolve(self.local)
            if local.endswith("/") or await in_thread(lambda: os.path.isdir(local)):
                # A file keeps its name there.
                name = posixpath.basename(posixpath.normpath(posixpath.join(box.workdir, self.remote)))
                root.check(os.path.join(local, name))
            return _report(await box.pull(self.remote, local, **_options(self, root, local)))


class Diff(Action):
    """Show what has changed in a pushed folder since the push, as a patch."""

    remote: str = Field("", description="The pushed folder in the sandbox, if there are several.")
    offset: int = Field(0, ge=0, description="Continue the last diff from this character.")

    async def act(self, call: ToolContext) -> ToolResult:
        managed = await call.target()
        if not self.offset:
            changes = await managed.box.diff(self.remote or None, max_size=_MAX_DIFF_SIZE)
            patch = await in_thread(
                lambda: b"".join(changes.iter_patch(binary=False)).decode(errors="replace")
            )
            managed.last_diff = SavedDiff(f"diff-{next(call.owner.numbers)}", changes, patch)
        last_diff = _require_diff(managed)
        changes, end = last_diff.changes, self.offset + _PAGE
        page, more = last_diff.patch[self.offset : end], end < len(last_diff.patch)
        counts = {name: len(getattr(changes, name)) for name in ("added", "modified", "deleted")}
        never_applied = _abbreviate([*changes.flagged, *changes.refused])
        caches = set(changes.caches)
        ignored = _abbreviate([path for path in changes.ignored if path not in caches])
        lines = [f"[{last_diff.id}: {', '.join(f'{count} {name}' for name, count in counts.items())}.]"]
        lines += [f"[Never applied: {', '.join(never_applied)}]"] * bool(never_applied)
        lines += [f"[Left out by ignore rules, but pull fetches them: {', '.join(ignored)}]"] * bool(ignored)
        lines += [page.removesuffix("\n")] * bool(page)
        lines += [f"[There is more. Continue with offset={end}.]"] * more
        data = {"diff": last_diff.id, **counts, "never_applied": never_applied, "ignored": ignored}
        data |= {"patch": page, "next_offset": end if more else None}
        return ToolResult(text="\n".join(lines), data=data)


class Apply(Action):
    """Write the changes that the last diff showed to the user's own folder. Later edits are not included.
    Nothing is written if the user has changed one of those files meanwhile."""

    diff: str = Field("", description="That diff's id, to check that it is the last.")
    paths: list[str] | None = Field(None, description="Only these files or folders, as the diff names them.")

    async def act(self, call: ToolContext) -> ToolResult:
        # Before the wait for the lock, in which a diff that the model has not seen could take its place.
        last_diff = _require_diff(await call.target())
        if self.diff not in ("", last_diff.id):
            raise Conflict(f"The last diff is {last_diff.id}, not {self.diff!r:.80}. Nothing was written.")
        async with call.lock_root() as root:
            # It was checked at the push, but a symlink may have taken its place since.
            local = last_diff.changes.local
            if root.resolve(local).rstrip("/") != local.rstrip("/"):
                raise Conflict(f"{local!r:.200} now leads to another folder. Nothing was written.")
            for path in self.paths or ():
                root.check(os.path.join(local, path.lstrip("/")))
            return _report(await in_thread(lambda: last_diff.changes.apply(self.paths)))


def _options(given: Push | Pull, root: SharedFolder, local: str) -> dict[str, Any]:
    exclude = [*given.exclude, *root.protected_patterns(local)]
    return {"exclude": exclude, "overwrite": given.overwrite, "progress": False}


def _require_diff(managed: ManagedBox) -> SavedDiff:
    if managed.last_diff is None:
        raise InvalidArgument("This sandbox has no diff yet. Call diff first, with no offset.")
    return managed.last_diff


def _abbreviate(paths: Collection[str]) -> list[str]:
    named = [path[:100] for path in list(paths)[:_MAX_NAMED]]
    return named + [f"and {len(paths) - _MAX_NAMED} more"] * (len(paths) > _MAX_NAMED)


def _report(report: TransferReport) -> ToolResult:
    lists = {
        "copied": report.copied,
        "deleted": report.deleted,
        "kept_as_the_sandbox_has_them": report.kept,
        "left_out_by_ignore_rules": report.ignored,
        "left_out_as_secrets": report.secrets,
        "refused": [
            *(f"{path}: programs on the host run it unprompted" for path in report.flagged),
            *(f"{path}: {why}" for path, why in report.refused.items()),
        ],
    }
    named = {name: _abbreviate(paths) for name, paths in lists.items() if paths}
    lines = [f"{name.replace('_', ' ').capitalize()}: {', '.join(paths)}" for name, paths in named.items()]
    data = {"count": len(report.copied), "size": report.size, "unchanged": report.unchanged, **named}
    if report.undo_id and report.local:
        data["undo"] = command = shlex.join(["sandlot", "undo", report.local])
        lines.append(f"The user can take it back: {command}")
    return ToolResult(text="\n".join([str(report).partition("\n")[0], *lines]), data=data)
