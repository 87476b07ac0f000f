"""Loads all the code that a detached keeper may need once its box is running.

Such a keeper can outlive its installation: sandlot may be upgraded, or its virtual environment deleted. A
late import would then fail, or mix two versions.
"""

import importlib
import pkgutil

from ..boxes.shell import channel
from ..boxes.stream import loader
from ..network.proxy.authority import Authority
from .python import kernel_process

# What the keeper imports late. Transfers and audit reports run in its clients, and a provider is loaded
# when its box starts.
_PACKAGES = ("sandlot.boxes.plain", "sandlot.boxes.shell", "sandlot.network")
_MODULES = ("sandlot.keeper.rpc.connection", "sandlot.transfer.box.pending", "idna.uts46data")


def preload() -> None:
    for name in _PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            importlib.import_module(module.name)
    for name in _MODULES:
        importlib.import_module(name)
    # cryptography imports parts of itself on first use.
    Authority("preload").context_for("localhost")
    # These read programs that are sent into boxes, and cache them.
    kernel_process.sources()
    loader.payload()
    for script in ("request", "runner", "server"):
        channel.script(script)
