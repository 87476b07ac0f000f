"""Finding providers, and choosing one."""

import errno
import functools
import logging
import os
import pkgutil
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ..base.errors import InvalidArgument, SandlotError, Unavailable, Unsupported
from ..base.loop import uncancelled
from ..boxes.interface import Box
from ..model.info import Isolation
from ..model.spec import Spec, unknown
from .base import Provider

T = TypeVar("T")

GROUP = "sandlot.providers"
_LEVELS: tuple[Isolation, ...] = ("process", "namespace", "container", "gvisor", "vm")
# In order, and with their isolation, which is thus known without loading them.
_AUTO: dict[str, Isolation] = {
    "bubblewrap": "namespace",
    "docker": "container",
    "podman": "container",
    "gvisor": "gvisor",
    "kata": "vm",
    "qemu": "vm",
    "boxlite": "vm",
}
# Reading every package's entry points would take half as long as making a box.
_DEFAULT = {"bubblewrap": "sandlot.providers.bubblewrap:BubblewrapProvider"}
_REMEDIES = {
    errno.EMFILE: "Each box takes about fifteen open files. Close some, or raise `ulimit -n`'s hard limit.",
    errno.ENOSPC: "Free some space on the disk of SANDLOT_HOME.",
}
_providers: dict[str, Provider] = {}
_log = logging.getLogger("sandlot")


class _LazyProvider(Provider):
    """A placeholder for one of `auto`'s providers, which is loaded only if those before it don't work."""

    def __init__(self, name: str) -> None:
        vars(self).update(name=name, isolation=_AUTO[name])

    async def create(self, spec: Spec) -> Box:
        return await load(self.name).create(spec)


@functools.cache
def installed() -> dict[str, str]:
    """Each provider's name, and where its class is."""
    from importlib.metadata import entry_points

    return {entry.name: f"{entry.module}:{entry.attr}" for entry in entry_points(group=GROUP)}


def load(name: str) -> Provider:
    """The one instance of the provider with that name."""
    if name not in _providers:
        try:
            _providers[name] = pkgutil.resolve_name(_DEFAULT.get(name) or _find(name))()
        except ImportError as error:
            raise Unavailable(f"The provider {name!r} can't be loaded here: {error}.") from error
    return _providers[name]


def _find(name: str) -> str:
    if name not in installed():
        # It may have been installed since the last look, as happens in notebooks.
        installed.cache_clear()
    if name not in installed():
        raise unknown("provider", name, ["auto", *installed()])
    return installed()[name]


def check_isolation(value: object) -> Isolation:
    """Parse the argument `min_isolation`."""
    for level in _LEVELS:
        if isinstance(value, str) and value.strip().lower() == level:
            return level
    raise unknown("min_isolation", value, _LEVELS)


def _meets(isolation: Isolation, minimum: object) -> bool:
    return minimum is None or isolation in _LEVELS[_LEVELS.index(check_isolation(minimum)) :]


def _too_weak(what: str, isolation: Isolation, minimum: object) -> Unsupported:
    return Unsupported(
        f"The isolation of {what} is {isolation!r}, which is weaker than min_isolation={minimum!r}. "
        'Name a stronger provider, or "auto".'
    )


def choose(name: object, min_isolation: object = None) -> list[Provider]:
    """The providers to try, in order."""
    from_environment = name is None
    if name is None:
        name = os.environ.get("SANDLOT_PROVIDER", "").strip() or "auto"
    if not isinstance(name, str):
        raise InvalidArgument(f'provider={name!r} must be a name, such as "bubblewrap".')
    name = name.strip().lower()
    if name == "auto":
        names = [each for each in _auto_order() if _meets(_AUTO[each], min_isolation)]
        if not names:
            raise _none_works({})
        return in_order(names)
    try:
        provider = load(name)
    except InvalidArgument as error:
        raise InvalidArgument(f"SANDLOT_PROVIDER: {error}" if from_environment else str(error)) from None
    if from_environment and provider.isolation == "process":
        raise Unsupported(
            f"SANDLOT_PROVIDER={name} is refused, because that provider has no isolation and a variable is "
            f"easily inherited by mistake. Name it in the call, as Sandbox.create({name!r}), "
            "or with --provider."
        )
    if not _meets(provider.at_best or provider.isolation, min_isolation):
        raise _too_weak(name, provider.isolation, min_isolation)
    return [provider]


