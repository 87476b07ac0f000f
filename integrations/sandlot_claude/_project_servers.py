"""Says which of a project's MCP servers won't work in its box, and what would fix that."""

import posixpath
from collections.abc import Mapping
from typing import Any

from sandlot import AsyncSandbox, internal, printable

from ._mcp_check import blocked_servers, read_servers

# Each of these downloads the server before it starts it.
_REGISTRIES = {"npx": "@npm", "bunx": "@npm", "uvx": "@pip", "pipx": "@pip"}
_TOOLS = {
    "node": "node",
    "npx": "node",
    "uv": "uv",
    "uvx": "uv",
    "cargo": "cargo",
    "go": "go",
    "java": "java",
}
_MISSING = 'for name; do command -v "$name" >/dev/null || printf "%s\\0" "$name"; done'
_MAX_SERVERS = 20


async def server_problems(box: AsyncSandbox, cwd: str, env: Mapping[str, str]) -> list[str]:
    """Return a message for each such server in the `.mcp.json` of `cwd`, or of the box's working folder."""
    servers: dict[str, Any] = {}
    for folder in dict.fromkeys((".", cwd)):
        servers |= await read_servers(box, posixpath.join(folder, ".mcp.json"))
    problems = await blocked_servers(box, servers, env)
    programs = {
        name: server["command"]
        for name, server in list(servers.items())[:_MAX_SERVERS]
        if isinstance(server, dict) and _is_plain(server.get("command"))
    }
    if not programs:
        return problems
    with internal("look for the MCP servers' programs"):
        missing = await box.run(["sh", "-c", _MISSING, "sh", *programs.values()], cwd=cwd, timeout=60)
    for name, program in programs.items():
        intro = printable(f"The MCP server {name!r:.80} needs {program!r:.80}")
        if program in missing.stdout.split("\0"):
            how = f"--tool {_TOOLS[program]}" if program in _TOOLS else "a --setup that installs it"
            problems.append(f"{intro}, which the box lacks. Have Claude install it, or add --new and {how}.")
        elif program in _REGISTRIES and box.info.network == "none":
            problems.append(f"{intro}, which can't download it. Add --allow {_REGISTRIES[program]}.")
    return problems


def _is_plain(command: object) -> bool:
    """Whether this names a program, with no variable that the CLI would expand."""
    return (
        isinstance(command, str) and 0 < len(command) < 1000 and command.isprintable() and "$" not in command
    )
