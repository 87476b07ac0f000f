"""E2B's API as a `Service`."""

import asyncio
import builtins
import contextlib
import math
import os
import re
import weakref
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import e2b

from sandlot import AuthFailed, InvalidArgument, RateLimited, Unsupported
from sandlot.providers import (
    Credential,
    HostedProvider,
    Machine,
    MachineDetails,
    MachineRequest,
    RequestRejected,
    ResourceMissing,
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
    finish,
)

from ..routes import USE_HOST_EGRESS
from . import environment, errors, options
from .network import Network
from .options import Template
from .process import E2BProcess

Create = Callable[[MachineRequest], Awaitable[Machine]]

_ENDED = "E2B ended it: it was deleted, or its lifetime expired (at most 1 or 24 hours, by plan)"
_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


class E2BService(
    Service, SupportsRenewal, SupportsSnapshots, SupportsSecrets, SupportsPublicUrl, SupportsWrap
):
    """Sandboxes in the user's E2B account."""

    title = "E2B"
    key_variables = ("E2B_API_KEY",)
    shortens_lifetimes = True
    classify = staticmethod(errors.classify)

    def __init__(self) -> None:
        super().__init__()
        self._sandboxes: dict[str, e2b.AsyncSandbox] = {}
        self._image_env: dict[str, dict[str, str]] = {}
        self._secrets: dict[str, e2b.SecretInfo] = {}
        self._public = False

    async def open(self) -> None:
        if self.wrapped:
            # The user's sandbox brings its own key.
            return
        # A key that was read from a file may have brought its line ending along.
        key = os.environ.get("E2B_API_KEY", "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            problem = "E2B's key has a space or an odd character in it" if key else "E2B has no key"
            raise AuthFailed(f"{problem}. {errors.KEY_REMEDY}")
        # With E2B_DEBUG set, the SDK would run commands on this machine and call that a sandbox. And its own
        # retries would take a full quota for a rate limit.
        self._account = e2b.ApiParams(api_key=key, debug=False, retries=0)

    def plan(self, box_id: str, spec: Spec) -> Mapping[str, str]:
        if spec.snapshot:
            self.snapshot_id(spec.snapshot)
        Template.plan(spec)
        return Network.plan(spec).label | environment.label(spec.env)

    async def launch(self, request: MachineRequest, create: Create) -> Machine:
        if request.replaces:
            return await self._launch_replacement(request, request.replaces, create)
        template = Template.plan(request.spec)
        made = await self._create_from(template, replace(request, image=template.name), create)
        machine = await self.calls.call(lambda: self._fetch(made.id))
        template.check(machine.native)
        network = Network.from_labels(request.labels)
        if network.names or request.snapshot:
            await self._run(machine, network.hosts_script)
        if template.name == "base":
            self._image_env[machine.id] = {}
        return machine

    async def create(self, request: MachineRequest) -> Machine:
        network = Network.from_labels(request.labels)
        placeholders = {
            variable: await self._placeholder(self.secret_name(request.box_id, index))
            for index, variable in enumerate(network.secrets)
        }
        sandbox = await e2b.AsyncSandbox.create(
            request.image,
            envs={**request.spec.env, **placeholders},
            metadata=dict(request.labels),
            timeout=math.ceil(request.lifetime),
            network=network.options(placeholders),
            lifecycle={"on_timeout": "kill"},
            idempotency_key=request.key,
            **self._account,
        )
        self._sandboxes[sandbox.sandbox_id] = sandbox
        return Machine(id=sandbox.sandbox_id, labels=request.labels)

    async def get(self, machine_id: str) -> Machine:
        try:
            return await self._fetch(machine_id)
        except errors.GONE:
            return Machine(id=machine_id, labels={}, state="ended", reason=_ENDED)

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Machine]:
        pages = e2b.AsyncSandbox.list(e2b.SandboxQuery(metadata=dict(labels)), **self._account)
        return [_machine(info) for info in await self._all_pages(pages)]

    async def delete(self, machine_id: str) -> None:
        await e2b.AsyncSandbox.kill(machine_id, **self._account)
        self._sandboxes.pop(machine_id, None)

    async def start(self, machine: Machine, argv: builtins.list[str]) -> Running:
        env = {} if self.wrapped else await self._guest_env(machine)
        self.process = E2BProcess(await self._connect(machine), self.calls)
        await self.process.start(argv, self._user, env)
        return self.process

    async def describe(self, machine: Machine, spec: Spec) -> MachineDetails:
        limits = options.limits_of(machine.native, spec)
        if self.wrapped:
            self._public = (machine.native.network or {}).get("allow_public_traffic", True)
            workdir = (await self._run(machine, "pwd")).rstrip("\n")
            details = MachineDetails(limits=limits, workdir=workdir, lacks=frozenset({"images"}))
        else:
            network = Network.from_labels(machine.labels)
            self._public = network.public
            memory = options.command_memory(limits["memory"].value or 0)
            details = MachineDetails(
                limits=limits,
                network=network.shown,
                deny=network.deny,
                secrets=[*network.secrets],
                command_memory=memory,
            )
        return details if self._public else replace(details, lacks=details.lacks | {"public"})

    async def extend(self, machine: Machine, seconds: float) -> None:
        await e2b.AsyncSandbox.set_timeout(machine.id, math.ceil(seconds), **self._account)

    async def url(self, machine: Machine, port: int) -> str:
        if not self._public:
            raise Unsupported(
                'E2B makes all of a box\'s ports public, or none. Create it with options={"public": True}, '
                "or leave out public=True for a URL that only this machine can open."
            )
        return f"https://{(await self._connect(machine)).get_host(port)}"

    async def machine_of(self, native: object) -> Machine:
        if not isinstance(native, e2b.Sandbox | e2b.AsyncSandbox):
            raise Unsupported(f"wrap takes an e2b.Sandbox or AsyncSandbox, not a {type(native).__name__}.")
        self._account = e2b.ApiParams(**native.connection_config.get_api_params())  # type: ignore[typeddict-item]
        if self._account.get("debug"):
            raise Unsupported("With E2B_DEBUG, that sandbox is this machine itself. Make one without it.")
        return await self._fetch(native.sandbox_id)

    async def snapshot(self, machine: Machine, box: SnapshotSource) -> dict[str, Any]:
        name = f"sandlot-snapshot-{os.urandom(8).hex()}"
        box.track(name)
        sandbox = await self._connect(machine)
        # A snapshot cuts the stream, and what the guest sent meanwhile would be lost.
        async with box.paused():
            await self._run(machine, "sync -f /")
            try:
                # With its memory, a snapshot would hold this box's processes and variables.
                made = await self.calls.within(None).call(
                    lambda: sandbox.create_snapshot(name, mode="filesystem")
                )
            except RequestRejected as refusal:
                raise Unsupported(
                    f"E2B made no snapshot of the box's files ({refusal.reason}). The account must have "
                    "filesystem-only snapshots, which fork, packages and setup need too."
                ) from None
            finally:
                await self.process.reopen_stream()
        return {"format": 1, "id": made.snapshot_id, "name": name}

    def snapshot_id(self, state: Mapping[str, Any]) -> str:
        if state.get("format") != 1:
            raise Unsupported("That snapshot was made by another version of sandlot. Use that one.")
        return str(state["name"])

    async def delete_snapshot(self, snapshot_id: str) -> bool:
        try:
            found = await self.calls.call(
                lambda: e2b.AsyncSandbox.delete_snapshot(snapshot_id, **self._account)
            )
        except RequestRejected as refusal:
            # Either may say that it is in use.
            if refusal.status in (400, 409):
                return False
            raise
        if not found:
            raise ResourceMissing(f"E2B has no snapshot {snapshot_id}.")
        return True

    def secret_name(self, box_id: str, index: int) -> str:
        return f"sandlot-{box_id}-{index}"

    async def put_secret(self, box_id: str, name: str, credential: Credential) -> None:
        try:
            async with self.calls.hiding(credential.value).once():
                # A plain placeholder would let any sandbox of the account use the secret by its name.
                self._secrets[name] = await e2b.AsyncSecret.create(
                    name,
                    credential.value,
                    {"sandlot-id": box_id},
                    randomized_placeholder=True,
                    **self._account,
                )
        except RequestRejected as refusal:
            if refusal.status in (None, 408):
                # It may be stored all the same, and after `Unsupported` sandlot would not delete it.
                raise
            # 409 means that an earlier try worked, and its answer was lost.
            if refusal.status != 409:
                why = f"E2B won't hold {credential.name} ({refusal.reason})."
                raise Unsupported(f"{why} {USE_HOST_EGRESS}") from None

    async def delete_secret(self, name: str) -> None:
        await e2b.AsyncSecret.destroy(name, **self._account)

    async def list_secrets(self) -> builtins.list[StoredSecret]:
        try:
            found = await self._all_pages(e2b.AsyncSecret.list(**self._account))
        except RequestRejected as refusal:
            # Not every account has secrets.
            if refusal.status in (403, 404):
                return []
            raise
        return [
            StoredSecret(
                name=each.name, box_id=each.metadata["sandlot-id"], created=each.created_at.timestamp()
            )
            for each in found
            if each.name.startswith(f"sandlot-{each.metadata.get('sandlot-id')}-")
        ]

    async def _create_from(self, template: Template, request: MachineRequest, create: Create) -> Machine:
        """Create a sandbox, and first build its template if that turns out to be missing."""
        # Tried, rather than looked up: a build that failed leaves its name behind.
        machine = await _create_if_template_exists(request, create)
        if machine is None and template.needs_build:
            # A second build of one name would cancel the first.
            building = _locks.setdefault(template.name, asyncio.Lock())
            built_by_another = building.locked()
            async with building:
                if not built_by_another:
                    await template.build(self.calls.within(None), self._account)
            machine = await _create_if_template_exists(replace(request, key=f"{request.key}-2"), create)
        if machine is None:
            kind = "snapshot" if template.is_snapshot else "template"
            raise InvalidArgument(
                f"E2B has no {kind} {template.name!r}. Check that the key is of its account."
            )
        return machine

    async def _launch_replacement(self, request: MachineRequest, old: Machine, create: Create) -> Machine:
        assert request.snapshot is not None
        spec = request.spec
        if not spec.env and (names := environment.names_in(old.labels)):
            # On another machine than the one that made the box, only the box knows their values.
            spec = replace(spec, env=environment.pick(await self._run(old, "env -0"), names))
        made = await create(replace(request, spec=spec, image=request.snapshot["id"]))
        new = await self.calls.call(lambda: self._fetch(made.id))
        if (new.native.cpu_count, new.native.memory_mb) != (old.native.cpu_count, old.native.memory_mb):
            raise Unsupported("That snapshot is of a box with other cpus or memory. Create a box from it.")
        await self._run(new, Network.from_labels(old.labels).hosts_script)
        # Read now, while a failure still costs nothing.
        await self._guest_env(new)
        return new

    async def _fetch(self, machine_id: str) -> Machine:
        return _machine(await e2b.AsyncSandbox.get_info(machine_id, **self._account))

    async def _connect(self, machine: Machine) -> e2b.AsyncSandbox:
        if machine.id not in self._sandboxes:
            # This only ever lengthens a lifetime, and by default to five minutes.
            self._sandboxes[machine.id] = await self.calls.call(
                lambda: e2b.AsyncSandbox.connect(machine.id, timeout=1, **self._account)
            )
        return self._sandboxes[machine.id]

    @property
    def _user(self) -> str | None:
        return None if self.wrapped else "root"

    async def _run(self, machine: Machine, script: str) -> str:
        """Run a short script of sandlot's own, which must be safe to repeat, and return its output."""
        commands = (await self._connect(machine)).commands
        # If it is cancelled while a stream opens, the SDK leaves a task that fails, and is logged.
        done = await self.calls.call(
            lambda: finish(commands.run(script, user=self._user, shell=["/bin/sh", "-c"]))
        )
        return done.stdout

    async def _guest_env(self, machine: Machine) -> dict[str, str]:
        if machine.id not in self._image_env:
            saved = await self._run(machine, environment.READ_IMAGE_ENV)
            self._image_env[machine.id] = environment.parse_image_env(saved)
        return environment.guest_env(self._image_env[machine.id], machine.labels)

    async def _placeholder(self, name: str) -> str:
        secret = self._secrets.get(name) or await e2b.AsyncSecret.get_info(name, **self._account)
        try:
            return e2b.AsyncSecret.fill(secret)
        except e2b.InvalidArgumentException:
            raise Unsupported(f"E2B gave no placeholder for a secret. {USE_HOST_EGRESS}") from None

    async def _all_pages(self, pages: Any) -> builtins.list[Any]:
        items = []
        while pages.has_next:
            items += await self.calls.call(pages.next_items)
        return items


class E2BProvider(HostedProvider):
    """Boxes that are E2B's microVMs."""

    name = "e2b"
    isolation = "vm"
    service = E2BService
    options = HostedProvider.options | {"template", "dns", "public"}
    capabilities = frozenset({"images"})
    enforces = frozenset({"cpus", "memory"})
    tested_on = "a stand-in"
    own_egress = True
    own_deny = True
    deletion_folder = "e2b-snapshots"
    deletion_suffix = ".json"


async def _create_if_template_exists(request: MachineRequest, create: Create) -> Machine | None:
    try:
        with contextlib.suppress(RateLimited):
            return await create(request)
        # An account may start as little as one sandbox a second, so those of a crowd that lose, queue.
        async with _locks.setdefault("", asyncio.Lock()):
            return await create(request)
    except RequestRejected as refusal:
        if refusal.status == 404:
            return None
        raise


def _machine(info: e2b.SandboxInfo) -> Machine:
    paused = info.state == e2b.SandboxState.PAUSED
    return Machine(
        id=info.sandbox_id,
        labels=info.metadata,
        state="paused" if paused else "running",
        created=info.started_at.timestamp(),
        expires=None if paused else info.end_at.timestamp(),
        native=info,
    )
