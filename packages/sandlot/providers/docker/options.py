"""What an engine can enforce, and the container that a box is."""

import json
import time
from dataclasses import dataclass, replace
from typing import Any, Self

from ...base.architectures import ARCHITECTURES
from ...base.errors import InvalidArgument, Unavailable, Unsupported
from ...base.sizes import GIB, MIB
from ...boxes.limits import settle_limit
from ...model.info import Limit
from ...model.spec import LimitName, Spec
from ..labels import Listed
from .container import ARGV, HOSTNAME, Runtime
from .engine import Engine

FORMAT = 1
# An image's labels, and so a snapshot's, mix with the container's. This one says which are the box's.
_SPEC_LABEL = "sandlot-terms"
_PERIOD = 100_000
_INFO_TIMEOUT = 30.0
# Docker's defaults, less those that reach beyond the container or open more of the kernel: AUDIT_WRITE, MKNOD
# and NET_RAW.
_CAPABILITIES = [
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
]
_CONTROLLERS = {
    "cpus": ("CpuCfsQuota", "cpu"),
    "memory": ("MemoryLimit", "memory"),
    "pids": ("PidsLimit", "pids"),
}
DELEGATION_HINT = "A rootless engine needs cgroup v2, and `Delegate=cpu memory pids` for user@.service."
_NO_CGROUP = f"the engine has no cgroup for it. {DELEGATION_HINT}"
_NO_QUOTA = (
    "the engine has no quotas. Docker has them on XFS that is mounted with pquota, for images with no VOLUME."
)


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What an engine says about itself and its machine."""

    podman: bool
    version: str
    kernel: str
    architecture: str
    cores: int
    memory: int
    cgroups: dict[str, str]
    """How each limit is enforced, of those that can be."""
    on_xfs: bool
    seccomp: bool
    runtimes: list[str]
    default_runtime: str

    @classmethod
    async def of(cls, engine: Engine) -> Self:
        info = await engine.call("GET /info", timeout=_INFO_TIMEOUT)
        if not isinstance(info, dict) or info.get("OSType") != "linux":
            raise Unavailable(f"{engine} does not run Linux containers. Switch it to those.")
        security, podman = str(info.get("SecurityOptions")), "BuildahVersion" in info
        version = str(info.get("CgroupVersion") or 1)
        enforced = {name: controller for name, (flag, controller) in _CONTROLLERS.items() if info.get(flag)}
        if podman and "name=rootless" in security:
            # It claims every limit, and ignores those that it can't set.
            host = (await engine.call("GET /v4.0.0/libpod/info"))["host"]
            delegated = (host.get("cgroupControllers") or ()) if version == "2" else ()
            enforced = {name: controller for name, controller in enforced.items() if controller in delegated}
        return cls(
            podman=podman,
            version=str(info["ServerVersion"]),
            kernel=str(info["KernelVersion"]),
            architecture=ARCHITECTURES.get(info["Architecture"]) or str(info["Architecture"]),
            cores=info["NCPU"],
            memory=info["MemTotal"],
            cgroups=dict.fromkeys(
                enforced if info.get("CgroupDriver") != "none" else (), f"cgroup v{version}"
            ),
            on_xfs=info.get("Driver") == "overlay2" and ["Backing Filesystem", "xfs"] in info["DriverStatus"],
            seccomp="name=seccomp" in security and "unconfined" not in security,
            runtimes=list(info.get("Runtimes") or ()),
            default_runtime=str(info.get("DefaultRuntime")),
        )


@dataclass(frozen=True, kw_only=True)
class ContainerPlan:
    """A box's runtime and limits. The engine enforces `resources`, and the guest `settings`."""

    runtime: Runtime
    limits: dict[LimitName, Limit]
    resources: dict[str, Any]
    settings: dict[str, Any]
    engine_cores: int


