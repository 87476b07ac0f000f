"""Folders that are slow to build, shared by all of a user's processes, and deleted after 30 days unused."""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Callable, Iterator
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


def withdraw(unwanted: Callable[[str], bool]) -> Iterator[Path]:
    """Delete the folders with these names that no process uses. Each is yielded first, to be taken from."""
    cache = state_folder("cache")
    for path in list(cache.iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if unwanted(path.name) and (lock := locks.take(path)) is not None:
                try:
                    draft = path.rename(cache / f"draft-{secrets.token_hex(6)}")
                    yield draft
                    remove_tree(draft)
                finally:
                    locks.release(lock)


def discard(unwanted: Callable[[str], bool]) -> None:
    """Delete the folders with these names that no process uses."""
    for _ in withdraw(unwanted):
        pass


def _prune(cache: Path) -> None:
    oldest = time.time() - _UNUSED_FOR
    discard(lambda name: name.startswith("draft-") or (cache / name).stat().st_mtime < oldest)
