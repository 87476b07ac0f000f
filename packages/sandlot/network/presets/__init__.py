"""Resolves presets such as `@pip` to the registries that this machine's own package clients use.

Each preset is the module of its name, whose `configure` fills in a `Preset`.
"""

import importlib

from ...base.errors import Unsupported
from .preset import Preset


def resolve_preset(name: str, *, on_image: bool = False) -> Preset:
    """Read a client's settings. This blocks, and each call makes new placeholders."""
    preset = Preset(name, on_image=on_image)
    importlib.import_module(f"{__name__}.{name[1:]}").configure(preset)
    if not preset.rules:
        raise Unsupported(f"network: {name} found no web address in this machine's settings. Name the hosts.")
    return preset
