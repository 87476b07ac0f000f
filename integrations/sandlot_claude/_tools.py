"""`with_sandbox_tools`: the agent's loop runs on the host, and its tools run in the box."""

import base64
import dataclasses
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, SdkMcpTool, ToolAnnotations, create_sdk_mcp_server

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, state_folder
from sandlot.tools import TOOLS, Tool

from ._access import as_async
from ._transport import MAX_MESSAGE_SIZE

_SERVER = "sandbox"


def with_sandbox_tools(
    options: ClaudeAgentOptions | None, sandbox: Sandbox | AsyncSandbox
) -> ClaudeAgentOptions:
    """Return a copy of `options` whose built-in tools are replaced by tools that work in a box.

    No host file reaches the model: settings, CLAUDE.md, memory, skills, plugins and `@path` in prompts are
    turned off, and the CLI runs in an empty folder. Your MCP servers and hooks stay, and run on the host.

    Args:
        options: Options for the SDK's own `query` or `ClaudeSDKClient`, or None for the defaults.
        sandbox: The box to work in. You still have to close it.

    Raises:
        InvalidArgument: `options.mcp_servers` is not a dict, or already has a server named "sandbox".
    """
    box, options = as_async(sandbox), options or ClaudeAgentOptions()
    if not isinstance(options.mcp_servers, dict) or _SERVER in options.mcp_servers:
        raise InvalidArgument(f"options.mcp_servers must be a dict that has no {_SERVER!r} of its own.")
    server = create_sdk_mcp_server(_SERVER, tools=[_adapt(tool, box) for tool in TOOLS])
    # Allowed without asking, since they are confined, unless the user wants to be asked.
    allowed = [] if options.can_use_tool else [f"mcp__{_SERVER}__{tool.name}" for tool in TOOLS]
    empty = state_folder("empty")
    return dataclasses.replace(
        options,
        tools=[],
        mcp_servers={**options.mcp_servers, _SERVER: server},
        allowed_tools=[*options.allowed_tools, *allowed],
        strict_mcp_config=True,
        setting_sources=[],
        verbatim_prompts=True,
        skills=None,
        plugins=[],
        add_dirs=[],
        cwd=empty,
        max_buffer_size=options.max_buffer_size or MAX_MESSAGE_SIZE,
        env={
            **options.env,
            "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
            "CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1",
            # The state folder may lie in a repository, whose status the CLI would report.
            "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",
        },
    )


def _adapt(tool: Tool, box: AsyncSandbox) -> SdkMcpTool[Any]:
    async def handle(arguments: dict[str, Any]) -> dict[str, Any]:
        result = await tool.call(box, arguments)
        images = (
            {"type": "image", "data": base64.b64encode(image.data).decode(), "mimeType": image.media_type}
            for image in result.images
        )
        return {"content": [{"type": "text", "text": result.text}, *images], "is_error": result.is_error}

    # The CLI tells the model of its own folder on the host, which is not the one that counts.
    description = f"{tool.description} The sandbox's working folder is {box.workdir}."
    return SdkMcpTool(
        tool.name, description, tool.input_schema, handle, ToolAnnotations(readOnlyHint=tool.read_only)
    )
