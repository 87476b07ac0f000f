"""E2B's firewall and header rules, as its API describes them, in terms of a backing box's policy."""

import functools
import ipaddress

_EVERYTHING = "0.0.0.0/0"


def firewall(config, secrets):
    """The `network` and `rewrites` for a sandbox's network settings. ValueError is a 400."""
    allowed, closed = config.get("allowOut", []), _EVERYTHING in config.get("denyOut", [])
    names = [entry for entry in allowed if not _is_address(entry)]
    if names and not closed:
        raise ValueError("when specifying allowed domains in allow out, you must deny all other traffic")
    # A name is only known from a Host header on port 80, or a TLS greeting on 443.
    hosts = [f"https://{entry}" if entry in names else entry for entry in allowed]
    rewrites = {}
    for host, rules in config.get("rules", {}).items():
        headers = [pair for rule in rules for pair in rule.get("transform", {}).get("headers", {}).items()]
        if len({name.lower() for name, _ in headers}) < len(headers):
            raise ValueError(f"a header is repeated in the rules for {host}")
        # A rule gives no access by itself.
        if not closed or any(host == name or (name[0] == "*" and host.endswith(name[1:])) for name in names):
            rewrites[f"https://{host}"] = functools.partial(_transform, headers, secrets)
    return hosts if closed else "public", rewrites


def _transform(rules, secrets, _method, _path, headers):
    for name, value in rules:
        if "${e2b.secrets.v2." in value and headers.pop(name.lower(), None) != value:
            continue
        filled = value
        for held in secrets.values():
            filled = filled.replace(held["placeholder"], held["value"])
        headers[name.lower()] = filled
    return headers


def _is_address(entry):
    try:
        return bool(ipaddress.ip_network(entry))
    except ValueError:
        return False
