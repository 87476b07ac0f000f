"""`KeptBoxes`: boxes that an integration makes now, and opens again by an id that it has stored."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..base.errors import Conflict, InvalidArgument, NotFound
from ..base.loop import in_thread, on_loop
from ..model import arguments
from ..model.spec import LIMIT_NAMES, LimitName, make_spec
from ..network.access import make_access
from ..providers import discovery
from ..providers.base import Provider
from ..state import box_records
from .async_sandbox import AsyncSandbox, check_create_arguments, rebuilding_once
from .listing import SandboxRecord
from .snapshot import look_up

IDLE_TIMEOUT = 900
_MODAL_MAX_TTL = 86400
_NAMESPACE, _SETTINGS, _ALLOWS, _LIMITS = "kept.namespace", "kept.settings", "kept.allows", "kept.limits"
# A box that differs in one of these may be less confined.
_FIXED = ("provider", "min_isolation", "user", "deny", "options")
# With more permissions than fit in a label, they are compared as a whole.
_MAX_PERMISSIONS = 300


class KeptBoxes:
    """Makes kept boxes with the same arguments, and opens only those again.

    An id that a framework has stored, as in a conversation's messages, may have been changed by someone
    else. So `attach` refuses a box from another namespace, and one that may do more than a new one could.

    By default a local box stops after 15 idle minutes, and keeps its files until it is removed. A box on
    another machine goes on running until it ends, so there you must choose a `ttl`.

    Args:
        namespace: Whose boxes they are. It becomes their label `kept.namespace`.
        **create_args: Those of `Sandbox.create`, except `name`. `keep` is true by default, and `ttl` counts
            from a box's last use.
    """

    def __init__(self, namespace: str, /, **create_args: Any) -> None:
        check_create_arguments(create_args)
        if "name" in create_args:
            raise InvalidArgument("name is for one box, and this makes many. Use labels.")
        self.namespace = arguments.title("namespace", namespace)
        # They are used again and again, and may have come as generators.
        given = {
            key: tuple(each) if isinstance(each, Iterator) else each for key, each in create_args.items()
        }
        self.create_args = rebuilding_once(given)
        self._secrets = make_access(given.get("network"), given.get("secrets"), given.get("deny")).secrets
        self._labels = arguments.labels(given.get("labels"))
        arguments.timeout(given.get("ttl"), "ttl")
        limits: dict[LimitName, object] = {name: given.get(name) for name in LIMIT_NAMES}
        spec = make_spec(env=None, mounts=None, limits=limits, approximate=False, options=None)
        self._limits = {name: value for name, value in spec.limits.items() if value is not None}
        self._settings = _digest([_sorted(given.get(key)) for key in _FIXED])
        allows = sorted(set(map(_digest, self._permissions())))
        self._allows = allows if len(allows) <= _MAX_PERMISSIONS else [_digest(allows)]

    async def create(self) -> AsyncSandbox:
        """Make a box. If this fails or is cancelled, none is left."""
        own = {_NAMESPACE: self.namespace, _SETTINGS: self._settings, _ALLOWS: " ".join(self._allows)}
        if self._limits:
            own[_LIMITS] = json.dumps(self._limits)
        given: dict[str, Any] = {"keep": True, **self.create_args, "labels": self._labels | own}
        if not given["keep"]:
            return await AsyncSandbox.create(**given)
        provider = self._provider()
        if not provider.billed and provider.name != "kubernetes":
            given.setdefault("idle_timeout", IDLE_TIMEOUT)
        elif "ttl" not in given:
            raise InvalidArgument(
                f"A kept {provider.name} box goes on running until it ends, and its files end with it. "
                "Pass ttl, the seconds to keep it after its last use. Or pass keep=False, and it ends with "
                "your program."
            )
        ttl = given.pop("ttl", None)
        if provider.billed:
            # It must have one from the start. Modal can never extend it, so there it is the maximum.
            given["ttl"] = _MODAL_MAX_TTL if provider.name == "modal" and ttl else ttl
        box = await AsyncSandbox.create(**given)
        try:
            if ttl is not None:
                await box.extend(ttl, sliding=True)
        except BaseException:
            await box.destroy()
            raise
        return box

    async def attach(self, id: str) -> AsyncSandbox:
        """Open the box `id`, and start it if it has stopped.

        Raises `NotFound` if it has ended or is not in this namespace, and `Conflict` if it is less confined
        than a new box would be. A box that was allowed less than a new one stays so.
        """
        record = await self._find(id)
        labels = record["labels"]
        allows = set(labels.get(_ALLOWS, "").split())
        if labels.get(_SETTINGS) != self._settings or not allows <= set(self._allows):
            raise Conflict(
                f"The box {id} was made with a host, secret, variable, mount or tool that is no longer "
                f"given, or with another {', '.join(_FIXED[:-1])} or {_FIXED[-1]}. "
                f"Its files are still in Sandbox.attach({id!r})."
            )
        secrets = [secret for secret in self._secrets if secret.name in record["secrets"]]
        box = await AsyncSandbox.attach(id, secrets=secrets)
        # What was asked for comes first, since a provider may have rounded it up.
        had = {name: limit.value for name, limit in box.info.limits.items()}
        had |= json.loads(labels.get(_LIMITS, "{}"))
        for name, value in self._limits.items():
            if (had.get(name) or math.inf) > value:
                await box.close()
                raise Conflict(
                    f"The box {id} has a higher limit than {name}={self.create_args[name]!r}. "
                    f"Its files are still in Sandbox.attach({id!r})."
                )
        return box

    async def remove(self, id: str) -> None:
        """Destroy the box `id`. It does nothing if that has ended, or is not in this namespace."""
        with contextlib.suppress(NotFound):
            await self._find(id)
            await AsyncSandbox.remove(id)

    async def list(self) -> list[SandboxRecord]:
        """List the boxes in this namespace, oldest first."""
        return await AsyncSandbox.list(labels={_NAMESPACE: self.namespace})

    async def _find(self, box_id: str) -> box_records.Record:
        # The error of a look-up suggests the names of other boxes.
        with contextlib.suppress(NotFound):
            record = await on_loop(in_thread(lambda: box_records.look_up(box_id)))
            if record["id"] == box_id and record["labels"].get(_NAMESPACE) == self.namespace:
                return record
        raise NotFound(
            f"There is no box {box_id!r:.80} in the namespace {self.namespace!r}. It may have ended."
        )

    def _permissions(self) -> Iterator[object]:
        given = self.create_args
        for key in ("network", "tools"):
            value = given.get(key) or ()
            entries = value if isinstance(value, list | tuple | set | frozenset) else [value]
            yield from ([key, entry] for entry in entries if entry != "none")
        yield from (["env", name] for name in arguments.env(given.get("env")))
        if isinstance(mounts := given.get("mounts"), Mapping):
            yield from (["mount", to, Path(at).expanduser().resolve()] for to, at in mounts.items())
        for secret in self._secrets:
            scope = map(_sorted, (secret.hosts, secret.paths, secret.methods))
            yield ["secret", secret.name, *scope, secret.exclusive]

    def _provider(self) -> Provider:
        name, snapshot = self.create_args.get("provider"), self.create_args.get("snapshot")
        if snapshot is not None and name in (None, "auto"):
            name = look_up(snapshot)["provider"]
        return discovery.choose(name)[0]


def _sorted(value: object) -> object:
    if isinstance(value, list | tuple | set | frozenset):
        return sorted(map(str, value)) or None
    return None if value == {} else value


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
