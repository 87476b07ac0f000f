"""From a task's sandbox config to the Compose project that a sample starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from sandlot import AsyncSandbox, Compose, InvalidArgument, Services, Unsupported
from sandlot.config import needs_building

from ._config import SandlotConfig, combine, create_arguments, read_settings
from ._kept import SERVICE

CONFIG_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
SETTINGS_VARIABLE = "SANDLOT_INSPECT_SETTINGS"
_IMAGE_ARGUMENTS = ("image", "snapshot", "build_args", "build_target", "build_context")
_PROJECT_ARGUMENTS = ("provider", "network", "secrets")


@dataclass(frozen=True)
class Plan:
    """How to start a sample's boxes."""

    project: Compose
    default: str
    """The service that `sandbox()` returns."""
    defaults: dict[str, Any]
    """Arguments of `Sandbox.create` that the project overrides."""
    overrides: dict[str, Any]
    """Those that override the project."""
    checked: set[str] = field(default_factory=set)
    """The services whose boxes are known to start with no set-uid program that a task may need."""

    async def up(self, labels: Mapping[str, str]) -> Services[AsyncSandbox]:
        each = {
            name: self.overrides | {"labels": {**labels, SERVICE: name}} for name in self.project.services
        }
        return await self.project.aup(**self.defaults, each=each)

    def has_image(self, service: str) -> bool:
        names = {*self.project.services[service], *self.defaults, *self.overrides}
        return bool(names & {"image", "build", "snapshot"})

    def sets(self, service: str, limit: str) -> bool:
        """Whether the task or the user chose this limit, so that reaching it is the model's doing."""
        keys = self.project.services[service]
        limits = keys.get("deploy", {}).get("resources", {}).get("limits", {})
        in_file = limit == "memory" and ("mem_limit" in keys or "memory" in limits)
        return in_file or limit in self.defaults or limit in self.overrides


class Planner:
    """Reads one config. Samples share a `Plan`, and so its builds, unless their metadata changes the file."""

    def __init__(self, config: SandboxEnvironmentConfigType | None) -> None:
        self.config = config
        self._source, self._given = _read(config)
        self._defaults = read_settings(os.environ.get(SETTINGS_VARIABLE))
        data = self._source.read_bytes() if isinstance(self._source, Path) else b""
        # Without its NULs, UTF-16 has the same names of variables.
        self._text = data.replace(b"\0", b"").decode(errors="replace")
        self.needs_metadata = "SAMPLE_METADATA_" in self._text
        self._plans: dict[frozenset[tuple[str, str]], Plan] = {}

    def plan(self, metadata: Mapping[str, object]) -> Plan:
        """Return the plan for a sample, or raise if the config asks for what sandlot can't do. It blocks."""
        named = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": key for key in metadata}
        variables = {name: str(metadata[key]) for name, key in named.items() if name in self._text}
        key = frozenset(variables.items())
        return self._plans.get(key) or self._plans.setdefault(key, self._make(variables))

    def _make(self, variables: dict[str, str]) -> Plan:
        source, given = self._source, dict(self._given)
        defaults = dict(self._defaults)
        if source is not None or given.keys() & {"image", "snapshot"}:
            defaults = {name: value for name, value in defaults.items() if name not in _IMAGE_ARGUMENTS}
        arguments = combine(defaults, given)
        if source is None:
            offline = not given.keys() & {"network", "secrets"}
            source = {"services": {"default": _service(arguments, offline=offline)}}
            given = {name: value for name, value in given.items() if name in arguments}
        elif clash := sorted(given.keys() & set(_IMAGE_ARGUMENTS)):
            raise InvalidArgument(f"{clash[0]} can't go with a Compose file, which names its own images.")
        # As under Docker, a build reaches the internet, and so does a service unless its file says otherwise.
        if self._source is not None or "secrets" not in given:
            arguments.setdefault("network", "public")
        # A task is a program that runs on the host, so its files may name any path and variable.
        project = Compose(source, variables={**os.environ, **variables}, host_paths=["/"])
        _refuse_writable_binds(project)
        overrides = {name: arguments[name] for name in given if name not in _PROJECT_ARGUMENTS}
        return Plan(project, _default_service(project), arguments, overrides)


def _read(config: SandboxEnvironmentConfigType | None) -> tuple[Path | dict[str, Any] | None, dict[str, Any]]:
    """Return the config's Compose file or mapping, if it has one, and its arguments for `Sandbox.create`."""
    if config is None:
        # Inspect has looked beside the task. Its Docker sandbox then looks here.
        config = next((name for name in CONFIG_FILES if os.path.isfile(name)), SandlotConfig())
    if isinstance(config, str):
        if not os.path.isfile(config):
            raise InvalidArgument(
                f"The sandbox's config {config!r} is not a file. Name a Dockerfile, a Compose file or a "
                "sandlot.toml. For an image, use SandlotConfig(image=...)."
            )
        kind = "settings" if config.lower().endswith(".toml") else "compose"
        if is_dockerfile(config) and not config.lower().endswith((".yaml", ".yml", ".toml")):
            kind = "image"
        config = SandlotConfig.model_validate({kind: os.path.abspath(config)})
    if isinstance(config, SandlotConfig):
        return Path(config.compose) if config.compose else None, create_arguments(config)
    if isinstance(config, ComposeConfig):
        return config.model_dump(mode="json", by_alias=True, exclude_none=True), {}
    raise InvalidArgument(f"sandlot takes a file, a SandlotConfig or a ComposeConfig, not {config!r:.80}.")


def _service(arguments: dict[str, Any], *, offline: bool) -> dict[str, Any]:
    """Describe a lone box as Inspect does for Docker, and take what that covers out of `arguments`."""
    service: dict[str, Any] = {"network_mode": "none"} if offline else {}
    image = arguments.get("image")
    if image and needs_building(image) and os.path.isfile(image) and not image.endswith(".json"):
        build = {
            "dockerfile": arguments.pop("image"),
            "context": str(arguments.pop("build_context", os.path.dirname(image))),
            "args": arguments.pop("build_args", {}),
            "target": arguments.pop("build_target", None),
        }
        service["build"] = {key: value for key, value in build.items() if value}
        service["command"] = "tail -f /dev/null"
    elif image and not os.path.isabs(image):
        service |= {"image": arguments.pop("image"), "entrypoint": []}
    return {key: _literal(value) for key, value in service.items()}


def _literal(value: Any) -> Any:
    """Keep Compose from reading a `$` in `value` as a variable."""
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    return value.replace("$", "$$") if isinstance(value, str) else value


def _default_service(project: Compose) -> str:
    marked = [name for name, keys in project.services.items() if keys.get("x-default")]
    if not marked and "default" not in project.services:
        raise InvalidArgument(
            'Name one of the Compose file\'s services "default", or give one `x-default: true`.'
        )
    return marked[-1] if marked else "default"


def _refuse_writable_binds(project: Compose) -> None:
    """A box would write to a copy, and a scorer that looks at the host's folder would find nothing."""
    for name, keys in project.services.items():
        for volume in keys.get("volumes", ()):
            if volume["type"] == "bind" and not volume.get("read_only"):
                raise Unsupported(
                    f"The service {name!r} would write to {volume['source']} on this machine, "
                    "which no box can. Mount it with `:ro`, or use a sample's files and read_file()."
                )
