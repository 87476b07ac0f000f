"""What an engine can enforce, and the container that a box is."""

import json
import time
from dataclasses import dataclass, replace
from typing import Any, Self

from ...base.errors import InvalidArgument, Unavailable, Unsupported
from ...base.sizes import GIB, MIB
from ...boxes.limits import settle_limit
from ...model.info import Limit
from ...model.spec import LimitName, Spec
from ..labels import Listed
from .container import ARGV, Kernel, Runtime
from .engine import Engine

FORMAT = 1
# An image's labels, and so a snapshot's, mix with the container's. This one says which are the box's.
_TERMS = "sandlot-terms"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_PERIOD = 100_000
_FIRST_ANSWER = 30.0
# What a package manager needs, to own files and to drop to another user.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"]
_CONTROLLERS = {
    "cpus": ("CpuCfsQuota", "cpu"),
    "memory": ("MemoryLimit", "memory"),
    "pids": ("PidsLimit", "pids"),
}
DELEGATE = "A rootless engine needs cgroup v2, and `Delegate=cpu memory pids` for user@.service."
_NO_CGROUP = f"the engine has no cgroup for it. {DELEGATE}"
_NO_QUOTA = (
    "the engine has no quotas. Docker has them on XFS that is mounted with pquota, for images with no VOLUME."
)


@dataclass(frozen=True, kw_only=True)
class Facts:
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
        info = await engine.call("GET /info", patience=_FIRST_ANSWER)
        if not isinstance(info, dict) or info.get("OSType") != "linux":
            raise Unavailable(f"{engine} does not run Linux containers. Switch it to those.")
        security, podman = str(info.get("SecurityOptions")), "BuildahVersion" in info
        version = str(info.get("CgroupVersion") or 1)
        held = {name: controller for name, (flag, controller) in _CONTROLLERS.items() if info.get(flag)}
        if podman and "name=rootless" in security:
            # It claims every limit, and passes over those that it can't set.
            host = (await engine.call("GET /v4.0.0/libpod/info"))["host"]
            delegated = (host.get("cgroupControllers") or ()) if version == "2" else ()
            held = {name: controller for name, controller in held.items() if controller in delegated}
        return cls(
            podman=podman,
            version=str(info["ServerVersion"]),
            kernel=str(info["KernelVersion"]),
            architecture=_ARCHITECTURES.get(info["Architecture"]) or str(info["Architecture"]),
            cores=info["NCPU"],
            memory=info["MemTotal"],
            cgroups=dict.fromkeys(held if info.get("CgroupDriver") != "none" else (), f"cgroup v{version}"),
            on_xfs=info.get("Driver") == "overlay2" and ["Backing Filesystem", "xfs"] in info["DriverStatus"],
            seccomp="name=seccomp" in security and "unconfined" not in security,
            runtimes=list(info.get("Runtimes") or ()),
            default_runtime=str(info.get("DefaultRuntime")),
        )


@dataclass(frozen=True, kw_only=True)
class Terms:
    """A box's limits, and who holds each: the engine, with `resources`, or the guest, with `settings`."""

    limits: dict[LimitName, Limit]
    resources: dict[str, Any]
    settings: dict[str, Any]


