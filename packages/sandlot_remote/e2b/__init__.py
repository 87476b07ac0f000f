"""Boxes in E2B's microVMs. See docs/e2b.md."""

from importlib.util import find_spec

from sandlot import Unavailable

if find_spec("e2b") is None:
    raise Unavailable("The e2b provider needs E2B's SDK. In your sandlot clone: pip install '.[e2b]'")

from .service import E2BProvider

__all__ = ["E2BProvider"]
