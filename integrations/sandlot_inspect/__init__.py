"""sandlot boxes as Inspect AI's sandboxes."""

from importlib.util import find_spec

if find_spec("inspect_ai") is None:
    raise ImportError("This needs sandlot's inspect extra. In your sandlot clone: pip install '.[inspect]'")

from ._config import SandlotConfig
from ._environment import SandlotEnvironment

__all__ = ["SandlotConfig", "SandlotEnvironment"]
