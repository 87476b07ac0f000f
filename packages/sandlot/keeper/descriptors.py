"""Room for boxes' open files. The usual soft limit of 1,024 would end at about 140 boxes."""

import contextlib
import sys

# About twice what an idle box takes.
_FOR_EACH_BOX = 16
_FOR_THE_REST = 256


def make_room(boxes: int) -> None:
    """Only as much as is needed, since child processes inherit the limit."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FOR_THE_REST + _FOR_EACH_BOX * boxes
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS has a lower ceiling than it reports.
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
