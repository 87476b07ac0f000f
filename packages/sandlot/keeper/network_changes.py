"""Widens a running box's network policy for good, at its owner's word."""

from __future__ import annotations

import asyncio
import dataclasses
import shlex
from typing import TYPE_CHECKING, Any

from ..base.errors import Conflict
from ..base.loop import uncancelled
from ..network import additions
from ..network.access import AccessRequest, ResolvedAccess, is_on_image
from ..network.egress import EgressController
from ..network.hosts import HostRule
from ..network.provider_egress import ProviderEgress, enforced_by_service
from .context import BoxContext
from .registration import BoxRegistration

if TYPE_CHECKING:
    from ..network.proxy.questions import Questions


class NetworkChanges:
    """Implements `NetworkHandle` in the process that owns the box."""

    def __init__(self, context: BoxContext, registration: BoxRegistration) -> None:
        self._context = context
        self._registration = registration
        self._lock = asyncio.Lock()
        self._watcher: str | None = None

    async def restore(self) -> None:
        """Put in force what was added to a box before it stopped, or to the parent of a fork."""
        if self._context.access and self._context.access.added:
            egress, added = self._require_egress(), self._context.access.added
            await egress.prepare(added, for_running=False)
            egress.set_added(added)
            self._note("allow", added, by="earlier")

    def advise_command(self) -> None:
        """From now on, have refusals name `sandlot allow`, if that works for this box."""
        egress = self._context.egress
        if egress and not isinstance(egress, ProviderEgress):
            name = self._context.spec.name
            is_plain = name and name[0] != "-" and shlex.quote(name) == name
            egress.advise_command(name if name and is_plain else self._context.box.id)

    async def allow(self, request: AccessRequest, by: str = "owner") -> list[str]:
        async with self._lock:
            egress, access = self._require_egress(), self._access()
            new = await additions.resolve_new(access, request)
            if new:
                await egress.prepare(new, for_running=True)
                await self._store(access, [*access.added, *new])
                self._apply(access, [*access.added, *new])
                self._note("allow", new, by=by)
            return additions.still_denied(access, new)

    async def disallow(self, request: AccessRequest) -> list[str]:
        async with self._lock:
            egress, access = self._require_egress(), self._access()
            remaining = additions.without(access, request)
            gone = [each for each in access.added if each not in remaining]
            await self._store(access, remaining)
            self._apply(access, remaining)
            self._note("disallow", gone)
            await egress.remove_settings(gone)
            return additions.still_allowed(egress.policy, request)

    async def watch(self, key: str, timeout: float) -> None:
        from ..network.proxy.questions import Questions

        egress = self._require_egress()
        # A program reads its certificates as it starts, long before the yes.
        await egress.prepare([], for_running=False)
        self._context.check()
        if egress.questions:
            raise Conflict(
                f"The refusals of {self._context.box.id} go to a callback or to `sandlot allow --ask` "
                "already. Close that one first."
            )

        async def allow(rule: HostRule) -> None:
            await uncancelled(self.allow(AccessRequest(rules=(rule,)), by="callback"))

        self._watcher = key
        egress.set_questions(Questions(egress, timeout, allow))

    async def next_refusal(self, key: str) -> dict[str, Any] | None:
        questions = self._questions(key)
        refusal = await questions.next() if questions else None
        return dataclasses.asdict(refusal) if refusal else None

    async def answer(self, key: str, yes: bool) -> None:
        if questions := self._questions(key):
            await questions.answer(yes)

    async def unwatch(self, key: str) -> None:
        if self._context.egress and self._questions(key):
            self._context.egress.set_questions(None)

    def _questions(self, key: str) -> Questions | None:
        return self._context.egress.questions if self._context.egress and key == self._watcher else None

    def _access(self) -> ResolvedAccess:
        context = self._context
        return context.access or ResolvedAccess(on_image=is_on_image(context.box.info.provider, context.spec))

    async def _store(self, access: ResolvedAccess, added: list[ResolvedAccess]) -> None:
        """Before any change takes effect, so that a full disk leaves the record and the box in agreement."""
        await self._registration.set_access(dataclasses.replace(access, added=added))

    def _apply(self, access: ResolvedAccess, added: list[ResolvedAccess]) -> None:
        access.added, self._context.access = added, access
        self._require_egress().set_added(added)
        for listener in self._context.policy_listeners:
            listener()

    def _note(self, kind: str, entries: list[ResolvedAccess], **more: object) -> None:
        hosts = dict.fromkeys(str(rule) for each in entries for rule in each.rules)
        presets = [name for each in entries for name in each.presets]
        addresses = [address for each in entries for rule in each.rules for address in rule.pinned]
        more |= {name: value for name, value in (("presets", presets), ("addresses", addresses)) if value}
        self._context.event(kind, network=list(hosts), **more)

    def _require_egress(self) -> EgressController:
        context = self._context
        context.require("egress", "has no network policy that sandlot can change.")
        assert context.egress is not None
        if isinstance(context.egress, ProviderEgress):
            raise enforced_by_service(context.box.info.provider)
        return context.egress
