"""Where an engine is, found as its own command line finds it."""

import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from ...base.errors import InvalidArgument, Unavailable

Family = Literal["docker", "podman"]

_FORMS = "unix:///path/to/socket, tcp://host:port, ssh://user@host or npipe:////./pipe/name"


class EngineAddress(NamedTuple):
    """How to reach an engine. It is stored as a list, so the order of its fields must stay."""

    family: Family
    url: str
    certificates: str | None = None
    """For TLS: the folder of `ca.pem`, `cert.pem` and `key.pem`."""
    verify: bool = True

    @property
    def is_local(self) -> bool:
        return self.url.startswith(("unix:", "npipe:"))


def find(family: Family, host: object = None) -> EngineAddress:
    """Return the engine at `host`, else the one that the user has configured, else the usual one."""
    if host is not None:
        return _given(family, host, "options['host']")
    if configured := _configured(family):
        return configured
    if sys.platform == "win32":
        pipe = "docker_engine" if family == "docker" else "podman-machine-default"
        return EngineAddress(family, f"npipe:////./pipe/{pipe}")
    sockets = _usual_sockets(family)
    there = [path for path in sockets if os.path.exists(path)]
    usable = [path for path in there if os.access(path, os.W_OK)]
    return EngineAddress(family, f"unix://{(usable or there or sockets)[0]}")


def is_set_up(family: Family) -> bool:
    """Whether the user has named such an engine, or started one. Many systems have only its client."""
    return bool(_configured(family)) or any(map(os.path.exists, _usual_sockets(family)))


def docker_settings() -> dict[str, Any]:
    return _read(_docker_folder() / "config.json") or {}


def _configured(family: Family) -> EngineAddress | None:
    variable = "DOCKER_HOST" if family == "docker" else "CONTAINER_HOST"
    if host := os.environ.get(variable, "").strip():
        return _given(family, host, variable)
    if family == "docker":
        name = os.environ.get("DOCKER_CONTEXT") or docker_settings().get("currentContext")
        if name and name != "default":
            return _context(str(name))
    return None


def _docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def _usual_sockets(family: Family) -> list[str]:
    home, own = os.path.expanduser("~"), os.environ.get("XDG_RUNTIME_DIR")
    if family == "docker":
        rootless = [f"{own}/docker.sock"] if own else []
        desktops = (".docker/run", ".docker/desktop", ".colima/default", ".orbstack/run", ".rd")
        return ["/var/run/docker.sock", *rootless, *(f"{home}/{each}/docker.sock" for each in desktops)]
    return [
        *([f"{own}/podman/podman.sock"] if own else []),
        "/run/podman/podman.sock",
        f"{tempfile.gettempdir()}/podman/podman-machine-default-api.sock",
        f"{home}/.local/share/containers/podman/machine/podman.sock",
    ]


def _given(family: Family, host: object, what: str) -> EngineAddress:
    url = _url(host, what)
    verify = bool(os.environ.get("DOCKER_TLS_VERIFY"))
    if family == "docker" and url.startswith("tcp:") and (verify or os.environ.get("DOCKER_TLS")):
        folder = os.environ.get("DOCKER_CERT_PATH") or _docker_folder()
        return EngineAddress(family, url, os.path.abspath(folder), verify)
    return EngineAddress(family, url)


def _context(name: str) -> EngineAddress:
    contexts, key = _docker_folder() / "contexts", hashlib.sha256(os.fsencode(name)).hexdigest()
    match _read(contexts / "meta" / key / "meta.json"):
        case {"Endpoints": {"docker": {"Host": host, **rest}}}:
            url, verify = _url(host, f"The Docker context {name!r}"), not rest.get("SkipTLSVerify")
            folder = (contexts / "tls" / key / "docker").absolute()
            return EngineAddress(
                "docker", url, str(folder) if folder.is_dir() or not verify else None, verify
            )
    raise Unavailable(f"There is no Docker context {name!r:.80}. `docker context ls` lists them.")


def _url(host: object, what: str) -> str:
    text = os.fspath(host).strip() if isinstance(host, str | Path) else ""
    if text and "://" not in text:
        text = f"unix://{text}" if text.startswith("/") else f"tcp://{text}"
    try:
        parts = urlsplit(text)
        if parts.password is not None:
            raise InvalidArgument(f"{what} has a password in it, which no engine takes. Use an SSH key.")
        if parts.scheme in ("unix", "npipe") and parts.path:
            return text
        # ssh would take a name that begins with a dash for an option.
        if parts.scheme in ("tcp", "ssh") and (parts.hostname or "-")[0] != "-" and parts.port != 0:
            return text
    except ValueError as error:
        if isinstance(error, InvalidArgument):
            raise
    raise InvalidArgument(f"{what} is {host!r:.200}, and must be one of {_FORMS}.")


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes().strip() or b"{}"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError) as error:
        raise Unavailable(f"Docker's settings in {path} can't be read: {error}.") from None
