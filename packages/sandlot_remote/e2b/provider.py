"""Making, finding and removing sandboxes at E2B."""

import asyncio
import builtins
import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import e2b

from sandlot import Info, InvalidArgument, NotFound, RateLimited, Unsupported
from sandlot.providers import GUEST_CAPABILITIES, Check, Listed, Spec, StreamBox, StreamProvider

from . import network as _network
from . import snapshots
from .box import E2BBox, OwnBox
from .environment import guest_env, image_env
from .native import connect, find, launch, newest, shell, variables_label
from .network import Network
from .sdk import KEY_REMEDY, Missing, Refused, call, defaults
from .templates import Template, limits_of

_OF_ANY_BOX = GUEST_CAPABILITIES | {"egress"}


class E2BProvider(StreamProvider):
    name = "e2b"
    isolation = "vm"
    options = StreamProvider.options | {"template", "dns", "public"}
    capabilities = _OF_ANY_BOX | {"images", "keep", "snapshots", "public"}
    enforces = frozenset({"cpus", "memory"})
    tested_on = "a stand-in"
    own_egress = True
    billed = True

    def __init__(self) -> None:
        self._building: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queue = asyncio.Lock()

    async def provision(self, box_id: str, spec: Spec) -> StreamBox:
        if spec.mounts:
            raise Unsupported("A box at E2B can't have mounts of this machine's files. Use box.push.")
        if spec.snapshot and spec.snapshot.get("format") != 1:
            raise Unsupported("That snapshot was made by another version of sandlot. Use that one.")
        template, network = Template.plan(spec), Network.plan(spec)
        labels = Listed.labels_for(box_id, spec) | network.label | variables_label(spec)
        placeholders = {
            each.name: await _network.store_secret(box_id, index, each)
            for index, each in enumerate(spec.egress.credentials)
        }
        given = {"envs": spec.env, "metadata": labels, "timeout": math.ceil(self.lease(spec))}
        native = await self._launch(template, network, placeholders, given)
        template.check(found := await call(native.get_info))
        if network.names or spec.snapshot:
            await shell(native, network.hosts_script)
        image = {} if template.name == "base" else await image_env(native)
        return self._own(box_id, spec, native, found, image)

    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        if (found := await newest(box_id)) is None:
            raise NotFound(f"E2B has no box {box_id}. It was deleted, or its lifetime expired.")
        native = await connect(found, defaults())
        return self._own(box_id, spec, native, found, await image_env(native))

    async def adopt(self, native: object) -> StreamBox:
        if not isinstance(native, e2b.Sandbox | e2b.AsyncSandbox):
            return await super().adopt(native)
        theirs = e2b.ApiParams(**native.connection_config.get_api_params())  # type: ignore[typeddict-item]
        if theirs.get("debug"):
            raise Unsupported("With E2B_DEBUG, that sandbox is this machine itself. Make one without it.")
        try:
            found = await call(lambda: e2b.AsyncSandbox.get_info(native.sandbox_id, **theirs))
        except Missing:
            raise NotFound(f"The E2B sandbox {native.sandbox_id} has ended. Create a new one.") from None
        own = await connect(found, theirs)
        public = (found.network or {}).get("allow_public_traffic", True)
        info = self._info(found, Spec(), "unknown", _OF_ANY_BOX | ({"public"} if public else set()), {})
        return E2BBox(self.new_id(), info, Spec(), own, workdir=(await shell(own, "pwd", None)).rstrip("\n"))

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Listed]:
        listed = map(_listed, await find(labels))
        return builtins.list({each.id: each for each in listed if each}.values())

    async def remove(self, box_id: str) -> None:
        for found in await find({"sandlot-id": box_id}):
            await call(lambda: e2b.AsyncSandbox.kill(found.sandbox_id, **defaults()))  # noqa: B023
        snapshots.abandon(box_id)
        await _network.delete_secrets(box_id)

    async def strays(self) -> builtins.list[str]:
        """E2B ends a running box that nobody renews. A paused one, and a box's secrets, it keeps for ever."""
        with_secrets, boxes = await _network.boxes_with_old_secrets(), await self.list({})
        paused = {box.id for box in boxes if not box.running and not box.keep}
        return sorted(paused | (with_secrets - {box.id for box in boxes}))

    def snapshot_scope(self, spec: Spec) -> str:
        return repr(sorted(item for item in os.environ.items() if item[0].startswith("E2B_")))

    async def delete_snapshot(self, state: Mapping[str, Any]) -> None:
        snapshots.doom(state["name"])

    async def collect(self) -> None:
        await snapshots.collect()

    async def check(self) -> builtins.list[Check]:
        if os.environ.get("E2B_API_KEY"):
            return [Check(name="key", status="ok", detail="E2B_API_KEY is set")]
        return [Check(name="key", status="warning", detail="E2B_API_KEY is not set", remedy=KEY_REMEDY)]

    async def _launch(
        self, template: Template, network: Network, placeholders: dict[str, str], given: dict[str, Any]
    ) -> e2b.AsyncSandbox:
        async def unless_unbuilt() -> e2b.AsyncSandbox | None:
            try:
                return await self._in_turn(
                    template.name, os.urandom(16).hex(), network, placeholders, **given
                )
            except Refused as refusal:
                if refusal.status != 404:
                    raise
                return None

        # Tried, rather than looked up: a build that failed leaves its name behind.
        if native := await unless_unbuilt():
            return native
        if template.is_built:
            # A second build of one name would cancel the first.
            waited = (building := self._building[template.name]).locked()
            async with building:
                if not waited:
                    await template.build()
            if native := await unless_unbuilt():
                return native
        kind = "snapshot" if template.is_snapshot else "template"
        raise InvalidArgument(f"E2B has no {kind} {template.name!r}. Check that the key is of its account.")

    async def _in_turn(self, *arguments: Any, **given: Any) -> e2b.AsyncSandbox:
        """An account may start as little as one sandbox a second, so those of a crowd that lose, queue."""
        with contextlib.suppress(RateLimited):
            return await launch(*arguments, **given)
        async with self._queue:
            return await launch(*arguments, **given)

    def _own(
        self, box_id: str, spec: Spec, native: e2b.AsyncSandbox, found: e2b.SandboxInfo, image: dict[str, str]
    ) -> OwnBox:
        network = Network.from_labels(found.metadata)
        capabilities = self.capabilities - (set() if network.public else {"public"})
        info = self._info(found, spec, network.shown, capabilities, dict.fromkeys(network.secrets, self.name))
        return OwnBox(box_id, info, spec, native, network=network, env=guest_env(image, found.metadata))

    def _info(
        self,
        found: e2b.SandboxInfo,
        spec: Spec,
        network: str | tuple[str, ...],
        capabilities: frozenset[str],
        secrets: dict[str, str],
    ) -> Info:
        return Info(
            provider=self.name,
            isolation=self.isolation,
            network=network,
            capabilities=capabilities,
            limits=limits_of(found, spec),
            waived=self.waived,
            secrets=secrets,
            native_id=found.sandbox_id,
        )


def _listed(found: e2b.SandboxInfo) -> Listed | None:
    running = found.state == e2b.SandboxState.RUNNING
    kept = running and found.metadata.get("sandlot-keep") == "true"
    expires = found.end_at.timestamp() if kept else None
    return Listed.from_labels(
        found.metadata, running=running, created=found.started_at.timestamp(), expires=expires
    )
