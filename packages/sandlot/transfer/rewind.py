"""Keeping baselines in step with undo, which may happen in another process and knows of no box.

A baseline lists the backups of the applies that moved it. So each box, fork and snapshot that has such
a baseline finds out for itself that one of them was undone.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping

from ..base.errors import Unsupported
from .baselines.baseline import Baseline, Version
from .baselines.manager import Baselines
from .host.backup import Backup, BackupRecord, backups
from .paths import all_parents

# How many earlier transfers to a folder are searched for the one that wrote a change.
_RECENT = 20


def rewind(baselines: Baselines) -> None:
    """Under the lock: move baselines back past undone applies, so that a diff shows those changes again."""
    for root, baseline in baselines.all.items():
        if not (baseline.applies and _undone(baseline.applies)):
            continue
        entries, applies = dict(baseline.entries), dict(baseline.applies)
        while undone := _undone(applies):
            for backup in undone:
                paths = applies.pop(backup.id)
                _move_back(entries, backup.read(), paths, baselines)
                # The undo has now moved this baseline, and a redo takes that back in turn.
                applies |= dict.fromkeys(backup.undone_by, paths)
        baselines.put(root, dataclasses.replace(baseline, entries=entries, applies=applies))


def updated_applies(
    baseline: Baseline, undo_id: str | None, done: Collection[bytes], already: Mapping[bytes, Version | None]
) -> dict[str, tuple[bytes, ...]]:
    """A baseline's `applies` after an apply of `done`, of which the host had `already` before it began.

    The transfers that wrote those are added too: a pull, another box's apply, or one that was killed.
    """
    applies = {key: paths for key, paths in baseline.applies.items() if Backup(key).exists}
    if undo_id:
        applies[undo_id] = tuple(done)
    for backup in backups(baseline.local)[:_RECENT] if already else ():
        if not backup.undo_began:
            with contextlib.suppress(Unsupported):
                record = backup.read()
                shared = already.keys() & record.steps.keys() if record.root == baseline.local else ()
                if paths := [path for path in shared if _alike(already[path], record.steps[path].new)]:
                    applies[backup.id] = tuple({*applies.get(backup.id, ()), *paths})
    return applies


def _undone(ids: Collection[str]) -> list[Backup]:
    """The backups among `ids` whose undo has begun, latest first."""
    return [backup for backup in map(Backup, sorted(ids, reverse=True)) if backup.undo_began]


def _move_back(
    entries: dict[bytes, Version], record: BackupRecord, paths: Collection[bytes], baselines: Baselines
) -> None:
    emptied, restored = {}, []
    for path in record.steps.keys() & paths:
        old, new, _ = record.steps[path]
        if not (old or new) or not _alike(entries.get(path), new):
            # A push has moved it since.
            continue
        if old is None:
            emptied[path] = entries.pop(path)
            continue
        text, pack = old.entry.text(), baselines.pack
        entries[path] = old.entry._replace(pack=None if text is None else pack, offset=pack.add(text or b""))
        restored.append(path)
    # The stamp of a moved file is how the next diff finds it again, if its new path is ignored.
    stamps = {entry.digest: entry.box for entry in emptied.values() if entry.digest}
    for path in restored:
        entries[path] = entries[path]._replace(box=stamps.get(entries[path].digest))
    for parent in all_parents(entries) if emptied else ():
        if parent in emptied:
            entries[parent] = emptied[parent]


def _alike(one: Version | None, other: Version | None) -> bool:
    """Compare kind and content, but not permissions, which the host's disk may not have kept."""
    return (one and (one.kind, one.digest)) == (other and (other.kind, other.digest))
