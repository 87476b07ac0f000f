"""The state that a box's proxied connections share, and what they report to the audit log."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ...boxes.interface import Box
from ..hosts import HostRule, Target
from ..policy import Policy
from .signing import Signers

if TYPE_CHECKING:
    import h11

    from .authority import Authority
    from .questions import Questions

_MAX_NOTICES = 5
_MAX_LOOKUPS = 3
_refs = itertools.count(1)


class ProxyRequest(NamedTuple):
    """A request as the audit log has it. `path` has no query, since that so often holds a token."""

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


class Observer(Protocol):
    """Sees each part of one request and its answer, just before it is passed on. It must not raise."""

    def to_server(self, event: h11.Event) -> None: ...
    def to_client(self, event: h11.Event) -> None: ...


class TrafficCounter:
    """Counts the bytes of one request or tunnel. It is logged as it begins, since it may never end."""

    def __init__(self, event: Callable[..., None], request: ProxyRequest, secrets: list[str]) -> None:
        self.status: int | None = None
        self.sent = self.received = 0
        self._event = event
        self._ref = next(_refs)
        self._started = time.monotonic()
        self._reported = (0, 0)
        event("network", **request.detail() | {"ref": self._ref, "secrets": secrets})

    def report(self) -> None:
        """Log the counts so far, if they have changed."""
        if self._reported != (self.sent, self.received):
            self._emit()

    def end(self, error: str | None) -> None:
        self._emit(duration=time.monotonic() - self._started, error=error)

    def _emit(self, **more: object) -> None:
        self._reported = self.sent, self.received
        self._event(
            "traffic", of=self._ref, status=self.status, sent=self.sent, received=self.received, **more
        )


class ProxyContext:
    """What all of one box's connections share: the policy, the certificates, and where to report."""

    def __init__(self, box: Box, event: Callable[..., None]) -> None:
        self.box = box
        self.event = event
        self.policy = Policy()
        self.signers = Signers()
        self.hostname: str | None = None
        """The box's own name, if it is known."""
        self.peers: Mapping[str, Box] = {}
        """The box behind each of the policy's `peers`. The box's own names are among them."""
        self.sharing: Mapping[Box, Sequence[Box]] = {}
        """For this box and its peers, the other boxes whose ports count as its own."""
        self.authority: Authority
        """The box's CA. It is set before the policy first allows anything."""
        self.trusted = b""
        """The certificates that servers are verified against."""
        self.watch_request: Callable[[ProxyRequest, object], Observer | None] = lambda *_: None
        """Gives the audit's observer for a request to a secret's host."""
        self.questions: Questions | None = None
        """Set while the owner wants to be asked before a connection is refused."""
        self.refusal_count = 0
        self.traffic = 0
        """How many bytes have passed, either way."""
        self.unanswered = 0
        """How many requests other than GETs are under way, as when a model is thinking."""
        self._refusals: deque[tuple[int, str]] = deque(maxlen=100)
        self._lookups: deque[tuple[int, str]] = deque(maxlen=100)
        self._masks: dict[str, int] = {}

    def all_rules(self) -> list[HostRule]:
        """The policy's rules, and those of its secrets."""
        return [*self.policy.rules, *(rule for held in self.policy.secrets for rule in held.secret._rules)]

    def note_refusal(self, message: str) -> None:
        """Note a refusal for the results of the commands that are running."""
        self.refusal_count += 1
        self._refusals.append((self.refusal_count, message))

    def note_lookup(self, message: str, name: str) -> None:
        """Note and log a refused look-up. These never crowd out a refused connection."""
        self.refusal_count += 1
        self._lookups.append((self.refusal_count, message))
        detail = {"host": name, "method": "DNS", "allowed": False, "error": message}
        self.event("network", **ProxyRequest().detail() | detail)

    def note_masking(self, name: str, target: Target) -> None:
        """Note for the same results that a response was masked. Refusals never crowd this out."""
        message = (
            f"sandlot replaced the value of {name} with asterisks in an answer from {target.short}, "
            "so what was received differs from what that host sent."
        )
        self.refusal_count += 1
        # Replaced whole, since other threads read it.
        others = [item for item in self._masks.items() if item[0] != message]
        self._masks = dict([*others[-_MAX_NOTICES:], (message, self.refusal_count)])

    def note_failure(self, message: str, request: ProxyRequest, *, allowed: bool = False) -> None:
        """Log a request that failed. `allowed` means that the policy was not the cause."""
        self.event("network", **request.detail() | {"allowed": allowed, "error": message})

    def refusals_since(self, count: int) -> tuple[str, ...]:
        """The latest few notices since `refusal_count` was `count`. Any thread may call this."""
        refusals = _latest(self._refusals, count, _MAX_NOTICES)
        lookups = _latest(self._lookups, count, min(_MAX_LOOKUPS, _MAX_NOTICES - len(refusals)))
        masks = (message for message, number in self._masks.items() if number > count)
        return (*lookups, *refusals, *masks)


def _latest(notices: deque[tuple[int, str]], count: int, most: int) -> tuple[str, ...]:
    latest = (message for number, message in reversed(notices.copy()) if number > count)
    return tuple(dict.fromkeys(latest))[:most][::-1]
