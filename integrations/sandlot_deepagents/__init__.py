"""A sandlot box as the backend of a deep agent: its loop runs on the host, and its tools in the box."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._backend import SandlotBackend
    from ._forks import ForkMiddleware
    from ._threads import ThreadBackend

__all__ = ["ForkMiddleware", "SandlotBackend", "ThreadBackend"]
_MODULES = {"ForkMiddleware": "._forks", "SandlotBackend": "._backend", "ThreadBackend": "._threads"}


def __getattr__(name: str) -> object:
    # deepagents takes seconds to import, so it is loaded only when one of these names is used.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("deepagents") is None:
        raise ImportError(
            "This needs sandlot's deepagents extra. In your sandlot clone: pip install '.[deepagents]'"
        )
    return getattr(import_module(_MODULES[name], __name__), name)