def plan(spec: Spec, facts: EngineInfo, runtime: Runtime, *, quotas: bool) -> ContainerPlan:
    """Decide how each limit is enforced. `quotas` says whether the engine can limit a disk."""
    kernel, methods = runtime.kernel, dict(facts.cgroups)
    if quotas and "disk" in spec.limits:
        methods["disk"] = "XFS project quota"
    if kernel != "host":
        # The host's cgroup would count the runtime's threads, and not the box's processes.
        methods.pop("pids", None)
    if kernel == "gvisor":
        methods["pids"] = "gVisor's RLIMIT_NPROC" + ("" if "pids" in spec.limits else ", for each user")
        if spec.approximate_limits or "memory" not in spec.limits:
            methods.pop("memory", None)
    defaults: dict[LimitName, float | None] = {
        "cpus": max(1, facts.cores * 0.75) if "cpus" in methods else None,
        "memory": min(2 * GIB, facts.memory // 2 // MIB * MIB),
        "disk": 10 * GIB,
        "pids": 1024 if "pids" in methods else None,
    }
    remedies = {"disk": _NO_QUOTA} | ({"pids": "Kata does not pass it on."} if kernel == "vm" else {})
    limits = {
        name: settle_limit(
            name,
            # Nothing here can stand in for a share of the cores.
            replace(spec, approximate_limits=False) if name == "cpus" else spec,
            default=default,
            enforced_by=methods.get(name),
            remedy=remedies.get(name, _NO_CGROUP),
        )
        for name, default in defaults.items()
    }
    enforced = {name: limit.value for name, limit in limits.items() if limit.value and name in methods}
    resources: dict[str, Any] = {"PidsLimit": -1} if "pids" in facts.cgroups else {}
    settings: dict[str, Any] = {"own_disk": "disk" in enforced}
    if kernel == "host":
        # Images and snapshots are an overlay's lower layers.
        settings["hold_renames"] = True
    if "cpus" in enforced:
        resources |= {"CpuPeriod": _PERIOD, "CpuQuota": round(enforced["cpus"] * _PERIOD)}
    if "disk" in enforced:
        resources["StorageOpt"] = {"size": str(int(enforced["disk"]))}
        # /etc/hosts and its like are files of the engine's, outside the quota.
        settings["file_size"] = int(enforced["disk"])
    memory, ceiling = int(limits["memory"].value or 0), int(enforced.get("memory", 0))
    if kernel == "gvisor":
        settings["pids"] = enforced.get("pids")
        if spec.limits.get("pids"):
            # Each user that a command became would get an allowance of its own.
            resources["CapAdd"] = [name for name in _CAPABILITIES if name != "SETUID"]
        # To the host, gVisor is one program, which the cgroup kills whole. So the guest must act first.
        if ceiling:
            settings["watch_memory"] = max(16 * MIB, int(memory * 0.9) - 64 * MIB)
        elif memory and "memory" in facts.cgroups:
            ceiling = memory * 3 // 2 + 512 * MIB
    elif "pids" in enforced:
        resources["PidsLimit"] = int(enforced["pids"])
    if ceiling:
        resources |= {"Memory": ceiling, "MemorySwap": ceiling}
    # Files in memory can't be killed, so they must leave room for processes.
    resources["ShmSize"] = min(GIB, memory // 4 or GIB)
    return ContainerPlan(
        runtime=runtime, limits=limits, resources=resources, settings=settings, engine_cores=facts.cores
    )


def mounts(spec: Spec, engine: Engine, facts: EngineInfo, runtime: Runtime) -> dict[str, Any]:
    """Return the part of `HostConfig` that makes the box's read-only mounts."""
    if spec.mounts and runtime.kernel != "host":
        # runsc 20240729 lets a box empty a file in a read-only mount, by opening it with O_TRUNC.
        raise Unsupported(f"mounts can't be relied on to stay read-only under {runtime.name}. Use push.")
    if spec.mounts and not engine.address.is_local:
        raise Unsupported(f"{engine} is on another machine, so it can't have mounts from this one. Use push.")
    for target in spec.mounts:
        if target.split("/")[1] in ("", "proc", "dev", "sys"):
            raise InvalidArgument(
                f"mounts: {target!r} clashes with the box's own. Try a path such as '/data'."
            )
    # Not recursive, because what is mounted below the source would stay writable.
    if facts.podman:
        if invalid := [path for pair in spec.mounts.items() for path in map(str, pair) if ":" in path[2:]]:
            raise Unsupported(f"mounts: Podman can't mount a path that has a colon, as {invalid[0]!r} does.")
        return {"Binds": [f"{source}:{target}:ro,bind" for target, source in spec.mounts.items()]}
    bind = {"Type": "bind", "ReadOnly": True, "BindOptions": {"NonRecursive": True}}
    return {
        "Mounts": [{**bind, "Source": str(path), "Target": target} for target, path in spec.mounts.items()]
    }


def container_config(
    labels: dict[str, str], plan: ContainerPlan, mounts: dict[str, Any], facts: EngineInfo
) -> dict[str, Any]:
    """Return the body of a create request. It lacks the box's variables, which the engine would store."""
    proxies = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "no")] if facts.podman else []
    return {
        "Entrypoint": ARGV,
        "Cmd": [],
        "User": "0:0",
        # Docker makes this folder. If /tmp were empty, gVisor would hold it in memory, and in no snapshot.
        "WorkingDir": "/tmp/.sandlot" if plan.runtime.kernel == "gvisor" and not facts.podman else "/",
        "Hostname": HOSTNAME,
        "Labels": labels,
        # Podman would pass on its own proxy variables, which may hold passwords.
        "Env": [f"{name}=" for each in proxies for name in (each, each.upper())],
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGKILL",
        "StopTimeout": 0,
        # Its input ends when its keeper does, however that ends, and so does the container.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
        "HostConfig": {
            "NetworkMode": "none",
            "IpcMode": "private",
            "Init": False,
            "CapDrop": ["ALL"],
            "CapAdd": _CAPABILITIES,
            "SecurityOpt": ["no-new-privileges"],
            # A log would store all that the guest sends, and so every file that is read.
            "LogConfig": {"Type": "none"},
            **({} if plan.runtime.name == facts.default_runtime else {"Runtime": plan.runtime.name}),
            **plan.resources,
            **mounts,
        },
    }


def labels(box_id: str, spec: Spec) -> dict[str, str]:
    own = Listed.labels_for(box_id, spec)
    stored = {"format": FORMAT, "labels": own, "created": time.time(), "ttl": spec.ttl}
    stored |= {"limits": dict(spec.limits), "approximate": spec.approximate_limits}
    return {**own, _SPEC_LABEL: json.dumps(stored)}


def with_stored_limits(spec: Spec, labels: dict[str, str]) -> Spec:
    """Put the limits from a container's labels in `spec`, which may be empty on another machine."""
    stored = json.loads(labels[_SPEC_LABEL])
    return replace(spec, limits=stored["limits"], approximate_limits=stored["approximate"])


def listed(entry: dict[str, Any]) -> Listed | None:
    """Describe a listed container. None if it is no box, as when somebody ran a snapshot's image."""
    try:
        stored = json.loads(entry["Labels"][_SPEC_LABEL])
        box = Listed.from_labels(
            stored["labels"],
            running=entry["State"] in ("running", "paused"),
            created=stored["created"],
            expires=stored["ttl"] and stored["created"] + stored["ttl"],
        )
        named = box and any(name.lstrip("/").startswith(box.id) for name in entry["Names"])
        return box if named and stored["format"] == FORMAT else None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
