"""Sorts the events that are not an agent's own work into folds, each of which a report shows as one line.

Paths and times are the box's to choose, so it can get an event into a fold. Nothing is dropped, therefore:
a fold says how much it holds and where, and the page lists it. In doubt, an event is not folded.
"""

import bisect
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..describe import counted, describe, format_host, number, one_line
from ..event import Event
from ..file_changes import OPS
from ..model_paths import is_for_model

TITLES = {
    "setup": "Setup",
    "push": "Pushed files",
    "packages": "Installed packages",
    "caches": "Caches",
    "git": "Git's own files",
    "claude": "Claude Code's own files",
    "model": "The model",
    "internal": "sandlot's own work",
}
CALLS = ("tool", "command", "python")

# Each is searched for in a path that ends in a slash if it is a folder's.
_RUNS_BY_ITSELF = re.compile(r"/\.git/(hooks/.*(?<!\.sample)|config)$|\.pth$|/(site|user)customize\.py$")
_GIT = re.compile(r"/\.git/")
_CACHE = re.compile(r"/__pycache__/([^/]+\.pyc[.\d]*)?$|/\.(pytest|mypy|ruff)_cache/|/node_modules/\.cache/")
_CACHE_OUTSIDE = re.compile(r"/\.(cache|npm)/|^/var/cache/|^/tmp/(pip-|node-compile-cache/|pytest-of-)")
# Not the files that tell it what to do.
_CLAUDE = re.compile(
    r"/\.claude/(?!settings|CLAUDE|(agents|commands|hooks|rules|skills)/|plugins/(?!store/))"
    r"|/\.claude\.json|^/tmp/(claude|cc-socks)\b"
)
# What a grant writes, so that the box's programs trust the proxy.
_CERTIFICATES = re.compile(r"^/etc/(ssl|pki)/|/sandlot\.(crt|json)$|/\.pki/nssdb/|/cacerts$")
_STORES = r"/\.cargo/(registry|git)/|/pkg/mod/|/\.m2/repository/|/\.gradle/|/conda-meta/|/gems/"
# What a package manager writes, and an edit of a package does not.
_INSTALLING = re.compile(
    rf"\.(dist|egg)-info/|/node_modules/(.+/package\.json|\.package-lock\.json|\.modules\.yaml)$|{_STORES}"
    r"|^/var/lib/(dpkg|apt|rpm)/|^/lib/apk/"
)
_PACKAGES = re.compile(rf"/((site|dist)-packages|node_modules|\.?venv)/|{_STORES}")
_SYSTEM = re.compile(
    r"^/(usr|opt|var|lib\w*|s?bin)/|^/tmp/(tmp|apt)|^/etc/(ld\.so\.cache$|alternatives/)|/\.local/bin/"
)
_PACKAGE_NAME = re.compile(
    r"-packages/([^/]+)\.dist-info/|/node_modules/((?:@[^/]+/)?[^./@][^/]*)/|^/var/lib/dpkg/info/([^/:]+).*\.list$"
)
_NEVER_SETUP = ("create", "allow", "disallow", "decline")
_WRITES = ("write", "edit", "insert")
# Seconds around a sign of an install: within a call that long, and outside any call.
_BEFORE, _AFTER, _NEAR = 300, 60, 2
# How late a file's time may be.
_TICK = 0.01
_MAX_PARALLEL_CALLS = 20
# More than a package manager's requests need, unless they fetch much more than that.
_MAX_SENT = 64 << 10
_MAX_NAMED = 3


