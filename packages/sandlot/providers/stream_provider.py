"""The base class of providers whose boxes are at an engine or a service, outside sandlot's state folder."""

import contextlib
import json
import logging
import os
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from ..base.errors import AuthFailed, InvalidArgument, NotFound, SandlotError, Unavailable, Unsupported
from ..base.loop import background, in_thread, uncancelled
from ..base.retry import delete_each, retry
from ..boxes.interface import Box
from ..boxes.stream.stream_box import StreamBox
from ..model import arguments
from ..model.spec import Spec
from ..state import box_records
from ..state.files import save_json
from ..state.home import state_folder
from ..state.owned_folder import OwnedFolder
from .base import Provider

_DEFAULT_LEASE = 300.0
_log = logging.getLogger("sandlot")


class StreamProvider(Provider):
    """A provider of `StreamBox`es. Write `provision`, `connect` and `remove`.

    Before a box is made, its id gets a claim: a folder in SANDLOT_HOME that its owner holds locked. If the
    owner dies, a later `sweep` finds the unlocked claim, and removes the box.
    """

    options: ClassVar[frozenset[str]] = frozenset({"lease"})

    @abstractmethod
    async def provision(self, box_id: str, spec: Spec) -> StreamBox:
        """Make a box that is no weaker than `spec`, with `Listed.labels_for(box_id, spec)`.

        Its first lifetime is `lease(spec)`. If this fails or is cancelled, `remove` is called.
        """

    @abstractmethod
    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        """Find an existing box, or raise `NotFound`. `spec` is empty on another machine."""

    @abstractmethod
    async def remove(self, box_id: str) -> None:
        """Delete all that has this id. After a failed create or a killed owner, there may be nothing."""

    async def adopt(self, native: object) -> StreamBox:
        """Make a box of the SDK's own sandbox, with `new_id()` as its id. For `Sandbox.wrap`."""
        raise Unsupported(f"The {self.name} provider can't wrap a {type(native).__name__}.")

    async def strays(self) -> list[str]:
        """Find the ids of sandlot's boxes that nobody renews or keeps, whichever machine made them."""
        return []

    def new_id(self) -> str:
        """Make an id for a box that has no claim."""
        return f"{self.name}-{os.urandom(6).hex()}"

    def note(self, box_id: str, facts: Mapping[str, Any]) -> None:
        """Save JSON values with a box's claim, for what `remove` and `connect` can't find by label."""
        with contextlib.suppress(FileNotFoundError):
            save_json(_note_of(box_id), {**self.noted(box_id), **facts}, durable=False)

    def noted(self, box_id: str) -> dict[str, Any]:
        """Read what `note` saved. It is empty if the box was made on another machine."""
        try:
            return dict(json.loads(_note_of(box_id).read_bytes()))
        except (OSError, ValueError):
            return {}

    @staticmethod
    def lease(spec: Spec) -> float:
        """Return the seconds for which a box outlives an owner that was killed: `options["lease"]`."""
        return arguments.timeout(spec.options.get("lease"), "options['lease']") or _DEFAULT_LEASE

    async def create(self, spec: Spec) -> Box:
        if spec.keep and self.billed and not spec.ttl:
            raise InvalidArgument(f"A kept {self.name} box costs money until it ends. Give it a ttl.")
        lease = self.lease(spec)
        box = None
        claim = OwnedFolder.create(self.name, parent="claims")
        try:
            box = await self.provision(claim.id, spec)
            box.claim = claim
            box.hold_lease(lease)
            await box.boot()
        except BaseException as error:
            await uncancelled(self._clean_up(claim, box, error))
            raise
        background(self._sweep_quietly())
        return box

    async def revive(self, box_id: str, spec: Spec) -> Box:
        try:
            box = await self.connect(box_id, spec)
        except NotFound:
            # The key may be another account's. A later sweep must not delete the box, which its ttl ends.
            if self.billed and (claim := OwnedFolder.claim(box_id, parent="claims")):
                await in_thread(claim.remove)
            raise
        return await self._booted(box)

    async def wrap(self, native: object) -> Box:
        return await self._booted(await self.adopt(native))

    async def sweep(self, *, everywhere: bool = False) -> list[str]:
        claims = await in_thread(lambda: box_records.unwanted("claims", f"{self.name}-"))
        removed = []
        unwanted = {claim.id for claim in claims}

        async def remove(box_id: str) -> None:
            await self.remove(box_id)
            removed.append(box_id)

        try:
            try:
                unwanted.update(await retry(self.strays) if everywhere else ())
            except SandlotError:
                # This machine's leftovers are known without a search.
                await delete_each(unwanted, remove, "boxes")
                raise
            await delete_each(unwanted, remove, "boxes")
        finally:
            for claim in claims:
                (claim.remove if claim.id in removed else claim.release)()
        return removed

    async def _booted(self, box: StreamBox) -> Box:
        try:
            await box.boot()
        except BaseException:
            await uncancelled(box.stop("it failed to start"))
            raise
        return box

    async def _clean_up(self, claim: OwnedFolder, box: StreamBox | None, error: BaseException) -> None:
        if box is not None:
            try:
                await box.destroy("it failed to start")
            except SandlotError as failure:
                _log.warning("%s", failure)
            return
        # After a refusal an engine has made nothing, and may be out of reach. What is billed must be sure.
        clean = isinstance(error, Unsupported | InvalidArgument) and not self.billed
        try:
            await (self.remove(claim.id) if clean else retry(lambda: self.remove(claim.id)))
            clean = True
        except SandlotError as failure:
            # Without a key or an engine nothing was made either, and the caller is told of that.
            if not clean and not isinstance(error, AuthFailed | Unavailable):
                _log.warning("The box %s may be left until `sandlot gc`. %s", claim.id, failure)
        finally:
            (claim.remove if clean else claim.release)()

    async def _sweep_quietly(self) -> None:
        try:
            await self.sweep()
        except SandlotError as error:
            _log.warning("Earlier %s boxes were left behind. %s", self.name, error)


def _note_of(box_id: str) -> Path:
    return state_folder("claims") / box_id / "note.json"
