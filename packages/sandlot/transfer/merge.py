"""Apply to a box: check that its files are as the changes expect, and then write all of them or none."""

import os
import stat
from collections.abc import Mapping, Sequence

from ..base.errors import Conflict, SandboxGone, SandlotError
from ..guest import sync_wire as wire
from .baselines.baseline import Version, same
from .baselines.content_pack import ContentPack
from .baselines.manager import Baselines
from .box import commits, queries
from .box.channel import CommandError, TransferChannel
from .box.commits import History
from .box.queries import Limits, error_of, failed, kind_of, parse
from .host.preflight import ChangeMap, PathChange, is_expected
from .paths import all_parents, quoted, sorted_names, sorted_reasons
from .report import TransferReport

_Versions = Mapping[bytes, Version | None]
_NEW_FOLDER = Version(wire.FOLDER | 0o755)


class MergeOperation:
    """One apply of some changes to the folder `root` of a box."""

    def __init__(
        self, box: TransferChannel, root: bytes, changes: ChangeMap, histories: Sequence[History]
    ) -> None:
        self._box = box
        self._root = root
        self._changes = changes
        self._histories = histories
        self._stamps: dict[bytes, bytes] = {}
        self._refused: dict[bytes, str] = {}

    def run(self, baselines: Baselines) -> TransferReport:
        box, changes = self._box, self._changes
        # Under the lock, so that no snapshot, fork or other apply sees half of it.
        with baselines.locked(box.check):
            box.connect()
            exists = queries.enter_folder(box, self._root)
            above = all_parents(path for path, change in changes.items() if change.new)
            paths = list({*changes, *above})
            self._stamps = queries.stat(box, paths) if exists else dict.fromkeys(paths, b"")
            found = self._versions()
            todo = {path: change.new for path, change in changes.items() if not same(found[path], change.new)}
            self._check(todo, found)
            missing = (path for path in all_parents(filter(todo.get, todo)) if not found[path])
            todo = dict.fromkeys(missing, _NEW_FOLDER) | todo
            backup = self._backup({path: found[path] for path in todo})
            if todo and not exists and failed(stamp := queries.enter(box, self._root, make=True)[0]):
                raise error_of(stamp, self._root)
            histories = [history for history in self._histories if self._send_objects(history)]
            self._write_all_or_none(todo, backup)
            branches = [name for history in histories for name in self._update_branches(history)]
        copied = {path: new for path, new in todo.items() if new and new.digest}
        deleted = [path for path, old in backup.items() if old and old.digest and path not in copied]
        files = sum(bool(change.before or change.after) for change in changes.values())
        return TransferReport(
            copied=sorted_names(copied),
            deleted=sorted_names(deleted),
            unchanged=max(0, files - len(copied) - len(deleted)),
            size=sum(new.size for new in copied.values()),
            refused=sorted_reasons(self._refused),
            box=box.box_id,
            branches=branches,
        )

    def _versions(self) -> dict[bytes, Version | None]:
        """What the box has at each path. A file is read only if its size is one that could match."""
        wanted = []
        for path, stamp in self._stamps.items():
            if failed(stamp):
                raise error_of(stamp, path)
            if path in self._changes and kind_of(stamp) in (wire.FILE, wire.LINK):
                sides = filter(None, self._changes[path][:2])
                wanted += [path] if any(s.size == parse(stamp).size or s.equivalent for s in sides) else []
        digests = {}
        for path, (stamp, digest) in queries.digests(self._box, wanted).items():
            if failed(stamp):
                raise error_of(stamp, path)
            self._stamps[path], digests[path] = stamp, digest
        return {
            path: Version(*parse(stamp)[:2], digests.get(path, b""), box=stamp) if stamp else None
            for path, stamp in self._stamps.items()
        }

    def _check(self, todo: _Versions, found: _Versions) -> None:
        changes, where = self._changes, f"the box {self._box.box_id}"
        if edited := [path for path in todo if not _is_unedited(found[path], changes[path])]:
            raise Conflict(
                f"{quoted(edited)} changed in {where} too, so nothing was written. "
                "Apply the other paths, and merge these from the patch."
            )
        above = all_parents(filter(todo.get, todo)) - todo.keys()
        blockers = [path for path in above if (old := found[path]) and old.kind != wire.FOLDER]
        replaced = [
            path for path in todo if changes[path].after and kind_of(self._stamps[path]) == wire.FOLDER
        ]
        blockers += queries.walk(self._box, replaced).keys() - todo.keys()
        if blockers:
            raise Conflict(
                f"{quoted(blockers)} in {where} is in the way, so nothing was written. "
                "Move it, or apply its own change too."
            )

    def _backup(self, found: _Versions) -> _Versions:
        """Fetch the files that are to be replaced or deleted."""
        backup, pack = dict(found), ContentPack()
        files = {path: parse(self._stamps[path]) for path, old in found.items() if old and old.digest}
        limits = Limits(sum(status.size for status in files.values()), len(files))
        for path, stamp, content in queries.fetch(self._box, files, limits):
            if not wire.same_status(stamp, self._stamps[path]):
                raise queries.changed_error(path)
            backup[path] = queries.store_content(pack, stamp, content)
        return backup

    def _write_all_or_none(self, todo: _Versions, backup: _Versions) -> None:
        # Build tools go by times, and the box may have built from the old content since the edit was made.
        now = queries.clock(self._box)
        order = sorted({change.mtime for change in self._changes.values()})
        renewed = {mtime: now + rank for rank, mtime in enumerate(order)}
        times = {path: renewed[self._changes[path].mtime] if path in self._changes else now for path in todo}
        try:
            self._write(todo, times)
        except (SandlotError, OSError) as error:
            try:
                self._restore(todo, backup)
            except SandboxGone:
                raise
            except (SandlotError, OSError) as second:
                raise SandlotError(
                    f"Only some of the changes were written ({error}), and they could not be taken back "
                    f"({second}). Remove the cause, and apply them again."
                ) from error
            raise

    def _restore(self, todo: _Versions, backup: _Versions) -> None:
        """Take back what was written. The box is asked what that is, since its process may have died."""
        self._box.reconnect()
        queries.enter_folder(self._box, self._root)
        self._stamps = queries.stat(self._box, list(todo))
        found = self._versions()
        old = {
            path: each
            for path, each in backup.items()
            if not same(found[path], each) and is_expected(found[path], PathChange(todo[path], each, 0))
        }
        self._write(
            old, {path: parse(each.box).mtime if each and each.box else 0 for path, each in old.items()}
        )

    def _write(self, wanted: _Versions, times: Mapping[bytes, int]) -> None:
        """Write or delete each path, if it still has its known stamp."""
        box, stamps = self._box, self._stamps
        is_folder = {path: kind_of(stamps[path]) == wire.FOLDER for path in wanted}
        leaving = {
            path
            for path, new in wanted.items()
            if stamps[path] and (new is None or is_folder[path] != (new.kind == wire.FOLDER))
        }
        records: list[tuple[bytes, Version | None]] = [(path, None) for path in sorted(leaving, reverse=True)]
        records += (
            (path, new) for path, new in sorted(wanted.items()) if new and (new.digest or not is_folder[path])
        )
        box.writing = True
        box.request(b"put", [])
        for path, new in records:
            mode, size = (new.mode, new.size if new.digest else 0) if new else (0, 0)
            expected = b"" if new and path in leaving else stamps[path]
            box.write(wire.block(b"%s\0%d\0%d\0%d\0%s" % (path, mode, size, times[path], expected)))
            for chunk in new.chunks() if new and size else ():
                box.write(chunk)
        box.write(wire.block(b""))
        box.flush()
        for (path, _), stamp in zip(records, box.finish_writing(len(records)), strict=True):
            if failed(stamp):
                raise queries.changed_error(path) if stamp == b"!EEXIST" else error_of(stamp, path)

    def _send_objects(self, history: History) -> bool:
        try:
            commits.send_objects(self._box, self._root, history)
        except CommandError as error:
            self._refused[history.folder + b".git"] = f"git in this box did not take its commits: {error}"
            return False
        return True

    def _update_branches(self, history: History) -> list[str]:
        try:
            names = commits.update_branches(self._box, self._root, history)
        except CommandError as error:
            self._refused[history.folder + b".git"] = (
                f"git in this box made no branch for its commits: {error}"
            )
            return []
        return [f"{name} in {os.fsdecode(history.folder)}" if history.folder else name for name in names]


def _is_unedited(found: Version | None, change: PathChange) -> bool:
    """As on the host, but git in the box may have written the old version anew, with git's own mode."""
    old = change.old
    if old and found and found.box and found.kind == wire.FILE:
        if same(found._replace(mode=found.mode | stat.S_IWGRP), old):
            return True
        if old.is_checkout(found.mode, found.digest, parse(found.box).mtime):
            return True
    return is_expected(found, change)
