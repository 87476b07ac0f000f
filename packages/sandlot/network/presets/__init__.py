"""Resolves presets such as `@pip` to the registries that this machine's own package clients use.

Each preset is the module of its name, whose `configure` fills in a `Preset`.
"""

import contextlib
import importlib
import os
import re

from ...base.errors import InvalidArgument, Unsupported
from .preset import Preset

_MIRROR_VARIABLES = re.compile(r"CARGO_REGISTRIES_.*|GO(NO)?(PROXY|SUMDB)|GOPRIVATE|CONDA_.*CHANNEL.*")


def resolve_preset(name: str, *, on_image: bool = False) -> Preset:
    """Read a client's settings. This blocks, and each call makes new placeholders."""
    preset = Preset(name, on_image=on_image)
    try:
        importlib.import_module(f"{__name__}.{name[1:]}").configure(preset)
    except ValueError as error:
        # Another error's text may quote a password.
        why = (
            str(error).removeprefix(f"{name}: ")
            if isinstance(error, InvalidArgument)
            else "A URL is malformed."
        )
        raise Unsupported(f"network: {name} can't use this machine's settings. {why}") from None
    if not preset.rules:
        raise Unsupported(f"network: {name} found no web address in this machine's settings. Name the hosts.")
    return preset


def mirror_settings() -> list[str]:
    """The variables and files on which `@cargo`, `@go`, `@maven` and `@conda` depend, for a cache key."""
    from . import cargo, conda, go, maven

    found = sorted(f"{name}={os.environ[name]}" for name in filter(_MIRROR_VARIABLES.fullmatch, os.environ))
    for file in (*cargo.files(), *go.files(), *maven.files(), *conda.files()):
        with contextlib.suppress(OSError):
            found.append(file.read_bytes().hex())
    return found
