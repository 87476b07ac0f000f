"""The base class of providers. Every method is called on sandlot's I/O thread, and must not block."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from ..base.errors import Unsupported
from ..boxes.interface import Box
from ..model.info import Isolation
from ..model.results import Check
from ..model.spec import Spec
from .labels import Listed


class Provider(ABC):
    """Makes boxes. sandlot makes one instance, with no arguments."""

    name: ClassVar[str]
    isolation: ClassVar[Isolation]
    at_best: ClassVar[Isolation | None] = None
    """If options can make its boxes stronger than `isolation`. `min_isolation` is then checked on each."""
    options: ClassVar[frozenset[str]] = frozenset()
    """The keys that `create(options=...)` may have."""
    capabilities: ClassVar[frozenset[str]] = frozenset()
    """What its boxes can do at best. `box.info` has what each can. "images" lets `Spec.image` through."""
    enforces: ClassVar[frozenset[str]] = frozenset()
    """The limits that it can enforce: of "cpus", "memory", "disk" and "pids"."""
    waived: ClassVar[Mapping[int, str]] = {}
    tested_on: ClassVar[Literal["the real thing", "a stand-in"] | None] = None
    own_egress: ClassVar[bool] = False
    """It enforces `Spec.egress` itself, unless `options={"egress": "host"}` leaves that to sandlot."""
    billed: ClassVar[bool] = False
    """Its boxes cost money, so a kept one needs a `ttl`."""

    @abstractmethod
    async def create(self, spec: Spec) -> Box:
        """Make a box that is no weaker than `spec`, or raise `Unsupported`.

        Raise `Unavailable` if the provider doesn't work here. If this fails or is cancelled, it
        leaves nothing behind.
        """

    async def revive(self, box_id: str, spec: Spec) -> Box:
        """For the capability "keep": start a box again, with its files, after `Box.stop` or a crash.

        `spec` is what it was made with, but for `snapshot`. If this fails or is cancelled, the files stay.
        """
        raise NotImplementedError

    async def wrap(self, native: object) -> Box:
        """For `Sandbox.wrap`. The box is ended by `Box.stop`, unless its user destroys it."""
        raise Unsupported(f"The {self.name} provider can't wrap a {type(native).__name__}.")

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Listed] | None:
        """sandlot's boxes with all of the user's `labels`, from any machine. None if all are local."""
        return None

    async def remove(self, box_id: str) -> None:  # noqa: B027
        """Delete all that carries this id outside SANDLOT_HOME. There may be nothing."""

    async def sweep(self, *, everywhere: bool = False) -> builtins.list[str]:
        """`remove` the boxes of owners that have died, here or `everywhere`, and give their ids.

        One that can't be removed must not keep the others: raise only once all have been tried.
        """
        return []

    def snapshot_scope(self, spec: Spec) -> str:
        """Which engine or account would make this box, and so hold its snapshots. This may block.

        A cached set-up is used only within one scope. Only a hash is stored, so this may hold a key.
        """
        return ""

    async def delete_snapshot(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Delete what `Box.capture` stored outside SANDLOT_HOME. It may be gone already."""

    async def collect(self) -> None:  # noqa: B027
        """Delete stored data that no box or snapshot uses any more.

        Note what is still to be deleted in a `state_folder` whose name starts with the provider's and a
        hyphen. A plain `gc` calls this for as long as that folder is not empty.
        """

    async def check(self) -> builtins.list[Check]:
        """What `sandlot doctor` should say about this provider on this machine."""
        return []

    async def setup(self) -> str | None:
        """For `sandlot setup`: install what is missing, and say what was done. None if nothing is needed."""
        return None
