"""`Spec`: the arguments of `create`, checked and normalised."""

import difflib
import math
import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..base.errors import InvalidArgument
from ..base.sizes import MIB, format_size, parse_size
from . import arguments
from .egress import Egress

LimitName = Literal["cpus", "memory", "disk", "pids"]
LIMIT_NAMES: tuple[LimitName, ...] = ("cpus", "memory", "disk", "pids")
# Below these, the guest and a shell can't run.
_MIN: dict[LimitName, float] = {"cpus": 0.05, "memory": 32 * MIB, "disk": 8 * MIB, "pids": 8}
_MAX: dict[LimitName, float] = {"cpus": 1 << 16, "memory": 1 << 60, "disk": 1 << 60, "pids": 4_000_000}


@dataclass(frozen=True)
class Spec:
    """A request for a box, as a provider gets it."""

    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """Box path to host path. Both are absolute, and the host's exists."""
    limits: Mapping[LimitName, float | None] = field(default_factory=dict)
    """Only those that the user passed. None is "unlimited"."""
    approximate_limits: bool = False
    options: Mapping[str, object] = field(default_factory=dict, repr=False)
    snapshot: Mapping[str, Any] | None = None
    """Start from this, which is what `Box.capture` gave on the same provider."""
    fork_point: Mapping[str, Any] | None = field(default=None, repr=False)
    """In a fork: the captured files that `diff(since="fork")` compares it with."""
    name: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    keep: bool = False
    """The box must outlast a restart of its keeper, and of this machine. See `Provider.revive`."""
    ttl: float | None = None
    """Seconds until its keeper ends it."""
    idle_timeout: float | None = None
    """Seconds without use until its keeper stops it."""
    audit: str = "default"
    image: str | None = None
    min_isolation: str | None = None
    egress: Egress = field(default_factory=Egress)
    """For a provider with `own_egress`. Any other gets an empty one, and closes the box's network."""
    user: str | None = None
    """Who commands run as, once the box is set up. sandlot passes it on as `Command.user`."""
    workdir: str | None = None
    """An absolute path, in place of the provider's own working folder."""
    built: Mapping[str, Any] | None = field(default=None, repr=False)
    """For a box from a Dockerfile or a devcontainer: that `file`, and its `env`, `user` and `workdir`."""

    @property
    def built_env(self) -> dict[str, str]:
        """Variables that count as the image's own, for a provider with the capability "builds"."""
        return dict(self.built["env"]) if self.built else {}

    tools: Mapping[str, str] = field(default_factory=dict)
    """The host's path of each toolchain's main program. sandlot has added what shows them to `mounts`."""


def make_spec(
    *, env: object, mounts: object, limits: Mapping[LimitName, object], approximate: object, options: object
) -> Spec:
    if not isinstance(options, Mapping | None):
        raise InvalidArgument(f"options must be a mapping, not {type(options).__name__}.")
    return Spec(
        env=arguments.env(env),
        mounts=_mounts(mounts),
        limits={name: _limit(name, value) for name, value in limits.items() if value is not None},
        approximate_limits=arguments.flag("approximate_limits", approximate),
        options=dict(options or {}),
    )


def with_identity(
    spec: Spec, *, name: object, labels: object, keep: object, ttl: object, idle_timeout: object = None
) -> Spec:
    """Add the settings that are each box's own, and that a fork does not inherit."""
    if idle_timeout is not None and not keep:
        raise InvalidArgument("idle_timeout stops a box to start it again later, so it needs keep=True.")
    return replace(
        spec,
        name=None if name is None else arguments.title("name", name),
        labels=arguments.labels(labels),
        keep=arguments.flag("keep", keep),
        ttl=arguments.timeout(ttl, "ttl"),
        idle_timeout=arguments.timeout(idle_timeout, "idle_timeout"),
    )


def with_build(spec: Spec, built: Mapping[str, Any]) -> Spec:
    """Add a build's settings. Its user and its working folder are only defaults."""
    user = None if is_root(built["user"]) else built["user"]
    return replace(spec, built=built, user=spec.user or user, workdir=spec.workdir or built["workdir"])


def is_root(user: str | None) -> bool:
    """Whether an image's USER leaves commands to run as they do by default."""
    return user is None or set(user.split(":")) <= {"root", "0"}


