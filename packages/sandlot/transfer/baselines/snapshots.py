"""The baselines that are stored with a snapshot, so that any box that starts from it has its diff."""

import contextlib
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType

from ...state import snapshot_records
from ...state.files import remove_tree
from ...state.locks import locked
from .baseline import All
from .store import Shelf


@dataclass(frozen=True, eq=False)
class State:
    """A box's baselines at one moment. It never changes, and keeps their content alive."""

    baselines: All
    snapshot_id: str | None = None
    """A snapshot that they are stored with."""
    source: "State | None" = None
    """What they were taken from. While a box holds that, others from the same snapshot share it."""


# The boxes of one `map` share one copy.
_loaded: weakref.WeakValueDictionary[str, State] = weakref.WeakValueDictionary()


def store(
    snapshot_id: str, baselines: All, last: State | None, register: Callable[[], snapshot_records.Record]
) -> snapshot_records.Record:
    """Store them, and only then `register` the snapshot. If they are `last` again, its files are shared."""
    if not baselines:
        return register()
    with locked(snapshot_records.BASELINES, shared=True):
        folder = snapshot_records.baselines_of(snapshot_id)
        folder.mkdir(0o700, exist_ok=True)
        try:
            if not (
                last
                and last.snapshot_id
                and last.baselines is baselines
                and _link(last.snapshot_id, snapshot_id)
            ):
                for file in folder.iterdir():
                    file.unlink()
                Shelf(folder).save(baselines, 0)
            return register()
        except BaseException:
            remove_tree(folder)
            raise


def load(snapshot_id: str) -> State:
    """Empty if nothing had been pushed. This blocks."""
    state = _loaded.get(snapshot_id)
    if state is None:
        stored = Shelf(snapshot_records.baselines_of(snapshot_id)).load()
        state = _loaded[snapshot_id] = State(stored[0] if stored else MappingProxyType({}), snapshot_id)
    return state


def _link(source_id: str, target_id: str) -> bool:
    """False if the source has been deleted, or the disk has no hard links."""
    source, target = map(snapshot_records.baselines_of, (source_id, target_id))
    with contextlib.suppress(OSError):
        for name in ("content", "index.jsonl"):
            os.link(source / name, target / name)
        return True
    return False
