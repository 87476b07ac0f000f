"""Checks a merged Compose project, and works out what each service's box needs. Nothing is started."""

import graphlib
import itertools
import platform
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...base.architectures import ARCHITECTURES
from ...base.errors import InvalidArgument, TooLarge, Unsupported
from ...base.printable import printable
from ...images.build_file import find_build_file, is_devcontainer
from ...images.source import is_name
from ...model import users
from ...model.spec import make_spec
from ...network.hosts import address_of, is_loopback, split_authority
from ...network.loopback import HOST_NAMES
from . import schema
from .files import Folders, read_env_file

MAX_SERVICES = 64


@dataclass
class Plan:
    """One service, checked."""

    name: str
    service: schema.Service
    image: str | None = None
    """A name, or the path of an image or a Dockerfile."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For `create`."""
    folders: dict[str, Path | None] = field(default_factory=dict)
    """Paths in the box that start as a copy of a host path, or empty."""
    offline: bool = False
    networks: dict[str, list[str]] = field(default_factory=dict)
    """Its names on each network that it is on."""
    peers: dict[str, str] = field(default_factory=dict)
    """The service that each name leads to. Its own names are among them."""
    sharing: list[str] = field(default_factory=list)
    """The services that have the same localhost."""
    hosts: dict[str, str] = field(default_factory=dict)
    """More names for its /etc/hosts."""

    @property
    def reaches_others(self) -> bool:
        return bool(self.sharing) or any(service != self.name for service in self.peers.values())


