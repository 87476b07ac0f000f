"""Counting what passes through the proxy, for the audit."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from ..hosts import Target

_refs = itertools.count(1)


class Asked(NamedTuple):
    """What a box asked of the proxy. The query is left out of `path`, since it so often holds a token."""

    target: Target | None = None
    method: str | None = None
    path: str | None = None

    def detail(self) -> dict[str, object]:
        host, port = self.target or (None, None)
        return {
            "host": host,
            "port": port,
            "method": self.method,
            "path": self.path,
            "allowed": True,
            "secrets": [],
            "status": None,
            "sent": 0,
            "received": 0,
            "duration": None,
            "error": None,
        }


class Passage:
    """A request or a tunnel that was let out. It is reported as it begins, since it may never end."""

    def __init__(self, event: Callable[..., None], asked: Asked, secrets: list[str]) -> None:
        self.status: int | None = None
        self.sent = self.received = 0
        self._event = event
        self._ref = next(_refs)
        self._began = time.monotonic()
        self._told = (0, 0)
        event("network", **asked.detail() | {"ref": self._ref, "secrets": secrets})

    def report(self) -> None:
        """Say how far it has got."""
        if self._told != (self.sent, self.received):
            self._tell()

    def end(self, error: str | None) -> None:
        self._tell(duration=time.monotonic() - self._began, error=error)

    def _tell(self, **more: object) -> None:
        self._told = self.sent, self.received
        self._event(
            "traffic", of=self._ref, status=self.status, sent=self.sent, received=self.received, **more
        )
