"""A stand-in for Daytona's v2 API, with the quirks that its SDK documents.

Egress is open unless a policy says otherwise. Only the `*_max` sizes are limits, and one below the least
reservation is refused. Search lags. An idempotency key replays a create. A box takes registered images only,
and one in use can't be deleted. The toolbox takes a sandbox's token, and not the API key.
"""

import asyncio
import contextlib
import fnmatch
import functools
import json
import secrets
import time
import uuid

from aiohttp import web
from daytona.v2._gen import api as models

from hosted.stand_ins import backing
from hosted.stand_ins.daytona.stores import Images, Secrets, valid_domains
from hosted.stand_ins.daytona.toolbox import Toolbox
from hosted.stand_ins.daytona.wire import KEY, Refusal, bearer, checked, parsed, route, stamp

_SIZES = {
    "cpu": ("cores_max", 16),
    "memory_mib": ("memory_max_mib", 65536),
    "disk_mib": ("disk_max_mib", 262144),
}
# Reservations: the default, and the least once a create sets any of them.
_RESERVED = {"cpu": (0.5, 0.125), "memory_mib": (1024, 512), "disk_mib": (512, 10240)}
_MIB = 1 << 20


class Api(Images, Secrets):
    def __init__(self, service):
        self.service, self.toolbox, self.url = service, Toolbox(service), None
        self.images, self.creates, self.indexed = {}, {}, {}
        self.settings = {"search_lag": 0.0, "boot_time": 0.0, "secrets_age": 0.0}
        service.commands |= {"set": self.settings.__setitem__, "images": lambda: list(self.images.values())}

    def routes(self):
        table = [
            ("POST", "/sandboxes", "create", self.create),
            ("GET", "/sandboxes/search", "list", self.search),
            ("GET", "/sandboxes/batch-wait", "get", self.batch_wait),
            ("GET", "/sandboxes/{id}", "get", self.get),
            ("DELETE", "/sandboxes/{id}", "delete", self.delete),
            ("PATCH", "/sandboxes/{id}/lifecycle-policy", "renew", self.renew),
            ("GET", "/sandboxes/{id}/network-policy", "get", self.get_policy),
            ("GET", "/sandboxes/{id}/secrets", "get", self.get_bindings),
            ("POST", "/sandboxes/{id}/access-token", "token", self.token),
            ("PUT", "/sandboxes/{id}/ports/{port}", "port", self.expose),
            ("POST", "/sandboxes/{id}/images", "snapshot", self.capture),
            ("POST", "/images", "image", self.pull),
            ("GET", "/images/{id}", "image", self.get_image),
            ("PATCH", "/images/{id}", "image", self.promote),
            ("DELETE", "/images/{id}", "delete_snapshot", self.delete_image),
            ("GET", "/secrets/search", "secret", self.search_secrets),
            ("GET", "/secrets/{name}", "secret", self.get_secret),
            ("PUT", "/secrets/{name}", "secret", self.set_secret),
            ("DELETE", "/secrets/{name}", "secret", self.delete_secret),
        ]
        own = [web.route(m, path, route(self.service, op, f, check=self.admit)) for m, path, op, f in table]
        return own + self.toolbox.routes()

    def admit(self, request):
        if bearer(request) != KEY:
            raise backing.Fault("auth")

    def machine(self, request, *, live=True):
        id = request.match_info["id"]
        if id in self.service.ended and live:
            raise Refusal(409, "CONFLICT", "sandbox is deleted")
        if not (machine := self.service.machines.get(id) or self.service.ended.get(id)):
            raise Refusal(404, "NOT_FOUND", "sandbox not found")
        return machine

    def lifecycle(self, machine):
        # By the client's clock, so that putting the service's forward makes a box older.
        ends = time.time() + machine.deadline - self.service.now()
        return {"wake_on_request": False, **machine.notes["lifecycle"], "timeout_at": stamp(ends)}

    def status(self, machine):
        return "deleted" if machine.why else "booting" if time.time() < machine.notes["up_at"] else "running"

    def described(self, machine):
        return checked(
            models.Sandbox,
            **{"class": "linux", "region_id": "us", "port_map": [], **machine.notes["sizes"]},
            id=machine.id,
            name=machine.notes["name"],
            labels=machine.labels,
            image=machine.notes["image"] and {"id": machine.notes["image"]},
            status=self.status(machine),
            created_at=stamp(machine.created),
            lifecycle_policy=self.lifecycle(machine),
            toolbox_proxy_url=f"{self.url}/toolbox",
        )

    async def create(self, request):
        body, key = await parsed(request, models.CreateSandboxRequest), request.headers["Idempotency-Key"]
        earlier, making = self.creates.get(key, (None, None))
        if replay := making is not None and not (await making).why:
            if earlier != body:
                raise Refusal(409, "IDEMPOTENCY_KEY_REUSED", "the key was used for another request")
        else:
            making = asyncio.ensure_future(self.make(body, **self.settings_for(body)))
            self.creates[key] = body, making
        machine = await asyncio.shield(making)
        return checked(
            models.SandboxCreateOperation,
            id=machine.id,
            name=machine.notes["name"],
            status=self.status(machine) if replay or body.get("wait_seconds", 3) else "pending",
            toolbox_proxy_url=f"{self.url}/toolbox",
            wait_cap_seconds=0,
            access_token=None if replay else self.toolbox.mint(machine),
            lifecycle_policy=self.lifecycle(machine),
        )

    def settings_for(self, body):
        sizes = {}
        for asked, (most, default) in _SIZES.items():
            usual, least = _RESERVED[asked]
            reserved = max(body.get(asked, usual), least) if body.keys() & _RESERVED else usual
            sizes[most], sizes[asked] = body.get(most, default), reserved
            if not sizes[asked] <= sizes[most] <= default:
                raise Refusal(400, "BAD_REQUEST", f"{most} must be from {asked} up to {default}")
        image = self.image(body["image"], "IMAGE_NOT_FOUND") if "image" in body else None
        policy = body.get("network_policy") or {}
        domains = valid_domains(policy.get("allow_domains") or [])
        network = domains if policy.get("block_all", "allow_domains" in policy) else "public"
        env, swaps = dict(body.get("env") or {}), {}
        if reserved := [name for name in env if name.startswith("DAYTONA_")]:
            raise Refusal(400, "BAD_REQUEST", f"env {reserved[0]} is reserved")
        for attached in body.get("secrets") or ():
            secret, placeholder = self.secret(attached["name"]), f"dtn_secret_{secrets.token_hex(8)}"
            env[attached.get("env", attached["name"])] = placeholder
            for host in secret["allowed_domains"]:
                if network == "public" or any(fnmatch.fnmatch(host, domain) for domain in domains):
                    swaps.setdefault(host, {})[placeholder] = secret["value"]
        rewrites = {host: functools.partial(_swap, values) for host, values in swaps.items()}
        return {"sizes": sizes, "image": image, "network": network, "env": env, "rewrites": rewrites}

    async def make(self, body, *, sizes, image, **more):
        lifecycle = {"timeout_seconds": 300, "on_timeout": "delete", **body.get("lifecycle_policy", {})}
        if lifecycle.get("idle_expiry_seconds") == -1:
            del lifecycle["idle_expiry_seconds"]
        machine = await self.service.create(
            id=str(uuid.uuid4()),
            labels=body.get("labels"),
            lifetime=lifecycle["timeout_seconds"],
            cpus=sizes["cores_max"] * 2,
            memory=sizes["memory_max_mib"] * _MIB,
            disk=sizes["disk_max_mib"] * _MIB,
            snapshot=image and self.service.snapshots.get(image["id"]),
            **more,
        )
        machine.notes.update(
            name=body.get("name", f"sandbox-{machine.id[:8]}"),
            sizes=sizes,
            lifecycle=lifecycle,
            image=image and image["id"],
            policy=body.get("network_policy"),
            bindings=body.get("secrets", []),
            region=body.get("region_id"),
            user=body.get("user"),
            up_at=time.time() + self.settings["boot_time"],
        )
        self.indexed[machine.id] = time.time() + self.settings["search_lag"]
        return machine

    async def get(self, request):
        return self.described(self.machine(request, live=False))

    async def get_policy(self, request):
        asked = self.machine(request).notes["policy"]
        rules = asked and {"version": 2, "block_all": True, "allow_cidrs": [], **asked}
        return checked(models.NetworkPolicy, desired=rules, applied=rules, desired_revision=1)

    async def get_bindings(self, request):
        bindings = self.machine(request).notes["bindings"]
        names = [binding["name"] for binding in bindings]
        return checked(models.SandboxSecrets, secrets=names, bindings=bindings, desired_revision=1)

    async def batch_wait(self, request):
        known = self.service.machines | self.service.ended
        machines = [known[id] for id in request.query["ids"].split(",") if id in known]
        if "timeout_ms" in request.query:
            await asyncio.sleep(max([0, *(machine.notes["up_at"] - time.time() for machine in machines)]))
        return checked(models.SandboxList, sandboxes=[self.described(machine) for machine in machines])

    async def search(self, request):
        labels = json.loads(request.query.get("labels", "{}")).items()
        # The index has yet to see new boxes, and still has deleted ones.
        found = [
            {**self.described(machine), "cursor": machine.id}
            for machine in (self.service.machines | self.service.ended).values()
            if self.indexed.get(machine.id, float("inf")) <= time.time() and labels <= machine.labels.items()
        ]
        if statuses := request.query.get("status"):
            found = [each for each in found if each["status"] in statuses.split(",")]
        return checked(models.SandboxSearchPage, sandboxes=found, total=len(found), total_relation="eq")

    async def delete(self, request):
        machine = self.machine(request, live=False)
        await asyncio.shield(machine.end())
        return checked(models.AsyncOperation, id=machine.id, status="deleting")

    async def renew(self, request):
        body = await parsed(request, models.UpdateSandboxLifecyclePolicyRequest)
        machine = self.machine(request)
        machine.notes["lifecycle"].update(body)
        machine.renew(body["timeout_seconds"])
        return checked(models.SandboxLifecyclePolicy, id=machine.id, lifecycle_policy=self.lifecycle(machine))

    async def token(self, request):
        token, expires = self.toolbox.mint(self.machine(request)), stamp(time.time() + 3600)
        terms = {"operations": ["toolbox"], "token_type": "Bearer", "ports": None}
        return checked(models.SandboxAccessToken, access_token=token, expires_at=expires, **terms)

    async def expose(self, request):
        body, port = await parsed(request, models.SetSandboxPortRequest), int(request.match_info["port"])
        machine = self.machine(request)
        machine.notes.setdefault("ports", {})[port] = body["public"]
        url = await machine.box.expose(port)
        return checked(models.SandboxPort, port=port, url=url, created_at=stamp(time.time()), **body)


def _swap(values, method, path, headers):
    for placeholder, value in values.items():
        headers = {name: text.replace(placeholder, value) for name, text in headers.items()}
    return headers


@contextlib.asynccontextmanager
async def serve(service):
    api, app = Api(service), web.Application(client_max_size=8 * _MIB)
    app.add_routes(api.routes())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    # A name, as the real one has: looking it up needs threads, which an exiting Python no longer starts.
    api.url = f"http://localhost:{runner.addresses[0][1]}"
    try:
        yield {"DAYTONA_V2_API_URL": api.url, "DAYTONA_API_KEY": KEY}
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    backing.main(serve)