class Planner:
    """Plans a project, and gathers all that can't be honoured into one error."""

    def __init__(
        self, document: Mapping[str, Any], folders: Folders, variables: Mapping[str, str], unset: set[str]
    ) -> None:
        try:
            self._project = schema.Project.model_validate(document)
        except ValidationError as error:
            lines = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise InvalidArgument(_listing("The Compose file is not valid:", lines)) from None
        services = self._project.services = {
            name: each for name, each in self._project.services.items() if not each.profiles
        }
        if len(services) > MAX_SERVICES:
            raise TooLarge(f"The Compose file has {len(services)} services. The most is {MAX_SERVICES}.")
        self._folders, self._variables, self._unset = folders, variables, unset
        self._plans = {name: Plan(name, service) for name, service in services.items()}
        self._refused = [*self._project.refused()]

    def plan(self) -> dict[str, Plan]:
        steps = self._image, self._environment, self._dependencies, self._networks, self._volumes
        for step, plan in itertools.product((*steps, self._hosts, self._peers), self._plans.values()):
            try:
                step(plan)
            except Unsupported as error:
                self._refused.append(f"services.{plan.name}: {error}")
            except (ValueError, OSError) as error:
                raise InvalidArgument(printable(f"services.{plan.name}: {error}")) from None
        self._check_sharing()
        if self._refused:
            raise Unsupported(_listing("sandlot can't run this Compose file:", self._refused))
        try:
            graphlib.TopologicalSorter({n: p.service.depends_on for n, p in self._plans.items()}).prepare()
        except graphlib.CycleError as error:
            raise InvalidArgument(
                printable(f"depends_on has a cycle: {' -> '.join(error.args[1])}.")
            ) from None
        return self._plans

    def _image(self, plan: Plan) -> None:
        service, machine = plan.service, platform.machine()
        if not re.fullmatch(r"[\w.-]+", plan.name, re.ASCII):
            raise InvalidArgument("a service's name may have only letters, digits, '.', '_' and '-'.")
        if not set(service.platform.split("/")[:2]) <= {"", "linux", machine, ARCHITECTURES.get(machine)}:
            raise Unsupported(f"platform {service.platform!r} is not this machine's")
        if service.image and not service.build:
            builders = (each for each in self._project.services.values() if each.image == service.image)
            service.build = next((each.build for each in builders if each.build), None)
        if build := service.build:
            if not build.context.startswith("/"):
                raise Unsupported("build.context must be a folder, and not a URL")
            context = self._folders.confine(build.context)
            file = self._folders.confine(context / build.dockerfile)
            if find_build_file(str(file)) != file or is_devcontainer(file):
                raise InvalidArgument(f"build: {file} is not a Dockerfile.")
            plan.image, build.context = str(file), str(context)
        elif service.image and service.image.startswith("/"):
            plan.image = str(self._folders.confine(service.image))
            if find_build_file(plan.image):
                raise InvalidArgument("image leads to a Dockerfile. Use build.")
        elif service.image is not None:
            if not is_name(service.image):
                raise InvalidArgument(f"image {service.image!r:.200} is not a name such as redis:7.")
            plan.image = service.image

    def _environment(self, plan: Plan) -> None:
        service = plan.service
        env: dict[str, str] = {}
        for file in service.env_file:
            path = self._folders.confine(file.path)
            if file.required or path.exists():
                env |= read_env_file(path, self._variables, self._unset)
        env |= service.environment
        deployed = service.deploy.resources.limits
        limits: dict[Any, Any] = {
            "cpus": service.cpus or deployed.cpus or None,
            "memory": service.mem_limit or deployed.memory,
            "pids": max(service.pids_limit or deployed.pids or 0, 0) or None,
        }
        make_spec(env=env, mounts=None, limits=limits, approximate=False, options=None)
        given = limits | {"env": env, "user": users.check_user(service.user or None)}
        given["workdir"] = users.check_workdir(service.working_dir or None)
        plan.arguments |= {name: value for name, value in given.items() if value}

    def _dependencies(self, plan: Plan) -> None:
        needs = plan.service.depends_on
        for link in plan.service.links:
            needs.setdefault(link.partition(":")[0], schema.Dependency())
        for name in sorted(needs.keys() - self._plans.keys()):
            if needs.pop(name).required:
                raise InvalidArgument(f"it depends on {name!r}, which is not a service, or is in a profile.")

    def _network_owner(self, name: str) -> str:
        """Follow `network_mode: service:NAME` to its end."""
        for _ in self._plans:
            if not (mode := self._plans[name].service.network_mode or "").startswith("service:"):
                return name
            if (name := mode.removeprefix("service:")) not in self._plans:
                break
        raise InvalidArgument(f"network_mode leads to {name!r}, which is not a service, or is in a cycle.")

    def _networks(self, plan: Plan) -> None:
        owner, known = self._network_owner(plan.name), {"default": None, **(self._project.networks or {})}
        plan.sharing = [n for n in self._plans if n != plan.name and self._network_owner(n) == owner]
        service = self._plans[owner].service
        if service.network_mode:
            if service.network_mode not in ("none", "bridge", "default"):
                raise Unsupported(f"network_mode {service.network_mode!r} is not supported")
            plan.offline = service.network_mode == "none"
            return
        attached = service.networks or {"default": schema.Attachment()}
        if missing := attached.keys() - known:
            raise InvalidArgument(f"the network {min(missing)!r} is not among the file's networks.")
        plan.offline = all((known[name] or schema.Network()).internal for name in attached)
        own = [*filter(None, (plan.name, plan.service.hostname, plan.service.container_name))]
        plan.networks = {
            n: own + (each.aliases if owner == plan.name else []) for n, each in attached.items()
        }

    def _hosts(self, plan: Plan) -> None:
        for name, text in plan.service.extra_hosts.items():
            if (address := address_of(text.strip("[]"))) and (address.is_loopback or address.is_unspecified):
                plan.hosts[split_authority(name)[0]] = str(address)
            elif text != "host-gateway" or name not in HOST_NAMES:
                raise Unsupported(f"extra_hosts: {name} can lead only to a loopback address")

    def _peers(self, plan: Plan) -> None:
        names = [
            (name, other.name)
            for other in self._plans.values()
            for network in plan.networks.keys() & other.networks.keys()
            for name in other.networks[network]
        ]
        reachable = {service for _, service in names}
        links = (link.partition(":") for link in plan.service.links)
        for name, service in [*names, *((alias, to) for to, _, alias in links if alias and to in reachable)]:
            host, port = split_authority(name)
            if port or address_of(host):
                raise InvalidArgument(f"{name!r} can't be the name of a host.")
            if not is_loopback(host) and plan.peers.setdefault(host, service) != service:
                raise Unsupported(f"the name {name!r} would lead to several services")

    def _volumes(self, plan: Plan) -> None:
        service = plan.service
        for mount in service.volumes:
            target = mount.target = posixpath.normpath("/" + mount.target.lstrip("/"))
            if mount.type == "tmpfs" and target == "/dev/shm":
                continue
            if target.split("/")[1] in ("", "dev", "proc", "sys"):
                raise Unsupported(f"volumes: nothing can be mounted at {target}")
            if mount.type == "bind":
                source = self._folders.confine(mount.source or "")
                mount.source, exists = str(source), source.exists()
                if exists and not source.is_dir() and not source.is_file():
                    raise Unsupported(f"volumes: {source} is neither a folder nor a regular file")
                if mount.read_only and exists:
                    plan.arguments.setdefault("mounts", {})[target] = source
                else:
                    plan.folders[target] = source if exists else None
            elif mount.read_only:
                raise Unsupported(f"volumes: {target} can be read-only only if it is a bind mount")
            elif mount.type == "tmpfs":
                plan.folders[target] = None
            elif mount.source:
                if mount.source not in (volumes := self._project.volumes or {}):
                    raise InvalidArgument(f"the volume {mount.source!r} is not among the file's volumes.")
                mount.source = (volumes[mount.source] or schema.Volume()).name or mount.source
        writable = [each.target for each in service.volumes if not each.read_only]
        for inner, outer in itertools.product(writable, plan.arguments.get("mounts", ())):
            if Path(inner).is_relative_to(outer):
                raise Unsupported(f"volumes: {inner} can't be writable inside the read-only {outer}")

    def _check_sharing(self) -> None:
        """Refuse what would be several copies here, where Docker has one folder that all can see change."""
        uses = [(p.name, each) for p in self._plans.values() for each in p.service.volumes if each.source]
        for (name, one), (other_name, other) in itertools.permutations(uses, 2):
            if f"{one.source}/".startswith(f"{other.source}/") and not (one.read_only and other.read_only):
                both = " and ".join(sorted({name, other_name}))
                self._refused.append(f"volumes: {other.source} is writable, and is mounted twice, in {both}")


def _listing(title: str, lines: list[str]) -> str:
    unique = [*dict.fromkeys(lines)]
    more = [f"and {len(unique) - 30} more"] if len(unique) > 30 else []
    return "\n  ".join([title, *(printable(line[:400]) for line in unique[:30]), *more])
