"""An audit in a page of text. Every part has a cap, so its length does not depend on what the box did."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..describe import counted, describe, format_traffic, one_line
from ..event import Event
from .digest import Digest, FileHistory, HostTotals, first_and_last
from .folds import CALLS

_COMMANDS, _FAILURES, _FILES, _HOSTS, _PROGRAMS, _OTHERS, _GAPS = 12, 6, 15, 8, 15, 6, 6
_WIDTH = 100
# Tool calls get as many of these lines as there is room for.
_TOOLS = (40, 20, 8, 0)
_MAX_LENGTH = 12_000
_SHOWN_ELSEWHERE = (*CALLS, "create", "destroy", "stop", "process", "file", "network", "gap")
_IN_BOX = "These are the calls that the model sent to the box. How each ended is as the box reports it."


def summary(audit: Sequence[Event], box_id: str, *, live: bool) -> str:
    digest = Digest(audit, live=live)
    name = f" ({digest.name})" if digest.name else ""
    began = f", started {audit[0].time:%Y-%m-%d %H:%M:%S} UTC" if audit else ""
    heading = one_line(f"Box {box_id}{name}{began}, {digest.state}.", 3 * _WIDTH)
    folds = [one_line(f"{fold.title}: {fold.contents}", 2 * _WIDTH) for fold in digest.folds]
    parts = [
        _commands(digest),
        _programs(digest),
        _files(digest),
        _network(digest),
        _others(digest.events),
        _section("Folded away, but in the page and the JSON:", folds, len(folds)),
        _section("Not in this record:", [one_line(gap, 2 * _WIDTH) for gap in digest.gaps], _GAPS),
    ]
    rest = ["\n".join(part) for part in parts]
    for limit in _TOOLS:
        text = "\n\n".join(filter(None, [heading, "\n".join(_tools(digest, limit)), *rest]))
        if len(text) < _MAX_LENGTH:
            break
    return text


def _section(title: str, lines: list[str], limit: int, total: int | None = None) -> Iterator[str]:
    if lines:
        yield title
        yield from (f"  {text}" for text in lines[:limit])
        if left := (len(lines) if total is None else total) - len(lines[:limit]):
            yield f"  ... and {left:,} more"


def _timed(event: Event) -> str:
    kind = "" if event.kind in ("command", "tool") else f"{event.kind} "
    return f"{event.time:%H:%M:%S} {kind}{describe(event.kind, event.detail).line(_WIDTH)}"


def _calls(title: str, calls: list[Event], failed: list[Event], limit: int) -> Iterator[str]:
    """The first and the latest calls, and the latest that failed."""
    chosen = {id(event) for event in (*first_and_last(calls, limit), *failed[-_FAILURES:]) if limit}
    lines = [_timed(event) for event in calls if id(event) in chosen]
    yield f"{title}: {len(calls):,}, of which {len(failed):,} failed"
    yield from (f"  {line}" for line in lines)
    if len(lines) < len(calls):
        yield f"  ... and {len(calls) - len(lines):,} more"


def _tools(digest: Digest, limit: int) -> Iterator[str]:
    if digest.tools:
        yield from _calls("Tool calls", digest.tools, digest.failed_tools, limit)
    if digest.tools_in_box:
        yield f"  {_IN_BOX}"


def _commands(digest: Digest) -> Iterator[str]:
    if digest.commands:
        title = "Other commands" if digest.tools else "Commands"
        yield from _calls(title, digest.commands, digest.failed, _COMMANDS)
    elif not digest.tools:
        yield "Commands: none"


def _programs(digest: Digest) -> Iterator[str]:
    if digest.watched:
        yield f"Programs started, as the box reports them: {digest.programs.total():,}"
    if common := digest.programs.most_common(_PROGRAMS):
        others = len(digest.programs) - len(common)
        names = [f"{one_line(name, 30)} ({count:,})" for name, count in common]
        yield "  " + ", ".join(names) + (f" and {counted(others, 'other')}" if others else "")


def _files(digest: Digest) -> Iterator[str]:
    def describe_one(file: FileHistory) -> str:
        many = f" ({counted(file.count, 'file')})" if file.count > 1 else ""
        return f"{', '.join(file.ops)} {one_line(file.path, _WIDTH)}{many}"

    counts = ", ".join(f"{count:,} {op}" for op, count in digest.file_counts.items())
    files = digest.files
    yield from _section(f"Files: {counts}", list(map(describe_one, files[:_FILES])), _FILES, len(files))
    if not files:
        yield "Files: no changes seen" + ", besides those folded away" * digest.folds_files


def _network(digest: Digest) -> Iterator[str]:
    def describe_one(host: HostTotals) -> str:
        parts = (
            [f"{host.allowed:,} allowed, {format_traffic(host.sent, host.received)}"] if host.allowed else []
        )
        parts += [f"{host.refused:,} refused"] if host.refused else []
        parts += [one_line(f"secret {', '.join(sorted(host.secrets))}", _WIDTH)] if host.secrets else []
        return f"{one_line(host.name, _WIDTH)}: {', '.join(parts)}"

    title = f"Network: {counted(digest.requests, 'request')}, of which {digest.refused:,} refused"
    yield from _section(title, list(map(describe_one, digest.hosts[:_HOSTS])), _HOSTS, len(digest.hosts))
    if not digest.hosts:
        yield "Network: no requests seen"


def _others(audit: Sequence[Event]) -> Iterator[str]:
    others = [event for event in audit if event.kind not in _SHOWN_ELSEWHERE]
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(event.kind for event in others).items())
    lines = list(map(_timed, first_and_last(others, _OTHERS)))
    return _section(one_line(f"Other operations: {kinds}", 2 * _WIDTH), lines, _OTHERS, len(others))
