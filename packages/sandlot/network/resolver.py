"""A box's name server. It makes up addresses for the names that the policy allows, and asks no other."""

import socket
import time
from ipaddress import IPv4Network

from ..boxes.direct import DnsReply
from . import dns, loopback
from .hosts import Target, address_of, is_loopback, split_authority
from .name_table import NameTable
from .proxy.context import ProxyContext
from .proxy.peers import PEER_ADDRESS, PeerPorts

# One look-up is several queries: for A and AAAA, and again with each search suffix.
_SAME_LOOKUP_TIME = 0.05
# Browsers ask for this by themselves.
_UNREMARKABLE = ("wpad",)


class Resolver:
    """Answers one box's DNS queries, and knows which host each address in its answers stands for."""

    def __init__(
        self, context: ProxyContext, network: IPv4Network, peer_ports: PeerPorts | None = None
    ) -> None:
        self._peer_ports = peer_ports
        self._context = context
        self._table = NameTable(network)
        self._last_refused = ("", 0, 0.0)

    def answer(self, query: bytes) -> DnsReply | None:
        if not dns.is_query(query):
            return None
        try:
            question = dns.parse(query)
        except dns.BadQuery as error:
            return DnsReply(dns.response(query, error.code))
        name = _host_name(question.name)
        if name and name in self._context.peers:
            return self._answer_for_peer(query, question, name)
        if name and (ports := self._allowed_ports(name) or self._ports_to_ask_about(name)):
            if question.kind != dns.A:
                return DnsReply(dns.response(query, dns.NO_ERROR, question))
            address = self._table.address_for(name)
            return DnsReply(
                dns.response(query, dns.NO_ERROR, question, socket.inet_aton(address)), address, ports
            )
        if name and (is_loopback(name) or name == self._context.hostname):
            record = socket.inet_aton("127.0.0.1") if question.kind == dns.A else b""
            return DnsReply(dns.response(query, dns.NO_ERROR, question, record))
        if name and question.kind in (dns.A, dns.AAAA):
            self._note_refusal(name, question.kind)
        return DnsReply(dns.response(query, dns.NO_SUCH_NAME, question))

    def host_at(self, address: str) -> str | None:
        """The name that `address` stands for, or itself if it is not made up. None if that is not known."""
        parsed = address_of(address)
        if parsed is None or parsed not in self._table.network:
            return address
        listed = [rule.host for rule in self._context.all_rules()]
        return self._table.name_at(address, [*listed, *self._context.peers, *loopback.HOST_NAMES])

    def _answer_for_peer(self, query: bytes, question: dns.Question, name: str) -> DnsReply:
        if question.kind != dns.A:
            return DnsReply(dns.response(query, dns.NO_ERROR, question))
        # A server may bind to its own name.
        is_own = self._context.peers[name] is self._context.box
        address = PEER_ADDRESS if is_own else self._table.address_for(name)
        reply = DnsReply(dns.response(query, dns.NO_ERROR, question, socket.inet_aton(address)), address)
        if is_own or not (ports := self._peer_ports):
            return reply

        async def final() -> DnsReply:
            found = await ports.look_up(name, address)
            return reply if found else DnsReply(dns.response(query, dns.NO_SUCH_NAME, question))

        return reply._replace(final=final)

    def _allowed_ports(self, name: str) -> frozenset[int | None]:
        """The ports that rules name for a host outside the box. Empty if it is not to get an address."""
        rules = self._context.all_rules()
        if name in loopback.HOST_NAMES:
            # It always gets one, so that a refusal can say which port to allow.
            rules = [rule for rule in rules if rule.host in (name, *loopback.LOCALHOST)]
            return frozenset(port for rule in rules for port in rule.ports or [None]) or frozenset([None])
        if name == "localhost" or not self._context.policy.may_resolve(name):
            return frozenset()
        # No wildcard can lead anywhere for these, and programs expect the last to be unknown.
        if is_loopback(name) or name == self._context.hostname or name.endswith(".invalid"):
            rules = [rule for rule in rules if rule.exact]
        matching = [rule for rule in rules if rule.matches(Target(name, min(rule.ports or [1])))]
        return frozenset(port for rule in matching for port in rule.ports or [None])

    def _ports_to_ask_about(self, name: str) -> frozenset[int | None]:
        """Any port, if the owner would be asked about a connection to `name`.

        The question waits for that connection, which has a port. A resolver would give up in seconds.
        """
        questions = self._context.questions
        if not questions or name in _UNREMARKABLE or name.endswith(".invalid"):
            return frozenset()
        # No entry has the port 0, so only those for every port apply to it.
        return frozenset([None] if questions.may_ask(Target(name, 0)) else [])

    def _note_refusal(self, name: str, kind: int) -> None:
        last, last_kind, when = self._last_refused
        again = name.startswith(f"{last}.") or (name == last and kind != last_kind)
        if name in _UNREMARKABLE or (again and time.monotonic() - when < _SAME_LOOKUP_TIME):
            return
        self._last_refused = name, kind, time.monotonic()
        message = str(self._context.policy.refusal(Target(name, 443))).replace(
            "a connection to", "to look up", 1
        )
        self._context.note_lookup(message, name)


def _host_name(name: str) -> str | None:
    try:
        host, _ = split_authority(name)
    except ValueError:
        return None
    return None if address_of(host) else host
