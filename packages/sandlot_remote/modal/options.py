"""What was asked for, as the arguments of `modal.Sandbox.create`, and as `box.info`."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sandlot import InvalidArgument, Limit, Unsupported
from sandlot.providers import MachineDetails, Spec, settle_limit

from .network import policy_arguments

MIB = 1 << 20
# Modal counts physical cores, each of two vCPUs, and has a minimum request for each resource.
_VCPUS_A_CORE, _MIN_CORES, _MIN_MIB = 2, 0.125, 128
_DEFAULTS = {"cpus": 2, "memory": 2048 * MIB}
_NOT_FOR_THE_MAIN_PROCESS = re.compile(r"PATH|BASH_ENV|LD_.*|MODAL_.*|.*\W.*|\d.*", re.ASCII | re.DOTALL)


def create_arguments(spec: Spec) -> dict[str, Any]:
    """The arguments of `modal.Sandbox.create`. Raises for what Modal can't do."""
    limits, ports = _limits(spec), _ports(spec)
    runtime, region = spec.options.get("runtime"), spec.options.get("region")
    if runtime not in (None, "gvisor", "vm"):
        raise InvalidArgument(f'options["runtime"] is {runtime!r:.80}, and must be "gvisor" or "vm".')
    if not isinstance(region, str | None):
        raise InvalidArgument(f'options["region"] is {region!r:.80}, and must be a name, such as "eu".')
    # The guest is told `env` too. This copy is for whoever attaches from another machine.
    env = {name: value for name, value in spec.env.items() if not _NOT_FOR_THE_MAIN_PROCESS.fullmatch(name)}
    arguments: dict[str, Any] = {
        "env": env | {each.name: each.placeholder for each in spec.egress.credentials},
        "runtime": runtime,
        "region": region,
        "encrypted_ports": ports,
        **policy_arguments(spec.egress, spec.options.get("headers", {}), has_ports=bool(ports)),
    }
    # A lone number would be no limit. A request is billed even when idle, so a default asks for the minimum.
    if cpus := limits["cpus"].value:
        arguments["cpu"] = (
            cpus / _VCPUS_A_CORE if "cpus" in spec.limits else _MIN_CORES,
            cpus / _VCPUS_A_CORE,
        )
    if memory := int(limits["memory"].value or 0) // MIB:
        arguments["memory"] = (memory if "memory" in spec.limits else _MIN_MIB, memory)
    return arguments


def tags_for(spec: Spec) -> dict[str, str]:
    """The tags that another machine needs to describe the box. Their values are kept short and plain."""
    network, limits = spec.egress.shown, _limits(spec)
    secrets = [each.name for each in spec.egress.credentials]
    asked = repr((network, secrets, _ports(spec), spec.options.get("region"), sorted(spec.limits.items())))
    return {
        "sandlot-format": "1",
        "sandlot-network": network if isinstance(network, str) else "unknown",
        "sandlot-runtime": str(spec.options.get("runtime") or "gvisor"),
        "sandlot-terms": hashlib.sha256(asked.encode()).hexdigest()[:16],
        **{f"sandlot-{name}": str(limits[name].value or 0) for name in _DEFAULTS},
        **{f"sandlot-secret-{number}": name for number, name in enumerate(secrets)},
    }


def details(spec: Spec, tags: Mapping[str, str]) -> MachineDetails:
    """Describe a sandbox by its tags, and by `spec` if that is the one that it was made with."""
    known = tags_for(spec).items() <= tags.items()
    limits = _limits(spec if known else Spec())
    for name in () if known else _DEFAULTS:
        value = float(tags.get(f"sandlot-{name}", 0))
        unlimited = Limit() if tags else Limit(how="as its maker set it")
        limits[name] = replace(limits[name], value=value) if value else unlimited
    memory = limits["memory"].value
    return MachineDetails(
        isolation="vm" if tags.get("sandlot-runtime") == "vm" else "gvisor",
        network=spec.egress.shown if known else tags.get("sandlot-network"),
        # A rollback or a fork is a new sandbox, which needs the same policy and secrets.
        lacks=frozenset() if known else frozenset({"snapshots"}),
        limits=limits,
        secrets=[name for key, name in tags.items() if key.startswith("sandlot-secret-")],
        # At the limit itself, Modal may end the whole sandbox.
        command_memory=int(memory * 0.95) - 32 * MIB if memory else None,
    )


def _limits(spec: Spec) -> dict[Any, Limit]:
    for name, minimum, shown in (
        ("cpus", _MIN_CORES * _VCPUS_A_CORE, "0.25"),
        ("memory", _MIN_MIB * MIB, "128 MiB"),
    ):
        if (spec.limits.get(name) or minimum) < minimum:  # type: ignore[call-overload]
            raise Unsupported(f"The minimum {name} on Modal is {shown}. Ask for that, or more.")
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
