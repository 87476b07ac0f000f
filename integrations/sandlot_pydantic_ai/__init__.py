"""A sandlot box as a Pydantic AI workspace."""

from importlib.util import find_spec

if find_spec("pydantic_ai") is None:
    raise ImportError(
        "This needs sandlot's pydantic-ai extra. In your sandlot clone: pip install '.[pydantic-ai]'"
    )

from ._backend import SandlotWorkspaceBackend
from ._capability import SandlotWorkspace

__all__ = ["SandlotWorkspace", "SandlotWorkspaceBackend"]
