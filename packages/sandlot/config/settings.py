"""Finding `sandlot.toml`, and what it may hold."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from ..base.errors import InvalidArgument, TooLarge
from ..model.arguments import StrPath
from ..network.secret import Secret
from ..state.home import is_ours

_NAME = "sandlot.toml"
_LARGEST = 256 << 10


@dataclass(frozen=True)
class SecretReference:
    """Where a secret's value is, and where it may go. It never holds the value."""

    name: str
    hosts: tuple[str, ...]
    file: Path | None = None
    """A `.env` file. Without one, the value is this process's variable `name`."""
    paths: tuple[str, ...] | None = None
    methods: tuple[str, ...] | None = None
    exclusive: bool = False

    def read(self) -> Secret:
        return Secret.from_env(**dataclasses.asdict(self))


@dataclass(frozen=True, kw_only=True)
class McpSettings:
    """The table `[mcp]`. What the file leaves out is None."""

    max_boxes: int | None = None
    idle_timeout: float | None = None
    """Seconds, or `math.inf`."""
    root: Path | None = None
    allow_write: bool | None = None
    allow_expose: bool | None = None
    http: bool | None = None
    port: int | None = None


@dataclass(frozen=True, kw_only=True)
class Config:
    """What a `sandlot.toml` says. Its paths are absolute."""

    path: Path | None = None
    """None if there is no file."""
    box: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Arguments for `Sandbox.create`, apart from `secrets`."""
    secrets: tuple[SecretReference, ...] = ()
    mcp: McpSettings = field(default_factory=McpSettings)


def default_path() -> Path:
    """The user's own `sandlot.toml`, whether or not there is one."""
    folder = platformdirs.user_config_path("sandlot")
    # A relative XDG_CONFIG_HOME would lead into the current folder, and a repository may supply that.
    return (folder if folder.is_absolute() else Path.home() / ".config" / "sandlot") / _NAME


def load(path: StrPath | None = None) -> Config:
    """Read `path`, or else the user's own file if there is one. The current folder is never searched."""
    file = default_path() if path is None else Path(os.path.expanduser(path)).absolute()
    try:
        with file.open("rb") as source:
            data = source.read(_LARGEST + 1)
    except OSError as error:
        absent = isinstance(error, FileNotFoundError | NotADirectoryError) and not file.is_symlink()
        # After `su`, HOME may still be someone else's, and then there is no telling whether it has a file.
        if path is None and (absent or (isinstance(error, PermissionError) and not _is_ours(file))):
            return Config()
        raise InvalidArgument(f"The settings in {file} can't be read: {error.strerror}.") from None
    if len(data) > _LARGEST:
        raise TooLarge(f"{file} is over 256 KiB, which is too large for a {_NAME}.")
    # Most runs have no file, and need not load a parser.
    from .parse import parse

    try:
        return parse(data, file)
    except InvalidArgument as error:
        raise InvalidArgument(f"{file}: {error}") from None


def _is_ours(file: Path) -> bool:
    """Whether the file can be seen to exist, or the folder that hides it belongs to this user."""
    seen = next(each for each in (file, *file.parents) if os.path.lexists(each))
    return seen == file or is_ours(seen.lstat())
