"""Making, finding and removing pods."""

import asyncio
import builtins
import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import AsyncIterator, Mapping
from typing import IO, TYPE_CHECKING, Any

from sandlot import InvalidArgument, NotFound, SandlotError, Unavailable, Unsupported, state_folder
from sandlot.providers import Check, Listed, Spec, StreamBox, StreamProvider, finish, retry

from . import archive, exports, lifecycle, network, pod_spec, snapshots
from .api import Api, Json
from .box import CAPABILITIES, PodBox, findings, inspect_pod
from .login import Address, is_set_up, locate
from .options import Options

if TYPE_CHECKING:
    from sandlot.providers import SnapshotContent

# A pod that never ran can't end itself. It is left this long past its lease, since clocks differ.
_PENDING_TIME = 3600
_MOVED = "Take the snapshot again, or pass rebuild=True for a cached setup."
_log = logging.getLogger("sandlot")


class KubernetesProvider(StreamProvider):
    """Boxes that are pods, in the cluster of the user's kubeconfig."""

    name = "kubernetes"
    isolation = "container"
    at_best = "gvisor"
    options = StreamProvider.options | frozenset(Options.model_fields)
    capabilities = CAPABILITIES
    enforces = frozenset({"cpus", "memory", "pids"})
    tested_on = "the real thing"

    def __init__(self) -> None:
        self._unsent: set[str] = set()
        """Boxes that no cluster has heard of, so that a failure need not wait to ask one twice."""

    async def provision(self, box_id: str, spec: Spec) -> StreamBox:
        self._unsent.add(box_id)
        if spec.mounts:
            raise Unsupported("A pod can't have mounts from this machine. Use box.push.")
        if not spec.snapshot:
            return await self._provision(box_id, spec, None)
        # First, since the snapshot may be deleted while the pod starts.
        with await snapshots.open_archive(spec.snapshot) as saved:
            return await self._provision(box_id, spec, saved)

    async def _provision(self, box_id: str, spec: Spec, saved: IO[bytes] | None) -> StreamBox:
        options = Options.of(spec.options)
        if options.pushed_as:
            raise InvalidArgument("options['pushed_as'] is for Snapshot.load. Leave it out.")
        manifest = pod_spec.manifest(box_id, spec, options, self.lease(spec))
        address = await asyncio.to_thread(locate, options.kubeconfig, options.context, options.namespace)
        self.note(box_id, dataclasses.asdict(address))
        async with _open_api(address) as api:
            evidence, policy = None, None
            if options.network_policy != "ignore":
                policy = await network.require_policy(api, manifest["metadata"]["labels"], create=True)
                trusted = options.network_policy == "trust" or network.is_marked_enforced(policy)
                evidence = "word" if trusted else "probe"
            self._unsent.discard(box_id)
            pod_spec.require_as_asked(await lifecycle.submit(api, manifest), spec, options)
            if policy and evidence == "probe":
                await network.require_control(api, manifest, policy, options.start_timeout)
            pod = await lifecycle.wait_until_running(api, box_id, options.start_timeout)
            async with lifecycle.unless_ended(api, box_id):
                if evidence == "probe":
                    await network.require_closed(api, pod)
                found = {**await inspect_pod(api, pod), "network": evidence}
                if spec.snapshot and saved:
                    snapshots.require_fit(spec.snapshot, pod, found, _MOVED)
                    await retry(lambda: archive.unpack(api, box_id, found["folders"], saved))
                notes = {"sandlot-findings": json.dumps(found), **pod_spec.lease_annotation(self.lease(spec))}
                pod = await retry(
                    lambda: api.call("PATCH", f"pods/{box_id}", {"metadata": {"annotations": notes}})
                )
            return PodBox(api, pod, spec, closed=evidence is not None)

    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        async with _open_api(await self._address_of(box_id)) as api:
            pod = await retry(lambda: lifecycle.find(api, box_id))
            why = lifecycle.end_reason(pod)
            if why or pod is None:
                raise NotFound(f"The box {box_id} is gone: {why}. Create a new one.")
            version = pod_spec.about(pod).get("format")
            if version != 1:
                raise Unsupported(f"The pod {box_id} has the format {version!r}. Upgrade sandlot.")
            closed = False
            # The policies may have been changed since the box was made.
            with contextlib.suppress(Unsupported):
                if findings(pod).get("network"):
                    closed = bool(await network.require_policy(api, pod["metadata"]["labels"], create=False))
            return PodBox(api, pod, spec, closed=closed)

    async def remove(self, box_id: str) -> None:
        if box_id in self._unsent:
            self._unsent.discard(box_id)
            return
        noted = self._noted_address(box_id)
        if noted and noted.kubeconfig:
            try:
                await asyncio.to_thread(locate, noted.kubeconfig, noted.context)
            except Unavailable as error:
                # As when a test cluster is deleted. Raising would fail every later sweep.
                _log.warning("The pod %s is left to its lease or its deadline. %s", box_id, error)
                return
        async with Api(await self._address_of(box_id)) as api:
            await lifecycle.delete(api, box_id)
            await lifecycle.delete(api, network.control_of(box_id))

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Listed]:
        pods = [
            pod for address in await self._addresses() for pod in await _pods(*address, "sandlot-box=true")
        ]
        boxes = {
            pod["metadata"]["name"]: pod_spec.listed(pod) for pod in pods if not lifecycle.end_reason(pod)
        }
        return [box for box in boxes.values() if box and labels.items() <= box.labels.items()]

    async def strays(self) -> builtins.list[str]:
        address = await asyncio.to_thread(locate)
        boxes = await _pods(address, True, "sandlot-box=true")
        live = {pod["metadata"]["name"] for pod in boxes if not _is_stray(pod)}
        pods = filter(_is_stray, [*boxes, *await _pods(address, True, "sandlot-control=true")])
        names = {pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"]}
        return sorted({name.removesuffix(network.control_of("")) for name in names} - live)

    def snapshot_scope(self, spec: Spec) -> str:
        # The files are on this machine, but in another cluster an image's name may mean another image.
        options = Options.of(spec.options)
        address = locate(options.kubeconfig, options.context, options.namespace)
        return json.dumps([address.kubeconfig, address.context])

    async def export_snapshot(self, state: Mapping[str, Any], content: "SnapshotContent") -> None:
        await exports.export(state, content)

    async def load_snapshot(
        self, content: "SnapshotContent", options: Mapping[str, object]
    ) -> dict[str, Any]:
        checked = Options.of(options)
        try:
            return await content.run(lambda: exports.load(content, checked))
        except BaseException:
            await finish(self.collect())
            raise

    async def collect(self) -> None:
        await asyncio.to_thread(snapshots.FILES.collect)

    async def check(self) -> builtins.list[Check]:
        try:
            address = await asyncio.to_thread(locate)
        except Unavailable as error:
            return [
                Check(name="cluster", status="failed" if is_set_up() else "not set up", detail=str(error))
            ]
        where = f"context {address.context}" if address.kubeconfig else "this pod's own cluster"
        return [
            Check(name="cluster", status="ok", detail=f"{where}, namespace {address.namespace}; not tried")
        ]

    async def _address_of(self, box_id: str) -> Address:
        return self._noted_address(box_id) or await asyncio.to_thread(locate)

    def _noted_address(self, box_id: str) -> Address | None:
        noted = self.noted(box_id)
        return Address(**noted) if noted else None

    async def _addresses(self) -> builtins.list[tuple[Address, bool]]:
        """The default address and those of this machine's boxes, each with whether it has to answer."""
        claims = state_folder("claims").glob(f"{self.name}-*")
        addresses = dict.fromkeys(filter(None, (self._noted_address(path.name) for path in claims)), False)
        try:
            addresses[await asyncio.to_thread(locate)] = True
        except Unavailable:
            if not addresses:
                raise
        return [*addresses.items()]


@contextlib.asynccontextmanager
async def _open_api(address: Address) -> AsyncIterator[Api]:
    """Open a client for a box. It stays open after the block, unless that fails."""
    api = Api(address)
    try:
        yield api
    except BaseException:
        await finish(api.close())
        raise


async def _pods(address: Address, needed: bool, selector: str) -> list[Json]:
    try:
        async with Api(address) as api:
            return await retry(lambda: api.items("pods", labelSelector=selector))
    except SandlotError as error:
        if needed:
            raise
        _log.warning("Boxes in the context %s are not listed. %s", address.context, error)
        return []


def _is_stray(pod: Json) -> bool:
    seconds, since = pod_spec.last_lease(pod)
    return bool(lifecycle.end_reason(pod)) or (seconds > 0 and since + seconds + _PENDING_TIME < time.time())
