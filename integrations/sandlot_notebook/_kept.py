"""Running `%sandbox create --keep` again: the same flags lead back to the same box."""

import hashlib
from pathlib import Path
from typing import Any

from sandlot import Conflict, Sandbox, SandboxRecord

_LABEL = "notebook-flags"


def labelled(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for a kept box, with a label by which the same ones can find it again."""
    facts = arguments | {
        "secrets": [
            (each.name, sorted(each.hosts), each.paths, each.methods, each.exclusive)
            for each in arguments.get("secrets", ())
        ],
        "requirements": [Path(file).read_bytes() for file in arguments.get("requirements", ())],
        "mounts": {box: Path(host).absolute() for box, host in arguments.get("mounts", {}).items()},
    }
    mark = hashlib.sha256(ascii(sorted(facts.items())).encode()).hexdigest()[:12]
    return arguments | {"keep": True, "labels": {**(arguments["labels"] or {}), _LABEL: mark}}


def is_kept(box: Sandbox) -> bool:
    return any(record.keep for record in Sandbox.list() if record.id == box.id)


def find(arguments: dict[str, Any], last: Sandbox | None) -> SandboxRecord | None:
    """Find the kept box that has this name. Without a name, that is `last`, if it has the same flags."""
    for record in Sandbox.list():
        is_last = last is not None and record.id == last.id and _has_flags(record, arguments)
        if record.keep and (record.name == arguments["name"] if arguments["name"] else is_last):
            return record
    return None


def resume(record: SandboxRecord, arguments: dict[str, Any], last: Sandbox | None) -> Sandbox:
    # A box with other flags may have a wider network, or lack a limit that is asked for now.
    if not _has_flags(record, arguments):
        raise Conflict(
            f"The kept box {record.name!r} was made with other flags. "
            f"Go on with `%sandbox use {record.name}`, or add --replace to save its files and start anew."
        )
    return attach(record.id, arguments, last)


def attach(box_id: str, arguments: dict[str, Any], last: Sandbox | None) -> Sandbox:
    if last is not None and last.id == box_id and not last.closed:
        return last
    return Sandbox.attach(box_id, secrets=arguments.get("secrets", ()))


def how_to_replace(record: SandboxRecord) -> str:
    return f"To start anew each time, add {'' if record.name else 'a --name and '}--replace."


def _has_flags(record: SandboxRecord, arguments: dict[str, Any]) -> bool:
    return _LABEL in record.labels and record.labels == arguments["labels"]
