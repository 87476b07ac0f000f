"""What a provider reports: the `Info` of a box, and a problem for `sandlot doctor`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..base.errors import SandlotError, Unavailable
from ..model.info import Info, Limit
from ..model.results import Check
from ..model.spec import LimitName
from .base import Provider


class NotSetUp(Unavailable):
    """What the provider needs has not been installed, as opposed to being broken."""


def box_info(provider: Provider, limits: Mapping[LimitName, Limit], **differences: Any) -> Info:
    """Describe a box that has no network, and is as its provider declares, but for `differences`."""
    declared = Info(
        provider=provider.name,
        isolation=provider.isolation,
        network="none",
        capabilities=provider.capabilities,
        limits=limits,
        waived=provider.waived,
    )
    return replace(declared, **differences)


def failed_check(name: str, error: SandlotError) -> Check:
    """Turn an error into a finding. Its first sentence is the problem, and the rest the remedy."""
    problem, _, remedy = str(error).partition(". ")
    missing = isinstance(error, NotSetUp)
    return Check(name=name, status="not set up" if missing else "failed", detail=problem, remedy=remedy)
