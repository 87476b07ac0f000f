"""One box, which is one Modal sandbox at a time: a rollback puts another in its place."""

import dataclasses
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import modal

from sandlot import ProviderError, Unsupported
from sandlot.providers import Running, Spec, StreamBox, finish

from ..cleanup import log_failure
from . import images, options
from . import tags as _tags
from .account import Account, Exists, Missing, ask, asking, terminate
from .process import NO_SHELL, Input, Process, main_process

UNTIL, DEADLINE = "sandlot-until", "sandlot-deadline"
LONGEST_LIFE = 24 * 3600
_SHORTEST_LIFE = 10
_SNAPSHOT_TIME = 600
_ENDINGS = {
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


async def launch(
    account: Account, spec: Spec, tags: Mapping[str, str], *, name: str, snapshot: Mapping[str, Any] | None
) -> tuple[modal.Sandbox, dict[str, str]]:
    """A new sandbox, and its tags. Its lease and its timeout end when the tags say."""
    arguments, tags = options.arguments(spec), dict(tags)
    client, app = await account.client(), await account.app(create=True)

    def recipe() -> modal.Image:
        if snapshot:
            return modal.Image.from_id(snapshot["image"], client=client)
        # An image's own entry point would go before the main process.
        return (
            modal.Image.from_registry(spec.image).entrypoint([]) if spec.image else modal.Image.debian_slim()
        )

    began = time.time()
    try:
        image = await ask(lambda: recipe().build.aio(app), patience=3600)
    except Missing as error:
        raise ProviderError(f"That snapshot or image is not in this Modal workspace. {error}") from None
    if snapshot:
        tags[images.TAG] = snapshot["image"]
    # Nothing is running or billed while an image is built.
    lease, life = (float(tags[key]) - began for key in (UNTIL, DEADLINE))
    tags |= {UNTIL: moment(lease), DEADLINE: moment(life)}

    async def create() -> modal.Sandbox:
        try:
            async with asking(120):
                return await modal.Sandbox.create.aio(
                    *main_process(lease),
                    app=app,
                    client=client,
                    name=name,
                    tags=_tags.pack(tags),
                    image=image,
                    timeout=min(LONGEST_LIFE, max(_SHORTEST_LIFE, math.ceil(life))),
                    **arguments,
                )
        except Exists:
            # An earlier try worked, and its answer was lost. The name is what makes trying again safe.
            if found := await account.named(name):
                return found
            raise

    return await ask(lambda: finish(create()), patience=180), tags


def moment(from_now: float) -> str:
    return f"{time.time() + from_now:.3f}"


class ModalBox(StreamBox):
    def __init__(
        self, account: Account, box_id: str, spec: Spec, sandbox: modal.Sandbox, tags: Mapping[str, str]
    ) -> None:
        """A sandbox that the user made has no `tags`."""
        info = options.info(spec, tags)
        memory = info.limits["memory"].value
        # At the limit itself, Modal may end the whole sandbox.
        super().__init__(box_id, info, spec, watch_memory=memory and int(memory * 0.95) - 32 * options.MIB)
        self._account = account
        self._captured: str | None = None
        self._use(sandbox, tags)

    def _use(self, sandbox: modal.Sandbox, tags: Mapping[str, str]) -> None:
        self._sandbox, self._tags, self._lease = sandbox, dict(tags), Input(sandbox.stdin)
        self.info = dataclasses.replace(self.info, native_id=sandbox.object_id)

    async def boot(self) -> None:
        try:
            await super().boot()
        except ProviderError as error:
            if why := await self.why_gone():
                raise ProviderError(f"The Modal sandbox could not be used: {why}.") from error
            raise

    async def execute(self, argv: list[str]) -> Running:
        return await Process.start(self._sandbox, argv)

    async def why_gone(self) -> str | None:
        try:
            async with asking():
                status = await self._sandbox.status.aio()
        except Missing:
            return "Modal no longer knows of it"
        if status.termination_reason is None:
            return None
        if status.exit_code == NO_SHELL and self._tags:
            return "its image has neither bash nor BusyBox"
        if (reason := status.termination_reason.value) in ("memory_limit", "memory_thrashing"):
            return f"it ran out of memory, of which it had {self.info.describe_limit('memory')}"
        return _ENDINGS.get(reason) or f"Modal ended it ({reason}: {status.message!r:.300})"

    async def renew(self, seconds: float) -> None:
        await self._lease.write(b"%d\n" % math.ceil(seconds))
        # For `strays`, in case something in the box has stopped the main process.
        self._tags[UNTIL] = moment(seconds)
        async with asking():
            await self._sandbox.set_tags.aio(_tags.pack(self._tags))

    async def public_url(self, port: int) -> str:
        if tunnel := (await ask(self._sandbox.tunnels.aio)).get(port):
            return tunnel.url
        raise Unsupported(
            f"Modal opens public ports only as a box is made. Create it with options={{'ports': [{port}]}}."
        )

    async def capture(self) -> dict[str, Any]:
        async with asking(_SNAPSHOT_TIME + 60):
            image = await self._sandbox.snapshot_filesystem.aio(_SNAPSHOT_TIME, ttl=None)
        self._captured = image.object_id
        # In case this process is killed before it can say whether the image is wanted.
        images.discard(image.object_id, after=3600, box_id=self.id)
        return {"image": image.object_id}

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        images.retain(state["image"])
        self._captured = None

    async def release(self) -> None:
        if self._captured:
            images.discard(self._captured)
            self._captured = None

    async def restore(self, state: Mapping[str, Any]) -> None:
        # The new one comes first, so that the box is as it was if Modal refuses.
        name = f"{self.id}-{os.urandom(4).hex()}"
        spare, tags = await launch(self._account, self.spec, self._tags, name=name, snapshot=state)
        try:
            async with self.restart():
                fresh, spare = spare, self._sandbox
                self._use(fresh, tags)
        finally:
            await ask(lambda: terminate(spare))
            await spare.detach.aio()  # type: ignore[no-untyped-call]

    async def free(self) -> None:
        await terminate(self._sandbox)
        if self._tags:
            # What can't be deleted now stays noted, and is tried again.
            with log_failure("A snapshot at Modal"):
                await images.collect(self._account)

    async def disconnect(self) -> None:
        # A sandbox that the user made is still theirs to use.
        if self._tags:
            await self._sandbox.detach.aio()  # type: ignore[no-untyped-call]
