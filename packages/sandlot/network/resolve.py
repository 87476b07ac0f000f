"""Access with its presets worked out, and the part of it that a fork may have."""

import copy
import dataclasses
import hashlib
from dataclasses import dataclass, field

from ..base.errors import InvalidArgument
from ..base.loop import in_thread
from .hosts import HostRule, Target
from .policy import Access, HeldSecret, Policy


@dataclass(eq=False)
class Grant:
    """Some access, for as long as a gate holds it."""

    rules: list[HostRule] = field(default_factory=list)
    secrets: list[HeldSecret] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """As in a preset."""
    certificates: list[str] = field(default_factory=list)
    presets: tuple[str, ...] = ()
    seed: str | None = None
    """Fixes the placeholders, for boxes that start from files in which they may have been saved."""

    async def fill(self, access: Access) -> None:
        self.rules += access.rules
        self.secrets += [HeldSecret(secret) for secret in access.secrets]
        for held in self.secrets if self.seed else ():
            digest = hashlib.sha256(f"{self.seed} {held.secret.name}".encode()).hexdigest()
            held.placeholder = held.placeholder[:-32] + digest[:32]
        self.env |= {held.secret.name: held.placeholder for held in self.secrets}
        self.presets = access.presets
        for name in access.presets:
            await self._add_preset(name)

    def own_secrets(self) -> list[HeldSecret]:
        """Those that the user gave, and not a preset."""
        return [held for held in self.secrets if held.secret.name in self.env]

    def copy(self) -> "Grant":
        """Placeholders stay as they are, since the box may have saved them in its files."""
        return dataclasses.replace(
            self, secrets=list(map(dataclasses.replace, self.secrets)), env=dict(self.env)
        )

    async def narrowed(self, access: Access) -> "Grant":
        """Only `access`, which must lie within this, and this one's secrets for the hosts that are left."""
        child = Grant()
        await child.fill(access)
        if any(name not in self.presets for name in access.presets) and child.secrets:
            raise InvalidArgument("network: a fork can't have a mirror's credentials that its parent lacks.")
        open_rules = Policy(self.rules, self.secrets).open_rules()
        child.rules = [_within(rule, open_rules) for rule in child.rules]
        for held in self.own_secrets():
            secret = copy.copy(held.secret)
            secret._rules = tuple(filter(None, (overlap(a, b) for a in secret._rules for b in child.rules)))
            if secret._rules:
                child.secrets.append(HeldSecret(secret, held.placeholder))
                child.env[secret.name] = held.placeholder
        return child

    async def _add_preset(self, name: str) -> None:
        from . import presets as _presets

        preset = await in_thread(lambda: _presets.resolve(name))
        self.rules += preset.rules
        self.secrets += preset.secrets
        self.certificates += preset.certificates
        self.env |= preset.env
        self.files |= preset.files


def _covers_host(outer: HostRule, inner: HostRule) -> bool:
    # To a wildcard, a narrower wildcard looks like any other name below it.
    anywhere = dataclasses.replace(outer, ports=None)
    return anywhere.matches(Target(inner.host, 0))


def _within(rule: HostRule, parents: list[HostRule]) -> HostRule:
    covering = [
        parent
        for parent in parents
        if _covers_host(parent, rule)
        and (parent.ports is None or (rule.ports and rule.ports <= parent.ports))
    ]
    if not covering:
        raise InvalidArgument(
            "network: a fork may narrow its parent's policy but not widen it, and the parent can't reach "
            f"all of {str(rule)!r}. To give it more, use grant, or create a box from a snapshot."
        )
    # Naming a host must not win it the private addresses that the parent's wildcard lacks.
    return dataclasses.replace(rule, public_only=not any(parent.exact for parent in covering))


def overlap(secrets: HostRule, allowed: HostRule) -> HostRule | None:
    inner = allowed if _covers_host(secrets, allowed) else secrets if _covers_host(allowed, secrets) else None
    ports = (
        secrets.ports & allowed.ports if secrets.ports and allowed.ports else secrets.ports or allowed.ports
    )
    if inner is None or ports == frozenset():
        return None
    return dataclasses.replace(
        secrets, host=inner.host, ports=ports, public_only=not (secrets.exact and allowed.exact)
    )
