"""A box's network access: what the user asks for, and what that resolves to.

`make_access` checks `network` and `secrets`, and `AccessRequest.resolve` expands presets and makes
placeholders. The keeper holds the resulting `ResolvedAccess`, and all else is derived from it: the proxy's
rules (`egress`), a provider's (`provider_egress`) and a kept box's record (`stored`).
"""

import copy
import dataclasses
import functools
import hashlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..base.errors import InvalidArgument
from ..base.loop import in_thread
from ..model.egress import Route
from ..model.spec import Spec, unknown
from .hosts import PUBLIC, HostRule, Target
from .policy import BoxSecret, Policy
from .ranges import parse_allowed, parse_deny
from .registries import PRESETS
from .secret import Secret


@dataclass(frozen=True)
class AccessRequest:
    """The checked `network`, `secrets` and `deny` arguments of one `create`, `fork` or `grant`."""

    rules: tuple[HostRule, ...] = ()
    presets: tuple[str, ...] = ()
    secrets: tuple[Secret, ...] = ()
    asked: bool = False
    """Whether the user passed anything, `"none"` included."""
    deny: tuple[HostRule, ...] = ()

    async def resolve(self, *, on_image: bool = False) -> "ResolvedAccess":
        """Expand the presets, and give each secret a random placeholder. See `is_on_image`."""
        secrets = [BoxSecret(secret) for secret in self.secrets]
        env = {held.secret.name: held.placeholder for held in secrets}
        access = ResolvedAccess(list(self.rules), secrets, env, presets=self.presets, deny=self.deny)
        access.on_image = on_image
        for name in self.presets:
            from . import presets

            preset = await in_thread(functools.partial(presets.resolve_preset, name, on_image=on_image))
            access.rules += preset.rules
            access.secrets += preset.secrets
            access.certificates += preset.certificates
            access.env |= preset.env
            access.files |= preset.files
            access.placed |= preset.placed
        return access


@dataclass(eq=False)
class ResolvedAccess:
    """The hosts and secrets that a box may use, and the settings that its programs need to use them."""

    rules: list[HostRule] = field(default_factory=list)
    secrets: list[BoxSecret] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """Maps a variable to the content of the file that it must name. `$NAME` there is an earlier variable."""
    certificates: list[str] = field(default_factory=list)
    """Paths on the host of further CA certificates to trust."""
    presets: tuple[str, ...] = ()
    provider_routes: tuple[Route, ...] = ()
    """What the box reaches without the proxy, because its provider enforces that part."""
    deny: tuple[HostRule, ...] = ()
    on_image: bool = False
    """As the presets were resolved."""
    placed: dict[str, str] = field(default_factory=dict)
    """Maps a path in the box to its content, for tools that take no variable. `~/` is every home folder.

    No content removes the file. One that sandlot did not write is left as it is.
    """
    added: list["ResolvedAccess"] = field(default_factory=list)
    """What `allow` has added since: one host or one preset in each. The host's proxy enforces these."""

    def move_to_image(self) -> None:
        """Adapt this to a box that has an image after all, since the first provider could not make it."""
        if "@apt" in self.presets and not self.on_image:
            from .presets.apt import archives

            self.rules += archives(None)
            self.placed = {
                path: text for path, text in self.placed.items() if not path.startswith("/etc/apt/")
            }
        self.on_image = True

    def user_secrets(self) -> list[BoxSecret]:
        """The secrets that the user gave, without those that presets added."""
        return [held for held in self.secrets if held.secret.name in self.env]

    def copy(self) -> "ResolvedAccess":
        """A copy for a fork. It keeps the placeholders, since the box may have saved them in its files."""
        secrets, added = list(map(dataclasses.replace, self.secrets)), [each.copy() for each in self.added]
        return dataclasses.replace(self, secrets=secrets, env=dict(self.env), added=added)

    def with_seed(self, seed: str) -> "ResolvedAccess":
        """A copy in which the placeholders of the user's secrets are derived from `seed`.

        A box that starts from a cached setup needs this, since the setup may have saved them in its files.
        """
        seeded = self.copy()
        for held in seeded.user_secrets():
            digest = hashlib.sha256(f"{seed} {held.secret.name}".encode()).hexdigest()
            held.placeholder = seeded.env[held.secret.name] = held.placeholder[:-32] + digest[:32]
        return seeded

    async def narrowed(self, request: AccessRequest) -> "ResolvedAccess":
        """The access of a fork that asks for less. It keeps the secrets for the hosts that remain."""
        child = await request.resolve(on_image=self.on_image)
        parts = [self, *self.added]
        presets = {name for each in parts for name in each.presets}
        if not presets.issuperset(request.presets) and child.secrets:
            raise InvalidArgument("network: a fork can't have a mirror's credentials that its parent lacks.")
        child.deny = self.deny
        open_rules = Policy([rule for each in parts for rule in each.rules], self.secrets).open_rules()
        child.rules = [_within(rule, open_rules) for rule in child.rules]
        for held in self.user_secrets():
            secret = copy.copy(held.secret)
            secret._rules = tuple(filter(None, (overlap(a, b) for a in secret._rules for b in child.rules)))
            if secret._rules:
                child.secrets.append(BoxSecret(secret, held.placeholder))
                child.env[secret.name] = held.placeholder
        return child