def in_order(names: Sequence[str]) -> list[Provider]:
    """Rebuild the list that `choose` returned from its providers' names, as in another process."""
    return [load(name) if len(names) == 1 or name in _DEFAULT else _LazyProvider(name) for name in names]


def _auto_order() -> list[str]:
    names = os.environ.get("SANDLOT_AUTO", "").lower().replace(",", " ").split()
    for name in names:
        if name not in _AUTO:
            raise unknown("provider in SANDLOT_AUTO:", name, _AUTO)
    return list(dict.fromkeys(names or _AUTO))


def owner_of(native: object) -> Provider:
    """The provider for an SDK's object. It has the name of the SDK's package."""
    for kind in type(native).__mro__:
        name = kind.__module__.partition(".")[0].partition("_")[0]
        if name in installed():
            return load(name)
    raise InvalidArgument(
        f"wrap takes a sandbox of a provider's own SDK, such as Daytona's, not a {type(native).__name__}."
    )


async def create(providers: list[Provider], spec: Spec) -> Box:
    """A box from the first provider that works on this machine."""

    async def attempt(provider: Provider) -> Box:
        try:
            if spec.image is not None and "images" not in provider.capabilities:
                raise Unavailable(f"The {provider.name} provider takes no image. Leave it out.")
            box = await provider.create(spec)
        except OSError as error:
            raise failure(provider.name, error) from error
        if provider.at_best and not _meets(box.info.isolation, spec.min_isolation):
            await uncancelled(box.destroy("its isolation was too weak"))
            raise _too_weak(f"{provider.name} with these options", box.info.isolation, spec.min_isolation)
        return box

    return await first(providers, spec, attempt)


async def first(providers: list[Provider], spec: Spec, attempt: Callable[[Provider], Awaitable[T]]) -> T:
    """Call `attempt` with each provider in turn, until one doesn't raise `Unavailable`."""
    skipped: dict[str, str] = {}
    for each in providers:
        try:
            provider = _load_if_installed(each.name) if isinstance(each, _LazyProvider) else each
            for key in spec.options:
                if key not in provider.options and not (key == "egress" and provider.own_egress):
                    error = unknown(f"key in options for {provider.name}:", key, provider.options)
                    # It may have been meant for an earlier one, whose failure must not be hidden.
                    raise Unavailable(str(error)) if skipped else error
            return await attempt(provider)
        except Unavailable as error:
            if len(providers) == 1:
                raise
            _log.info("auto passed over %s: %s", each.name, error)
            skipped[each.name] = str(error)
    raise _none_works(skipped)


def _load_if_installed(name: str) -> Provider:
    if name not in _providers and name not in installed():
        raise Unavailable("It is not installed. Reinstall sandlot.")
    return load(name)


def _none_works(tried: dict[str, str]) -> Unavailable:
    lines = ["No provider on this machine can make this box."]
    for name, level in _AUTO.items():
        weak = f"Its isolation, {level!r}, is weaker than min_isolation."
        why = tried.get(name) or (weak if name in _auto_order() else "SANDLOT_AUTO leaves it out.")
        lines.append(f"{name}: {why}".replace("\n", "\n    "))
    return Unavailable("\n  ".join(lines))


def failure(provider: str, error: OSError) -> SandlotError:
    """The error to raise for an `OSError` while a box was being made."""
    remedy = _REMEDIES.get(error.errno or 0, "`sandlot doctor` may say more.")
    return SandlotError(f"A {provider} box could not be made: {error}. {remedy}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_providers.clear)
