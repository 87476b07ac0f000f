"""Folders that are slow to build, shared by all of a user's processes, and deleted after 30 days unused."""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from . import locks
from .files import remove_tree
from .home import state_folder

_UNUSED_FOR = 30 * 86400


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the folder `name`, built once and atomically. It stays for as long as this process lives."""
    cache = state_folder("cache")
    path = cache / name
    while locks.take(path, shared=True) is None:
        if path.is_dir():
            # Another process is just moving it in, or out.
            time.sleep(0.01)
            continue
        _prune(cache)
        draft = cache / f"draft-{secrets.token_hex(6)}"
        draft.mkdir()
        if (lock := locks.take(draft)) is None:
            continue
        try:
            build(draft)
            try:
                draft.rename(path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
        finally:
            if draft.exists():
                remove_tree(draft)
            locks.release(lock)
    os.utime(path)
    return path


def _prune(cache: Path) -> None:
    for path in cache.iterdir():
        with contextlib.suppress(FileNotFoundError):
            stale = path.name.startswith("draft-") or path.stat().st_mtime < time.time() - _UNUSED_FOR
            if stale and (lock := locks.take(path)) is not None:
                try:
                    remove_tree(path.rename(cache / f"draft-{secrets.token_hex(6)}"))
                finally:
                    locks.release(lock)
