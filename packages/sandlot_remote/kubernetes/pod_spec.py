"""Writing a box's pod manifest, and reading its limits, labels and lease back from a pod."""

import json
import math
import secrets
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from sandlot import InvalidArgument, Limit, Unsupported
from sandlot.providers import Listed, Spec, settle_limit

from .api import Json
from .exec import CONTAINER
from .options import Options

Limits = dict[Literal["cpus", "memory", "disk", "pids"], Limit]

IMAGE = "python:3.12-slim"
BOX_LABEL = {"sandlot-box": "true"}
HOME = "/home/sandlot"
LEASE_ENDED = 75
# /workspace is root's, so git would distrust a repository there.
GIT_CONFIG = "[safe]\ndirectory = *\n"
_DEFAULT_CPUS, _DEFAULT_MEMORY, _DEFAULT_PIDS = 2, 2 << 30, 1024
# Boxes mostly wait, so by default a node is told to expect little of each.
_REQUESTS = {"cpu": 0.025, "memory": 128 << 20}
_DEADLINE = 24 * 3600
_NOGROUP = 65534
_FOR_ROOT = [
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
]
FOLDERS = {"workspace": "/workspace", "tmp": "/tmp", "home": HOME}

# PID 1 reaps orphans, ignores commands' signals, and ends the pod when the lease has stopped changing.
# The guest is not PID 1: its link would be written to the node's logs, and a dropped connection end the box.
_INIT = f"""
trap 'exit 0' XCPU
printf %s '{GIT_CONFIG}' >{HOME}/.gitconfig
while :; do
  read -r now rest </proc/uptime
  read -r lease </run/sandlot/lease
  [ "$lease" = "$seen" ] || seen=$lease since=${{now%.*}}
  [ "${{lease% *}}" -gt 0 ] && [ $((${{now%.*}} - since)) -gt "${{lease% *}}" ] && exit {LEASE_ENDED}
  command eval 'sleep 1'
done 2>/dev/null
"""
KILL_ALL = "kill -s XCPU 1; kill -9 -1"
"""Ends a pod's processes now. A deletion alone gives them some seconds more."""


def lease_annotation(seconds: float) -> dict[str, str]:
    """The annotation that lets a pod run that much longer. 0 is for ever."""
    return {"sandlot-lease": f"{math.ceil(seconds)} {time.time():.3f}"}


def manifest(box_id: str, spec: Spec, options: Options, seconds: float) -> Json:
    # The kernel counts processes for each user across the node, so each box has a user of its own.
    user = 10**8 + secrets.randbelow(10**9) if options.user is None else options.user
    limits = _limits(spec, options)
    labels = Listed.labels_for(box_id, spec)
    # The user's labels may be any text, and as the pod's own they could draw a Service or a policy to it.
    about = {"format": 1, "labels": labels, "ttl": spec.ttl, "pids": limits["pids"].value}
    annotations = {"sandlot-about": json.dumps(about), **lease_annotation(seconds)}
    annotations["sandlot-passwd"] = (
        f"root:x:0:0::/root:/bin/sh\nsandlot:x:{user}:{_NOGROUP}::{HOME}:/bin/sh\n"
    )
    own = {name: labels[name] for name in ("sandlot-box", "sandlot-id", "sandlot-keep")}
    pod: Json = {
        **{str(key): value for key, value in options.pod.items()},
        "runtimeClassName": options.runtime_class,
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _deadline(spec, options),
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": user != 0,
            "runAsUser": user,
            "runAsGroup": _NOGROUP if user else 0,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [
            *({"name": name, "emptyDir": {}} for name in FOLDERS),
            {"name": "sandlot", "downwardAPI": {"items": [_as_file("lease"), _as_file("passwd")]}},
        ],
        "containers": [_container(spec, options, limits, as_root=user == 0)],
    }
    if spec.snapshot and spec.snapshot.get("workdir"):
        pod["volumes"].append({"name": "workdir", "emptyDir": {}})
    if spec.snapshot and spec.snapshot["architecture"]:
        # One digest can stand for images of several architectures, and the snapshot's programs suit only one.
        chosen = pod.get("nodeSelector") or {}
        if isinstance(chosen, dict):
            pod["nodeSelector"] = {"kubernetes.io/arch": spec.snapshot["architecture"], **chosen}
    if options.network_policy != "ignore":
        # So that a look-up fails at once, and does not wait for packets that were dropped.
        pod |= {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}
    return {"metadata": {"name": box_id, "labels": own, "annotations": annotations}, "spec": pod}


def _container(spec: Spec, options: Options, limits: Limits, *, as_root: bool) -> Json:
    cpus = limits["cpus"].value
    maximum = {"cpu": cpus and int(cpus * 1000 + 1e-6) / 1000, "memory": limits["memory"].value}
    maximum["ephemeral-storage"] = limits["disk"].value
    requests = {name: min(value, maximum[name] or value) for name, value in _REQUESTS.items()}
    mounts = [{"name": name, "mountPath": path} for name, path in FOLDERS.items()]
    if spec.snapshot and spec.snapshot["other_home"]:
        # Scripts and virtual environments have the path that the home folder had where they were made.
        mounts.append({"name": "home", "mountPath": spec.snapshot["other_home"]})
    if spec.snapshot and spec.snapshot.get("workdir"):
        mounts.append({"name": "workdir", "mountPath": spec.snapshot["workdir"]})
    mounts.append({"name": "sandlot", "mountPath": "/run/sandlot"})
    if not as_root:
        mounts.append({"name": "sandlot", "mountPath": "/etc/passwd", "subPath": "passwd"})
    return {
        "name": CONTAINER,
        "image": spec.snapshot["image"] if spec.snapshot else spec.image or IMAGE,
        # The kubelet would take "$$" and "$(" for its own.
        "command": ["sh", "-c", _INIT.replace("$", "$$")],
        "workingDir": "/workspace",
        "env": [{"name": "HOME", "value": HOME}, {"name": "PIP_BREAK_SYSTEM_PACKAGES", "value": "1"}],
        "volumeMounts": mounts,
        "resources": {
            "limits": {name: str(value) for name, value in maximum.items() if value},
            "requests": {name: str(value) for name, value in [*requests.items(), *options.requests.items()]},
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": not as_root,
            "capabilities": {"drop": ["ALL"], "add": _FOR_ROOT if as_root else []},
        },
    }


