"""The MCP server: its life cycle, and each call's owner, progress, cancellation and result."""

import asyncio
import base64
import collections
import contextlib
import dataclasses
import itertools
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from sandlot import SandlotError, __version__
from sandlot.tools import TOOLS, Tool, ToolResult

from ._boxes import DEFAULT, BoxManager, Owner
from ._call import Action, ToolContext, in_thread
from ._catalog import BoxPreview, choose, describe, instructions, predict_box
from ._settings import Settings
from ._shared_folder import SharedFolder
from ._snapshots import SnapshotNamespace

_PROGRESS_EVERY = 1
_log = logging.getLogger("sandlot.mcp")


async def serve(settings: Settings, transport: Callable[[Server[Any]], Awaitable[None]]) -> None:
    """Serve until the transport ends or a signal arrives, and then destroy every box and snapshot."""
    logging.basicConfig(format="sandlot: %(message)s")
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # Under nohup, a hang-up is meant to be ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with open_server(settings) as server:
        serving = asyncio.ensure_future(transport(server))
        serving.add_done_callback(lambda _: stop.set())
        await stop.wait()
    # Only now, so that calls which were under way have been told why they ended.
    serving.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await serving


@contextlib.asynccontextmanager
async def open_server(settings: Settings) -> AsyncIterator[Server[Any]]:
    """Yield a server that has no transport yet. Leaving the block ends every call, box and snapshot."""
    preview = await predict_box(settings.create)
    manager, snapshots = BoxManager(settings), SnapshotNamespace()
    try:
        await in_thread(snapshots.clear_leftovers)
        yield _Handlers(settings, preview, manager, snapshots).server
    finally:
        await manager.close()
        await in_thread(snapshots.close)


class _Handlers:
    """Answers the protocol's `tools/list` and `tools/call`."""

    def __init__(
        self, settings: Settings, preview: BoxPreview, manager: BoxManager, snapshots: SnapshotNamespace
    ) -> None:
        self._manager = manager
        self._snapshots = snapshots
        self._root = None
        if settings.root:
            self._root = SharedFolder(settings.root, settings.private, writable=settings.allow_write)
        self._owners: dict[str, Owner] = collections.defaultdict(Owner)
        self._tools = choose(settings, preview)
        self._listed = [describe(tool, settings, preview) for tool in self._tools.values()]
        self.server: Server[Any] = Server(
            "sandlot",
            version=__version__,
            instructions=instructions(settings, preview),
            get_tool_input_schema={tool.name: tool.input_schema for tool in self._listed}.get,
            on_list_tools=self._list,
            on_call_tool=self._call,
        )
        # The SDK's only middleware makes a trace span for each message, and nothing here collects them.
        self.server.middleware.clear()

    async def _list(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._listed)

    async def _call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if (tool := self._tools.get(params.name)) is None:
            unknown = f"There is no tool {params.name!r:.80}. This server has: {', '.join(self._tools)}."
            raise MCPError(types.INVALID_PARAMS, unknown)
        # By token and never by connection, since current clients keep none. Over stdio there is one caller.
        owner = self._owners[context.request.user.username if context.request else ""]
        # In a task of its own, because the SDK repeats a cancellation at every await, clearing up included.
        task = self._manager.start(self._answer(tool, owner, params.arguments or {}))
        try:
            for seconds in itertools.count(_PROGRESS_EVERY, _PROGRESS_EVERY):
                if (await asyncio.wait([task], timeout=_PROGRESS_EVERY))[0]:
                    break
                await context.session.report_progress(seconds, None, f"{tool.name}: {seconds} s so far")
        finally:
            if not task.cancelling():
                task.cancel()
        stopping = ToolResult(text="The server is stopping.", is_error=True)
        return _to_mcp_result(stopping if task.cancelled() else task.result())

    async def _answer(self, tool: Tool, owner: Owner, given: dict[str, Any]) -> ToolResult:
        # Some models send null for every argument that they have no use for.
        arguments = {name: value for name, value in given.items() if value is not None}
        handle = str(arguments.pop("sandbox", "")).strip() or DEFAULT
        call = ToolContext(
            manager=self._manager,
            snapshots=self._snapshots,
            root=self._root,
            owner=owner,
            handle=handle,
            tool=tool.name,
            arguments=arguments,
        )
        try:
            with call.cleanup:
                if tool in TOOLS:
                    result = await tool.call((await call.target()).box, arguments)
                else:
                    action = tool.parse(arguments)
                    assert isinstance(action, Action)
                    result = await action.act(call)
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
        saved, owner.saved_work = [f"Tell the user: {each}" for each in owner.saved_work], []
        if notice := "\n".join(filter(None, [call.notice, *saved])):
            data = result.data and {"warning": notice, **result.data}
            return dataclasses.replace(result, text=f"[{notice}]\n{result.text}", data=data)
        return result


def _to_mcp_result(result: ToolResult) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(text=result.text)]
    for image in result.images:
        encoded = base64.b64encode(image.data).decode()
        content.append(types.ImageContent(data=encoded, mime_type=image.media_type))
    answer = types.CallToolResult(content=content, is_error=result.is_error)
    # Some clients show the model the structured result alone, if there is one. That would lose an image.
    if result.data and not result.images:
        answer.structured_content = result.data
    return answer
