"""A stand-in for Modal, on the gRPC stubs that its SDK ships. This half is the control plane.

As there: a sandbox is open to the Internet unless told otherwise, has no limit unless given a pair, ends with
its main process, and can't have its timeout changed. A core is two of the host's. Lists come in pages.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import secrets
import socket
import string
import time

from google.protobuf.empty_pb2 import Empty
from grpclib import GRPCError, Status
from grpclib.server import Server
from modal_proto import api_pb2 as api
from modal_proto.api_grpc import ModalClientBase

from hosted.stand_ins import backing
from hosted.stand_ins.modal.worker import Partial, Task, Worker, rpc

_TOKEN = {"x-modal-token-id": f"ak-{backing.KEY}", "x-modal-token-secret": f"as-{backing.KEY}"}
_DAY, _PAGE, _MIB = 86400, 2, 1 << 20
_REASONS = {"deleted": "user_terminated", "expired": "timeout"}


class ControlPlane(Partial, ModalClientBase):
    def __init__(self, service, tasks, url):
        self.service, self._tasks, self._url = service, tasks, url
        self._apps, self._images, self._sandboxes, self._creates, self._watchers = {}, {}, {}, {}, set()
        claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + _DAY}).encode()).decode()
        self._jwt = f"e30.{claims.rstrip('=')}.{secrets.token_hex(8)}"

    def authenticate(self, request, metadata):
        if any(metadata.get(name) != value for name, value in _TOKEN.items()):
            raise backing.Fault("auth")
        if type(request).__name__.startswith("Sandbox") and metadata.get("x-modal-auth-token") != self._jwt:
            raise backing.Fault("auth")

    @rpc("hello")
    async def ClientHello(self, request, _):
        return api.ClientHelloResponse()

    @rpc("token")
    async def AuthTokenGet(self, request, _):
        return api.AuthTokenGetResponse(token=self._jwt)

    @rpc("environment")
    async def EnvironmentGetOrCreate(self, request, _):
        metadata = {"name": "main", "settings": {"image_builder_version": "2025.06"}}
        return api.EnvironmentGetOrCreateResponse(environment_id="en-main", metadata=metadata)

    @rpc("app")
    async def AppGetOrCreate(self, request, _):
        if request.object_creation_type == api.OBJECT_CREATION_TYPE_CREATE_IF_MISSING:
            self._apps.setdefault(request.app_name, f"ap-{secrets.token_hex(11)}")
        return api.AppGetOrCreateResponse(app_id=_find(self._apps, request.app_name, "App"))

    @rpc("image")
    async def ImageGetOrCreate(self, request, _):
        """Every image is the local box's own files. One with "missing" in its name can't be pulled."""
        bases = [self._images[base.image_id] for base in request.image.base_images]
        recipe = "\n".join([*bases, *request.image.dockerfile_commands])
        image_id = f"im-{hashlib.sha256(recipe.encode()).hexdigest()[:22]}"
        self._images[image_id] = recipe
        result = {"status": "GENERIC_STATUS_SUCCESS"}
        if "missing" in recipe:
            result = {"status": "GENERIC_STATUS_FAILURE", "exception": "manifest unknown"}
        return api.ImageGetOrCreateResponse(image_id=image_id, result=result)

    @rpc("image")
    async def ImageFromId(self, request, _):
        _find(self._images | self.service.snapshots, request.image_id, "Image")
        return api.ImageFromIdResponse(image_id=request.image_id)

    @rpc("delete_snapshot")
    async def ImageDelete(self, request, _):
        _find(self.service.snapshots, request.image_id, "Image")
        del self.service.snapshots[request.image_id]
        return Empty()

    @rpc("create")
    async def SandboxCreateV2(self, request, stream):
        key = stream.metadata["x-idempotency-key"]
        if key not in self._creates:
            self._creates[key] = asyncio.create_task(self._create(request))
        task = await self._creates[key]
        return api.SandboxCreateV2Response(
            sandbox_id=task.machine.id,
            task_id=task.id,
            metadata={"app_id": request.app_id},
            command_router_access={"url": self._url, "jwt": task.jwt},
        )

    async def _create(self, request):
        wanted, asked = request.definition, request.definition.resources
        if not 10 <= wanted.timeout_secs <= _DAY:
            raise GRPCError(Status.INVALID_ARGUMENT, "Timeout must be between 10s and 86400s (inclusive)")
        if 0 < asked.milli_cpu < 125 or 0 < asked.memory_mb < 128 or asked.milli_cpu > 64_000:
            raise GRPCError(Status.INVALID_ARGUMENT, "The CPU or memory request is out of bounds")
        if wanted.name and self._named(request.app_id, wanted.name):
            raise GRPCError(Status.ALREADY_EXISTS, f"A Sandbox named {wanted.name} is running")
        _find(self._images | self.service.snapshots, wanted.image_id, "Image")
        held = {ref: dict(each.contents) for ref, each in request.outbound_policy_ephemeral_secrets.items()}
        network, rewrites = _policy(wanted, held)
        machine = await self.service.create(
            id=f"sb-{secrets.token_hex(13)}",
            labels={tag.tag_name: tag.tag_value for tag in request.tags},
            lifetime=wanted.timeout_secs,
            network=network,
            rewrites=rewrites,
            env={name: value for each in request.secret_sources for name, value in each.env.contents.items()},
            cpus=asked.milli_cpu_max / 500 or "unlimited",
            # A sandbox without a limit still must not take the whole of the host.
            memory=asked.memory_mb_max * _MIB or None,
            snapshot=self.service.snapshots.get(wanted.image_id),
        )
        machine.notes |= {
            "app": request.app_id,
            "image": self._images.get(wanted.image_id, wanted.image_id),
            "cpu": [asked.milli_cpu / 1000, asked.milli_cpu_max / 1000],
            "memory": [asked.memory_mb, asked.memory_mb_max],
            "runtime": wanted.runtime,
            "main_was_told": ["".join(wanted.entrypoint_args[-1:]), time.time()],
            "regions": list(wanted.scheduler_placement.regions),
        }
        task = Task(machine, wanted)
        task.main = await machine.start(wanted.entrypoint_args or ["sleep", str(2 * _DAY)], cwd="/")
        self._sandboxes[machine.id] = self._tasks[task.id] = task
        if held:
            self.service.secrets[machine.id] = held
        self._watchers.add(watcher := asyncio.create_task(self._end_with_main(task)))
        watcher.add_done_callback(self._watchers.discard)
        return task

    async def _end_with_main(self, task):
        code = await task.main.wait()
        await task.machine.end("failed" if code else "exited")

    @rpc("get")
    async def SandboxGetByName(self, request, _):
        if (task := self._named(self._apps.get(request.app_name), request.name)) is None:
            raise GRPCError(Status.NOT_FOUND, f"No Sandbox is named {request.name}")
        return api.SandboxGetByNameResponse(sandbox=_entry(task))

    async def SandboxGetFromName(self, stream):
        """The SDK asks the older backend next, where the stand-in has nothing."""
        raise GRPCError(Status.NOT_FOUND, f"No Sandbox is named {(await stream.recv_message()).sandbox_name}")

    SandboxGetFromName.is_rpc = True

    @rpc("list")
    async def SandboxListPage(self, request, _):
        tags = {tag.tag_name: tag.tag_value for tag in request.tags}.items()
        found = [task for task in self._live(request.app_id) if tags <= task.machine.labels.items()]
        rest = [task for task in found if task.machine.created < float(request.page_token or "inf")]
        page = sorted(rest, key=lambda task: -task.machine.created)[:_PAGE]
        token = repr(page[-1].machine.created) if len(rest) > _PAGE else ""
        return api.SandboxListPageResponse(sandboxes=map(_entry, page), next_page_token=token)

    @rpc("get")
    async def SandboxGetTaskIdV2(self, request, _):
        return api.SandboxGetTaskIdResponse(task_id=self._task(request).id)

    @rpc("get")
    async def SandboxGetCommandRouterAccess(self, request, _):
        return api.SandboxGetCommandRouterAccessResponse(url=self._url, jwt=self._running(request).jwt)

    @rpc("get")
    async def SandboxGetStatus(self, request, _):
        task = self._task(request)
        status = {"state": "STATE_READY", "is_running": True}
        if why := task.machine.why:
            reason = f"TERMINATION_REASON_{_REASONS.get(why, why).upper()}"
            status = {"state": "STATE_TERMINATED", "termination_reason": reason}
            status["exit_code"] = task.main.exit_code if why in ("failed", "exited") else None
        return api.SandboxGetStatusResponse(status=status)

    @rpc("get")
    async def SandboxTagsGetV2(self, request, _):
        labels = self._task(request).machine.labels
        return api.SandboxTagsGetResponse(tags=[{"tag_name": k, "tag_value": v} for k, v in labels.items()])

    @rpc("tag")
    async def SandboxTagsSetV2(self, request, _):
        self._running(request).machine.labels = {tag.tag_name: tag.tag_value for tag in request.tags}
        return Empty()

    @rpc("get")
    async def SandboxGetTunnelsV2(self, request, _):
        task = self._running(request)
        return api.SandboxGetTunnelsResponse(
            tunnels=[
                {
                    "host": f"{task.machine.id}-{each.port}.tunnel.test",
                    "port": 443,
                    "container_port": each.port,
                }
                for each in task.definition.open_ports.ports
            ]
        )

    @rpc("delete")
    async def SandboxTerminateV2(self, request, _):
        await self._task(request).machine.end()
        return api.SandboxTerminateResponse()

    def _task(self, request):
        return _find(self._sandboxes, request.sandbox_id, "Sandbox")

    def _running(self, request):
        if (task := self._task(request)).machine.why:
            raise GRPCError(Status.FAILED_PRECONDITION, "Sandbox has already finished")
        return task

    def _live(self, app_id):
        return [t for t in self._sandboxes.values() if not t.machine.why and t.machine.notes["app"] == app_id]

    def _named(self, app_id, name):
        return next((task for task in self._live(app_id) if task.definition.name == name), None)


def _find(things, key, kind):
    if key not in things:
        raise GRPCError(Status.NOT_FOUND, f"{kind} {key} not found")
    return things[key]


def _entry(task):
    machine = task.machine
    info = {"id": machine.id, "created_at": machine.created, "metadata": {"app_id": machine.notes["app"]}}
    return api.SandboxEntry(sandbox=info)


def _policy(wanted, held):
    """The first route that matches decides. One by name is for port 443 alone."""
    if not wanted.HasField("outbound_policy"):
        return (
            [] if wanted.network_access.network_access_type == api.NetworkAccess.BLOCKED else "public"
        ), {}
    network, rewrites = [], {}
    for route in wanted.outbound_policy.routes:
        network += [f"{domain}:443" for domain in route.tls.domains]
        network += [cidr.removesuffix("/32") for cidr in route.ip.cidrs]
        headers = {
            name.lower(): string.Template(value).substitute(held.get(each.ephemeral_secret_ref, {}))
            for each in route.https.header_replacements
            for name, value in each.headers.items()
        }
        for host in (f"{domain}:443" for domain in route.https.domains):
            if host not in network:
                rewrites.setdefault(host, lambda method, path, sent, headers=headers: sent | headers)
        if route.HasField("any") and not route.any.redirect.HasField("block"):
            network = "public"
    return network, rewrites


@contextlib.asynccontextmanager
async def serve(service):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    for listener in listeners:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plane, worker = (f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners)
    tasks, service.snapshot_lives = {}, {}
    service.commands |= {
        "snapshot_lives": lambda: [service.snapshot_lives[image] for image in service.snapshots],
        # They travel with a sandbox's policy, and aren't stored.
        "secrets": lambda: sorted(service.secrets.keys() & service.machines.keys()),
    }
    servers = [Server([ControlPlane(service, tasks, worker)]), Server([Worker(service, tasks)])]
    for server, listener in zip(servers, listeners, strict=True):
        await server.start(sock=listener)
    try:
        yield {
            "MODAL_SERVER_URL": plane,
            "MODAL_TOKEN_ID": _TOKEN["x-modal-token-id"],
            "MODAL_TOKEN_SECRET": _TOKEN["x-modal-token-secret"],
            "MODAL_CONFIG_PATH": f"{os.environ['HOME']}/no-such.toml",
        }
    finally:
        for server in servers:
            server.close()


if __name__ == "__main__":
    backing.main(serve)
