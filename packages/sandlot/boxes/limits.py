"""Resource limits: each one that the user asked for is enforced, or refused."""

from collections.abc import Mapping

from ..base.errors import Unsupported
from ..model.info import Limit
from ..model.spec import LimitName, Spec, format_limit

# What the guest and the host can do for a box that has no cgroup, and no disk of its own.
APPROXIMATIONS: dict[LimitName, str] = {
    "cpus": "pinned to whole cores, which a command can undo",
    "memory": "polled, and the largest command is killed",
    "disk": "no one file can be larger; the total is polled, and commands are killed",
}


def settle_limit(
    name: LimitName, spec: Spec, *, default: float | None, enforced_by: str | None, remedy: str
) -> Limit:
    """Decide how a box is held to one limit.

    Args:
        name: "cpus", "memory", "disk" or "pids".
        spec: What the user asked for.
        default: The value if the user gave none. None is no limit.
        enforced_by: How the backend enforces it, such as "cgroup v2". None if it can't.
        remedy: The end of the error's sentence: why it can't be enforced, and what to do.

    Returns:
        The entry for `Info.limits`. The guest holds one that is "approximate".

    Raises:
        Unsupported: It can't be enforced, and a best effort is not possible or was not accepted.
    """
    value = spec.limits.get(name, default)
    if value is None:
        return Limit()
    if enforced_by:
        return Limit(value=value, enforcement="enforced", how=enforced_by)
    if name in APPROXIMATIONS and (name not in spec.limits or spec.approximate_limits):
        return Limit(value=value, enforcement="approximate", how=APPROXIMATIONS[name])
    other_way = " Or pass approximate_limits=True to accept a best effort." if name in APPROXIMATIONS else ""
    raise Unsupported(f"The limit {name}={format_limit(name, value)} can't be enforced: {remedy}{other_way}")


def guest_settings(limits: Mapping[LimitName, Limit]) -> dict[str, object]:
    """The settings by which the guest does its part in holding these limits."""
    approximate = {
        name: limit.value for name, limit in limits.items() if limit.value and limit.enforcement != "enforced"
    }
    return {
        "pids": limits["pids"].value,
        "watch_memory": approximate.get("memory"),
        "file_size": approximate.get("disk"),
        "own_disk": limits["disk"].enforcement == "enforced",
    }
