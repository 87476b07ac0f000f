"""The tools that list the host's files, and copy files in and out."""

import dataclasses
import functools
import os
import posixpath
from collections.abc import Awaitable, Callable, Collection
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import Field

from sandlot import AsyncSandbox, TooLarge, TransferReport
from sandlot.tools import MOST_TEXT, ToolResult

from . import _consent
from ._call import Action, ToolContext, in_thread
from ._host_files import exactly
from ._transfer_results import abbreviate, describe_transfer, one_line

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
            one_line(each["path"]) + f"\t{each.get('size', 0):,} bytes" * ("size" in each) for each in entries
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
            if (room := room - len(one_line(entry.name)) - 30) < 0:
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
        return describe_transfer(
            report, {"from": local, "to": place}, f"{local} is at {place} in the sandbox.", notes
        )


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
        if not files.covers(local):
            await in_thread(lambda: files.check(files.as_spelled(self.local), by_name=True))
        async with _consent.confirming_errors(call, self.local, local):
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
        notes = [f"Left out, as you asked: {', '.join(abbreviate(self.exclude))}"] * bool(
            self.exclude and is_folder
        )
        return describe_transfer(
            report, {"from": remote, "to": place}, f"{remote} is at {place} on the user's machine.", notes
        )

    async def _ask(
        self, call: ToolContext, pull: _Pull, place: str, is_folder: bool
    ) -> tuple[TransferReport, dict[str, Any]]:
        """Get the user's yes. Returns what they saw, and options that hold `pull` to that."""
        async with _consent.confirming_errors(call, self.local, place):
            plan = await pull(dry_run=True)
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
