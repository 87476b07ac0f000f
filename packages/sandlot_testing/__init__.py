"""For testing agents and providers: a scripted model, record and replay, fixtures, and conformance."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ._script import Reply, Request, ToolCall
from ._scripted_model import ScriptedModel

if TYPE_CHECKING:
    from ._cassette import CassetteError
    from ._recorded_model import RecordedModel
    from .conformance import ProviderConformance

__all__ = [
    "CassetteError",
    "ProviderConformance",
    "RecordedModel",
    "Reply",
    "Request",
    "ScriptedModel",
    "ToolCall",
]

# Each name's module, and what that needs. The scripted model is also used where these are not installed.
_LAZY = {
    "CassetteError": ("._cassette", ["vcr"]),
    "ProviderConformance": (".conformance", ["pytest"]),
    "RecordedModel": ("._recorded_model", ["vcr", "httpx"]),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, needs = _LAZY[name]
    if not all(map(find_spec, needs)):
        raise ImportError(
            "This needs sandlot's testing extra. In your sandlot clone: pip install '.[testing]'"
        )
    return getattr(import_module(module, __name__), name)
