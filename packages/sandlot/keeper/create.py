"""How a keeper comes by its box: a new one, a stopped one, or one that the user made."""

import dataclasses
import logging
from collections.abc import Sequence

from ..base.errors import InvalidArgument, NotFound, ProviderError
from ..base.loop import in_thread
from ..model.spec import Spec, restore_spec
from ..network import provider_egress, stored
from ..network.access import AccessRequest, ResolvedAccess
from ..network.secret import Secret
from ..providers import discovery
from ..providers.base import Provider
from ..state import box_records
from . import at_exit
from .local import LocalKeeper
from .registration import Tenancy


async def create(
    keeper: LocalKeeper,
    providers: list[Provider],
    spec: Spec,
    grant: ResolvedAccess | None,
    access: AccessRequest | None = None,
) -> None:
    """The box gets `grant`, after `access` is added to it. Call `confirm` next, or else destroy it."""
    if spec.name is not None:
        await in_thread(lambda: box_records.check_name(spec.name))
    if grant is not None and access is not None:
        await grant.fill(access)
    if grant is not None and grant.secrets and providers[0].own_egress:
        # No service masks a value that a host sends back, so one holds secrets only when it is asked to.
        spec = dataclasses.replace(spec, options={"egress": "host", **spec.options})
    asked, for_the_gate = _divide(providers[0], spec, grant)
    with at_exit.starting():
        await keeper.take(await discovery.create(providers, asked), spec, grant, for_the_gate)
        if spec.keep:
            keeper.require("keep", "can't be kept. Leave out keep=True.")
        await _register(keeper)


async def wrap(keeper: LocalKeeper, provider: Provider, native: object) -> None:
    """If this fails, close the keeper."""
    keeper.borrowed = True
    await keeper.take(await provider.wrap(native), Spec(), None, None)
    await _register(keeper)
    await confirm(keeper)


async def confirm(keeper: LocalKeeper) -> None:
    """The box is as it was ordered. From now on it is kept, if it is to be, and its `ttl` runs."""
    assert keeper.tenancy is not None
    if keeper.spec.keep:
        await keeper.transfers.persist()
    keeper.check()
    await keeper.box.confirm()
    await keeper.tenancy.confirm()
    keeper.open()


async def revive(keeper: LocalKeeper, box_id: str, secrets: Sequence[Secret]) -> bool:
    """Start a stopped box again. False if another process was first. Unless it is true, close the keeper."""
    keeper.id, keeper.tenancy = box_id, Tenancy(keeper)
    if (record := await keeper.tenancy.take_over(box_id)) is None:
        return False
    spec = restore_spec(record["spec"], name=record["name"], labels=record["labels"])
    grant = record["access"] and await stored.restore(record["access"], secrets)
    provider = discovery.load(record["provider"])
    asked, for_the_gate = _divide(provider, spec, grant)
    try:
        await keeper.take(await provider.revive(box_id, asked), spec, grant, for_the_gate)
    except NotFound:
        await keeper.tenancy.forget()
        raise
    await keeper.transfers.persist()
    keeper.open()
    return True


def _divide(
    provider: Provider, spec: Spec, grant: ResolvedAccess | None
) -> tuple[Spec, ResolvedAccess | None]:
    """What of a box's access the provider must enforce, and what the proxy on the host must."""
    if (where := spec.options.get("egress", "service")) not in ("service", "host"):
        raise InvalidArgument(f'options["egress"] is {where!r:.80}, and must be "service" or "host".')
    if grant is None or not provider.own_egress or where == "host":
        return spec, grant
    egress, rest = provider_egress.split(grant)
    return dataclasses.replace(spec, egress=egress), rest


async def _register(keeper: LocalKeeper) -> None:
    try:
        keeper.tenancy = Tenancy(keeper)
        await keeper.tenancy.claim()
        if leftovers := box_records.leftovers():
            await in_thread(lambda: box_records.clear(leftovers))
            await _collect(keeper.info.provider)
    except OSError as error:
        raise discovery.failure(keeper.info.provider, error) from error


async def _collect(provider: str) -> None:
    """What earlier boxes left behind is no reason to refuse a new one."""
    try:
        await discovery.load(provider).collect()
    except ProviderError as error:
        logging.getLogger("sandlot").warning("%s", error)