def plan(spec: Spec, facts: Facts, kernel: Kernel, *, quotas: bool) -> Terms:
    methods = {**facts.cgroups, **({"disk": "XFS project quota"} if quotas and "disk" in spec.limits else {})}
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
    held = {name: limit.value for name, limit in limits.items() if limit.value and name in methods}
    resources: dict[str, Any] = {"PidsLimit": -1} if "pids" in facts.cgroups else {}
    settings: dict[str, Any] = {"own_disk": "disk" in held}
    if "cpus" in held:
        resources |= {"CpuPeriod": _PERIOD, "CpuQuota": round(held["cpus"] * _PERIOD)}
    if "disk" in held:
        resources["StorageOpt"] = {"size": str(int(held["disk"]))}
        # /etc/hosts and its like are files of the engine's, outside the quota.
        settings["file_size"] = int(held["disk"])
    memory, ceiling = int(limits["memory"].value or 0), int(held.get("memory", 0))
    if kernel == "gvisor":
        settings["pids"] = held.get("pids")
        if spec.limits.get("pids"):
            # Each user that a command became would get an allowance of its own.
            resources["CapAdd"] = [name for name in _CAPABILITIES if name != "SETUID"]
        # To the host, gVisor is one program, which the cgroup kills whole. So the guest must act first.
        if ceiling:
            settings["watch_memory"] = max(16 * MIB, int(memory * 0.9) - 64 * MIB)
        elif memory and "memory" in facts.cgroups:
            ceiling = memory * 3 // 2 + 512 * MIB
    elif "pids" in held:
        resources["PidsLimit"] = int(held["pids"])
    if ceiling:
        resources |= {"Memory": ceiling, "MemorySwap": ceiling}
    # Files in memory can't be killed, so they must leave room for processes.
    resources["ShmSize"] = min(GIB, memory // 4 or GIB)
    return Terms(limits=limits, resources=resources, settings=settings)


def mounts(spec: Spec, engine: Engine, facts: Facts, runtime: Runtime) -> dict[str, Any]:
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
        if odd := [path for pair in spec.mounts.items() for path in map(str, pair) if ":" in path[2:]]:
            raise Unsupported(f"mounts: Podman can't mount a path that has a colon, as {odd[0]!r} does.")
        return {"Binds": [f"{source}:{target}:ro,bind" for target, source in spec.mounts.items()]}
    bind = {"Type": "bind", "ReadOnly": True, "BindOptions": {"NonRecursive": True}}
    return {
        "Mounts": [{**bind, "Source": str(path), "Target": target} for target, path in spec.mounts.items()]
    }


def container(labels: dict[str, str], host: dict[str, Any], facts: Facts, runtime: Runtime) -> dict[str, Any]:
    """The box's variables are not here, where the engine would store and show them."""
    proxies = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "no")] if facts.podman else []
    return {
        "Entrypoint": ARGV,
        "Cmd": [],
        "User": "0:0",
        # Docker makes this folder. If /tmp were empty, gVisor would hold it in memory, and in no snapshot.
        "WorkingDir": "/tmp/.sandlot" if runtime.kernel == "gvisor" and not facts.podman else "/",
        "Hostname": "box",
        "Labels": labels,
        # Podman hands its own on, passwords and all.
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
            # Its output is the link, which has every file that is read.
            "LogConfig": {"Type": "none"},
            **({} if runtime.name == facts.default_runtime else {"Runtime": runtime.name}),
            **host,
        },
    }


def labels(box_id: str, spec: Spec) -> dict[str, str]:
    own = Listed.labels_for(box_id, spec)
    terms = {"format": FORMAT, "labels": own, "created": time.time(), "ttl": spec.ttl}
    terms |= {"limits": dict(spec.limits), "approximate": spec.approximate_limits}
    return {**own, _TERMS: json.dumps(terms)}


def recall(spec: Spec, labels: dict[str, str]) -> Spec:
    """A box's limits are known to its container, whichever machine made it."""
    terms = json.loads(labels[_TERMS])
    return replace(spec, limits=terms["limits"], approximate_limits=terms["approximate"])


def listed(entry: dict[str, Any]) -> Listed | None:
    """None for a container that is no box, such as one that somebody started from a snapshot's image."""
    try:
        terms = json.loads(entry["Labels"][_TERMS])
        box = Listed.from_labels(
            terms["labels"],
            running=entry["State"] in ("running", "paused"),
            created=terms["created"],
            expires=terms["ttl"] and terms["created"] + terms["ttl"],
        )
        named = box and any(name.lstrip("/").startswith(box.id) for name in entry["Names"])
        return box if named and terms["format"] == FORMAT else None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
