"""What the author of a hosted provider writes: a `Service`, and the optional parts that it supports."""

import builtins
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

from ...base.errors import AuthFailed, SandlotError, Unsupported
from ...boxes.interface import Running
from ...model.egress import Credential
from ...model.info import Isolation, Limit
from ...model.spec import LimitName, Spec
from ..error_mapping import ErrorMapper


@dataclass(frozen=True, kw_only=True)
class Machine:
    """One sandbox, as the service reports it. Times are seconds since the epoch."""

    id: str
    """The service's own id, which becomes `box.info.native_id`."""
    labels: Mapping[str, str]
    state: Literal["running", "paused", "unavailable", "ended"] = "running"
    """A "paused" machine costs nothing, so closing its box leaves it for whoever paused it. An
    "unavailable" one exists but runs no commands, as when it is starting or has failed."""
    reason: str = ""
    """Why it is not running, as a clause: "it ran out of memory"."""
    created: float = 0
    expires: float | None = None
    """When the service will end it, unless it is extended. A rollback gives its replacement the same end."""
    listed_expiry: float | None = None
    """What `Sandbox.list` shows as its end. By default that is `expires`, for a kept box only."""
    abandoned: bool = False
    """Nobody is renewing it, so `sandlot gc --provider NAME` may delete it from any computer."""
    native: Any = field(default=None, repr=False)
    """Anything that your other methods need, such as the SDK's object."""


@dataclass(frozen=True, kw_only=True)
class MachineRequest:
    """What `Service.create` is asked to make."""

    box_id: str
    spec: Spec
    """The arguments of `Sandbox.create`. It is empty in a rollback from another computer."""
    labels: Mapping[str, str]
    """Put all of these on the machine. They are how it is found again."""
    lifetime: float
    """Seconds after which the service must end the machine, unless it is extended."""
    key: str
    """An idempotency key: it is the same in each try, so that a lost answer makes no second machine."""
    image: Any = None
    """`spec.image`, or what `Service.launch` put in its place."""
    snapshot: Mapping[str, Any] | None = None
    """Start from this, in place of the image. It is what `SupportsSnapshots.snapshot` returned."""
    replaces: Machine | None = None
    """In a rollback, the machine that the new one takes over from."""


@dataclass(frozen=True, kw_only=True)
class MachineDetails:
    """What `Service.describe` adds to `box.info`. Leave out what does not apply."""

    limits: Mapping[LimitName, Limit] = field(default_factory=dict)
    network: str | tuple[str, ...] | None = None
    """For a provider with `own_egress`. It is "unknown" if this is left out."""
    deny: Sequence[str] = ()
    """For a provider with `own_deny`: the entries that the service enforces."""
    secrets: Sequence[str] = ()
    """The variable names of the secrets that the service holds for the box."""
    isolation: Isolation | None = None
    lacks: frozenset[str] = frozenset()
    """Those of the provider's capabilities that this machine does not have."""
    workdir: str = "/workspace"
    command_memory: int | None = None
    """Bytes that commands may use before the largest is killed, so that the machine itself survives."""


@dataclass(frozen=True, kw_only=True)
class StoredSecret:
    """A secret that sandlot put at the service for one box."""

    name: str
    box_id: str
    created: float


class Service(ABC):
    """The calls of a hosted service. Write `create`, `get`, `list`, `delete`, `start` and `classify`.

    Make each request once, and let the SDK's errors through: sandlot adds deadlines, retries and redaction.
    One instance serves one box, or one call such as `Sandbox.list`, so it may keep state for that box.

    Attributes:
        calls: For a method that makes several requests, and wants each retried or timed by itself.
        wrapped: The box comes from `Sandbox.wrap`, so its machine is the user's own.
        notes: JSON values that are saved on this computer after each `start`, for the box's next instance.
    """

    title: ClassVar[str]
    """What messages call the service, such as "Modal"."""
    key_variables: ClassVar[tuple[str, ...]] = ()
    """The environment variables that hold the key. Their values are removed from errors."""
    timeout: ClassVar[float] = 120
    """Seconds that one try of most calls may take."""
    slow_timeout: ClassVar[float] = 600
    """The same for `create`, `list` and `start`."""
    search_delays: ClassVar[tuple[float, ...]] = ()
    """If `list` lags behind `create`: the seconds to wait before each further search for a machine."""
    max_write: ClassVar[int] = 2 << 20
    """The most bytes that `Running.write` is given at once. At least 128 KiB."""

    def __init__(self) -> None:
        self.calls = ErrorMapper(self.title, self.classify, self.key_variables, self.timeout)
        self.wrapped = False
        self.notes: dict[str, Any] = {}

    @abstractmethod
    async def create(self, request: MachineRequest) -> Machine:
        """Ask for a machine. It must have no network, unless the provider has `own_egress`.

        This is never cancelled, so return as soon as the machine has an id, and do slow work in `launch`.
        """

    @abstractmethod
    async def get(self, machine_id: str) -> Machine | None:
        """Look a machine up. If there is none, return None or raise what becomes `ResourceMissing`."""

    @abstractmethod
    async def list(self, labels: Mapping[str, str]) -> builtins.list[Machine]:
        """Find the machines that have all of these labels."""

    @abstractmethod
    async def delete(self, machine_id: str) -> None:
        """End a machine for good. `ResourceMissing` counts as success."""

    @abstractmethod
    async def start(self, machine: Machine, argv: builtins.list[str]) -> Running:
        """Start a process with live stdin and no time limit. Only a rate limit is retried.

        It runs sandlot's guest, whose input and output are ASCII. Its `read`, `write` and `close` are
        used. After a transient error, `write` is called again with the same bytes.
        """

    @abstractmethod
    def classify(self, error: Exception, message: str) -> SandlotError | None:
        """Translate an error of the SDK, or return None to let it through.

        Args:
            error: What one of the other methods raised.
            message: Its text, made safe to show.

        Returns:
            `AuthFailed`, `QuotaExceeded`, `RateLimited`, `ResourceMissing`, `RequestRejected`, or
            `ProviderError(..., transient=True)` if the same request may work in a moment.
        """

    async def open(self) -> None:
        """Get ready for the other calls, without any request. `sandlot doctor` calls this too.

        Raises:
            AuthFailed: There is no key. By default, one of `key_variables` is not set.
        """
        for name in self.key_variables:
            if not os.environ.get(name):
                raise AuthFailed(f"There is no {self.title} key. Set {name}.")

    async def close(self) -> None:  # noqa: B027
        """Close clients and connections. It is the last call, if `open` succeeded."""

    def plan(self, box_id: str, spec: Spec) -> Mapping[str, str]:
        """Check a new box's arguments before anything is made, and return any labels of your own for it.

        Raises:
            Unsupported: The machine would be weaker than `spec`. By default, any limit is refused.
        """
        if limits := [name for name, value in spec.limits.items() if value]:
            raise Unsupported(f"The limit {limits[0]} can't be enforced on {self.title}. Leave it out.")
        return {}

    async def launch(
        self, request: MachineRequest, create: Callable[[MachineRequest], Awaitable[Machine]]
    ) -> Machine:
        """Do slow work before and after `await create(request)`: build an image, or wait for the boot.

        This may be cancelled, and has no deadline and no retry. If it fails, sandlot deletes the machine.
        """
        return await create(request)

    async def describe(self, machine: Machine, spec: Spec) -> MachineDetails:
        """Say what really holds for a machine that was made, attached to or wrapped.

        `spec` is empty if the box was made on another computer.
        """
        return MachineDetails()


