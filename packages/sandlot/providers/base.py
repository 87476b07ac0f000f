"""The base class of providers. Every method is called on sandlot's I/O thread, and must not block."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any, ClassVar, Literal

from ..base.errors import Unsupported
from ..boxes.interface import Box
from ..model.info import Isolation
from ..model.results import Check
from ..model.spec import Spec
from .labels import Listed

if TYPE_CHECKING:
    from ..images.settings import ImageSettings
    from ..images.snapshot_content import SnapshotContent


class Provider(ABC):
    """The base class of all providers, which make boxes. sandlot makes one instance, with no arguments.

    Only `create` is required. For a hosted service, subclass `HostedProvider` instead.
    """

    name: ClassVar[str]
    """What `Sandbox.create` is given. It must be the name of the entry point too."""
    isolation: ClassVar[Isolation]
    """The isolation level that each of its boxes has at least."""
    at_best: ClassVar[Isolation | None] = None
    """The strongest level that options can give, if any. `min_isolation` is then checked on each box."""
    options: ClassVar[frozenset[str]] = frozenset()
    """The keys that `create(options=...)` may have."""
    capabilities: ClassVar[frozenset[str]] = frozenset()
    """What its boxes can do at best. `box.info` has what each can. "images" lets `Spec.image` through."""
    enforces: ClassVar[frozenset[str]] = frozenset()
    """The limits that it can enforce: of "cpus", "memory", "disk" and "pids"."""
    waived: ClassVar[Mapping[int, str]] = {}
    """The rules of the contract that its boxes don't meet in full, by number, each with how."""
    tested_on: ClassVar[Literal["the real thing", "a stand-in"] | None] = None
    """What its tests run against, for the table of providers."""
    own_egress: ClassVar[bool] = False
    """It enforces `Spec.egress` itself, unless `options={"egress": "host"}` leaves that to sandlot."""
    own_deny: ClassVar[bool] = False
    """With `own_egress`: it also enforces `Spec.egress.deny`, or raises `Unsupported` for an entry."""
    billed: ClassVar[bool] = False
    """Its boxes cost money, so a kept one needs a `ttl`."""

    @abstractmethod
    async def create(self, spec: Spec) -> Box:
        """Make a box. If this fails or is cancelled, it must leave nothing behind.

        Raises:
            Unsupported: The box would be weaker than `spec`.
            Unavailable: The provider does not work on this machine.
        """

    async def revive(self, box_id: str, spec: Spec) -> Box:
        """Start a kept box again, with its files, after `Box.stop` or a crash. For the capability "keep".

        `spec` is what it was made with, without `snapshot`. If this fails or is cancelled, the files stay.
        """
        raise NotImplementedError

    async def wrap(self, native: object) -> Box:
        """Make a box of an SDK's own sandbox, for `Sandbox.wrap`. Closing it calls `Box.stop`."""
        raise Unsupported(f"The {self.name} provider can't wrap a {type(native).__name__}.")

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Listed] | None:
        """Find the boxes, from any machine, that have all of the user's `labels`. None if all are local."""
        return None

    async def remove(self, box_id: str) -> None:  # noqa: B027
        """Delete all that a box has outside SANDLOT_HOME. There may be nothing."""

    async def sweep(self, *, everywhere: bool = False) -> builtins.list[str]:
        """Remove the boxes whose owners have died, on this machine or `everywhere`, and return their ids.

        If one can't be removed, raise only after all have been tried.
        """
        return []

    async def inspect_image(self, spec: Spec) -> "ImageSettings":
        """Fetch `spec.image` as `create` would, and describe it. For the capability "builds".

        A provider with that capability also has snapshots, and gives commands `Spec.built_env`.
        """
        raise NotImplementedError

    async def export_image(self, spec: Spec, into: IO[bytes]) -> bool:
        """Write the files of `spec.image` to `into` as a tar file, for a build to copy from.

        Returns False, with nothing written, if they are to be read in a box.
        """
        return False

    def snapshot_scope(self, spec: Spec) -> str:
        """Name the engine or account that would make this box, and so hold its snapshots. This may block.

        A cached set-up is used only within one scope. Only a hash is stored, so this may hold a key.
        """
        return ""

    async def export_snapshot(self, state: Mapping[str, Any], content: "SnapshotContent") -> None:
        """Put the files and the image of the snapshot `state` in `content`, for `Snapshot.export`."""
        raise Unsupported(
            f"The {self.name} provider can't export snapshots. Use bubblewrap, Docker or Podman."
        )

    async def load_snapshot(
        self, content: "SnapshotContent", options: Mapping[str, object]
    ) -> dict[str, Any]:
        """Store `content` as a snapshot, for `Snapshot.load`, and return a state as `Box.capture` does.

        `options` are as in `Spec`. If this fails or is cancelled, it must leave nothing behind.
        """
        raise Unsupported(
            f"The {self.name} provider can't load snapshots. Use bubblewrap, Docker or Podman. Or, if the "
            "snapshot has an image and this provider takes images, pass the archive as one."
        )

    async def delete_snapshot(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Delete what `Box.capture` stored outside SANDLOT_HOME. It may be gone already."""

    async def collect(self) -> None:  # noqa: B027
        """Delete stored data that no box or snapshot uses any more.

        Note what is still to be deleted in a `state_folder` whose name starts with the provider's and a
        hyphen. A plain `gc` calls this for as long as that folder is not empty.
        """

    async def check(self) -> builtins.list[Check]:
        """Return what `sandlot doctor` should say about this provider on this machine."""
        return []

    async def setup(self) -> str | None:
        """Install what is missing, for `sandlot setup`. Return what was done, or None if nothing was."""
        return None
