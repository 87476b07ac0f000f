"""`Event`: one entry in a box's audit log."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

Source = Literal["host", "box"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """One entry in a box's audit log.

    Text in `detail` may come from the box, so escape it before you show it. `str(event)` is safe to print.
    """

    time: datetime
    """When it began, in UTC."""
    kind: str
    """`"tool"`, `"command"`, `"process"`, `"file"`, `"network"`, `"transfer"`, `"gap"` and others."""
    source: Source
    """`"host"` if the host saw it, and `"box"` if the box reported it. A box can lie."""
    detail: Mapping[str, Any] = field(default_factory=dict)
    """Facts that depend on `kind`, such as a command's `exit_code` or a request's `host`."""

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON values: `time`, `kind`, `source` and all of `detail`."""
        return {"time": self.time.isoformat(), "kind": self.kind, "source": self.source, **self.detail}

    def __str__(self) -> str:
        from .describe import describe

        return f"{self.time:%H:%M:%S} {self.kind} {describe(self.kind, self.detail).line()}"