def store_spec(spec: Spec) -> dict[str, Any]:
    """Convert to JSON values what a kept box needs to start again."""
    return {
        "env": dict(spec.env),
        "mounts": {target: str(source) for target, source in spec.mounts.items()},
        "limits": dict(spec.limits),
        "approximate_limits": spec.approximate_limits,
        "options": {k: str(v) if isinstance(v, Path) else v for k, v in spec.options.items()},
        "audit": spec.audit,
        "image": spec.image,
        "min_isolation": spec.min_isolation,
        "idle_timeout": spec.idle_timeout,
        "user": spec.user,
        "workdir": spec.workdir,
        "built": spec.built,
        "tools": dict(spec.tools),
    }


def restore_spec(stored: Mapping[str, Any], *, name: str | None, labels: Mapping[str, str]) -> Spec:
    return Spec(
        env=stored["env"],
        mounts=_mounts(stored["mounts"]),
        limits=stored["limits"],
        approximate_limits=stored["approximate_limits"],
        options=stored["options"],
        audit=stored["audit"],
        image=stored.get("image"),
        min_isolation=stored.get("min_isolation"),
        idle_timeout=stored.get("idle_timeout"),
        user=stored.get("user"),
        workdir=stored.get("workdir"),
        built=stored.get("built"),
        tools=stored.get("tools", {}),
        name=name,
        labels=labels,
        keep=True,
    )


def format_limit(name: LimitName, value: float) -> str:
    return format_size(value) if name in ("memory", "disk") else f"{value:.10g}"


def did_you_mean(given: object, known: Collection[str]) -> str:
    """Return a sentence to add to an error, if one of `known` may have been meant."""
    found = difflib.get_close_matches(str(given), known, n=1)
    return f" Did you mean {found[0]!r}?" if found else ""


def unknown(what: str, given: object, known: Collection[str]) -> InvalidArgument:
    """Make the error for a name that is not among `known`."""
    guess = did_you_mean(given, known)
    choices = f"Choose from: {', '.join(sorted(known))}." if known else "There are none to choose from."
    return InvalidArgument(f"Unknown {what} {given!r}.{guess} {choices}")


def _limit(name: LimitName, value: object) -> float | None:
    if isinstance(value, str) and value.strip().lower() == "unlimited":
        return None
    number = parse_size(name, value) if name in ("memory", "disk") else _number(name, value)
    if not _MIN[name] <= number <= _MAX[name]:
        bound, edge = ("least", _MIN[name]) if number < _MIN[name] else ("most", _MAX[name])
        unit = " A bare number counts bytes." if name in ("memory", "disk") and 0 < number < MIB else ""
        raise InvalidArgument(
            f'{name}={value!r} must be at {bound} {format_limit(name, edge)}, or "unlimited".{unit}'
        )
    return number


def _number(name: LimitName, value: object) -> float:
    try:
        number = (
            float(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else None
        )
    except (ValueError, OverflowError):
        number = None
    if number is None or not math.isfinite(number) or (name == "pids" and not number.is_integer()):
        kind = "a whole number" if name == "pids" else "a number"
        raise InvalidArgument(f'{name}={value!r} must be {kind}, or "unlimited".')
    return int(number) if name == "pids" else number


def _mounts(value: object) -> dict[str, Path]:
    if not isinstance(value, Mapping | None):
        raise InvalidArgument(f"mounts must map box paths to host paths, but is a {type(value).__name__}.")
    mounts: dict[str, Path] = {}
    for given, source in (value or {}).items():
        target = arguments.path("A box path in mounts", given)
        if not target.startswith("/"):
            raise InvalidArgument(f"mounts: the box path {target!r} must be absolute, such as '/data'.")
        target = posixpath.normpath("/" + target.lstrip("/"))
        if target in mounts:
            raise InvalidArgument(f"mounts names the box path {target!r} twice.")
        host = Path(arguments.path(f"mounts[{target!r}]", source))
        try:
            mounts[target] = host = host.expanduser().resolve(strict=True)
        except (OSError, RuntimeError) as error:
            why = getattr(error, "strerror", error)
            raise InvalidArgument(
                f"mounts: can't use the host path {str(host)!r}: {why}. The form is {{box path: host path}}."
            ) from None
        if not host.is_dir() and not host.is_file():
            raise InvalidArgument(f"mounts: {str(host)!r} is neither a folder nor a regular file.")
    return mounts
