"""Giving each sub-agent a fork of its parent's box."""

import contextlib
import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from typing import Any, Literal

from deepagents.backends import CompositeBackend
from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import ToolCall, ToolMessage
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from sandlot import AsyncSandbox, InvalidArgument, NotFound, Sandbox, SandboxRecord

from ._backend import FORK_BACKENDS, SandlotBackend
from ._merges import Merges, save_fork
from ._settings import DAY, digest
from ._sync_methods import run_blocking, run_in_this_thread
from ._thread_boxes import FORK_OF_LABEL, SETTINGS_LABEL, save_files
from ._threads import ThreadBackend, current_thread

ToolOutput = ToolMessage | Command[Any]

_TASK = "deepagents.task"
_FOR_SUBAGENT = (
    "You work in a private copy of the sandbox. Whoever gave you this task will not see its files, "
    "so put all that matters in your answer."
)
_FOR_MERGED_SUBAGENT = (
    "You work in a private copy of the sandbox. Your changes to the project's files, and your commits, may "
    "be merged into the original. Nothing else is, so say in your answer what you have installed."
)
_FOR_PARENT = "The sub-agent worked in a copy of the sandbox. Its changes to files are not in yours."


class ForkMiddleware(AgentMiddleware):
    """Runs each sub-agent (`task` call) in a fork of the agent's box, and destroys the fork afterwards.

    Args:
        backend: The same backend object that the agent was given. Of a `CompositeBackend`, the box is
            forked, and the other routes are shared.
        subagents: The names of the sub-agents that get a fork. The others share the box. None means all.
        network: A narrower network policy for the forks, as in `Sandbox.fork`.
        merge: True merges each sub-agent's changes into the parent's box when it answers. With "choose", the
            parent's model sees what each has changed, and merges those it wants with the tool `merge_fork`.
        on_finish: A sync function, called with the fork and the tool call when a sub-agent has answered.
            It may pull or diff the sub-agent's work. Text that it returns is passed to the parent's model.

    Example:
        ```python
        agent = create_deep_agent(model, backend=backend, middleware=[ForkMiddleware(backend)])
        ```
    """

    def __init__(
        self,
        backend: SandlotBackend | ThreadBackend | CompositeBackend,
        *,
        subagents: Collection[str] | None = None,
        network: str | Sequence[str] | None = None,
        merge: bool | Literal["choose"] = False,
        on_finish: Callable[[Sandbox, ToolCall], object] | None = None,
    ) -> None:
        routes = _routes(backend, "/")
        boxes = [each for _, each in routes if isinstance(each, SandlotBackend | ThreadBackend)]
        if not boxes or (boxes[0] is not routes[0][1] and len(set(boxes)) > 1):
            raise InvalidArgument(
                "backend must be a SandlotBackend or a ThreadBackend, or a CompositeBackend with one as its "
                f"default or its only box, not this {type(backend).__name__}."
            )
        if not isinstance(merge, bool) and merge != "choose":
            raise InvalidArgument(f'merge={merge!r:.80} must be True, False or "choose".')
        if on_finish is not None and (not callable(on_finish) or inspect.iscoroutinefunction(on_finish)):
            raise InvalidArgument("on_finish must be a plain function. An async agent runs it in a thread.")
        self._backend = boxes[0]
        shared = ", ".join(prefix for prefix, each in routes if each is not self._backend)
        self._shared = f" Files under {shared} are shared, and not part of the copy." if shared else ""
        self._merges = Merges(self._backend, at_once=merge is True) if merge else None
        self.tools = [self._merges.tool()] if self._merges else []
        self._subagents = [subagents] if isinstance(subagents, str) else subagents
        self._network = network
        self._on_finish = on_finish

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolOutput]
    ) -> ToolOutput:
        if not self._gets_a_fork(request.tool_call):
            return handler(request)
        task = _ForkedTask(self, request)
        try:
            run_in_this_thread(task.begin())
            with task.in_fork():
                answer = handler(task.request)
            return run_in_this_thread(task.finish(answer))
        finally:
            run_in_this_thread(task.end())

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolOutput]]
    ) -> ToolOutput:
        if not self._gets_a_fork(request.tool_call):
            return await handler(request)
        task = _ForkedTask(self, request)
        try:
            await task.begin()
            with task.in_fork():
                answer = await handler(task.request)
            return await task.finish(answer)
        finally:
            await task.end()

    def _gets_a_fork(self, call: ToolCall) -> bool:
        chosen = self._subagents is None or str(call["args"].get("subagent_type")) in self._subagents
        return call["name"] == "task" and chosen


def _routes(backend: object, prefix: str) -> list[tuple[str, object]]:
    """Each backend in a composite, with its path. The default, which runs the commands, comes first."""
    if not isinstance(backend, CompositeBackend):
        return [(prefix, backend)]
    routed = (_routes(each, prefix + path.lstrip("/")) for path, each in backend.routes.items())
    return [*_routes(backend.default, prefix), *(route for routes in routed for route in routes)]


