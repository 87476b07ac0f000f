"""The tools that reach the host's files."""

import dataclasses
import functools
import os
import posixpath
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import Field

from sandlot import AsyncSandbox, Changes, Conflict, InvalidArgument, TooLarge, TransferReport
from sandlot.tools import MOST_TEXT, ToolResult

from . import _consent
from ._call import Action, ToolContext, in_thread
from ._host_files import exactly
from ._owner import ManagedBox, SavedDiff
from ._questions import literal

# The patch of its text files is held in memory.
_MAX_DIFF_SIZE = "128MiB"
_MAX_NAMED = 50
_MAX_FILE_LIST = 10_000
_MAX_LISTED = 200
# Each of these becomes a pattern, which holds the pull to what the user saw.
_MAX_CONFIRMED = 1000

_Pull = Callable[..., Awaitable[TransferReport]]
_Local = Annotated[str, Field(description="On the user's machine.")]
_Exclude = Annotated[list[str], Field(default_factory=list, description="Patterns, as in .gitignore.")]


class ListHostFiles(Action):
    """List a folder on the user's machine, to see what you could push."""

    local: _Local = "."
    offset: int = Field(0, ge=0, description="Entries to skip.")

    async def act(self, call: ToolContext) -> ToolResult:
        folder, files = await _consent.readable(call, self.local, names_only=True), call.state.files
        async with files.lock:
            _consent.require_unmoved(call, folder)
            await in_thread(lambda: files.check_source(folder))
            entries, total = await in_thread(lambda: self._page(folder))
        end = self.offset + len(entries)
        lines = [f"[{folder}: {total} entries.]"]
        lines += [
            _one_line(each["path"]) + f"\t{each.get('size', 0):,} bytes" * ("size" in each)
            for each in entries
        ]
        lines += [f"[There is more. Continue with offset={end}.]"] * (end < total)
        data = {"folder": folder, "entries": entries, "next_offset": end if end < total else None}
        return ToolResult(text="\n".join(lines), data=data)

    def _page(self, folder: str) -> tuple[list[dict[str, Any]], int]:
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        page: list[dict[str, Any]] = []
        room = MOST_TEXT - 5000
        for entry in entries[self.offset : self.offset + _MAX_LISTED]:
            if (room := room - len(_one_line(entry.name)) - 30) < 0:
                break
            if entry.is_file(follow_symlinks=False):
                page.append({"path": entry.name, "size": entry.stat(follow_symlinks=False).st_size})
            else:
                page.append({"path": entry.name + "/" * entry.is_dir(follow_symlinks=False)})
        return page, len(entries)


class Push(Action):
    """Copy a file, or a folder's contents, from the user's machine into the sandbox. Of a folder, what git
    ignores, .git and likely secrets are left out. Pushing again sends only what has changed."""

    local: _Local = "."
    remote: str = Field(".", description="Where it goes in the sandbox.")
    exclude: _Exclude
    overwrite: bool = Field(False, description="Replace files that were edited in the sandbox.")

    async def act(self, call: ToolContext) -> ToolResult:
        box, files = (await call.target()).box, call.state.files
        local = await _consent.readable(call, self.local)
        async with files.lock:
            _consent.require_unmoved(call, local)
            await in_thread(lambda: files.check_source(local))
            exclude = [*self.exclude, *files.protected_patterns(local)]
            report = await box.push(
                local, self.remote, exclude=exclude, overwrite=self.overwrite, progress=False
            )
        place = _in_box(box, self.remote)
        if await in_thread(lambda: os.path.isfile(local)) and (await box.files.stat(place)).is_dir:
            place = posixpath.join(place, os.path.basename(local))
        notes = ["To get an ignored file or folder, push it by its own path."] * bool(report.ignored)
        return _report(report, {"from": local, "to": place}, f"{local} is at {place} in the sandbox.", notes)


