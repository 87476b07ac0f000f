"""Parses and matches host names and addresses, as people type them and as clients send them."""

import ipaddress
import re
import socket
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.errors import InvalidArgument

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_NAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_NUMERIC = re.compile(r"(?:0x[0-9a-f]*|\d+)(?:\.(?:0x[0-9a-f]*|\d+)){0,3}")
_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([^\[\]:]+))(?::([0-9]{1,5}))?")
_URL = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*)://)?(?:[^/?#]*@)?([^/?#]*)(.*)", re.DOTALL)
_WEB_PORTS = frozenset({80, 443})
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_V6 = ipaddress.ip_network("2000::/3")
# Python calls these global, or did in some versions. The last is Azure's host agent.
_NOT_PUBLIC = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")))


class Target(NamedTuple):
    """The host and port that a connection goes to."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{_bracketed(self.host)}:{self.port}"

    @property
    def short(self) -> str:
        """As a user would list it."""
        return _bracketed(self.host) if self.port in _WEB_PORTS else str(self)


@dataclass(frozen=True)
class HostRule:
    """One entry in a list of hosts."""

    host: str
    """A name or an address; `*.` and a name for all below it; or `*` for every public host."""
    ports: frozenset[int] | None = None
    plain: bool = False
    """It was written with `http://`, which lets a secret go there without TLS."""
    proxy: str | None = field(default=None, repr=False)
    """The upstream proxy that a package client uses for it."""

    public_only: bool = False
    """It names a host, but was cut out of a wildcard, and has no more rights than that."""

    @property
    def exact(self) -> bool:
        """Whether it may lead to a private address."""
        return not self.host.startswith("*") and not self.public_only

    def matches(self, target: Target) -> bool:
        if self.ports is not None and target.port not in self.ports:
            return False
        if not self.host.startswith("*"):
            return target.host == self.host
        return self.host == "*" or (target.host.endswith(self.host[1:]) and address_of(target.host) is None)

    def __str__(self) -> str:
        if self.host == "*":
            return "public"
        port = f":{min(self.ports)}" if self.ports and self.ports != _WEB_PORTS else ""
        return _bracketed(self.host) + port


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
            raise ValueError("ranges of addresses are not supported")
        host, port = split_authority(f"[{bare}]" if bare.count(":") > 1 and "[" not in bare else bare)
        if wildcard and address_of(host):
            raise ValueError("a wildcard needs a name")
    except ValueError as error:
        # Without the user and the path: a pasted URL may have a password or a token in it.
        raise InvalidArgument(
            f"{name}: {authority[:100]!r} is not a host: {error}. Give one such as 'api.example.com', "
            "'*.example.com' or '127.0.0.1:8000'."
        ) from None
    ports = frozenset({port}) if port else _WEB_PORTS if scheme in ("http", "https", "ws", "wss") else None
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


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
