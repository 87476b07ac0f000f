"""Says which of a project's MCP servers won't work in its box, and what would fix that."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from sandlot import Sandbox, internal, printable, run_sync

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


def server_problems(box: Sandbox, cwd: str, env: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each server in the `.mcp.json` of `cwd`, or of the box's working folder."""
    servers: dict[str, Any] = {}
    for folder in dict.fromkeys((".", cwd)):
        servers |= run_sync(read_servers(box.aio, posixpath.join(folder, ".mcp.json")))
    yield from run_sync(blocked_servers(box.aio, servers, env))
    programs = {
        name: server["command"]
        for name, server in list(servers.items())[:_MAX_SERVERS]
        if isinstance(server, dict) and _is_plain(server.get("command"))
    }
    if not programs:
        return
    with internal("look for the MCP servers' programs"):
        missing = box.run(["sh", "-c", _MISSING, "sh", *programs.values()], cwd=cwd, timeout=60).stdout
    for name, program in programs.items():
        intro = printable(f"The MCP server {name!r:.80} needs {program!r:.80}")
        if program in missing.split("\0"):
            how = f"--tool {_TOOLS[program]}" if program in _TOOLS else "a --setup that installs it"
            yield f"{intro}, which the box lacks. Have Claude install it, or add --new and {how}."
        elif program in _REGISTRIES and box.info.network == "none":
            yield f"{intro}, which can't download it. Add --allow {_REGISTRIES[program]}."


def _is_plain(command: object) -> bool:
    """Whether this names a program, with no variable that the CLI would expand."""
    return (
        isinstance(command, str) and 0 < len(command) < 1000 and command.isprintable() and "$" not in command
    )
