"""A stand-in's boxes and their processes. Each box is a real one, on bubblewrap."""

import asyncio
import contextlib
import time
from collections import deque
from typing import NamedTuple

from hosted.stand_ins.backing import network as backing_network
from sandlot import SandboxGone

# The first line of output is the process's id, which a box doesn't tell otherwise.
_TELL_PID = ["/bin/sh", "-c", 'echo $$; exec "$@"', "sh"]
_MOST_KEPT = 8 << 20


class Dropped(Exception):
    """Cut the stream, as a proxy or a network would. The process goes on."""


class Event(NamedTuple):
    index: int
    stream: str
    offset: int
    """How many bytes of that stream came before."""
    data: bytes
    at: float


class Process:
    """Its latest output is kept, and any number of clients may follow it."""

    def __init__(self, machine, inner):
        self.machine, self.inner = machine, inner
        self.pid = self.exit_code = None
        self.events = deque()
        self.count = 0
        """The index that the next event will have."""
        self.notes = {}
        """For the stand-in's own use."""
        self._sizes, self._kept, self._drops, self._losing = {"stdout": 0, "stderr": 0}, 0, 0, 0
        self._places, self._changed = {}, asyncio.Event()
        self._pump = asyncio.create_task(self._pour())

    async def write(self, data):
        await self.inner.write(data)

    async def close_stdin(self):
        await self.inner.close_stdin()

    async def signal(self, name="KILL"):
        """To the leader alone, as the services do it. `inner.kill()` ends the whole tree."""
        await self.machine.box.run(f"kill -{str(name).removeprefix('SIG')} {self.pid}", cwd="/")

    async def wait(self):
        await asyncio.shield(self._pump)
        return self.exit_code

    def follow(self, since=None):
        """Each `Event` from the index `since`, or else from now, until the process has ended.

        It starts with the oldest that is kept, if that is later. Raises `Dropped` when a test says so.
        """
        return self._follow(self.count if since is None else since, self._drops)

    def drop(self, lose):
        self._drops += 1
        self._losing = int(lose and bool(self._places))
        self._wake()
        return len(self._places)

    async def _follow(self, place, drops):
        me = object()
        try:
            while True:
                self._places[me] = place
                if drops != self._drops:
                    raise Dropped
                first = self.count - len(self.events)
                if (place := max(place, first)) < self.count:
                    event, place = self.events[place - first], place + 1
                    self._wake()
                    await self.machine.service.travel(event.at)
                    yield event
                elif self.exit_code is not None:
                    return
                else:
                    await self._changed.wait()
        finally:
            del self._places[me]
            self._wake()

    def _wake(self):
        self._changed.set()
        self._changed = asyncio.Event()

    async def _pour(self):
        head, exit_code = b"", 137
        with contextlib.suppress(SandboxGone):
            async for chunk in self.inner:
                data = chunk.data
                if self.pid is None and chunk.stream == "stdout":
                    line, newline, data = (head := head + data).partition(b"\n")
                    self.pid = int(line) if newline else None
                    self._wake()
                if data:
                    await self._add(chunk.stream, data)
            exit_code = (await self.inner.wait()).exit_code
        self.exit_code = exit_code
        self._wake()

    async def _add(self, stream, data):
        offset, self._sizes[stream] = self._sizes[stream], self._sizes[stream] + len(data)
        if self._losing:
            self._losing -= 1
            return
        self.events.append(Event(self.count, stream, offset, data, time.monotonic()))
        self.count, self._kept = self.count + 1, self._kept + len(data)
        self._wake()
        while self._kept > _MOST_KEPT:
            # A client that is there but slow holds the process up, and loses nothing.
            if any(place <= self.events[0].index for place in self._places.values()):
                await self._changed.wait()
            else:
                self._kept -= len(self.events.popleft().data)


class Machine:
    def __init__(self, service, id, box, labels, env):
        self.service, self.id, self.box = service, id, box
        self.labels, self.env = dict(labels), dict(env)
        self.created, self.deadline, self.why = service.now(), None, None
        self.processes = {}
        """By pid, also those that have ended."""
        self.notes = {}
        """For the stand-in's own use, in JSON's types. Tests can read it."""
        self._policy, self._network = contextlib.AsyncExitStack(), []

    def renew(self, seconds):
        """It now expires in `seconds`, or never."""
        self.deadline = None if seconds is None else self.service.now() + seconds

    async def set_network(self, network, rewrites=None):
        """`network` is "public", or hosts as sandlot writes them. Nothing else can be reached.

        `rewrites` is {host: function}, and allows those hosts too. TLS to them is ended outside the box, and
        `function(method, path, headers)` gives the headers to send on. Both are {lower-case name: text}.
        """
        self._network = [network] if isinstance(network, str) else list(network)
        await self._policy.aclose()
        if self._network or rewrites:
            rules = backing_network.as_secrets(rewrites or {})
            await self._policy.enter_async_context(self.box.grant(network=self._network, secrets=rules))

    async def start(self, argv, *, cwd=None, env=None, stdin=True):
        inner = await self.box.spawn(
            [*_TELL_PID, *argv], cwd=cwd, env=self.env | dict(env or {}), max_output=1024
        )
        process = Process(self, inner)
        if not stdin:
            await inner.close_stdin()
        while process.pid is None and process.exit_code is None:
            await process._changed.wait()
        self.processes[process.pid] = process
        return process

    async def snapshot(self):
        """Its files, for `Service.create(snapshot=...)`."""
        return (await self.box.snapshot()).id

    async def end(self, why="deleted"):
        if self.why is None:
            self.why = why
            self.service.ended[self.id] = self.service.machines.pop(self.id)
        await self.box.destroy()
        await asyncio.gather(*(process.wait() for process in self.processes.values()))
        self.processes = {}

    def describe(self):
        return {
            "id": self.id,
            "labels": self.labels,
            "expires_in": None if self.deadline is None else self.deadline - self.service.now(),
            "network": self._network,
            "limits": {name: limit.value for name, limit in self.box.info.limits.items()},
            "running": sum(process.exit_code is None for process in self.processes.values()),
            "notes": self.notes,
        }
