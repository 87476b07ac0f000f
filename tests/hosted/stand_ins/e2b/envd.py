"""A stand-in for envd, the daemon in an E2B sandbox, and the proxy before it, on the SDK's own server stub.

- A process runs as `user` in /home/user, unless it is told otherwise.
- The timeout of the request that starts a process kills it. That, and a signal, reach only its leader.
- Output comes in pieces of 32 KiB, and what comes while no client listens is lost.
- A process's stdin stays open when its client goes away.
"""

import asyncio
import base64
import contextlib
import contextvars
import types

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from e2b.envd.process import process_pb as pb
from e2b.envd.process.process_connect import Process, ProcessASGIApplication
from protobuf import Oneof
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response

from hosted.stand_ins import backing

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# The backing box sets these, and E2B doesn't.
_NOT_SET = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT")
_PIECE = 32 << 10
_CODES = {"auth": Code.UNAUTHENTICATED, "unavailable": Code.UNAVAILABLE}
_request = contextvars.ContextVar("request")


class Envd:
    def __init__(self, service):
        self._service = service
        self._rpc = ProcessASGIApplication(Processes(service))

    async def __call__(self, scope, receive, send):
        headers = Headers(scope=scope)
        machine = self._service.machines.get(headers.get("E2b-Sandbox-Id"))
        if machine is None or machine.notes["paused"]:
            answer = JSONResponse({"code": 502, "message": "The sandbox was not found"}, 502)
        elif scope["path"].endswith("/health"):
            answer = Response(status_code=204)
        elif headers.get("X-Access-Token") != machine.notes["token"]:
            answer = JSONResponse({"code": 401, "message": "unauthorized access"}, 401)
        else:
            answer = self._rpc
        _request.set(request := types.SimpleNamespace(machine=machine, headers=headers, cut=False))

        async def send_unless_cut(message):
            # The server closes a connection whose answer was never finished.
            if not request.cut:
                await send(message)

        await answer(scope, receive, send_unless_cut)


class Processes(Process):
    def __init__(self, service):
        self._service = service
        self._deadlines = set()

    @contextlib.asynccontextmanager
    async def _call(self, op, **detail):
        try:
            async with self._service.call(op, **detail):
                yield
        except backing.Fault as fault:
            raise ConnectError(_CODES.get(fault.kind, Code.RESOURCE_EXHAUSTED), fault.kind) from None

    def _find(self, selector):
        process = _request.get().machine.processes.get(selector.selector.value)
        if process is None or process.exit_code is not None:
            raise ConnectError(Code.NOT_FOUND, f"process with pid {selector.selector.value} not found")
        return process

    async def start(self, order, _):
        request, config = _request.get(), order.process
        login = base64.b64decode(request.headers.get("Authorization", "Basic dXNlcjo=").split()[1])
        user = login.decode().rstrip(":")
        home = "/root" if user == "root" else f"/home/{user}"
        timeout = request.headers.get("Connect-Timeout-Ms")
        async with self._call("start", timeout=timeout):
            await request.machine.box.files.mkdir(home)
            given = {*request.machine.env, *config.envs}
            unset = [f"--unset={name}" for name in _NOT_SET if name not in given]
            process = await request.machine.start(
                ["/usr/bin/env", *unset, config.cmd, *config.args],
                cwd=config.cwd or home,
                env={"HOME": home, "USER": user, **config.envs},
                stdin=order.stdin,
            )
        if timeout:
            self._deadlines.add(asyncio.create_task(self._time_out(process, int(timeout) / 1000)))
        async for event in self._events(process, process.follow(0)):
            yield pb.StartResponse(event=pb.ProcessEvent(event=event))

    async def connect(self, order, _):
        async with self._call("output"):
            process = self._find(order.process)
            output = process.follow()
        async for event in self._events(process, output):
            yield pb.ConnectResponse(event=pb.ProcessEvent(event=event))

    async def send_input(self, order, _):
        async with self._call("stdin"):
            await self._find(order.process).write(order.input.input.value)
        return pb.SendInputResponse()

    async def send_signal(self, order, _):
        async with self._call("kill"):
            await self._find(order.process).signal(order.signal.name)
        return pb.SendSignalResponse()

    async def _time_out(self, process, seconds):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), seconds)
            return
        await process.signal("KILL")

    async def _events(self, process, output):
        request = _request.get()
        yield Oneof("start", pb.ProcessEvent.StartEvent(pid=process.pid))
        try:
            async with contextlib.aclosing(output):
                async for event in output:
                    for start in range(0, len(event.data), _PIECE):
                        piece = Oneof(event.stream, event.data[start : start + _PIECE])
                        yield Oneof("data", pb.ProcessEvent.DataEvent(output=piece))
        except backing.Dropped:
            request.cut = True
        request.cut |= request.machine.why is not None
        if not request.cut:
            # Go reports a death by a signal as -1.
            exited = process.exit_code < 128
            code = process.exit_code if exited else -1
            yield Oneof(
                "end", pb.ProcessEvent.EndEvent(exit_code=code, exited=exited, status=f"status {code}")
            )
