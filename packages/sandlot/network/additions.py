"""What `allow` adds to a box's access, and `disallow` takes back. Each entry is resolved by itself."""

from collections.abc import Iterable

from ..base.errors import InvalidArgument, NotFound
from . import loopback
from .access import AccessRequest, ResolvedAccess, covers_host, make_access
from .hosts import HostRule, Target
from .policy import Policy

MAX_ADDED = 1000


def check_entries(network: object) -> AccessRequest:
    """Check the argument of `allow` or `disallow`."""
    request = make_access(network, ())
    if not (request.rules or request.presets):
        raise InvalidArgument(
            "network must name a host, a wildcard, a range or a preset, such as 'example.com' or '@pip'."
        )
    if len(request.rules) > MAX_ADDED:
        raise _too_many()
    return request


def names(added: Iterable[ResolvedAccess]) -> tuple[str, ...]:
    """The entries, as they would be typed."""
    return tuple(dict.fromkeys(str(_entry(each)) for each in added))


async def resolve_new(access: ResolvedAccess, request: AccessRequest) -> list[ResolvedAccess]:
    """The entries of `request` that `access` lacks. Raises if the deny list leaves nothing of one."""
    present = {*access.presets, *access.rules, *map(_entry, access.added)}
    wanted = [AccessRequest(rules=(rule,)) for rule in dict.fromkeys(request.rules) if rule not in present]
    wanted += [AccessRequest(presets=(name,)) for name in request.presets if name not in present]
    if len(access.added) + len(wanted) > MAX_ADDED:
        raise _too_many()
    new = [await each.resolve(on_image=access.on_image) for each in wanted]
    # A rule that the box has already may be denied too.
    for each in (*new, *(ResolvedAccess([rule]) for rule in request.rules if rule in present)):
        denials = [_denied_by(access.deny, rule) for rule in each.rules]
        if all(denials):
            raise InvalidArgument(
                f"{str(_entry(each))!r} can't be allowed: {str(denials[0])!r} is on the box's deny list, "
                "which nothing overrides. Nothing was changed."
            )
    return new


def still_denied(access: ResolvedAccess, new: Iterable[ResolvedAccess]) -> list[str]:
    """A warning for each entry that the deny list cuts into."""
    warnings = []
    for each in new:
        cuts = [str(deny) for deny in access.deny if any(_overlap(deny, rule) for rule in each.rules)]
        if cuts:
            warnings.append(f"{_entry(each)} is allowed, except for the box's deny list: {', '.join(cuts)}.")
    return warnings


def without(access: ResolvedAccess, request: AccessRequest) -> list[ResolvedAccess]:
    """What remains of the added entries once `request` is taken back. A bare host means all its ports."""
    remaining = list(access.added)
    wanted: list[str | HostRule] = [*request.rules, *request.presets]
    for entry in wanted:
        if not any(_is_meant(entry, _entry(each)) for each in access.added):
            added = ", ".join(names(access.added)[:20]) or "nothing"
            raise NotFound(
                f"{str(entry)!r} was not added to the box, so it can't be taken back. Added: {added}. "
                "What a box was created with is fixed, but a fork can have less."
            )
        remaining = [each for each in remaining if not _is_meant(entry, _entry(each))]
    return remaining


def still_allowed(policy: Policy, request: AccessRequest) -> list[str]:
    """A warning for each host that was taken back, but that another entry of `policy` covers."""
    rules = [*policy.rules, *(rule for held in policy.secrets for rule in held.secret._rules)]
    warnings = []
    for gone in request.rules:
        if others := [rule for rule in rules if covers_host(rule, gone) and _share_port(rule, gone)]:
            warnings.append(f"The box can still reach {gone}, which {str(others[0])!r} allows.")
    return warnings


def _entry(added: ResolvedAccess) -> str | HostRule:
    return added.presets[0] if added.presets else added.rules[0]


def _is_meant(given: str | HostRule, added: str | HostRule) -> bool:
    if isinstance(given, str) or isinstance(added, str):
        return given == added
    same_host = given.host == added.host or {given.host, added.host} <= set(loopback.LOCALHOST)
    return same_host and given.ports in (None, added.ports)


def _denied_by(deny: Iterable[HostRule], rule: HostRule) -> HostRule | None:
    """The entry of `deny` that leaves nothing of `rule`, if there is one."""
    for entry in deny:
        if rule.exact:
            # No entry has the port 0, so only those for every port apply to it.
            if all(Policy(deny=[entry]).denies(Target(rule.host, port)) for port in rule.ports or [0]):
                return entry
        elif covers_host(entry, rule) and (not entry.ports or (rule.ports and rule.ports <= entry.ports)):
            return entry
    return None


def _overlap(one: HostRule, other: HostRule) -> bool:
    return _share_port(one, other) and (covers_host(one, other) or covers_host(other, one))


def _share_port(one: HostRule, other: HostRule) -> bool:
    return not (one.ports and other.ports) or bool(one.ports & other.ports)


def _too_many() -> InvalidArgument:
    return InvalidArgument(f"At most {MAX_ADDED} entries can be added to a box. Use a wildcard or a range.")
