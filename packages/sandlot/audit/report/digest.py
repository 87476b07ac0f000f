"""The totals of a list of events, which both the summary and the HTML page show."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ..describe import describe, format_duration, format_host, number, strings
from ..event import Event
from ..file_changes import OPS
from .folds import fold

T = TypeVar("T")
_COMPARED = 50
_TOOL_FOLDERS = re.compile(r"/(\.[^/]+|node_modules|__pycache__|site-packages)/")


@dataclass
class HostTotals:
    """The requests to one host."""

    name: str
    allowed: int = 0
    refused: int = 0
    sent: float = 0
    received: float = 0
    secrets: set[str] = field(default_factory=set)


@dataclass
class FileHistory:
    """The changes to one path."""

    path: str
    """A folder's ends in a slash."""
    ops: list[str]
    """What has happened to it, with the latest last."""
    size: float | None
    count: int


class Digest:
    """A box's calls, programs, hosts, files and final state, added up. Only hosts include what is folded."""

    def __init__(self, audit: Sequence[Event], *, live: bool) -> None:
        created = next((event.detail for event in audit if event.kind == "create"), {})
        self.name = created.get("name")
        unfolded, self.folds = fold(audit, str(created.get("workdir")))
        self.events, self.served = _without_served(unfolded)
        self.tools = _of(self.events, "tool")
        self.failed_tools = [event for event in self.tools if event.detail.get("ok") is False]
        self.tools_in_box = any("model_host" in event.detail for event in self.tools)
        self.commands = _of(self.events, "command", "python")
        self.failed = [event for event in self.commands if describe(event.kind, event.detail).is_problem]
        self.programs = Counter(_program(event) for event in _of(self.events, "process"))
        self.watched = created.get("level") == "processes"
        self.hosts = _hosts(audit)
        self.refused = sum(host.refused for host in self.hosts)
        self.requests = self.refused + sum(host.allowed for host in self.hosts)
        self.files = _files(self.events, str(created.get("workdir")))
        self.folds_files = any(event.kind == "file" for each in self.folds for event in each.events)
        self.file_counts: Counter[str] = Counter()
        for file in self.files:
            self.file_counts.update(dict.fromkeys(file.ops, file.count))
        self.file_total = sum(file.count for file in self.files)
        self.gaps = [
            *(str(event.detail.get("why")) for event in _of(audit, "gap")),
            *strings(created, "unobserved"),
        ]
        ends = (event.time.timestamp() + number(event.detail, "duration") for event in audit)
        self.seconds = max(ends) - audit[0].time.timestamp() if audit else 0.0
        last = next((event for event in reversed(audit) if event.kind in ("create", "destroy", "stop")), None)
        if live:
            self.state = "still running"
        elif last and last.kind != "create":
            verb = "stopped" if last.kind == "stop" else "ended"
            self.state = f"{verb} after {format_duration(self.seconds)}: {last.detail.get('why')}"
        else:
            self.state = "cut short" if last else "not running"


def first_and_last(items: list[T], limit: int) -> list[T]:
    """At most `limit` items: the first few, and then the latest, which mostly matter more."""
    return items if len(items) <= limit else items[: limit // 4] + items[limit // 4 - limit :]


def _of(events: Sequence[Event], *kinds: str) -> list[Event]:
    return [event for event in events if event.kind in kinds]


def _without_served(events: list[Event]) -> tuple[list[Event], dict[int, list[Event]]]:
    """Take out the operations that a tool call stands for. Also returns those, by that event's `id()`."""
    tools = {str(event.detail.get("id")): event for event in _of(events, "tool")}
    rest, served = [], defaultdict(list)
    for event in events:
        tool = tools.get(str(event.detail["call"])) if "call" in event.detail else None
        if tool and (event.kind == "file" or _shows_script(tool, event)):
            served[id(tool)].append(event)
        else:
            rest.append(event)
    return rest, dict(served)


def _shows_script(tool: Event, event: Event) -> bool:
    """Whether a call's arguments have the command that served it. A tool of the user's may run any."""
    key, arguments = "code" if event.kind == "python" else "command", tool.detail.get("arguments")
    # Long ones are cut at different places.
    start = str(arguments.get(key))[:_COMPARED] if isinstance(arguments, dict) else None
    return start == str(event.detail.get(key))[:_COMPARED]


def _program(event: Event) -> str:
    return posixpath.basename(str(event.detail.get("program") or "(unreadable)"))


def _hosts(audit: Sequence[Event]) -> list[HostTotals]:
    hosts: dict[str, HostTotals] = {}
    for detail in (event.detail for event in _of(audit, "network")):
        host = hosts.setdefault(format_host(detail), HostTotals(format_host(detail)))
        host.allowed += bool(detail.get("allowed"))
        host.refused += not detail.get("allowed")
        host.sent += number(detail, "sent")
        host.received += number(detail, "received")
        host.secrets.update(strings(detail, "secrets"))
    # Where data went comes first, so that a flood of refusals can't hide it.
    return sorted(hosts.values(), key=lambda host: (not host.secrets, -host.sent, -host.refused))


def _files(audit: Sequence[Event], workdir: str) -> list[FileHistory]:
    """The changed files, most relevant first: the project's own, and of those the latest."""
    files: dict[object, FileHistory] = {}
    for index, detail in enumerate(event.detail for event in _of(audit, "file")):
        op = detail.get("op")
        if op not in OPS:
            continue
        path = str(detail.get("path")).rstrip("/") + "/" * (detail.get("type") == "folder")
        key = index if "count" in detail else path
        before = files.pop(key).ops if key in files else []
        size = None if detail.get("size") is None else number(detail, "size")
        ops = [*(earlier for earlier in before if earlier != op), str(op)]
        files[key] = FileHistory(path, ops, size, int(number(detail, "count")) or 1)

    def rank(file: FileHistory) -> tuple[bool, bool]:
        inside = file.path.startswith(f"{workdir}/")
        return not inside, bool(_TOOL_FOLDERS.search(file.path.removeprefix(workdir)))

    latest_first = reversed(files.values())
    return sorted(latest_first, key=rank)
