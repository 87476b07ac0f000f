"""The request for a new box, and what is asked of its provider."""

import dataclasses
import logging
from dataclasses import dataclass

from ..base.errors import InvalidArgument, ProviderError
from ..base.loop import in_thread
from ..model.spec import Spec
from ..network import provider_egress
from ..network.access import ResolvedAccess
from ..providers import discovery
from ..providers.base import Provider
from ..state import box_records
from .recipe import Recipe


@dataclass(frozen=True)
class CreateRequest:
    """The checked arguments of `Sandbox.create`, or their equivalent for a fork."""

    providers: list[Provider]
    """To try in order."""
    spec: Spec
    access: ResolvedAccess | None
    """None if neither `network` nor `secrets` was given."""
    recipe: Recipe | None = None


def split_access(
    provider: Provider, spec: Spec, access: ResolvedAccess | None
) -> tuple[Spec, ResolvedAccess | None]:
    """Return the spec with the access that the provider enforces, and the rest for the host's proxy."""
    where = spec.options.get("egress", "service")
    if where not in ("service", "host"):
        raise InvalidArgument(f'options["egress"] is {where!r:.80}, and must be "service" or "host".')
    if access is None or not provider.own_egress or where == "host":
        return spec, access
    egress, proxy_access = provider_egress.split(access)
    return dataclasses.replace(spec, egress=egress), proxy_access


async def clear_leftovers(provider: str) -> None:
    """Delete what dead keepers left behind. A provider's failure at this does not stop a new box."""
    if leftovers := box_records.leftovers():
        await in_thread(lambda: box_records.clear(leftovers))
        try:
            await discovery.load(provider).collect()
        except ProviderError as error:
            logging.getLogger("sandlot").warning("%s", error)
