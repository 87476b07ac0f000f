"""The nftables rules that bring a box's outgoing connections, on any port, to one listening socket.

They use `tproxy`, which changes no packet and so needs no connection tracking. In nft's own notation:

    meta l4proto != tcp accept
    ip daddr != 127.0.0.0/8 DIVERT
    ip6 daddr != ::1 DIVERT
    meta priority OWN_PORTS_ONLY accept
    socket transparent 0 accept
    ip daddr ADDRESS tcp dport PORT DIVERT        (for each of the host's loopback ports)

where DIVERT is `tproxy to :LISTENER meta mark 0 meta mark set DIVERTED`.
"""

import socket
import struct
from collections.abc import Collection, Iterator

from ....guest.relay import OWN_PORTS_ONLY
from .netlink import APPEND, CREATE, attribute, message, nested
from .syn import DIVERTED

_SUBSYSTEM, _BATCH_BEGIN, _BATCH_END = 10, 16, 17
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE, _DELETE_RULE = 0, 3, 6, 8
_INET, _IPV4, _IPV6 = 1, 2, 10
_PREROUTING, _MANGLE_PRIORITY = 0, -150
_PRIORITY, _MARK, _FAMILY, _PROTOCOL = 2, 3, 15, 16
_IP_HEADER, _TCP_HEADER = 1, 2
_VERDICT, _REGISTER = 0, 1
_ACCEPT = 1
_NAME = b"sandlot\0"


def batch(listener: int, loopback: Collection[tuple[str, int | None]], *, own_first: bool) -> bytes:
    """The netlink messages that replace the rules, all at once.

    Args:
        listener: The port of the socket that takes the connections.
        loopback: The loopback addresses and ports to divert too.
        own_first: Whether a server in the box keeps such a port. That takes another kernel module.
    """
    table, chain = attribute(1, _NAME), attribute(2, _NAME)
    hook = nested(4, _number(1, _PREROUTING), _number(2, _MANGLE_PRIORITY))
    changes = [
        _change(_NEW_TABLE, CREATE, table),
        _change(_NEW_CHAIN, CREATE, table, attribute(3, _NAME), hook, attribute(7, b"filter\0")),
        _change(_DELETE_RULE, 0, table, chain),
        *(
            _change(_NEW_RULE, CREATE | APPEND, table, chain, nested(4, rule))
            for rule in _rules(listener, loopback, own_first)
        ),
    ]
    subsystem = struct.pack("!BBH", 0, 0, _SUBSYSTEM)
    return b"".join([message(_BATCH_BEGIN, 0, subsystem), *changes, message(_BATCH_END, 0, subsystem)])


def _rules(listener: int, loopback: Collection[tuple[str, int | None]], own_first: bool) -> Iterator[bytes]:
    accept = _expression("immediate", _number(1, _VERDICT), nested(2, nested(2, _number(1, _ACCEPT))))
    divert = (
        _load(listener.to_bytes(2))
        + _expression("tproxy", _number(1, 0), _number(3, _REGISTER))
        + _meta(_MARK)
        + _compare(bytes(4))
        + _load(struct.pack("=I", DIVERTED))
        + _expression("meta", _number(2, _MARK), _number(3, _REGISTER))
    )
    yield _meta(_PROTOCOL) + _compare(bytes([socket.IPPROTO_TCP]), equal=False) + accept
    yield _destination(bytes([127]), equal=False) + divert
    yield _destination((1).to_bytes(16), equal=False) + divert
    if loopback:
        yield _meta(_PRIORITY) + _compare(struct.pack("=I", OWN_PORTS_ONLY)) + accept
    if loopback and own_first:
        yield _expression("socket", _number(1, 0), _number(2, _REGISTER)) + _compare(bytes(1)) + accept
    for address, port in loopback:
        match = _destination(socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address))
        if port is not None:
            match += _payload(_TCP_HEADER, 2, 2) + _compare(port.to_bytes(2))
        yield match + divert


def _destination(prefix: bytes, *, equal: bool = True) -> bytes:
    """Match on a whole IPv6 address, or on the first bytes of an IPv4 one."""
    family, offset = (_IPV6, 24) if len(prefix) == 16 else (_IPV4, 16)
    in_family = _meta(_FAMILY) + _compare(bytes([family]))
    return in_family + _payload(_IP_HEADER, offset, len(prefix)) + _compare(prefix, equal=equal)


def _meta(key: int) -> bytes:
    return _expression("meta", _number(1, _REGISTER), _number(2, key))


def _payload(header: int, offset: int, size: int) -> bytes:
    return _expression(
        "payload", _number(1, _REGISTER), _number(2, header), _number(3, offset), _number(4, size)
    )


def _load(value: bytes) -> bytes:
    return _expression("immediate", _number(1, _REGISTER), nested(2, attribute(1, value)))


def _compare(value: bytes, *, equal: bool = True) -> bytes:
    return _expression("cmp", _number(1, _REGISTER), _number(2, not equal), nested(3, attribute(1, value)))


def _expression(name: str, *attributes: bytes) -> bytes:
    """One step of a rule. The attributes' numbers are those in linux/netfilter/nf_tables.h."""
    return nested(1, attribute(1, name.encode() + b"\0"), nested(2, *attributes))


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("!i", value))


def _change(kind: int, flags: int, *attributes: bytes) -> bytes:
    return message(_SUBSYSTEM << 8 | kind, flags, struct.pack("!BBH", _INET, 0, 0), *attributes)
