"""Which files in a folder a pull wrote, so that a later one, from any box, may replace them."""

import contextlib
import hashlib
import json
import os
import time

from ...state.files import save_json
from ...state.home import state_folder
from ...state.locks import locked

_FORMAT = 1
_KEPT_FOR = 30 * 86400


class PulledFiles:
    """The record for one folder. If it is lost or damaged, a pull only asks for `overwrite`."""

    def __init__(self, root: bytes) -> None:
        self._path = state_folder("pulled") / f"{hashlib.sha256(root).hexdigest()[:32]}.json"
        self._files = self._read()
        self._unsaved: dict[str, list[str]] = {}

    def wrote(self, path: bytes, stamp: bytes) -> bool:
        return self._files.get(os.fsdecode(path), [])[:1] == [stamp.decode()]

    def is_current(self, path: bytes, stamp: bytes, origin: str) -> bool:
        return self._files.get(os.fsdecode(path)) == [stamp.decode(), origin]

    def record(self, path: bytes, stamp: bytes, origin: str) -> None:
        self._unsaved[os.fsdecode(path)] = [stamp.decode(), origin]

    def save(self) -> None:
        if not self._unsaved:
            return
        # Many boxes may pull into one folder at once.
        with locked("pulled"):
            if not self._path.exists():
                self._prune()
            save_json(self._path, {"format": _FORMAT, "files": self._read() | self._unsaved}, durable=False)

    def _read(self) -> dict[str, list[str]]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            record = json.loads(self._path.read_bytes())
            if record["format"] == _FORMAT:
                return {path: list(facts) for path, facts in record["files"].items()}
        return {}

    def _prune(self) -> None:
        for path in self._path.parent.iterdir():
            if path.stat().st_mtime < time.time() - _KEPT_FOR:
                path.unlink()
