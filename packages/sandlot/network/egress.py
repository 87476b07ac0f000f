"""One box's way out: what is granted now, the variables that tell programs so, and the open connections."""

from __future__ import annotations

import asyncio
import hashlib
from collections import deque
from collections.abc import Callable
from string import Template
from typing import TYPE_CHECKING

from ..base.loop import background, in_thread
from ..boxes.interface import Box, Connection
from ..model.egress import summarize_hosts
from .access import ResolvedAccess
from .hosts import HostRule, Target, is_loopback
from .policy import Policy
from .proxy.traffic import Asked, Passage

if TYPE_CHECKING:
    from .proxy.authority import Authority
    from .proxy.connection import Session

MOST_CONNECTIONS = 128
_MOST_REFUSALS = 5
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS"),
)
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class EgressController:
    """The proxy's modules are slow to import, and most boxes never need them. So they come in late."""

    def __init__(self, box: Box, event: Callable[..., None]) -> None:
        self.box = box
        self.policy = Policy()
        self.env: dict[str, str] = {}
        """What every command needs to use the policy as it is now."""
        self.trusted = b""
        self.refusal_count = 0
        self.traffic = 0
        """How many bytes have passed, either way."""
        self._event = event
        self._grants: list[ResolvedAccess] = []
        self._sessions: dict[asyncio.Task[None], Session] = {}
        self._turning_away = 0
        self._closed = False
        self._refusals: deque[tuple[int, str]] = deque(maxlen=100)
        self._masks: dict[str, int] = {}
        self._authority: Authority | None = None
        self._bundle = self._wgetrc = ""
        self._changing = asyncio.Lock()
        self._url = box.relay(self._accept)
        self._update_policy()

    @property
    def authority(self) -> Authority:
        assert self._authority is not None
        return self._authority

    def describe(self) -> tuple[str | tuple[str, ...], dict[str, str]]:
        """The hosts that can be reached, and where each secret is held."""
        secrets = {held.secret.name: "host" for held in self.policy.secrets}
        return summarize_hosts(map(str, self._all_rules())), secrets

    async def grant(self, grant: ResolvedAccess) -> dict[str, str]:
        async with self._changing:
            if grant.rules or grant.secrets:
                await self._share_trust([*self._grants, grant])
            for variable, content in grant.files.items():
                filled = Template(content).safe_substitute(grant.env, SSL_CERT_FILE=self._bundle)
                grant.env[variable] = await self._put(filled.encode(), ".conf")
            self._grants.append(grant)
            self._update_policy()
            self._cut_what_is_not_allowed()
        self._event(
            "grant",
            network=[str(rule) for rule in grant.rules],
            secrets=[held.secret.name for held in grant.secrets],
        )
        return self.env | grant.env

    def revoke(self, grant: ResolvedAccess) -> None:
        if grant in self._grants:
            self._grants.remove(grant)
            self._update_policy()
            self._event("revoke")
            self._cut_what_is_not_allowed()

    async def close(self) -> None:
        self._closed = True
        self._grants.clear()
        self._update_policy()
        for task in (tasks := list(self._sessions)):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def refused(self, message: str) -> None:
        """Note a refusal for the results of the commands that are running."""
        self.refusal_count += 1
        self._refusals.append((self.refusal_count, message))

    def masked(self, name: str, target: Target) -> None:
        """Note for the same results that an answer was changed. No number of refusals crowds this out."""
        message = (
            f"sandlot replaced the value of {name} with asterisks in an answer from {target.short}, "
            "so what was received differs from what that host sent."
        )
        self.refusal_count += 1
        # Replaced whole, since other threads read it.
        others = [item for item in self._masks.items() if item[0] != message]
        self._masks = dict([*others[-_MOST_REFUSALS:], (message, self.refusal_count)])

    def failed(self, message: str, asked: Asked, *, allowed: bool = False) -> None:
        """Note for the audit a request that went nowhere. If `allowed`, that was not the policy's doing."""
        self._event("network", **asked.detail() | {"allowed": allowed, "error": message})

    def passing(self, asked: Asked, secrets: list[str]) -> Passage:
        return Passage(self._event, asked, secrets)

    def report_traffic(self) -> None:
        for session in self._sessions.values():
            if session.passage:
                session.passage.report()

    def refusals_since(self, count: int) -> tuple[str, ...]:
        """The latest few, without repeats. This may be called from any thread."""
        latest = (message for number, message in reversed(self._refusals.copy()) if number > count)
        masks = (message for message, number in self._masks.items() if number > count)
        return (*tuple(dict.fromkeys(latest))[:_MOST_REFUSALS][::-1], *masks)

    def _cut_what_is_not_allowed(self) -> None:
        for task, session in self._sessions.items():
            if not session.is_allowed_by(self.policy):
                task.cancel()

    async def _share_trust(self, grants: list[ResolvedAccess]) -> None:
        def gather() -> bytes:
            from .proxy import connection as _proxy  # noqa: F401
            from .proxy import trust

            # Even with no secret yet, so that a process which is running trusts it when one comes.
            if self._authority is None:
                from .proxy.authority import Authority

                self._authority = Authority(self.box.id)
            return trust.host_bundle(file for grant in grants for file in grant.certificates)

        self.trusted = await in_thread(gather)
        self._bundle = await self._put(self.trusted + self.authority.certificate, ".pem")
        # wget reads none of the variables.
        self._wgetrc = await self._put(f"ca_certificate={self._bundle}\n".encode(), ".conf")

    async def _put(self, content: bytes, suffix: str) -> str:
        return await self.box.put(hashlib.sha256(content).hexdigest()[:16] + suffix, content)

    def _all_rules(self) -> list[HostRule]:
        return [*self.policy.rules, *(rule for held in self.policy.secrets for rule in held.secret._rules)]

    def _update_policy(self) -> None:
        self.policy = Policy(
            [rule for grant in self._grants for rule in grant.rules],
            [held for grant in self._grants for held in grant.secrets],
        )
        # The box's own servers are reached directly, unless that name is also wanted for the host's.
        named = {rule.host for rule in self._all_rules() if is_loopback(rule.host)}
        named |= {"localhost"} if any(host.endswith(".localhost") for host in named) else set()
        direct = ",".join(name for name in _LOOPBACK_NAMES if name not in named)
        # Set even when nothing is allowed, so that a program is refused with a reason.
        env = dict.fromkeys(_PROXY_VARIABLES, self._url) | {"NO_PROXY": direct, "no_proxy": direct}
        if self._all_rules():
            env |= dict.fromkeys(_BUNDLE_VARIABLES, self._bundle) | {
                "NODE_USE_ENV_PROXY": "1",
                "SYSTEM_WGETRC": self._wgetrc,
            }
        self.env = env | {name: value for grant in self._grants for name, value in grant.env.items()}

    def _accept(self, connection: Connection) -> None:
        from .proxy.connection import Session

        if len(self._sessions) >= MOST_CONNECTIONS:
            # A server that never answers would otherwise keep a dead client's place for ever.
            for stale in [task for task, session in self._sessions.items() if session.abandoned][:1]:
                del self._sessions[stale]
                stale.cancel()
        if self._closed:
            connection.close()
        elif len(self._sessions) < MOST_CONNECTIONS:
            session = Session(self, connection)
            task = background(session.run())
            self._sessions[task] = session
            task.add_done_callback(lambda _: self._sessions.pop(task, None))
            # A task that is cancelled before its first step never reaches its own `finally`.
            task.add_done_callback(lambda _: connection.close())
        elif self._turning_away < MOST_CONNECTIONS:
            self._turning_away += 1
            background(self._turn_away(connection))
        else:
            connection.close()

    async def _turn_away(self, connection: Connection) -> None:
        from .proxy.http import error_response

        message = f"sandlot refused a connection: a box may have {MOST_CONNECTIONS} open at once. Close some."
        self.refused(message)
        self.failed(message, Asked())
        try:
            await connection.write(error_response(503, message))
            await connection.end()
        except OSError:
            # The client has gone.
            pass
        finally:
            self._turning_away -= 1
            connection.close()
