"""`create(packages=..., setup=...)`: done once with package access, and kept as a snapshot."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import shutil
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..base.errors import InvalidArgument, SandlotError, Unavailable, Unsupported
from ..base.loop import in_thread, uncancelled
from ..images import store
from ..model import arguments
from ..model.results import CommandFailed
from ..model.spec import Spec
from ..network.access import AccessRequest, ResolvedAccess
from ..providers import discovery
from ..state import snapshot_records
from . import create as starting
from . import setup_cache
from .local import LocalKeeper

if TYPE_CHECKING:
    from ..api.async_sandbox import AsyncSandbox
    from ..providers.base import Provider

_TIME = 1800
_turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Recipe:
    packages: tuple[str, ...]
    command: str | list[str] | None
    key: bytes | None = field(default=None, repr=False)
    """The caller's own key for the cache, which a kept box's keeper must use too."""

    def snapshot_id(self, provider: Provider, spec: Spec, access: AccessRequest) -> str:
        """This blocks."""
        inputs: dict[str, object] = {
            "packages": sorted(self.packages),
            "command": self.command,
            "python": sys.version_info[:2],
            "provider": [provider.name, provider.snapshot_scope(spec)],
            "options": {name: value for name, value in spec.options.items() if name not in ("pull", "lease")},
            # A command may read any variable, and pip only its own.
            "env": {
                name: value for name, value in spec.env.items() if self.command or name.startswith("PIP_")
            },
            "mounts": {target: str(source) for target, source in spec.mounts.items()},
            "start": [spec.snapshot, spec.image],
        }
        if spec.image and os.path.isabs(spec.image):
            inputs["image"] = store.identify(spec.image).stamp()
        if provider.billed:
            # A service's snapshot fixes the size of the boxes that start from it.
            inputs["limits"] = dict(spec.limits)
        return setup_cache.snapshot_id(inputs, access, self.key)


def make_recipe(packages: object, setup: object, access: AccessRequest) -> Recipe | None:
    given = [packages] if isinstance(packages, str) else [] if packages is None else packages
    if not isinstance(given, Iterable):
        raise InvalidArgument(f"packages must be a list of names, not {packages!r:.80}.")
    names = tuple(arguments.text("An entry in packages", name).strip() for name in given)
    if wrong := [name for name in names if not name or name.startswith("-")]:
        raise InvalidArgument(f"packages: {wrong[0]!r} is not a package. For pip's options, use setup.")
    try:
        command = arguments.command(setup) if setup else None
    except InvalidArgument as error:
        raise InvalidArgument(f"setup: {error}") from None
    return Recipe(names, command, setup_cache.private_key(access.secrets)) if names or command else None


async def create(
    keeper: LocalKeeper, providers: list[Provider], spec: Spec, access: AccessRequest, recipe: Recipe
) -> None:
    """On the I/O thread: start a box from the recipe's snapshot, making that first if need be."""

    async def attempt(provider: Provider) -> None:
        try:
            await _create(keeper, provider, spec, access, recipe)
        except Unavailable as error:
            # A keeper takes one box, so it is too late to try another provider.
            if keeper.id and len(providers) > 1:
                raise SandlotError(str(error)) from error
            raise

    await discovery.first(providers, spec, attempt)


async def _create(
    keeper: LocalKeeper, provider: Provider, spec: Spec, access: AccessRequest, recipe: Recipe
) -> None:
    from ..api.async_sandbox import AsyncSandbox

    snapshot_id = await in_thread(lambda: recipe.snapshot_id(provider, spec, access))
    grant = ResolvedAccess(seed=snapshot_id) if access.asked else None
    # So that twenty boxes that are asked for at once install once.
    async with _turns.setdefault(snapshot_id, asyncio.Lock()):
        # A name that is pulled again may lead to another image.
        if spec.options.get("pull") or (record := snapshot_records.find(snapshot_id)) is None:
            await in_thread(lambda: setup_cache.delete_unreachable(provider.name))
            await starting.create(keeper, [provider], spec, grant, access)
            keeper.history.require()
            await _follow(AsyncSandbox(keeper), recipe)
            await uncancelled(keeper.history.snapshot(snapshot_id, None, alone=True))
            return
    await starting.create(
        keeper, [provider], dataclasses.replace(spec, snapshot=record["state"]), grant, access
    )


async def _follow(box: AsyncSandbox, recipe: Recipe) -> None:
    steps: dict[str, str | list[str] | None] = {
        "packages": ["pip", "install", "--no-cache-dir", *recipe.packages] if recipe.packages else None,
        "setup": recipe.command,
    }
    async with contextlib.AsyncExitStack() as grants:
        await grants.enter_async_context(box.grant(network="@pip"))
        for preset, client in (("@npm", "npm"), ("@apt", "apt-get")) if recipe.command else ():
            if shutil.which(client):
                with contextlib.suppress(Unsupported):
                    await grants.enter_async_context(box.grant(network=preset))
        for name, command in steps.items():
            try:
                if command:
                    (await box.run(command, timeout=_TIME)).check()
            except CommandFailed as error:
                raise CommandFailed(f"{name} failed, so no box was made. {error}", error.result) from None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.clear)
