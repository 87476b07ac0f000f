"""A kept box's spawned commands on disk, where they outlast its keeper. Every call here blocks."""

import base64
import dataclasses
import io
import logging
from collections.abc import Collection, Iterable
from typing import Any, NotRequired, TypedDict

from ..base.errors import Unavailable
from ..boxes.interface import Output
from ..model.results import Result
from ..network.proxy.masking import Masker
from ..state.box_records import PROCESSES, processes_of
from ..state.files import load_record, save_json
from ..state.home import state_folder
from .capture import Capture
from .history import OutputHistory

_FORMAT = 1
_STREAMS: dict[str, Any] = {"stdout": "stdout", "stderr": "stderr"}
_MAX_TIME = 10**11
# The fields of a result that are stored, and how to read each. The others follow from the output.
_ENDING: dict[str, Any] = {
    "exit_code": int,
    "reason": str,
    "duration": float,
    "truncated": bool,
    "explanation": str,
    "hint": str,
    "refusals": tuple,
    "start_error": lambda name: name and str(name),
}


class _Record(TypedDict):
    """A command's file. docs/stored.md describes the keys."""

    command: str | list  # type: ignore[type-arg]
    labels: dict[str, str]
    started: float
    ended: float
    pty: bool
    detached: bool
    max_output: int
    skipped: int
    output: list[list[str]]
    error: str
    result: NotRequired[dict[str, Any]]


@dataclasses.dataclass
class StoredProcess:
    """A command with either a `result` or an `error`. One that was still running has an `error`."""

    id: str
    command: str | list[str]
    labels: dict[str, str]
    started: float
    ended: float
    pty: bool
    detached: bool
    max_output: int
    history: OutputHistory
    result: Result | None
    error: str

    def describe(self) -> dict[str, Any]:
        """Return the fields of its `ProcessRecord`."""
        return vars(self) | {"running": False, "exit_code": self.result and self.result.exit_code}


def load(box_id: str) -> list[StoredProcess]:
    """Return a box's stored commands, oldest first, without those that are damaged."""
    found = []
    for path in processes_of(box_id).glob("*.json"):
        try:
            record = load_record(path, _Record, _FORMAT)
            if record and 0 < record["started"] < _MAX_TIME and record["ended"] > 0:
                found.append(_parse(path.stem, record))
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
            continue
    return sorted(found, key=lambda each: each.started)


def update(box_id: str, changed: Iterable[StoredProcess], wanted: Collection[str], masker: Masker) -> bool:
    """Write the `changed` commands, and delete all but the `wanted` ids. Returns False if that fails."""
    try:
        folder = state_folder(PROCESSES) / box_id
        folder.mkdir(0o700, exist_ok=True)
        for path in folder.iterdir():
            if path.name.partition(".")[0] not in wanted:
                path.unlink()
        for each in changed:
            save_json(folder / f"{each.id}.json", _format(each, masker))
    except (OSError, Unavailable) as error:
        logging.getLogger("sandlot").warning("The output of %s may not outlast a stop: %s", box_id, error)
        return False
    return True


def result_from(history: OutputHistory, max_output: int, **ending: Any) -> Result:
    """Make a result that has only the recent output. `ending` has its other fields."""
    capture = Capture(max_output)
    for output in history.since(0):
        capture.add(*output)
    return Result(
        truncated=ending.pop("truncated", False) or capture.truncated or history.start > 0,
        stdout=capture.text("stdout"),
        stderr=capture.text("stderr"),
        output=capture.finish(),
        stdout_bytes=capture.data("stdout"),
        stderr_bytes=capture.data("stderr"),
        **ending,
    )


def _format(process: StoredProcess, masker: Masker) -> dict[str, Any]:
    def mask(value: Any) -> Any:
        if isinstance(value, str):
            return masker.mask(value.encode(errors="surrogatepass")).decode(errors="replace")
        return [mask(each) for each in value] if isinstance(value, list | tuple) else value

    pieces = process.history.since(0)
    # Each stream is masked whole, since a value may span pieces. Masking keeps the length.
    masked = {
        name: io.BytesIO(masker.mask(b"".join(data for stream, data in pieces if stream == name)))
        for name in _STREAMS
    }
    record = {name: mask(value) for name, value in vars(process).items() if name in _Record.__required_keys__}
    record |= {
        "format": _FORMAT,
        "labels": dict(mask(list(process.labels.items()))),
        "skipped": process.history.start,
        "output": [[name, base64.b64encode(masked[name].read(len(data))).decode()] for name, data in pieces],
    }
    if process.result:
        record["result"] = {name: mask(getattr(process.result, name)) for name in _ENDING}
    return record


def _parse(process_id: str, record: _Record) -> StoredProcess:
    history = OutputHistory()
    history.start = history.end = record["skipped"]
    for stream, data in record["output"]:
        history.add(Output(_STREAMS[stream], base64.b64decode(data, validate=True)))
    result = None
    if not record["error"]:
        ending = {name: convert(record["result"][name]) for name, convert in _ENDING.items()}
        result = result_from(history, record["max_output"], **ending)
    fields: dict[str, Any] = {
        name: record.get(name) for name in _Record.__required_keys__ - {"skipped", "output"}
    }
    return StoredProcess(id=process_id, history=history, result=result, **fields)
