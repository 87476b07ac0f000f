"""Parses and matches host names and addresses, as people type them and as clients send them."""

import functools
import ipaddress
import re
import socket
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.errors import InvalidArgument

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_NAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_NUMERIC = re.compile(r"(?:0x[0-9a-f]*|\d+)(?:\.(?:0x[0-9a-f]*|\d+)){0,3}")
_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([^\[\]:]+))(?::([0-9]{1,5}))?")
_URL = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*)://)?(?:[^/?#]*@)?([^/?#]*)(.*)", re.DOTALL)
WEB_PORTS = frozenset({80, 443})
# All of these are one host.
_LOOPBACK_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_LOOPBACKS = (ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1"))
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_V6 = ipaddress.ip_network("2000::/3")
# Python calls these global, or did in some versions. The last is Azure's host agent.
_NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")))
# IPv6 addresses that end in an IPv4 address: NAT64 (well-known and local), translated, and compatible.
_ENDS_IN_V4 = (_NAT64, *map(ipaddress.ip_network, ("64:ff9b:1::/48", "::ffff:0:0:0/96", "::/96")))
# "This host", and the metadata services that are not link-local: Alibaba, Oracle, Azure, AWS and Google.
_RESERVED = tuple(
    map(
        ipaddress.ip_network,
        ("0.0.0.0/8", "100.100.100.200", "192.0.0.192", "168.63.129.16", "fd00:ec2::/32", "fd20:ce::254"),
    )
)


class Target(NamedTuple):
    """The host and port that a connection goes to."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{_bracketed(self.host)}:{self.port}"

    @property
    def short(self) -> str:
        """As a user would list it."""
        return _bracketed(self.host) if self.port in WEB_PORTS else str(self)


@dataclass(frozen=True)
class HostRule:
    """One entry in a list of hosts."""

    host: str
    """A name, an address or a range; `*.` and a name for all below it; or `*` for every public host."""
    ports: frozenset[int] | None = None
    plain: bool = False
    """It was written with `http://`, which lets a secret go there without TLS."""
    proxy: str | None = field(default=None, repr=False)
    """The upstream proxy that a package client uses for it."""

    public_only: bool = False
    """It names a host, but was cut out of a wildcard, and has no more rights than that."""
    pinned: tuple[str, ...] = ()
    """Private addresses to which it may lead even so, since the owner was shown each and agreed."""
    ranges: tuple["HostRule", ...] = ()
    """In a rule that a policy chose for a target: the allowed ranges, to which it may lead as well."""
    deny: tuple["HostRule", ...] = ()
    """In a rule that a policy chose for a target: the denied addresses, to which it must not lead."""

    @property
    def exact(self) -> bool:
        """Whether it may lead to any address that is not denied, the host's own included."""
        return not self.host.startswith("*") and "/" not in self.host and not self.public_only

    @property
    def checks_address(self) -> bool:
        """Whether some addresses are closed to it, so that an upstream proxy must not do the look-up."""
        return not self.exact or bool(self.deny)

    @property
    def network(self) -> Network | None:
        """The range, if it is one."""
        return _network_of(self.host) if "/" in self.host else None

    @property
    def addresses(self) -> Network | None:
        """The range, or the one address. None for a name."""
        return _network_of("127.0.0.1" if self.host in _LOOPBACK_NAMES else self.host)

    def allows_as_much_as(self, other: "HostRule") -> bool:
        """Whether it may lead to every address that `other` may. Both were chosen for one target."""
        return self.exact or (
            not other.exact and {*self.ranges, *self.pinned} >= {*other.ranges, *other.pinned}
        )

    def includes(self, address: Address) -> bool:
        """Whether it is a range or an address to which a connection to `address` leads, in any spelling."""
        addresses, meanings = self.addresses, _meanings(address)
        if addresses is None:
            return False
        if addresses.is_loopback and any(each in _LOOPBACKS for each in meanings):
            meanings += _LOOPBACKS
        return any(each in addresses for each in meanings)

    def matches(self, target: Target) -> bool:
        if self.ports is not None and target.port not in self.ports:
            return False
        if network := self.network:
            # Never a name: to look one up would let the box send data in DNS queries.
            address = address_of(target.host)
            return address is not None and address in network
        if not self.host.startswith("*"):
            return target.host == self.host
        return self.host == "*" or (target.host.endswith(self.host[1:]) and address_of(target.host) is None)

    def __str__(self) -> str:
        if self.host == "*" and not self.ports:
            return "public"
        port = f":{min(self.ports)}" if self.ports and self.ports != WEB_PORTS else ""
        return (self.host if self.network else _bracketed(self.host)) + port


PUBLIC = HostRule("*")


def parse_rule(name: str, given: object) -> HostRule:
    """Parse a host, wildcard or URL. `name` is the argument that it came from, for error messages."""
    if not isinstance(given, str):
        raise InvalidArgument(f"{name} must hold strings, but has a {type(given).__name__}.")
    parts = _URL.fullmatch(given.strip())
    assert parts is not None
    scheme, authority, rest = (parts[1] or "").lower(), parts[2], parts[3]
    wildcard = authority.startswith("*.")
    bare = authority.removeprefix("*.")
    try:
        if re.fullmatch(r"/\d+", rest) and not scheme:
            raise ValueError("a range of addresses can only go in network or deny")
        host, port = split_authority(f"[{bare}]" if bare.count(":") > 1 and "[" not in bare else bare)
        if wildcard and address_of(host):
            raise ValueError("a wildcard needs a name")
    except ValueError as error:
        # Without the user and the path: a pasted URL may have a password or a token in it.
        raise InvalidArgument(
            f"{name}: {authority[:100]!r} is not a host: {error}. Give one such as 'api.example.com', "
            "'*.example.com' or '127.0.0.1:8000'."
        ) from None
    ports = frozenset({port}) if port else WEB_PORTS if scheme in ("http", "https", "ws", "wss") else None
    return HostRule(f"*.{host}" if wildcard else host, ports, plain=scheme == "http")


def split_authority(authority: str) -> tuple[str, int | None]:
    """A host in its one canonical spelling, and the port if there is one. Raises ValueError."""
    match = _AUTHORITY.fullmatch(authority)
    if not match:
        raise ValueError("it should be a name or an address, with or without a port")
    port = int(match[3]) if match[3] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError("a port is between 1 and 65535")
    if match[1]:
        address = ipaddress.IPv6Address(match[1])
        return str(address.ipv4_mapped or address), port
    return _canonical_name(match[2]), port


def _canonical_name(name: str) -> str:
    if not name.isascii():
        import idna

        name = idna.encode(name, uts46=True).decode()
    name = name.lower().removesuffix(".")
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError("it has characters that a name can't" + (", such as '*' here" * ("*" in name)))
    if _NUMERIC.fullmatch(name):
        # The resolver would take 127.1 and 0x7f000001 for addresses, so the policy must too.
        try:
            return socket.inet_ntoa(socket.inet_aton(name))
        except OSError:
            raise ValueError("it is neither a name nor an address") from None
    return name


def address_of(host: str) -> Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = address_of(host)
    return address.is_loopback if address else host == "localhost" or host.endswith(".localhost")


def is_public(address: Address) -> bool:
    """Whether an address is on the open internet, and so is not loopback, private, link-local or such."""
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return is_public(ipaddress.IPv4Address(int(address) & 0xFFFFFFFF))
        if inner := address.ipv4_mapped:
            return is_public(inner)
        # 6to4 and Teredo carry an IPv4 address, and are obsolete.
        return address in _GLOBAL_V6 and address.is_global and not address.sixtofour and not address.teredo
    return address.is_global and not address.is_multicast and not any(address in net for net in _NOT_PUBLIC)


def is_reserved(address: Address) -> bool:
    """Whether no range opens an address: it is loopback, link-local, multicast or a metadata service's."""
    return any(
        each.is_loopback or each.is_link_local or each.is_multicast or any(each in net for net in _RESERVED)
        for each in _meanings(address)
    )


def _meanings(address: Address) -> list[Address]:
    """An address, and the others at which a connection to it may arrive."""
    if isinstance(address, ipaddress.IPv4Address):
        return [address, ipaddress.IPv4Address("127.0.0.1")] if address.is_unspecified else [address]
    if address.ipv4_mapped:
        return _meanings(address.ipv4_mapped)
    if address.is_unspecified or address.is_loopback:
        return [address, ipaddress.IPv6Address("::1")]
    if any(address in net for net in _ENDS_IN_V4):
        return [address, ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)]
    return [address, *filter(None, [address.sixtofour, *(address.teredo or ())])]


@functools.lru_cache(maxsize=4096)
def _network_of(host: str) -> Network | None:
    try:
        return ipaddress.ip_network(host)
    except ValueError:
        return None


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
