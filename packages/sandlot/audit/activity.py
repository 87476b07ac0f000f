"""Says what the calls in a block are for, so that the audit can tell an agent's work from sandlot's own.

The activity is a context variable. It follows a call to the I/O thread, and `RemoteKeeper` sends it along.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from ..model import arguments


class Activity(NamedTuple):
    """Why a call is made."""

    kind: str
    """`"internal"` or `"tool"`."""
    label: str
    """The purpose of internal work, or the id of a tool call."""


# A task inherits its creator's variables, and may outlive the block. So the block empties its list.
_current: ContextVar[list[Activity] | None] = ContextVar("sandlot_activity", default=None)


def current() -> Activity | None:
    held = _current.get()
    return next(iter(held), None) if held else None


@contextlib.contextmanager
def within(activity: Activity) -> Iterator[None]:
    held = [activity]
    token = _current.set(held)
    try:
        yield
    finally:
        held.clear()
        _current.reset(token)


def internal(purpose: str) -> contextlib.AbstractContextManager[None]:
    """Mark the commands and file calls that start in this block as an integration's own, not an agent's.

    The audit logs each as an `internal` event, with `purpose` in place of its text and output. Network
    requests, grants and transfers are logged as usual. Use a plain `with`, also in async code. Other
    threads, and tasks that were already running, are not affected.

    Args:
        purpose: A few words for the reader of the audit.

    Example:
        ```python
        with sandlot.internal("find the home folder"):
            home = box.run("echo $HOME").stdout
        ```
    """
    return within(Activity("internal", arguments.text("purpose", purpose)))
