"""`SandlotConfig`: sandlot's own settings for a task or a sample."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from sandlot import InvalidArgument
from sandlot.config import load, needs_building


class SandlotConfig(BaseModel):
    """Settings for a task's boxes: `Task(sandbox=SandboxEnvironmentSpec("sandlot", SandlotConfig(...)))`.

    The fields mean the same as the arguments of `Sandbox.create`. Relative paths start at the current folder,
    which is the task's own while Inspect loads its file. All of this is written to the eval's log.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    compose: str | None = None
    """A Compose file. The other fields then apply to each of its services, and override the file."""
    settings: str | None = None
    """A `sandlot.toml`, which the other fields override. Use it for secrets, so that no log has them."""
    provider: str | None = None
    image: str | None = None
    snapshot: str | None = None
    build_args: dict[str, str] | None = None
    build_target: str | None = None
    build_context: str | None = None
    packages: list[str] | None = None
    setup: str | None = None
    env: dict[str, str] | None = None
    mounts: dict[str, str] | None = None
    user: str | None = None
    workdir: str | None = None
    cpus: float | str | None = None
    memory: int | str | None = None
    disk: int | str | None = None
    pids: int | str | None = None
    # Never None, since Inspect can't read a config back from a log that has none of its fields.
    approximate_limits: bool = False
    network: str | list[str] | None = None
    deny: str | list[str] | None = None
    min_isolation: str | None = None
    audit: str | None = None
    options: dict[str, Any] | None = None

    def __hash__(self) -> int:
        # Inspect keeps configs in sets. Equal dicts may differ in order, so only the plain fields count.
        return hash(tuple(value for _, value in self if not isinstance(value, dict | list)))

    # Samples start, and `eval-retry` runs, in another folder than the one in which a task is loaded.
    @field_validator("compose", "settings", "build_context")
    @classmethod
    def _absolute_path(cls, path: str | None) -> str | None:
        return path and _absolute(path)

    @field_validator("image")
    @classmethod
    def _absolute_image(cls, image: str | None) -> str | None:
        is_path = image and (image.startswith((".", "~")) or Path(image).is_file() or needs_building(image))
        return _absolute(image) if image and is_path else image

    @field_validator("mounts")
    @classmethod
    def _absolute_mounts(cls, mounts: dict[str, str] | None) -> dict[str, str] | None:
        return mounts and {target: _absolute(source) for target, source in mounts.items()}


def create_arguments(config: SandlotConfig) -> dict[str, Any]:
    """Return the arguments of `Sandbox.create` that `config` gives."""
    own = config.model_dump(exclude={"compose", "settings"}, exclude_defaults=True)
    return combine(read_settings(config.settings), own)


def read_settings(path: str | None) -> dict[str, Any]:
    """Return the arguments of `Sandbox.create` in a `sandlot.toml`, with its secrets' values."""
    if not path:
        return {}
    settings = load(path)
    if settings.pull:
        raise InvalidArgument(f"{path}: an eval can't use `pull`. Read the files in a scorer instead.")
    secrets = [each.read() for each in settings.secrets]
    return {**settings.box, **({"secrets": secrets} if secrets else {})}


def combine(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Put `given` over `defaults`. Tables and secrets add up, and nothing takes back a `deny`."""
    combined = defaults | given
    for name in defaults.keys() & given.keys():
        both = defaults[name], given[name]
        if isinstance(given[name], dict):
            combined[name] = {**defaults[name], **given[name]}
        elif name == "deny":
            combined[name] = [rule for each in both for rule in ([each] if isinstance(each, str) else each)]
        elif name == "secrets":
            combined[name] = list({secret.name: secret for each in both for secret in each}.values())
    return combined


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
