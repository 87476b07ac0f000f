"""An audit as HTML. Jinja escapes every value, and no value goes anywhere but into an element's text."""

import base64
import functools
import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

import jinja2
from markupsafe import Markup

from ...base.printable import printable
from ...base.sizes import format_size
from ..event import Audit, Event
from .describe import Words, counted, lasting, number, one_line, words
from .digest import Digest, ends_of

_PAGES = Path(__file__).with_name("pages")
_GROUPS = {
    "command": "Commands",
    "process": "Programs",
    "file": "Files",
    "network": "Network",
    "other": "Other",
}
# For each group. A browser is slow with more, and a notebook saves what it shows.
_MOST_ROWS = {"report": 3000, "inline": 40}
_STEPS = 1000


class Row(NamedTuple):
    event: Event
    group: str
    words: Words
    since: float
    facts: list[tuple[str, str]]


class Mark(NamedTuple):
    """A row on the chart, in percent of its width."""

    left: float
    width: float
    trouble: bool


def render(audit: Audit, page: Literal["report", "inline"]) -> str:
    digest, most = Digest(audit), _MOST_ROWS[page]
    groups: dict[str, list[Event]] = defaultdict(list)
    for event in audit:
        groups[_group(event)].append(event)
    # Trouble has room of its own: many refusals don't hide what was allowed, nor the other way about.
    shown = {
        id(event)
        for events in groups.values()
        for trouble in (False, True)
        for event in ends_of([event for event in events if words(event).trouble == trouble], most)
    }
    rows = [
        Row(event, _group(event), words(event), (event.time - audit[0].time).total_seconds(), _facts(event))
        for event in audit
        if id(event) in shown
    ]
    marks: dict[str, dict[Mark, int]] = {group: {} for group in _GROUPS if group in groups}
    for index, row in enumerate(rows):
        marks[row.group].setdefault(_mark(row, digest.seconds or 1), index)
    script = (_PAGES / "report.js").read_text()
    return (
        _environment()
        .get_template(f"{page}.html")
        .render(
            audit=audit,
            digest=digest,
            rows=rows,
            marks=marks,
            most=most,
            titles=_GROUPS,
            counts={group: len(events) for group, events in groups.items()},
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _group(event: Event) -> str:
    return "command" if event.kind == "python" else event.kind if event.kind in _GROUPS else "other"


def _mark(row: Row, seconds: float) -> Mark:
    def percent(part: float) -> float:
        return round(part / seconds * _STEPS) * 100 / _STEPS

    return Mark(percent(row.since), percent(number(row.event.detail, "duration")), row.words.trouble)


def _facts(event: Event) -> list[tuple[str, str]]:
    facts = [(key, str(value)) for key, value in event.detail.items() if value not in (None, "", [], {})]
    return [("time", event.time.isoformat(" ", "milliseconds")), *facts]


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
        size=format_size, lasting=lasting, counted=counted, one_line=one_line, grouped="{:,}".format
    )
    return environment
