"""Modal's API as a `Service`. sandlot's sandboxes are all in one Modal app, and are known by their tags."""

import asyncio
import builtins
import contextlib
import functools
import math
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import modal
from modal.config import config
from modal.exception import AlreadyExistsError

from sandlot import ProviderError, Unsupported
from sandlot.providers import (
    Check,
    HostedProvider,
    Machine,
    MachineDetails,
    MachineRequest,
    ResourceMissing,
    Running,
    Service,
    SnapshotSource,
    Spec,
    SupportsPublicUrl,
    SupportsRenewal,
    SupportsSnapshots,
    SupportsWrap,
)

from . import errors, options, tags
from .process import NO_SHELL, ModalProcess, Stdin, main_process

_APP = "sandlot"
_CREDENTIALS = ("token_id", "access_token", "oidc_token_file", "oauth_refresh_token")
_MIN_LIFETIME, _MAX_LIFETIME = 10, 24 * 3600
# A ttl runs from when the box is ready, and Modal's timeout from when it starts.
_SETUP_TIME = 600
_SNAPSHOT_TIMEOUT = 600
_CLOCK_SKEW = 120
_WAIVED = {
    7: "A command that nears the memory limit is killed, but one that gets past it first may end the box.",
    8: "A command that kills every process, the sandbox's main one included, ends the box.",
}
_END_REASONS = {
    "exited": "it expired, or its main process ended",
    "failed": "its main process was killed",
    "user_terminated": "it was deleted",
    "timeout": "it expired (Modal allows 24 hours at most)",
    "idle_timeout": "it expired while idle",
    "memory_contention": "Modal's machine ran short of memory (pass memory= to reserve some)",
    "preempted": "Modal took its machine away",
    "spend_limit": "the Modal workspace reached its spend limit",
    "app_stopped": "its Modal app was stopped",
}


class _Clients:
    """A client for each token. The SDK's shared one keeps its first token, even after it is corrected."""

    def __init__(self) -> None:
        self._clients: dict[tuple[str, ...], modal.Client] = {}
        self._lock = asyncio.Lock()

    async def current(self) -> modal.Client:
        key = config["server_url"], config["token_id"], config["token_secret"]
        async with self._lock:
            if not all(key):
                return await modal.Client.from_env.aio()
            if key not in self._clients:
                self._clients[key] = await modal.Client.from_credentials.aio(*key[1:])
            return self._clients[key]


_clients = functools.cache(_Clients)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clients.cache_clear)


