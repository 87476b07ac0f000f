"""Answers `tools/call`: starts the call, and decides what its request returns, and when."""

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.context import CallNext, HandlerResult

from sandlot import InvalidArgument, SandlotError
from sandlot.tools import Arguments, Tool, ToolResult

from ._call import Action, ServerState, ToolContext
from ._exchange import Exchange
from ._jobs import Reply, RunningCall
from ._owner import DEFAULT
from ._resources import link_named_file
from ._tasks import EXTENSION, OLD_CAPABILITY, OLD_VERSION, Tasks

# A task holds up the model too, which must get to see a command that never ends.
_TASK_WAIT = 600
# The SDKs give up on a call after ten questions.
_MAX_QUESTIONS = 9
_log = logging.getLogger("sandlot.mcp")


class Dispatcher:
    """Runs each call in a task of its own, so that it can outlast the request that began it."""

    def __init__(self, state: ServerState, tools: Mapping[str, Tool], tasks: Tasks) -> None:
        self._state = state
        self._tools = tools
        self._tasks = tasks

    async def call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> HandlerResult:
        exchange = Exchange(context, self._state.manager)
        has_tasks = exchange.is_stateless and EXTENSION in (exchange.capabilities.extensions or {})
        call, answered = self._resume(exchange, params) or (self._start(exchange, params, has_tasks), 0)
        if answered == len(call.questions):
            # No sooner, since some clients move a task to the background, and the model moves on.
            seconds = min(call.max_wait, self._state.settings.wait) if has_tasks else call.max_wait
            try:
                question = await exchange.follow(call, seconds)
            except BaseException:
                await call.stop()
                raise
            if question and answered < _MAX_QUESTIONS:
                call.questions.append(question)
            elif has_tasks and call.running and seconds < call.max_wait:
                return self._tasks.create(exchange, call)
            else:
                exchange.owner.jobs.pop(call.name, None)
                return exchange.result(call)
        question, call.is_suspended = call.questions[answered], True
        exchange.owner.keep(call)
        return types.InputRequiredResult(
            input_requests={question.key: question.send()}, request_state=f"{call.key} {answered}"
        )

    async def offer_old_tasks(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        """Add the tasks of 2025-11-25. It is middleware, since the SDK lets no handler return one."""
        given = ctx.params or {}
        if ctx.method == "tools/call" and ctx.protocol_version == OLD_VERSION and "task" in given:
            params = types.CallToolRequestParams.model_validate(given, by_name=False)
            if params.task is not None:
                exchange = Exchange(ctx, self._state.manager)
                return self._tasks.create(exchange, self._start(exchange, params, has_tasks=True))
        result = await call_next(ctx)
        if (
            ctx.method == "initialize"
            and isinstance(result, dict)
            and result["protocolVersion"] == OLD_VERSION
        ):
            result["capabilities"]["tasks"] = OLD_CAPABILITY
        return result

    def _resume(
        self, exchange: Exchange, params: types.CallToolRequestParams
    ) -> tuple[RunningCall, int] | None:
        """Return the call that this request continues, if any, and how many answers the client has given."""
        if params.request_state is None:
            # LangChain goes on by making the whole call again, and expects the same questions.
            for call in exchange.owner.calls() if exchange.is_stateless and exchange.can_ask else ():
                is_open = call.is_suspended and not call.questions[-1].answer.done()
                if is_open and (call.tool, call.arguments) == (params.name, params.arguments or {}):
                    return call, 0
            return None
        key, _, number = params.request_state.partition(" ")
        found = exchange.owner.call(key)
        if not (found and found.is_suspended and number in map(str, range(len(found.questions)))):
            raise MCPError(types.INVALID_PARAMS, "That question is no longer open. Make the call again.")
        question = found.questions[int(number)]
        question.settle((params.input_responses or {}).get(question.key))
        found.is_suspended = False
        return found, int(number) + 1

    def _start(self, exchange: Exchange, params: types.CallToolRequestParams, has_tasks: bool) -> RunningCall:
        if (tool := self._tools.get(params.name)) is None:
            unknown = f"There is no tool {params.name!r:.80}. This server has: {', '.join(self._tools)}."
            raise MCPError(types.INVALID_PARAMS, unknown)
        # Some models send null for every argument that they have no use for.
        arguments = {name: value for name, value in (params.arguments or {}).items() if value is not None}
        wait = self._state.settings.wait
        context = ToolContext(
            state=self._state,
            owner=exchange.owner,
            job=RunningCall(exchange.owner.new_name("process"), tool.name, params.arguments or {}),
            handle=str(arguments.pop("sandbox", "")).strip() or DEFAULT,
            arguments=arguments,
            can_ask=exchange.can_ask,
            wait_limit=math.inf if has_tasks else wait,
        )
        call = context.job
        call.max_wait = max(wait, _TASK_WAIT) if has_tasks else wait
        parsed = None
        # `_act` reports wrong arguments.
        with contextlib.suppress(InvalidArgument):
            parsed = tool.parse(arguments)
        if isinstance(parsed, Action):
            call.max_wait = parsed.max_wait(call.max_wait, context.wait_limit)
        call.begin(self._state.manager.start(_answer(tool, parsed, context)))
        return call


async def _act(tool: Tool, parsed: Arguments | None, call: ToolContext) -> ToolResult:
    try:
        action = parsed or tool.parse(call.arguments)
        if isinstance(action, Action):
            return await action.act(call)
    except InvalidArgument:
        # A call that is refused before it gets to its box belongs in that box's audit too.
        managed = call.owner.default if call.handle == DEFAULT else call.owner.boxes.get(call.handle)
        if managed and not call.job.box_id:
            await call.use(managed)
        raise
    managed = await call.target()
    return await link_named_file(managed, action, await tool.call(managed.box, call.arguments))


async def _answer(tool: Tool, parsed: Arguments | None, call: ToolContext) -> Reply:
    try:
        with call.cleanup:
            result = await _act(tool, parsed, call)
            call.record.error = result.error
    except SandlotError as error:
        result = ToolResult(text=str(error), is_error=True)
    except OSError as error:
        text = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        result = ToolResult(text=text, is_error=True)
    except Exception as error:
        _log.exception("The tool %s failed.", tool.name)
        text = f"{tool.name} hit a bug in sandlot ({type(error).__name__}). The server's log has more."
        result = ToolResult(text=text, is_error=True)
    return result if isinstance(result, Reply) else Reply(**vars(result))
