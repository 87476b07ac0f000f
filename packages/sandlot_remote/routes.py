"""What the services share in checking a box's network routes."""

import ipaddress

USE_HOST_EGRESS = 'Pass options={"egress": "host"}, to send the box\'s traffic through this machine instead.'

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

# `is_global` judges a range by its two ends, and so misses these in the middle of one.
_PRIVATE = tuple(
    map(
        ipaddress.ip_network,
        ("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"),
    )
) + tuple(map(ipaddress.ip_network, ("::/8", "fc00::/6")))


def addresses_of(host: str) -> Network | None:
    """The host as a range, which may hold one address. None if it is a name."""
    try:
        return ipaddress.ip_network(host.strip("[]"))
    except ValueError:
        return None


def is_public(addresses: Network) -> bool:
    overlaps = any(each.version == addresses.version and each.overlaps(addresses) for each in _PRIVATE)
    return addresses.is_global and not overlaps
