"""What was asked for, as the arguments of `modal.Sandbox.create`, and as `box.info`."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sandlot import Info, InvalidArgument, Limit, Unsupported
from sandlot.providers import GUEST_CAPABILITIES, Spec, settle_limit

from . import network as _network

MIB = 1 << 20
CAPABILITIES = GUEST_CAPABILITIES | {"egress", "images", "keep", "limits", "public", "snapshots"}
WAIVED = {
    7: "A command that nears the memory limit is killed, but one that gets past it first may end the box.",
    8: "A command that kills every process, the sandbox's main one included, ends the box.",
}
# Modal counts physical cores, each of two vCPUs, and has a least request for each resource.
_VCPUS_A_CORE, _LEAST_CORES, _LEAST_MIB = 2, 0.125, 128
_DEFAULTS = {"cpus": 2, "memory": 2048 * MIB}
_NOT_FOR_THE_MAIN_PROCESS = re.compile(r"PATH|BASH_ENV|LD_.*|MODAL_.*|.*\W.*|\d.*", re.ASCII | re.DOTALL)


def arguments(spec: Spec) -> dict[str, Any]:
    if spec.mounts:
        raise Unsupported("Modal can't see this machine's files. Leave out mounts, and use box.push.")
    limits, ports = _limits(spec), _ports(spec)
    runtime, region = spec.options.get("runtime"), spec.options.get("region")
    if runtime not in (None, "gvisor", "vm"):
        raise InvalidArgument(f'options["runtime"] is {runtime!r:.80}, and must be "gvisor" or "vm".')
    if not isinstance(region, str | None):
        raise InvalidArgument(f'options["region"] is {region!r:.80}, and must be a name, such as "eu".')
    # The guest is told `env` too. This copy is for whoever attaches from another machine.
    env = {name: value for name, value in spec.env.items() if not _NOT_FOR_THE_MAIN_PROCESS.fullmatch(name)}
    made: dict[str, Any] = {
        "env": env | {each.name: each.placeholder for each in spec.egress.credentials},
        "runtime": runtime,
        "region": region,
        "encrypted_ports": ports,
        **_network.arguments(spec.egress, spec.options.get("headers", {}), has_ports=bool(ports)),
    }
    # A lone number would be no limit. A request is billed even when idle, so a default asks for the least.
    if cpus := limits["cpus"].value:
        made["cpu"] = (cpus / _VCPUS_A_CORE if "cpus" in spec.limits else _LEAST_CORES, cpus / _VCPUS_A_CORE)
    if memory := int(limits["memory"].value or 0) // MIB:
        made["memory"] = (memory if "memory" in spec.limits else _LEAST_MIB, memory)
    return made


def tags(spec: Spec) -> dict[str, str]:
    """What another machine needs to describe the box. Their values are kept short and plain."""
    network, limits = spec.egress.shown, _limits(spec)
    secrets = [each.name for each in spec.egress.credentials]
    terms = repr((network, secrets, _ports(spec), spec.options.get("region"), sorted(spec.limits.items())))
    return {
        "sandlot-format": "1",
        "sandlot-network": network if isinstance(network, str) else "unknown",
        "sandlot-runtime": str(spec.options.get("runtime") or "gvisor"),
        "sandlot-terms": hashlib.sha256(terms.encode()).hexdigest()[:16],
        **{f"sandlot-{name}": str(limits[name].value or 0) for name in _DEFAULTS},
        **{f"sandlot-secret-{number}": name for number, name in enumerate(secrets)},
    }


def info(spec: Spec, on_it: Mapping[str, str]) -> Info:
    """`on_it` are the sandbox's tags. `spec` counts only if it is the one that the sandbox was made with."""
    known = tags(spec).items() <= on_it.items()
    limits: dict[Any, Limit] = _limits(spec if known else Spec())
    for name in () if known else _DEFAULTS:
        value = float(on_it.get(f"sandlot-{name}", 0))
        none = Limit() if on_it else Limit(how="as its maker set it")
        limits[name] = replace(limits[name], value=value) if value else none
    return Info(
        provider="modal",
        isolation="vm" if on_it.get("sandlot-runtime") == "vm" else "gvisor",
        network=spec.egress.shown if known else on_it.get("sandlot-network", "unknown"),
        # A rollback or a fork is a new sandbox, which must have the same walls.
        capabilities=CAPABILITIES if known else CAPABILITIES - {"snapshots"},
        limits=limits,
        waived=WAIVED,
        secrets={name: "modal" for key, name in on_it.items() if key.startswith("sandlot-secret-")},
    )


def _limits(spec: Spec) -> dict[Any, Limit]:
    for name, least, shown in (
        ("cpus", _LEAST_CORES * _VCPUS_A_CORE, "0.25"),
        ("memory", _LEAST_MIB * MIB, "128 MiB"),
    ):
        if (spec.limits.get(name) or least) < least:  # type: ignore[call-overload]
            raise Unsupported(f"The least {name} that Modal gives is {shown}. Ask for that, or more.")
    remedy = "Modal has no such limit. Leave it out."
    limits: dict[Any, Limit] = {
        name: settle_limit(
            name,
            spec,
            default=_DEFAULTS.get(name),
            enforced_by="Modal" if name in _DEFAULTS else None,
            remedy=remedy,
        )
        for name in ("cpus", "memory", "disk", "pids")
    }
    if limits["disk"].value:
        limits["disk"] = replace(limits["disk"], how="no one file can be larger")
    return limits


def _ports(spec: Spec) -> list[int]:
    ports = spec.options.get("ports", ())
    if not isinstance(ports, list | tuple) or not all(type(n) is int and 0 < n < 65536 for n in ports):
        raise InvalidArgument(f'options["ports"] is {ports!r:.80}, and must be a list such as [8000].')
    return sorted(set(ports))
