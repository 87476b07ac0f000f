"""Boxes on Daytona: microVMs, made through its v2 API. See docs/daytona.md."""

from importlib.util import find_spec

from sandlot import Unavailable

if find_spec("daytona") is None:
    raise Unavailable("The daytona provider needs its extra. In your sandlot clone: pip install '.[daytona]'")

from .service import DaytonaProvider

__all__ = ["DaytonaProvider"]
