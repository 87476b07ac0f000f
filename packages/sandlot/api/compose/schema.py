"""The keys of a Compose file that sandlot accepts. Any other is refused by name, unless it is turned off."""

import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ...base.durations import parse_duration
from ...base.sizes import parse_size


def _size(value: Any) -> int | None:
    # To Docker, "gb" is binary.
    return (
        None if value in ("", "0", "-1") else parse_size("size", re.sub("(?i)(?<=[kmgt])b$", "", str(value)))
    )


def _seconds(value: Any) -> float | None:
    return None if re.fullmatch("0+[a-z]*", str(value)) else parse_duration("time", value)


Size = Annotated[int | None, BeforeValidator(_size)]
Number = Annotated[float | None, BeforeValidator(lambda v: v or None)]
Seconds = Annotated[float | None, BeforeValidator(_seconds)]
Argv = Annotated[list[str] | None, BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)]
Test = Annotated[list[str], BeforeValidator(lambda v: ["CMD-SHELL", v] if isinstance(v, str) else v)]


class Section(BaseModel):
    """A mapping in the file."""

    model_config = ConfigDict(extra="allow")
    without_effect: ClassVar[str] = ""
    """Keys that change nothing that a service can rely on."""
    only: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Keys that are accepted with these values, which describe what a box does anyway."""

    def refused(self, where: str = "") -> Iterator[str]:
        """The keys in this section, and below it, that can't be honoured."""
        for key, value in (self.model_extra or {}).items():
            if key in self.only and value not in self.only[key]:
                yield f"{where}{key}: {value!r:.80} is not supported"
            elif key.startswith("x-") or key in self.only or key in self.without_effect.split():
                continue
            elif value not in (None, False, "false", "", [], {}):
                yield f"{where}{key} is not supported"
        for key in type(self).model_fields:
            value = getattr(self, key)
            value = dict(enumerate(value)) if isinstance(value, list) else value
            for name, part in value.items() if isinstance(value, dict) else [(None, value)]:
                if isinstance(part, Section):
                    yield from part.refused(f"{where}{key}." + ("" if name is None else f"{name}."))


class Build(Section):
    without_effect = "cache_from cache_to labels no_cache pull tags"
    only: ClassVar = {"network": ("default",)}
    context: str
    dockerfile: str = "Dockerfile"
    args: dict[str, str] = {}
    target: str | None = None


class Healthcheck(Section):
    without_effect = "start_interval"
    test: Test = []
    interval: Seconds = None
    timeout: Seconds = None
    start_period: Seconds = None
    retries: int | None = Field(default=None, ge=0)
    disable: bool = False


class Limits(Section):
    cpus: Number = None
    memory: Size = None
    pids: int | None = None


class Reservations(Section):
    without_effect = "cpus memory"


class Resources(Section):
    limits: Limits = Limits()
    reservations: Reservations | None = None


class Deploy(Section):
    without_effect = "labels"
    only: ClassVar = {"replicas": ("1",), "mode": ("replicated",)}
    resources: Resources = Resources()


class Dependency(Section):
    without_effect = "restart"
    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = (
        "service_started"
    )
    required: bool = True


class Attachment(Section):
    without_effect = "priority"
    aliases: list[str] = []


class EnvFile(Section):
    path: str
    required: bool = True


class BindOptions(Section):
    without_effect = "create_host_path selinux"


class TmpfsOptions(Section):
    without_effect = "exec nodev nosuid rw size"
    mode: str = Field(default="1777", pattern="^0?[0-7]{3,4}$")


class Mount(Section):
    without_effect = "consistency"
    type: Literal["bind", "volume", "tmpfs"]
    source: str | None
    target: str = Field(pattern="^/")
    read_only: bool
    bind: BindOptions | None = None
    volume: Section | None = None
    tmpfs: TmpfsOptions = TmpfsOptions()


class Service(Section):
    without_effect = (
        "annotations attach cpu_shares develop init labels logging mem_reservation memswap_limit pull_policy "
        "stop_grace_period stop_signal"
    )
    only: ClassVar = {"runtime": ("runc",), "scale": ("1",), "ipc": ("private",), "cgroup": ("private",)}
    only |= {"security_opt": ([], ["label=disable"], ["label:disable"])}
    image: str | None = None
    build: Build | None = None
    platform: str = ""
    command: Argv = None
    entrypoint: Argv = None
    working_dir: str | None = None
    user: str | None = None
    environment: dict[str, str] = {}
    env_file: list[EnvFile] = []
    stdin_open: bool = False
    tty: bool = False
    restart: Annotated[str, BeforeValidator(lambda v: v or "no")] = Field(
        "no", pattern=r"^(no|always|unless-stopped|on-failure(:[0-9]{1,9})?)$"
    )
    healthcheck: Healthcheck = Healthcheck()
    depends_on: dict[str, Dependency] = {}
    links: list[str] = []
    hostname: str | None = None
    container_name: str | None = None
    network_mode: str | None = None
    networks: dict[str, Attachment] = {}
    extra_hosts: dict[str, str] = {}
    expose: list[str] = []
    ports: list[str | dict[str, Any]] = []
    volumes: list[Mount] = []
    cpus: Number = None
    mem_limit: Size = None
    shm_size: Size = None
    pids_limit: int | None = None
    deploy: Deploy = Deploy()
    profiles: list[str] = []


class Network(Section):
    without_effect = "attachable labels name"
    only: ClassVar = {"driver": ("bridge",)}
    internal: bool = False


class Volume(Section):
    without_effect = "labels"
    only: ClassVar = {"driver": ("local",)}
    name: str | None = None


class Project(Section):
    without_effect = "name version"
    services: dict[str, Service] = Field(min_length=1)
    networks: dict[str, Network | None] | None = None
    volumes: dict[str, Volume | None] | None = None
