"""Compares two scans of a box's files, giving a bounded number of changes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from .file_scan import MAX_ENTRIES, Entry, FileScan

MAX_EVENTS = 1000
OPS = ("created", "changed", "deleted")


class Change(NamedTuple):
    """A path that was created, changed or deleted."""

    path: str
    op: str
    type: str
    size: int | None
    when: int
    """A ctime. For a deletion it is the folder's, and so the latest that it can have been."""
    files: int | None = None
    """Set if this is a summary: the number of changes below `path` that it stands for."""
    during: str | None = None
    """Set if a push or the setup made it."""


def compare(
    known: dict[str, Entry], scan: FileScan, ignored: Collection[str], cause: Callable[[Change], str | None]
) -> list[Change]:
    """The changes since `known`. What `scan` could not see is copied from `known` into its entries."""
    now, changes = scan.entries, []
    for path, old in known.items():
        if path in now:
            continue
        if scan.unseen and (path in scan.unseen or any(up in scan.unseen for up in _parents(path))):
            if len(now) < 2 * MAX_ENTRIES:
                now[path] = old
        elif old.type:
            changes.append(Change(path, "deleted", old.type, None, _folder_time(now, path)))
    for path, new in now.items():
        before = known.get(path)
        if new == before:
            continue
        was = before.type if before else new.was
        if was and was != new.type and (new.type is None or "folder" in (was, new.type)):
            changes.append(Change(path, "deleted", was, None, _folder_time(now, path)))
            was = None
        if new.type and not (was == new.type == "folder"):
            size = new.size if new.type == "file" else None
            changes.append(Change(path, "changed" if was else "created", new.type, size, new.changed))
    # A folder's creation or deletion is implied by that of something in it.
    implied = {(change.path.rpartition("/")[0], change.op) for change in changes}
    # Summed apart, so that an edit can't vanish into the count of a large push.
    by_cause = defaultdict(list)
    for change in changes:
        if change.path not in ignored and not (change.type == "folder" and change[:2] in implied):
            by_cause[cause(change)].append(change)
    fitted = (
        change._replace(during=during)
        for during, alike in by_cause.items()
        for change in _fit(alike, "", MAX_EVENTS)
    )
    return sorted(fitted, key=lambda change: (change.when, change.op != "deleted"))


def _parents(path: str) -> Iterator[str]:
    while path:
        path = path.rpartition("/")[0]
        yield path


def _folder_time(entries: dict[str, Entry], path: str) -> int:
    return next((entries[up].changed for up in _parents(path) if up in entries and entries[up].changed), 0)


def _fit(changes: list[Change], folder: str, budget: int) -> list[Change]:
    """Share `budget` among what is in `folder`, so that a huge folder can't crowd out a file beside it."""
    if len(changes) <= budget:
        return changes
    parts: dict[str, list[Change]] = defaultdict(list)
    for change in changes:
        name, slash, _ = change.path[len(folder) + 1 :].partition("/")
        parts[name if slash else ""].append(change)
    if len(parts) * len(OPS) > budget:
        own = parts.pop("") if len(parts[""]) + len(OPS) <= budget else []
        return own + _summed([change for part in parts.values() for change in part], folder)
    fitted: list[Change] = []
    for done, (name, part) in enumerate(sorted(parts.items(), key=lambda item: len(item[1]))):
        share = (budget - len(fitted)) // (len(parts) - done)
        if name:
            fitted += _fit(part, f"{folder}/{name}", share)
        else:
            fitted += part if len(part) <= share else _summed(part, folder)
    return fitted


def _summed(changes: list[Change], folder: str) -> list[Change]:
    summed = []
    for op in OPS:
        if alike := [change for change in changes if change.op == op]:
            size = None if op == "deleted" else sum(change.size or 0 for change in alike)
            latest = max(change.when for change in alike)
            summed.append(Change(folder or "/", op, "folder", size, latest, len(alike)))
    return summed
