"""The contents of `sandlot.toml`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..network.secret import Secret
from .pulls import Pull


@dataclass(frozen=True)
class SecretReference:
    """Where to find a secret's value, and where it may be sent. It never holds the value.

    The value is the variable `name`, in the `.env` `file` or else in this process. See `Secret` for the rest.
    """

    name: str
    hosts: tuple[str, ...]
    file: Path | None = None
    paths: tuple[str, ...] | None = None
    methods: tuple[str, ...] | None = None
    exclusive: bool = False

    def read(self) -> Secret:
        """Read the value now. Raises `InvalidArgument` if it is missing or empty."""
        return Secret.from_env(**dataclasses.asdict(self))


@dataclass(frozen=True, kw_only=True)
class McpSettings:
    """The `[mcp]` table: defaults for the flags of `sandlot mcp` that have the same names.

    A key that the file leaves out is None. `idle_timeout` and `wait` are in seconds, or `math.inf`.
    """

    max_boxes: int | None = None
    idle_timeout: float | None = None
    root: Path | None = None
    allow_write: bool | None = None
    allow_expose: bool | None = None
    ask: bool | None = None
    wait: float | None = None
    http: bool | None = None
    port: int | None = None


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings in a `sandlot.toml`, as `load` returns them. Paths are absolute."""

    path: Path | None = None
    """None if there is no file."""
    box: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Arguments for `Sandbox.create`, apart from `secrets`."""
    secrets: tuple[SecretReference, ...] = ()
    pull: tuple[Pull, ...] = ()
    """What `sandlot run` copies back when its command ends. Each has `remote` and `local`."""
    mcp: McpSettings = field(default_factory=McpSettings)
