"""Predicts what the server's boxes will be like, since clients list its tools before any box exists."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from sandlot import AsyncSandbox


@dataclass(frozen=True)
class BoxPreview:
    """The fields of `Info` that decide which tools are offered and what the model is told."""

    isolation: str
    capabilities: frozenset[str]
    network: str | tuple[str, ...]
    secrets: tuple[str, ...]


async def predict_box(create: Mapping[str, Any]) -> BoxPreview:
    """Create a trial box, which also shows bad settings at start-up. A billed provider is only inspected."""
    if provider := _billed(create.get("provider") or os.environ.get("SANDLOT_PROVIDER", "")):
        names = tuple(secret.name for secret in create.get("secrets", ()))
        return BoxPreview(provider.isolation, provider.capabilities, _network(create), names)
    # A set-up is left for the first call, since clients give up on a server that is slow to start.
    bare = {name: value for name, value in create.items() if name not in ("packages", "setup")}
    async with await AsyncSandbox.create(**bare) as trial:
        info = trial.info
    return BoxPreview(info.isolation, info.capabilities, info.network, tuple(info.secrets))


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
