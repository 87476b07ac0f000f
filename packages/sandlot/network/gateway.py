"""Where a box's DNS queries and direct connections arrive, and first meet its policy."""

import functools

from ..boxes.direct import DirectConnection, DnsReply, Gateway
from . import loopback, name_table
from .hosts import Target
from .policy import PolicyViolation
from .proxy.context import ProxyContext, ProxyRequest
from .proxy.peers import PeerPorts
from .proxy.pool import ConnectionPool
from .resolver import Resolver


class PolicyGateway(Gateway):
    """Refuses at once what neither the policy nor the owner may allow, and gives the rest to the proxy."""

    def __init__(
        self,
        context: ProxyContext,
        pool: ConnectionPool,
        *,
        routes_any_address: bool,
        peer_ports: PeerPorts | None = None,
    ) -> None:
        self._context = context
        self._pool = pool
        addresses = name_table.RESERVED if routes_any_address else name_table.LOOPBACK
        self._resolver = Resolver(context, addresses, peer_ports)

    def answer(self, query: bytes) -> DnsReply | None:
        return self._resolver.answer(query)

    def connect(self, connection: DirectConnection) -> None:
        host = self._resolver.host_at(connection.address)
        target = loopback.as_listed(self._context.policy, Target(host or connection.address, connection.port))
        try:
            if host is None:
                raise PolicyViolation(
                    f"sandlot refused a connection to {target.short}: no host in this box has that made-up "
                    "address now. Connect by name."
                )
            self._check(target, connection.obstacle)
        except PolicyViolation as error:
            # First, so that it is in the result of a command that ends as soon as it is refused.
            self._context.note_refusal(str(error))
            self._context.note_failure(str(error), ProxyRequest(target, "CONNECT"))
            connection.close()
            return
        from .proxy.direct import DirectHandler

        self._pool.add(
            connection, functools.partial(DirectHandler, self._context, target, connection.establish)
        )

    def _check(self, target: Target, obstacle: str | None) -> None:
        policy, questions = self._context.policy, self._context.questions
        if not (questions and questions.may_ask(target)):
            loopback.check_host_name(policy, target)
            allowed = policy.tunnel_rule(target) or policy.secrets_for(target)
            if not allowed and not loopback.is_in_box(policy, target, self._context.hostname):
                raise policy.refusal(target)
        if obstacle:
            raise PolicyViolation(
                f"sandlot can't connect a program to {target.short} without the proxy: {obstacle}. "
                "Have the program use the proxy in $HTTPS_PROXY."
            )
