"""The network policy, without any I/O: what may be reached, and which requests get which secrets."""

import base64
import binascii
import dataclasses
import re
import secrets as randomness
import shlex
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from .hosts import HostRule, Target, address_of, is_loopback
from .registries import preset_of
from .secret import Secret

Headers = list[tuple[bytes, bytes]]

_CREDENTIAL_HEADERS = re.compile(rb"(?i)authorization|cookie|.*(api-?key|token)")
_REJECTION_TIME = 60.0
# A server may resolve these to a path other than the one that was checked.
_AMBIGUOUS_PATH = re.compile(r"(^|/)\.\.?(/|;|$)|\\|%(2e|2f|5c|25)", re.IGNORECASE)
_ONE_NAME = re.compile(r"([\w.~:@-]|%3a|%40)+", re.ASCII | re.IGNORECASE)


class PolicyViolation(Exception):
    """The policy does not allow a request. The message is for both the agent and its owner."""

    status = 403


class NoCredential(PolicyViolation):
    """A required secret is missing. git sends its credential only after this status."""

    status = 401


@dataclass(eq=False)
class BoxSecret:
    """A secret, and the placeholder that stands for it in one box."""

    secret: Secret
    placeholder: str = field(default_factory=lambda: f"sandlot-placeholder-{randomness.token_hex(16)}")
    masked: bool = True
    rejected_until: float = 0

    def note_rejection(self) -> None:
        if self.secret.exclusive:
            self.rejected_until = time.monotonic() + _REJECTION_TIME

    @property
    def is_masked(self) -> bool:
        # A local model server's key is often a plain word, which its answers must be free to use.
        return self.masked and not (self.secret.exclusive and len(self.secret._value) < 12)

    def rule_for(self, target: Target) -> HostRule | None:
        return _best(self.secret._rules, target)

    def covers(self, method: str, path: str) -> bool:
        secret = self.secret
        if secret.methods is not None and method not in secret.methods:
            return False
        return secret.paths is None or any(_path_covers(each, method, path) for each in secret.paths)


@dataclass(frozen=True)
class Decision:
    """How one allowed request goes out."""

    rule: HostRule
    headers: Headers
    used: list[BoxSecret]
    encoded: list[bytes]
    """Encoded forms of secrets that are in `headers`, which an echo of them must not show."""


