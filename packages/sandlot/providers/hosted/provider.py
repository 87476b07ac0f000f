"""The life cycle of boxes at a hosted service."""

import builtins
import contextlib
import os
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ...base.errors import NotFound, SandlotError, Unsupported
from ...base.retry import finish
from ...boxes.link.guest_box import GUEST_CAPABILITIES
from ...boxes.stream.stream_box import StreamBox
from ...model.info import Limit
from ...model.results import Check
from ...model.spec import LIMIT_NAMES, Spec
from ...state.deletion_queue import DeletionQueue
from ..error_mapping import ResourceMissing
from ..labels import Listed
from ..reporting import box_info
from ..stream_provider import StreamProvider
from .box import HostedBox
from .resources import BoxResources, delete_snapshots, get_machine, list_machines
from .service import (
    Machine,
    MachineRequest,
    Service,
    StoredSecret,
    SupportsPublicUrl,
    SupportsRenewal,
    SupportsSecrets,
    SupportsSnapshots,
    SupportsWrap,
)

_CAPABILITY_OF = {SupportsRenewal: "keep", SupportsSnapshots: "snapshots", SupportsPublicUrl: "public"}
# For a service that can't extend a lifetime. A ttl runs only from when the box is ready.
_DEFAULT_LIFETIME = 24 * 3600.0
_SETUP_TIME = 600.0


class HostedProvider(StreamProvider):
    """A provider for a service that bills for its machines. Set `name`, `isolation` and `service`.

    It labels, renews, lists, rolls back and deletes machines, also after a failure, a cancellation or the
    death of their owner. `capabilities` needs only "images" and "limits", if those apply. The rest follow
    from what the service supports.

    Example:
        ```python
        class AcmeProvider(HostedProvider):
            name = "acme"
            isolation = "vm"
            service = AcmeService
        ```
    """

    service: ClassVar[type[Service]]
    deletion_folder: ClassVar[str] = ""
    """The state folder that lists the snapshots to delete, if it is not NAME-unwanted-1."""
    deletion_suffix: ClassVar[str] = ""
    """What the names of that folder's files end in."""
    billed = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "service"):
            supported = {name for part, name in _CAPABILITY_OF.items() if issubclass(cls.service, part)}
            cls.capabilities = GUEST_CAPABILITIES | {"egress"} | supported | cls.capabilities

    async def provision(self, box_id: str, spec: Spec) -> StreamBox:
        service = self.service()
        resources = BoxResources(self, service, box_id)
        resources.unknown = False
        resources.save()
        if spec.mounts:
            raise Unsupported(f"A box at {service.title} can't have mounts of local files. Use box.push.")
        if restricted := [each.name for each in spec.egress.credentials if each.restricted]:
            raise Unsupported(
                f"{service.title} can't restrict the secret {restricted[0]} by paths, methods or exclusive. "
                'With options={"egress": "host"}, sandlot does that on this machine.'
            )
        if spec.keep and "keep" not in self.capabilities:
            raise Unsupported(f"The {self.name} provider can't keep a box. Leave out keep=True.")
        lifetime = spec.ttl + _SETUP_TIME if spec.ttl else _DEFAULT_LIFETIME
        request = MachineRequest(
            box_id=box_id,
            spec=spec,
            labels={**Listed.labels_for(box_id, spec), **service.plan(box_id, spec)},
            lifetime=self.lease(spec) if isinstance(service, SupportsRenewal) else lifetime,
            key=os.urandom(16).hex(),
            image=spec.image,
            snapshot=spec.snapshot,
        )
        async with _opened(service, for_box=True):
            machine = await resources.launch(request)
            expires = machine.expires or time.time() + request.lifetime
            return await self._box(resources, replace(machine, expires=expires), spec)

    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        async with _opened(self.service(), for_box=True) as service:
            resources = BoxResources(self, service, box_id)
            found = await resources.find()
            running = [machine for machine in found if machine.state == "running"]
            machine = _usable(next(iter(running or found), None), service, f"box {box_id}")
            box = await self._box(resources, machine, spec)
            if isinstance(service, SupportsSecrets):
                resources.secrets = [service.secret_name(box_id, n) for n in range(len(box.info.secrets))]
            return box

    async def adopt(self, native: object) -> StreamBox:
        service = self.service()
        if not isinstance(service, SupportsWrap):
            return await super().adopt(native)
        service.wrapped = True
        async with _opened(service, for_box=True):
            found = None
            with contextlib.suppress(ResourceMissing):
                found = await service.calls.call(lambda: service.machine_of(native))
            machine = _usable(found, service, "such sandbox")
            resources = BoxResources(self, service, self.new_id())
            resources.machines = [machine.id]
            return await self._box(resources, machine, Spec())

    async def remove(self, box_id: str) -> None:
        service = self.service()
        if isinstance(service, SupportsSnapshots):
            self._deletions.abandon(box_id)
        resources = BoxResources(self, service, box_id)
        if resources.may_exist:
            async with _opened(service):
                await resources.find()
                try:
                    if resources.unknown:
                        stored = await _stored_secrets(service)
                        resources.secrets = [each.name for each in stored if each.box_id == box_id]
                finally:
                    await resources.delete()

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Listed]:
        async with _opened(self.service()) as service:
            found = await list_machines(service, labels)
        # During a rollback a box has two machines, and the newer one counts.
        return [*{box.id: box for box in map(_listed, reversed(found)) if box}.values()]

    async def strays(self) -> builtins.list[str]:
        candidates, in_use = set[str](), set[str]()
        async with _opened(self.service()) as service:
            if isinstance(service, SupportsSecrets):
                cutoff = time.time() - service.orphan_age
                candidates = {each.box_id for each in await _stored_secrets(service) if each.created < cutoff}
            for machine in await list_machines(service, {}):
                if box_id := machine.labels.get("sandlot-id"):
                    (candidates if await _is_stray(service, machine) else in_use).add(box_id)
        return sorted(candidates - in_use)

    def snapshot_scope(self, spec: Spec) -> str:
        """By default, the key and every variable that starts with the provider's name in capitals."""
        prefix, keys = f"{self.name.upper()}_", self.service.key_variables
        settings = [item for item in os.environ.items() if item[0].startswith(prefix) or item[0] in keys]
        return repr(sorted(settings))

    async def delete_snapshot(self, state: Mapping[str, Any]) -> None:
        service = self.service()
        if isinstance(service, SupportsSnapshots):
            self._deletions.add(service.snapshot_id(state))

    async def collect(self) -> None:
        if issubclass(self.service, SupportsSnapshots) and self._deletions.ready():
            async with _opened(self.service()) as service:
                await delete_snapshots(service, self._deletions)

    async def check(self) -> builtins.list[Check]:
        try:
            async with _opened(self.service()):
                detail = f"set; `sandlot doctor --check {self.name}` tries it"
                return [Check(name="key", status="ok", detail=detail)]
        except SandlotError as error:
            has_key = any(map(os.environ.get, self.service.key_variables))
            return [Check(name="key", status="failed" if has_key else "not set up", detail=str(error))]

    @property
    def _deletions(self) -> DeletionQueue:
        return DeletionQueue(self.deletion_folder or f"{self.name}-unwanted-1", self.deletion_suffix)

    async def _box(self, resources: BoxResources, machine: Machine, spec: Spec) -> StreamBox:
        service = resources.service
        details = await service.calls.call(lambda: service.describe(machine, spec))
        capabilities = self.capabilities - details.lacks
        if service.wrapped:
            capabilities -= {"keep", "snapshots"}
        network = details.network or ("unknown" if self.own_egress else "none")
        info = box_info(
            self,
            {name: details.limits.get(name, Limit()) for name in LIMIT_NAMES},
            isolation=details.isolation or self.isolation,
            network="unknown" if service.wrapped else network,
            capabilities=capabilities,
            secrets=dict.fromkeys(details.secrets, self.name),
            deny=tuple(details.deny),
        )
        settings = {"watch_memory": details.command_memory} if details.command_memory else {}
        return HostedBox(resources, machine, info, spec, self._deletions, workdir=details.workdir, **settings)


