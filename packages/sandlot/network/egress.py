"""Controls a box's outgoing traffic: its current grants, its proxy variables, and its open connections."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from string import Template
from typing import TYPE_CHECKING

from ..base.errors import Unsupported
from ..base.loop import in_thread
from ..boxes.direct import DirectBox, Gateway, Routing
from ..boxes.interface import Box, Connection
from ..model.egress import summarize_hosts
from ..model.spec import Spec
from . import late_settings, loopback
from .access import ResolvedAccess
from .box_trust import BoxTrust, put_file
from .policy import Policy
from .proxy.context import ProxyContext
from .proxy.pool import ConnectionPool

if TYPE_CHECKING:
    from .proxy.peers import PeerPorts
    from .proxy.questions import Questions

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")


class EgressController(ProxyContext):
    """Runs one box's proxy. Most boxes never use it, so its slow modules are imported late."""

    def __init__(self, box: Box, event: Callable[..., None]) -> None:
        super().__init__(box, event)
        self.env: dict[str, str] = {}
        """The variables that every command needs in order to use the current policy."""
        self._grants: list[ResolvedAccess] = []
        self._added: list[ResolvedAccess] = []
        self._box_name: str | None = None
        self._late_variables: str | None = None
        self._peer_ports: PeerPorts | None = None
        self._shared: frozenset[tuple[str, int | None]] = frozenset()
        self._routed = self._direct_only = False
        self._pool = ConnectionPool(self)
        self.trust = BoxTrust(box)
        self._lock = asyncio.Lock()
        self._url = box.relay(self._accept)
        self._network = box.direct_network if isinstance(box, DirectBox) else None
        if self._network:
            self.hostname = self._network.hostname
            self._network.serve(lambda: self._gateway)
        self._update_policy()

    async def note_origin(self, spec: Spec, *, restarted: bool) -> None:
        """Note what the box started from, before its first command."""
        await self.trust.note_origin(spec, restarted=restarted)
        self._update_policy()

    def describe(self) -> tuple[str | tuple[str, ...], dict[str, str]]:
        """The values of `Info.network` and `Info.secrets`."""
        secrets = {held.secret.name: "host" for held in self.policy.secrets}
        return summarize_hosts(map(str, self.all_rules())), secrets

    async def grant(self, access: ResolvedAccess) -> dict[str, str]:
        """Add `access` to the policy, and return the variables that programs need to use it."""
        await self.signers.start(access.secrets)
        async with self._lock:
            if access.rules or access.secrets:
                await self._install_certificates([*self._accesses(), access])
            elif any(access.placed.values()):
                # The box's provider enforces the preset, whose tools need their settings even so.
                await self.trust.write_settings(access.placed)
            await self._put_files(access)
            self._grants.append(access)
            self._update_policy()
            self._pool.close_disallowed(self.policy)
        self.event(
            "grant",
            network=[str(rule) for rule in access.rules],
            secrets=[held.secret.name for held in access.secrets],
            deny=[str(rule) for rule in access.deny],
        )
        return self.env | access.env

    def revoke(self, access: ResolvedAccess) -> None:
        """Withdraw a grant, if it is in force, and close the connections that relied on it."""
        self.signers.stop(access.secrets)
        if access in self._grants:
            self._grants.remove(access)
            self._update_policy()
            self.event("revoke")
            self._pool.close_disallowed(self.policy)

    async def prepare(self, new: list[ResolvedAccess], *, for_running: bool) -> None:
        """Put in the box what entries need before `set_added`: also, if `for_running`, for its processes."""
        presets = [access for access in new if access.presets]
        async with self._lock:
            if presets or not self.all_rules():
                await self._install_certificates([*self._accesses(), *new])
            contents = [await self._put_files(access) for access in presets]
            if presets and for_running:
                late: dict[str, str] = {}
                for access, content in zip(presets, contents, strict=True):
                    late |= late_settings.files(access, content, self.trust.bundle)
                env = {name: value for access in (*self._added, *new) for name, value in access.env.items()}
                self._late_variables = await put_file(
                    self.box, late_settings.script(self.trust.env | env), ".sh"
                )
                await self.trust.write_late(late)

    def set_added(self, added: list[ResolvedAccess]) -> None:
        """Replace what `allow` has added, and close the connections that relied on what is gone."""
        self._added = added
        self._update_policy()
        self._pool.close_disallowed(self.policy)

    async def remove_settings(self, gone: list[ResolvedAccess]) -> None:
        """Remove the files that `prepare` wrote for the processes that were running."""
        if paths := [path for access in gone for path in late_settings.paths(access)]:
            async with self._lock:
                await self.trust.remove_late(paths)

    def set_peers(self, peers: Mapping[str, Box], sharing: Mapping[Box, Sequence[Box]]) -> None:
        """Make the box a service, which reaches each of `peers` by name on any TCP port. Call it once."""
        from .proxy.peers import PEER_ADDRESS, PeerPorts

        assert self._network is not None
        self.peers, self.sharing, self._direct_only = peers, sharing, self._network.routes_any_address
        if sharing.get(self.box):
            if not self._direct_only:
                raise Unsupported(
                    f"Services can't share localhost on {self.box.info.provider}. Use bubblewrap."
                )
            self._shared = frozenset((each, None) for each in (*loopback.LOCALHOST[1:], PEER_ADDRESS))
        if not self._direct_only:
            self._peer_ports = PeerPorts(self, self._route)
            # A command of the set-up may have used one that knows nothing of these.
            self.__dict__.pop("_gateway", None)
        self._update_policy()
        if self._direct_only and self._reaches_others() and not self._routed:
            raise Unsupported("Services can't reach each other here: the kernel has no nft_tproxy module.")

    def set_questions(self, questions: Questions | None) -> None:
        if self.questions:
            self.questions.close()
        self.questions = questions
        self._update_policy()

    def advise_command(self, box_name: str) -> None:
        """Have refusals name `sandlot allow` for this box."""
        self._box_name = box_name
        self.policy = dataclasses.replace(self.policy, box=box_name)

    async def update_stores(self) -> None:
        """Put the certificates in the box's own stores again, after its files were replaced."""
        async with self._lock:
            if self.all_rules() or self.questions:
                await self.trust.update_stores()
                self._update_policy()

    async def close(self) -> None:
        # The box is about to end, so its routes need no change.
        self._grants, self._added, self._network = [], [], None
        if self._peer_ports:
            self._peer_ports.close()
        self.set_questions(None)
        await self._pool.close()
        await self.signers.close()

    def report_traffic(self) -> None:
        self._pool.report_traffic()

    def _accesses(self) -> list[ResolvedAccess]:
        return [*self._added, *self._grants]

    async def _put_files(self, access: ResolvedAccess) -> dict[str, str]:
        """Put the files that variables must name in the box, and return their contents."""
        contents = {}
        for variable, content in access.files.items():
            contents[variable] = Template(content).safe_substitute(
                access.env, SSL_CERT_FILE=self.trust.bundle
            )
            access.env[variable] = await put_file(self.box, contents[variable].encode(), ".conf")
        return contents

    async def _install_certificates(self, accesses: list[ResolvedAccess]) -> None:
        def gather() -> bytes:
            # `direct` is imported here so that the I/O thread need not wait for it.
            from .proxy import authority, direct, trust  # noqa: F401

            # Even with no secret yet, so that a process which is running trusts it when one comes.
            if not hasattr(self, "authority"):
                self.authority = authority.Authority(self.box.id)
            return trust.host_bundle(file for access in accesses for file in access.certificates)

        self.trusted = await in_thread(gather)
        has_secrets = any(access.secrets for access in accesses)
        settings = {path: content for access in accesses for path, content in access.placed.items()}
        await self.trust.install(self.trusted, self.authority, has_secrets=has_secrets, settings=settings)

    def _update_policy(self) -> None:
        accesses = [*self._grants, *self._added]
        self.policy = Policy(
            [rule for access in accesses for rule in access.rules],
            [held for access in accesses for held in access.secrets],
            [rule for access in accesses for rule in access.deny],
            [name for access in accesses for name in access.presets],
            self._box_name,
            self._late_variables,
            self.peers.keys(),
        )
        if self.questions:
            self.questions.release_allowed()
        rules = self.all_rules()
        self._route()
        direct = loopback.no_proxy(rules, self.hostname, routed=self._routed)
        # Set even when nothing is allowed, so that a program is refused with a reason.
        env = dict.fromkeys(_PROXY_VARIABLES, self._url) | {"NO_PROXY": direct, "no_proxy": direct}
        if self._direct_only and self._routed:
            # A proxy would look names up itself, and miss those in the service's /etc/hosts.
            env = {}
        if rules or self.questions:
            env |= self.trust.env | {"NODE_USE_ENV_PROXY": "1"}
        else:
            env |= self.trust.env_before_network
        self.env = env | {name: value for access in self._accesses() for name, value in access.env.items()}

    def _reaches_others(self) -> bool:
        return bool(self._shared) or any(peer is not self.box for peer in self.peers.values())

    def _route(self) -> None:
        rules = self.all_rules()
        places = loopback.host_ports(rules) | (self._peer_ports.places if self._peer_ports else self._shared)
        routing = Routing(bool(rules or self.questions) or self._reaches_others(), places)
        self._routed = self._network is not None and self._network.route(routing)

    @functools.cached_property
    def _gateway(self) -> Gateway:
        from .gateway import PolicyGateway

        anywhere = self._network is not None and self._network.routes_any_address
        return PolicyGateway(self, self._pool, routes_any_address=anywhere, peer_ports=self._peer_ports)

    def _accept(self, connection: Connection) -> None:
        from .proxy.connection import ProxyConnection

        self._pool.add(connection, lambda client: ProxyConnection(self, client))
