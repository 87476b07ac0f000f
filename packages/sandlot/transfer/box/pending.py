"""Writes to the box whose outcome is unknown, because the process that made them died or lost the box."""

import dataclasses
from types import MappingProxyType

from ...guest import sync_wire as wire
from ..baselines.baseline import Baseline, BaselineMap, Version, WriteIntent, base_folder, same
from ..baselines.manager import Baselines
from . import queries
from .channel import TransferChannel
from .queries import FileStatus, Limits, failed, kind_of, parse

_SECOND = 10**9
# No file has this digest, so both a push and an apply take the path for changed on the host.
_UNKNOWN = b"f" * 40
# In place of a host's stamp: a push put it there, and the host's file must be read to compare it.
_PUSHED = b"unknown"


def resolve_pending(box: TransferChannel, baselines: Baselines, key: bytes) -> None:
    """Under the lock: see in the box which of a baseline's pending writes happened, and record those."""
    baseline = baselines.all.get(key)
    if baseline is None or not baseline.pending:
        return
    exists = queries.enter_folder(box, base_folder(key, baseline))
    paths = list(baseline.pending)
    stamps = queries.stat(box, paths) if exists else dict.fromkeys(paths, b"")
    entries, others = dict(baseline.entries), dict(baseline.others)
    written: dict[bytes, FileStatus] = {}
    doubtful: dict[bytes, Version] = {}
    for path, intent in baseline.pending.items():
        stamp, known = stamps[path], entries if intent.own else others
        if failed(stamp):
            raise queries.error_of(stamp, path)
        if not stamp:
            # What a folder replaces, or the reverse, is deleted first.
            if path in known and known[path].kind != intent.mode & wire.KIND:
                del known[path]
        elif kind_of(stamp) == wire.FOLDER:
            if intent.mode & wire.KIND == wire.FOLDER:
                known[path] = Version(intent.mode)
        elif path in known and known[path].box == stamp:
            continue
        elif _matches(parse(stamp), intent):
            written[path] = parse(stamp)
        elif path in known and known[path].digest and intent.mode:
            doubtful[path] = known[path]
    for path, (stamp, digest) in queries.digests(box, list(doubtful)).items():
        if baseline.pending[path].own and (
            failed(stamp) or not same(Version(parse(stamp).mode, 0, digest), doubtful[path])
        ):
            # The box has edited it, and nothing says which version it started from.
            entries[path] = doubtful[path]._replace(digest=_UNKNOWN, host=_PUSHED, box=None, equivalent=b"")
    sizes = Limits(sum(baseline.pending[path].size for path in written), len(written))
    for path, stamp, content in queries.fetch(box, written, sizes):
        if failed(stamp):
            raise queries.error_of(stamp, path)
        entry = queries.store_content(baselines.pack, stamp, content, only_text=True)
        if not _matches(parse(stamp), baseline.pending[path]):
            raise queries.changed_error(path)
        (entries if baseline.pending[path].own else others)[path] = entry._replace(host=_PUSHED)
    baselines.put(key, dataclasses.replace(baseline, entries=entries, others=others, pending={}))


def before_or_after(before: BaselineMap, after: BaselineMap) -> BaselineMap:
    """Baselines that are right whether or not the box's files go from `before` to `after`."""
    merged = dict(after)
    for key, old in before.items():
        new = after.get(key)
        if new is None or new.local != old.local:
            new = Baseline(old.local, {}, old.rules, old.others)
        pending = {**new.pending, **old.pending}
        pending |= dict.fromkeys(new.entries.keys() - old.entries.keys(), WriteIntent(0))
        for path, entry in old.entries.items():
            if not same(entry, new.entries.get(path)):
                mtime = parse(entry.box).mtime if entry.box else 0
                pending[path] = WriteIntent(entry.mode, entry.size, mtime)
        merged[key] = dataclasses.replace(new, pending=pending)
    return MappingProxyType(merged)


def _matches(status: FileStatus, intent: WriteIntent) -> bool:
    # Some disks keep only whole seconds.
    times = (intent.mtime, intent.mtime - intent.mtime % _SECOND)
    return (status.mode, status.size) == (intent.mode, intent.size) and status.mtime in times
