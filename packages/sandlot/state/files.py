"""Writing and deleting files in sandlot's folder, safely."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar, cast

T = TypeVar("T")
_UNIX = sys.platform != "win32"


def remove_tree(path: Path) -> None:
    """Delete a folder, whatever a box did to its permissions or depth."""
    try:
        shutil.rmtree(path, ignore_errors=not _UNIX)
    except (OSError, RecursionError):
        # Folders without permissions, or nested thousands deep. Neither tool follows symlinks, and
        # hard links to the host's own files are gone before chmod could change those.
        for command in (["rm", "-rf"], ["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*command, "--", path], env={"PATH": os.defpath}, capture_output=True, check=False)
        if sys.platform == "linux" and os.path.lexists(path):
            from . import subordinate_ids

            # What is left belongs to a box's other users.
            subordinate_ids.run(["rm", "-rf", "--", str(path.absolute())])


def save_json(path: Path, value: object, *, durable: bool = True, draft: str | None = None) -> None:
    """Replace a file atomically. With `durable` it survives a power cut. Writers must hold a lock."""
    temporary = path.with_name(draft or f"{path.name}.draft")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(json.dumps(value).encode())
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(temporary, path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    if durable and _UNIX:
        fd = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def load_record(path: Path, kind: type[T], version: int) -> T | None:
    """Read a JSON file as the `TypedDict` `kind`. None if it is missing, damaged or of another version."""
    try:
        record = dict(json.loads(path.read_bytes()))
        for key in cast(Any, kind).__required_keys__:
            expected = kind.__annotations__[key]
            bare: Any = expected.__origin__ if isinstance(expected, GenericAlias) else expected
            if not isinstance(record[key], bare):
                return None
        return cast(T, record) if record["format"] == version else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _replace(draft: Path, path: Path) -> None:
    # Windows refuses while another process is reading the old file.
    for _ in range(0 if _UNIX else 100):
        with contextlib.suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(0.01)
    draft.replace(path)
