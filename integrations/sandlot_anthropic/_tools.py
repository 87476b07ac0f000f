"""Adapts sandlot's shell and editor to the anthropic SDK's tool classes."""

import base64
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool, ToolError
from anthropic.types.beta import BetaToolUnionParam

from sandlot import AsyncSandbox, Sandbox, run_sync
from sandlot.tools import ToolResult
from sandlot.tools.editor import EDITOR
from sandlot.tools.shell import Shell

Content = str | list[Any]


def tools(sandbox: Sandbox | AsyncSandbox, *, timeout: float | None = 600) -> list[BetaBuiltinFunctionTool]:
    """Return the bash tool and the text editor tool, for `Anthropic().beta.messages.tool_runner`.

    Args:
        sandbox: The box to work in. You still have to close it.
        timeout: Seconds that each command may take. None means no limit.

    Returns:
        The two tools. Each call of this function starts a new shell session.

    Example:
        ```python
        client.beta.messages.tool_runner(..., tools=sandlot_anthropic.tools(box)).until_done()
        ```
    """
    return [SyncTool(tool) for tool in async_tools(sandbox, timeout=timeout)]


def async_tools(
    sandbox: Sandbox | AsyncSandbox, *, timeout: float | None = 600
) -> list[BetaAsyncBuiltinFunctionTool]:
    """Return the same tools as `tools`, for the tool runner of `AsyncAnthropic`."""
    return [
        AsyncTool({"type": "bash_20250124", "name": "bash"}, Shell(sandbox, timeout=timeout).call),
        AsyncTool(
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
            partial(EDITOR.call, sandbox),
        ),
    ]


class AsyncTool(BetaAsyncBuiltinFunctionTool):
    """One of Claude's built-in tools, run by `call`. A failed result raises `ToolError`."""

    def __init__(self, definition: BetaToolUnionParam, call: Callable[[Any], Awaitable[ToolResult]]) -> None:
        self._definition = definition
        self._call = call

    def to_dict(self) -> BetaToolUnionParam:
        return self._definition.copy()

    async def call(self, input: object) -> Content:
        result = await self._call(input)
        if result.is_error:
            raise ToolError(_content(result))
        return _content(result)


class SyncTool(BetaBuiltinFunctionTool):
    """Runs an async tool for the sync tool runner."""

    def __init__(self, tool: BetaAsyncBuiltinFunctionTool) -> None:
        self._tool = tool

    def to_dict(self) -> BetaToolUnionParam:
        return self._tool.to_dict()

    def call(self, input: object) -> Any:
        return run_sync(self._tool.call(input))


def _content(result: ToolResult) -> Content:
    if not result.images:
        return result.text
    sources = (
        {"type": "base64", "media_type": image.media_type, "data": base64.b64encode(image.data).decode()}
        for image in result.images
    )
    return [{"type": "text", "text": result.text}, *({"type": "image", "source": s} for s in sources)]
