"""A stand-in for a BoxLite server, as far as the SDK's REST mode uses one to make a box and run a process.

A box's network is open unless it is asked to be closed. A process has one WebSocket: binary messages are its
input, or a stream's number and its output, and text messages are JSON.
"""

import asyncio
import contextlib
import json
import secrets
from datetime import UTC, datetime

from aiohttp import WSMsgType, web

from hosted.stand_ins import backing
from sandlot import SandlotError

KEY = f"blk_test_{backing.KEY}"
_FAULTS = {
    "auth": (401, "unauthenticated"),
    "quota": (429, "resource_exhausted"),
    "rate_limit": (429, "resource_exhausted"),
    "unavailable": (503, "upstream_unavailable"),
}
_ROUTE_OUT = "Iface Destination Gateway\neth0 00000000 0100A8C0\n"


class Refusal(Exception):
    pass


class Api:
    def __init__(self, service):
        self.service, self.executions, self.settings = service, {}, {"ignores_network": False}
        service.commands["set"] = self.settings.__setitem__

    def routes(self):
        table = [
            ("GET", "/config", "config", self.config),
            ("POST", "/boxes", "create", self.create),
            ("GET", "/boxes/{id}", "get", self.get),
            ("DELETE", "/boxes/{id}", "delete", self.delete),
            ("POST", "/boxes/{id}/start", "boot", self.get),
            ("POST", "/boxes/{id}/exec", "start", self.execute),
            ("GET", "/boxes/{id}/executions/{execution}", "status", self.status),
            ("GET", "/boxes/{id}/executions/{execution}/attach", "output", self.attach),
        ]
        return [web.route(method, f"/v1{path}", self.served(op, work)) for method, path, op, work in table]

    def served(self, op, work):
        async def handle(request):
            try:
                async with self.service.call(op):
                    if request.headers.get("Authorization") != f"Bearer {KEY}":
                        raise backing.Fault("auth")
                    answer = await work(request)
            except backing.Fault as fault:
                return _error(*_FAULTS[fault.kind], fault.kind)
            except Refusal as refusal:
                return _error(*refusal.args)
            return web.json_response(answer) if isinstance(answer, dict) else answer

        return handle

    def find(self, request):
        wanted = request.match_info["id"]
        for machine in self.service.machines.values():
            if wanted in (machine.id, machine.notes["name"]):
                return machine
        raise Refusal(404, "not_found", f"box not found: {wanted}")

    async def config(self, _):
        return {"capabilities": {}}

    async def create(self, request):
        asked = await request.json()
        if "absent" in asked["image"]:
            raise Refusal(422, "image_pull_failed", f"{asked['image']}: manifest unknown")
        network = asked.get("network", {})
        closed = network.get("outbound", network).get("mode") == "disabled"
        machine = await self.service.create(
            network=() if closed else "public",
            lifetime=asked.get("auto_stop") or None,
            cpus=asked["cpus"],
            memory=asked["memory_mib"] << 20,
        )
        machine.notes.update(asked)
        return _described(machine)

    async def get(self, request):
        return _described(self.find(request))

    async def delete(self, request):
        await self.find(request).end()
        return web.Response(status=204)

    async def execute(self, request):
        machine, asked = self.find(request), await request.json()
        machine.renew(machine.notes.get("auto_stop") or None)
        argv = [asked["command"], *asked.get("args", ())]
        if self.settings["ignores_network"] and "/proc/net/route" in argv[-1]:
            argv = ["printf", _ROUTE_OUT]
        name = secrets.token_hex(8)
        self.executions[name] = await machine.start(argv, cwd=asked.get("working_dir"), env=asked.get("env"))
        return {"execution_id": name}

    async def status(self, request):
        code = self.executions[request.match_info["execution"]].exit_code
        return {"status": "running" if code is None else "completed", "exit_code": code}

    async def attach(self, request):
        process, socket = (
            self.executions[request.match_info["execution"]],
            web.WebSocketResponse(heartbeat=15),
        )
        await socket.prepare(request)

        async def pour():
            with contextlib.suppress(backing.Dropped, ConnectionError):
                async for event in process.follow(process.notes.get("next", 0)):
                    await socket.send_bytes((b"\1" if event.stream == "stdout" else b"\2") + event.data)
                    process.notes["next"] = event.index + 1
                await socket.send_json({"type": "exit", "exit_code": process.exit_code})
            await socket.close()

        pouring = asyncio.create_task(pour())
        try:
            with contextlib.suppress(SandlotError):
                async for message in socket:
                    if message.type == WSMsgType.BINARY:
                        await process.write(message.data)
                    elif message.type == WSMsgType.TEXT and json.loads(message.data)["type"] == "stdin_eof":
                        await process.close_stdin()
            if process.machine.why or process.exit_code is not None:
                await pouring
        finally:
            pouring.cancel()
        return socket


def _described(machine):
    when = datetime.fromtimestamp(machine.created, UTC).isoformat()
    echoed = {key: machine.notes[key] for key in ("name", "image", "cpus", "memory_mib")}
    return {"box_id": machine.id, "status": "running", "created_at": when, "updated_at": when, **echoed}


def _error(status, code, message):
    kind = code.title().replace("_", "") + "Error"
    return web.json_response({"error": {"message": message, "type": kind, "code": code}}, status=status)


@contextlib.asynccontextmanager
async def serve(service):
    application = web.Application()
    application.add_routes(Api(service).routes())
    runner = web.AppRunner(application, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield {"BOXLITE_REST_URL": f"http://127.0.0.1:{runner.addresses[0][1]}", "BOXLITE_API_KEY": KEY}
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    backing.main(serve)
