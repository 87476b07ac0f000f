"""The tools that show a pushed folder's changes, and write them to the host."""

import os
import posixpath
import re

from pydantic import Field

from sandlot import Changes, Conflict, InvalidArgument
from sandlot.tools import MOST_TEXT, ToolResult

from . import _consent
from ._call import Action, ToolContext, in_thread
from ._owner import ManagedBox, SavedDiff
from ._transfer_results import abbreviate, describe_transfer, one_line

# The patch of its text files is held in memory.
_MAX_DIFF_SIZE = "128MiB"
_MAX_FILE_LIST = 10_000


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
        never_applied = abbreviate([*changes.flagged, *changes.refused])
        caches = set(changes.caches)
        ignored = abbreviate([path for path in changes.ignored if path not in caches])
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
        return describe_transfer(
            report, {"to": local}, f"The changes are in {local} on the user's machine.", []
        )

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
        lines.append(f"{letter} {one_line(path)}")
        if (room := room - len(lines[-1]) - 1) < 0:
            return [
                *lines[:-1],
                f"and {sum(map(len, groups.values())) - len(lines) + 1} more, which the patch names",
            ]
    return lines
