"""A network policy and secrets, as a provider that enforces them itself gets them."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Route:
    """A host that a box may reach, and on which ports."""

    host: str
    """A name, an address or a range such as `8.8.8.0/24`; `*.` and a name for all below it; or `*` for
    every public host."""
    ports: frozenset[int] | None
    """None is any. A pasted URL gives 80 and 443."""
    shown: str
    """As `box.info.network` lists it."""


@dataclass(frozen=True, kw_only=True)
class Credential:
    """A secret. The box gets the variable `name`, with this placeholder or with one of the service's."""

    name: str
    placeholder: str
    value: str = field(repr=False)
    routes: tuple[Route, ...]
    restricted: bool
    """It has `paths`, `methods` or `exclusive`, which a service must refuse unless it can enforce them."""


@dataclass(frozen=True, kw_only=True)
class Egress:
    """A box's whole network policy, for a provider to enforce."""

    routes: tuple[Route, ...] = ()
    """All that the box may reach, the credentials' routes included. With none, its network is closed."""
    credentials: tuple[Credential, ...] = ()
    deny: tuple[Route, ...] = ()
    """What it must not reach, whatever `routes` has. Only a provider with `own_deny` is given any."""

    @property
    def shown(self) -> str | tuple[str, ...]:
        """For `Info.network`."""
        return summarize_hosts(route.shown for route in self.routes)


def summarize_hosts(hosts: Iterable[str]) -> str | tuple[str, ...]:
    """The value of `Info.network` for a box that can reach `hosts`."""
    unique = tuple(dict.fromkeys(hosts))
    return "public" if unique == ("public",) else unique or "none"
