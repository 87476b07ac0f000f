"""What a box is, and what really holds it in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .spec import LimitName, format_limit

Isolation = Literal["simulated", "process", "namespace", "container", "gvisor", "vm"]
Enforcement = Literal["enforced", "approximate", "none"]


@dataclass(frozen=True, kw_only=True)
class Limit:
    """One resource limit. `value` is in bytes, cores or processes, and None if there is no limit."""

    value: float | None = None
    enforcement: Enforcement = "none"
    how: str = "no limit"


@dataclass(frozen=True, kw_only=True)
class Info:
    """A box's provider and walls."""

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
    native_id: str | None = None
    """What the box's engine or service calls it."""

    def describe_limit(self, name: LimitName) -> str:
        """Such as `2 GiB (enforced: cgroup v2)`."""
        limit = self.limits[name]
        if limit.value is None:
            return limit.how
        return f"{format_limit(name, limit.value)} ({limit.enforcement}: {limit.how})"