@dataclass(frozen=True)
class Policy:
    """All the hosts and secrets that a box may use at one moment."""

    rules: Sequence[HostRule] = ()
    secrets: Sequence[BoxSecret] = ()
    deny: Sequence[HostRule] = ()
    """What is refused, whatever the rules and the secrets allow."""
    presets: Sequence[str] = ()
    """The presets among the rules, which a refusal must not advise."""
    box: str | None = None
    """The box's name or id, if `sandlot allow` can widen this policy."""
    late_variables: str | None = None
    """The path in the box of a script that sets the variables of presets that were allowed while it ran."""
    peers: Collection[str] = ()
    """The names of other boxes that it reaches. They hide outside hosts of those names, and get no secret."""

    def denies(self, target: Target) -> HostRule | None:
        """The entry of the deny list that covers `target` as it is written, before any look-up."""
        return next((rule for rule in self.deny if _is_denied(rule, target)), None)

    def may_resolve(self, name: str) -> bool:
        """Whether some port of the host `name` may be allowed."""
        rules = [*self.rules, *(rule for held in self.secrets for rule in held.secret._rules)]
        # No entry has the port 0, so only those for every port apply to it.
        targets = ((rule, Target(name, port)) for rule in rules for port in rule.ports or [0])
        return any(rule.matches(target) and not self.denies(target) for rule, target in targets)

    def secrets_for(self, target: Target) -> list[BoxSecret]:
        if self.denies(target) or target.host in self.peers:
            return []
        return [held for held in self.secrets if held.rule_for(target)]

    def open_rules(self) -> list[HostRule]:
        """The rules that allow any traffic at all, and not only some paths or methods."""
        secrets = [held.secret for held in self.secrets]
        unrestricted = [s for s in secrets if s.paths is None and s.methods is None and not s.exclusive]
        return [*self.rules, *(rule for secret in unrestricted for rule in secret._rules)]

    def tunnel_rule(self, target: Target) -> HostRule | None:
        rules = [HostRule(target.host)] if target.host in self.peers else self.open_rules()
        return self.choose(rules, target)

    def choose(self, rules: Iterable[HostRule | None], target: Target) -> HostRule | None:
        """The best of `rules` for `target`, with the allowed and denied addresses that the dialer checks."""
        rule = None if self.denies(target) else _best(filter(None, rules), target)
        if rule is None:
            return None
        ranges = (each for each in self.rules if each.network and not each.public_only and not rule.exact)
        deny = (each for each in self.deny if each.addresses)
        pinned = tuple(each.pinned[0] for each in self.rules if each.pinned and each.matches(target))
        return dataclasses.replace(
            rule, pinned=pinned, ranges=_on_port(ranges, target), deny=_on_port(deny, target)
        )

    def decide(self, target: Target, method: str, path: str, headers: Headers, *, tls: bool) -> Decision:
        """Check a request, and swap in its secrets. Raises `PolicyViolation`.

        The caller has checked that the Host header and any TLS name are `target`.
        """
        for_host = self.secrets_for(target)
        covering = [held for held in for_host if held.covers(method, path)]
        rules = [self.tunnel_rule(target), *(held.rule_for(target) for held in covering)]
        rule = self.choose(rules, target)
        if rule is None and for_host and _AMBIGUOUS_PATH.search(path):
            raise PolicyViolation(
                f"sandlot refused {path[:200]} on {target.short}: a secret's paths with a '*' don't cover "
                "dot segments or encoded slashes. The box's owner can list that exact path."
            )
        if rule is None:
            raise self.refusal(target, f"{method} {path[:200]}" if for_host else None)
        used: list[BoxSecret] = []
        encoded: list[bytes] = []
        swapped = [(name, _substitute(value, covering, used, encoded)) for name, value in headers]
        if any(held.secret.exclusive for held in covering):
            _require_only(covering, headers, target, bool(used))
        for held in used:
            name = held.secret.name
            if not (tls or is_loopback(target.host) or _allows_plain(held.secret, target)):
                raise PolicyViolation(
                    f"sandlot refused to send the secret {name} to {target.short} without TLS. Use https, "
                    f"or the box's owner can write the secret's host as \"http://{target.short}\"."
                )
            if held.rejected_until > time.monotonic():
                raise PolicyViolation(
                    f"{target.short} rejected the key in {name} with a 401 authentication error, so sandlot "
                    "won't send it again. The box's owner must give a valid key."
                )
        return Decision(rule, swapped, used, encoded)

    def refusal(self, target: Target, request: str | None = None) -> PolicyViolation:
        if rule := self.denies(target):
            return denial(target, rule)
        preset = preset_of(target)
        what = f"{request} on {target.short}" if request else f"a connection to {target.short}"
        # To open all of a secret's host is no remedy for a request that the secret's own rules refuse.
        advice = how_to_allow(target) if request else self.advice(target, preset)
        return PolicyViolation(f"sandlot refused {what}: the box's network policy doesn't allow it. {advice}")

    def advice(self, target: Target, preset: str | None = None) -> str:
        """Say how to allow `target`, which belongs to `preset`."""
        if preset not in self.presets:
            return how_to_allow(target, preset, self.box)
        advice = how_to_allow(target, None, self.box)
        if self.late_variables is None:
            return advice
        return (
            f"{preset} leads to a mirror. If this shell started before that was allowed, run "
            f"`. {self.late_variables}` and try again. {advice}"
        )