class SupportsRenewal(ABC):
    """Add this to a `Service` that can move a machine's end. It gives leases, and `keep=True`.

    Without it, a machine's lifetime is a little more than the box's `ttl`, or else 24 hours.
    """

    shortens_lifetimes: ClassVar[bool] = False
    """The service cuts a lifetime down to the account's maximum without saying so. A kept box is then
    checked, by its machine's `created` and `expires`."""

    @abstractmethod
    async def extend(self, machine: Machine, seconds: float) -> None:
        """Have the service end the machine that long from now."""


class SupportsPublicUrl(ABC):
    """Add this to a `Service` for `box.expose(port, public=True)`."""

    @abstractmethod
    async def url(self, machine: Machine, port: int) -> str:
        """Return a URL at which anyone can reach that port."""


class SupportsWrap(ABC):
    """Add this to a `Service` for `Sandbox.wrap`."""

    @abstractmethod
    async def machine_of(self, native: object) -> Machine | None:
        """Look up a sandbox that the user made with the SDK. Raise `Unsupported` for any other object."""


class SnapshotSource(Protocol):
    """The box that a snapshot is being taken of."""

    def paused(self) -> AbstractAsyncContextManager[bool]:
        """Stop its commands for the length of a block."""

    async def flush(self) -> None:
        """Write its cached files to its disk."""

    def track(self, snapshot_id: str) -> None:
        """Note an id that is known in advance, so that the snapshot is deleted if this process is killed."""


class SupportsSnapshots(ABC):
    """Add this to a `Service` for snapshots, rollbacks, forks, `packages` and `setup`.

    `create` must then honour `request.snapshot`.
    """

    protects_snapshots: ClassVar[bool] = True
    """The service refuses to delete a snapshot that is in use, so sandlot may try as soon as a fork has
    started. If False, `delete_snapshot` must check that itself, and is not called so early."""

    @abstractmethod
    async def snapshot(self, machine: Machine, box: SnapshotSource) -> dict[str, Any]:
        """Save the machine's files, and return JSON that describes them, such as `{"id": ...}`."""

    @abstractmethod
    async def delete_snapshot(self, snapshot_id: str) -> bool:
        """Delete a snapshot. Return False if it is in use, and it is tried again when a box ends."""

    def snapshot_id(self, state: Mapping[str, Any]) -> str:
        """Read the id from what `snapshot` returned. It must be usable as a file name."""
        return str(state["id"])

    async def keep_snapshot(self, snapshot_id: str) -> None:  # noqa: B027
        """Stop a snapshot from expiring, since the user has asked to keep it."""


class SupportsSecrets(ABC):
    """Add this to a `Service` that stores secrets apart from machines. They are deleted with their box."""

    orphan_age: ClassVar[float] = 3600
    """Seconds after which `gc` may delete a secret whose box has no machine."""

    @abstractmethod
    def secret_name(self, box_id: str, index: int) -> str:
        """Name the secret that is `spec.egress.credentials[index]`."""

    @abstractmethod
    async def put_secret(self, box_id: str, name: str, credential: Credential) -> None:
        """Store a secret, just before `create`. Its value is removed from errors."""

    @abstractmethod
    async def delete_secret(self, name: str) -> None:
        """Delete a secret. `ResourceMissing` counts as success."""

    @abstractmethod
    async def list_secrets(self) -> list[StoredSecret]:
        """Find the secrets that sandlot stored, and none of the user's own."""
