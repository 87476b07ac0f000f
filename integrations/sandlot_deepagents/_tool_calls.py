"""Finds the tool call that a backend's method is serving, so that the box's audit can name it.

deepagents tells a backend neither the tool nor the model's own arguments. LangChain's callbacks have both,
and also the tool's result, to which a method may add a note.
"""

import functools
import re
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar
from uuid import UUID

from deepagents.backends import protocol as da
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.tracers.context import register_configure_hook

from sandlot import AsyncSandbox
from sandlot.tools import record_call


class _Backend(Protocol):
    @property
    def _active_box(self) -> AsyncSandbox: ...


B = TypeVar("B", bound=_Backend)
P = ParamSpec("P")
R = TypeVar("R")

# The call's arguments have the path already.
_ABOUT_THE_PATH = re.compile(r"^(Error: )?((could not \w+|File|Path) '.*?': )?")


class _RunningTools(BaseCallbackHandler):
    """Holds the name and arguments of each tool call in this process, for as long as it runs."""

    run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_retriever = ignore_custom_event = True

    def __init__(self) -> None:
        self.calls: dict[UUID | None, tuple[str, object]] = {}
        self.notes: dict[UUID | None, str] = {}

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **more: Any) -> None:
        inputs = more.get("inputs")
        self.calls[run_id] = str(serialized.get("name")), {"input": input_str} if inputs is None else inputs

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        self.calls.pop(run_id, None)
        note = self.notes.pop(run_id, None)
        if note and isinstance(output, ToolMessage) and isinstance(output.content, str):
            output.content += f"\n\n[{note}]"

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self.calls.pop(run_id, None)
        self.notes.pop(run_id, None)


_running = _RunningTools()
register_configure_hook(ContextVar("sandlot_running_tools", default=_running), inheritable=False)


def add_note(note: str) -> None:
    """Add a note to what the model gets from the running tool call, if there is one.

    A search's result has no field for a note. Its `error` won't do: a `CompositeBackend` would then not
    search its other routes, and deepagents would drop its own hint about regular expressions.
    """
    if (run_id := _run_id()) in _running.calls:
        _running.notes[run_id] = note


def _run_id() -> UUID | None:
    return getattr(ensure_config().get("callbacks"), "parent_run_id", None)


def audited(
    method: Callable[Concatenate[B, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[B, P], Coroutine[Any, Any, R]]:
    """Log a backend's method as the tool call that it serves. Middleware and applications call it too."""

    @functools.wraps(method)
    async def serve(self: B, /, *args: P.args, **kwargs: P.kwargs) -> R:
        run_id = _run_id()
        tool = _running.calls.get(run_id)
        if tool is None:
            return await method(self, *args, **kwargs)
        with record_call(self._active_box, *tool, id=str(run_id)) as call:
            result = await method(self, *args, **kwargs)
            call.error = _error(result)
        return result

    return serve


def _error(result: object) -> str | None:
    if isinstance(result, da.ExecuteResponse):
        return f"Exit code {result.exit_code}" if result.exit_code else None
    errors = (getattr(each, "error", None) for each in (result if isinstance(result, list) else [result]))
    return next((_ABOUT_THE_PATH.sub("", str(error)) for error in errors if error), None)
