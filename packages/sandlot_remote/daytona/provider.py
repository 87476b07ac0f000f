"""The provider itself."""

import builtins
import contextlib
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from daytona import v2

from sandlot import Info, InvalidArgument, NotFound, SandlotError
from sandlot.providers import (
    GUEST_CAPABILITIES,
    Check,
    Listed,
    Spec,
    StreamBox,
    StreamProvider,
    delete_each,
    finish,
    retry,
)

from . import account
from . import images as _images
from .account import Belongings
from .box import DaytonaBox
from .client import Client, Session, ask, connected, find
from .process import Process
from .shape import Shape, limits_of

# Less than this could be a clock that is wrong, or a create that is under way.
_OVERDUE = 120.0
_ORPHANED = 600.0


class DaytonaProvider(StreamProvider):
    name = "daytona"
    isolation = "vm"
    options = StreamProvider.options | {"region"}
    capabilities = GUEST_CAPABILITIES | {"egress", "images", "keep", "limits", "public", "snapshots"}
    enforces = frozenset({"cpus", "memory", "disk"})
    tested_on = "a stand-in"
    own_egress = True
    billed = True

    async def provision(self, box_id: str, spec: Spec) -> StreamBox:
        (belongings := Belongings(self, box_id)).begin()
        shape, lease = Shape.asked_for(box_id, spec), self.lease(spec)
        async with _opened() as (session, client):
            if spec.snapshot:
                image: str | None = _images.image_of(spec.snapshot)
            else:
                image = spec.image and await _images.registered(client, spec.image)
            for credential in spec.egress.credentials:
                await belongings.hold(client, shape.secrets[credential.name], credential)
            native = await belongings.make(client, shape, image, lease)
            info = dataclasses.replace(self._info(shape), network=spec.egress.shown)
            return DaytonaBox(session, native, belongings, shape, info, spec, ends=time.time() + lease)

    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        belongings = Belongings(self, box_id)
        async with _opened() as (session, client):
            found = await retry(lambda: belongings.look(client))
            if not (native := next((each for each in found if each.state == "started"), None)):
                raise NotFound(
                    f"Daytona runs no box {box_id}. It may have expired, or be in another project."
                )
            if belongings.guest:
                # Daytona keeps its input open, so it can't tell that its keeper was killed.
                with contextlib.suppress(v2.DaytonaError):
                    await native.process.connect(belongings.guest).close_stdin()
            shape = await Shape.of(native, spec)
            belongings.secrets = [*shape.secrets.values()]
            return DaytonaBox(
                session, native, belongings, shape, self._info(shape), spec, ends=_expiry(native) or 0
            )

    async def adopt(self, native: object) -> StreamBox:
        if not isinstance(native, v2.Sandbox | v2.AsyncSandbox):
            raise InvalidArgument(f"wrap takes a sandbox from Daytona().v2, not a {type(native).__name__}.")
        # The user's own client belongs to their thread or loop, and may be closed at any time.
        async with _opened() as (session, client):
            ours = await retry(lambda: find(lambda: client.get(native.id)))
            if ours is None or ours.state != "started":
                raise NotFound(f"The sandbox {native.id} is not running in the project of DAYTONA_API_KEY.")
            # Its user may not be able to make /workspace.
            probe = await Process.start(ours, ["true"], user=None)
            home = (await ask(probe.handle.get)).cwd or "/tmp"
            info = Info(
                provider=self.name,
                isolation=self.isolation,
                network="unknown",
                capabilities=self.capabilities - {"keep", "snapshots"},
                limits=limits_of(ours),
                waived={},
            )
            (belongings := Belongings(self, self.new_id())).sandboxes.append(ours.id)
            return DaytonaBox(session, ours, belongings, None, info, Spec(), ends=0, workdir=home)

    async def remove(self, box_id: str) -> None:
        belongings = Belongings(self, box_id)
        if belongings.capture:
            _images.note_unwanted(belongings.capture)
        if belongings:
            async with connected() as client:
                await belongings.look(client)
                if belongings.foreign:
                    belongings.secrets = [each.name for each in await account.held_secrets(client, box_id)]
                await belongings.delete(client)

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Listed]:
        async with connected() as client:
            found = await retry(lambda: account.labelled(client, dict(labels)))
        # During a rollback there are two, and the newest comes first.
        return [*{box.id: box for box in map(_listed, reversed(found)) if box}.values()]

    async def strays(self) -> builtins.list[str]:
        async with connected() as client:
            found = await account.labelled(client, {})
            suspects = await account.refreshed(client, [each.id for each in found if _is_stray(each)])
            secrets = await account.held_secrets(client, None)
        strays = {native.id for native in suspects if _is_stray(native)}
        boxes = [(box.id, native.id in strays) for native in found if (box := _listed(native))]
        old = [secret for secret in secrets if secret.created_at.timestamp() < time.time() - _ORPHANED]
        candidates = {box_id for box_id, _ in boxes} | {str(account.owner_of(secret)) for secret in old}
        return sorted(candidates - {box_id for box_id, stray in boxes if not stray})

    def snapshot_scope(self, spec: Spec) -> str:
        return repr(sorted(item for item in os.environ.items() if item[0].startswith("DAYTONA_")))

    async def delete_snapshot(self, state: Mapping[str, Any]) -> None:
        async with connected() as client:
            await _images.discard(client, _images.image_of(state))

    async def collect(self) -> None:
        if images := _images.discarded():
            async with connected() as client:
                await delete_each(images, lambda image: _images.discard(client, image), "snapshots")

    async def check(self) -> builtins.list[Check]:
        try:
            async with connected():
                return [Check(name="daytona", status="ok", detail="a key is set, and has not been tried")]
        except SandlotError as error:
            return [Check(name="daytona", status="warning", detail=str(error))]

    def _info(self, shape: Shape) -> Info:
        return Info(
            provider=self.name,
            isolation=self.isolation,
            network="public" if shape.domains is None else shape.domains or "none",
            capabilities=self.capabilities,
            limits=shape.limits,
            waived={},
            secrets=dict.fromkeys(shape.secrets, self.name),
        )


@contextlib.asynccontextmanager
async def _opened() -> AsyncIterator[tuple[Session, Client]]:
    """A client that is left open for a box, unless the block fails."""
    session = await Session.open()
    try:
        yield session, session.client
    except BaseException:
        await finish(session.close())
        raise


def _expiry(native: v2.AsyncSandbox) -> float | None:
    life = native.lifecycle_policy
    return life.timeout_at.timestamp() if life and life.timeout_at else None


def _listed(native: v2.AsyncSandbox) -> Listed | None:
    created = native.created_at.timestamp() if native.created_at else 0.0
    running = native.state == "started"
    return Listed.from_labels(native.labels or {}, running=running, created=created, expires=_expiry(native))


def _is_stray(native: v2.AsyncSandbox) -> bool:
    """It has failed, or its owner has missed three renewals."""
    if native.state == "error":
        return True
    life, ends, box = native.lifecycle_policy, _expiry(native), _listed(native)
    if native.state != "started" or not (life and life.timeout_seconds and ends and box) or box.keep:
        return False
    return time.time() - (ends - life.timeout_seconds) > max(0.6 * life.timeout_seconds, _OVERDUE)