class _ForkedTask:
    """One `task` call and its fork. An interrupt ends the call, and LangGraph repeats it on resuming."""

    def __init__(self, middleware: ForkMiddleware, request: ToolCallRequest) -> None:
        self._middleware = middleware
        self._backend = middleware._backend
        self._boxes = self._backend._boxes if isinstance(self._backend, ThreadBackend) else None
        self._call = call = request.tool_call
        self._fork: AsyncSandbox | None = None
        self._parent: AsyncSandbox | None = None
        self._resumed = self._interrupted = False
        description = call["args"].get("description")
        if isinstance(description, str):
            call = call.copy()
            note = (_FOR_MERGED_SUBAGENT if middleware._merges else _FOR_SUBAGENT) + middleware._shared
            call["args"] = {**call["args"], "description": f"{description}\n\n[{note}]"}
        self.request = request.override(tool_call=call)
        if isinstance(self._backend, ThreadBackend):
            owner = self._backend._boxes.name(current_thread())
        else:
            owner = self._backend.sandbox.id
        where = request.runtime.config.get("configurable", {})
        self._labels = {FORK_OF_LABEL: owner, _TASK: digest(where.get("thread_id"), call["id"])}

    async def begin(self) -> None:
        backend = self._backend
        if isinstance(backend, ThreadBackend):
            # Held to the end, since the thread is in use for as long as its sub-agent works.
            parent = self._parent = await backend.aget()
        else:
            parent = backend._active._box
        paused = next(iter(await AsyncSandbox.list(labels=self._labels)), None)
        if paused and paused.labels.get(SETTINGS_LABEL) == self._fingerprint():
            with contextlib.suppress(NotFound, InvalidArgument):
                await self._resume(paused)
                return
        network = self._middleware._network
        if paused:
            # It was created with other settings, so only its files are carried over.
            with contextlib.suppress(NotFound):
                try:
                    (self._fork,) = await parent.fork(1, network=network, fork_point=paused.id)
                except InvalidArgument:
                    # An earlier sandlot made it.
                    (self._fork,) = await parent.fork(1, network=network)
                files = await run_blocking(lambda: save_files(paused))
                try:
                    await self._fork.rollback(files)
                finally:
                    await run_blocking(files.delete)
                await AsyncSandbox.remove(paused.id)
        if self._fork is None:
            (self._fork,) = await parent.fork(1, network=network)

    def _fingerprint(self) -> str:
        return digest(self._boxes.settings.fingerprint if self._boxes else "", self._middleware._network)

    async def _resume(self, paused: SandboxRecord) -> None:
        if boxes := self._boxes:
            self._fork = (await run_blocking(lambda: boxes.attach(paused))).aio
            await self._fork.extend(boxes.settings.ttl, sliding=True)
        else:
            self._fork = await AsyncSandbox.attach(paused.id)
        self._resumed = True

    @contextlib.contextmanager
    def in_fork(self) -> Iterator[None]:
        assert self._fork is not None
        fork_backend = SandlotBackend(self._fork, timeout=self._backend._timeout)
        token = FORK_BACKENDS.set({**FORK_BACKENDS.get(), self._backend: fork_backend})
        try:
            yield
        except GraphInterrupt:
            self._interrupted = True
            raise
        finally:
            FORK_BACKENDS.reset(token)

    async def finish(self, answer: ToolOutput) -> ToolOutput:
        # Anything else says why no sub-agent ran.
        if not isinstance(answer, Command) or not isinstance(answer.update, dict):
            return answer
        returned, fork = None, self._fork
        if fork and (on_finish := self._middleware._on_finish):
            try:
                returned = await run_blocking(lambda: on_finish(Sandbox(fork), self._call))
            except GraphInterrupt:
                self._interrupted = True
                raise
            except Exception as error:
                saved = await run_blocking(lambda: save_fork(Sandbox(fork)))
                error.add_note(f"on_finish failed, and the sub-agent's fork is being deleted. {saved}")
                raise
        note = returned if isinstance(returned, str) else _FOR_PARENT + self._middleware._shared
        if fork and (merges := self._middleware._merges):
            outcome = await run_blocking(lambda: merges.finish(Sandbox(fork), self._labels[_TASK][:8]))
            note = f"{returned}\n{outcome}" if isinstance(returned, str) and returned else outcome
        messages = [
            message.model_copy(update={"content": f"{message.text}\n\n[{note}]"})
            if note and isinstance(message, ToolMessage)
            else message
            for message in answer.update.get("messages", ())
        ]
        return dataclasses.replace(answer, update={**answer.update, "messages": messages})

    async def end(self) -> None:
        async with contextlib.AsyncExitStack() as handles:
            for box in filter(None, [self._parent, self._fork]):
                await handles.enter_async_context(box)
            if self._fork:
                await (self._keep_for_resume(self._fork) if self._interrupted else self._fork.destroy())

    async def _keep_for_resume(self, fork: AsyncSandbox) -> None:
        """Keep the fork's files until the interrupt is answered."""
        labels = self._labels | {SETTINGS_LABEL: self._fingerprint()}
        if self._boxes is None:
            if not self._resumed:
                await fork.fork(1, labels=labels, ttl=DAY, fork_point=fork.id)
            return
        settings = self._boxes.settings
        if not self._resumed:
            # Only now is it kept, so that a crash in the midst of a task leaves nothing.
            (fork,) = await fork.fork(
                1, labels=labels, keep=True, ttl=settings.initial_ttl, fork_point=fork.id
            )
        async with fork:
            await fork.extend(settings.ttl, sliding=True)
            if settings.idle_timeout:
                await fork.stop()
