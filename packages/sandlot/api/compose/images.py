"""Builds or fetches each service's image once, and reads how it wants to be run."""

import asyncio
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from ...audit.recorder import check_level
from ...base.errors import Unsupported
from ...builder.build import build
from ...images.build_file import make_request
from ...images.settings import ImageSettings
from ...model import arguments, users
from ...model.spec import LIMIT_NAMES, Spec, make_spec, with_build
from ...network.access import make_access
from ...providers import discovery
from ...providers.base import Provider
from ..finished_build import FinishedBuild
from .plan import Plan


@dataclass(frozen=True)
class Image:
    """What a service's boxes start from."""

    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For `create`: the provider that has it, the image, and its user and working folder."""
    settings: ImageSettings = field(default_factory=lambda: ImageSettings("", {}))
    made: datetime = field(default_factory=lambda: datetime.now(UTC))


class Images:
    """One project's images. Later groups get the same ones, even if a build's context has changed."""

    def __init__(self) -> None:
        self._found: dict[str, Image] = {}
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, plan: Plan, given: Mapping[str, Any]) -> Image:
        """Return the image of `plan`, for boxes that are created with the arguments `given`."""
        if plan.image is None:
            return Image()
        providers = discovery.choose(given.get("provider"), given.get("min_isolation"))
        options = {name: value for name, value in (given.get("options") or {}).items() if name != "pull"}
        key = repr((plan.name, [each.name for each in providers], options, given.get("build_args")))
        since = arguments.rebuild(given.get("rebuild", False))
        async with self._locks[key]:
            if key not in self._found or (since and self._found[key].made < since):
                self._found[key] = await _make(plan, providers, given, since)
            return self._found[key]


async def _make(
    plan: Plan, providers: list[Provider], given: Mapping[str, Any], since: datetime | None
) -> Image:
    limits = {name: given.get(name) for name in LIMIT_NAMES}
    approximate = given.get("approximate_limits", False)
    spec = make_spec(
        env=None, mounts=None, limits=limits, approximate=approximate, options=given.get("options")
    )
    spec = replace(spec, audit=check_level(given.get("audit")), min_isolation=given.get("min_isolation"))
    if wanted := plan.service.build:
        args = wanted.args | dict(given.get("build_args") or {})
        request = make_request(
            plan.image, args=args, target=wanted.target, context=wanted.context, rebuild=since
        )
        assert request is not None
        access = make_access(given.get("network"), given.get("secrets", ()), given.get("deny"))
        built = await build(request, providers, spec, access, keep_owners=True)
        return _finished(built.provider, built.spec, ImageSettings("", (built.spec.built or {})["config"]))

    async def inspect(provider: Provider) -> Image:
        if "builds" not in provider.capabilities:
            if plan.service.entrypoint is None:
                raise Unsupported(
                    f"The {provider.name} provider can't read an image's ENTRYPOINT, CMD, USER and WORKDIR. "
                    f"Give the service {plan.name!r} its own, with at least `entrypoint: []`."
                )
            return Image({"provider": provider.name, "image": plan.image})
        try:
            settings = await provider.inspect_image(replace(spec, image=plan.image))
        except OSError as error:
            raise discovery.failure(provider.name, error) from error
        user = users.check_user(settings.text("User"))
        workdir = users.check_workdir(posixpath.join("/", settings.text("WorkingDir") or ""))
        described: dict[str, Any] = {
            "file": plan.image,
            "env": {},
            "user": user,
            "workdir": workdir,
            "keep_owners": True,
        }
        return _finished(provider, with_build(Spec(image=plan.image), described), settings)

    return await discovery.first(providers, spec, inspect)


def _finished(provider: Provider, spec: Spec, settings: ImageSettings) -> Image:
    defaults = {"user": spec.user, "workdir": spec.workdir or "/"}
    return Image({"provider": provider.name, "image": FinishedBuild(spec), **defaults}, settings)
