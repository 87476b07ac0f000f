"""One box on Daytona. A rollback swaps its sandbox for another."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Mapping
from typing import Any

from daytona import v2

from sandlot import Info, InvalidArgument, ProviderError, printable
from sandlot.providers import Command, Exit, Running, Spec, StreamBox, retry

from ..cleanup import log_failure
from . import images
from .account import GONE, Belongings
from .client import Session, ask, find, said, translated
from .process import Process
from .shape import LEAST_MEMORY, Shape

# A command is stopped short of the VM's size, since the kernel might pick Daytona's daemon instead.
_SHARE_OF_MEMORY = 0.85
_FIRST_LIFE = 300.0
_LEAST_LIFE = 60.0
_FLUSH_TIME = 120.0


class DaytonaBox(StreamBox):
    most_per_write = 1 << 20

    def __init__(
        self,
        session: Session,
        native: v2.AsyncSandbox,
        belongings: Belongings,
        shape: Shape | None,
        info: Info,
        spec: Spec,
        *,
        ends: float,
        workdir: str = "/workspace",
    ) -> None:
        """`shape` is None for a sandbox that the user made."""
        info = dataclasses.replace(info, native_id=native.id)
        memory = info.limits["memory"].value
        watch = int(min(memory, max(memory, LEAST_MEMORY) * _SHARE_OF_MEMORY)) if memory else None
        super().__init__(belongings.box_id, info, spec, workdir=workdir, watch_memory=watch)
        self._session, self._belongings, self._shape = session, belongings, shape
        self._client = session.client
        self._native, self._ends = native, ends

    async def execute(self, argv: list[str]) -> Running:
        # The box's PATH is the user's to set.
        argv = ["/bin/sh", *argv[1:]] if argv[0] == "sh" else argv
        process = await Process.start(self._native, argv, user="root" if self._shape else None)
        self._belongings.guest = process.handle.id
        self._belongings.note()
        return process

    async def why_gone(self) -> str | None:
        native = await find(lambda: self._client.get(self._native.id))
        if native is None or native.state in GONE:
            # A rollback on another machine leaves a successor.
            successors = await self._belongings.look(self._client) if self._shape else []
            if native := next((each for each in successors if each.state == "started"), None):
                self._use(native)
                return None
            return "Daytona deleted it, because its lifetime ran out or somebody asked"
        if native.state == "started":
            return None
        why = f" ({printable(native.error)[:200]})" if native.error else ""
        why = f"Daytona says that it is {printable(native.raw_state or native.state)[:40]}{why}"
        if self.spec.keep:
            # Its files are still there, and a box that is given up for gone is deleted.
            raise ProviderError(f"{why}.")
        return why

    async def renew(self, seconds: float) -> None:
        with translated():
            await self._native.update_lifecycle_policy(timeout_seconds=math.ceil(seconds))
        self._ends = time.time() + seconds

    async def free(self) -> None:
        await self._belongings.delete(self._client)
        await self._leave(self._native)

    async def disconnect(self) -> None:
        await self._session.close()

    async def public_url(self, port: int) -> str:
        try:
            return (await ask(lambda: self._native.ports.expose(port, public=True), v2.BadRequestError)).url
        except v2.BadRequestError as error:
            raise InvalidArgument(f"Daytona won't expose port={port}: {said(error)}.") from None

    async def capture(self) -> dict[str, Any]:
        # It is the disk that is captured, and not what the VM has yet to write to it.
        flush = await self.start(Command(command="sync -f / 2>/dev/null || sync"), confirm=False)
        try:
            async with asyncio.timeout(_FLUSH_TIME):
                while not isinstance(await flush.read(), Exit):
                    pass
        except TimeoutError:
            await flush.kill()
            raise ProviderError("The box's files could not be saved: `sync` did not end in it.") from None
        state = await images.capture(self._client, self._native)
        self._belongings.note_capture(images.image_of(state))
        return state

    async def make_durable(self, state: Mapping[str, Any]) -> None:
        await images.keep(self._client, images.image_of(state))
        self._belongings.note_capture(None)

    async def release(self) -> None:
        if image := self._belongings.capture:
            images.note_unwanted(image)
            self._belongings.note_capture(None)
            # If this fails, `gc` tries again.
            with log_failure("A snapshot at Daytona"):
                await images.discard(self._client, image)

    async def restore(self, state: Mapping[str, Any]) -> None:
        assert self._shape is not None
        old, ends = self._native, self._ends
        try:
            # Before the old one is touched, so that a refusal costs nothing.
            new = await self._belongings.make(self._client, self._shape, images.image_of(state), _FIRST_LIFE)
            async with self.restart():
                self._use(new)
        finally:
            await self._belongings.keep_only(self._client, self._native.id)
        # Only now, so that a sandbox which was made and lost costs minutes, even for a kept box.
        await retry(lambda: self.renew(max(ends - time.time(), _LEAST_LIFE)))
        await self._leave(old)

    def _use(self, native: v2.AsyncSandbox) -> None:
        self._native, self.info = native, dataclasses.replace(self.info, native_id=native.id)

    async def _leave(self, native: v2.AsyncSandbox) -> None:
        """It may have been the last on an image that is no longer wanted."""
        if native.image and native.image.id in images.discarded():
            with log_failure("A snapshot at Daytona"):
                await images.discard(self._client, native.image.id)
