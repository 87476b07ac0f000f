"""What a timeline adds up to. The summary and the page both show this."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

from ..event import Audit, Event
from ..file_changes import OPS
from .describe import lasting, number, place, strings, words

T = TypeVar("T")
_MACHINERY = re.compile(r"/(\.[^/]+|node_modules|__pycache__|site-packages)/")


@dataclass
class Host:
    name: str
    allowed: int = 0
    refused: int = 0
    sent: float = 0
    received: float = 0
    secrets: set[str] = field(default_factory=set)


@dataclass
class File:
    path: str
    """A folder's ends in a slash."""
    ops: list[str]
    """What has happened to it, with the latest last."""
    size: float | None
    count: int


class Digest:
    def __init__(self, audit: Audit) -> None:
        opening = next((event.detail for event in audit if event.kind == "create"), {})
        self.name = opening.get("name")
        self.commands = audit.of("command", "python")
        self.failed = [event for event in self.commands if words(event).trouble]
        self.programs = Counter(_program(event) for event in audit.of("process"))
        self.watched = opening.get("level") == "processes"
        self.hosts = _hosts(audit)
        self.refused = sum(host.refused for host in self.hosts)
        self.requests = self.refused + sum(host.allowed for host in self.hosts)
        self.files = _files(audit, str(opening.get("workdir")))
        self.file_counts: Counter[str] = Counter()
        for file in self.files:
            self.file_counts.update(dict.fromkeys(file.ops, file.count))
        self.file_total = sum(file.count for file in self.files)
        self.gaps = [
            *(str(event.detail.get("why")) for event in audit.of("gap")),
            *strings(opening, "unobserved"),
        ]
        ends = (event.time.timestamp() + number(event.detail, "duration") for event in audit)
        self.seconds = max(ends) - audit[0].time.timestamp() if audit else 0.0
        last = next((event for event in reversed(audit) if event.kind in ("create", "destroy", "stop")), None)
        if audit.live:
            self.state = "still running"
        elif last and last.kind != "create":
            verb = "stopped" if last.kind == "stop" else "ended"
            self.state = f"{verb} after {lasting(self.seconds)}: {last.detail.get('why')}"
        else:
            self.state = "cut short" if last else "not running"


def ends_of(items: list[T], most: int) -> list[T]:
    """The first few and the latest, which mostly matter more."""
    return items if len(items) <= most else items[: most // 4] + items[most // 4 - most :]


def _program(event: Event) -> str:
    return posixpath.basename(str(event.detail.get("program") or "(unreadable)"))


def _hosts(audit: Audit) -> list[Host]:
    hosts: dict[str, Host] = {}
    for detail in (event.detail for event in audit.of("network")):
        host = hosts.setdefault(place(detail), Host(place(detail)))
        host.allowed += bool(detail.get("allowed"))
        host.refused += not detail.get("allowed")
        host.sent += number(detail, "sent")
        host.received += number(detail, "received")
        host.secrets.update(strings(detail, "secrets"))
    # Where data went comes first, so that a flood of refusals can't hide it.
    return sorted(hosts.values(), key=lambda host: (not host.secrets, -host.sent, -host.refused))


def _files(audit: Audit, workdir: str) -> list[File]:
    """Those that say most about the work come first: the project's own, and of those the latest."""
    files: dict[object, File] = {}
    for index, detail in enumerate(event.detail for event in audit.of("file")):
        if (op := detail.get("op")) not in OPS:
            continue
        path = str(detail.get("path")).rstrip("/") + "/" * (detail.get("type") == "folder")
        key = index if "count" in detail else path
        before = files.pop(key).ops if key in files else []
        size = None if detail.get("size") is None else number(detail, "size")
        ops = [*(earlier for earlier in before if earlier != op), str(op)]
        files[key] = File(path, ops, size, int(number(detail, "count")) or 1)

    def rank(file: File) -> tuple[bool, bool]:
        inside = file.path.startswith(f"{workdir}/")
        return not inside, bool(_MACHINERY.search(file.path.removeprefix(workdir)))

    latest_first = reversed(files.values())
    return sorted(latest_first, key=rank)