class Pull(Action):
    """Copy a file, or a folder's contents, from the sandbox to the user's machine. For edits to a pushed
    folder, use diff and apply."""

    remote: str = Field(description="In the sandbox.")
    local: _Local = "."
    exclude: _Exclude
    overwrite: bool = Field(False, description="Replace the user's files where they differ.")

    async def act(self, call: ToolContext) -> ToolResult:
        box, files = (await call.target()).box, call.state.files
        local, remote = await in_thread(lambda: files.resolve(self.local)), _in_box(box, self.remote)
        must_ask = _consent.needs_consent(call, self.local, local)
        place, is_folder = local, (await box.files.stat(remote)).is_dir
        await in_thread(lambda: files.check(local))
        if local.endswith("/") or await in_thread(lambda: os.path.isdir(local)):
            # A file keeps its name there, and a folder can turn into a file at any time.
            named = os.path.join(local, posixpath.basename(remote))
            await in_thread(lambda: files.check(named))
            place = local if is_folder else named
        source, target = (remote + "/", os.path.join(place, "")) if is_folder else (remote, place)
        # Patterns don't apply to one file, so "*" only stops a folder that has taken its place.
        exclude = [*self.exclude, *files.protected_patterns(local)] if is_folder else ["*"]
        pull = functools.partial(
            box.pull, source, target, exclude=exclude, overwrite=self.overwrite, progress=False
        )
        plan = TransferReport()
        if must_ask:
            plan, options = await self._ask(call, pull, place, is_folder)
            pull = functools.partial(pull, **options)
        async with files.lock:
            _consent.require_unmoved(call, local)
            report = await pull() if plan.copied or not must_ask else TransferReport()
        report = dataclasses.replace(
            report,
            unchanged=report.unchanged + plan.unchanged,
            flagged=report.flagged or plan.flagged,
            refused=plan.refused | report.refused,
        )
        notes = [f"Left out, as you asked: {', '.join(_abbreviate(self.exclude))}"] * bool(
            self.exclude and is_folder
        )
        return _report(
            report, {"from": remote, "to": place}, f"{remote} is at {place} on the user's machine.", notes
        )

    async def _ask(
        self, call: ToolContext, pull: _Pull, place: str, is_folder: bool
    ) -> tuple[TransferReport, dict[str, Any]]:
        """Get the user's yes. Returns what they saw, and options that hold `pull` to that."""
        try:
            plan = await pull(dry_run=True)
        except (Conflict, TooLarge, OSError) as error:
            # It may tell of files that the model can't read.
            if not call.state.files.covers(place, call.owner.shared):
                why = f"Its pull would fail: {literal(str(error))}"
                await _consent.confirm_write(call, self.local, place, {}, why)
            raise
        # All count, or this refusal would tell the model which of its files are the same as the user's.
        if len(plan.copied) + plan.unchanged + len(plan.refused) > _MAX_CONFIRMED:
            raise TooLarge(f"The user can't review over {_MAX_CONFIRMED:,} files. Pull an archive of them.")
        folder = plan.local or place
        parents = {str(parent) for path in plan.copied for parent in PurePosixPath(path).parents[:-1]}
        # A folder replaces a file of its name.
        replaced = await in_thread(lambda: sorted(_files_among(folder, {*plan.copied, *parents})))
        groups = {"replace": replaced, "add": [path for path in plan.copied if path not in replaced]}
        size = f"That is {plan.size:,} bytes." if plan.copied else "No file would change."
        await _consent.confirm_write(call, self.local, folder, groups, size)
        # The model's own patterns have had their effect, and one with a "!" would undo these.
        seen = [*(f"!{exactly(path)}/" for path in parents), *(f"!{exactly(path)}" for path in plan.copied)]
        return plan, {
            "exclude": ["*", *seen * is_folder],
            "overwrite": self.overwrite and bool(replaced),
            "max_size": 2 * plan.size + (1 << 20),
        }


class Diff(Action):
    """Show what has changed in a pushed folder since the push: the list of files, and a patch."""

    remote: str = Field("", description="The pushed folder in the sandbox, if there are several.")
    offset: int = Field(0, ge=0, description="Continue the last diff from this character.")

    async def act(self, call: ToolContext) -> ToolResult:
        managed = await call.target()
        if not self.offset:
            changes = await managed.box.diff(self.remote or None, max_size=_MAX_DIFF_SIZE)
            patch = await in_thread(lambda: _patch(changes))
            managed.last_diff = SavedDiff(call.owner.new_name("diff"), changes, patch)
        last_diff = _require_diff(managed)
        changes = last_diff.changes
        counts = {name: len(getattr(changes, name)) for name in ("added", "modified", "deleted")}
        files = [] if self.offset else _file_list(changes)
        never_applied = _abbreviate([*changes.flagged, *changes.refused])
        caches = set(changes.caches)
        ignored = _abbreviate([path for path in changes.ignored if path not in caches])
        lines = [
            f"[{last_diff.id}: {', '.join(f'{count} {name}' for name, count in counts.items())}.]",
            *files,
        ]
        lines += [f"[Never applied: {', '.join(never_applied)}]"] * bool(never_applied)
        lines += [f"[Left out by ignore rules, but pull fetches them: {', '.join(ignored)}]"] * bool(ignored)
        end = self.offset + max(1000, MOST_TEXT - 3000 - len("\n".join(lines)))
        page, more = last_diff.patch[self.offset : end], end < len(last_diff.patch)
        lines += [page.removesuffix("\n")] * bool(page)
        lines += [f"[There is more. Continue with offset={end}.]"] * more
        data = {"diff": last_diff.id, **counts, "files": files, "never_applied": never_applied}
        data |= {"ignored": ignored, "patch": page, "next_offset": end if more else None}
        return ToolResult(text="\n".join(lines), data=data)


