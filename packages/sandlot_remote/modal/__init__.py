"""Boxes that are Modal Sandboxes. See docs/modal.md."""

from importlib.util import find_spec

if find_spec("modal") is None:
    raise ImportError("Modal's SDK is not installed. In your sandlot clone: pip install '.[modal]'")

from .service import ModalProvider

__all__ = ["ModalProvider"]
