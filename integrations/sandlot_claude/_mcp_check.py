"""Finds the MCP servers that a box can't reach. The CLI shows those only as `needs-auth` or `failed`.

This does not import the SDK, which is slow.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from sandlot import AsyncSandbox, TooLarge, internal, printable, why_blocked

_MAX_CONFIG = 1 << 20
_MAX_SERVERS = 100
_LOCALHOST = ("localhost", "127.0.0.1", "::1")
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]{0,2000}))?\}")
_LISTENING = re.compile(rb":([0-9A-F]{4}) 0+:0000 0A ")


def parse_servers(config: str | bytes) -> dict[str, Any]:
    """Return the servers in text such as a `.mcp.json`. The CLI itself reports a malformed one."""
    try:
        return dict(json.loads(config)["mcpServers"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}


async def read_servers(box: AsyncSandbox, path: str) -> dict[str, Any]:
    """Return the servers in a file of the box, or none if it can't be read."""
    with contextlib.suppress(OSError, TooLarge), internal("read the MCP servers' settings"):
        return parse_servers(await box.files.read(path, length=_MAX_CONFIG))
    return {}


async def blocked_servers(
    box: AsyncSandbox, servers: Mapping[str, Any], env: Mapping[str, str] | None = None
) -> list[str]:
    """Return a printable message for each HTTP or SSE server that the box can't reach. No request is made.

    `servers` is an `mcpServers` table, which may come from the box. `env` fills the variables in its URLs.
    """
    messages = []
    for name, server in list(servers.items())[:_MAX_SERVERS]:
        url = server.get("url") if isinstance(server, Mapping) else None
        if isinstance(url, str):
            url = _VARIABLE.sub(lambda match: (env or {}).get(match[1], match[2] or match[0]), url[:2000])
            if why := why_blocked(url, box.info, box=box.id) or await _why_not_local(box, url):
                intro = f"The MCP server {name!r:.80} is blocked, and shows as needs-auth or failed."
                messages.append(printable(f"{intro} {why}"))
    return messages


async def _why_not_local(box: AsyncSandbox, url: str) -> str:
    """Explain a URL on localhost that leads neither to the host nor to a server in the box."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return ""
    if parts.hostname not in _LOCALHOST or box.info.network == "host":
        return ""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), internal("look for an MCP server in the box"):
            if b"%04X" % port in _LISTENING.findall(
                await box.files.read(f"/proc/net/{table}", length=_MAX_CONFIG)
            ):
                return ""
    # Under Docker's name for the host, the policy is asked about the host's port.
    why = why_blocked(f"http://host.docker.internal:{port}", box.info, box=box.id)
    return why and f"In a box, localhost is the box itself, where nothing listens on port {port}. {why}"