@dataclass
class Fold:
    """Events that are shown as one line."""

    key: str
    events: list[Event] = field(default_factory=list)

    @property
    def title(self) -> str:
        return TITLES[self.key]

    @property
    def contents(self) -> str:
        """How much it holds, and where. It has text from the box."""
        kinds = Counter(event.kind for event in self.events)
        changes = [event for event in self.events if _is_change(event)]
        ops: Counter[str] = Counter()
        for event in changes:
            ops[event.detail["op"]] += int(number(event.detail, "count")) or 1
        made = [_path(event) for event in changes if event.detail["op"] != "deleted"]
        found = map(_PACKAGE_NAME.search, made if self.key in ("setup", "packages") else ())
        names = [name for match in found if match for name in match.groups() if name]
        hosts = [format_host(event.detail) for event in self.events if event.kind == "network"]
        files = [
            f"{count:,} {op}" if n else f"{counted(count, 'file')} {op}"
            for n, (op, count) in enumerate(ops.items())
        ]
        parts = [
            any(event.detail.get("cached") for event in self.events) and "from the cache",
            kinds["command"] and counted(kinds["command"], "command"),
            kinds["internal"] and counted(kinds["internal"], "operation"),
            changes and f"{', '.join(files)} in {_some([_place(_path(event)) for event in changes])}",
            hosts and f"{counted(len(hosts), 'request')} to {_some(hosts)}",
            _some(names),
        ]
        return "; ".join(str(part) for part in parts if part) or counted(len(self.events), "event")


def fold(audit: Sequence[Event], workdir: str) -> tuple[list[Event], list[Fold]]:
    """Return the events to show one by one, and the folds that have the rest."""
    rules, setup = _Rules(audit, workdir), set(map(id, _setup(audit)))
    shown: list[Event] = []
    folds = {key: Fold(key) for key in TITLES}
    for event in audit:
        if event.kind == "internal":
            key: str | None = "internal"
        elif describe(event.kind, event.detail).is_problem:
            key = None
        else:
            key = "setup" if id(event) in setup else rules.key(event)
        (folds[key].events if key else shown).append(event)
    return shown, [each for each in folds.values() if each.events]


def _setup(audit: Sequence[Event]) -> list[Event]:
    """The events of a setup that succeeded. Nothing else can use a box until then."""
    end = next((index for index, event in enumerate(audit) if event.kind == "setup"), -1)
    events = [event for event in audit[: end + 1] if event.kind not in _NEVER_SETUP]
    grants = [event for event in events if event.kind == "grant"]
    lasting = grants[: len(grants) - sum(event.kind == "revoke" for event in events)]
    return [event for event in events if not any(event is grant for grant in lasting)]


class _Rules:
    """Says which fold an event belongs to, given the rest of its log."""

    def __init__(self, audit: Sequence[Event], workdir: str) -> None:
        self._workdir = workdir.rstrip("/")
        self._named = {self._absolute(path) for event in audit for path in _written_paths(event)}
        self._own_writes: dict[str, list[float]] = {}
        for event in audit:
            if event.kind == "internal" and event.detail.get("op") in _WRITES:
                path = self._absolute(event.detail.get("path"))
                self._own_writes.setdefault(path, []).append(event.time.timestamp())
        self._grants = [event.time.timestamp() for event in audit if event.kind in ("grant", "rollback")]
        # Not an agent's CLI, which is an internal command too.
        self._preparations = [
            event
            for event in audit
            if event.detail.get("op") == "push"
            or (event.detail.get("op") == "command" and 0 < number(event.detail, "duration") < _NEAR)
        ]
        self._linked = {path.split("/")[1] for path in self._named}
        self._has_claude = any(
            is_for_model(event.detail.get("method"), event.detail.get("path")) for event in audit
        )
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(set(_installs(audit))):
            self._starts.append(start)
            self._ends.append(max([end, *self._ends[-1:]]))

    def key(self, event: Event) -> str | None:
        detail = event.detail
        if detail.get("during") in ("push", "setup", "internal"):
            return str(detail["during"])
        if event.kind == "transfer":
            return "push" if detail.get("op") == "push" else None
        if event.kind == "network" and number(detail, "status") < 400:
            if detail.get("secrets") and is_for_model(detail.get("method"), detail.get("path")):
                return "model"
            is_small = number(detail, "sent") < max(_MAX_SENT, number(detail, "received") / 20)
            is_download = detail.get("method") in ("GET", "HEAD", "CONNECT") and is_small
            return "packages" if is_download and self._is_installing(event) else None
        return self._file_key(event) if _is_change(event) else None

    def _file_key(self, event: Event) -> str | None:
        path, time = _path(event), event.time.timestamp()
        is_outside = not path.startswith(f"{self._workdir}/")
        if path in self._named or _RUNS_BY_ITSELF.search(path):
            return "internal" if self._is_own(path, time) and path not in self._named else None
        is_system = _SYSTEM.search(path) or (path.startswith("/etc/") and event.detail["op"] == "created")
        rules = {
            "internal": self._is_own(path, time) or (is_outside and self._is_own_setting(event, path)),
            "packages": (_PACKAGES.search(path) or (is_outside and is_system)) and self._is_installing(event),
            "git": _GIT.search(path),
            "claude": self._has_claude and is_outside and _CLAUDE.search(path),
            "caches": _CACHE.search(path) or (is_outside and _CACHE_OUTSIDE.search(path)),
        }
        return next((key for key, holds in rules.items() if holds), None)

    def _is_own(self, path: str, time: float) -> bool:
        """Whether an internal write made this change. Each accounts for only one."""
        writes = self._own_writes.get(path, [])
        near = [written for written in writes if -_TICK <= time - written < _NEAR]
        writes[:] = [written for written in writes if written not in near]
        return bool(near)

    def _is_own_setting(self, event: Event, path: str) -> bool:
        """Whether it is a grant's certificate, git's identity, or deepagents' link for `/name`."""
        if path.endswith("/.gitconfig"):
            return any(
                0 <= (event.time - step.time).total_seconds() <= number(step.detail, "duration") + _TICK
                for step in self._preparations
            )
        if (
            event.detail.get("type") == "link"
            and event.detail["op"] == "created"
            and path[1:] in self._linked
        ):
            return True
        index = bisect.bisect(self._grants, event.time.timestamp() - _NEAR)
        is_near = index < len(self._grants) and self._grants[index] < event.time.timestamp() + _NEAR
        return is_near and bool(_CERTIFICATES.search(path))

    def _is_installing(self, event: Event) -> bool:
        time = event.time.timestamp()
        index = bisect.bisect(self._starts, time)
        return index > 0 and time <= self._ends[index - 1]

    def _absolute(self, path: object) -> str:
        return posixpath.normpath(posixpath.join(f"{self._workdir}/", str(path)))


