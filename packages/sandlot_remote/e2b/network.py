"""A box's policy and secrets, as E2B's firewall and header rules."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Self

import e2b

from sandlot import InvalidArgument, Unsupported
from sandlot.providers import Credential, Route, Spec

from ..routes import USE_HOST_EGRESS, addresses_of, is_public

LABEL = "sandlot-network"
NAME_SERVER = "8.8.8.8"

# A rule is for one exact value of one header, and only a request that has just that gets the secret.
_HEADERS = {"Authorization": "Bearer {}", "X-Api-Key": "{}", "Api-Key": "{}", "X-Goog-Api-Key": "{}"}
# E2B dials the name in a request, so any address will do. This one is reserved for examples.
_ANY_ADDRESS = "198.51.100.1"


@dataclass(frozen=True, kw_only=True)
class Network:
    """A box's policy, without secrets' values. It is a label, so that any machine can roll the box back."""

    hosts: list[str] = field(default_factory=list)
    secrets: dict[str, list[str]] = field(default_factory=dict)
    """Each one's name, and its hosts."""
    dns: bool = False
    public: bool = False
    deny: list[str] = field(default_factory=list)

    @classmethod
    def plan(cls, spec: Spec) -> Self:
        """Raises for a policy that E2B can't enforce."""
        dns, public = _flag(spec, "dns"), _flag(spec, "public")
        everywhere = any(route.host == "*" for route in spec.egress.routes)
        for route in spec.egress.routes:
            _check_route(route, everywhere=everywhere, dns=dns)
        secrets: dict[str, list[str]] = {}
        for credential in spec.egress.credentials:
            _check_credential(credential, secrets)
            secrets[credential.name] = list(dict.fromkeys(route.host for route in credential.routes))
        hosts = ["*"] if everywhere else list(dict.fromkeys(route.host for route in spec.egress.routes))
        deny = [_denied(route, everywhere=everywhere) for route in spec.egress.deny]
        return cls(hosts=hosts, secrets=secrets, dns=dns, public=public, deny=deny)

    @classmethod
    def from_labels(cls, labels: Mapping[str, str]) -> Self:
        stored = json.loads(labels.get(LABEL, "{}"))
        if stored.pop("format", None) != 1:
            raise Unsupported("That box was made by another version of sandlot. Attach with that one.")
        return cls(**stored)

    @property
    def label(self) -> dict[str, str]:
        stored = {name: value for name, value in asdict(self).items() if value or name != "deny"}
        return {LABEL: json.dumps({"format": 1, **stored}, separators=(",", ":"))}

    @property
    def names(self) -> list[str]:
        return [host for host in self.hosts if host != "*" and addresses_of(host) is None]

    @property
    def shown(self) -> str | tuple[str, ...]:
        if self.hosts == ["*"]:
            return "public"
        return (*self.hosts, *([NAME_SERVER] if self.dns and self.names else [])) or "none"

    def options(self, placeholders: Mapping[str, str]) -> e2b.SandboxNetworkOpts:
        # Unless it is told otherwise, E2B puts every port of a sandbox on the Internet.
        options: e2b.SandboxNetworkOpts = {"allow_public_traffic": self.public}
        if self.public:
            # The relay to the proxy on the host listens there.
            options["expose_localhost_ports"] = False
        if self.hosts != ["*"]:
            options |= {"allow_out": self.hosts, "deny_out": [e2b.ALL_TRAFFIC]}
        elif self.deny:
            options["deny_out"] = self.deny
        if self.names:
            options["dns_servers"] = [NAME_SERVER] if self.dns else []
        if self.secrets:
            options["rules"] = {
                host: [
                    {"transform": {"headers": {k: v.format(placeholders[name]) for k, v in _HEADERS.items()}}}
                ]
                for name, hosts in self.secrets.items()
                for host in hosts
            }
        return options

    @property
    def hosts_script(self) -> str:
        """A script that puts the names in /etc/hosts, and drops those that a snapshot brought along."""
        lines = "".join(f"{_ANY_ADDRESS} {name} # sandlot\n" for name in self.names if not self.dns)
        # Written in place, since the file may be a mount. A host name has no character that a shell reads.
        return f"""kept=$(grep -v '# sandlot$' /etc/hosts); printf '%s\\n%s' "$kept" '{lines}' > /etc/hosts"""


def _flag(spec: Spec, name: str) -> bool:
    value = spec.options.get(name, False)
    if not isinstance(value, bool):
        raise InvalidArgument(f"options[{name!r}] must be True or False, not {value!r:.80}.")
    return value


def _check_route(route: Route, *, everywhere: bool, dns: bool) -> None:
    address = addresses_of(route.host)
    if route.host.rpartition(".")[2] == "localhost" or (address and not is_public(address)):
        raise Unsupported(f"network: a box at E2B can't reach the private {route.shown}. {USE_HOST_EGRESS}")
    if everywhere:
        return
    if route.ports and (address or route.ports != {80, 443}):
        raise Unsupported(
            f"network: E2B can't limit {route.host} to a port. A name opens 80 and 443, and an address all. "
            + USE_HOST_EGRESS
        )
    if route.host.startswith("*") and not dns:
        raise Unsupported(
            f"network: on E2B, {route.host} needs a name server, through which data can leave the box. "
            f'Accept that with options={{"dns": True}}, or list the names. {USE_HOST_EGRESS}'
        )


def _denied(route: Route, *, everywhere: bool) -> str:
    # At E2B, whatever is listed as allowed wins over what is denied.
    if not everywhere or route.ports or not addresses_of(route.host):
        raise Unsupported(
            f"deny: E2B can't deny {route.shown} here. It denies only addresses and ranges, on all ports, "
            f'and only with network="public". {USE_HOST_EGRESS}'
        )
    return route.host


def _check_credential(credential: Credential, others: Mapping[str, list[str]]) -> None:
    name = credential.name
    for route in credential.routes:
        if addresses_of(route.host) or (route.ports and route.ports != {80, 443}):
            raise Unsupported(
                f"E2B only sends {name} to a name's port 443, not {route.shown}. {USE_HOST_EGRESS}"
            )
        if clashing := [other for other, hosts in others.items() if route.host in hosts]:
            raise Unsupported(
                f"E2B can't send both {clashing[0]} and {name} to {route.host}. {USE_HOST_EGRESS}"
            )
