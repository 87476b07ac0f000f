"""The made-up addresses that stand for host names in a box."""

import hashlib
import itertools
from ipaddress import IPv4Address, IPv4Network

RESERVED = IPv4Network("240.0.0.0/5")
"""No real host has one of these."""
LOOPBACK = IPv4Network("127.128.0.0/9")
"""For a box that can route only to loopback."""
MAX_NAMES = 4096


class NameTable:
    """Gives names their addresses, and remembers the latest `MAX_NAMES` of them.

    An address is a hash of its name. So one that a box has saved keeps its meaning in a fork, after a
    restart, and after the name has been forgotten and looked up again.
    """

    def __init__(self, network: IPv4Network) -> None:
        self.network = network
        self._names: dict[str, str] = {}

    def address_for(self, name: str) -> str:
        candidates = (self._hash(name, attempt) for attempt in itertools.count())
        address = next(each for each in candidates if self._names.get(each, name) == name)
        self._names.pop(address, None)
        self._names[address] = name
        if len(self._names) > MAX_NAMES:
            del self._names[next(iter(self._names))]
        return address

    def name_at(self, address: str, listed: list[str]) -> str | None:
        """The name that has `address`. Those in `listed` are known even if nobody has looked them up."""
        return self._names.get(address) or next((n for n in listed if self._hash(n, 0) == address), None)

    def _hash(self, name: str, attempt: int) -> str:
        number = int.from_bytes(hashlib.sha256(f"{attempt} {name}".encode()).digest()[:8])
        # Neither the network's first address nor its last, which is for broadcasts.
        return str(
            IPv4Address(int(self.network.network_address) + 1 + number % (self.network.num_addresses - 2))
        )
