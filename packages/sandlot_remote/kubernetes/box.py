"""A running pod, as a box."""

import asyncio
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from sandlot import Conflict, Info, NotFound, ProviderError, SandlotError, Unsupported
from sandlot.providers import GUEST_CAPABILITIES, Running, SnapshotDraft, Spec, StreamBox, retry

from . import archive, lifecycle, pod_spec, snapshots
from .api import Api, Json
from .exec import CONTAINER, Exec, run_script
from .options import Options

CAPABILITIES = GUEST_CAPABILITIES | {"egress", "images", "keep", "snapshots"}
# The state of the snapshot that the pod is being rolled back to, while its files are neither old nor new.
_RESTORING = "sandlot-restoring"
_SHUTDOWN_TIMEOUT = 5.0
_SHARE_OF_MEMORY = 0.9

_INSPECT = """
read -r whole </sys/fs/cgroup/memory.oom.group
read -r kernel </proc/version
echo "$whole:$(command -v python3 || command -v python):$kernel"
"""
# What gVisor always reports as its kernel's build.
_GVISOR = "#1 SMP Sun Jan 10 15:06:54 PST 2016"
# dash calls the limit -p, and other shells -u. The shell stays, to hold stderr open: containerd ends a
# process's input when that is closed.
_ENTER = f"""
[ -z "$0" ] || ulimit -u "$0" 2>/dev/null || ulimit -p "$0" || exit 126
PATH=$PATH:{pod_spec.HOME}/.local/bin
"$@"
exit
"""


async def inspect_pod(api: Api, pod: Json) -> Json:
    """Ask the pod about its cgroup, kernel and tools. Do so before any user code can change the answer."""
    name = pod["metadata"]["name"]
    first, _, rest = (await retry(lambda: run_script(api, name, _INSPECT + snapshots.INSPECT))).partition(
        "\n"
    )
    oom_group, python, kernel = f"{first}::".split(":", 2)
    found = {"dies_whole": oom_group == "1", "python": bool(python), "gvisor": _GVISOR in kernel}
    return found | snapshots.findings(pod, rest)


def findings(pod: Json) -> Json:
    """What was found out about the pod when it was made."""
    return dict(json.loads(pod_spec.annotations(pod).get("sandlot-findings", "{}")))


class PodBox(StreamBox):
    """A box that is one pod. The guest runs in an exec, over a WebSocket."""

    adds_sudo = True
    max_write = 1 << 20

    def __init__(self, api: Api, pod: Json, spec: Spec, *, closed: bool) -> None:
        """`closed` says that the pod's network is known to be closed."""
        limits, found, name = pod_spec.limits_of(pod), findings(pod), pod["metadata"]["name"]
        self._api, self._pod, self._pids = api, pod, limits["pids"].value
        self._draft: SnapshotDraft | None = None
        self.why_no_snapshots = snapshots.why_none(pod, found)
        capabilities = CAPABILITIES - {"snapshots"} if self.why_no_snapshots else CAPABILITIES
        # These only soften limits that hold without them, so an image with no guest loses no limit.
        settings: Json = {"pids": self._pids}
        waived = {8: "past its disk limit the pod is evicted"} if limits["disk"].value else {}
        memory = limits["memory"].value
        if found.get("dies_whole") and memory:
            # With cgroup v2 the kubelet has the kernel kill the whole container, so the guest must be first.
            settings["watch_memory"] = int(memory * _SHARE_OF_MEMORY)
            waived[7] = "a command that takes memory faster than it is polled ends the whole pod"
        info = Info(
            provider="kubernetes",
            isolation="gvisor" if found.get("gvisor") else "container",
            network="none" if closed else "unknown",
            # A policy in sandlot's proxy is no policy while there may be a way round it.
            capabilities=capabilities if closed else capabilities - {"egress"},
            limits=limits,
            waived=waived,
            native_id=f"{api.address.namespace}/{name}",
        )
        super().__init__(name, info, spec, **(settings if found.get("python") else {}))

    async def boot(self) -> None:
        async with lifecycle.unless_ended(self._api, self.id):
            if unfinished := pod_spec.annotations(self._pod).get(_RESTORING):
                await self._finish_rollback(json.loads(unfinished))
            await super().boot()

    async def execute(self, argv: list[str]) -> Running:
        argv = ["sh", "-c", _ENTER, str(self._pids or ""), *argv]
        return Exec(await retry(lambda: self._api.open_exec(self.id, CONTAINER, argv)))

    async def why_gone(self) -> str | None:
        return await lifecycle.why_ended(self._api, self.id)

    async def renew(self, seconds: float) -> None:
        try:
            await self._api.call(
                "PATCH", f"pods/{self.id}", {"metadata": {"annotations": pod_spec.lease_annotation(seconds)}}
            )
        except NotFound:
            raise ProviderError(f"The pod {self.id} has been deleted. Create a new box.") from None

    async def extend(self, ttl: float | None) -> None:
        await super().extend(ttl)
        if self.spec.keep and not ttl:
            await retry(lambda: self.renew(0))

    async def capture(self) -> dict[str, Any]:
        origin, limit = (
            snapshots.origin(self._pod, findings(self._pod)),
            Options.of(self.spec.options).max_snapshot,
        )
        self._draft = await asyncio.to_thread(snapshots.FILES.create)
        path = self._draft.path
        async with lifecycle.unless_ended(self._api, self.id), self.paused():
            size = await archive.pack(self._api, self.id, origin["folders"], path, limit)
        return snapshots.describe(self._draft, size) | origin

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        assert self._draft is not None
        await asyncio.to_thread(self._draft.make_durable)

    async def release(self) -> None:
        if draft := self._draft:
            self._draft = None
            await asyncio.to_thread(draft.release)
            await asyncio.to_thread(snapshots.FILES.collect)

    async def restore(self, state: Mapping[str, Any]) -> None:
        with await snapshots.open_archive(state) as file:
            found = findings(self._pod)
            snapshots.require_fit(state, self._pod, found, "Start a new box from it, with snapshot=.")
            async with lifecycle.unless_ended(self._api, self.id), self.restart():
                await self._mark_restoring(state)
                await retry(lambda: archive.unpack(self._api, self.id, found["folders"], file))
                await self._mark_restoring(None)

    async def _finish_rollback(self, state: Mapping[str, Any]) -> None:
        try:
            file = await snapshots.open_archive(state)
        except Unsupported:
            raise Conflict(
                f"The box {self.id} is half way through a rollback, to a snapshot that this machine does not "
                "have. Attach to it on the machine that has, or remove it."
            ) from None
        with file:
            await retry(lambda: archive.unpack(self._api, self.id, findings(self._pod)["folders"], file))
        await self._mark_restoring(None)

    async def _mark_restoring(self, state: Mapping[str, Any] | None) -> None:
        # Only a kept box is ever started again.
        if self._pod["metadata"]["labels"].get("sandlot-keep") == "true":
            patch = {"metadata": {"annotations": {_RESTORING: state and json.dumps(dict(state))}}}
            await retry(lambda: self._api.call("PATCH", f"pods/{self.id}", patch))

    async def free(self) -> None:
        with contextlib.suppress(SandlotError, TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT):
                await run_script(self._api, self.id, pod_spec.KILL_ALL)
        await lifecycle.delete(self._api, self.id)

    async def disconnect(self) -> None:
        await self._api.close()
        if self.spec.fork_point:
            await asyncio.to_thread(snapshots.FILES.collect)
