"""`with_sandbox_tools`: the agent's loop runs on the host, and its tools run in the box."""

import base64
import dataclasses
import os
import sys
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, SdkMcpTool, ToolAnnotations, create_sdk_mcp_server

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, run_sync, state_folder
from sandlot.tools import TOOLS, Tool

from . import _project_context
from ._access import as_async
from ._transport import MAX_MESSAGE_SIZE

_SERVER = "sandbox"
_APPEND = "append-system-prompt"
# The system prompt is one argument of the CLI. Linux allows 128 KiB for each, and Windows 32 for all.
_MAX_PROMPT = (24 if sys.platform == "win32" else 120) << 10


def with_sandbox_tools(
    options: ClaudeAgentOptions | None,
    sandbox: Sandbox | AsyncSandbox,
    *,
    project: bool | str | os.PathLike[str] = False,
) -> ClaudeAgentOptions:
    """Return a copy of `options` whose built-in tools are replaced by tools that work in a box.

    No host file reaches the model: settings, CLAUDE.md, memory, skills, plugins and `@path` in prompts are
    turned off, and the CLI runs in an empty folder. Your MCP servers and hooks stay, and run on the host.

    Args:
        options: Options for the SDK's own `query` or `ClaudeSDKClient`, or None for the defaults.
        sandbox: The box to work in. You still have to close it.
        project: Give the agent the CLAUDE.md, rules and skills of this folder in the box, or with True of
            its working folder. They are read now, as text: nothing in them runs on the host.

    Raises:
        InvalidArgument: `options.mcp_servers` is not a dict, or already has a server named "sandbox", or
            `project` is not a folder in the box.
    """
    box, options = as_async(sandbox), options or ClaudeAgentOptions()
    servers = options.mcp_servers
    if not isinstance(servers, dict) or _SERVER in servers:
        raise InvalidArgument(f"options.mcp_servers must be a dict that has no {_SERVER!r} of its own.")
    tools = list(TOOLS)
    if project is not False and project is not None:
        options, skills = _with_project(options, box, project)
        tools += [_project_context.skill_tool(skills)] if skills else []
    server = create_sdk_mcp_server(_SERVER, tools=[_adapt(tool, box) for tool in tools])
    # Allowed without asking, since they are confined, unless the user wants to be asked.
    allowed = [] if options.can_use_tool else [f"mcp__{_SERVER}__{tool.name}" for tool in tools]
    empty = state_folder("empty")
    return dataclasses.replace(
        options,
        tools=[],
        mcp_servers={**servers, _SERVER: server},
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


def _with_project(
    options: ClaudeAgentOptions, box: AsyncSandbox, project: object
) -> tuple[ClaudeAgentOptions, dict[str, str]]:
    """Return `options` with the project's instructions at the end of the system prompt, and its skills."""
    if project is not True and not isinstance(project, str | os.PathLike):
        raise InvalidArgument(f"project must be True or a folder in the box, not {type(project).__name__}.")
    prompt: Any = options.system_prompt
    own = options.extra_args.get(_APPEND) or ""
    if isinstance(prompt, dict) and "append" in prompt:
        # The CLI would keep only the last of two such flags.
        prompt = dict(prompt)
        own = "\n\n".join(filter(None, [prompt.pop("append"), own]))
    folder = "." if project is True else os.fsdecode(project)
    wanted = options.skills if isinstance(options.skills, list) else None
    size = max(_MAX_PROMPT - len(own.encode()), 4000)
    context = run_sync(_project_context.load(box, folder, wanted, size))
    if not context.prompt:
        return options, {}
    extra_args = {**options.extra_args, _APPEND: f"{own}\n\n{context.prompt}".lstrip()}
    return dataclasses.replace(options, system_prompt=prompt, extra_args=extra_args), context.skills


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
