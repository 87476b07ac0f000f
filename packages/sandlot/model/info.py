"""What a running box really has: its isolation, network policy and limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .spec import LimitName, format_limit

Isolation = Literal["simulated", "process", "namespace", "container", "gvisor", "vm"]
Enforcement = Literal["enforced", "approximate", "none"]


@dataclass(frozen=True, kw_only=True)
class Limit:
    """One resource limit, and how it is enforced. `value` is bytes, cores or processes, or None."""

    value: float | None = None
    enforcement: Enforcement = "none"
    how: str = "no limit"


@dataclass(frozen=True, kw_only=True)
class Info:
    """What a box really has, as `box.info`: its provider, isolation level, network policy and limits."""

    provider: str
    isolation: Isolation
    network: str | tuple[str, ...]
    """What it can reach now: `"none"`, `"public"`, some hosts, `"host"` if it shares the host's,
    or `"unknown"` if sandlot did not set its policy, or has no evidence that it holds."""
    capabilities: frozenset[str]
    limits: Mapping[LimitName, Limit]
    waived: Mapping[int, str]
    """The rules of the contract that this box does not meet in full, by number, and how."""
    secrets: Mapping[str, str] = field(default_factory=dict)
    """Each secret's name, and where its value is held. `"host"` means in its keeper's memory alone."""
    deny: tuple[str, ...] = ()
    """What it can never reach, whatever `network` says."""
    native_id: str | None = None
    """What the box's engine or service calls it."""
    added: tuple[str, ...] = ()
    """The hosts and presets that `allow` has added to `network`, and that `disallow` can take back."""
    mounts: tuple[str, ...] = ()
    """The paths in the box of the `mounts` that it was created with."""
    users: Enforcement = "none"
    """`"enforced"` if users are kept apart, `"approximate"` if a command can only appear to be another
    user, and `"none"` if `user=` is unsupported. `waived[15]` says what is not enforced."""

    def describe_limit(self, name: LimitName) -> str:
        """Describe the limit `name` in words, such as `2 GiB (enforced: cgroup v2)`."""
        limit = self.limits[name]
        if limit.value is None:
            return limit.how
        return f"{format_limit(name, limit.value)} ({limit.enforcement}: {limit.how})"
