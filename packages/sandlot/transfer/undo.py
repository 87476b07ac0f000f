"""Undo: put back what a transfer replaced or deleted on the host, and remove what it added."""

import contextlib
import os
from typing import NamedTuple

from ..base.errors import Conflict, InvalidArgument, Unsupported
from ..base.sizes import format_size
from ..guest import sync_wire as wire
from ..model import arguments
from ..model.arguments import StrPath
from .host.backup import KEPT_DAYS, KEPT_SIZE, Backup, BackupRecord, backups
from .host.preflight import PathChange, Preflight
from .host.pulled_files import PulledFiles
from .host.spelling import folded
from .host.tree import HostTree
from .host.update import HostUpdate
from .paths import all_parents, quoted, sorted_names

_HOW_LONG = f"Copies are kept for {KEPT_DAYS} days, and up to {format_size(KEPT_SIZE)} in all."
_EXPIRED = f"That transfer can no longer be undone. {_HOW_LONG}"


class UndoResult(NamedTuple):
    """What an undo did. `TransferReport` describes the fields."""

    copied: list[str]
    deleted: list[str]
    size: int
    local: str
    undo_id: str | None


def latest_backup(folder: StrPath, *, redo: bool) -> str:
    """The id of the last transfer to `folder` that is not undone. With `redo`, that of the last undo."""
    place = os.fsencode(os.path.realpath(os.path.expanduser(arguments.path("folder", folder))))
    for backup in backups():
        if backup.age_days > KEPT_DAYS:
            break
        # A power cut can damage only the record of a transfer that had replaced nothing.
        with contextlib.suppress(Unsupported):
            record = backup.read()
            if not backup.undone and (record.op == "undo") == redo and _touches(record, place):
                return backup.id
    what = "no undo to take back" if redo else "no apply or pull to undo"
    raise InvalidArgument(f"There is {what} in {quoted([place])}. {_HOW_LONG}")


def _touches(record: BackupRecord, place: bytes) -> bool:
    """Whether a transfer changed anything at or below `place`, however either of them spells it."""
    depth = place.rstrip(b"/").count(b"/") + 1
    starts = {b"/".join(os.path.join(record.root, path).split(b"/")[:depth]) or b"/" for path in record.steps}
    for start in starts:
        with contextlib.suppress(OSError):
            if start == place or (folded(start) == folded(place) and os.path.samefile(start, place)):
                return True
    return False


def undo_transfer(backup_id: str, *, overwrite: bool, dry_run: bool) -> UndoResult:
    """Undo one transfer. What that replaces or deletes is backed up in turn."""
    backup = Backup(backup_id)
    if not backup.exists:
        raise Conflict(_EXPIRED)
    with backup.locked():
        if backup.undone:
            raise Conflict("That transfer has been undone already.")
        record = backup.read()
        if any(old and old.entry.digest and not old.entry.pack for old, _, _ in record.steps.values()):
            raise Conflict(_EXPIRED)
        with HostTree(record.root) as tree:
            result = _undo(backup, record, tree, overwrite, dry_run)
        if not dry_run:
            for folder in record.made:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            backup.finish_undo()
        return result


def _undo(backup: Backup, record: BackupRecord, tree: HostTree, overwrite: bool, dry_run: bool) -> UndoResult:
    root = tree.root
    # An undo removes a folder that a pull made, and a redo makes it again.
    may_be_missing = not os.path.lexists(root) and (record.op == "undo" or root in record.made)
    if os.path.realpath(root) != root or not (os.path.isdir(root) or may_be_missing):
        raise Conflict(f"The folder {quoted([root])} has been moved or deleted. Put it back.")
    changes = {
        path: PathChange(step.new, step.old.entry if step.old else None, 0)
        for path, step in record.steps.items()
        if step.old or step.new
    }
    preflight = Preflight(tree, changes)
    if not overwrite and (edited := preflight.edited()):
        raise Conflict(
            f"{quoted(edited)} in {quoted([root])} changed since the {record.op}, so nothing was undone. "
            "To undo it all the same, pass overwrite=True."
        )
    preflight.check_obstacles("Move it.")
    # A socket or a FIFO, which a pull may have replaced, has no digest and nothing to put back.
    restored = {path: new for path, change in preflight.todo.items() if (new := change.after) and new.digest}
    undo_id = None
    if not dry_run:
        undo_id = _restore(backup, record, tree, preflight)
        _remove_temp_files(record, tree)
    files = {path for path, entry in preflight.found.items() if entry and entry.kind != wire.FOLDER}
    copied, deleted = sorted_names(restored), sorted_names(files - restored.keys())
    size = sum(entry.size for entry in restored.values())
    return UndoResult(copied, deleted, size, os.fsdecode(root), undo_id)


def _remove_temp_files(record: BackupRecord, tree: HostTree) -> None:
    """Remove the temporary files of a transfer that was killed."""
    for folder in {b"", *all_parents(record.steps)}:
        with contextlib.suppress(OSError):
            for name in tree.names(folder):
                if name.startswith(record.temp_prefix):
                    tree.remove(os.path.join(folder, name), wire.FILE)


def _restore(backup: Backup, record: BackupRecord, tree: HostTree, preflight: Preflight) -> str | None:
    """Restore the files. Returns the id of the undo's own backup."""
    found = preflight.found
    if not found:
        backup.begin_undo(None)
        return None
    update = HostUpdate("redo" if record.op == "undo" else "undo", tree, preflight.spelling)
    with update.begin(found):
        for path in found:
            if (old := record.steps[path].old) and old.entry.kind == wire.FOLDER:
                update.put_folder(path, old.mode, old.mtime, old.attributes)
            elif old and old.entry.digest:
                entry, mode, mtime, attributes = old
                staged = update.put_file(
                    path, mode, entry.size, mtime, entry.chunks(), durable=True, attributes=attributes
                )
                if staged.digest != entry.digest:
                    raise Conflict(f"The copy of {quoted([path])} is damaged, so nothing was undone.")
        update.commit(found, before_writing=backup.begin_undo)
    pulled_files = PulledFiles(tree.root)
    for path, written in update.done.items():
        if written and written.host and record.steps[path].pulled:
            pulled_files.record(path, written.host, "")
    pulled_files.save()
    return update.undo_id
