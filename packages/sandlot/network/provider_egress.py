"""A box whose provider has a network policy of its own. The host's proxy carries only what is granted."""

import dataclasses
from collections.abc import Callable

from ..boxes.interface import Box
from ..model.egress import Credential, Egress, Route
from .egress import Gate
from .hosts import PUBLIC, HostRule, parse_rule
from .policy import Policy
from .resolve import Grant


def hand_over(grant: Grant) -> tuple[Egress, Grant]:
    """What the provider must enforce, and the settings for package clients that are left for the gate."""
    credentials = tuple(
        Credential(
            name=held.secret.name,
            placeholder=held.placeholder,
            value=held.secret._value.decode(errors="surrogateescape"),
            routes=tuple(map(_route, held.secret._rules)),
            restricted=bool(held.secret.paths or held.secret.methods or held.secret.exclusive),
        )
        for held in grant.secrets
    )
    routes = [*map(_route, grant.rules), *(route for each in credentials for route in each.routes)]
    names = {each.name for each in credentials}
    rest = Grant(env={k: v for k, v in grant.env.items() if k not in names}, files=grant.files)
    return Egress(routes=tuple(dict.fromkeys(routes)), credentials=credentials), rest


class GateBeside(Gate):
    def __init__(self, box: Box, event: Callable[..., None]) -> None:
        network = box.info.network
        self._direct = (network,) if isinstance(network, str) else network
        super().__init__(box, event)

    def describe(self) -> tuple[str | tuple[str, ...], dict[str, str]]:
        hosts, secrets = super().describe()
        both = tuple(dict.fromkeys([*self._direct, *([hosts] if isinstance(hosts, str) else hosts)]))
        return "public" if both == ("public",) else both, {**self.box.info.secrets, **secrets}

    def _apply(self) -> None:
        super()._apply()
        granted = self._all_rules()
        if not granted:
            self.env = {name: value for grant in self._grants for name, value in grant.env.items()}
            return
        # A variable can name the hosts that go round the proxy, but can't say "all the others".
        direct = [_rule(entry) for entry in self._direct if entry != "unknown"]
        self.policy = Policy([*self.policy.rules, *direct], self.policy.secrets)
        held = [rule for each in self.policy.secrets for rule in each.secret._rules]
        around = [
            rule.host.removeprefix("*")
            for rule in direct
            if rule.host != "*"
            and not any(other.host.endswith(rule.host.removeprefix("*")) for other in held)
        ]
        for name in ("NO_PROXY", "no_proxy"):
            self.env[name] = ",".join(filter(None, [self.env[name], *around]))


def _rule(entry: str) -> HostRule:
    # What the box reaches from a service's network must not open the host's private one to it.
    return (
        PUBLIC if entry == "public" else dataclasses.replace(parse_rule("network", entry), public_only=True)
    )


def _route(rule: HostRule) -> Route:
    return Route(host=rule.host, ports=rule.ports, shown=str(rule))
