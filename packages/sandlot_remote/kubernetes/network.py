"""Checking that a box's network is closed. A cluster accepts a NetworkPolicy even if nothing enforces it.

So it takes a policy that denies everything, no other that opens it again, and either the operator's word or
an experiment: a control pod that the policy leaves alone reaches the cluster's API Service or its own node,
and the box, before it runs anything of the user's, reaches neither.
"""

import asyncio
import contextlib
import copy
import hashlib
import json
import logging
import os
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from sandlot import AuthFailed, Conflict, NotFound, SandlotError, Unavailable, Unsupported, state_folder
from sandlot.providers import finish, retry

from . import lifecycle
from .api import Api, Json
from .exec import run_script
from .pod_spec import BOX_LABEL

POLICY = "sandlot-deny-all"
_ENFORCED = "sandlot-enforced"
CONTROL_LABEL = {"sandlot-control": "true"}
# For how long a plugin may take to apply the policy to a new pod.
SETTLING_TIME = 15.0
_CONTROL_MAX_AGE = 3600.0
_TARGETS = {"api": "the cluster's API Service", "node": "its own node"}
_USE_IGNORE = 'With options={"network_policy": "ignore"} you get a box whose network is unknown.'
_USE_TRUST = 'If you know that it is closed, pass options={"network_policy": "trust"}.'

_DIAL = """
import os, socket, sys
try:
    socket.create_connection((sys.argv[2], int(sys.argv[3])), 0.5)
except OSError:
    # A refusal counts as closed, since some plugins reject and others drop.
    os.write(1, (sys.argv[1] + "=closed ").encode())
else:
    os.write(1, (sys.argv[1] + "=open ").encode())
"""
# A target that is reported neither way, as when a program is missing, is no evidence.
_PROBE = """
program=$1
dial() {
  if command -v python3 >/dev/null; then
    python3 -I -S -c "$program" "$@"
    return
  elif command -v bash >/dev/null; then
    bash -c '{ sleep 1; kill $$; } >/dev/null 2>&1 & exec 3<>"/dev/tcp/$0/$1" && exit 0; exit 1' "$2" "$3"
  else
    nc -w 1 "$2" "$3" </dev/null >/dev/null
  fi
  case $? in 0) echo "$1=open" ;; 1 | 143) echo "$1=closed" ;; esac
}
[ -z "$KUBERNETES_SERVICE_HOST" ] || dial api "$KUBERNETES_SERVICE_HOST" "$KUBERNETES_SERVICE_PORT" &
dial node "$2" 10250 &
wait
"""

_locks: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()


async def require_policy(api: Api, labels: Mapping[str, str], *, create: bool) -> Json:
    """Find, or create, the policy that closes the network of a pod with these labels."""
    policies = await retry(lambda: api.items("networkpolicies"))
    policies = [each for each in policies if _selects(each["spec"].get("podSelector", {}), labels)]
    for policy in policies:
        if any(policy["spec"].get(way.lower()) for way in policy["spec"]["policyTypes"]):
            raise Unsupported(
                f"The NetworkPolicy {policy['metadata']['name']!r} in {api.address.namespace!r} "
                "would open the box's network, since policies add up. Use a namespace of sandlot's own, or "
                f"have that policy leave out pods with the label sandlot-box. {_USE_IGNORE}"
            )
    closing = [each for each in policies if {"Ingress", "Egress"} <= set(each["spec"]["policyTypes"])]
    if closing:
        return max(closing, key=is_marked_enforced)
    if create:
        denial = {"podSelector": {"matchLabels": BOX_LABEL}, "policyTypes": ["Ingress", "Egress"]}
        body = {"metadata": {"name": POLICY}, "spec": denial}
        try:
            return await retry(lambda: api.call("POST", "networkpolicies", body))
        except NotFound as error:
            raise Unavailable(f"{error} Create it, or name another in options['namespace'].") from None
        except Conflict:
            return await require_policy(api, labels, create=False)
        except AuthFailed:
            pass
    raise Unsupported(
        f"No NetworkPolicy in the namespace {api.address.namespace!r} closes a box's network, and sandlot "
        f"could not add one. Have {POLICY} from deploy/kubernetes.yaml applied there. {_USE_IGNORE}"
    )


