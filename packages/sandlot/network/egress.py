"""Controls a box's outgoing traffic: its current grants, its proxy variables, and its open connections."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import Callable
from string import Template
from typing import TYPE_CHECKING

from ..base.loop import background, in_thread
from ..base.retry import end_tasks
from ..boxes.interface import Box, Connection
from ..model.egress import summarize_hosts
from .access import ResolvedAccess
from .hosts import HostRule, is_loopback
from .policy import Policy
from .proxy.context import ProxyContext, ProxyRequest

if TYPE_CHECKING:
    from .proxy.connection import ProxyConnection

MAX_CONNECTIONS = 128
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS"),
)
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class EgressController(ProxyContext):
    """Runs one box's proxy. Most boxes never use it, so its slow modules are imported late."""

    def __init__(self, box: Box, event: Callable[..., None]) -> None:
        super().__init__(box, event)
        self.env: dict[str, str] = {}
        """The variables that every command needs in order to use the current policy."""
        self._grants: list[ResolvedAccess] = []
        self._connections: dict[asyncio.Task[None], ProxyConnection] = {}
        self._rejecting = 0
        self._closed = False
        self._bundle = self._wgetrc = ""
        self._lock = asyncio.Lock()
        self._url = box.relay(self._accept)
        self._update_policy()

    def describe(self) -> tuple[str | tuple[str, ...], dict[str, str]]:
        """The values of `Info.network` and `Info.secrets`."""
        secrets = {held.secret.name: "host" for held in self.policy.secrets}
        return summarize_hosts(map(str, self._all_rules())), secrets

    async def grant(self, access: ResolvedAccess) -> dict[str, str]:
        """Add `access` to the policy, and return the variables that programs need to use it."""
        async with self._lock:
            if access.rules or access.secrets:
                await self._install_certificates([*self._grants, access])
            for variable, content in access.files.items():
                filled = Template(content).safe_substitute(access.env, SSL_CERT_FILE=self._bundle)
                access.env[variable] = await self._write_file(filled.encode(), ".conf")
            self._grants.append(access)
            self._update_policy()
            self._close_disallowed()
        self.event(
            "grant",
            network=[str(rule) for rule in access.rules],
            secrets=[held.secret.name for held in access.secrets],
        )
        return self.env | access.env

    def revoke(self, access: ResolvedAccess) -> None:
        """Withdraw a grant, if it is in force, and close the connections that relied on it."""
        if access in self._grants:
            self._grants.remove(access)
            self._update_policy()
            self.event("revoke")
            self._close_disallowed()

    async def close(self) -> None:
        self._closed = True
        self._grants.clear()
        self._update_policy()
        await end_tasks(self._connections)

    def report_traffic(self) -> None:
        for proxied in self._connections.values():
            if proxied.counter:
                proxied.counter.report()

    def _close_disallowed(self) -> None:
        for task, proxied in self._connections.items():
            if not proxied.is_allowed_by(self.policy):
                task.cancel()

    async def _install_certificates(self, accesses: list[ResolvedAccess]) -> None:
        def gather() -> bytes:
            # `connection` is imported here so that the I/O thread need not wait for it.
            from .proxy import authority, connection, trust  # noqa: F401

            # Even with no secret yet, so that a process which is running trusts it when one comes.
            if not hasattr(self, "authority"):
                self.authority = authority.Authority(self.box.id)
            return trust.host_bundle(file for access in accesses for file in access.certificates)

        self.trusted = await in_thread(gather)
        self._bundle = await self._write_file(self.trusted + self.authority.certificate, ".pem")
        # wget reads none of the variables.
        self._wgetrc = await self._write_file(f"ca_certificate={self._bundle}\n".encode(), ".conf")

    async def _write_file(self, content: bytes, suffix: str) -> str:
        return await self.box.put(hashlib.sha256(content).hexdigest()[:16] + suffix, content)

    def _all_rules(self) -> list[HostRule]:
        return [*self.policy.rules, *(rule for held in self.policy.secrets for rule in held.secret._rules)]

    def _update_policy(self) -> None:
        self.policy = Policy(
            [rule for access in self._grants for rule in access.rules],
            [held for access in self._grants for held in access.secrets],
        )
        # The box's own servers are reached directly, unless that name is also wanted for the host's.
        named = {rule.host for rule in self._all_rules() if is_loopback(rule.host)}
        named |= {"localhost"} if any(host.endswith(".localhost") for host in named) else set()
        direct = ",".join(name for name in _LOOPBACK_NAMES if name not in named)
        # Set even when nothing is allowed, so that a program is refused with a reason.
        env = dict.fromkeys(_PROXY_VARIABLES, self._url) | {"NO_PROXY": direct, "no_proxy": direct}
        if self._all_rules():
            env |= dict.fromkeys(_BUNDLE_VARIABLES, self._bundle)
            env |= {"NODE_USE_ENV_PROXY": "1", "SYSTEM_WGETRC": self._wgetrc}
        self.env = env | {name: value for access in self._grants for name, value in access.env.items()}

    def _accept(self, connection: Connection) -> None:
        from .proxy.connection import ProxyConnection

        if len(self._connections) >= MAX_CONNECTIONS:
            # A server that never answers would otherwise keep a dead client's place for ever.
            for stale in [task for task, proxied in self._connections.items() if proxied.abandoned][:1]:
                del self._connections[stale]
                stale.cancel()
        if self._closed:
            connection.close()
        elif len(self._connections) < MAX_CONNECTIONS:
            proxied = ProxyConnection(self, connection)
            task = background(proxied.run())
            self._connections[task] = proxied
            task.add_done_callback(lambda _: self._connections.pop(task, None))
            # A task that is cancelled before its first step never reaches its own `finally`.
            task.add_done_callback(lambda _: connection.close())
        elif self._rejecting < MAX_CONNECTIONS:
            self._rejecting += 1
            background(self._reject(connection))
        else:
            connection.close()

    async def _reject(self, connection: Connection) -> None:
        from .proxy.http import error_response

        message = f"sandlot refused a connection: a box may have {MAX_CONNECTIONS} open at once. Close some."
        self.note_refusal(message)
        self.note_failure(message, ProxyRequest())
        try:
            # The client may have gone.
            with contextlib.closing(connection), contextlib.suppress(OSError):
                await connection.write(error_response(503, message))
                await connection.end()
        finally:
            self._rejecting -= 1
