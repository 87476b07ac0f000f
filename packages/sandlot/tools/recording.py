"""Puts a tool call in the audit of the box that serves it."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ..api.async_sandbox import AsyncSandbox
from ..api.sandbox import Sandbox
from ..audit import activity
from ..audit.tool_arguments import without_content
from ..base.caller_loop import is_cancellation
from ..base.loop import soon


@dataclass
class RecordedCall:
    """A tool call that is under way. `record_call` gives one."""

    error: str | None = None
    """Set this to a line that says why, if the call fails without raising."""


@contextlib.contextmanager
def record_call(
    sandbox: Sandbox | AsyncSandbox, name: str, arguments: object, *, id: str | None = None
) -> Iterator[RecordedCall]:
    """Log the block as one `tool` event, which stands for the commands and file calls that start in it.

    `Tool.call` does this itself. Use a plain `with`, also in async code. Inside another such block, it logs
    nothing.

    Args:
        sandbox: The box that serves the call.
        name: The tool's name.
        arguments: As the model gave them. Of file content and prompts, only the length is stored.
        id: The call's unique id, if it has one. Blocks with the same id become one event.

    Example:
        ```python
        with record_call(box, "test", {"path": path}) as call:
            if not box.run(["pytest", path]).ok:
                call.error = "Tests failed."
        ```
    """
    keeper, call = sandbox.aio._keeper, RecordedCall()
    if activity.current() or keeper.closed:
        yield call
        return
    keeper.check()
    ref, began, reason = str(id or os.urandom(6).hex()), time.monotonic(), "finished"
    start = {"ref": ref, "id": ref, "name": str(name), "arguments": without_content(arguments)}
    soon(functools.partial(keeper.event, "tool", at=time.time(), **start))
    try:
        with activity.within(activity.Activity("tool", ref)):
            yield call
    except BaseException as error:
        if is_cancellation(error) or isinstance(error, KeyboardInterrupt):
            reason = "cancelled"
        else:
            call.error = str(error).strip().partition("\n")[0] or type(error).__name__
        raise
    finally:
        why = None if call.error is None else str(call.error)
        ending = {"ok": reason == "finished" and why is None, "reason": reason, "error": why}
        took = time.monotonic() - began
        soon(functools.partial(keeper.event, "tool", of=ref, **ending, result_source="host", duration=took))