@contextlib.asynccontextmanager
async def _opened(service: Service, *, for_box: bool = False) -> AsyncIterator[Service]:
    """Open a service for a block. With `for_box` it stays open afterwards, unless the block fails."""
    async with service.calls.once():
        await service.open()
    try:
        yield service
    except BaseException:
        await finish(service.close())
        raise
    if not for_box:
        await service.close()


def _usable(machine: Machine | None, service: Service, what: str) -> Machine:
    """Return the machine if it is running, and otherwise raise the error that says why not."""
    if machine and machine.state == "paused":
        raise Unsupported(f"The sandbox {machine.id} is paused. Resume it at {service.title} first.")
    if machine is None or machine.state != "running":
        raise NotFound(
            f"{service.title} runs no {what}. It has expired, was deleted, or is in another account."
        )
    return machine


def _listed(machine: Machine) -> Listed | None:
    expires = machine.listed_expiry or (machine.expires if _is_kept(machine) else None)
    running = machine.state == "running"
    return Listed.from_labels(machine.labels, running=running, created=machine.created, expires=expires)


def _is_kept(machine: Machine) -> bool:
    return machine.labels.get("sandlot-keep") == "true"


async def _is_stray(service: Service, machine: Machine) -> bool:
    def seems_stray(machine: Machine) -> bool:
        # A paused machine never expires.
        return machine.abandoned or (machine.state == "paused" and not _is_kept(machine))

    if seems_stray(machine) and service.search_delays:
        current = await get_machine(service, machine.id)
        return current is not None and seems_stray(current)
    return seems_stray(machine)


async def _stored_secrets(service: Service) -> list[StoredSecret]:
    if not isinstance(service, SupportsSecrets):
        return []
    return await service.calls.within(service.slow_timeout).call(service.list_secrets)
