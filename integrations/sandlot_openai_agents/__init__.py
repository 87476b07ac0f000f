"""sandlot boxes as the OpenAI Agents SDK's sandboxes."""

from importlib.util import find_spec

if find_spec("agents") is None:
    raise ImportError(
        "This needs sandlot's openai-agents extra. In your sandlot clone: pip install '.[openai-agents]'"
    )

from ._client import SandlotSandboxClient
from ._session import SandlotSandboxSession
from ._state import SandlotSandboxClientOptions, SandlotSandboxSessionState

__all__ = [
    "SandlotSandboxClient",
    "SandlotSandboxClientOptions",
    "SandlotSandboxSession",
    "SandlotSandboxSessionState",
]
