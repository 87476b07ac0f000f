"""Runs a Claude Agent SDK agent in a sandlot box, or only its tools."""

from importlib.util import find_spec

if find_spec("claude_agent_sdk") is None:
    raise ImportError("This needs sandlot's claude extra. In your sandlot clone: pip install '.[claude]'")

from ._client import SandboxClient, query
from ._launch import LaunchResult, alaunch, launch
from ._tools import with_sandbox_tools

__all__ = ["LaunchResult", "SandboxClient", "alaunch", "launch", "query", "with_sandbox_tools"]
