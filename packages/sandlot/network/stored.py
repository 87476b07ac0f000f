"""Saves and restores a kept box's access. Secret values, registry logins and proxies are never saved."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.errors import InvalidArgument, Unsupported
from .access import AccessRequest, ResolvedAccess, overlap
from .hosts import HostRule
from .policy import BoxSecret
from .secret import Secret

Stored = dict[str, Any]
_RESTRICTIONS = ("paths", "methods", "exclusive")


def store(access: ResolvedAccess) -> Stored:
    secrets = [
        {"name": held.secret.name, "placeholder": held.placeholder, **_store_scope(held.secret)}
        for held in access.user_secrets()
    ]
    rules = list(map(_store_rule, access.rules))
    deny = list(map(_store_rule, access.deny))
    presets = {"presets": list(access.presets), "on_image": access.on_image}
    added = list(map(store, access.added))
    return {"rules": rules, **presets, "secrets": secrets, "deny": deny, "added": added}


def fingerprint(access: AccessRequest) -> list[list[str]]:
    """What `access` allows, without secret values and in a fixed order, for use in a cache key."""

    def rules(given: Sequence[HostRule]) -> list[str]:
        return sorted({repr(_store_rule(rule)) for rule in given})

    secrets = (
        repr([each.name, _store_scope(each) | {"rules": rules(each._rules)}]) for each in access.secrets
    )
    denied = [f"deny {rule}" for rule in rules(access.deny)]
    return [rules(access.rules) + denied, sorted(access.presets), sorted(secrets)]


def hosts_of_secrets(access: ResolvedAccess | None) -> dict[str, list[str]]:
    """The hosts of each secret that the user gave, as they would be typed."""
    return {each["name"]: _hosts(each) for each in store(access)["secrets"]} if access else {}


async def restore(stored: Stored, secrets: Sequence[Secret]) -> ResolvedAccess:
    """Rebuild a stopped box's access. `secrets` must supply every value again."""
    check_secrets(stored, secrets, complete=True)
    given = {secret.name: secret for secret in secrets}
    deny = tuple(map(_load_rule, stored.get("deny", ())))
    request = AccessRequest(presets=tuple(stored["presets"]), deny=deny)
    access = await request.resolve(on_image=stored.get("on_image", False))
    proxies = {rule.host: rule.proxy for rule in access.rules}
    rules = [_load_rule(each, proxies.get(each["host"])) for each in stored["rules"]]
    # A preset may have come to mean another mirror.
    access.rules = rules + [rule for rule in access.rules if all(rule.host != old.host for old in rules)]
    for each in stored["secrets"]:
        secret = copy.copy(given[each["name"]])
        secret._rules, secret.exclusive = tuple(map(_load_rule, each["rules"])), each["exclusive"]
        secret.paths, secret.methods = (each[key] and tuple(each[key]) for key in ("paths", "methods"))
        access.secrets.append(BoxSecret(secret, each["placeholder"]))
        access.env[secret.name] = each["placeholder"]
    access.added = [await _restore_added(each) for each in stored.get("added", ())]
    return access


async def _restore_added(stored: Stored) -> ResolvedAccess:
    try:
        return await restore(stored, ())
    except Unsupported as error:
        # Or the box could not be started, not even to take the preset back.
        logging.getLogger("sandlot").warning(
            "The box has the preset's hosts, but not its settings: %s", error
        )
        rules = [_load_rule(each) for each in stored["rules"]]
        return ResolvedAccess(rules, presets=tuple(stored["presets"]), on_image=stored["on_image"])


def rotate_secrets(
    access: ResolvedAccess | None, secrets: Sequence[Secret], holders: Mapping[str, str]
) -> None:
    """Give a running box's secrets new values. `holders` names the service that has each, if one does."""
    check_secrets(store(access) if access else None, secrets, complete=False)
    values = {secret.name: secret._value for secret in secrets}
    own = access.user_secrets() if access else []
    changed = [held for held in own if values.get(held.secret.name, held.secret._value) != held.secret._value]
    if name := next((held.secret.name for held in changed if held.secret.name in holders), None):
        raise Unsupported(
            f"secrets: {holders[name]} holds {name}, so its value can't be replaced. Make a new box. "
            'With options={"egress": "host"}, its keys can be rotated.'
        )
    signers = {secret.name: secret._signer for secret in secrets}
    for held in changed:
        held.secret, held.rejected_until = copy.copy(held.secret), 0
        held.secret._value, held.secret._signer = values[held.secret.name], signers[held.secret.name]


def check_secrets(stored: Stored | None, given: Sequence[Secret], *, complete: bool) -> None:
    """Check that `given` allows what the box was created with, and if `complete`, that none is missing."""
    expected = {each["name"]: each for each in stored["secrets"]} if stored else {}
    for secret in given:
        old = expected.pop(secret.name, None)
        if old is None:
            raise InvalidArgument(f"secrets: the box was not made with {secret.name}. To add it, use grant.")
        scope = _store_scope(secret)
        covered = all(any(_covers(own, _load_rule(rule)) for own in secret._rules) for rule in old["rules"])
        if not covered or any(scope[key] and scope[key] != old[key] for key in _RESTRICTIONS):
            raise InvalidArgument(
                f"secrets: {secret.name} must be given as it was, which is {_as_code(old)}."
            )
    if complete and expected:
        raise InvalidArgument(
            "The box has stopped. Secrets are never stored, so they must be given again to start it: "
            f"attach it with secrets=[{', '.join(map(_as_code, expected.values()))}]."
        )


def _covers(outer: HostRule, inner: HostRule) -> bool:
    both = overlap(outer, inner)
    return (
        both is not None
        and (both.host, both.ports) == (inner.host, inner.ports)
        and outer.plain >= inner.plain
    )


def _hosts(secret: Stored) -> list[str]:
    return ["http://" * rule["plain"] + str(_load_rule(rule)) for rule in secret["rules"]]


def _as_code(secret: Stored) -> str:
    more = "".join(f", {key}={secret[key]!r}" for key in _RESTRICTIONS if secret[key])
    return f"Secret({secret['name']!r}, ..., hosts={_hosts(secret)!r}{more})"


def _store_scope(secret: Secret) -> Stored:
    return {
        "rules": list(map(_store_rule, secret._rules)),
        "paths": None if secret.paths is None else sorted(secret.paths),
        "methods": None if secret.methods is None else sorted(secret.methods),
        "exclusive": secret.exclusive,
    }


def _store_rule(rule: HostRule) -> Stored:
    ports = None if rule.ports is None else sorted(rule.ports)
    pinned = {"pinned": list(rule.pinned)} if rule.pinned else {}
    return {"host": rule.host, "ports": ports, "plain": rule.plain, "public_only": rule.public_only, **pinned}


def _load_rule(stored: Stored, proxy: str | None = None) -> HostRule:
    ports = None if stored["ports"] is None else frozenset(stored["ports"])
    pinned = tuple(stored.get("pinned", ()))
    return HostRule(stored["host"], ports, stored["plain"], proxy, stored["public_only"], pinned)
