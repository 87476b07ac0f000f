"""A box's network policy and secrets, as a Modal outbound policy. What that can't express is refused."""

import re
from collections.abc import Mapping
from typing import Any

import modal

from sandlot import InvalidArgument, Unsupported
from sandlot.providers import Credential, Egress, Route

from ..routes import USE_HOST_EGRESS, addresses_of, is_public

_TLS_PORT = 443
_HEADER = re.compile(r"([A-Za-z0-9-]+): *([ -~]*\{\}[ -~]*)")
_DEFAULT_HEADER = "Authorization: Bearer {}"
_OTHER_HEADERS = {"ANTHROPIC_API_KEY": "x-api-key: {}"}


def policy_arguments(egress: Egress, headers: object, *, has_ports: bool) -> dict[str, Any]:
    """The network's part of the arguments of `modal.Sandbox.create`."""
    templates = _templates(headers, egress)
    if not egress.routes and not has_ports:
        return {"block_network": True}
    # The first route that matches is the only one, so those that add a secret lead, the narrowest first.
    hosts = {_domain(route) for each in egress.credentials for route in each.routes}
    routes = [
        _with_secrets(host, egress.credentials, templates)
        for host in sorted(hosts, key=lambda host: (host.startswith("*"), -len(host), host))
    ]
    listed = [route for route in egress.routes if route.host != "*"]
    if domains := [_domain(route) for route in listed if not addresses_of(route.host)]:
        routes.append(modal.OutboundRoute.tls(domains=domains))
    if cidrs := [_cidr(route) for route in listed if addresses_of(route.host)]:
        routes.append(modal.OutboundRoute.ip(cidrs=cidrs))
    rest = modal.OutboundRoute.any()
    routes.append(rest.block() if len(listed) == len(egress.routes) else rest)
    return {"outbound_policy": modal.OutboundPolicy(routes=routes, allow_tls_decryption=bool(hosts))}


def _templates(headers: object, egress: Egress) -> dict[str, tuple[str, str]]:
    """Each secret's header and the form of its value. Modal sets a header, and looks for no placeholder."""
    if not isinstance(headers, Mapping) or set(headers) - {each.name for each in egress.credentials}:
        raise InvalidArgument(
            "options['headers'] must map the names of secrets that Modal holds to headers. It holds them "
            "only if options['egress'] is \"service\"."
        )
    templates = {}
    for each in egress.credentials:
        header = headers.get(each.name, _OTHER_HEADERS.get(each.name, _DEFAULT_HEADER))
        if not isinstance(header, str) or not (parts := _HEADER.fullmatch(header)):
            raise InvalidArgument(f"options['headers'][{each.name!r}] must be such as {_DEFAULT_HEADER!r}.")
        templates[each.name] = parts[1].lower(), parts[2]
    return templates


def _with_secrets(
    host: str, credentials: tuple[Credential, ...], templates: Mapping[str, tuple[str, str]]
) -> modal.OutboundRoute:
    values: dict[str, str] = {}
    for each in credentials:
        if any(_covers(route.host, host) for route in each.routes):
            header, template = templates[each.name]
            if header in values:
                raise Unsupported(
                    f"Modal would put two secrets for {host} in the header {header}. "
                    f"Name another for {each.name} in options['headers']."
                )
            values[header] = template.replace("{}", each.value)
    # These values travel with the policy, and aren't stored as a Secret of the workspace.
    return modal.OutboundRoute.https(
        domains=[host],
        header_replacements=[
            {"secret": modal.Secret.from_dict({"VALUE": value}), "headers": {header: "$VALUE"}}
            for header, value in values.items()
        ],
    )


def _covers(pattern: str, host: str) -> bool:
    return host.endswith(pattern[1:]) if pattern.startswith("*") else host == pattern


def _domain(route: Route) -> str:
    if addresses_of(route.host):
        raise _refusal(route, "it gives secrets only to names, and not to addresses")
    if "." not in route.host.removeprefix("*.") or "_" in route.host or route.host.endswith(".localhost"):
        raise _refusal(route, "it knows only public names")
    if route.ports is not None and _TLS_PORT not in route.ports:
        raise _refusal(route, "it lets a name through only for TLS on port 443")
    return route.host


def _cidr(route: Route) -> str:
    address = addresses_of(route.host)
    assert address is not None
    if not is_public(address):
        raise _refusal(route, "it can't reach this machine's network")
    if route.ports is not None:
        raise _refusal(route, "it opens all of an address's ports or none")
    return str(address)


def _refusal(route: Route, why: str) -> Unsupported:
    return Unsupported(f"Modal can't enforce the network entry {route.shown!r}: {why}. {USE_HOST_EGRESS}")
