"""Where logs are kept, and for how long. All of this blocks.

    audit/ID/LANE-N.jsonl    a segment of a lane; see `log.py`

A keeper holds its box's folder locked, so a log that is unlocked and has no last event was cut short.
"""

import contextlib
import re
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..base.errors import SandlotError
from ..base.sizes import MIB
from ..state import locks
from ..state.home import state_folder, state_home

KEPT_DAYS = 30
MAX_BYTES = 512 * MIB
MAX_LOGS = 5000
_SWEEP_EVERY = 600
_SWEEP_AFTER_BYTES = 4 * MIB
_STAMP = ".swept"
_ID = re.compile(r"[A-Za-z0-9][\w.:@=+-]{0,200}", re.ASCII)


def folder_of(box_id: str) -> Path | None:
    path = state_home() / "audit" / box_id
    return path if _ID.fullmatch(box_id) and path.is_dir() else None


def newest_first() -> list[Path]:
    """Every log, by when it was last written to."""
    return [path for _, _, path in _logs_with_sizes()]


def claim(box_id: str) -> tuple[Path, int]:
    """A box's folder, and a descriptor that marks it as being written until it is released."""
    path = state_folder("audit") / box_id
    while True:
        # A sweep may have been deleting it just then.
        lock = locks.make_and_take(path, shared=True, wait=True)
        if lock is not None:
            return path, lock


def is_live(path: Path) -> bool:
    with _if_unused(path) as unused:
        return not unused


def collect() -> None:
    """Delete the logs that are too old, and the oldest of too many. Those of existing boxes stay."""
    bytes_left, oldest = MAX_BYTES, time.time() - KEPT_DAYS * 86400
    for count, (written, size, path) in enumerate(_logs_with_sizes()):
        bytes_left -= size
        unwanted = written < oldest or bytes_left < 0 or count >= MAX_LOGS
        if unwanted and not (state_home() / "boxes" / path.name).exists():
            with _if_unused(path) as unused:
                if unused:
                    shutil.rmtree(path, ignore_errors=True)


def sweep_if_due(parent: Path, added: int) -> None:
    """Start `collect` if it is due, after a log has grown by `added` bytes. It mostly costs one stat."""

    def sweep() -> None:
        with contextlib.suppress(OSError, SandlotError):
            collect()

    stamp = parent / _STAMP
    with contextlib.suppress(OSError):
        if not stamp.exists():
            stamp.touch()
        if added < _SWEEP_AFTER_BYTES and abs(time.time() - stamp.stat().st_mtime) < _SWEEP_EVERY:
            return
        stamp.touch()
        try:
            # Not a daemon, or a program that makes one box and exits would never finish a sweep.
            threading.Thread(target=sweep, name="sandlot-audit", daemon=False).start()
        except RuntimeError:
            sweep()


def _logs_with_sizes() -> list[tuple[float, int, Path]]:
    found = []
    for path in (state_home() / "audit").glob("[!.]*"):
        with contextlib.suppress(OSError):
            files = [file.stat() for file in path.iterdir()] or [path.stat()]
            found.append((max(file.st_mtime for file in files), sum(file.st_size for file in files), path))
    return sorted(found, reverse=True)


@contextlib.contextmanager
def _if_unused(path: Path) -> Iterator[bool]:
    with contextlib.ExitStack() as held:
        unused = False
        with contextlib.suppress(OSError):
            lock = locks.take(path)
            if lock is not None:
                held.callback(locks.release, lock)
            unused = lock is not None or not path.exists()
        yield unused
