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
from ...state.snapshot_records import Record
from .baseline import BaselineMap
from .store import BaselineStore


@dataclass(frozen=True, eq=False)
class BaselineState:
    """A box's baselines at one moment. It is immutable, and keeps their content alive."""

    baselines: BaselineMap
    snapshot_id: str | None = None
    """A snapshot that they are stored with."""
    source: "BaselineState | None" = None
    """What they were taken from. While a box holds that, others from the same snapshot share it."""


# The boxes of one `map` share one copy.
_loaded: weakref.WeakValueDictionary[str, BaselineState] = weakref.WeakValueDictionary()


def store(
    snapshot_id: str, baselines: BaselineMap, last: BaselineState | None, register: Callable[[], Record]
) -> Record:
    """Store a snapshot's baselines, and then `register` it. Files are shared with `last` if unchanged."""
    if not baselines:
        return register()
    with locked(snapshot_records.BASELINES, shared=True):
        folder = snapshot_records.baselines_of(snapshot_id)
        folder.mkdir(0o700, exist_ok=True)
        try:
            same_as = last.snapshot_id if last and last.baselines is baselines else None
            if not (same_as and _link(same_as, snapshot_id)):
                for file in folder.iterdir():
                    file.unlink()
                BaselineStore(folder).save(baselines, 0)
            return register()
        except BaseException:
            remove_tree(folder)
            raise


def load(snapshot_id: str) -> BaselineState:
    """Read a snapshot's baselines, which are empty if nothing had been pushed. This blocks."""
    state = _loaded.get(snapshot_id)
    if state is None:
        stored = BaselineStore(snapshot_records.baselines_of(snapshot_id)).load()
        baselines = stored[0] if stored else MappingProxyType({})
        state = _loaded[snapshot_id] = BaselineState(baselines, snapshot_id)
    return state


def _link(source_id: str, target_id: str) -> bool:
    """Hard-link another snapshot's baselines. False if they are gone, or the disk has no hard links."""
    source, target = map(snapshot_records.baselines_of, (source_id, target_id))
    with contextlib.suppress(OSError):
        for name in ("content", "index.jsonl"):
            os.link(source / name, target / name)
        return True
    return False
