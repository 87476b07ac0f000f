"""What every stand-in for a hosted service is built on. It runs in the stand-in's own process.

A stand-in is ../NAME/server.py. It speaks its service's wire format, and leaves the rest to `Service`:

    @contextlib.asynccontextmanager
    async def serve(service):
        ...  # listen on loopback
        yield {"SOME_API_URL": url, "SOME_API_KEY": KEY}  # what points the SDK here

    if __name__ == "__main__":
        backing.main(serve)

Tests steer it through `control.StandIn`.
"""

import asyncio
import contextlib
import inspect
import json
import secrets
import sys
import time
import traceback
from dataclasses import dataclass

from hosted.stand_ins.backing import network as backing_network
from hosted.stand_ins.backing.machine import Dropped, Event, Machine, Process
from sandlot import AsyncSandbox

__all__ = ["KEY", "Dropped", "Event", "Fault", "Machine", "Process", "Service", "main"]

KEY = "0123456789abcdef0123456789abcdef01234567"
"""A dummy. A stand-in puts its service's prefix before it."""


class Fault(Exception):
    """Answer as the service does for `kind`: "auth", "quota", "rate_limit" or "unavailable"."""

    def __init__(self, kind):
        super().__init__(kind)
        self.kind = kind


@dataclass
class _Planned:
    op: str
    kind: str
    times: int
    skip: int


class Service:
    def __init__(self):
        self.machines = {}
        """Those that are alive, by the service's own id."""
        self.ended = {}
        """The others. Each has `why`: "deleted" or "expired"."""
        self.secrets = {}
        """The stand-in keeps the account's secrets here, in any form, so that a test can count them."""
        self.snapshots = {}
        """Likewise. Pass a value that `Machine.snapshot` gave to `create`."""
        self.commands = {}
        """A stand-in's own additions to the control interface: {name: function}."""
        self.latency = 0.0
        self._calls, self._faults, self._skew, self._healed = [], [], 0.0, asyncio.Event()

    def now(self):
        """The service's clock, which a test can put forward."""
        return time.time() + self._skew

    @contextlib.asynccontextmanager
    async def call(self, op, **detail):
        """Goes round the handling of each request. It logs it, delays it, and raises a planned `Fault`.

        Tests that all services share know these values of `op`: "create", "get", "list", "renew", "delete",
        "start", "stdin", "output" (opening a stream), "kill", "snapshot" and "secret". Others are free.
        """
        self._calls.append(entry := {"op": op, "came": time.monotonic(), "answered": None, **detail})
        kind = self._next_fault(op)
        # Taken now, since a test that sees the call may heal before it has been carried out.
        healed = self._healed
        await self.travel()
        try:
            if kind not in (None, "lost", "held"):
                raise Fault(kind)
            yield
            if kind == "held":
                await healed.wait()
            if kind == "lost":
                raise Fault("unavailable")
        finally:
            await self.travel()
            entry["answered"] = time.monotonic()

    async def travel(self, since=None):
        """Wait for half a round trip, counted from `since` on the monotonic clock, or else from now."""
        left = self.latency / 2 - (0 if since is None else time.monotonic() - since)
        if left > 0:
            await asyncio.sleep(left)

    async def create(
        self, *, id=None, labels=None, lifetime=None, network=(), rewrites=None, env=None, **more
    ):
        """Start a real box. `more` is for `Sandbox.create`: `cpus`, `memory`, `disk`, `snapshot`.

        `lifetime` is in seconds. For `network` and `rewrites`, see `Machine.set_network`.
        """

        async def make():
            box = await AsyncSandbox.create("bubblewrap", audit="off", approximate_limits=True, **more)
            machine = Machine(self, id or secrets.token_hex(10), box, labels or {}, env or {})
            machine.renew(lifetime)
            await machine.set_network(network, rewrites)
            self.machines[machine.id] = machine
            return machine

        # A service doesn't stop because its client has hung up.
        return await asyncio.shield(make())

    def _next_fault(self, op):
        for planned in self._faults:
            if planned.op in (op, "*") and planned.times:
                if planned.skip:
                    planned.skip -= 1
                    continue
                planned.times -= 1
                return planned.kind
        return None

    async def _expire(self):
        for machine in list(self.machines.values()):
            if machine.deadline is not None and machine.deadline <= self.now():
                await machine.end("expired")

    # The control interface. `control.StandIn` says what each does.

    def do_boxes(self):
        return [machine.describe() for machine in self.machines.values()]

    def do_secrets(self):
        return sorted(self.secrets)

    def do_snapshots(self):
        return sorted(self.snapshots)

    def do_calls(self):
        calls, self._calls = self._calls, []
        return calls

    def do_latency(self, seconds):
        self.latency = seconds

    def do_fail(self, op, kind, times, skip):
        self._faults.append(_Planned(op, kind, times, skip))

    def do_heal(self):
        self._faults.clear()
        self._healed.set()
        self._healed = asyncio.Event()

    def do_drop_streams(self, lose):
        return sum(p.drop(lose) for machine in self.machines.values() for p in machine.processes.values())

    def do_site(self, name, port):
        backing_network.SITES[name] = port

    async def do_advance(self, seconds):
        self._skew += seconds
        await self._expire()

    async def do_end(self, id, why):
        await self.machines[id].end(why)

    async def do_run(self, id, command):
        result = await self.machines[id].box.run(command, timeout=60)
        return result.exit_code, result.output

    async def do_share(self, id, path):
        return await self.machines[id].box.share(path)

    async def do_reset(self):
        self.do_heal()
        self.latency, self._calls = 0.0, []


async def _obey(service, line):
    name, arguments = json.loads(line)
    try:
        answer = (service.commands.get(name) or getattr(service, f"do_{name}"))(*arguments)
        return {"value": await answer if inspect.isawaitable(answer) else answer}
    except Exception:
        return {"error": traceback.format_exc()}


async def _run(serve, answers):
    service, orders = Service(), asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(orders), sys.stdin
    )

    async def keep_time():
        while True:
            await asyncio.sleep(0.1)
            await service._expire()

    clock = asyncio.create_task(keep_time())
    async with serve(service) as env:
        try:
            print(json.dumps({"value": env}), file=answers, flush=True)
            # The end of the input ends the stand-in, so it can't outlive the tests.
            while line := await orders.readline():
                print(json.dumps(await _obey(service, line)), file=answers, flush=True)
        finally:
            clock.cancel()
            service.do_heal()
            await asyncio.gather(*(machine.end("deleted") for machine in list(service.machines.values())))


def main(serve):
    backing_network.install()
    answers, sys.stdout = sys.stdout, sys.stderr
    asyncio.run(_run(serve, answers))
