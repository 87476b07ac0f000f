"""Making, finding and removing sandboxes. All are in one Modal app, and are known by their tags."""

import asyncio
import builtins
import time
from collections.abc import Mapping
from typing import Any

import modal
from modal.config import config

from sandlot import NotFound, Unsupported
from sandlot.providers import Check, Listed, Spec, StreamBox, StreamProvider

from . import images
from . import options as _terms
from . import tags as _tags
from .account import KEY_REMEDY, Account, Missing, ask, terminate
from .box import DEADLINE, LONGEST_LIFE, UNTIL, ModalBox, launch, moment

# A ttl runs from when the box is ready, and Modal's timeout from when it starts.
_TIME_TO_GET_READY = 600
# Another machine's clock may differ.
_BENEFIT_OF_DOUBT = 120
_CREDENTIALS = ("token_id", "access_token", "oidc_token_file", "oauth_refresh_token")


class ModalProvider(StreamProvider):
    name = "modal"
    isolation = "gvisor"
    at_best = "vm"
    options = StreamProvider.options | {"headers", "ports", "region", "runtime"}
    capabilities = _terms.CAPABILITIES
    enforces = frozenset({"cpus", "memory"})
    waived = _terms.WAIVED
    tested_on = "a stand-in"
    own_egress = True
    billed = True

    def __init__(self) -> None:
        self._account = Account()

    async def provision(self, box_id: str, spec: Spec) -> StreamBox:
        if (spec.ttl or 0) > LONGEST_LIFE:
            raise Unsupported("A Modal sandbox lives for 24 hours at most. Pass a shorter ttl.")
        life = min(LONGEST_LIFE, spec.ttl + _TIME_TO_GET_READY) if spec.ttl else LONGEST_LIFE
        tags = {
            **Listed.labels_for(box_id, spec),
            **_terms.tags(spec),
            "sandlot-created": moment(0),
            **({"sandlot-expires": moment(spec.ttl)} if spec.ttl else {}),
            UNTIL: moment(self.lease(spec)),
            DEADLINE: moment(life),
        }
        made = await launch(self._account, spec, tags, name=box_id, snapshot=spec.snapshot)
        return ModalBox(self._account, box_id, spec, *made)

    async def connect(self, box_id: str, spec: Spec) -> StreamBox:
        for sandbox in await self._carrying(box_id):
            tags = _tags.unpack(await ask(sandbox.get_tags.aio))
            return ModalBox(self._account, box_id, spec, sandbox, tags)
        raise NotFound(f"Modal has no box {box_id}. It has expired, or was deleted. Create a new one.")

    async def adopt(self, native: object) -> StreamBox:
        if not isinstance(native, modal.Sandbox):
            raise Unsupported(f"wrap takes a modal.Sandbox, not a {type(native).__name__}.")
        return ModalBox(self._account, self.new_id(), Spec(), native, {})

    async def remove(self, box_id: str) -> None:
        for sandbox in await self._carrying(box_id):
            await terminate(sandbox)
        images.abandon(box_id)

    async def list(self, labels: Mapping[str, str]) -> builtins.list[Listed]:
        found = {}
        for tags in await self._tags_of_each(labels):
            created, expires = float(tags.get("sandlot-created", 0)), float(tags.get("sandlot-expires", 0))
            if box := Listed.from_labels(tags, running=True, created=created, expires=expires or None):
                found[box.id] = box
        return [*found.values()]

    async def strays(self) -> builtins.list[str]:
        leases: dict[str, float] = {}
        for tags in await self._tags_of_each({}):
            if box_id := tags.get("sandlot-id"):
                leases[box_id] = max(leases.get(box_id, 0), float(tags.get(UNTIL, "inf")))
        return [box_id for box_id, until in leases.items() if until + _BENEFIT_OF_DOUBT < time.time()]

    def snapshot_scope(self, spec: Spec) -> str:
        return repr([config.get(name) for name in ("server_url", "environment", *_CREDENTIALS)])

    async def delete_snapshot(self, state: Mapping[str, Any]) -> None:
        images.discard(state["image"])
        await self.collect()

    async def collect(self) -> None:
        await images.collect(self._account)

    async def check(self) -> builtins.list[Check]:
        token = Check(name="token", status="ok", detail="set; `sandlot doctor --check modal` tries it")
        if not any(config.get(name) for name in _CREDENTIALS):
            token = Check(name="token", status="failed", detail="none is set", remedy=KEY_REMEDY)
        return [Check(name="sdk", status="ok", detail=f"modal {modal.__version__}"), token]

    async def _carrying(self, box_id: str) -> builtins.list[modal.Sandbox]:
        """Newest first. A list may not show a new sandbox yet, but until a rollback its name is the id."""
        found = await self._account.tagged({"sandlot-box": "true", "sandlot-id": box_id})
        return found or ([named] if (named := await self._account.named(box_id)) else [])

    async def _tags_of_each(self, labels: Mapping[str, str]) -> builtins.list[dict[str, str]]:
        """The SDK leaves tags out of a list, so each costs a call."""
        turns = asyncio.Semaphore(16)

        async def tags_of(sandbox: modal.Sandbox) -> dict[str, str]:
            try:
                async with turns:
                    return _tags.unpack(await ask(sandbox.get_tags.aio))
            except Missing:
                return {}

        sandboxes = await self._account.tagged({**labels, "sandlot-box": "true"})
        return await asyncio.gather(*map(tags_of, sandboxes))
