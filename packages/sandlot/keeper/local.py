"""The keeper in the process that owns a box, from the box's creation to its end."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..audit.recorder import AuditRecorder
from ..base.errors import InvalidArgument, NotFound, ProviderError, Unsupported
from ..base.loop import background, in_thread, shielded
from ..boxes.interface import Box, Command, Running
from ..model import users
from ..model.info import Info
from ..model.spec import Spec, restore_spec
from ..network import additions, provider_egress, stored
from ..network.access import AccessRequest, ResolvedAccess, is_on_image
from ..network.egress import EgressController
from ..network.secret import Secret
from ..providers import discovery
from ..providers.base import Provider
from ..state import box_records, snapshot_records
from ..toolchains.names import is_tool_mount
from . import default_user, live_boxes
from .context import BoxContext
from .interface import CreateRequest, ForkSource, Keeper, ProcessHandle
from .lifetime import Lifetime
from .network_changes import NetworkChanges
from .processes import ListedJob, ProcessTable
from .python.interpreter import Interpreter
from .registration import BoxRegistration
from .rpc.server import KeeperServer
from .search_path import without_relative_path
from .snapshots import SnapshotManager

T = TypeVar("T")

_FILE_TIMEOUT = 300.0
_RECORD_CHECK_INTERVAL = 5.0


class LocalKeeper(Keeper):
    """Owns one box, which it gets from one call of `create`, `wrap` or `revive`."""

    def __init__(self) -> None:
        super().__init__()
        self.context = BoxContext(self.end_state, self.check, self._on_failure)
        self.interpreter = Interpreter(self.context)
        self.server: KeeperServer | None = None
        self._registration = BoxRegistration(self.context)
        self.network: NetworkChanges = NetworkChanges(self.context, self._registration)
        self._snapshots = SnapshotManager(self.context, self.transfers)
        self._processes = ProcessTable(self.context, self.revoke)
        self._lifetime = Lifetime(self.context, self._registration, self._processes, self._end)
        self._grants: dict[str, ResolvedAccess] = {}
        self._reviving = asyncio.Lock()
        self._adopted = False
        self._borrowed = False
        """The user made the box, and only the user may destroy it."""
        self._ending: asyncio.Task[None] | None = None

    # Getting a box.

    async def create(self, request: CreateRequest) -> None:
        async def prepare_user() -> None:
            await default_user.prepare(self.context, [push.root(self.workdir) for push in request.pushes])

        if request.recipe or request.pushes:
            from . import setup

            await setup.create(self, self._snapshots, request, self._start_box, prepare_user)
        else:
            await self._start_box(request)
        await prepare_user()
        if request.recipe and request.spec.tools and request.spec.user:
            from . import tools

            await tools.hand_over(self, request.spec)
        await self._confirm()

    async def wrap(self, provider: Provider, native: object) -> None:
        """Use a sandbox that the user made with the provider's SDK. If this fails, call `close`."""
        self._borrowed = True
        await self._adopt(await provider.wrap(native), Spec(), access=None, proxy_access=None)
        await self._add_record()
        await self._confirm()

    async def revive(self, box_id: str, secrets: Sequence[Secret]) -> bool:
        """Restart a stopped box. Returns False if it has a keeper already. Unless True, call `close`."""
        async with self._reviving:
            self.id = box_id
            self.server = KeeperServer.register(self, self.context, self._lifetime)
            record = await self._registration.take_over(box_id, self.server.name)
            if not record:
                return False
            spec = restore_spec(record["spec"], name=record["name"], labels=record["labels"])
            access = await stored.restore(record["access"], secrets) if record["access"] else None
            provider = discovery.load(record["provider"])
            provider_spec, proxy_access = _split_access(provider, spec, access)
            if spec.tools:
                from . import tools

                provider_spec = await tools.add_mounts([provider], provider_spec, restarting=True)
            try:
                box = await provider.revive(box_id, provider_spec)
                await self._adopt(box, spec, access=access, proxy_access=proxy_access)
            except NotFound:
                await self._registration.forget()
                raise
            await self.transfers.persist()
            self._open()
            return True

    async def _start_box(self, request: CreateRequest) -> None:
        providers, spec, access = request.providers, request.spec, request.access
        if spec.name is not None:
            await in_thread(lambda: box_records.check_name(spec.name))
        if access is not None and access.secrets and providers[0].own_egress:
            # No service masks a value that a host sends back, so one holds secrets only when it is asked to.
            spec = dataclasses.replace(spec, options={"egress": "host", **spec.options})
        provider_spec, proxy_access = _split_access(providers[0], spec, access)
        if spec.tools:
            from . import tools

            provider_spec = await tools.add_mounts(providers, provider_spec)
        with live_boxes.creating():
            box = await discovery.create(providers, provider_spec)
            if access and is_on_image(box.info.provider, spec):
                access.move_to_image()
            await self._adopt(box, spec, access=access, proxy_access=proxy_access)
            default_user.check(self.context)
            if spec.keep:
                self.context.require("keep", "can't be kept. Leave out keep=True.")
            await self._add_record()
        if spec.tools:
            await tools.make_ready(self, spec)

    async def _adopt(
        self, box: Box, spec: Spec, *, access: ResolvedAccess | None, proxy_access: ResolvedAccess | None
    ) -> None:
        """Own the box, and start its audit and proxy. If this raises, `destroy` still frees it."""
        context = self.context
        box.info = users.with_waiver(box.info)
        context.box, context.spec, context.access = box, spec, access
        context.audit = AuditRecorder(
            box,
            spec,
            secrets=self._secrets,
            report_traffic=self._report_traffic,
            with_watchdog=context.with_watchdog,
        )
        self.id, self.workdir, self.name, self.labels = box.id, box.workdir, spec.name, spec.labels
        self._adopted = True
        live_boxes.keepers[self] = context
        background(self._watch_box())
        if "egress" in box.info.capabilities:
            context.egress = provider_egress.controller_for(box, context.event)
            context.egress.watch_request = context.audit.watch_request
            await context.egress.note_origin(spec, restarted=self._registration.kept)
        await context.audit.start()
        kept = self._registration.kept
        self.event("create", provider=box.info.provider, name=spec.name, labels=spec.labels, restarted=kept)
        # A closed network needs no proxy, so network="none" is fine for a box that can't have one.
        closed = context.egress is None and box.info.network == "none"
        if proxy_access and (proxy_access.rules or proxy_access.secrets or not closed):
            await self._require_egress().grant(proxy_access)
            await self.network.restore()
            if context.egress and context.egress.all_rules():
                # No command has run yet, so only sandlot has written: certificates and settings.
                await context.audit.ignore_changes_so_far()

    async def _add_record(self) -> None:
        try:
            self.server = KeeperServer.register(self, self.context, self._lifetime)
            if self.context.spec.keep:
                self.server.require_socket()
            await self._registration.add(self.server.name)
            await _clear_leftovers(self.info.provider)
        except OSError as error:
            raise discovery.failure(self.info.provider, error) from error

    async def _confirm(self) -> None:
        """Finish creating the box. From now on it is kept, if that was asked, and its `ttl` runs."""
        if self.context.spec.keep:
            await self.transfers.persist()
        self.check()
        await self.box.confirm()
        await self._registration.confirm()
        self._open()

    def _open(self) -> None:
        self.context.user = self.context.spec.user
        self.context.audit.open()
        if self.server and self.server.has_socket:
            self.network.advise_command()
        self.context.opened.set()
        self._lifetime.start()
        if self._registration.kept:
            background(self._watch_record())

    # Using it.

    @property
    def box(self) -> Box:
        return self.context.box

    @property
    def info(self) -> Info:
        egress = self.context.egress
        info, access = self.box.info, self.context.access
        if mounts := tuple(path for path in self.context.spec.mounts if not is_tool_mount(path)):
            info = dataclasses.replace(info, mounts=mounts)
        if access and access.deny:
            info = dataclasses.replace(info, deny=tuple(map(str, access.deny)))
        if access and access.added:
            info = dataclasses.replace(info, added=additions.names(access.added))
        if egress is None or not (egress.policy.rules or egress.policy.secrets):
            return info
        network, secrets = egress.describe()
        return dataclasses.replace(info, network=network, secrets=secrets)

    @property
    def shared_folder(self) -> tuple[Path, str] | None:
        return self.box.shared_folder

    async def spec(self) -> Spec:
        return self.context.spec

    def event(self, kind: str, **detail: object) -> None:
        self.context.event(kind, **detail)

    def job(self, command: Command, max_output: int | None) -> ListedJob:
        return self._processes.job(command, max_output)

    async def processes(self, children: bool) -> list[dict[str, Any]]:
        return await self._processes.list(children)

    async def process(self, process_id: str, tail: int | None) -> ProcessHandle:
        return await self._processes.follow(process_id, tail)

    async def start(self, command: Command, *, confirm: bool) -> Running:
        if not command.helper:
            self.context.audit.expect_program(command.command)
        return await self.context.start(command, confirm=confirm)

    async def with_watchdog(self, work: Awaitable[T]) -> T:
        return await self.context.with_watchdog(work)

    async def file_call(
        self, op: str, arguments: Mapping[str, object], data: bytes | None, max_bytes: int
    ) -> tuple[dict[str, Any], bytes]:
        self.check()
        self.event("file", op=op, path=arguments["path"])
        if self.context.user and not arguments.get("user"):
            arguments = {**arguments, "user": self.context.user}
        call = self.box.file_call(op, arguments, data, max_bytes)
        return await self.context.with_watchdog(call, _FILE_TIMEOUT)

    async def grant(self, key: str, request: AccessRequest) -> dict[str, str]:
        egress = self._require_egress()
        on_image = is_on_image(self.box.info.provider, self.context.spec)
        self._grants[key] = await request.resolve(on_image=on_image)
        env = await egress.grant(self._grants[key])
        self._policy_changed()
        return env

    async def revoke(self, key: str) -> None:
        if self._processes.postpone_revoking(key):
            return
        access = self._grants.pop(key, None)
        if access and self.context.egress and not self._inherited:
            self.context.egress.revoke(access)
            self.context.audit.note_revoked(access.secrets)
            self._policy_changed()

    async def share(self, source: Path) -> str:
        self.context.require("share", "can't share host files. Use files.write.")
        self.event("share", path=str(source))
        path = await self.box.share(source)
        if source not in self._snapshots.shared:
            self._snapshots.shared.append(source)
        return path

    async def expose(self, port: int, public: bool) -> str:
        from ..network.ports.forwarder import PortForwarder

        self.check()
        if public:
            url = await self.box.public_url(port)
            self.event("expose", port=port, public=True)
            return url
        self.context.require("ports", "can't expose a port. That takes a box with Python 3.9 or later.")
        self.context.ports = self.context.ports or PortForwarder(self.box, self.event)
        return await self.context.ports.expose(port)

    async def flush_audit(self) -> None:
        if not self.closed and not self._inherited:
            await self.context.audit.flush()

    async def snapshot(self, snapshot_id: str, name: str | None) -> snapshot_records.Record:
        return await self._snapshots.snapshot(snapshot_id, name)

    async def rollback(self, record: snapshot_records.Record) -> None:
        await self._snapshots.rollback(record)
        # The snapshot may be of a box with another user.
        await default_user.prepare(self.context)

    def fork_source(
        self, count: int, network: AccessRequest | None
    ) -> contextlib.AbstractAsyncContextManager[ForkSource]:
        return self._snapshots.fork_source(count, network)

    async def extend(self, ttl: float | None, sliding: bool) -> None:
        await self._lifetime.extend(ttl, sliding)

    def _policy_changed(self) -> None:
        for listener in self.context.policy_listeners:
            listener()

    def _require_egress(self) -> EgressController:
        self.context.require(
            "egress",
            "can't enforce a network policy, or keep secrets from its commands. "
            'Use "bubblewrap" or an image with Python, or leave out network and secrets.',
        )
        assert self.context.egress is not None
        return self.context.egress

    def _secrets(self) -> list[Secret]:
        holders = (self.context.egress and self.context.egress.policy, self.context.access)
        held = [each for holder in holders if holder for each in holder.secrets]
        egress = self.context.egress
        return egress.signers.hidden(held) if egress else [each.secret for each in held]

    def _report_traffic(self) -> None:
        if self.context.egress:
            self.context.egress.report_traffic()

    # Ending it.

    async def stop(self, if_unused: bool) -> None:
        await self.context.opened.wait()
        await self._lifetime.stop(if_unused)
        await self.close()

    async def close(self) -> None:
        reason = "its keeper was told to end" if self._registration.kept else "it was closed"
        await self._end_and_wait(self._on_failure, reason)

    async def destroy(self) -> None:
        # Other processes can reach a keeper that is restarting its box, before it has a box to free.
        async with self._reviving:
            pass
        await self._end_and_wait(self._end, "it was closed")

    async def _end_and_wait(self, end: Callable[[str], asyncio.Task[None]], reason: str) -> None:
        if self._inherited:
            return
        if self._ending is None:
            await shielded(end(reason))
        else:
            await asyncio.wait([self._ending])

    async def _watch_box(self) -> None:
        self._on_failure(await self.box.ended())

    async def _watch_record(self) -> None:
        """End the box if its record is deleted, since nothing could then reach this keeper to do so."""
        while not self.closed:
            await asyncio.sleep(_RECORD_CHECK_INTERVAL)
            if not box_records.has_record(self.id):
                self._end("its record was deleted")

    def _on_failure(self, reason: str) -> asyncio.Task[None]:
        """End the box, though nobody asked to destroy it. A kept or borrowed box is only stopped."""
        vanished = self._adopted and self.box.vanished
        return self._end(reason, stop=self._borrowed or (self._registration.kept and not vanished))

    def _end(self, reason: str, *, stop: bool = False) -> asyncio.Task[None]:
        """Start to destroy the box, or with `stop` to stop it. Only the first call has any effect."""
        if self._ending is None:
            self.end_state.end(self.id, reason, restartable=stop and self._registration.kept)
            self._ending = background(self._free(reason, stop))
            for event in (*self.context.end_listeners, self.context.opened):
                event.set()
        return self._ending

    async def _free(self, reason: str, stop: bool) -> None:
        context = self.context
        # These run from last to first, and each runs even if another fails.
        async with contextlib.AsyncExitStack() as steps:
            steps.callback(context.freed.set)
            steps.callback(live_boxes.keepers.pop, self, None)
            if self.server:
                steps.callback(self.server.unregister, self)
                steps.push_async_callback(self._registration.wait_for_update)
            if self._adopted:
                steps.callback(context.audit.close)
                steps.push_async_callback(in_thread, self.transfers.close)
                if stop and self._registration.kept:
                    steps.push_async_callback(self._processes.store_at_stop)
                steps.push_async_callback(self._free_box, reason, stop)
            if context.egress:
                steps.push_async_callback(context.egress.close)
            if context.ports:
                steps.push_async_callback(context.ports.close)
            if not (stop and self._registration.kept):
                await self._processes.wait_until_stored()
                await self._registration.forget()

    async def _free_box(self, reason: str, stop: bool) -> None:
        async with self.context.snapshot_lock:
            await self.context.audit.flush()
            self.event("stop" if stop else "destroy", why=reason)
            await (self.box.stop if stop else self.box.destroy)(reason)


def _split_access(
    provider: Provider, spec: Spec, access: ResolvedAccess | None
) -> tuple[Spec, ResolvedAccess | None]:
    """Return the spec with the access that the provider enforces, and the rest for the host's proxy."""
    spec = without_relative_path(spec)
    where = spec.options.get("egress", "service")
    if where not in ("service", "host"):
        raise InvalidArgument(f'options["egress"] is {where!r:.80}, and must be "service" or "host".')
    if access is None or not provider.own_egress or where == "host":
        return spec, access
    egress, proxy_access = provider_egress.split(access)
    if egress.deny and not provider.own_deny:
        raise Unsupported(
            f"deny: {provider.name} has no deny list. Leave those hosts out of network, or pass "
            'options={"egress": "host"} to send the box\'s traffic through this machine.'
        )
    return dataclasses.replace(spec, egress=egress), proxy_access


async def _clear_leftovers(provider: str) -> None:
    """Delete what dead keepers left behind. A provider's failure at this does not stop a new box."""
    if leftovers := box_records.leftovers():
        await in_thread(lambda: box_records.clear(leftovers))
        try:
            await discovery.load(provider).collect()
        except ProviderError as error:
            logging.getLogger("sandlot").warning("%s", error)
