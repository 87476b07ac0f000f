"""sandlot's folder on the host: `SANDLOT_HOME`, or else one in the user's data folder."""

import errno
import os
import sys
from pathlib import Path

import platformdirs

from ..base.errors import Unavailable


def state_home() -> Path:
    chosen = os.environ.get("SANDLOT_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("sandlot")


def state_folder(name: str) -> Path:
    """Return the private folder `name` in sandlot's state folder, and make it if it is missing."""
    path = state_home() / name
    try:
        if not path.is_dir():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700, exist_ok=True)
        status = path.stat()
        if not is_ours(status):
            raise PermissionError(errno.EACCES, "it belongs to another user")
        if status.st_mode & 0o077 and sys.platform != "win32":
            path.chmod(0o700)
    except OSError as error:
        raise Unavailable(
            f"Can't keep state in {path}: {error.strerror}. Set SANDLOT_HOME to a folder of your own."
        ) from None
    return path


def is_ours(status: os.stat_result) -> bool:
    """Whether this user owns a file. Always true on Windows, where the data folder is private."""
    return not hasattr(os, "geteuid") or bool(status.st_uid == os.geteuid())