def _as_file(name: str) -> Json:
    return {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['sandlot-{name}']"}}


def _deadline(spec: Spec, options: Options) -> int | None:
    """The pod's activeDeadlineSeconds. The kubelet enforces it whatever happens, but it can't be extended."""
    if options.deadline and spec.ttl and options.deadline < spec.ttl:
        raise InvalidArgument("options['deadline'] would end the box before its ttl. Leave one of them out.")
    by_default = spec.ttl + options.start_timeout + 60 if spec.ttl else None if spec.keep else _DEADLINE
    seconds = options.deadline or by_default
    return min(math.ceil(seconds), 2**31 - 1) if seconds else None


def _limits(spec: Spec, options: Options) -> Limits:
    counted = options.user is None and not options.runtime_class
    return {
        "cpus": settle_limit("cpus", spec, default=_DEFAULT_CPUS, enforced_by="cgroup", remedy=""),
        "memory": settle_limit("memory", spec, default=_DEFAULT_MEMORY, enforced_by="cgroup", remedy=""),
        "disk": settle_limit(
            "disk", spec, default=None, enforced_by=None, remedy="the kubelet only polls, and evicts the pod."
        ),
        "pids": settle_limit(
            "pids",
            spec,
            default=_DEFAULT_PIDS if counted else None,
            enforced_by="RLIMIT_NPROC" if counted else None,
            remedy="it needs the default user and runtime. The kubelet's podPidsLimit holds for any pod.",
        ),
    }


def limits_of(pod: Json) -> Limits:
    """The limits as the cluster admitted them, which a LimitRange or a webhook may have changed."""
    from kubernetes import utils

    parse_quantity: Any = utils.parse_quantity
    admitted = container_of(pod)["resources"].get("limits", {})
    given = {name: float(parse_quantity(text)) for name, text in admitted.items()}

    def limit(value: float | None, how: str, *, exactly: bool = True) -> Limit:
        return (
            Limit(value=value, enforcement="enforced" if exactly else "approximate", how=how)
            if value
            else Limit()
        )

    return {
        "cpus": limit(given.get("cpu"), "the container's cgroup"),
        "memory": limit(int(given.get("memory", 0)), "the container's cgroup"),
        "disk": limit(
            int(given.get("ephemeral-storage", 0)), "polled, and the pod is evicted", exactly=False
        ),
        "pids": limit(about(pod)["pids"], "RLIMIT_NPROC of the box's own user"),
    }


def require_as_asked(pod: Json, spec: Spec, options: Options) -> None:
    """Raise `Unsupported` if the cluster made the pod weaker than was asked."""
    for name, limit in limits_of(pod).items():
        asked = spec.limits.get(name)
        if asked and (limit.value or math.inf) > asked and not spec.approximate_limits:
            raise Unsupported(
                f"The cluster raised the limit {name} from {asked:g} to {limit.value or 'none'}. "
                "Ask for that, or pass approximate_limits=True."
            )
    if options.runtime_class and pod["spec"].get("runtimeClassName") != options.runtime_class:
        raise Unsupported(
            f"The cluster took the RuntimeClass {options.runtime_class!r} off the pod. Ask why."
        )


def container_of(pod: Json) -> Json:
    """The box's container in a pod's spec. A webhook may have added others."""
    return dict(next(each for each in pod["spec"]["containers"] if each["name"] == CONTAINER))


def other_home(pod: Json) -> str | None:
    """The second path of a pod's home folder, if it has one."""
    paths = (each["mountPath"] for each in container_of(pod)["volumeMounts"] if each["name"] == "home")
    return next((path for path in paths if path != HOME), None)


def workdir(pod: Json) -> str | None:
    """The WORKDIR of a loaded snapshot, if the pod has a writable folder of its own there."""
    return next(
        (each["mountPath"] for each in container_of(pod)["volumeMounts"] if each["name"] == "workdir"), None
    )


def annotations(pod: Json) -> Mapping[str, str]:
    return dict(pod["metadata"].get("annotations", {}))


def about(pod: Json) -> Json:
    """What `manifest` recorded: the format, the labels, the ttl and the limit on processes."""
    return dict(json.loads(annotations(pod).get("sandlot-about", "{}")))


def listed(pod: Json) -> Listed | None:
    facts = about(pod)
    created = datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
    # A kept box's lease is renewed for the last time when its ttl begins.
    kept = pod["metadata"]["labels"].get("sandlot-keep") == "true"
    expires = facts.get("ttl") and facts["ttl"] + (last_lease(pod)[1] if kept else created)
    return Listed.from_labels(facts.get("labels", {}), running=True, created=created, expires=expires)


def last_lease(pod: Json) -> tuple[float, float]:
    """The length of the pod's latest lease, and when it began."""
    seconds, since = annotations(pod).get("sandlot-lease", "0 0").split()
    return float(seconds), float(since)