class Apply(Action):
    """Write the changes that the last diff showed to the user's own folder. Later edits are not included.
    Nothing is written if the user has changed one of those files meanwhile."""

    diff: str = Field("", description="That diff's id, to check that it is the last.")
    paths: list[str] | None = Field(None, description="Only these files or folders, as the diff names them.")

    async def act(self, call: ToolContext) -> ToolResult:
        # Before any wait, in which a diff that the model has not seen could take its place.
        last_diff, files = _require_diff(await call.target()), call.state.files
        if self.diff not in ("", last_diff.id):
            raise Conflict(f"The last diff is {last_diff.id}, not {self.diff!r:.80}. Nothing was written.")
        changes, local = last_diff.changes, last_diff.changes.local

        def check_paths() -> None:
            # It was checked at the push, but a symlink may have taken its place since.
            _consent.require_unmoved(call, local)
            for path in self.paths or ():
                files.check(os.path.normpath(os.path.join(local, path.lstrip("/"))))

        await in_thread(check_paths)
        if _consent.needs_consent(call, os.path.join(local, ""), local):
            chosen = await in_thread(lambda: self._chosen(changes))
            if not any(chosen.values()):
                raise InvalidArgument(f"{last_diff.id} has no {'such ' * bool(self.paths)}change to apply.")
            await _consent.confirm_write(call, os.path.join(local, ""), local, chosen)
        async with files.lock:
            await in_thread(check_paths)
            report = await in_thread(lambda: changes.apply(self.paths))
        return _report(report, {"to": local}, f"The changes are in {local} on the user's machine.", [])

    def _chosen(self, changes: Changes) -> dict[str, list[str]]:
        named = tuple(
            posixpath.normpath(path) + "/" for path in (["."] if self.paths is None else self.paths)
        )
        flagged = set(changes.flagged)
        groups = {"delete": changes.deleted, "change": changes.modified, "add": changes.added}
        return {
            title: [p for p in paths if p not in flagged and ("./" in named or f"{p}/".startswith(named))]
            for title, paths in groups.items()
        }


def _in_box(box: AsyncSandbox, path: str) -> str:
    return posixpath.normpath(posixpath.join(box.workdir, path))


def _files_among(folder: str, paths: Collection[str]) -> list[str]:
    """Return those of `paths` at which `folder` has a file or a symlink."""
    places = {path: os.path.join(folder, path) for path in paths}
    return [
        path
        for path, at in places.items()
        if os.path.islink(at) or (os.path.exists(at) and not os.path.isdir(at))
    ]


def _require_diff(managed: ManagedBox) -> SavedDiff:
    if managed.last_diff is None:
        raise InvalidArgument("This sandbox has no diff yet. Call diff first, with no offset.")
    return managed.last_diff


def _patch(changes: Changes) -> str:
    patch = b"".join(changes.iter_patch(binary=False)).decode(errors="replace")
    # One whose streams are in ASCII passes for text.
    return re.sub(
        r'(?mi)^(diff --git .*\.pdf"?\n)(?:(?!diff --git ).*\n)*+', r"\1Binary files differ\n", patch
    )


def _file_list(changes: Changes) -> list[str]:
    """Return a line for each changed file, as `git diff --name-status` does, for as many as have room."""
    groups = {"D": changes.deleted, "M": changes.modified, "A": changes.added}
    lines, room = [], _MAX_FILE_LIST
    for letter, path in ((letter, path) for letter, paths in groups.items() for path in paths):
        lines.append(f"{letter} {_one_line(path)}")
        if (room := room - len(lines[-1]) - 1) < 0:
            return [
                *lines[:-1],
                f"and {sum(map(len, groups.values())) - len(lines) + 1} more, which the patch names",
            ]
    return lines


def _one_line(path: str) -> str:
    return path if path.isprintable() else ascii(path)[1:-1]


def _abbreviate(paths: Collection[str]) -> list[str]:
    named = [_one_line(path)[:100] for path in list(paths)[:_MAX_NAMED]]
    return named + [f"and {len(paths) - _MAX_NAMED} more"] * (len(paths) > _MAX_NAMED)


def _report(report: TransferReport, places: Mapping[str, str], where: str, notes: list[str]) -> ToolResult:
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
    lines += notes
    data = {
        **places,
        "count": len(report.copied),
        "size": report.size,
        "unchanged": report.unchanged,
        **named,
    }
    if notes:
        data["notes"] = notes
    if report.undo_id and report.local:
        data["undo"] = command = shlex.join(["sandlot", "undo", report.local])
        lines.append(f"The user can take it back: {command}")
    return ToolResult(text="\n".join([str(report).partition("\n")[0] + f" {where}", *lines]), data=data)
