"""The providers: one engine's API, under four names."""

import builtins
import json
import os
import time
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any, ClassVar, Literal

from ...base.errors import Conflict, NotFound, SandlotError, Unavailable, Unsupported
from ...base.loop import uncancelled
from ...boxes.link.guest_box import GUEST_CAPABILITIES
from ...boxes.stream.stream_box import StreamBox
from ...images.settings import ImageSettings
from ...images.source import DEFAULT_IMAGE, identify
from ...model import arguments
from ...model.info import Isolation
from ...model.results import Check
from ...model.spec import Spec
from ...state import box_records
from ...state.home import state_folder
from ..error_mapping import RequestRejected
from ..labels import Listed
from ..reporting import NotSetUp, box_info, failed_check
from ..stream_provider import StreamProvider
from . import address, options, snapshots
from .box import ContainerBox
from .container import Container, KernelKind, Runtime
from .engine import Engine
from .images import Images
from .options import ContainerPlan, EngineInfo

if TYPE_CHECKING:
    from ...images.snapshot_content import SnapshotContent

# A container that is this young, and has not started, may be about to.
_START_TIMEOUT = 600


class DockerProvider(StreamProvider):
    """Makes each box a container with no network and few capabilities."""

    name = "docker"
    isolation: ClassVar[Isolation] = "container"
    options = frozenset({"host", "pull", "network_of"})
    capabilities = GUEST_CAPABILITIES | {
        "mounts",
        "limits",
        "egress",
        "names",
        "snapshots",
        "keep",
        "images",
        "builds",
    }
    # Not "disk": that takes XFS with quotas, which few engines have, and which has not been tried.
    enforces = frozenset({"cpus", "memory", "pids"})
    tested_on: ClassVar[Literal["the real thing", "a stand-in"] | None] = "the real thing"
    family: ClassVar[address.Family] = "docker"
    kernel: ClassVar[KernelKind] = "host"
    runtimes: ClassVar[tuple[str, ...]] = ()
    """What its runtime is usually called."""

    def __init__(self) -> None:
        self._engines: dict[address.EngineAddress, EngineInfo] = {}
        self._images = Images()

    async def provision(self, box_id: str, spec: Spec) -> StreamBox:
        engine = self._engine(spec)
        try:
            return await self._provision(engine, box_id, spec)
        except Unavailable:
            # It may come back set up differently.
            self._engines.pop(engine.address, None)
            raise

    async def _provision(self, engine: Engine, box_id: str, spec: Spec) -> StreamBox:
        pull = arguments.flag("options['pull']", spec.options.get("pull", False))
        source = None if spec.snapshot else identify(spec.image or DEFAULT_IMAGE)
        labels = options.labels(box_id, spec)
        facts = await self._inspect(engine)
        runtime = self._runtime(engine, facts, spec)
        mounts = options.mounts(spec, engine, facts, runtime)
        plan = options.plan(spec, facts, runtime, quotas=facts.on_xfs)
        if source:
            image = await self._images.get(engine, source, facts.architecture, pull=pull)
            origin = {"id": image, "name": None if source.path else source.name}
            labels[snapshots.ORIGIN] = json.dumps(origin)
        else:
            image = await snapshots.image_of(engine, spec.snapshot or {})
        if "StorageOpt" in plan.resources:
            # A quota does not cover the volumes that an image asks for.
            config = (await engine.call(f"GET /images/{image}/json")).get("Config") or {}
            plan = options.plan(spec, facts, runtime, quotas=not config.get("Volumes"))
        joined = await self._container_to_join(engine, spec)
        self.note(box_id, {"engine": engine.address})
        while True:
            config = options.container_config(labels, plan, mounts, facts)
            config["Image"] = image
            if joined:
                del config["Hostname"]
                config["HostConfig"]["NetworkMode"] = f"container:{joined}"
            try:
                container = await snapshots.create_container(
                    engine, box_id, config, spec.snapshot or {}, spec.mounts
                )
                return self._box(box_id, spec, container, config, plan)
            except RequestRejected as error:
                # Only trying tells whether XFS was mounted with quotas.
                if "StorageOpt" not in plan.resources or "storage-opt" not in error.reason:
                    raise
                plan = options.plan(spec, facts, runtime, quotas=False)

    async def _container_to_join(self, engine: Engine, spec: Spec) -> str | None:
        """The container of the box whose loopback this one shares. No other has a network that is closed."""
        if (other := spec.options.get("network_of")) is None:
            return None
        if self.kernel != "host":
            raise Unsupported(f"Two {self.name} boxes can't share a network. Use an image that has Python.")
        if not (found := await self._containers(engine, f"sandlot-id={other}")):
            raise NotFound(f"options['network_of']: {engine} has no box {other!r:.80}.")
        return str(found[0][0]["Id"])

    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        engine = self._engine(spec, box_id)
        facts = await self._inspect(engine)
        if not (found := await self._containers(engine, f"sandlot-id={box_id}")):
            raise NotFound(f"There is no box {box_id}: its container has been deleted from {engine}.")
        # A keeper that was killed in a rollback leaves two, and the older is as it was before.
        entry, listed = min(found, key=lambda each: each[0]["Created"])
        container = Container(engine, entry["Id"])
        if listed.running and not self.noted(box_id):
            raise Conflict(f"The box {box_id} is in use from another machine. Attach to it there.")
        if listed.running:
            await container.halt()
        for other, _ in found if self.noted(box_id) else ():
            # After a later rollback it would be the older one, and be taken for the box.
            if other["Id"] != container.id:
                await Container(engine, other["Id"]).delete()
        stored = await engine.call(f"GET /containers/{container.id}/json")
        spec, host = options.with_stored_limits(spec, entry["Labels"]), stored["HostConfig"]
        runtime = self._runtime(engine, facts, spec, host.get("Runtime"))
        plan = options.plan(spec, facts, runtime, quotas=bool(host.get("StorageOpt")))
        mounts = options.mounts(spec, engine, facts, runtime)
        config = options.container_config(entry["Labels"], plan, mounts, facts)
        return self._box(box_id, spec, container, config, plan)

    async def remove(self, box_id: str) -> None:
        if self._never_made(box_id):
            return
        engine = self._engine(Spec(), box_id)
        for entry, _ in await self._containers(engine, f"sandlot-id={box_id}"):
            await Container(engine, entry["Id"]).delete()
        await snapshots.collect(abandoned=box_id)

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Listed]:
        boxes = {box.id: box for _, box in await self._containers(self._engine(Spec()))}
        return [box for box in boxes.values() if labels.items() <= box.labels.items()]

    async def strays(self) -> builtins.list[str]:
        found, now = await self._containers(self._engine(Spec())), time.time()
        wanted = {
            box.id
            for entry, box in found
            if box.running
            # Its label can't be changed, so only its record knows of a ttl that was extended.
            or box_records.is_kept(box.id)
            or (box.keep and (box.expires is None or now < box.expires + _START_TIMEOUT))
            or (
                entry["State"] not in ("exited", "stopped", "dead")
                and now < entry["Created"] + _START_TIMEOUT
            )
        }
        return sorted({box.id for _, box in found} - wanted)

    async def inspect_image(self, spec: Spec) -> ImageSettings:
        engine, pull = self._engine(spec), spec.options.get("pull") is True
        facts = await self._inspect(engine)
        image = await self._images.get(engine, identify(spec.image), facts.architecture, pull=pull)
        return ImageSettings(image, (await engine.call(f"GET /images/{image}/json")).get("Config") or {})

    async def export_image(self, spec: Spec, into: IO[bytes]) -> bool:
        # Through a container that never starts, since an image that is only copied from often has no shell.
        box_id = f"{self.name}-{os.urandom(6).hex()}"
        engine, image = self._engine(spec), await self.inspect_image(spec)
        config = {"Image": image.id, "Entrypoint": ["true"], "Labels": options.labels(box_id, spec)}
        container = await Container.create(engine, box_id, config | {"HostConfig": {"NetworkMode": "none"}})
        try:
            await engine.download(f"GET /containers/{container.id}/export", into)
        finally:
            await uncancelled(container.delete())
        return True

    def snapshot_scope(self, spec: Spec) -> str:
        return self._engine(spec).address.url

    async def export_snapshot(self, state: Mapping[str, Any], content: "SnapshotContent") -> None:
        from . import exports

        await exports.export(state, content)

    async def load_snapshot(
        self, content: "SnapshotContent", options: Mapping[str, object]
    ) -> dict[str, Any]:
        from . import exports

        engine = self._engine(Spec(options=options))
        return await exports.load(engine, await self._inspect(engine), content)

    async def delete_snapshot(self, state: Mapping[str, Any]) -> None:
        snapshots.discard(state)

    async def collect(self) -> None:
        await snapshots.collect()

    async def check(self) -> builtins.list[Check]:
        """Ask the engine about itself. No box is made, since that might mean pulling an image."""
        try:
            engine = self._engine(Spec())
            try:
                facts = await EngineInfo.of(engine)
            except Unavailable as error:
                if address.is_set_up(self.family):
                    raise
                raise NotSetUp(str(error)) from None
            runtime = self._runtime(engine, facts, Spec())
        except SandlotError as error:
            return [failed_check("engine", error)]
        detail = f"{engine}, version {facts.version}, with the runtime {runtime.name}"
        checks = [Check(name="engine", status="ok", detail=detail)]
        if missing := [name for name in ("cpus", "memory", "pids") if name not in facts.cgroups]:
            detail = f"no cgroup for {', '.join(missing)}"
            checks.append(
                Check(name="limits", status="warning", detail=detail, remedy=options.DELEGATION_HINT)
            )
        if not facts.seccomp and runtime.kernel == "host":
            detail, remedy = "the engine filters no system calls", "Turn its default seccomp profile on."
            checks.append(Check(name="seccomp", status="warning", detail=detail, remedy=remedy))
        return checks

    def _engine(self, spec: Spec, box_id: str | None = None) -> Engine:
        """Find the engine. A box stays with the one that made it, whichever has been chosen since."""
        noted = self.noted(box_id).get("engine") if box_id else None
        return Engine(
            address.EngineAddress(*noted) if noted else address.find(self.family, spec.options.get("host"))
        )

    def _never_made(self, box_id: str) -> bool:
        return (state_folder("claims") / box_id).is_dir() and not self.noted(box_id)

    async def _inspect(self, engine: Engine) -> EngineInfo:
        if engine.address not in self._engines:
            self._engines[engine.address] = await EngineInfo.of(engine)
        return self._engines[engine.address]

    async def _containers(
        self, engine: Engine, label: str = "sandlot-box=true"
    ) -> builtins.list[tuple[dict[str, Any], Listed]]:
        entries = await engine.call("GET /containers/json", all=True, filters={"label": [label]})
        found = ((entry, options.listed(entry)) for entry in entries or ())
        return [(entry, box) for entry, box in found if box and box.id.startswith(f"{self.name}-")]

    def _runtime(self, engine: Engine, facts: EngineInfo, spec: Spec, used: str | None = None) -> Runtime:
        if not self.runtimes:
            is_gvisor = any(name in facts.default_runtime for name in GvisorProvider.runtimes)
            kernel: KernelKind = "gvisor" if is_gvisor else "host"
            return Runtime(facts.default_runtime, kernel, facts.kernel)
        given = spec.options.get("runtime", used)
        names = self.runtimes if given is None else [arguments.text("options['runtime']", given)]
        for name in names:
            # The engine finds a containerd shim by its name, and does not list it.
            if name in facts.runtimes or (given and name.startswith("io.containerd.")):
                return Runtime(name, self.kernel, facts.kernel)
        raise NotSetUp(
            f"{engine} has no runtime {names[0]!r:.80}, only {', '.join(facts.runtimes)}. Install it, "
            "or give its name in options['runtime']."
        )

    def _box(
        self, box_id: str, spec: Spec, container: Container, config: Mapping[str, Any], plan: ContainerPlan
    ) -> StreamBox:
        can_mount = container.engine.address.is_local and plan.runtime.kernel == "host"
        info = box_info(
            self, plan.limits, capabilities=self.capabilities - (set() if can_mount else {"mounts"})
        )
        return ContainerBox(box_id, info, spec, container, config, plan)


class PodmanProvider(DockerProvider):
    """The same, through Podman's Docker-compatible API."""

    name = "podman"
    family = "podman"


class GvisorProvider(DockerProvider):
    """Docker with the runsc runtime, which gives each box a kernel in user space."""

    name = "gvisor"
    isolation = "gvisor"
    options = DockerProvider.options | {"runtime"}
    capabilities = DockerProvider.capabilities - {"mounts"}
    kernel = "gvisor"
    runtimes = ("runsc", "gvisor")


class KataProvider(DockerProvider):
    """Docker with a Kata runtime, which puts each box in a VM."""

    name = "kata"
    isolation = "vm"
    options = GvisorProvider.options
    capabilities = GvisorProvider.capabilities
    enforces = frozenset({"cpus", "memory"})
    tested_on = None
    kernel = "vm"
    runtimes = ("kata", "kata-runtime", "kata-qemu", "kata-clh", "kata-fc")
