"""The smallest `StreamProvider`: its boxes are bubblewrap boxes, reached as a service's would be."""

import asyncio
from typing import ClassVar

from sandlot import AsyncSandbox, Info, NotFound, SandboxGone, Unsupported
from sandlot.providers import GUEST_CAPABILITIES, Exit, Output, Running, StreamBox, StreamProvider


class Process(Running):
    def __init__(self, inner):
        self.inner, self.chunks = inner, aiter(inner)
        self.on_output = self.on_input = lambda data: data

    async def read(self):
        try:
            if chunk := await anext(self.chunks, None):
                return Output(chunk.stream, self.on_output(chunk.data))
            return Exit(status=(await self.inner.wait()).exit_code)
        except SandboxGone:
            return Exit(status=-9)

    async def write(self, data):
        await self.inner.write(self.on_input(data))

    async def kill(self):
        await self.inner.kill()


class NestedBox(StreamBox):
    async def execute(self, argv):
        self.process = Process(await self.outer.spawn(argv, max_output=0))
        return self.process

    async def why_gone(self):
        return "it was deleted" if self.outer.closed else None

    async def free(self):
        await self.outer.destroy()

    async def renew(self, seconds):
        self.renewals.append(seconds)


class NestedProvider(StreamProvider):
    name = "nested"
    isolation = "namespace"
    capabilities = GUEST_CAPABILITIES | {"egress"}
    machines: ClassVar = {}

    async def provision(self, box_id, spec):
        if spec.mounts:
            raise Unsupported("It has no mounts.")
        limits = {name: value or "unlimited" for name, value in spec.limits.items()}
        # In a task, because sandlot's own thread is not one that its API expects to be called on.
        creating = AsyncSandbox.create(**limits, approximate_limits=spec.approximate_limits, audit="off")
        self.machines[box_id] = await asyncio.ensure_future(creating)
        return await self.connect(box_id, spec)

    async def connect(self, box_id, spec):
        if (outer := self.machines.get(box_id)) is None:
            raise NotFound(f"There is no box {box_id}.")
        info = Info(
            provider=self.name,
            isolation=self.isolation,
            network="none",
            capabilities=self.capabilities,
            limits=outer.info.limits,
            waived={},
        )
        box = NestedBox(box_id, info, spec)
        box.outer, box.renewals = outer, []
        return box

    async def remove(self, box_id):
        if outer := self.machines.pop(box_id, None):
            await outer.destroy()
