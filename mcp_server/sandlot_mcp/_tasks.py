"""The protocol's tasks, with which a client polls for the result of a long call by itself.

In 2026-07-28 they are an extension, and the server chooses when to make one. In 2025-11-25 the client asks
for one. The SDK serves neither.
"""

import time
import weakref
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from ._boxes import BoxManager
from ._exchange import Exchange
from ._jobs import RunningCall

EXTENSION = "io.modelcontextprotocol/tasks"
OLD_VERSION = "2025-11-25"
OLD_CAPABILITY: dict[str, object] = {"cancel": {}, "requests": {"tools": {"call": {}}}}
# A poll is held open for this long, so that a result arrives as soon as there is one.
_POLL_WAIT = 2
_POLL_INTERVAL_MS = 100
_TTL_MS = 86_400_000
_Context = ServerRequestContext[Any]


class _UpdateParams(types.GetTaskRequestParams):
    input_responses: types.InputResponses


def _now() -> str:
    return datetime.now(UTC).isoformat()


@dataclass
class _Task:
    """What the protocol knows of a call. Once it has a result, it never changes."""

    created: str = field(default_factory=_now)
    result: dict[str, Any] | None = None
    is_cancelled: bool = False


class Tasks:
    """Turns calls into tasks, and answers the `tasks/*` requests."""

    def __init__(self, server: Server[Any], manager: BoxManager) -> None:
        self._manager = manager
        # A task lasts for as long as its owner keeps the call.
        self._tasks: weakref.WeakKeyDictionary[RunningCall, _Task] = weakref.WeakKeyDictionary()
        server.extensions[EXTENSION] = {}
        server.add_request_handler("tasks/get", types.GetTaskRequestParams, self._get)
        server.add_request_handler("tasks/update", _UpdateParams, self._update)
        server.add_request_handler("tasks/cancel", types.CancelTaskRequestParams, self._cancel)
        server.add_request_handler("tasks/result", types.GetTaskPayloadRequestParams, self._result)

    def create(self, exchange: Exchange, call: RunningCall) -> dict[str, Any]:
        """Make `call` a task, and return the answer to its `tools/call`."""
        exchange.owner.keep(call)
        self._tasks[call] = _Task()
        state = self._state(exchange, call, "working")
        return {"resultType": "task", **state} if exchange.is_stateless else {"task": state}

    async def _get(self, context: _Context, params: types.GetTaskRequestParams) -> dict[str, Any]:
        exchange, call, task = self._find(context, params.task_id)
        if not (task.result or task.is_cancelled):
            left = call.started + call.max_wait - time.monotonic()
            if question := await exchange.follow(call, min(left, _POLL_WAIT)):
                call.questions += [question] * (question not in call.questions)
                asked = {question.key: _dump(question.send())}
                return self._state(exchange, call, "input_required") | {"inputRequests": asked}
            if left <= _POLL_WAIT or not call.running:
                task.result = task.result or _dump(exchange.result(call))
        if task.is_cancelled or task.result is None:
            return self._state(exchange, call, "cancelled" if task.is_cancelled else "working")
        state = self._state(exchange, call, "completed")
        return state | {"result": task.result} if exchange.is_stateless else state

    async def _result(self, context: _Context, params: types.GetTaskPayloadRequestParams) -> dict[str, Any]:
        exchange, call, task = self._find(context, params.task_id)
        if exchange.is_stateless:
            raise MCPError(types.METHOD_NOT_FOUND, "In this version, tasks/get has the result.")
        if task.result is None:
            await exchange.follow(call, call.started + call.max_wait - time.monotonic())
            task.result = task.result or _dump(exchange.result(call))
        return task.result | {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": call.key}}}

    async def _update(self, context: _Context, params: _UpdateParams) -> dict[str, Any]:
        _, call, _ = self._find(context, params.task_id)
        for question in call.questions:
            if question.key in params.input_responses:
                question.settle(params.input_responses[question.key])
        return {}

    async def _cancel(self, context: _Context, params: types.CancelTaskRequestParams) -> dict[str, Any]:
        exchange, call, task = self._find(context, params.task_id)
        if task.result is None:
            task.is_cancelled = True
            await call.stop()
        elif not exchange.is_stateless:
            raise MCPError(types.INVALID_PARAMS, "That task has ended already.")
        return {} if exchange.is_stateless else self._state(exchange, call, "cancelled")

    def _find(self, context: _Context, task_id: str) -> tuple[Exchange, RunningCall, _Task]:
        exchange = Exchange(context, self._manager)
        call = exchange.owner.call(task_id)
        if call is None or call not in self._tasks:
            raise MCPError(types.INVALID_PARAMS, f"There is no task {task_id!r:.80}.")
        return exchange, call, self._tasks[call]

    def _state(self, exchange: Exchange, call: RunningCall, status: str) -> dict[str, Any]:
        unit = "Ms" * exchange.is_stateless
        return {
            "taskId": call.key,
            "status": status,
            "statusMessage": f"{call.tool}: {time.monotonic() - call.started:.0f} s so far",
            "createdAt": self._tasks[call].created,
            "lastUpdatedAt": _now(),
            f"ttl{unit}": _TTL_MS,
            f"pollInterval{unit}": _POLL_INTERVAL_MS,
        }


def _dump(message: types.CallToolResult | types.ElicitRequest) -> dict[str, Any]:
    return message.model_dump(by_alias=True, mode="json", exclude_none=True)