def is_on_image(provider: str, spec: Spec) -> bool:
    """Whether a box has a system of its own, with its own package sources, instead of this machine's."""
    local = sys.platform == "linux" and provider in ("bubblewrap", "subprocess")
    return not local or spec.image is not None or "image" in (spec.snapshot or {})


def make_access(network: object, secrets: object, deny: object = None) -> AccessRequest:
    """Check the user's `network`, `secrets` and `deny` arguments."""
    entries = [] if network is None else [network] if isinstance(network, str) else network
    if not isinstance(entries, list | tuple | set | frozenset):
        raise InvalidArgument(f'network must be "none", "public" or a list of hosts, not {network!r:.80}.')
    held = (
        (secrets,) if isinstance(secrets, Secret) else tuple(secrets) if isinstance(secrets, Iterable) else ()
    )
    if not isinstance(secrets, Secret | Iterable | None) or not all(isinstance(s, Secret) for s in held):
        raise InvalidArgument("secrets must be a list of Secret(name, value, hosts=[...]).")
    names = [secret.name for secret in held]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InvalidArgument(f"secrets has {twice[0]} twice. Give one Secret all of its hosts.")
    rules, presets = [], []
    for entry in entries:
        word = entry.strip().lower() if isinstance(entry, str) else ""
        if word == "none":
            if len(entries) > 1 or held:
                raise InvalidArgument(
                    'network="none" can\'t go with hosts or secrets, which allow their hosts. Leave it out.'
                )
        elif word.startswith("@"):
            if word not in PRESETS:
                raise unknown("preset in network:", entry, PRESETS)
            presets.append(word)
        elif f"@{word}" in PRESETS:
            raise InvalidArgument(
                f"network: {entry!r} would be a host of that name. The preset is '@{word}'."
            )
        elif word in ("*", "all", "any", "open", "host", "true", "false", "on", "off"):
            raise InvalidArgument(f'network={entry!r} is not known. Use "none", "public" or a list of hosts.')
        else:
            rules.append(PUBLIC if word == "public" else parse_allowed(entry))
    denied = parse_deny(deny)
    asked = network is not None or bool(held or denied)
    return AccessRequest(tuple(rules), tuple(dict.fromkeys(presets)), held, asked, denied)


def covers_host(outer: HostRule, inner: HostRule) -> bool:
    """Whether `outer` matches every host that `inner` does, whatever their ports."""
    if outer.network and inner.network:
        return inner.network[0] in outer.network and inner.network[-1] in outer.network
    if inner.network:
        return outer.host == "*"
    # To a wildcard, a narrower wildcard looks like any other name below it.
    anywhere = dataclasses.replace(outer, ports=None)
    return anywhere.matches(Target(inner.host, 0))


def _within(rule: HostRule, parents: list[HostRule]) -> HostRule:
    covering = [
        parent
        for parent in parents
        if covers_host(parent, rule) and (parent.ports is None or (rule.ports and rule.ports <= parent.ports))
    ]
    if not covering:
        raise InvalidArgument(
            "network: a fork may narrow its parent's policy but not widen it, and the parent can't reach "
            f"all of {str(rule)!r}. To give it more, use allow, or create a box from a snapshot."
        )
    if any(parent.exact for parent in covering):
        return rule
    # Naming a host must not win it the addresses that the parent's range or wildcard lacks.
    if any(parent.network and not parent.public_only for parent in covering):
        return dataclasses.replace(rule, host=str(rule.addresses))
    return dataclasses.replace(rule, public_only=True)


def overlap(secrets: HostRule, allowed: HostRule) -> HostRule | None:
    """The part of a secret's host rule that `allowed` also covers, if any."""
    inner = allowed if covers_host(secrets, allowed) else secrets if covers_host(allowed, secrets) else None
    ports = (
        secrets.ports & allowed.ports if secrets.ports and allowed.ports else secrets.ports or allowed.ports
    )
    if inner is None or ports == frozenset():
        return None
    return dataclasses.replace(
        secrets, host=inner.host, ports=ports, public_only=not (secrets.exact and allowed.exact)
    )
