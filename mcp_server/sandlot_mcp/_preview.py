"""What a server's boxes are like. Clients ask for the tools and the instructions before any box exists."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from sandlot import AsyncSandbox, internal
from sandlot.config import needs_building

_LIMITS = ("cpus", "memory", "disk", "pids")
# From the names of the folders, since importlib.metadata takes as long again as the box's start.
_INVENTORY = """
import os, sys
names = [name for folder in sys.path if os.path.isdir(folder) for name in os.listdir(folder)]
found = {name.split("-")[0].lower() for name in names if name.endswith((".dist-info", ".egg-info"))}
print("%d.%d" % sys.version_info[:2], *sorted(found))
"""


@dataclass(frozen=True, kw_only=True)
class BoxPreview:
    """What is known of a box. A field that is empty may only be unknown."""

    isolation: str
    capabilities: frozenset[str]
    network: str | tuple[str, ...]
    secrets: tuple[str, ...]
    limits: Mapping[str, str]
    deny: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    workdir: str = ""
    python: str = ""
    packages: tuple[str, ...] = ()
    is_billed: bool = False
    has_setup: bool = False
    """Whether a real box takes a slow step that this preview has left out."""


async def predict_box(create: Mapping[str, Any]) -> BoxPreview:
    """Create a trial box, which also shows bad settings at start-up. A billed provider is only inspected."""
    # A set-up is left out, since clients give up on a server that is slow to start.
    slow = ["requirements", "packages", "setup"]
    if is_built := bool(create.get("image") and needs_building(create["image"])):
        slow += ["image", "build_args", "build_target", "build_context", "user"]
    has_setup = any(create.get(name) for name in slow)
    if provider := _billed(create.get("provider") or os.environ.get("SANDLOT_PROVIDER", "")):
        return BoxPreview(
            isolation=provider.isolation,
            capabilities=provider.capabilities,
            network=_network(create),
            secrets=tuple(secret.name for secret in create.get("secrets", ())),
            limits={name: str(create[name]) for name in _LIMITS if name in create},
            is_billed=True,
            has_setup=has_setup,
        )
    bare = {name: value for name, value in create.items() if name not in (*slow, "push")}
    async with await AsyncSandbox.create(**bare) as trial:
        preview = dataclasses.replace(await preview_of(trial), has_setup=has_setup)
    return dataclasses.replace(preview, workdir="", python="", packages=()) if is_built else preview


async def preview_of(box: AsyncSandbox) -> BoxPreview:
    info, words = box.info, []
    if "python" in info.capabilities:
        with internal("list the Python packages"):
            words = (await box.run(["python", "-c", _INVENTORY], cwd="/", timeout=10)).stdout.split()
    # A kept box has run untrusted code, which must not get to write a model's instructions.
    words = [word for word in words if re.fullmatch(r"[a-z0-9][a-z0-9_.]{0,29}", word)]
    limited = [name for name, limit in info.limits.items() if limit.value is not None]
    return BoxPreview(
        isolation=info.isolation,
        capabilities=info.capabilities,
        network=info.network,
        secrets=tuple(info.secrets),
        limits={name: info.describe_limit(name).partition(" (")[0] for name in limited},
        deny=info.deny,
        mounts=info.mounts,
        workdir=box.workdir,
        python=words[0] if words else "",
        packages=tuple(words[1:]),
    )


def _billed(name: str) -> Any:
    """Return the provider's class if its boxes cost money, or else None."""
    for entry in entry_points(group="sandlot.providers", name=name.strip().lower()) if name else ():
        try:
            provider = entry.load()
        except ImportError:
            # The trial fails too, and says what to install.
            return None
        return provider if provider.billed else None
    return None


def _network(create: Mapping[str, Any]) -> str | tuple[str, ...]:
    given = create.get("network") or ()
    hosts = [given] if isinstance(given, str) else list(given)
    hosts += [host for secret in create.get("secrets", ()) for host in secret.hosts]
    if "public" in hosts:
        return "public"
    return tuple(dict.fromkeys(host for host in hosts if host != "none")) or "none"