class ModalService(Service, SupportsRenewal, SupportsSnapshots, SupportsPublicUrl, SupportsWrap):
    """Sandboxes in the user's Modal workspace. A snapshot is a Modal image."""

    title = "Modal"
    key_variables = ("MODAL_TOKEN_SECRET",)
    # The SDK sets most calls no deadline, and waits for as long as Modal tells it to come back later.
    timeout = 60
    # Modal deletes an image that is in use, and doesn't promise that its sandboxes go on.
    protects_snapshots = False
    classify = staticmethod(errors.classify)

    def __init__(self) -> None:
        super().__init__()
        self._sandboxes: dict[str, modal.Sandbox] = {}
        self._leases: dict[str, Stdin] = {}
        self._current = ""
        self._memory = 0

    async def open(self) -> None:
        """The SDK has several places to look for a token, and says so at the first call if it finds none."""

    async def close(self) -> None:
        # A sandbox that the user made is still theirs to use.
        for machine_id in [] if self.wrapped else [*self._sandboxes]:
            await self._detach(machine_id)

    def plan(self, box_id: str, spec: Spec) -> Mapping[str, str]:
        if (spec.ttl or 0) > _MAX_LIFETIME:
            raise Unsupported("A Modal sandbox lives for 24 hours at most. Pass a shorter ttl.")
        options.create_arguments(spec)
        lifetime = min(_MAX_LIFETIME, spec.ttl + _SETUP_TIME) if spec.ttl else _MAX_LIFETIME
        times = {tags.CREATED: 0, tags.DEADLINE: lifetime, **({tags.EXPIRES: spec.ttl} if spec.ttl else {})}
        return options.tags_for(spec) | {name: tags.time_in(seconds) for name, seconds in times.items()}

    async def launch(
        self, request: MachineRequest, create: Callable[[MachineRequest], Awaitable[Machine]]
    ) -> Machine:
        labels = dict(request.labels)
        lifetime = float(labels[tags.DEADLINE]) - time.time()
        self._app = await self.calls.call(lambda: self._look_up_app(create=True))
        try:
            image = await self.calls.within(3600).call(lambda: self._build_image(request))
        except ResourceMissing as error:
            raise ProviderError(f"That snapshot or image is not in this Modal workspace. {error}") from None
        # These start only now, since nothing is running or billed while an image is built.
        labels |= {tags.UNTIL: tags.time_in(request.lifetime), tags.DEADLINE: tags.time_in(lifetime)}
        if request.snapshot:
            labels[tags.SNAPSHOT] = self.snapshot_id(request.snapshot)
        return await create(replace(request, labels=labels, image=image))

    async def create(self, request: MachineRequest) -> Machine:
        client = await _clients().current()
        name = f"{request.box_id}-{request.key[:8]}" if request.replaces else request.box_id
        lifetime = math.ceil(float(request.labels[tags.DEADLINE]) - time.time())
        async with self.calls.within(120).once():
            try:
                sandbox = await modal.Sandbox.create.aio(
                    *main_process(request.lifetime),
                    app=self._app,
                    client=client,
                    name=name,
                    tags=tags.pack(request.labels),
                    image=request.image,
                    timeout=min(_MAX_LIFETIME, max(_MIN_LIFETIME, lifetime)),
                    **options.create_arguments(request.spec),
                )
            except AlreadyExistsError:
                # An earlier try worked, and its answer was lost. The name is what makes trying again safe.
                sandbox = await modal.Sandbox.from_name.aio(_APP, name, client=client)
        return self._machine(sandbox, request.labels)

    async def get(self, machine_id: str) -> Machine:
        sandbox = await self._sandbox(machine_id)
        status = await sandbox.status.aio()
        if status.termination_reason is None:
            return self._machine(sandbox, {} if self.wrapped else tags.unpack(await sandbox.get_tags.aio()))
        code = status.termination_reason.value
        if status.exit_code == NO_SHELL and not self.wrapped:
            reason = "its image has neither bash nor BusyBox"
        elif code in ("memory_limit", "memory_thrashing"):
            reason = "it ran out of memory" + (
                f", of which it had {self._memory} MiB" if self._memory else ""
            )
        else:
            reason = _END_REASONS.get(code) or f"Modal ended it ({code}: {status.message!r:.300})"
        return Machine(id=machine_id, labels={}, state="ended", reason=reason)

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Machine]:
        found = await self._tagged(labels)
        if not found and "sandlot-id" in labels:
            # A list may not show a new sandbox yet, but until a rollback its name is the box's id.
            with contextlib.suppress(*errors.GONE):
                client = await _clients().current()
                found = [await modal.Sandbox.from_name.aio(_APP, labels["sandlot-id"], client=client)]
        slots = asyncio.Semaphore(16)

        async def with_tags(sandbox: modal.Sandbox) -> Machine:
            """The SDK leaves tags out of a list, so each costs a call."""
            try:
                async with slots:
                    return self._machine(sandbox, tags.unpack(await self.calls.call(sandbox.get_tags.aio)))
            except ResourceMissing:
                return Machine(id=sandbox.object_id, labels={}, state="ended")

        return await asyncio.gather(*map(with_tags, found))

    async def delete(self, machine_id: str) -> None:
        await (await self._sandbox(machine_id)).terminate.aio()
        if machine_id != self._current:
            await self._detach(machine_id)

    async def start(self, machine: Machine, argv: builtins.list[str]) -> Running:
        self._current = machine.id
        # This is where the SDK waits for Modal to find the sandbox a host.
        process = await self._sandboxes[machine.id].exec.aio(*argv, text=False, timeout=None)
        return ModalProcess(process, self.calls)

    async def describe(self, machine: Machine, spec: Spec) -> MachineDetails:
        details = options.details(spec, machine.labels)
        self._memory = int(details.limits["memory"].value or 0) // options.MIB
        return details

    async def extend(self, machine: Machine, seconds: float) -> None:
        sandbox = self._sandboxes[machine.id]
        await self._leases.setdefault(machine.id, Stdin(sandbox.stdin)).write(b"%d\n" % math.ceil(seconds))
        # For `gc`, in case something in the box has stopped the main process.
        await sandbox.set_tags.aio(tags.pack({**machine.labels, tags.UNTIL: tags.time_in(seconds)}))

    async def url(self, machine: Machine, port: int) -> str:
        tunnels = await self._sandboxes[machine.id].tunnels.aio()
        if port not in tunnels:
            raise Unsupported(
                f"Modal's public ports are fixed when a box is made. Pass options={{'ports': [{port}]}}."
            )
        return tunnels[port].url

    async def machine_of(self, native: object) -> Machine:
        if not isinstance(native, modal.Sandbox):
            raise Unsupported(f"wrap takes a modal.Sandbox, not a {type(native).__name__}.")
        return self._machine(native, {})

    async def snapshot(self, machine: Machine, box: SnapshotSource) -> dict[str, Any]:
        async with self.calls.within(_SNAPSHOT_TIMEOUT + 60).once():
            image = await self._sandboxes[machine.id].snapshot_filesystem.aio(_SNAPSHOT_TIMEOUT, ttl=None)
        return {"image": image.object_id}

    def snapshot_id(self, state: Mapping[str, Any]) -> str:
        return str(state["image"])

    async def delete_snapshot(self, snapshot_id: str) -> bool:
        if await self._tagged({tags.SNAPSHOT: snapshot_id}):
            return False
        await modal.Image.objects.delete.aio(snapshot_id, client=await _clients().current())
        return True

    def _machine(self, sandbox: modal.Sandbox, labels: Mapping[str, str]) -> Machine:
        self._sandboxes.setdefault(sandbox.object_id, sandbox)
        until = float(labels.get(tags.UNTIL, 0))
        return Machine(
            id=sandbox.object_id,
            labels=labels,
            created=float(labels.get(tags.CREATED, 0)),
            expires=until or None,
            listed_expiry=float(labels.get(tags.EXPIRES, 0)) or None,
            abandoned=0 < until < time.time() - _CLOCK_SKEW,
        )

    async def _sandbox(self, machine_id: str) -> modal.Sandbox:
        if machine_id not in self._sandboxes:
            self._sandboxes[machine_id] = modal.Sandbox.from_id(machine_id, await _clients().current())
        return self._sandboxes[machine_id]

    async def _detach(self, machine_id: str) -> None:
        self._leases.pop(machine_id, None)
        await self._sandboxes.pop(machine_id).detach.aio()  # type: ignore[no-untyped-call]

    async def _look_up_app(self, *, create: bool) -> modal.App:
        return await modal.App.lookup.aio(_APP, client=await _clients().current(), create_if_missing=create)

    async def _build_image(self, request: MachineRequest) -> modal.Image:
        if request.snapshot:
            image = modal.Image.from_id(self.snapshot_id(request.snapshot), client=await _clients().current())
        elif request.spec.image:
            # An image's own entry point would go before the main process.
            image = modal.Image.from_registry(request.spec.image).entrypoint([])
        else:
            image = modal.Image.debian_slim()
        return await image.build.aio(self._app)

    async def _tagged(self, labels: Mapping[str, str]) -> builtins.list[modal.Sandbox]:
        """The running sandboxes of sandlot's app that have all of these tags, newest first."""
        try:
            app = await self._look_up_app(create=False)
        except errors.GONE:
            return []
        found = modal.Sandbox.list.aio(
            app_id=app.app_id, tags=dict(labels), client=await _clients().current()
        )
        return [sandbox async for sandbox in found]


class ModalProvider(HostedProvider):
    """Boxes that are Modal Sandboxes, under gVisor or in a VM."""

    name = "modal"
    isolation = "gvisor"
    at_best = "vm"
    service = ModalService
    options = HostedProvider.options | {"headers", "ports", "region", "runtime"}
    capabilities = frozenset({"images", "limits"})
    enforces = frozenset({"cpus", "memory"})
    waived = _WAIVED
    tested_on = "a stand-in"
    own_egress = True

    def snapshot_scope(self, spec: Spec) -> str:
        return repr([config.get(name) for name in ("server_url", "environment", *_CREDENTIALS)])

    async def check(self) -> list[Check]:
        sdk = Check(name="sdk", status="ok", detail=f"modal {modal.__version__}")
        if any(config.get(name) for name in _CREDENTIALS):
            return [sdk, *await super().check()]
        return [
            sdk,
            Check(name="key", status="not set up", detail="No Modal token is set", remedy=errors.KEY_REMEDY),
        ]
