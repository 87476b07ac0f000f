"""A sandlot box as tools for any LangChain or LangGraph agent."""

from importlib.util import find_spec

if find_spec("langchain_core") is None:
    raise ImportError(
        "This needs sandlot's langchain extra. In your sandlot clone: pip install '.[langchain]'"
    )

from ._tools import tools

__all__ = ["tools"]
