"""Parses ranges of addresses and the deny list."""

import dataclasses
import ipaddress
import re

from ..base.errors import InvalidArgument
from .hosts import HostRule, Network, parse_rule

_RANGE = re.compile(r"\[?([^\[\]/]+)\]?/([0-9]+|[0-9]+(?:\.[0-9]+){3})\]?(?::([0-9]+))?")
_STARTS_AS_RANGE = re.compile(r"\[?(?:[0-9.]+|[0-9A-Fa-f:]*::[0-9A-Fa-f:.]*)\]?/ *[0-9]")
_ONLY_PORT = re.compile(r"\*?:([0-9]+)")
_MAPPED_BITS = 96
_NOT_HOSTS = ("*", "public", "none", "private", "all", "any", "true", "false")


def parse_allowed(entry: object) -> HostRule:
    """Parse an entry of `network`: a host, wildcard, URL or range."""
    rule = _parse_range("network", entry) or parse_rule("network", entry)
    if rule.network and _is_wholly_reserved(rule.network):
        raise InvalidArgument(
            f"network: {str(rule)!r} would allow nothing, since a range never opens loopback, link-local or "
            "multicast addresses. Name each address, such as '127.0.0.1:8000'."
        )
    return rule


def parse_deny(deny: object) -> tuple[HostRule, ...]:
    """Check the user's `deny` argument."""
    entries = [] if deny is None else [deny] if isinstance(deny, str) else deny
    if not isinstance(entries, list | tuple | set | frozenset):
        raise InvalidArgument(f"deny must be a list of hosts, ranges and ports, not {deny!r:.80}.")
    return tuple(dict.fromkeys(map(_parse_denied, entries)))


def _parse_denied(entry: object) -> HostRule:
    word = str(entry).strip().lower() if isinstance(entry, str | int) else ""
    if port := _ONLY_PORT.fullmatch(word):
        return HostRule("*", _ports("deny", port[1]))
    if word.isdecimal() and len(word) <= 5:
        raise InvalidArgument(f"deny: to deny port {word} of every host, write '*:{word}'.")
    if word in _NOT_HOSTS or word.startswith("@"):
        raise InvalidArgument(
            f"deny: {entry!r:.80} is not a host. Give hosts, wildcards, ranges or ports, such as "
            "'example.com', '*.example.com', '10.0.0.0/8' or '*:25'. A box reaches only what network allows."
        )
    rule = _parse_range("deny", entry) or parse_rule("deny", entry)
    # A pasted URL with no port must not leave the host's other ports open.
    return HostRule(rule.host, rule.ports if rule.ports and len(rule.ports) == 1 else None)


def _parse_range(name: str, entry: object) -> HostRule | None:
    """Parse an entry such as `10.0.0.0/8:5432`. Returns None if it does not look like a range."""
    parts = _RANGE.fullmatch(entry.strip()) if isinstance(entry, str) else None
    if not parts or "@" in parts[1]:
        if isinstance(entry, str) and _STARTS_AS_RANGE.match(entry.strip()):
            # It would pass for one address with a path, and a deny list would then lack the rest.
            raise _not_a_range(name, entry)
        return None
    try:
        interface = ipaddress.ip_interface(f"{parts[1]}/{parts[2]}")
    except ValueError:
        interface = None
    if interface is None or "%" in parts[1]:
        raise _not_a_range(name, parts[0])
    network: Network = interface.network
    if interface.ip != network[0]:
        raise InvalidArgument(
            f"{name}: {parts[0]!r} is not the start of its range. Write '{network}' for the range, "
            f"or '{interface.ip}' for that one address."
        )
    if isinstance(network, ipaddress.IPv6Network) and network[0].ipv4_mapped:
        network = ipaddress.IPv4Network((network[0].ipv4_mapped, network.prefixlen - _MAPPED_BITS))
    rule = HostRule(str(network), _ports(name, parts[3]) if parts[3] else None)
    return dataclasses.replace(rule, host=str(network[0])) if network.num_addresses == 1 else rule


def _not_a_range(name: str, entry: str) -> InvalidArgument:
    return InvalidArgument(
        f"{name}: {entry[:100]!r} is not a range of addresses. Give one such as '10.0.0.0/8', "
        "'10.0.0.0/8:5432' or 'fd00::/8'."
    )


def _is_wholly_reserved(network: Network) -> bool:
    kinds = ("is_loopback", "is_link_local", "is_multicast")
    return any(getattr(network[0], kind) and getattr(network[-1], kind) for kind in kinds)


def _ports(name: str, digits: str) -> frozenset[int]:
    if len(digits) > 5 or not 0 < int(digits) < 65536:
        raise InvalidArgument(f"{name}: a port is between 1 and 65535, and {digits[:20]} is not.")
    return frozenset({int(digits)})
