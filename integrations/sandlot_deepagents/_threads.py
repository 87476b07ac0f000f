"""A backend that gives each LangGraph thread a kept box of its own."""

import builtins
import copy
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from deepagents.backends import protocol as da
from langchain_core.runnables import ensure_config

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, SandboxGone, SandboxRecord, SandlotError

from ._backend import FORK_BACKENDS, SandlotBackend, checked_timeout
from ._hints import PathHints
from ._settings import BoxSettings, Duration
from ._sync_methods import SyncMethods, run_blocking
from ._thread_boxes import BoxChange, ThreadBoxes
from ._thread_prepare import Prepare

R = TypeVar("R")

_REPLACED = (
    "This conversation's sandbox has expired or was removed, and a new one has taken its place. "
    "The files, packages and processes from before are gone."
)
_RESTARTED = "The sandbox was restarted earlier. Its files were kept, and its background processes were not."
_ENDED = "The sandbox ended during this call, which may not have been completed. Look, and try again."
_MAX_HINTED_BOXES = 1000


class ThreadBackend(SyncMethods):
    """A deepagents backend that gives each conversation (LangGraph thread) a kept box of its own.

    A `thread_id` gets its box on its first tool call, and finds it again from any process of this user. The
    backend holds nothing open between calls, and needs no closing.

    Args:
        namespace: Your application's name. Backends with the same one share their threads' files. A box
            that was created with other arguments is replaced by a new one with the same files.
        ttl: How long a box lasts after its last use. Then the thread gets a new one, and the model is
            told. None keeps it until `destroy`. "auto" means None, or a day for a hosted box or a pod.
        idle_timeout: After this long without use a box stops, keeps its files, and restarts on the next
            call. None means never. "auto" means 15 minutes, or None for a hosted box or a pod.
        timeout: Seconds that a command may take if the model gives no timeout. None means no limit.
        prepare: Called once with each new box and its thread id, before anything else can use the box. An
            async function gets an `AsyncSandbox`. If it raises, the box is destroyed and the call fails.
        **create_args: Any other arguments of `Sandbox.create`, such as `push`, except `name` and `keep`.

    Example:
        ```python
        agent = create_deep_agent(model, backend=ThreadBackend(namespace="my-app"), checkpointer=saver)
        agent.invoke({"messages": "Hello"}, {"configurable": {"thread_id": "alice"}})
        ```
    """

    def __init__(
        self,
        *,
        namespace: str,
        ttl: Duration = "auto",
        idle_timeout: Duration = "auto",
        timeout: float | None = 600,
        prepare: Prepare | None = None,
        **create_args: Any,
    ) -> None:
        self.namespace = namespace
        self._boxes = ThreadBoxes(namespace, BoxSettings(create_args, ttl, idle_timeout), prepare)
        self._timeout = checked_timeout(timeout)

    @property
    def id(self) -> str:
        return f"sandlot-threads:{self.namespace}"

    def get(self, thread_id: object = None) -> Sandbox:
        """Return a handle on a thread's box, creating the box if needed. It is in use until you close that.

        Args:
            thread_id: Leave it out, in a tool or a node, to get the box that the agent is working in.
        """
        if thread_id is None and (fork := FORK_BACKENDS.get().get(self)):
            return Sandbox.attach(fork.id)
        return self._boxes.open(current_thread() if thread_id is None else str(thread_id))[0]

    def list(self) -> dict[str, SandboxRecord]:
        """Return the record of each box in this namespace, by thread id."""
        return self._boxes.list()

    def destroy(self, thread_id: object) -> None:
        """Destroy a thread's box, if it has one, and forget the thread."""
        self._boxes.destroy(str(thread_id))

    async def aget(self, thread_id: object = None) -> AsyncSandbox:
        """The async form of `get`."""
        return (await run_blocking(lambda: self.get(thread_id))).aio

    async def alist(self) -> dict[str, SandboxRecord]:
        """The async form of `list`."""
        return await run_blocking(self.list)

    async def adestroy(self, thread_id: object) -> None:
        """The async form of `destroy`."""
        await run_blocking(lambda: self.destroy(thread_id))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> da.ExecuteResponse:
        return await self._call(
            lambda backend: backend.aexecute(command, timeout=timeout),
            lambda error: da.ExecuteResponse(output=f"Error: {error}", exit_code=126),
        )

    async def als(self, path: str) -> da.LsResult:
        return await self._call(lambda backend: backend.als(path), da.LsResult)

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> da.ReadResult:
        return await self._call(lambda backend: backend.aread(file_path, offset, limit), da.ReadResult)

    async def awrite(self, file_path: str, content: str) -> da.WriteResult:
        return await self._call(lambda backend: backend.awrite(file_path, content), da.WriteResult)

    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> da.EditResult:
        return await self._call(
            lambda backend: backend.aedit(file_path, old_string, new_string, replace_all), da.EditResult
        )

    async def adelete(self, file_path: str) -> da.DeleteResult:
        return await self._call(lambda backend: backend.adelete(file_path), da.DeleteResult)

    async def agrep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> da.GrepResult:
        return await self._call(
            lambda backend: backend.agrep(pattern, path, glob, max_count=max_count), da.GrepResult
        )

    async def aglob(self, pattern: str, path: str | None = None) -> da.GlobResult:
        return await self._call(lambda backend: backend.aglob(pattern, path), da.GlobResult)

    async def aupload_files(
        self, files: builtins.list[tuple[str, bytes]]
    ) -> builtins.list[da.FileUploadResponse]:
        return await self._call(
            lambda backend: backend.aupload_files(files),
            lambda error: [da.FileUploadResponse(path=path, error=error) for path, _ in files],
        )

    async def adownload_files(self, paths: builtins.list[str]) -> builtins.list[da.FileDownloadResponse]:
        return await self._call(
            lambda backend: backend.adownload_files(paths),
            lambda error: [da.FileDownloadResponse(path=path, error=error) for path in paths],
        )

    async def _call(self, call: Callable[[SandlotBackend], Awaitable[R]], failure: Callable[[str], R]) -> R:
        if fork := FORK_BACKENDS.get().get(self):
            return await call(fork)
        thread = current_thread()
        try:
            box, change = await run_blocking(lambda: self._boxes.open(thread))
        except InvalidArgument as error:
            # deepagents would take a ValueError for the model's mistake, and hide it from the application.
            raise SandlotError(f"The thread's box could not be started. {error}") from error
        async with box.aio:
            backend = SandlotBackend(box, timeout=self._timeout)
            backend._hints = _hints_for(box.id, box.workdir, box.info.isolation != "process")
            try:
                result = await call(backend)
            except SandboxGone:
                return failure(_ENDED)
        # Middleware uses the backend too, and what that is told never reaches the model.
        config = ensure_config()
        for_model = config.get("metadata", {}).get("langgraph_node", "tools") == "tools"
        if for_model and (annotated := _with_notice(result, change)):
            # A sub-agent may not pass it on to the one that knew the old box.
            if config.get("configurable", {}).get("ls_agent_type") != "subagent":
                await run_blocking(lambda: self._boxes.mark_reported(thread, box.id))
            return annotated
        return result


