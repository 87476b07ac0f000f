"""What a box changed in a pushed folder, held on the host."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import io
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from ..base.errors import InvalidArgument
from ..base.loop import run_sync
from ..model import arguments
from ..model.arguments import StrPath
from .baselines.baseline import is_loaded
from .baselines.manager import Baselines
from .commit import Commit
from .paths import all_parents, quoted, sorted_names, sorted_reasons, within
from .report import TransferReport

if TYPE_CHECKING:
    from .apply import ApplyOperation
    from .box.commits import History
    from .host.preflight import PathChange


class AnySandbox(Protocol):
    """A `Sandbox` or an `AsyncSandbox`."""

    @property
    def aio(self) -> Any: ...


class Changes:
    """What the box has changed in a folder since a push, a snapshot or a fork. See `Sandbox.diff`.

    It holds a copy of the changes, so it does not follow later edits, and works after the box has ended.
    Paths are sorted, and relative to that folder. It is false if there is nothing to apply.

    Example:
        ```python
        changes = box.diff()
        print(changes.added, changes.modified, changes.deleted)
        report = changes.apply("src")
        ```
    """

    def __init__(
        self,
        baselines: Baselines,
        root: bytes,
        local: bytes,
        changes: Mapping[bytes, PathChange],
        refused: Mapping[bytes, str],
        ignored: Mapping[bytes, bool],
        moves: Mapping[bytes, bytes],
        since: str | None = None,
        histories: Sequence[History] = (),
    ) -> None:
        self._since = since
        self._histories = histories
        self._ignored = ignored  # Each path, with whether it is a cache.
        self._moves = moves  # The new path of each moved file.
        self._baselines = baselines
        self._generation = baselines.generation
        self._pushed_git = not since and root in baselines.all and b".git" in baselines.all[root].entries
        self._root = root
        self._local = local
        self._changes = dict(sorted(changes.items()))
        self._refused = refused

    @property
    def local(self) -> str:
        """The folder on the host that was pushed, to which `apply` writes.

        It is empty with `since`, and if the push was made before a snapshot was exported and loaded.
        """
        return "" if is_loaded(self._local) else os.fsdecode(self._local)

    @property
    def remote(self) -> str:
        """The folder in the box."""
        return os.fsdecode(self._root)

    @property
    def since(self) -> str | None:
        """What the box was compared with: "fork", a snapshot's id, or None for the push."""
        return self._since

    @property
    def commits(self) -> list[Commit]:
        """With `since`: the new git commits, oldest first."""
        return [commit for history in self._histories for commit in history.log]

    @property
    def fingerprints(self) -> dict[str, str]:
        """A hash of each path's change. It is equal in two diffs only if the change is the same."""
        found = {}
        for path, change in self._changes.items():
            if _is_file(change):
                sides = tuple(side and (side.mode, side.digest) for side in (change.before, change.after))
                found[os.fsdecode(path)] = hashlib.sha256(ascii(sides).encode()).hexdigest()[:32]
        for history in self._histories:
            tips = ascii(sorted(history.tips.items())).encode()
            found[os.fsdecode(history.folder + b".git")] = hashlib.sha256(tips).hexdigest()[:32]
        return found

    @property
    def added(self) -> list[str]:
        """The files and symlinks that are new in the box."""
        return self._where(lambda change: change.after and not change.before)

    @property
    def modified(self) -> list[str]:
        """Files and symlinks whose content, permissions or kind have changed."""
        return self._where(lambda change: change.after and change.before)

    @property
    def deleted(self) -> list[str]:
        """The files and symlinks that the box has deleted."""
        return self._where(lambda change: change.before and not change.after)

    @property
    def flagged(self) -> list[str]:
        """Changed paths that tools run automatically, such as `.envrc`. `apply` skips them unless named."""
        from .host.protected_paths import AutorunPaths

        if self._since:
            return []
        autorun = AutorunPaths(self._local)
        return [path for path in self._where(_is_file) if autorun.flagged_prefix(os.fsencode(path))]

    @property
    def refused(self) -> dict[str, str]:
        """Paths that can never be applied, with the reasons. They are in no other list, nor the patch."""
        return sorted_reasons(self._refused)

    @property
    def ignored(self) -> list[str]:
        """New paths that ignore rules leave in the box. A folder ends in "/", and covers its contents.

        With `since`, it has the ignored paths in which anything was added, changed or deleted.
        """
        return sorted_names(self._ignored)

    @property
    def caches(self) -> list[str]:
        """Those of `ignored` that are well-known caches, such as `__pycache__/`."""
        return sorted_names(path for path, cache in self._ignored.items() if cache)

    @functools.cached_property
    def patch(self) -> bytes:
        """The changes, for `git apply`. It comes from the box, so escape it before a terminal shows it."""
        whole = io.BytesIO()
        self.write_patch(whole)
        return whole.getvalue()

    def iter_patch(self, *, binary: bool = True) -> Iterator[bytes]:
        """Yield the patch in chunks of whole lines, without holding it all in memory.

        Args:
            binary: Include the content of binary files. If false, they are only named.
        """
        from .patch import patch

        for path, change in self._changes.items():
            if _is_file(change):
                yield from patch(path, change.before, change.after, binary=binary)

    def write_patch(self, file: StrPath | BinaryIO, *, binary: bool = True) -> None:
        """Write the patch without holding it all in memory. This blocks.

        Args:
            file: A path, or a file that is open for writing bytes.
            binary: Include the content of binary files. If false, they are only named.
        """
        with open(file, "wb") if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file) as out:
            for chunk in self.iter_patch(binary=binary):
                out.write(chunk)

    def apply(
        self, paths: StrPath | Iterable[StrPath] | None = None, *, to: AnySandbox | None = None
    ) -> TransferReport:
        """Write the changes to the pushed folder on the host, or to a box. This blocks, even in async code.

        Args:
            paths: Apply only the changes at or under these paths. A `flagged` path must be named here.
            to: Write them to the same folder in this box instead, with the flagged paths and the `commits`.

        Returns:
            What was written and deleted. On the host, its `undo` reverses that.

        Raises:
            Conflict: One of the files has changed there too. Nothing was written.
            InvalidArgument: A path in `paths` has no change, or is `refused`. Or the diff has `since`,
                and `to` is missing.
        """
        from .apply import ApplyOperation
        from .host.protected_paths import AutorunPaths
        from .host.tree import HostTree
        from .rewind import rewind

        named = self._named(paths)
        everything = paths is None or b"." in named
        chosen = {path: each for path, each in self._changes.items() if everything or within(path, named)}
        if to is not None:
            return self._apply_to(to, chosen, everything)
        if self._since:
            raise InvalidArgument(
                "These changes are relative to a snapshot or a fork point, and not to your files, so they "
                "can only be applied to a box. Name one with to=, or leave since= out of the diff."
            )
        if is_loaded(self._local):
            raise InvalidArgument(
                "That folder was pushed before the snapshot was exported, so it belongs to no folder on this "
                "machine. Save the patch, and use `git apply`. Or push your own copy before the box's work."
            )
        autorun = AutorunPaths(self._local)
        held = {path for path in chosen if autorun.withholds(path, named, folder=not _is_file(chosen[path]))}
        # Half of a move would only delete.
        held |= {path for path, target in self._moves.items() if target in held and path in chosen} - named
        chosen = {path: change for path, change in chosen.items() if path not in held}
        chosen |= self._new_parents(chosen)
        with self._baselines.locked(), HostTree(self._local) as tree:
            rewind(self._baselines)
            operation = ApplyOperation(tree, chosen)
            update = operation.update
            try:
                operation.run()
            finally:
                self._move_baseline(operation)
                written, deleted = len(update.written), len(update.deleted)
                self._baselines.on_apply(path=os.fsdecode(self._root), copied=written, deleted=deleted)
        touched = {*update.written, *update.deleted}
        return TransferReport(
            copied=sorted_names(update.written),
            deleted=sorted_names(update.deleted),
            unchanged=sum(_is_file(change) and path not in touched for path, change in chosen.items()),
            size=sum(entry.size for path in update.written if (entry := chosen[path].new)),
            flagged=sorted_names(path for path in held if _is_file(self._changes[path])),
            refused=self.refused,
            ignored=ignored_work(self),
            local=self.local,
            undo_id=update.undo_id,
        )

    def __bool__(self) -> bool:
        return any(map(_is_file, self._changes.values())) or bool(self._histories)

    def __repr__(self) -> str:
        counts = {name: len(getattr(self, name)) for name in ("added", "modified", "deleted")}
        counts |= {
            name: count for name in ("commits", "flagged", "refused") if (count := len(getattr(self, name)))
        }
        counts |= {"ignored": len(left)} if (left := ignored_work(self)) else {}
        return f"<Changes: {', '.join(f'{count} {name}' for name, count in counts.items())}>"

    def _new_parents(self, chosen: Mapping[bytes, PathChange]) -> dict[bytes, PathChange]:
        parents = all_parents(path for path in chosen if chosen[path].new) & self._changes.keys()
        return {path: self._changes[path] for path in parents if self._changes[path].old is None}

    def _apply_to(
        self, to: AnySandbox, chosen: Mapping[bytes, PathChange], everything: bool
    ) -> TransferReport:
        keeper = getattr(getattr(to, "aio", None), "_keeper", None)
        if keeper is None:
            raise InvalidArgument(f"to must be a Sandbox or an AsyncSandbox, not {to!r:.80}.")
        chosen, histories = {**chosen, **self._new_parents(chosen)}, self._histories if everything else ()
        report: TransferReport = run_sync(keeper.transfers.merge(self._root, chosen, histories))
        refused = dict(self._refused)
        for history in () if everything else self._histories:
            refused[history.folder + b".git"] = "its commits are applied only if no paths are named"
        if self._pushed_git:
            refused[b".git"] = "commits, if there are any, are applied only from a diff with since="
        return dataclasses.replace(
            report, refused=sorted_reasons(refused) | report.refused, ignored=ignored_work(self)
        )

    def _where(self, test: Callable[[PathChange], object]) -> list[str]:
        return sorted_names(path for path, change in self._changes.items() if test(change))

    def _named(self, paths: object) -> set[bytes]:
        given = () if paths is None else [paths] if isinstance(paths, str | os.PathLike) else paths
        if not isinstance(given, Iterable) or isinstance(given, bytes):
            raise InvalidArgument(f"paths must be a path or a list of paths, not {paths!r:.80}.")
        named = {os.fsencode(posixpath.normpath(arguments.path("A path in paths", path))) for path in given}
        for path in named & self._refused.keys():
            raise InvalidArgument(f"{quoted([path])} can't be applied: {self._refused[path]}. Leave it out.")
        known = {b".", *self._changes, *all_parents(self._changes)}
        if unknown := named - known:
            raise InvalidArgument(
                f"There is no change at {quoted(unknown)}. Give paths from added, modified or deleted."
            )
        return named

    def _move_baseline(self, operation: ApplyOperation) -> None:
        from .rewind import updated_applies

        baseline, done = self._baselines.all.get(self._root), operation.done
        rolled_back = self._generation != self._baselines.generation
        if not done or baseline is None or baseline.local != self._local or rolled_back:
            return
        entries = dict(baseline.entries)
        for path, entry in done.items():
            if entry is None:
                entries.pop(path, None)
            elif (text := entry.text()) is None:
                entries[path] = entry._replace(pack=None)
            else:
                # Copied, so that the rest of this diff's content can go when it does.
                pack = self._baselines.pack
                entries[path] = entry._replace(pack=pack, offset=pack.add(text))
        others = {path: entry for path, entry in baseline.others.items() if path not in done}
        applies = updated_applies(baseline, operation.update.undo_id, done, operation.already)
        moved = dataclasses.replace(baseline, entries=entries, others=others, applies=applies)
        self._baselines.put(self._root, moved)


def _is_file(change: PathChange) -> bool:
    return bool(change.before or change.after)


def ignored_work(changes: Changes) -> list[str]:
    """The new paths that ignore rules left out of a diff, except caches."""
    return sorted_names(path for path, cache in changes._ignored.items() if not cache)
