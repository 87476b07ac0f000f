"""Boxes that are Modal Sandboxes. See docs/modal.md."""

from importlib.util import find_spec

from sandlot import Unavailable

if find_spec("modal") is None:
    raise Unavailable("The modal provider needs Modal's SDK. In your sandlot clone: pip install '.[modal]'")

from .service import ModalProvider

__all__ = ["ModalProvider"]
