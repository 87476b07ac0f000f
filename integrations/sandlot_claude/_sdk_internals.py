"""Every private name of the SDK that sandlot uses. The extra's version range and a test guard them."""

from typing import Any

import claude_agent_sdk
from claude_agent_sdk import ClaudeAgentOptions

from sandlot import Unavailable

try:
    from claude_agent_sdk._internal import client
    from claude_agent_sdk._internal.client import InternalClient
    from claude_agent_sdk._internal.message_parser import parse_message
    from claude_agent_sdk._internal.permissions import configure_can_use_tool
    from claude_agent_sdk._internal.session_resume import materialize_resume_session
    from claude_agent_sdk._internal.sessions import _sanitize_path as project_name
    from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport
except ImportError as error:
    raise Unavailable(
        f"sandlot doesn't work with claude-agent-sdk {claude_agent_sdk.__version__}. "
        "To get one that it does, run this in your clone of sandlot: pip install '.[claude]'"
    ) from error

__all__ = [
    "InternalClient",
    "command_line",
    "leave_messages_unparsed",
    "materialize_resume_session",
    "parse_message",
    "project_name",
]


class _BundledTransport(SubprocessCLITransport):
    """Builds the command line for a CLI of the SDK's own version, which gets flags that others don't."""

    def _find_bundled_cli(self) -> str | None:
        return self._cli_path


def leave_messages_unparsed() -> None:
    """Make every `InternalClient` in this process yield the JSON that it would give to `parse_message`."""

    def check(data: dict[str, Any]) -> dict[str, Any]:
        parse_message(data)
        return data

    vars(client)["parse_message"] = check


def command_line(options: ClaudeAgentOptions, cli: str, *, bundled: bool) -> list[str]:
    transport = _BundledTransport if bundled else SubprocessCLITransport
    builder: Any = transport("", configure_can_use_tool(options))
    builder._cli_path = cli
    return list(builder._build_command())
