"""A stand-in for E2B's REST API, on the SDK's own models. The account is on the Hobby plan.

Its quirks are from the SDK's source and E2B's documentation:

- A sandbox has the Internet, and public ports, unless it is told otherwise.
- Its size is its template's. An image must be built into one, and a failed build leaves its name taken.
- An image's ENV is given to build steps alone, and they run in a login shell.
- Commands get the memory less an eighth, or less 128 MiB.
- The authority of header rules is added to the system's bundle, and no variable names it.
- `connect` only ever lengthens a lifetime, and `timeout` silently stops at the plan's hour.
- A full quota is a 429, just as a rate limit is.
- A snapshot cuts the sandbox's streams, and can't be deleted while a sandbox that came from it runs.
"""

import asyncio
import contextlib
import re
import secrets
import socket
import time
import uuid
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote

import uvicorn
from e2b.api.client import models
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route

from hosted.stand_ins import backing
from hosted.stand_ins.e2b.envd import BUNDLE, Envd
from hosted.stand_ins.e2b.network import firewall
from sandlot import AsyncSandbox

KEY = f"e2b_{backing.KEY}"
HOUR, PAGE = 3600, 2
_SAME = {"client_id": "stand-in", "envd_version": "0.12.0"}
_IMAGE_ENV = {"golang": {"PATH": "/usr/local/go/bin:/usr/bin:/bin", "GOPATH": "/go", "NOTE": "caf\xe9\n=1"}}
_FAULTS = {
    "auth": (401, "Invalid API key"),
    "quota": (429, "you have reached the maximum number of concurrent E2B sandboxes (20)"),
    "rate_limit": (429, "too many requests"),
    "unavailable": (503, "no node can serve this now"),
}


class Refusal(Exception):
    """A status, and a message."""


def page(request, items):
    """Short ones, so that a client that reads only the first is found out."""
    start = int(request.query_params.get("nextToken", 0))
    more = {"x-next-token": str(start + PAGE)} if start + PAGE < len(items) else {}
    return JSONResponse([item.to_dict() for item in items[start : start + PAGE]], headers=more)


