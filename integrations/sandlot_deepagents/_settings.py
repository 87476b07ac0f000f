"""The settings of a `ThreadBackend`'s boxes, and the fingerprint that tells whether a box has them."""

import functools
import hashlib
import inspect
import json
import math
import os
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal

from sandlot import InvalidArgument, Sandbox, Secret, Snapshot

Duration = float | timedelta | Literal["auto"] | None

DAY = 86400.0
_IDLE_TIMEOUT = 900.0
# These only say which files a new box starts with.
_INITIAL_FILES = (
    *("image", "build_args", "build_target", "build_context"),
    *("push", "requirements", "packages", "setup", "rebuild", "snapshot"),
)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(list(map(str, parts))).encode()).hexdigest()[:32]


class BoxSettings:
    """The arguments for a thread's box, with the defaults that depend on its provider."""

    def __init__(self, create_args: Mapping[str, Any], ttl: Duration, idle_timeout: Duration) -> None:
        known = [
            name for name in inspect.signature(Sandbox.create).parameters if name not in ("name", "keep")
        ]
        if unknown := sorted(create_args.keys() - known):
            raise InvalidArgument(f"ThreadBackend takes no {unknown[0]!r}. It takes: {', '.join(known)}.")
        # They are used again and again, and may have come as generators.
        self._arguments: dict[str, Any] = {
            name: tuple(value) if isinstance(value, Iterator) else value
            for name, value in create_args.items()
        }
        if self._arguments.get("rebuild") is True:
            # Once, and not for each thread.
            self._arguments["rebuild"] = datetime.now(UTC)
        self._ttl, self._idle_timeout = _checked("ttl", ttl), _checked("idle_timeout", idle_timeout)
        self.secrets: list[Secret] = _as_list(self._arguments.get("secrets"))
        if not all(isinstance(secret, Secret) for secret in self.secrets):
            raise InvalidArgument("secrets must be a list of Secret(name, value, hosts=[...]).")

    @property
    def ttl(self) -> float | None:
        return (DAY if self._is_remote else None) if self._ttl == "auto" else self._ttl

    @property
    def idle_timeout(self) -> float | None:
        # A remote box would go on running, and only lose its processes.
        return (
            (None if self._is_remote else _IDLE_TIMEOUT)
            if self._idle_timeout == "auto"
            else self._idle_timeout
        )

    @functools.cached_property
    def permissions(self) -> frozenset[str]:
        """A hash of each limit, host, variable, mount and secret. A subset allows a box no more."""
        given = self._arguments
        skipped = (*_INITIAL_FILES, "network", "secrets", "env", "mounts", "labels", "provider")
        fixed = {k: v for k, v in given.items() if k not in skipped and v not in (None, False, {})}
        permissions: list[object] = [json.dumps([self._provider, fixed], sort_keys=True, default=str)]
        hosts = {str(host).strip().lower() for host in _as_list(given.get("network"))} - {"none"}
        permissions += (("host", host) for host in hosts)
        permissions += (("env", *item) for item in _items(given.get("env")))
        permissions += (
            ("mount", str(to), Path(at).expanduser().resolve()) for to, at in _items(given.get("mounts"))
        )
        for secret in self.secrets:
            scope = map(sorted, (secret.hosts, secret.paths or (), secret.methods or ()))
            permissions.append(("secret", secret.name, *scope, secret.exclusive))
        return frozenset(map(digest, permissions))

    @functools.cached_property
    def fingerprint(self) -> str:
        """The value of a box's settings label. Its first half is `digest(*sorted(permissions))`."""
        return f"{digest(*sorted(self.permissions))}-{digest(self.idle_timeout)[:8]}"

    def arguments(self, labels: Mapping[str, str], files: Snapshot | None) -> dict[str, Any]:
        """Return the arguments for `Sandbox.create`. With `files`, the box starts from that snapshot."""
        arguments = self._arguments | {"labels": {**(self._arguments.get("labels") or {}), **labels}}
        if files:
            arguments = {name: value for name, value in arguments.items() if name not in _INITIAL_FILES}
            arguments |= {"snapshot": files, "provider": self._provider}
        return arguments

    @property
    def initial_ttl(self) -> float | None:
        """The `ttl` to create a box with. Modal can never extend it, so there it is the maximum."""
        if self._provider == "modal" and self.ttl:
            return DAY
        return self.ttl if self._is_billed else None

    @functools.cached_property
    def _provider(self) -> str:
        named, start = self._arguments.get("provider"), self._arguments.get("snapshot")
        if start and named in (None, "auto"):
            return (start if isinstance(start, Snapshot) else Snapshot.get(start)).provider
        return str(named or os.environ.get("SANDLOT_PROVIDER", "")).strip().lower() or "auto"

    @functools.cached_property
    def _is_billed(self) -> bool:
        found = (
            () if self._provider == "auto" else entry_points(group="sandlot.providers", name=self._provider)
        )
        try:
            return any(entry.load().billed for entry in found)
        except ImportError:
            # Creating a box says what to install.
            return False

    @property
    def _is_remote(self) -> bool:
        return self._is_billed or self._provider == "kubernetes"


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | Secret) else list(value)


def _items(value: object) -> list[tuple[Any, Any]]:
    return list(value.items()) if isinstance(value, Mapping) else []


def _checked(name: str, value: Duration) -> float | Literal["auto"] | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if seconds is None or seconds == "auto":
        return seconds
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise InvalidArgument(f'{name}={value!r:.80} must be seconds above 0, a timedelta, None or "auto".')
    return float(seconds)
