"""An event, and a box's list of them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

Source = Literal["host", "box"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """One thing that happened. Text in `detail` may come from the box; `str(event)` is safe to print."""

    time: datetime
    """When it began, in UTC."""
    kind: str
    """`"command"`, `"process"`, `"file"`, `"network"`, `"transfer"`, `"snapshot"`, `"gap"` and others."""
    source: Source
    """`"host"` if the host saw it, and `"box"` if the box reported it. A box can lie."""
    detail: Mapping[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON has it: `time`, `kind`, `source` and all of `detail`."""
        return {"time": self.time.isoformat(), "kind": self.kind, "source": self.source, **self.detail}

    def __str__(self) -> str:
        from .report.describe import line

        return f"{self.time:%H:%M:%S} {self.kind} {line(self)}"


class Audit(list[Event]):
    """What a box did, oldest first."""

    def __init__(self, events: Iterable[Event] = (), *, box_id: str = "", live: bool = False) -> None:
        super().__init__(events)
        self.box_id = box_id
        self.live = live
        """The box was still running when this was read."""

    def of(self, *kinds: str) -> "Audit":
        """Only the events of these kinds."""
        return Audit((event for event in self if event.kind in kinds), box_id=self.box_id, live=self.live)

    def summary(self) -> str:
        """A page of text, short enough to hand to a model however much the box did."""
        from .report.summary import summary

        return summary(self)

    def to_json(self) -> str:
        """An array of every event, one to a line."""
        return "[" + ",".join(f"\n{json.dumps(event.to_dict())}" for event in self) + "\n]"

    def to_html(self) -> str:
        """One self-contained page, with a timeline, filters and the file changes."""
        from .report.html import render

        return render(self, "report")

    def _repr_html_(self) -> str:
        from .report.html import render

        return render(self, "inline")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.summary())
