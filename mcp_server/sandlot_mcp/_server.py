"""The MCP server: its life cycle, and which part answers each request."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext

from sandlot import __version__

from . import _resources
from ._boxes import BoxManager
from ._call import ServerState, in_thread
from ._catalog import choose, describe
from ._dispatch import Dispatcher
from ._exchange import Exchange
from ._host_files import HostFiles
from ._instructions import instructions
from ._preview import BoxPreview, predict_box, preview_of
from ._settings import Settings
from ._snapshots import SnapshotNamespace
from ._tasks import Tasks


async def serve(
    settings: Settings,
    transport: Callable[[Server[Any]], Awaitable[None]],
    closing: asyncio.Event | None = None,
) -> None:
    """Serve until the transport ends or a signal arrives, and then destroy every box and snapshot.

    A transport that ends with its client sets `closing` first. The calls that it then cancels were not
    cancelled by the user, so their commands go on in a kept box.
    """
    logging.basicConfig(format="sandlot: %(message)s")
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # Under nohup, a hang-up is meant to be ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with open_server(settings, closing) as server:
        serving = asyncio.ensure_future(transport(server))
        serving.add_done_callback(lambda _: stop.set())
        await stop.wait()
    # Only now, so that calls which were under way have been told why they ended.
    serving.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await serving


@contextlib.asynccontextmanager
async def open_server(settings: Settings, closing: asyncio.Event | None = None) -> AsyncIterator[Server[Any]]:
    """Yield a server that has no transport yet. Leaving the block ends all that is not kept."""
    manager, snapshots = BoxManager(settings, closing or asyncio.Event()), SnapshotNamespace(settings.box)
    try:
        if kept := await manager.attach_kept():
            preview = await preview_of(kept.box)
        else:
            preview = await predict_box(settings.create)
            manager.prepare(preview)
        await in_thread(snapshots.clear_leftovers)
        manager.owner(None).snapshots |= await in_thread(snapshots.kept)
        files = HostFiles(settings.root, settings.private, writable=settings.may_write)
        yield _make_server(ServerState(settings, manager, snapshots, files), preview)
    finally:
        await manager.close()
        await in_thread(snapshots.close)


def _make_server(state: ServerState, preview: BoxPreview) -> Server[Any]:
    tools = choose(state.settings, preview)
    listed = [describe(tool, state.settings, preview) for tool in tools.values()]

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def list_templates(*_: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=[_resources.TEMPLATE])

    async def list_resources(context: ServerRequestContext[Any], _: object) -> types.ListResourcesResult:
        return await _resources.list_files(Exchange(context, state.manager).owner)

    async def read_resource(
        context: ServerRequestContext[Any], params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        return await _resources.read_file(state.manager, Exchange(context, state.manager).owner, params.uri)

    server: Server[Any] = Server(
        "sandlot",
        version=__version__,
        instructions=instructions(state.settings, preview),
        get_tool_input_schema={tool.name: tool.input_schema for tool in listed}.get,
        on_list_tools=list_tools,
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=read_resource,
    )
    dispatcher = Dispatcher(state, tools, Tasks(server, state.manager))
    server.add_request_handler("tools/call", types.CallToolRequestParams, dispatcher.call)
    # The SDK's only middleware makes a trace span for each message, and nothing here collects them.
    server.middleware[:] = [dispatcher.offer_old_tasks]
    return server
