"""Adapts sandlot's tools to langchain-core's `BaseTool`."""

import base64
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from pydantic import BaseModel, Field, PrivateAttr, create_model

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, run_sync
from sandlot.tools import TOOLS, Tool, ToolResult

Content = str | list[str | dict[str, Any]]


def tools(sandbox: Sandbox | AsyncSandbox) -> list[BaseTool]:
    """Return LangChain tools that run commands and work on files in a box.

    A tool raises only if the box has ended or the call is cancelled. Any other failure reaches the model as
    a `ToolMessage` whose status is "error".

    Args:
        sandbox: The box to work in. Either kind serves sync and async agents. You still have to close it.

    Example:
        ```python
        agent = create_agent(model, sandlot_langchain.tools(box))
        ```
    """
    if not isinstance(sandbox, Sandbox | AsyncSandbox):
        raise InvalidArgument(f"sandbox must be a Sandbox or an AsyncSandbox, not {type(sandbox).__name__}.")
    return [SandlotTool.of(tool, sandbox.aio) for tool in TOOLS]


class _Failed(ToolException):
    """A failed tool call, with its text and images."""

    def __init__(self, result: ToolResult) -> None:
        super().__init__(result.text)
        self.content = _content(result)


class SandlotTool(BaseTool):
    """One of sandlot's tools, bound to a box."""

    # Private, so that LangChain doesn't try to serialise them for its traces.
    _tool: Tool = PrivateAttr()
    _box: AsyncSandbox = PrivateAttr()

    @classmethod
    def of(cls, tool: Tool, box: AsyncSandbox) -> "SandlotTool":
        bound = cls(
            name=tool.name,
            description=tool.description,
            args_schema=tool.input_schema,
            metadata={"read_only": tool.read_only},
            handle_tool_error=lambda error: error.content if isinstance(error, _Failed) else str(error),
        )
        bound._tool, bound._box = tool, box
        return bound

    def get_input_schema(self, config: RunnableConfig | None = None) -> type[BaseModel]:
        # Given a JSON Schema, LangChain would answer with a model that names no argument.
        schema = self._tool.input_schema
        fields: dict[str, Any] = {
            name: (Any, Field(... if name in schema.get("required", ()) else None, json_schema_extra=part))
            for name, part in schema["properties"].items()
        }
        return create_model(self.name, **fields)

    def _parse_input(self, tool_input: str | dict[str, Any], tool_call_id: str | None) -> dict[str, Any]:
        # A bare string is the first argument, as it is for LangChain's own tools.
        return {next(iter(self.args)): tool_input} if isinstance(tool_input, str) else tool_input

    def _run(self, /, **arguments: Any) -> Content:
        return run_sync(self._arun(**arguments))

    async def _arun(self, /, **arguments: Any) -> Content:
        result = await self._tool.call(self._box, arguments)
        if result.is_error:
            raise _Failed(result)
        return _content(result)


def _content(result: ToolResult) -> Content:
    if not result.images:
        return result.text
    images = (
        {"type": "image", "base64": base64.b64encode(image.data).decode(), "mime_type": image.media_type}
        for image in result.images
    )
    return [{"type": "text", "text": result.text}, *images]