def current_thread() -> str:
    thread = ensure_config().get("configurable", {}).get("thread_id")
    if thread is None:
        raise SandlotError(
            'ThreadBackend needs a thread. Run the agent with config={"configurable": {"thread_id": ...}}, '
            "or outside an agent use backend.get(thread_id)."
        )
    return str(thread)


@functools.lru_cache(_MAX_HINTED_BOXES)
def _hints_for(box_id: str, workdir: str, symlinks: bool) -> PathHints:
    return PathHints(workdir, symlinks=symlinks)


def _with_notice(result: R, change: BoxChange) -> R | None:
    """Return a copy of `result` that tells the model of `change`, or None if the notice doesn't fit there."""
    if change is None:
        return None
    annotated: Any = copy.copy(result)
    if change == "restarted":
        # Most restarts cost nothing. One that did shows as a command that fails.
        if not isinstance(result, da.ExecuteResponse) or not result.exit_code:
            return None
        annotated.output += f"\n[{_RESTARTED}]"
    elif isinstance(result, da.ExecuteResponse):
        annotated.output = f"[{_REPLACED}]\n{annotated.output}"
    elif getattr(result, "error", None):
        annotated.error += f"\n[{_REPLACED}]"
    elif [] in (getattr(result, "entries", None), getattr(result, "matches", None)):
        annotated.error = f"Nothing was found. {_REPLACED}"
    else:
        return None
    return cast(R, annotated)
