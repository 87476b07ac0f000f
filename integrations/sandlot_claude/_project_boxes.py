"""A project's kept boxes, and which of them one `sandlot claude` gets to itself."""

import contextlib
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

from sandlot import InvalidArgument, Sandbox, SandboxRecord, Unsupported, state_folder

from ._project import Project

LABEL = "claude-project"
_FORMAT = 1


@dataclass
class Stored:
    """What one run leaves for the next that uses the same box."""

    settings: dict[str, str]
    """The hash of each setting that the box was made with."""
    head: str = ""
    """The branch that the host was on when the box last followed it."""
    answers: list[str] = field(default_factory=list)
    """The folders in the box with answers that the user has not seen, oldest first."""


@dataclass
class Claim:
    """The sole use of a box's name, for as long as its file is open. The box may not exist yet."""

    name: str
    record: SandboxRecord | None
    _file: IO[str]

    def read(self) -> Stored:
        self._file.seek(0)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            stored = json.load(self._file)
            if stored["format"] == _FORMAT:
                return Stored(dict(stored["settings"]), stored.get("head", ""), [*stored.get("answers", ())])
        return Stored({})

    def write(self, stored: Stored) -> None:
        """This also marks the box as the one that was used last."""
        self._file.truncate(0)
        self._file.write(json.dumps({"format": _FORMAT, **asdict(stored)}))
        self._file.flush()

    def release(self) -> None:
        self._file.close()


def claims(project: Project, *, name: str | None, new: bool) -> Iterator[Claim]:
    """Claim each box that could serve, the latest used first, and then names for new ones.

    Those that another `sandlot claude` has are skipped. Release each claim that you pass over.
    """
    boxes = {record.name: record for record in Sandbox.list() if record.name}
    own = [each for each, record in boxes.items() if record.labels.get(LABEL) == str(project.root)]
    if name is not None:
        if name in boxes and (new or name not in own):
            why = "exists already" if name in own else f"is not one of `sandlot claude` for {project.root}"
            raise InvalidArgument(f"The box {name} {why}. Choose another --name.")
        if claim := _claim(name, boxes.get(name)):
            yield claim
        return
    stem = "claude-" + (re.sub(r"[^\w.-]+", "-", project.root.name).strip("-.")[:40] or "project")
    numbered = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    existing = [] if new else sorted(own, key=_last_used, reverse=True)
    for each in itertools.chain(existing, (each for each in numbered if each not in boxes)):
        if claim := _claim(each, boxes.get(each)):
            yield claim


def _path(name: str) -> Path:
    return state_folder("claude-boxes") / f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:32]}.json"


def _last_used(name: str) -> float:
    return _path(name).stat().st_mtime if _path(name).exists() else 0


def _claim(name: str, record: SandboxRecord | None) -> Claim | None:
    if sys.platform == "win32":
        raise Unsupported("On Windows, run `sandlot claude` in WSL 2.")
    import fcntl

    file = _path(name).open("a+", encoding="ascii")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return Claim(name, record, file)
