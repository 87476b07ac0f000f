"""Reads a box's log back as one `Audit`, noting whatever is missing from it. Reading blocks."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..base.errors import InvalidArgument, SandlotError, Unsupported
from ..model.spec import did_you_mean
from . import log, store
from .event import Event

_ENDS = ("destroy", "stop")
_CRASH = (
    "The log breaks off here, because the box's owner was killed or the host went down. "
    "The last file changes may be missing."
)
_GONE = (
    f'It was made with audit="off", or its log has been cleared, as logs are after {store.KEPT_DAYS} days.'
)


class Audit(list[Event]):
    """What a box did: a list of events, oldest first. `box.audit()` returns one.

    Attributes:
        box_id: The id of the box.
        live: Whether the box was still running when this was read.

    Example:
        ```python
        for event in box.audit().of("command"):
            print(event.detail["command"], event.detail["exit_code"])
        ```
    """

    def __init__(self, events: Iterable[Event] = (), *, box_id: str = "", live: bool = False) -> None:
        super().__init__(events)
        self.box_id = box_id
        self.live = live

    def of(self, *kinds: str) -> "Audit":
        """Return only the events of these kinds, as in `audit.of("command", "network")`."""
        return Audit((event for event in self if event.kind in kinds), box_id=self.box_id, live=self.live)

    def summary(self) -> str:
        """Return a one-page summary, short enough to give to a model however much the box did."""
        from .report.summary import summary

        return summary(self, self.box_id, live=self.live)

    def to_json(self) -> str:
        """Return every event as a JSON array, one to a line."""
        return "[" + ",".join(f"\n{json.dumps(event.to_dict())}" for event in self) + "\n]"

    def to_html(self) -> str:
        """Return a self-contained HTML page, with a timeline, filters and the file changes."""
        from .report.html import render

        return render(self, self.box_id, "report", live=self.live)

    def _repr_html_(self) -> str:
        from .report.html import render

        return render(self, self.box_id, "inline", live=self.live)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.summary())


def read(box_id: str) -> Audit:
    """Read the log of one of this user's boxes, running or not."""
    folder = store.folder_of(box_id)
    if folder is None:
        raise Unsupported(f"The box {box_id} has no audit log. {_GONE}")
    # Asked first: a log that is closed after it has been read would seem to have been cut short.
    live = store.is_live(folder)
    try:
        lanes = {lane: list(_paired(_lane(folder, lane))) for lane in log.LANES}
    except OSError as error:
        raise SandlotError(f"The audit log in {folder} can't be read: {error.strerror}.") from None
    events = sorted(itertools.chain(*lanes.values()), key=lambda event: event.time)
    # Another reader also holds the lock for a moment.
    live = live and not (lanes["main"] and lanes["main"][-1].kind in _ENDS)
    return Audit(_with_breaks(events, live), box_id=box_id, live=live)


def find(wanted: str) -> str:
    """The id of the log for a box's id or name. If several boxes had that name, the latest wins."""
    if store.folder_of(wanted):
        return wanted
    known = []
    for box_id, created in list_logs():
        name = created and created.detail.get("name")
        if name == wanted:
            return box_id
        known += [box_id, name] if isinstance(name, str) else [box_id]
    guess = did_you_mean(wanted, known) or " `sandlot audit` lists the logs."
    raise InvalidArgument(f"No box with the id or name {wanted!r} has an audit log.{guess}")


def list_logs() -> Iterator[tuple[str, Event | None]]:
    """Each log's id and its `create` event, from the latest."""
    for folder in store.newest_first():
        created = None
        with contextlib.suppress(OSError, Unsupported):
            first = itertools.islice(_lane(folder, "main"), 3)
            created = next((event for event in first if event.kind == "create"), None)
        yield folder.name, created


def _lane(folder: Path, lane: str) -> Iterator[Event]:
    what, last, damaged = log.LANES[lane], 0, 0
    time = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
    for _, path in log.segments(folder, lane):
        # A live box may drop a segment at any moment.
        with contextlib.suppress(FileNotFoundError):
            for record in log.records(path):
                if record is None or (event := _event(record)) is None:
                    damaged += 1
                    continue
                if missing := max(record["n"] - last - 1, damaged):
                    yield _missing(time if last else event.time, what, missing, damaged)
                last, damaged, time = record["n"], 0, event.time
                yield event
    if damaged:
        yield _missing(time, what, damaged, damaged)


def _missing(time: datetime, what: str, count: int, damaged: int) -> Event:
    cause = "the log is damaged there" if damaged else "there was no room for them"
    lines = "1 line is" if count == 1 else f"{count:,} lines are"
    return _gap(time, f"{lines} missing from the log of {what}: {cause}.", dropped=count)


def _gap(time: datetime, reason: str, **more: object) -> Event:
    return Event(time=time, kind="gap", source="host", detail={"why": reason, **more})


def _event(record: dict[str, Any]) -> Event | None:
    match record:
        case {"format": int(found)} if found > log.FORMAT:
            raise Unsupported("This audit log was written by a newer sandlot. Upgrade to read it.")
        case {"time": float(at), "kind": str(kind), "source": "host" | "box", "detail": dict(detail)}:
            with contextlib.suppress(ValueError, OverflowError, OSError):
                return Event(
                    time=datetime.fromtimestamp(at, UTC), kind=kind, source=record["source"], detail=detail
                )
    return None


def _paired(events: Iterator[Event]) -> Iterator[Event]:
    """Merge the start and end records of each long operation into one event."""
    begun: dict[str, dict[str, Any]] = {}
    for event in events:
        detail: Any = event.detail
        if "of" in detail:
            begun.get(str(detail.pop("of")), {}).update(detail)
            continue
        if event.kind == "tool":
            # A call that was served in several steps begins again with each.
            if str(detail.get("ref")) in begun:
                continue
            detail.update(ok=None, reason="running", error=None, duration=None)
        if "ref" in detail:
            begun[str(detail.pop("ref"))] = detail
        if event.kind == "command":
            detail.update(exit_code=None, reason="running", duration=None)
        yield event


def _with_breaks(events: list[Event], live: bool) -> list[Event]:
    """Mark where a keeper died, and the commands whose end it never saw."""
    whole: list[Event] = []
    running: list[Any] = []
    is_open = False
    for event in [*events, None]:
        if (event is None and not live) or (event and event.kind == "create"):
            if is_open:
                whole.append(_gap(whole[-1].time, _CRASH))
            for detail in running:
                detail["reason"] = "unfinished"
            running, is_open = [], True
        if event:
            whole.append(event)
            is_open &= event.kind not in _ENDS
            running += [event.detail] if event.detail.get("reason") == "running" else []
    return whole
