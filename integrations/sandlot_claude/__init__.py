"""Runs a Claude Agent SDK agent in a sandlot box, or only its tools."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if find_spec("claude_agent_sdk") is None:
    raise ImportError("This needs sandlot's claude extra. In your sandlot clone: pip install '.[claude]'")

if TYPE_CHECKING:
    from ._client import SandboxClient, query
    from ._launch import LaunchResult, alaunch, launch
    from ._runs import Run, attach, start
    from ._tools import with_sandbox_tools

__all__ = [
    "LaunchResult",
    "Run",
    "SandboxClient",
    "alaunch",
    "attach",
    "launch",
    "query",
    "start",
    "with_sandbox_tools",
]

# Each is imported on first use. `sandlot claude` needs none, and the SDK takes longer to import than the
# CLI takes to start.
_MODULES = {
    "LaunchResult": "_launch",
    "Run": "_runs",
    "SandboxClient": "_client",
    "alaunch": "_launch",
    "attach": "_runs",
    "launch": "_launch",
    "query": "_client",
    "start": "_runs",
    "with_sandbox_tools": "_tools",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
