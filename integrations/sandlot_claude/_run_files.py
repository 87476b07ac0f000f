"""The folder in which a detached run keeps its messages, for any process to read.

Its runner holds a lock on the messages for as long as it lives, and writes `end.json` before it lets go.
"""

import builtins
import contextlib
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any, BinaryIO

import claude_agent_sdk

import sandlot
from sandlot import InvalidArgument, SandlotError, state_folder

if sys.platform != "win32":
    import fcntl

RETENTION = 30 * 86400
_ID = re.compile(r"run-[0-9a-f]{12}")
# These can't be made from a message and plain attributes.
_IRREGULAR = (ExceptionGroup, UnicodeError, sandlot.CommandFailed)


class RunFiles:
    """The files of one run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = folder.name
        self.messages = folder / "messages.jsonl"
        self.stop_request = folder / "stop"
        self.log = folder / "runner.log"

    @classmethod
    def create(cls) -> "RunFiles":
        for old in cls.all():
            with contextlib.suppress(OSError):
                if old.folder.stat().st_mtime < time.time() - RETENTION and not old.is_running:
                    old.delete()
        files = cls(_root() / f"run-{os.urandom(6).hex()}")
        files.folder.mkdir()
        return files

    @classmethod
    def find(cls, run_id: object) -> "RunFiles":
        if not (isinstance(run_id, str) and _ID.fullmatch(run_id.strip())):
            raise InvalidArgument(f"run_id={run_id!r:.80} is not a run's id. Pass `run.id`, from start.")
        files = cls(_root() / run_id.strip())
        if files.read("run") is None:
            raise sandlot.NotFound(f"There is no run {files.id}. A run is deleted 30 days after its end.")
        return files

    @classmethod
    def all(cls) -> list["RunFiles"]:
        return [cls(folder) for folder in _root().iterdir() if _ID.fullmatch(folder.name)]

    def open_as_runner(self) -> BinaryIO:
        file = self.messages.open("ab")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    @property
    def is_running(self) -> bool:
        try:
            with self.messages.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def read(self, name: str) -> Any:
        """Return the record `name`, or None if it is missing, or was cut short by a crash."""
        try:
            return json.loads((self.folder / f"{name}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def write(self, name: str, record: dict[str, Any]) -> None:
        draft = self.folder / f"{name}.new"
        draft.write_text(json.dumps(record))
        draft.replace(draft.with_suffix(".json"))

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _root() -> Path:
    # The name carries the format's version.
    return state_folder("claude-runs-1")


def describe_error(error: Exception) -> dict[str, Any]:
    """Return an error as JSON: the nearest class that `rebuild_error` knows, its message and attributes."""
    kind = next(each for each in type(error).__mro__ if _error_class(each.__name__) is each)
    attributes = {}
    for name, value in vars(error).items():
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            attributes[name] = json.loads(json.dumps(value))
    return {"class": kind.__name__, "message": str(error) or repr(error), "attributes": attributes}


def rebuild_error(described: dict[str, Any]) -> Exception:
    kind = _error_class(described["class"]) or SandlotError
    # The SDK's constructors would add to the message again.
    error = kind.__new__(kind)
    error.args = (described["message"],)
    vars(error).update(described["attributes"])
    return error


def _error_class(name: str) -> type[Exception] | None:
    for module in (sandlot, claude_agent_sdk, builtins):
        kind = getattr(module, name, None)
        if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, _IRREGULAR):
            return kind
    return None
