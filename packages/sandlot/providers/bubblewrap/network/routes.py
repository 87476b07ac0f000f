"""The routes that send a box's TCP, whatever its destination, to its own loopback device.

Other protocols get no route, so UDP and ICMP fail at once with "Network is unreachable".
"""

import functools
import socket
import struct

from .netlink import CREATE, attribute, message

_NEW_ROUTE, _NEW_RULE = 24, 32
_TABLE = 100
_LOOPBACK_DEVICE = 1
_STATIC, _LINK_SCOPE = 4, 253
_UNICAST, _LOCAL = 1, 2
_DEVICE, _PREFERRED_SOURCE = 4, 7
_RULE_PROTOCOL, _TO_TABLE = 22, 1
# Both a route and a rule begin with eight bytes and some flags.
_HEADER = struct.Struct("=8BI")


@functools.cache
def for_tcp(family: int) -> bytes:
    """The netlink messages that add the route for one family of addresses."""
    attributes = [attribute(_DEVICE, struct.pack("=I", _LOOPBACK_DEVICE))]
    if family == socket.AF_INET:
        # Since the destination is not a local address, the kernel doesn't answer for it, even with a reset.
        kind = _UNICAST
        attributes.append(attribute(_PREFERRED_SOURCE, socket.inet_aton("127.0.0.1")))
    else:
        # IPv6 turns any other route through loopback into "unreachable".
        kind = _LOCAL
    route = _HEADER.pack(family, 0, 0, 0, _TABLE, _STATIC, _LINK_SCOPE, kind, 0)
    rule = _HEADER.pack(family, 0, 0, 0, _TABLE, 0, 0, _TO_TABLE, 0)
    only_tcp = attribute(_RULE_PROTOCOL, bytes([socket.IPPROTO_TCP]))
    return message(_NEW_ROUTE, CREATE, route, *attributes) + message(_NEW_RULE, CREATE, rule, only_tcp)
