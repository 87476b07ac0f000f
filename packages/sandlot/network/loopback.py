"""Which loopback names and ports mean the host's, and which the box's own."""

from collections.abc import Iterable

from .hosts import HostRule, Target, address_of, is_loopback
from .policy import Policy

HOST_NAMES = ("host.docker.internal", "host.containers.internal")
"""What Docker and Podman call the host. In a box they mean its loopback, under the same rules."""
LOCALHOST = ("localhost", "127.0.0.1", "::1")
SPELLINGS = (*LOCALHOST, *HOST_NAMES)
_ANY_ADDRESS = ("0.0.0.0", "::")


def is_same(policy: Policy, one: Target, other: Target) -> bool:
    """Whether two targets differ at most in how they spell localhost."""
    return one == other or (
        one.port == other.port and all(as_listed(policy, each).host in LOCALHOST for each in (one, other))
    )


def is_listed(policy: Policy, target: Target) -> bool:
    """Whether the policy names this very host, and does not just cover it with a wildcard."""
    rules = [policy.tunnel_rule(target), *(held.rule_for(target) for held in policy.secrets_for(target))]
    return any(rule and rule.exact for rule in rules)


def as_listed(policy: Policy, target: Target) -> Target:
    """`target`, with localhost spelled as the policy has it for that port."""
    if target.host not in SPELLINGS or policy.denies(target):
        return target
    # Where sandlot itself runs in a container, Docker's name is a real host, which the user may list.
    if target.host in HOST_NAMES and is_listed(policy, target):
        return target
    spellings = [Target(host, target.port) for host in (target.host, *LOCALHOST) if host in LOCALHOST]
    listed = [each for each in spellings if is_listed(policy, each)]
    # A secret's spelling comes first, or another would be a way around its masking.
    return next((each for each in listed if policy.secrets_for(each)), listed[0] if listed else target)


def is_in_box(policy: Policy, target: Target, hostname: str | None) -> bool:
    """Whether `target` is the box itself. Loopback is, unless the policy names that host and port."""
    own = is_loopback(target.host) or target.host in (*_ANY_ADDRESS, hostname)
    return own and not is_listed(policy, target)


def check_host_name(policy: Policy, target: Target) -> None:
    """Refuse Docker's name for the host, unless `as_listed` has found that port."""
    if target.host in HOST_NAMES and not is_listed(policy, target):
        raise policy.refusal(target if policy.denies(target) else Target("localhost", target.port))


def host_ports(rules: Iterable[HostRule]) -> frozenset[tuple[str, int | None]]:
    """The addresses and ports in a box that `rules` lead to the host's loopback."""
    found: set[tuple[str, int | None]] = set()
    for rule in rules:
        if rule.exact and (rule.host in LOCALHOST or (is_loopback(rule.host) and address_of(rule.host))):
            addresses = LOCALHOST[1:] if rule.host in LOCALHOST else [rule.host]
            found |= {(address, port) for address in addresses for port in rule.ports or [None]}
    return frozenset(found)


def no_proxy(rules: Iterable[HostRule], hostname: str | None, *, routed: bool) -> str:
    """The box's own names, less those that need the proxy. `routed` says that `host_ports` work without."""
    named = {rule.host for rule in rules if rule.exact}
    if not routed and not named.isdisjoint(LOCALHOST):
        named.update(LOCALHOST)
    # To most clients, "localhost" also means every name below it.
    if any(host.endswith(".localhost") for host in named):
        named.add("localhost")
    return ",".join(name for name in (*LOCALHOST, "0.0.0.0", hostname) if name and name not in named)
