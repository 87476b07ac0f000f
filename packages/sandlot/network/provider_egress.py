"""Network access for a box whose provider enforces a policy itself, such as a hosted service.

The provider enforces what the box was created with. The proxy on the host carries only later grants.
"""

import dataclasses
from collections.abc import Callable

from ..base.errors import Unsupported
from ..boxes.interface import Box
from ..model.egress import Credential, Egress, Route, summarize_hosts
from .access import ResolvedAccess
from .egress import EgressController
from .hosts import PUBLIC, HostRule, parse_rule
from .ranges import parse_allowed, parse_deny


def split(access: ResolvedAccess) -> tuple[Egress, ResolvedAccess]:
    """Divide `access` into what the provider must enforce, and what is left for the proxy on the host."""
    credentials = tuple(
        Credential(
            name=held.secret.name,
            placeholder=held.placeholder,
            value=held.secret._value.decode(errors="surrogateescape"),
            routes=tuple(map(_route, held.secret._rules)),
            restricted=bool(held.secret.paths or held.secret.methods or held.secret.exclusive),
        )
        for held in access.secrets
    )
    routes = [*map(_route, access.rules), *(route for each in credentials for route in each.routes)]
    # A closed network leaves the provider nothing to deny.
    deny = tuple(map(_route, access.deny)) if routes else ()
    egress = Egress(routes=tuple(dict.fromkeys(routes)), credentials=credentials, deny=deny)
    names = {each.name for each in credentials}
    env = {name: value for name, value in access.env.items() if name not in names}
    return egress, ResolvedAccess(
        env=env, files=access.files, placed=access.placed, provider_routes=egress.routes, deny=access.deny
    )


def enforced_by_service(provider: str) -> Unsupported:
    """The error for a lasting change of policy, which processes that are running there would never see."""
    return Unsupported(
        f"This {provider} box has a network of its own, whose policy sandlot can't change. box.grant opens "
        'hosts to new commands. A hosted box can be widened if it is made with options={"egress": "host"}.'
    )


def controller_for(box: Box, event: Callable[..., None]) -> EgressController:
    """The controller that suits `box`, which may or may not have a network of its own."""
    return (EgressController if box.info.network == "none" else ProviderEgress)(box, event)


class ProviderEgress(EgressController):
    """Controls a box that has a network of its own. Programs use the proxy only while a grant lasts."""

    def describe(self) -> tuple[str | tuple[str, ...], dict[str, str]]:
        hosts = [*self._listed_hosts(), *map(str, self.all_rules())]
        return summarize_hosts(hosts), {**self.box.info.secrets, **super().describe()[1]}

    def _listed_hosts(self) -> tuple[str, ...]:
        network = self.box.info.network
        return (network,) if isinstance(network, str) else network

    def _provider_rules(self) -> list[HostRule]:
        """What the box reaches without the proxy."""
        routes = [route for access in self._grants for route in access.provider_routes]
        if routes:
            rules = [HostRule(route.host, route.ports) for route in routes]
        else:
            # A box from another machine has only its list. A bare host there may have been given as a URL.
            hosts = [host for host in self._listed_hosts() if host != "unknown"]
            rules = list(map(_parse_listed, hosts))
        # What the box reaches from a service's network must not open the host's private one to it.
        return [dataclasses.replace(rule, public_only=True) for rule in rules]

    def _update_policy(self) -> None:
        super()._update_policy()
        if not self.all_rules():
            self.env = {name: value for access in self._grants for name, value in access.env.items()}
            return
        # NO_PROXY can name hosts, but can't say "all the others", so the proxy must allow them too.
        direct = self._provider_rules()
        deny = self.policy.deny or parse_deny(self.box.info.deny)
        self.policy = dataclasses.replace(self.policy, rules=[*self.policy.rules, *direct], deny=deny)
        secret_hosts = [rule.host for held in self.policy.secrets for rule in held.secret._rules]
        suffixes = dict.fromkeys(rule.host.removeprefix("*") for rule in direct if rule.host != "*")
        bypass = [suffix for suffix in suffixes if not any(host.endswith(suffix) for host in secret_hosts)]
        for name in ("NO_PROXY", "no_proxy"):
            self.env[name] = ",".join(filter(None, [self.env[name], *bypass]))


def _parse_listed(host: str) -> HostRule:
    if host == "public":
        return PUBLIC
    return parse_allowed(host) if "/" in host else parse_rule("host", f"https://{host}")


def _route(rule: HostRule) -> Route:
    return Route(host=rule.host, ports=rule.ports, shown=str(rule))
