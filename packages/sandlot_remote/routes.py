"""What the services share in checking a box's network routes."""

import ipaddress

USE_HOST_EGRESS = 'Pass options={"egress": "host"}, to send the box\'s traffic through this machine instead.'


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The host as an IP address. None if it is a name."""
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
