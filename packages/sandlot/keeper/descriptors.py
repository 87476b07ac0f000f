"""Raises the limit on open files. The usual soft limit of 1,024 would allow only about 140 boxes."""

import contextlib
import sys

# About twice what an idle box takes.
_FILES_PER_BOX = 16
_OTHER_FILES = 256


def raise_file_limit(boxes: int) -> None:
    """Raise the soft limit as far as `boxes` boxes need, and no further, since child processes inherit it."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OTHER_FILES + _FILES_PER_BOX * boxes
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS has a lower ceiling than it reports.
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
