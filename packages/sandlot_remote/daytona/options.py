"""What a sandbox is made with. A rollback makes another like it, so it can also be read back from Daytona."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from daytona import v2

from sandlot import InvalidArgument, Limit, Unsupported
from sandlot.providers import MachineDetails, Route, Spec, settle_limit

from ..routes import USE_HOST_EGRESS, addresses_of

Limits = dict[Literal["cpus", "memory", "disk", "pids"], Limit]

HAS_SECRETS = "sandlot-secrets"
"""A label, so that a key with no right to secrets is never asked for them."""

_MIB = 1 << 20
# Left out, a limit is the most that the account may have, and use above the reservation is billed.
_DEFAULTS: dict[Literal["cpus", "memory", "disk"], int] = {"cpus": 2, "memory": 4 << 30, "disk": 10 << 30}
# Daytona raises a smaller reservation to these, and then refuses a limit that is below it.
_MIN_MEMORY, _MIN_DISK = 512 * _MIB, 10 << 30
_MAX_VARIABLE = 4096
_HOW = "the size of the VM"


@dataclass(frozen=True, kw_only=True)
class SandboxParams:
    """A sandbox's size, network policy, secrets and variables."""

    limits: Limits
    domains: tuple[str, ...] | None
    """None is the whole Internet."""
    secrets: Mapping[str, str] = field(default_factory=dict)
    """Each variable, and the name under which Daytona holds its value."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    region: str | None = None

    @classmethod
    def from_spec(cls, box_id: str, spec: Spec) -> Self:
        """Raises for what Daytona can't do."""
        region = spec.options.get("region")
        if not isinstance(region, str | None):
            raise InvalidArgument(f'options["region"] must be a name such as "us", not {region!r:.80}.')
        for each in spec.egress.credentials:
            domains(each.routes)
        routes = spec.egress.routes
        named = domains(tuple(route for route in routes if route.host != "*"))
        return cls(
            limits=_limits(spec),
            domains=None if any(route.host == "*" for route in routes) else named,
            secrets={each.name: secret_name(box_id, n) for n, each in enumerate(spec.egress.credentials)},
            env=_env(spec),
            region=region,
        )

    @classmethod
    async def from_sandbox(cls, native: v2.AsyncSandbox, spec: Spec) -> Self:
        rules = (await native.get_network_policy()).desired
        held = await native.get_secrets() if HAS_SECRETS in (native.labels or {}) else None
        # Daytona knows nothing of a limit that the guest holds.
        approximate = {
            name: each for name, each in _limits(spec).items() if each.enforcement == "approximate"
        }
        return cls(
            limits=limits_of(native) | approximate,
            domains=(rules.allow_domains or ()) if rules and rules.block_all else None,
            secrets={binding.env: binding.name for binding in held.bindings} if held else {},
            env=_env(spec),
            region=native.region,
        )

    def create_arguments(self) -> dict[str, Any]:
        """The arguments of the SDK's `create`."""
        cpus, *sizes = (self.limits[name].value for name in _DEFAULTS)
        memory, disk = (int(size) // _MIB if size else None for size in sizes)
        memory = memory and max(memory, _MIN_MEMORY // _MIB)
        return {
            "resources": v2.Resources(
                # The first of each pair is only reserved. Daytona's core is two CPUs.
                cpu=0.5,
                cpu_max=cpus and cpus / 2,
                memory_mib=min(memory or 1024, 1024),
                memory_max_mib=memory,
                disk_mib=_MIN_DISK // _MIB,
                disk_max_mib=disk,
            ),
            # Without a list of domains, even an empty one, look-ups may still carry data out.
            "network_policy": None
            if self.domains is None
            else {"block_all": True, "allow_domains": list(self.domains)},
            "secrets": [{"name": name, "env": env} for env, name in self.secrets.items()] or None,
            "env": {name: value for name, value in self.env.items() if name not in self.secrets},
            "region": self.region,
            "user": "root",
        }


def details(limits: Limits) -> MachineDetails:
    memory = limits["memory"].value
    # A command is stopped short of the VM's size, since the kernel might pick Daytona's daemon instead.
    for_commands = int(min(memory, 0.85 * max(memory, _MIN_MEMORY))) if memory else None
    return MachineDetails(limits=limits, command_memory=for_commands)


def secret_name(box_id: str, number: int | str) -> str:
    return f"SANDLOT_{box_id.partition('-')[2]}_{number}"


def domains(routes: tuple[Route, ...]) -> tuple[str, ...]:
    """The routes as Daytona's list of domains. Raises for one that it can't express."""
    for route in routes:
        if addresses_of(route.host) or "." not in route.host or route.ports not in (None, {80, 443}):
            raise Unsupported(
                f"Daytona can't allow just {route.shown}: it goes by public names, on ports 80 and 443 "
                f"together. {USE_HOST_EGRESS}"
            )
    return tuple(dict.fromkeys(route.host for route in routes))


def limits_of(native: v2.AsyncSandbox) -> Limits:
    def limit(size: float | None, unit: int) -> Limit:
        return Limit(value=size * unit, enforcement="enforced", how=_HOW) if size else Limit()

    return {
        "cpus": limit(native.cpu_max, 2),
        "memory": limit(native.memory_max_mib, _MIB),
        "disk": limit(native.disk_max_mib, _MIB),
        "pids": Limit(),
    }


def _limits(spec: Spec) -> Limits:
    remedy = "Daytona has no such limit. Leave it out: the VM's memory bounds its processes."
    limits: Limits = {"pids": settle_limit("pids", spec, default=None, enforced_by=None, remedy=remedy)}
    for name, default in _DEFAULTS.items():
        value = spec.limits.get(name, default)
        if value is None:
            limits[name] = Limit(how="the most that the account may have")
        elif name == "memory" and value < _MIN_MEMORY:
            remedy = "a Daytona VM has at least 512 MiB. Ask for that, or more."
            limits[name] = settle_limit(name, spec, default=None, enforced_by=None, remedy=remedy)
        elif name == "disk" and value < _MIN_DISK:
            raise Unsupported(
                "That disk limit can't be enforced: a Daytona VM has at least 10 GiB. Ask for that, or more."
            )
        elif name != "cpus":
            limits[name] = Limit(value=value // _MIB * _MIB, enforcement="enforced", how=_HOW)
        elif value == int(value) or spec.approximate_limits:
            limits[name] = Limit(value=math.ceil(value), enforcement="enforced", how=_HOW)
        else:
            raise Unsupported(
                f"The limit cpus={value:g} can't be enforced: a Daytona VM has whole CPUs. Ask for "
                f"{math.ceil(value)}, or pass approximate_limits=True to have it rounded up."
            )
    return limits


def _env(spec: Spec) -> dict[str, str]:
    """The variables that Daytona accepts, for a handle on another machine. Here the guest gets them all."""
    return {
        name: value
        for name, value in spec.env.items()
        if re.fullmatch(r"(?!DAYTONA_)[A-Za-z_][A-Za-z0-9_]*", name)
        and value.isprintable()
        and len(value) <= _MAX_VARIABLE
    }
