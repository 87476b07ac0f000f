"""What a Daytona project stores, as parts of the stand-in's `Api`."""

import re
import secrets
import time

from daytona.v2._gen import api as models

from hosted.stand_ins.daytona.wire import Refusal, checked, parsed, stamp

_DOMAIN = re.compile(r"(\*\.)?([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)+[a-z]([a-z0-9-]*[a-z0-9])?")


class Images:
    def image(self, id_or_name, code="NOT_FOUND"):
        for image in self.images.values():
            if id_or_name in (image["id"], image["name"]):
                return image
        raise Refusal(404, code, "image not found")

    def register(self, body, origin, **more):
        name = self.free_name(body.get("name"))
        id = f"img_{secrets.token_hex(8)}"
        image = self.images[id] = {
            "class": "linux",
            "status": "ready",
            "region_id": "us",
            "region_ids": ["us"],
            **dict.fromkeys(("default", "deprecated", "format_outdated", "platform"), False),
            **dict.fromkeys(("created_at", "updated_at"), stamp(self.service.now())),
            "id": id,
            "name": name,
            "anonymous": not name,
            "retention": "permanent" if name else "idle",
            "origin": origin,
            "format_version": 2,
            **more,
        }
        return checked(models.AsyncOperation, id=image["id"], status="pending")

    def free_name(self, name):
        if name and any(image["name"] == name for image in self.images.values()):
            raise Refusal(409, "IMAGE_NAME_TAKEN", "an image has that name")
        return name

    async def pull(self, request):
        body = await parsed(request, models.CreateImageRequest)
        failure = (
            {"status": "failed", "error": "manifest unknown"} if "no-such" in body["source"]["ref"] else {}
        )
        return self.register(body, "registry", source=body["source"], **failure)

    async def capture(self, request):
        body = await parsed(request, models.CreateSandboxImageRequest)
        files = await self.machine(request).snapshot()
        accepted = self.register(body, "capture")
        self.service.snapshots[accepted["id"]] = files
        return accepted

    async def get_image(self, request):
        return checked(models.Image, **self.image(request.match_info["id"]))

    async def promote(self, request):
        body, image = await parsed(request, models.UpdateImageRequest), self.image(request.match_info["id"])
        if image["name"]:
            raise Refusal(409, "CONFLICT", "the image has a name already")
        image.update(name=self.free_name(body["name"]), anonymous=False, retention="permanent")
        return checked(models.Image, **image)

    async def delete_image(self, request):
        id = self.image(request.match_info["id"])["id"]
        if any(machine.notes.get("image") == id for machine in self.service.machines.values()):
            raise Refusal(409, "CONFLICT", "the image is in use by a sandbox")
        del self.images[id]
        self.service.snapshots.pop(id, None)


class Secrets:
    def secret(self, name):
        if name not in self.service.secrets:
            raise Refusal(404, "NOT_FOUND", "secret not found")
        return self.service.secrets[name]

    def shown(self, name):
        return checked(models.Secret, **{k: v for k, v in self.secret(name).items() if k != "value"})

    async def set_secret(self, request):
        body, name = await parsed(request, models.SetSecretRequest), request.match_info["name"]
        if not re.fullmatch(r"[A-Za-z_]\w{0,255}", name):
            raise Refusal(400, "BAD_REQUEST", "invalid secret name")
        valid_domains(body["allowed_domains"])
        times = dict.fromkeys(("created_at", "updated_at"), stamp(time.time() - self.settings["secrets_age"]))
        self.service.secrets[name] = {**body, **times, "name": name}
        return self.shown(name)

    async def get_secret(self, request):
        return self.shown(request.match_info["name"])

    async def search_secrets(self, request):
        prefix = request.query.get("name_prefix", "")
        found = [{**self.shown(n), "cursor": n} for n in sorted(self.service.secrets) if n.startswith(prefix)]
        return checked(models.SecretSearchPage, secrets=found, total=len(found), total_relation="eq")

    async def delete_secret(self, request):
        del self.service.secrets[self.secret(request.match_info["name"])["name"]]


def valid_domains(names):
    for name in names:
        if not _DOMAIN.fullmatch(name):
            raise Refusal(400, "BAD_REQUEST", f"invalid domain {name!r}")
    return names
