"""Pushing around a cached setup: taking pushed files out again, and telling its work from the box's."""

import dataclasses
from collections.abc import Collection, Mapping

from ...guest import sync_wire as wire
from ..baselines.baseline import MADE_BY_SETUP, Version
from ..baselines.manager import Baselines
from ..baselines.nesting import Nesting
from ..box import queries
from ..box.channel import TransferChannel
from ..box.queries import Limits, error_of, failed, kind_of
from ..diff.listing import BoxListing
from ..paths import within
from .plan import MAX_BOX_FILES, PushPlan
from .source import PushSource


def stamps(box: TransferChannel, root: bytes, paths: list[bytes]) -> dict[bytes, bytes]:
    """The stamps of some paths in a folder of the box, which may be missing."""
    box.connect()
    return queries.stat(box, paths) if queries.enter_folder(box, root) else dict.fromkeys(paths, b"")


def withdraw(box: TransferChannel, root: bytes, expected: Mapping[bytes, bytes]) -> None:
    """Delete the paths that still have these stamps. A folder goes only if it is then empty."""
    box.connect()
    paths = sorted((path for path, stamp in expected.items() if kind_of(stamp)), reverse=True)
    if not paths or not queries.enter_folder(box, root):
        return
    box.request(b"put", [])
    for path in paths:
        box.write(wire.block(b"%s\0%d\0%d\0%d\0%s" % (path, 0, 0, 0, expected[path])))
    box.write(wire.block(b""))
    box.flush()
    for path, stamp in zip(paths, box.finish_writing(len(paths)), strict=True):
        # A folder that can't go may be a mount, and two pushes may have the same file.
        if failed(stamp) and kind_of(expected[path]) != wire.FOLDER and queries.stat(box, [path])[path]:
            raise error_of(stamp, path)


def drop_removed(source: PushSource, in_box: Mapping[bytes, bytes], changed: Collection[bytes]) -> None:
    """Leave out of a push what the setup has deleted, or replaced with another kind of file."""
    pushed = source.stamps
    gone = {
        path for path in changed if path in pushed and kind_of(in_box.get(path, b"")) != kind_of(pushed[path])
    }
    if gone:
        source.stamps = {path: stamp for path, stamp in pushed.items() if not within(path, gone)}


def keep_edited(plan: PushPlan, changed: Collection[bytes]) -> dict[bytes, Version]:
    """Have a plan record, and not send, the files that the setup has edited. Returns the box's versions."""
    kept = {path: version for path in plan.send if path in changed and (version := plan.in_box.get(path))}
    plan.send = [path for path in plan.send if path not in kept]
    plan.adopt += kept
    return {path: version for path, version in kept.items() if version.kind != wire.FOLDER}


def mark_ignored(box: TransferChannel, baselines: Baselines, root: bytes) -> None:
    """Note that the ignored paths in a pushed folder, such as `node_modules`, are the setup's so far."""
    baseline = baselines.all[root]
    nesting = Nesting(baselines, root, baseline.local)
    hidden = BoxListing(box, root, baseline, nesting, Limits(0, MAX_BOX_FILES)).hidden
    now = queries.clock(box)
    marks = {
        path: Version(mode, digest=MADE_BY_SETUP, box=b"%d 0 %d 0 0" % (mode, now))
        for path, stamp in hidden.items()
        if (mode := kind_of(stamp))
    }
    baselines.put(root, dataclasses.replace(baseline, others={**marks, **baseline.others}))
