"""`create(packages=..., setup=...)`: run once with access to package mirrors, and cached as a snapshot."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import shutil
import weakref
from collections.abc import Awaitable, Callable

from ..base.errors import SandlotError, Unavailable, Unsupported
from ..base.loop import in_thread, uncancelled
from ..boxes.interface import Command
from ..model.results import CommandFailed
from ..network.access import make_access
from ..providers import discovery
from ..providers.base import Provider
from ..state import snapshot_records
from .interface import CreateRequest, Keeper
from .recipe import Recipe, unreachable_snapshots
from .snapshots import SnapshotManager, delete_snapshot

_TIMEOUT = 1800
_MAX_OUTPUT = 1 << 20
# One for each snapshot id, so that twenty boxes that are created at once install once.
_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


async def create(
    keeper: Keeper,
    snapshots: SnapshotManager,
    request: CreateRequest,
    start_box: Callable[[CreateRequest], Awaitable[None]],
) -> None:
    """Start the keeper's box from the recipe's snapshot. If there is none, run the recipe and take it."""
    spec, recipe = request.spec, request.recipe
    assert recipe is not None

    async def create_with(provider: Provider) -> None:
        snapshot_id = await in_thread(lambda: recipe.snapshot_id(provider, spec))
        access = request.access and request.access.with_seed(snapshot_id)
        async with _locks.setdefault(snapshot_id, asyncio.Lock()):
            # An image name that is pulled again may lead to another image.
            record = None if spec.options.get("pull") else snapshot_records.find(snapshot_id)
            if record is None:
                await in_thread(lambda: _delete_unreachable(provider.name))
                await start_box(CreateRequest([provider], spec, access))
                snapshots.require_support()
                await _run_recipe(keeper, recipe)
                await uncancelled(snapshots.snapshot(snapshot_id, None, restart=True))
                return
        cached = dataclasses.replace(spec, snapshot=record["state"])
        await start_box(CreateRequest([provider], cached, access))

    async def attempt(provider: Provider) -> None:
        try:
            await create_with(provider)
        except Unavailable as error:
            # A keeper adopts only one box, so it is too late to try another provider.
            if keeper.id and len(request.providers) > 1:
                raise SandlotError(str(error)) from error
            raise

    await discovery.first(request.providers, spec, attempt)


async def _run_recipe(keeper: Keeper, recipe: Recipe) -> None:
    steps: dict[str, str | list[str] | None] = {
        "packages": ["pip", "install", "--no-cache-dir", *recipe.packages] if recipe.packages else None,
        "setup": recipe.command,
    }
    async with contextlib.AsyncExitStack() as grants:

        async def grant(preset: str) -> None:
            grants.push_async_callback(keeper.revoke, preset)
            await keeper.grant(preset, make_access(preset, ()))

        await grant("@pip")
        for preset, client in (("@npm", "npm"), ("@apt", "apt-get")):
            if recipe.command and shutil.which(client):
                with contextlib.suppress(Unsupported):
                    await grant(preset)
        for name, command in steps.items():
            try:
                if command:
                    (await keeper.job(Command(command=command), _MAX_OUTPUT).run(_TIMEOUT, None)).check()
            except CommandFailed as error:
                raise CommandFailed(f"{name} failed, so no box was made. {error}", error.result) from None


def _delete_unreachable(provider: str) -> None:
    for snapshot_id in unreachable_snapshots(provider):
        try:
            delete_snapshot(provider, snapshot_id)
        except SandlotError as error:
            logging.getLogger("sandlot").warning("The setup %s was not deleted: %s", snapshot_id, error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)
