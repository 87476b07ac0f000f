"""Getting an image into an engine: from a registry, with the user's login, or from a file or a folder."""

import asyncio
import base64
import contextlib
import json
import subprocess
import tempfile
from typing import Any

from ...base.errors import AuthFailed, InvalidArgument, ProviderError, RateLimited
from ...base.loop import in_thread
from ...images.source import ImageSource
from ..error_mapping import RequestRejected
from .address import EngineAddress, docker_settings
from .engine import Engine

# A name that begins so is never looked for in a registry.
_LOADED = "localhost/sandlot-image"
# What Docker files the login for its own registry under.
_DEFAULT_REGISTRY = "https://index.docker.io/v1/"


class Images:
    """Gets images into engines, each by one caller at a time."""

    def __init__(self) -> None:
        self._locks: dict[tuple[EngineAddress, str], asyncio.Lock] = {}

    async def get(self, engine: Engine, source: ImageSource, architecture: str, *, pull: bool) -> str:
        """Pull or load an image if need be, and return the engine's id for it."""
        name = f"{_LOADED}:{(await in_thread(source.stamp))[:32]}" if source.path else source.name
        # So that twenty boxes that are asked for at once fetch it once.
        async with self._locks.setdefault((engine.address, name), asyncio.Lock()):
            found = None if pull and not source.path else await _find(engine, name)
            if found is None:
                await (_load(engine, source, name, architecture) if source.path else _pull(engine, name))
                found = await _find(engine, name)
        if found is None:
            raise ProviderError(f"{engine} took image={source.name!r}, and then could not find it.")
        return found


async def _find(engine: Engine, name: str) -> str | None:
    image = await engine.find(f"GET /images/{name}/json")
    return str(image["Id"]) if image else None


async def _pull(engine: Engine, name: str) -> None:
    login = await in_thread(lambda: _login(name))
    headers = {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(login).encode()).decode()}
    # With no tag, the engine would pull them all.
    whole = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    try:
        await engine.follow("POST /images/create", None, headers if login else {}, fromImage=whole)
    except RequestRejected as error:
        message, failed = error.reason.lower(), f"image={name!r} could not be pulled: {error.reason}."
        if "toomanyrequests" in message:
            raise RateLimited(f"{failed} Log in to its registry, or wait.", transient=False) from None
        if any(words in message for words in ("manifest unknown", "not found", "not exist", "name unknown")):
            raise InvalidArgument(f"{failed} Check its name and tag.") from None
        if any(words in message for words in ("unauthorized", "denied", "authentication", "credentials")):
            login_command = f"{engine.address.family} login"
            raise AuthFailed(f"{failed} Check its name, or run `{login_command}`.") from None
        raise ProviderError(f"{failed} The engine must be able to reach its registry.") from None


async def _load(engine: Engine, source: ImageSource, name: str, architecture: str) -> None:
    from .archive import pack

    with tempfile.TemporaryFile() as archive:
        await in_thread(lambda: pack(source, name, architecture, archive))
        try:
            await engine.follow("POST /images/load", archive, quiet=True)
        except RequestRejected as error:
            raise InvalidArgument(f"image={source.name!r} could not be loaded. {error}") from None


def _login(name: str) -> dict[str, Any]:
    """Return what `docker login` stored for the image's registry. This blocks. Podman finds its own."""
    first, slash, _ = name.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    registry = first if is_host and first not in ("docker.io", "index.docker.io") else _DEFAULT_REGISTRY
    settings = docker_settings()
    # Without a login the pull may work yet, and if it doesn't, its error says to log in.
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError, KeyError, AttributeError):
        if helper := (settings.get("credHelpers") or {}).get(registry) or settings.get("credsStore"):
            command = [f"docker-credential-{helper}", "get"]
            done = subprocess.run(
                command, input=registry.encode(), capture_output=True, timeout=60, check=True
            )
            found = json.loads(done.stdout)
            if found["Username"] == "<token>":
                return {"identitytoken": found["Secret"], "serveraddress": registry}
            return {"username": found["Username"], "password": found["Secret"], "serveraddress": registry}
        for server, found in settings["auths"].items():
            if registry in (server, server.split("://")[-1].partition("/")[0]):
                user, _, password = base64.b64decode(found.get("auth", "")).decode().partition(":")
                login = {"username": user, "password": password, "identitytoken": found.get("identitytoken")}
                return {key: value for key, value in login.items() if value} | {"serveraddress": registry}
    return {}
