"""Finds and reads `sandlot.toml`."""

import os
from pathlib import Path

import platformdirs

from ..base.errors import InvalidArgument, TooLarge
from ..model.arguments import StrPath
from ..state.home import is_ours
from .settings import Config

_NAME = "sandlot.toml"
_MAX_SIZE = 256 << 10


def default_path() -> Path:
    """Return the path of the user's own `sandlot.toml`, whether or not it exists."""
    folder = platformdirs.user_config_path("sandlot")
    # A relative XDG_CONFIG_HOME would lead into the current folder, and a repository may supply that.
    return (folder if folder.is_absolute() else Path.home() / ".config" / "sandlot") / _NAME


def load(path: StrPath | None = None) -> Config:
    """Read the settings in `path`, or else in `default_path()`. The current folder is never searched.

    Returns:
        The settings. They are empty if no `path` is given and the user has no file.

    Raises:
        InvalidArgument: The file can't be read, or has a mistake in it.
        TooLarge: It is over 256 KiB.
    """
    file = default_path() if path is None else Path(os.path.expanduser(path)).absolute()
    try:
        with file.open("rb") as source:
            data = source.read(_MAX_SIZE + 1)
    except OSError as error:
        absent = isinstance(error, FileNotFoundError | NotADirectoryError) and not file.is_symlink()
        # After `su`, HOME may still be someone else's, and then there is no telling whether it has a file.
        if path is None and (absent or (isinstance(error, PermissionError) and not _is_ours(file))):
            return Config()
        raise InvalidArgument(f"The settings in {file} can't be read: {error.strerror}.") from None
    if len(data) > _MAX_SIZE:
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
