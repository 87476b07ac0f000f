"""A sandlot box as a Harbor environment."""

from importlib.util import find_spec

if find_spec("harbor") is None:
    raise ImportError("This needs sandlot's harbor extra. In your sandlot clone: pip install '.[harbor]'")

from ._environment import SandlotEnvironment
from ._options import SandlotOptions

__all__ = ["SandlotEnvironment", "SandlotOptions"]
