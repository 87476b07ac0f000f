"""Tells from a box's `Info` whether its network policy would refuse a URL."""

from urllib.parse import urlsplit

from ..model.info import Info
from . import loopback
from .hosts import PUBLIC, Target, address_of, is_loopback, is_public, split_authority
from .policy import Policy, denial, how_to_allow
from .ranges import parse_allowed, parse_deny


def why_blocked(url: str, info: Info, *, box: str | None = None) -> str:
    """Say why a box with that `info` can't reach the HTTP `url`, and what would fix it. No request is made.

    Returns an empty string if the policy allows the URL's host, or if that can't be told. A loopback address
    is the box's own, and is never blocked. Give the id or name of the `box` to have it in the advice.
    """
    try:
        parts = urlsplit(url.strip())
        host, port = split_authority(parts.netloc.rpartition("@")[2])
    except ValueError:
        return ""
    if info.network in ("host", "unknown") or is_loopback(host):
        return ""
    entries = [info.network] if isinstance(info.network, str) else info.network
    rules = [PUBLIC if each == "public" else parse_allowed(each) for each in entries if each != "none"]
    policy = Policy(rules, deny=parse_deny(info.deny))
    target = loopback.as_listed(
        policy, Target(host, port or (443 if parts.scheme in ("https", "wss") else 80))
    )
    if denied := policy.denies(target):
        return str(denial(target, denied))
    rule, address = policy.tunnel_rule(target), address_of(target.host)
    in_range = any(each.network and each.matches(target) for each in rules)
    if target.host in loopback.HOST_NAMES and not (rule and rule.exact):
        target = Target("localhost", target.port)
    elif rule and (rule.host != "*" or address is None or is_public(address) or in_range):
        return ""
    return f"The box's network policy doesn't allow {target.short}. {how_to_allow(target, box=box)}"