def denial(target: Target, rule: HostRule) -> PolicyViolation:
    return PolicyViolation(
        f"sandlot refused a connection to {target.short}: {str(rule)!r} is on the box's deny list, "
        "which nothing overrides. Only a new box can have another list."
    )


def how_to_allow(target: Target, preset: str | None = None, box: str | None = None) -> str:
    # The proxy can't tell who reads this: a kept box may serve the CLI and a program at once.
    # With its port, a host that the box chose to call "public" is not taken for that word.
    entry = preset or (target.short if "." in target.host or ":" in target.host else str(target))
    if box:
        return (
            f"To allow it in this box, the user can run `sandlot allow {box} {shlex.quote(entry)}` on their "
            f"own machine. For a new box, use the flag --allow {entry}, or network=['{entry}'] in Python."
        )
    return (
        f"The box's owner can allow it with the flag --allow {entry}, "
        f"or in Python with network=['{entry}'] in Sandbox.create or box.grant."
    )


def _best(rules: Iterable[HostRule], target: Target) -> HostRule | None:
    """The matching rule. An exact one is preferred, since only that may lead to a private address."""
    return max((rule for rule in rules if rule.matches(target)), key=lambda rule: rule.exact, default=None)


def _is_denied(rule: HostRule, target: Target) -> bool:
    if not _on_port([rule], target):
        return False
    address = address_of(target.host) or address_of("127.0.0.1" * is_loopback(target.host))
    return rule.matches(target) or (address is not None and rule.includes(address))


def _on_port(rules: Iterable[HostRule], target: Target) -> tuple[HostRule, ...]:
    return tuple(rule for rule in rules if rule.ports is None or target.port in rule.ports)


def _path_covers(pattern: str, method: str, path: str) -> bool:
    if not pattern.startswith("/"):
        only, _, pattern = pattern.partition(" ")
        if method != only:
            return False
    start, star, end = pattern.partition("*")
    if not star:
        return path == pattern
    if not path.startswith(start) or _AMBIGUOUS_PATH.search(path):
        return False
    return not end or (path.endswith(end) and bool(_ONE_NAME.fullmatch(path[len(start) : -len(end)])))


def _allows_plain(secret: Secret, target: Target) -> bool:
    return any(rule.plain and rule.matches(target) for rule in secret._rules)


def _substitute(value: bytes, secrets: list[BoxSecret], used: list[BoxSecret], encoded: list[bytes]) -> bytes:
    if not secrets:
        return value
    basic = _decode_basic(value)
    text = swapped = value if basic is None else basic
    for held in secrets:
        if held.placeholder.encode() in text:
            swapped = swapped.replace(held.placeholder.encode(), held.secret._value)
            used.append(held)
    if basic is None or swapped == basic:
        return swapped if basic is None else value
    encoded.append(base64.b64encode(swapped))
    return b"Basic " + encoded[-1]


def _decode_basic(value: bytes) -> bytes | None:
    scheme, _, token = value.partition(b" ")
    try:
        return base64.b64decode(token.strip(), validate=True) if scheme.lower() == b"basic" else None
    except binascii.Error:
        return None


def _require_only(secrets: list[BoxSecret], headers: Headers, target: Target, used: bool) -> None:
    """Refuse other credentials, with which the box could send data to someone else's account."""
    placeholders = {held.placeholder.encode() for held in secrets}

    def is_ours(value: bytes) -> bool:
        basic = _decode_basic(value)
        parts = [re.sub(rb"(?i)^(bearer|token) +", b"", value)] if basic is None else basic.split(b":", 1)
        return not placeholders.isdisjoint(parts)

    foreign = any(
        value and _CREDENTIAL_HEADERS.fullmatch(name) and not is_ours(value) for name, value in headers
    )
    if foreign or not used:
        names = " or ".join(sorted({held.secret.name for held in secrets}))
        message = f"sandlot refused a request to {target.short}: its only credential must be {names}."
        raise PolicyViolation(message) if foreign else NoCredential(message)
