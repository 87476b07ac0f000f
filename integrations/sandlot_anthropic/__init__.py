"""Claude's own bash and text editor tools, run in a sandlot box, for the anthropic SDK's tool runner."""

from importlib.util import find_spec

if find_spec("anthropic") is None:
    raise ImportError(
        "This needs sandlot's anthropic extra. In your sandlot clone: pip install '.[anthropic]'"
    )

from ._tools import async_tools, tools

__all__ = ["async_tools", "tools"]
