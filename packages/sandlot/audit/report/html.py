"""An audit as HTML. Jinja escapes every value, and no value goes anywhere but into an element's text."""

import base64
import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import jinja2
from markupsafe import Markup

from ...base.printable import printable
from ...base.sizes import format_size
from ..describe import Description, counted, describe, format_duration, number, one_line
from ..event import Event
from .digest import Digest, first_and_last

_PAGES = Path(__file__).with_name("pages")
_GROUPS = {
    "tool": "Tool calls",
    "command": "Commands",
    "process": "Programs",
    "file": "Files",
    "network": "Network",
    "other": "Other",
    "folded": "Folded",
}
# For each group. A browser is slow with more, and a notebook saves what it shows.
_MAX_ROWS = {"report": 3000, "inline": 40}
_STEPS = 1000
_LINE = 400


class Row(NamedTuple):
    """A line of the timeline, `since` seconds after the first event: one event, or a fold's first."""

    event: Event
    group: str
    description: Description
    since: float
    inner: Sequence[Event]
    """What a fold holds, or the operations that served a tool call."""

    @property
    def kind(self) -> str:
        return "folded" if self.group == "folded" else self.event.kind

    @property
    def source(self) -> str:
        """`"box"` if the box reported all of it."""
        events = self.inner if self.group == "folded" else [self.event]
        return "host" if any(event.source == "host" for event in events) else "box"

    @property
    def source_label(self) -> str:
        return "model" if self.group == "tool" and "model_host" in self.event.detail else self.source

    @property
    def facts(self) -> list[tuple[str, str]]:
        detail = dict(self.event.detail)
        arguments = detail.pop("arguments") if isinstance(detail.get("arguments"), dict) else {}
        outputs = [("output", event.detail.get("output")) for event in self.inner]
        facts = [*((f"[{name}]", value) for name, value in arguments.items()), *detail.items(), *outputs]
        shown = [(key, str(value)) for key, value in facts if value not in (None, "", [], {})]
        return [("time", self.event.time.isoformat(" ", "milliseconds")), *shown]

    def listing(self, limit: int) -> str:
        """A line for each inner event, or for about `limit` of them."""
        chosen = first_and_last(list(self.inner), limit)
        lines = [
            f"{e.time:%H:%M:%S} {e.source:4} {e.kind} {describe(e.kind, e.detail).line(_LINE)}"
            for e in chosen
        ]
        if left := len(self.inner) - len(chosen):
            lines.insert(limit // 4, f"... and {left:,} more, which `sandlot audit --json` has")
        return "\n".join(lines)


class Mark(NamedTuple):
    """A row on the chart, in percent of its width."""

    left: float
    width: float
    is_problem: bool


def render(audit: Sequence[Event], box_id: str, page: Literal["report", "inline"], *, live: bool) -> str:
    digest, max_rows = Digest(audit, live=live), _MAX_ROWS[page]
    start = audit[0].time.timestamp() if audit else 0

    def make_row(event: Event, group: str, description: Description, inner: Sequence[Event]) -> Row:
        return Row(event, group, description, event.time.timestamp() - start, inner)

    rows = [
        make_row(event, _group(event), describe(event.kind, event.detail), digest.served.get(id(event), ()))
        for event in digest.events
    ]
    for fold in digest.folds:
        description = Description(fold.title, fold.contents)
        rows.append(make_row(fold.events[0], "folded", description, fold.events))
    rows.sort(key=lambda row: row.since)
    counts = Counter(row.group for row in rows)
    # Problems have a quota of their own, so that refusals and allowed requests can't hide each other.
    quotas = defaultdict(list)
    for index, row in enumerate(rows):
        quotas[row.group, row.description.is_problem].append(index)
    shown = sorted(index for indexes in quotas.values() for index in first_and_last(indexes, max_rows))
    rows = [rows[index] for index in shown]
    marks: dict[str, dict[Mark, int]] = {group: {} for group in _GROUPS if group in counts}
    for index, row in enumerate(rows):
        for event in row.inner if row.group == "folded" else [row.event]:
            mark = _mark(event, start, digest.seconds or 1, row.description.is_problem)
            marks[row.group].setdefault(mark, index)
    script = (_PAGES / "report.js").read_text()
    return (
        _environment()
        .get_template(f"{page}.html")
        .render(
            audit=audit,
            box_id=box_id,
            digest=digest,
            rows=rows,
            left_off=counts.total() - len(rows),
            marks=marks,
            max_rows=max_rows,
            titles=_GROUPS,
            counts=dict(counts),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _group(event: Event) -> str:
    return "command" if event.kind == "python" else event.kind if event.kind in _GROUPS else "other"


def _mark(event: Event, start: float, seconds: float, is_problem: bool) -> Mark:
    def percent(part: float) -> float:
        return round(part / seconds * _STEPS) * 100 / _STEPS

    return Mark(
        percent(event.time.timestamp() - start), percent(number(event.detail, "duration")), is_problem
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Control characters could reorder what is shown, and a name that isn't UTF-8 could not be saved.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        size=format_size, duration=format_duration, counted=counted, one_line=one_line, grouped="{:,}".format
    )
    return environment
