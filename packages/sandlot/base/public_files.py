"""Reading those of the host's files that any of its users may read. Paths are absolute."""

import os
import stat


def is_reachable(path: str) -> bool:
    """Whether any user may enter the folders above `path`."""
    try:
        while (path := os.path.dirname(path)) != "/":
            if not os.stat(path).st_mode & stat.S_IXOTH:
                return False
    except OSError:
        return False
    return True


def read(path: str) -> bytes | None:
    """Return the content of a regular file that any user may read, or else None."""
    try:
        mode = os.stat(path).st_mode
        if (
            stat.S_ISREG(mode)
            and mode & stat.S_IROTH
            and all(map(is_reachable, {path, os.path.realpath(path)}))
        ):
            with open(path, "rb") as file:
                return file.read()
    except OSError:
        pass
    return None


def read_text(path: str) -> str:
    """Like `read`, but as text that `os.fsencode` restores, and empty instead of None."""
    return os.fsdecode(read(path) or b"")
