"""Harbor's network policies, as sandlot's `network` and `deny`."""

import ipaddress
import socket

import psutil
from harbor.models.task.config import NetworkMode, NetworkPolicy

from sandlot import Unsupported

_LOOPBACK = ("127.0.0.0/8", "::1/128")
# The unspecified addresses, the link-local ones, and the metadata services that are outside those.
_SPECIAL = ("0.0.0.0/8", "::/128", "169.254.0.0/16", "fe80::/10", "100.100.100.200/32", "fd00:ec2::254/128")


def network_for(policy: NetworkPolicy, public: list[str]) -> list[str]:
    """Return the hosts that `policy` allows. Raises `Unsupported` if it lists this machine."""
    if policy.network_mode == NetworkMode.PUBLIC:
        return [] if public == ["none"] else public
    hosts = []
    for host in policy.allowed_hosts:
        # In a container these are its own, as they are in a box unless they are listed.
        if f".{host}".endswith(".localhost") or _is_within(host, _LOOPBACK):
            continue
        if _is_within(host, host_addresses()):
            raise Unsupported(
                f"allowed_hosts has {host}, which leads to this machine or to its cloud's metadata. A task "
                "may not ask for that. To let public phases reach it, list it in --ek public_network."
            )
        # The dot keeps a host that is called "public" from being read as the keyword.
        hosts.append(host if "." in host or ":" in host else f"{host}.")
    return hosts


def host_addresses() -> tuple[str, ...]:
    """Return the addresses of this machine's services, to which a name in an allowlist could lead."""
    found = (each for addresses in psutil.net_if_addrs().values() for each in addresses)
    own = {each.address.split("%")[0] for each in found if each.family in (socket.AF_INET, socket.AF_INET6)}
    return *_LOOPBACK, *_SPECIAL, *sorted(own)


def _is_within(host: str, ranges: tuple[str, ...]) -> bool:
    try:
        inner = ipaddress.ip_network(host)
    except ValueError:
        return False
    return any(inner[0] in outer and inner[-1] in outer for outer in map(ipaddress.ip_network, ranges))
