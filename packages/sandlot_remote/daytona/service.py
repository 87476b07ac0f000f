"""Daytona's v2 API as a `Service`."""

import builtins
import contextlib
import hashlib
import math
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from daytona import v2

from sandlot import InvalidArgument, ProviderError, Unsupported
from sandlot.providers import (
    Credential,
    HostedProvider,
    Machine,
    MachineDetails,
    MachineRequest,
    Running,
    Service,
    SnapshotSource,
    Spec,
    StoredSecret,
    SupportsPublicUrl,
    SupportsRenewal,
    SupportsSecrets,
    SupportsSnapshots,
    SupportsWrap,
)

from . import client, images, options
from .options import SandboxParams
from .process import DaytonaProcess

_BOOT_TIMEOUT = 300
# Unless it is kept as a snapshot, a captured image goes by itself, also if its owner is killed.
_CAPTURE_LIFETIME = 3600
# A renewal that is later by less than this could be a clock that is wrong.
_OVERDUE = 120.0


class DaytonaService(
    Service, SupportsRenewal, SupportsSnapshots, SupportsSecrets, SupportsPublicUrl, SupportsWrap
):
    """Sandboxes in the project of the user's key. A snapshot is a captured image."""

    title = "Daytona"
    key_variables = ("DAYTONA_API_KEY",)
    search_delays = (0.25, 0.5, 1.0, 2.0)
    max_write = 1 << 20
    orphan_age = 600
    classify = staticmethod(client.classify)

    _params: SandboxParams | None = None

    async def open(self) -> None:
        self._session = await client.Session.open(self.calls)
        self._client = self._session.client

    async def close(self) -> None:
        await self._session.close()

    def plan(self, box_id: str, spec: Spec) -> Mapping[str, str]:
        self._params = SandboxParams.from_spec(box_id, spec)
        return {options.HAS_SECRETS: "true"} if self._params.secrets else {}

    async def launch(
        self, request: MachineRequest, create: Callable[[MachineRequest], Awaitable[Machine]]
    ) -> Machine:
        image = None
        if request.snapshot:
            image = self.snapshot_id(request.snapshot)
        elif request.image:
            slow = self.calls.within(None)
            image = await slow.call(lambda: images.find_or_import(self._client, self.calls, request.image))
        made = await create(replace(request, image=image))
        native = made.native or await self.calls.call(lambda: self._client.get(made.id))
        if native.state != "started":
            await native.wait(timeout=_BOOT_TIMEOUT)
        return self._machine(native)

    async def create(self, request: MachineRequest) -> Machine:
        assert self._params is not None
        try:
            native = await self._client.create(
                request.image,
                labels=dict(request.labels),
                # A project's defaults may pause a box, which keeps it for ever, or end it when it seems idle.
                lifecycle_policy={
                    "timeout_seconds": math.ceil(request.lifetime),
                    "on_timeout": "delete",
                    "idle_expiry_seconds": v2.DISABLED,
                },
                idempotency_key=request.key,
                wait_seconds=0,
                create_timeout_seconds=_BOOT_TIMEOUT,
                **self._params.create_arguments(),
            )
        except v2.SandboxTerminalStateError as error:
            # It exists, and so must be noted for deletion. Waiting for it raises this again.
            return Machine(id=error.sandbox_id, labels=request.labels)
        except v2.ImageNotFoundError:
            raise InvalidArgument("Daytona no longer has that snapshot. Delete it here too.") from None
        except v2.BadRequestError as error:
            raise Unsupported(f"Daytona won't make that box: {self.calls.text(error.message)}.") from None
        return self._machine(native)

    async def get(self, machine_id: str) -> Machine:
        return self._machine(await self._client.get(machine_id))

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Machine]:
        return [
            self._machine(each) async for each in self._client.search_iter(labels=dict(labels), limit=200)
        ]

    async def delete(self, machine_id: str) -> None:
        await self._client.delete(machine_id)

    async def start(self, machine: Machine, argv: builtins.list[str]) -> Running:
        # The box's PATH is the user's to set.
        argv = ["/bin/sh", *argv[1:]] if argv[0] == "sh" else argv
        handle = await machine.native.process.start(
            argv=argv, stdin="open", user=None if self.wrapped else "root"
        )
        self.notes["guest"] = handle.id
        return DaytonaProcess(handle, self.calls.within(None))

    async def describe(self, machine: Machine, spec: Spec) -> MachineDetails:
        native = machine.native
        if self.wrapped:
            # Its user may not be able to make /workspace.
            probe = await native.process.start(argv=["true"])
            return replace(
                options.details(options.limits_of(native)), workdir=(await probe.get()).cwd or "/tmp"
            )
        if self._params:
            network = spec.egress.shown
        else:
            if guest := self.notes.get("guest"):
                # Daytona keeps its input open, so an earlier guest can't tell that its keeper was killed.
                with contextlib.suppress(v2.DaytonaError):
                    await native.process.connect(guest).close_stdin()
            self._params = await SandboxParams.from_sandbox(native, spec)
            network = "public" if self._params.domains is None else self._params.domains or "none"
        return replace(options.details(self._params.limits), network=network, secrets=[*self._params.secrets])

    async def extend(self, machine: Machine, seconds: float) -> None:
        await machine.native.update_lifecycle_policy(timeout_seconds=math.ceil(seconds))

    async def url(self, machine: Machine, port: int) -> str:
        try:
            return str((await machine.native.ports.expose(port, public=True)).url)
        except v2.BadRequestError as error:
            why = self.calls.text(error.message)
            raise InvalidArgument(f"Daytona won't expose port={port}: {why}.") from None

    async def machine_of(self, native: object) -> Machine:
        if not isinstance(native, v2.Sandbox | v2.AsyncSandbox):
            raise InvalidArgument(f"wrap takes a sandbox from Daytona().v2, not a {type(native).__name__}.")
        # The user's own client belongs to their thread or loop, and may be closed at any time.
        return await self.get(native.id)

    async def snapshot(self, machine: Machine, box: SnapshotSource) -> dict[str, Any]:
        # It is the disk that is captured, and not what the VM has yet to write to it.
        await box.flush()
        slow = self.calls.within(None)
        image = await slow.call(lambda: machine.native.capture_image(idle_expiry_seconds=_CAPTURE_LIFETIME))
        box.track(image.id)
        if failure := await slow.call(lambda: images.wait_until_ready(self._client, image)):
            raise ProviderError(f"Daytona could not save the box's files: {slow.text(failure)}.")
        return {"format": 1, "image": image.id}

    def snapshot_id(self, state: Mapping[str, Any]) -> str:
        image = str(state.get("image"))
        if state.get("format") != 1 or not re.fullmatch(r"[\w-]+", image):
            raise Unsupported("That snapshot was made by a newer sandlot. Upgrade this one.")
        return image

    async def keep_snapshot(self, snapshot_id: str) -> None:
        # An earlier try may have worked, though its answer was lost.
        if (await self._client.images.get(snapshot_id)).anonymous:
            name = f"sandlot-snapshot-{hashlib.sha256(snapshot_id.encode()).hexdigest()[:12]}"
            await self._client.images.promote(snapshot_id, name)

    async def delete_snapshot(self, snapshot_id: str) -> bool:
        try:
            await self._client.images.delete(snapshot_id)
        except v2.ConflictError:
            return False
        return True

    def secret_name(self, box_id: str, index: int) -> str:
        return options.secret_name(box_id, index)

    async def put_secret(self, box_id: str, name: str, credential: Credential) -> None:
        hosts, purpose = options.domains(credential.routes), f"For {box_id} alone."
        try:
            await self._client.secrets.set(name, credential.value, allowed_domains=hosts, description=purpose)
        except v2.BadRequestError as error:
            why = self.calls.hiding(credential.value).text(error.message)
            raise InvalidArgument(f"Daytona won't hold the secret {credential.name}: {why}.") from None

    async def delete_secret(self, name: str) -> None:
        await self._client.secrets.delete(name)

    async def list_secrets(self) -> builtins.list[StoredSecret]:
        found, cursor = [], None
        # A key that may not read secrets has made none.
        with contextlib.suppress(v2.ForbiddenError):
            while True:
                page = await self._client.secrets.search(name_prefix="SANDLOT_", cursor=cursor)
                for secret in page.items:
                    # The name alone might be somebody else's choice.
                    box_id = (secret.description or "").removeprefix("For ").removesuffix(" alone.")
                    if box_id.startswith("daytona-") and secret.name.startswith(
                        options.secret_name(box_id, "")
                    ):
                        created = secret.created_at.timestamp()
                        found.append(StoredSecret(name=secret.name, box_id=box_id, created=created))
                cursor = page.next_cursor
                if not cursor:
                    break
        return found

    def _machine(self, native: v2.AsyncSandbox) -> Machine:
        policy = native.lifecycle_policy
        expires = policy.timeout_at.timestamp() if policy and policy.timeout_at else None
        machine = Machine(
            id=native.id,
            labels=native.labels or {},
            created=native.created_at.timestamp() if native.created_at else 0,
            expires=expires,
            listed_expiry=expires,
            native=native,
        )
        if native.state in ("destroying", "destroyed"):
            return replace(machine, state="ended")
        if native.state != "started":
            state = (native.raw_state or native.state)[:40] + (f" ({native.error})" if native.error else "")
            reason = f"Daytona says that it is {self.calls.text(state)}"
            return replace(machine, state="unavailable", reason=reason, abandoned=native.state == "error")
        if expires and policy and policy.timeout_seconds and machine.labels.get("sandlot-keep") != "true":
            # Its owner has missed three renewals.
            since_renewal = time.time() - (expires - policy.timeout_seconds)
            return replace(machine, abandoned=since_renewal > max(0.6 * policy.timeout_seconds, _OVERDUE))
        return machine


class DaytonaProvider(HostedProvider):
    """Boxes that are Daytona's microVMs."""

    name = "daytona"
    isolation = "vm"
    service = DaytonaService
    options = HostedProvider.options | {"region"}
    capabilities = frozenset({"images", "limits"})
    enforces = frozenset({"cpus", "memory", "disk"})
    tested_on = "a stand-in"
    own_egress = True
    deletion_folder = "daytona-discarded-1"
