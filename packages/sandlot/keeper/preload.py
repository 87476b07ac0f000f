"""Loads all that a detached keeper may ever need of sandlot and its dependencies.

Such a keeper can outlive its installation: sandlot may be upgraded, or its virtual environment deleted. A
late import would then fail, or mix two versions.
"""

import importlib
import pkgutil

_PACKAGES = (
    "audit",
    "base",
    "boxes",
    "images",
    "keeper",
    "model",
    "network",
    "providers.local",
    "providers.stream_provider",
    "state",
    "transfer",
)
# Only a client makes the report, whose template engine is slow to load. The kernel runs in the box.
_NOT_NEEDED = {"sandlot.audit.report.html", "sandlot.keeper.kernel"}


def preload() -> None:
    """A provider's own package is left out, since it is loaded when its box starts."""
    for name in _PACKAGES:
        _import_all(f"sandlot.{name}")
    importlib.import_module("idna.uts46data")

    from ..boxes.shell import channel
    from ..boxes.stream import loader
    from ..network.proxy.authority import Authority
    from .python import kernel_process

    # cryptography imports parts of itself on first use.
    Authority("preload").context_for("localhost")
    # These read programs that are sent into boxes, and cache them.
    kernel_process.sources()
    loader.payload()
    for script in ("request", "runner", "server"):
        channel.script(script)


def _import_all(name: str) -> None:
    module = importlib.import_module(name)
    for child in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
        if child.name not in _NOT_NEEDED:
            _import_all(child.name)
