"""A new box, from checked arguments to a keeper that has it: in this process, or detached if it is kept."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from ..base.errors import InvalidArgument
from ..base.loop import run_all
from ..model.spec import Spec
from ..network.access import AccessRequest, ResolvedAccess
from ..providers import discovery
from ..providers.base import Provider
from . import create as starting
from . import setup
from .interface import Keeper
from .local import LocalKeeper

_FORKS_AT_ONCE = 16


@dataclass(frozen=True)
class Order:
    providers: list[Provider]
    spec: Spec
    access: AccessRequest | None = None
    grant: ResolvedAccess | None = None
    """A fork's, which is worked out already."""
    recipe: setup.Recipe | None = None


def new_keeper(*, keep: bool) -> Keeper:
    if not keep:
        return LocalKeeper()
    from .rpc.client import RemoteKeeper

    return RemoteKeeper()


async def fulfil(keeper: Keeper, order: Order) -> None:
    """On the I/O thread. If this fails or is cancelled, the caller destroys `keeper`."""
    if not isinstance(keeper, LocalKeeper):
        from .rpc import daemon

        await daemon.create(keeper, order)
        return
    if order.recipe:
        assert order.access is not None
        await setup.create(keeper, order.providers, order.spec, order.access, order.recipe)
    else:
        grant = order.grant or (ResolvedAccess() if order.access and order.access.asked else None)
        await starting.create(keeper, order.providers, order.spec, grant, order.access)
    await starting.confirm(keeper)


async def wrap(keeper: Keeper, provider: Provider, native: object) -> None:
    assert isinstance(keeper, LocalKeeper)
    await starting.wrap(keeper, provider, native)


async def fork(
    parent: Keeper, children: list[Keeper], access: AccessRequest | None, terms: Callable[[Spec], Spec]
) -> None:
    """On the I/O thread, and not to be cancelled. If this fails, the caller destroys `children`."""
    turns = asyncio.Semaphore(_FORKS_AT_ONCE)

    async def create(child: Keeper) -> None:
        async with turns:
            await fulfil(child, dataclasses.replace(order, grant=origin.grant and origin.grant.copy()))
            await child.transfers.inherit(baselines)
            for source in origin.shared:
                # It may have been deleted on the host since.
                with contextlib.suppress(InvalidArgument):
                    await child.share(source)

    async with parent.origin(len(children), access) as origin:
        baselines = await parent.transfers.state()
        order = Order([discovery.load(origin.provider)], terms(origin.spec))
        await run_all(map(create, children))