def _installs(audit: Sequence[Event]) -> Iterator[tuple[float, float]]:
    """When packages were being installed: during each call in which there was a sign of it."""
    calls = [event for event in audit if event.kind in CALLS or event.detail.get("op") == "command"]
    starts = [event.time.timestamp() for event in calls]
    for event in filter(_is_change, audit):
        path, time = _path(event), event.time.timestamp()
        is_many = "count" in event.detail and _PACKAGES.search(path)
        if "during" in event.detail or not (is_many or _INSTALLING.search(path)):
            continue
        begun = bisect.bisect(starts, time)
        for index in reversed(range(max(0, begun - _MAX_PARALLEL_CALLS), begun)):
            detail = calls[index].detail
            end = starts[index] + number(detail, "duration") + _TICK
            if detail.get("duration") is None or time <= end:
                end = time + _NEAR if detail.get("duration") is None else end
                yield max(starts[index], time - _BEFORE), min(end, time + _AFTER)
                break
        else:
            yield time - _NEAR, time + _NEAR


def _written_paths(event: Event) -> Iterator[object]:
    """The path that a call names, if it writes there. Such a file is the agent's work wherever it is."""
    arguments = event.detail.get("arguments")
    if event.kind == "file" and event.detail.get("op") in _WRITES:
        yield event.detail.get("path")
    elif isinstance(arguments, dict) and re.search("(?i)write|edit", str(event.detail.get("name"))):
        yield from (arguments[key] for key in ("file_path", "notebook_path") if key in arguments)


def _is_change(event: Event) -> bool:
    return event.kind == "file" and event.detail.get("op") in OPS


def _path(event: Event) -> str:
    return str(event.detail.get("path")).rstrip("/") + "/" * (event.detail.get("type") == "folder")


def _place(path: str) -> str:
    return "/" + path.split("/", 2)[1] if path.count("/") > 1 else "/"


def _some(names: list[str]) -> str:
    """The commonest few of `names`, and how many others there are."""
    counts = Counter(names)
    more = f" and {len(counts) - _MAX_NAMED:,} more" if len(counts) > _MAX_NAMED else ""
    return ", ".join(one_line(name, 40) for name, _ in counts.most_common(_MAX_NAMED)) + more
