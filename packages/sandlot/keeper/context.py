"""What the parts of a local keeper share."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from ..audit.recorder import AuditRecorder
from ..base.errors import Unsupported
from ..boxes.end_state import EndState
from ..boxes.interface import Box, Command, Running
from ..model.spec import Spec
from ..network.access import ResolvedAccess
from ..network.egress import EgressController
from .search_path import SearchPath, needs_expanding

if TYPE_CHECKING:
    from ..network.ports.forwarder import PortForwarder

T = TypeVar("T")

# How long a box may take over what should be instant. It is generous, because the guest shares its CPU
# limit with the user's commands.
WATCHDOG_TIMEOUT = 30.0
_USER_VARIABLES = ("HOME", "USER", "LOGNAME")

_events = logging.getLogger("sandlot.events")


class BoxContext:
    """A live box, with its network and audit. `box` and `audit` are set when the keeper adopts the box."""

    box: Box
    audit: AuditRecorder

    def __init__(
        self, end_state: EndState, check: Callable[[], None], on_failure: Callable[[str], object]
    ) -> None:
        self.end_state = end_state
        self.check = check
        self.spec = Spec()
        self.user: str | None = None
        """Who commands and file calls act as by default. It is `spec.user`, once the setup is over."""
        self.access: ResolvedAccess | None = None
        """What the box was created with, and what `allow` has added. A fork inherits this, and no grant."""
        self.egress: EgressController | None = None
        self.ports: PortForwarder | None = None
        self.snapshot_lock = asyncio.Lock()
        """Held during a snapshot, rollback or fork, when the box may be paused."""
        self.opened = asyncio.Event()
        """Set once other processes may use the box, or it has ended."""
        self.freed = asyncio.Event()
        self.policy_listeners: list[Callable[[], None]] = []
        self.end_listeners: list[asyncio.Event] = []
        self._on_failure = on_failure
        self._search_path = SearchPath(lambda command: self.audit.expect_program(command))  # noqa: PLW0108

    @property
    def refusal_count(self) -> int:
        return self.egress.refusal_count if self.egress else 0

    def refusals_since(self, count: int) -> tuple[str, ...]:
        return self.egress.refusals_since(count) if self.egress and self.egress.refusal_count else ()

    def egress_env(self) -> dict[str, str]:
        """The variables that the network policy now sets, except those that the user has set."""
        env = self.egress.env if self.egress else {}
        return {name: value for name, value in env.items() if name not in self.spec.env}

    def require(self, capability: str, otherwise: str) -> None:
        """Raise `Unsupported` if the box lacks `capability`. `otherwise` completes "This ... box"."""
        self.check()
        if capability not in self.box.info.capabilities:
            raise Unsupported(f"This {self.box.info.provider} box {otherwise}")

    def event(self, kind: str, **detail: object) -> None:
        _events.debug("%s %s %.1000r", self.box.id, kind, self.audit.record(kind, detail))

    async def start(self, command: Command, *, confirm: bool) -> Running:
        self.check()
        if command.pty:
            self.require("pty", "has no terminals. Leave out pty=True.")
        if self.egress is not None:
            command = dataclasses.replace(command, env=self.egress_env() | dict(command.env))
        if user := command.user or self.user:
            # As in Docker, the user's variables give way to those that the box was created with.
            own = {name: self.spec.env[name] for name in _USER_VARIABLES if name in self.spec.env}
            command = dataclasses.replace(command, user=user, env=own | dict(command.env))
        if needs_expanding(self.spec, command):
            command = await self._search_path.expand(self.box, self.spec, command)
        return await self.box.start(command, confirm=confirm)

    async def with_watchdog(self, work: Awaitable[T], timeout: float | None = None) -> T:
        timeout = timeout or WATCHDOG_TIMEOUT
        call_later = asyncio.get_running_loop().call_later
        timer: asyncio.TimerHandle

        def expire(was_paused: bool) -> None:
            nonlocal timer
            # A box is paused while a snapshot is copied, and gets its full time afterwards.
            if was_paused or self.snapshot_lock.locked():
                timer = call_later(timeout, expire, self.snapshot_lock.locked())
            else:
                self._on_failure(f"it did not answer for {timeout:g} s")

        timer = call_later(timeout, expire, False)
        try:
            return await work
        finally:
            timer.cancel()

    async def wait_for(self, event: asyncio.Event) -> None:
        """Wait for `event`, which is also set if the box ends meanwhile."""
        self.end_listeners.append(event)
        try:
            await event.wait()
        finally:
            self.end_listeners.remove(event)