def is_marked_enforced(policy: Json) -> bool:
    return bool(policy["metadata"].get("annotations", {}).get(_ENFORCED) == "true")


async def require_control(api: Api, manifest: Json, policy: Json, timeout: float) -> None:
    """Check with a control pod that the probe, in this image and on these nodes, can see an open network."""
    pod = manifest["spec"]
    inputs = [policy["metadata"]["uid"], pod["containers"][0]["image"]]
    inputs += [pod.get(key) for key in ("runtimeClassName", "nodeSelector", "affinity", "tolerations")]
    digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]
    passed = state_folder("cache") / f"kubernetes-{digest}"
    async with _locks.setdefault(passed, asyncio.Lock()):
        with contextlib.suppress(FileNotFoundError):
            if 0 <= time.time() - passed.stat().st_mtime < _CONTROL_MAX_AGE:
                return
        control = copy.deepcopy(manifest)
        name = control_of(manifest["metadata"]["name"])
        control["metadata"] |= {"name": name, "labels": CONTROL_LABEL}
        control["spec"]["activeDeadlineSeconds"] = int(timeout) + 120
        try:
            await lifecycle.submit(api, control)
            running = await lifecycle.wait_until_running(api, name, timeout)
            async with lifecycle.unless_ended(api, name):
                seen = await _probe(api, running, until="open")
        finally:
            try:
                await finish(lifecycle.delete(api, name))
            except SandlotError as error:
                logging.getLogger("sandlot").warning(
                    "The control pod is left for a later clean-up. %s", error
                )
        if "open" not in seen.values():
            _refuse(
                "a control pod, which the policy leaves alone, reaches neither the API Service nor its node",
                f"Let pods with the label sandlot-control reach one of them. {_USE_TRUST}",
            )
        passed.mkdir(exist_ok=True)
        os.utime(passed)


async def require_closed(api: Api, pod: Json) -> None:
    """Raise `Unsupported` if the pod can reach the API Service or its node."""
    seen = await _probe(api, pod, until="closed")
    reached = " and ".join(_TARGETS[target] for target in _TARGETS if seen[target] == "open")
    if seen["api"] == "open":
        remedy = "Install a network plugin that enforces NetworkPolicy, such as Calico or Cilium."
        _refuse(f"in spite of its NetworkPolicy, the pod reaches {reached}", remedy)
    if reached:
        remedy = 'Close that in the network plugin, or accept it with options={"network_policy": "trust"}.'
        _refuse(f"its NetworkPolicy seems to be enforced, but the pod reaches {reached}", remedy)


def control_of(box_id: str) -> str:
    """The name of a box's control pod."""
    return f"{box_id}-control"


async def _probe(api: Api, pod: Json, *, until: str) -> dict[str, str]:
    """Dial each target from the pod, again and again until all are closed, or any is open."""
    deadline = time.monotonic() + SETTLING_TIME
    name, arguments = pod["metadata"]["name"], [_DIAL, pod["status"]["hostIP"]]
    while True:
        words = (await retry(lambda: run_script(api, name, _PROBE, arguments))).split()
        seen = {
            target: way for target in _TARGETS for way in ("closed", "open") if f"{target}={way}" in words
        }
        if seen.keys() != _TARGETS.keys():
            _refuse("it can't be tried from this image", f"That takes python3, bash or nc. {_USE_TRUST}")
        if ("open" in seen.values()) == (until == "open") or time.monotonic() > deadline:
            return seen
        await asyncio.sleep(0.25)


def _refuse(why: str, remedy: str) -> NoReturn:
    raise Unsupported(f"The box's network is not known to be closed: {why}. {remedy} {_USE_IGNORE}")


def _selects(selector: Json, labels: Mapping[str, str]) -> bool:
    def holds(term: Json) -> bool:
        value, operator = labels.get(term["key"]), term["operator"]
        found = value in term["values"] if operator in ("In", "NotIn") else value is not None
        return found == (operator in ("In", "Exists"))

    exact = selector.get("matchLabels", {}).items() <= labels.items()
    return exact and all(map(holds, selector.get("matchExpressions", ())))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)