class Api:
    def __init__(self, service):
        self.service, self.made = service, {}
        self.templates = {"base": {"cpus": 2, "memory": 512, "image": "e2bdev/base", "ready": True}}
        self.switches = {"filesystem_snapshots": True, "secrets": True}
        service.commands |= {"templates": lambda: self.templates, "switch": self.switches.__setitem__}

    def routes(self):
        table = [
            ("POST /v2/sandboxes", "create", 201, self.create),
            ("GET /v2/sandboxes", "list", 200, self.list),
            ("GET /sandboxes/{id}", "get", 200, self.get),
            ("DELETE /sandboxes/{id}", "delete", 204, self.delete),
            ("POST /v2/sandboxes/{id}/connect", "get", 200, self.connect),
            ("POST /sandboxes/{id}/timeout", "renew", 204, self.timeout),
            ("POST /sandboxes/{id}/pause", "pause", 204, self.pause),
            ("POST /sandboxes/{id}/snapshots", "snapshot", 201, self.snapshot),
            ("POST /secrets", "secret", 201, self.create_secret),
            ("GET /secrets", "list_secrets", 200, self.list_secrets),
            ("GET /secrets/{id}", "get_secret", 200, self.get_secret),
            ("DELETE /secrets/{id}", "delete_secret", 204, self.delete_secret),
            ("POST /v3/templates", "build", 202, self.request_build),
            ("POST /v2/templates/{id}/builds/{build}", "start_build", 202, self.start_build),
            ("GET /templates/{id}/builds/{build}/status", "get_build", 200, self.build_status),
            ("DELETE /templates/{id:path}", "delete_snapshot", 204, self.delete_template),
        ]
        return [
            Route(where.split()[1], self._endpoint(*how), methods=[where.split()[0]]) for where, *how in table
        ]

    def _endpoint(self, op, status, handler):
        async def endpoint(request):
            body = await request.json() if await request.body() else {}
            try:
                async with self.service.call(op):
                    if request.headers.get("X-API-Key") != KEY:
                        raise backing.Fault("auth")
                    if "secret" in op and not self.switches["secrets"]:
                        raise Refusal(403, "secrets are not enabled for this project")
                    answer = await handler(request, body)
            except (backing.Fault, Refusal) as error:
                code, message = _FAULTS[error.kind] if isinstance(error, backing.Fault) else error.args
                return JSONResponse(models.Error(code=code, message=message).to_dict(), code)
            if answer is None:
                return Response(status_code=status)
            return answer if isinstance(answer, Response) else JSONResponse(answer.to_dict(), status)

        return endpoint

    def _machine(self, request):
        if machine := self.service.machines.get(request.path_params["id"]):
            return machine
        raise Refusal(404, "sandbox doesn't exist or you don't have access to it")

    def _date(self, moment):
        """To a client, a clock that was put forward looks as if all had happened earlier."""
        return datetime.fromtimestamp(moment - self.service.now() + time.time(), UTC)

    def _handle(self, machine):
        notes = machine.notes
        return models.Sandbox(
            template_id=notes["template"], sandbox_id=machine.id, envd_access_token=notes["token"], **_SAME
        )

    def _described(self, model, machine, **more):
        notes = machine.notes
        return model(
            template_id=notes["template"],
            sandbox_id=machine.id,
            started_at=self._date(machine.created),
            end_at=self._date(machine.deadline or self.service.now()),
            cpu_count=notes["cpus"],
            memory_mb=notes["memory"],
            disk_size_mb=10240,
            state=models.SandboxState("paused" if notes["paused"] else "running"),
            paused_retention_seconds=None,
            expires_at=None,
            metadata=machine.labels,
            **_SAME | more,
        )

    async def create(self, request, body):
        key = request.headers.get("Idempotency-Key") or uuid.uuid4()
        if key not in self.made:
            self.made[key] = await self._create(models.NewSandboxV2.from_dict(body), body.get("network", {}))
        return self.made[key]

    async def _create(self, order, network):
        name = _plain(order.template_id)
        template = self.templates.get(name)
        if not template or not template["ready"]:
            raise Refusal(404, f"template '{order.template_id}' not found")
        if (timeout := order.timeout or 300) > HOUR:
            raise Refusal(400, "Timeout cannot be greater than 1 hours")
        size = {"cpus": template["cpus"], "memory": template["memory"]}
        if size != {"cpus": order.cpu_count or size["cpus"], "memory": order.memory_mb or size["memory"]}:
            raise Refusal(400, "this template has a fixed size")
        if order.allow_internet_access is False:
            network = network | {"denyOut": ["0.0.0.0/0"]}
        try:
            allowed, rewrites = firewall(network, self.service.secrets)
        except ValueError as error:
            raise Refusal(400, str(error)) from None
        machine = await self.service.create(
            labels=order.metadata,
            lifetime=timeout,
            network=allowed,
            rewrites=rewrites,
            env=order.env_vars,
            cpus=size["cpus"],
            memory=(size["memory"] - min(size["memory"] // 8, 128)) << 20,
            snapshot=self.service.snapshots.get(name) or template.get("files"),
        )
        if allowed or rewrites:
            await machine.box.run(f'rm -f {BUNDLE} && cp "$SSL_CERT_FILE" {BUNDLE}')
        machine.notes |= size | {"template": name, "image": template["image"], "network": network}
        machine.notes |= {"token": secrets.token_hex(16), "paused": False}
        return self._handle(machine)

    async def list(self, request, _):
        wanted = {unquote(k): unquote(v) for k, v in parse_qsl(request.query_params.get("metadata", ""))}
        found = [m for m in self.service.machines.values() if m.notes and wanted.items() <= m.labels.items()]
        return page(request, [self._described(models.ListedSandbox, machine) for machine in found])

    async def get(self, request, _):
        machine = self._machine(request)
        # The headers that hold a randomized placeholder are not told.
        told = {key: value for key, value in machine.notes["network"].items() if key != "rules"}
        network = models.SandboxNetworkConfig.from_dict({"allowPublicTraffic": True} | told)
        return self._described(models.SandboxDetail, machine, network=network)

    async def delete(self, request, _):
        await self._machine(request).end()

    async def connect(self, request, body):
        machine, timeout = self._machine(request), body.get("timeout", 300)
        if machine.notes["paused"] or machine.deadline < self.service.now() + timeout:
            machine.renew(timeout)
        machine.notes["paused"] = False
        return self._handle(machine)

    async def timeout(self, request, body):
        machine = self._machine(request)
        if machine.notes["paused"]:
            raise Refusal(404, "sandbox is not running")
        left = machine.created + HOUR - self.service.now()
        machine.renew(min(models.SandboxTimeoutRequest.from_dict(body).timeout, left))

    async def pause(self, request, _):
        machine = self._machine(request)
        machine.notes["paused"] = True
        machine.renew(None)
        for process in machine.processes.values():
            process.drop(False)

    async def snapshot(self, request, body):
        machine, order = self._machine(request), models.SandboxSnapshotRequest.from_dict(body)
        if order.memory is not False:
            raise Refusal(501, "the stand-in can't save memory")
        if not self.switches["filesystem_snapshots"]:
            raise Refusal(400, "filesystem-only snapshots are not enabled for this team")
        name = order.name or secrets.token_hex(10)
        for process in machine.processes.values():
            process.drop(False)
        self.service.snapshots[name] = await machine.snapshot()
        self.templates[name] = {key: machine.notes[key] for key in ("cpus", "memory", "image")}
        self.templates[name]["ready"] = True
        return models.SnapshotInfo(snapshot_id=f"team/{name}:default", names=[f"team/{name}:default"])

    async def delete_template(self, request, _):
        name = _plain(request.path_params["id"])
        if any(machine.notes.get("template") == name for machine in self.service.machines.values()):
            raise Refusal(
                400, f"cannot delete template '{name}' because there are running sandboxes using it"
            )
        if not self.templates.pop(name, None):
            raise Refusal(404, "template not found")
        self.service.snapshots.pop(name, None)

    async def request_build(self, _, body):
        order = models.TemplateBuildRequestV3.from_dict(body)
        cpus, memory = order.cpu_count or 2, order.memory_mb or 1024
        if cpus > 8 or memory > 8192:
            raise Refusal(400, "the size exceeds the team's limit of 8 cores and 8192 MiB")
        self.templates[order.name] = {"cpus": cpus, "memory": memory, "ready": False}
        return models.TemplateRequestResponseV3(
            template_id=order.name, build_id=str(uuid.uuid4()), public=False, names=[], tags=[], aliases=[]
        )

    async def start_build(self, request, body):
        order = models.TemplateBuildStartV2.from_dict(body)
        image = order.from_image or self.templates.get(order.from_template, {}).get("image", "missing")
        built = {"image": image, "ready": "missing" not in image}
        if built["ready"] and order.steps:
            built["files"] = await _run_steps(order.steps, _IMAGE_ENV.get(image, {}))
        self.templates[request.path_params["id"]] |= built

    async def build_status(self, request, _):
        name, build = request.path_params["id"], request.path_params["build"]
        ready, image = self.templates[name]["ready"], self.templates[name]["image"]
        status = models.TemplateBuildStatus("ready" if ready else "error")
        why = {} if ready else {"reason": models.BuildStatusReason(message=f"image '{image}' not found")}
        return models.TemplateBuildInfo(
            logs=[], log_entries=[], template_id=name, build_id=build, status=status, **why
        )

    def _secret(self, name):
        if not (held := self.service.secrets.get(name.removeprefix("sec_"))):
            raise Refusal(404, "secret not found")
        return models.Secret(
            secret_id=f"sec_{held['name']}",
            name=held["name"],
            current_version=1,
            metadata=models.SecretMetadata.from_dict(held.get("metadata", {})),
            created_at=self._date(held["created"]),
            updated_at=self._date(held["created"]),
            randomized_placeholder=bool(held.get("randomizedPlaceholder")),
            placeholder=held["placeholder"],
        )

    async def create_secret(self, _, body):
        order = models.NewSecret.from_dict(body)
        if (name := order.name.lower()) in self.service.secrets:
            raise Refusal(409, "a secret with this name already exists")
        reference = f"v2.{secrets.token_hex(16)}" if order.randomized_placeholder else name
        known = {"name": name, "placeholder": f"${{e2b.secrets.{reference}}}", "created": self.service.now()}
        self.service.secrets[name] = body | known
        return self._secret(name)

    async def list_secrets(self, request, _):
        return page(request, [self._secret(name) for name in self.service.secrets])

    async def get_secret(self, request, _):
        return self._secret(request.path_params["id"])

    async def delete_secret(self, request, _):
        del self.service.secrets[self._secret(request.path_params["id"]).name]


async def _run_steps(steps, image_env):
    """Gives a snapshot of the files that they leave."""
    async with await AsyncSandbox.create("bubblewrap", audit="off") as box:
        # As Debian's does.
        (await box.run("rm -f /etc/profile; echo PATH=/usr/bin:/bin > /etc/profile")).check()
        given = {"HOME": "/root", "E2B_SANDBOX_ID": "the-build", **image_env}
        for step in steps:
            assert step.type_ == "RUN"
            variables = [f"{name}={value}" for name, value in given.items()]
            (await box.run(["env", "-i", *variables, "/bin/bash", "-l", "-c", step.args[0]])).check()
        return (await box.snapshot()).id


def _plain(template):
    return re.sub(r"^team/|:default$", "", unquote(template))


@contextlib.asynccontextmanager
async def serve(service):
    app = Starlette(routes=[*Api(service).routes(), Mount("/envd", Envd(service))])
    config = uvicorn.Config(app, log_level="critical", lifespan="off", timeout_keep_alive=600)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Connections inherit it. Without it, each small answer waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield {"E2B_API_URL": url, "E2B_SANDBOX_URL": f"{url}/envd", "E2B_API_KEY": KEY}
        server.should_exit = server.force_exit = True
        await serving


if __name__ == "__main__":
    backing.main(serve)
