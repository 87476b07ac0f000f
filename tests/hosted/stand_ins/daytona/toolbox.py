"""The process API of the daemon in a Daytona sandbox, behind the toolbox proxy."""

import base64
import contextlib
import json
import secrets

from aiohttp import web
from daytona.v2._gen import toolbox as models

from hosted.stand_ins import backing
from hosted.stand_ins.daytona.wire import Refusal, bearer, checked, parsed, route, stamp

HOME = "/root"


class Toolbox:
    def __init__(self, service):
        self.service = service
        self.tokens = {}
        """The sandbox that each opens. The API key opens none."""

    def routes(self):
        def add(method, path, op, handler):
            handle = route(self.service, op, handler, check=self.admit)
            return web.route(method, "/toolbox/{id}/processes" + path, handle)

        return [
            add("POST", "", "start", self.start),
            add("GET", "/{process}", "get", self.get),
            add("GET", "/{process}/logs", "output", self.follow),
            add("POST", "/{process}/stdin", "stdin", self.write),
            add("POST", "/{process}/signals", "kill", self.signal),
            add("DELETE", "/{process}", "kill", self.delete),
        ]

    def mint(self, machine):
        self.tokens[token := secrets.token_hex(16)] = machine.id
        return token

    def admit(self, request):
        if self.tokens.get(bearer(request)) != request.match_info["id"]:
            raise Refusal(401, "UNAUTHORIZED", "invalid sandbox token", source="DAYTONA_PROXY")
        if request.match_info["id"] not in self.service.machines:
            raise Refusal(409, "SANDBOX_NOT_RUNNING", "sandbox is not running", source="DAYTONA_PROXY")

    def machine(self, request):
        return self.service.machines[request.match_info["id"]]

    def process(self, request, *, running=False):
        for process in self.machine(request).processes.values():
            if process.notes.get("id") == request.match_info["process"]:
                if running and process.exit_code is not None:
                    raise Refusal(409, "PROCESS_TERMINAL", "process has ended", source="DAYTONA_DAEMON")
                return process
        raise Refusal(404, "PROCESS_NOT_FOUND", "process not found", source="DAYTONA_DAEMON")

    async def start(self, request):
        body = await parsed(request, models.CreateProcessRequest)
        argv = body.get("argv") or ["bash", "-c", body["shellCommand"]]
        cwd = body.get("cwd", "/" if "user" in body else HOME)
        process = await self.machine(request).start(
            argv, cwd=cwd, env=body.get("env"), stdin=body["stdin"] == "open"
        )
        process.notes.update(
            id=f"proc_{secrets.token_hex(8)}",
            kind="exec",
            cwd=cwd,
            stdin=body["stdin"],
            keepLogs=body["keepLogs"],
            createdAt=stamp(self.service.now()),
        )
        return checked(models.ProcessDto, **process.notes, state="running", truncatedHead=False)

    async def get(self, request):
        process = self.process(request)
        state = "running" if process.exit_code is None else "terminal"
        return checked(models.ProcessDto, **process.notes, state=state, truncatedHead=False)

    async def write(self, request):
        body, process = await parsed(request, models.StdinRequest), self.process(request, running=True)
        if process.notes["stdin"] != "open":
            raise Refusal(409, "STDIN_UNAVAILABLE", "stdin is not open", source="DAYTONA_DAEMON")
        data = body.get("data", "")
        await process.write(base64.b64decode(data) if body.get("encoding") == "base64" else data.encode())
        if body.get("eof"):
            await process.close_stdin()

    async def signal(self, request):
        body = await parsed(request, models.SignalRequest)
        await self.process(request, running=True).signal(body["signal"])

    async def delete(self, request):
        process = self.process(request)
        if process.exit_code is None:
            await process.signal()
        process.notes["id"] = None

    async def follow(self, request):
        process = self.process(request)
        place = int(request.query.get("cursor") or -1) + 1
        events = process.follow(place)

        async def stream():
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                try:
                    await self.pour(request, response, process, events, place)
                except backing.Dropped:
                    if request.transport:
                        request.transport.abort()
                finally:
                    await events.aclose()
            return response

        return stream

    async def pour(self, request, response, process, events, place):
        async def send(kind, model, /, **body):
            text = json.dumps(checked(model, **body))
            await response.write(f"id: {body['cursor']}\nevent: {kind}\ndata: {text}\n\n".encode())

        offsets = process.notes.setdefault("sent", {})
        async for event in events:
            if event.index > place or event.offset > offsets.get(event.stream, 0):
                first = {"firstAvailableCursor": str(event.index), "message": "older frames were evicted"}
                await send("warning", models.ProcessWarningEventDto, cursor=str(event.index - 1), **first)
            place, offsets[event.stream] = event.index + 1, event.offset + len(event.data)
            exact = request.query.get("encoding") == "base64"
            data = base64.b64encode(event.data).decode() if exact else event.data.decode(errors="replace")
            frame = {"channel": event.stream, "data": data, "timestamp": int(self.service.now() * 1000)}
            await send("log", models.LogFrameDto, cursor=str(event.index), **frame)
        if process.machine.why:
            # The daemon went with its machine, and has no last words.
            raise backing.Dropped
        record = {name: value for name, value in process.notes.items() if name != "sent"}
        end = {"state": "terminal", "reason": "exited", "exitCode": process.exit_code, "truncatedHead": False}
        record["id"] = request.match_info["process"]
        await send("state", models.ProcessStateEventDto, cursor=str(place - 1), **record, **end)
        await send("eof", models.ProcessEofEventDto, cursor=str(place - 1))
