"""Holds a connection that the policy would refuse, while the box's owner is asked about it."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Protocol

from ...base.loop import clock
from ...model.refusal import Refusal
from .. import loopback
from ..hosts import WEB_PORTS, Address, HostRule, Target, address_of, is_loopback, is_public, is_reserved
from ..policy import Policy
from ..registries import preset_of
from . import dialer

MAX_WAITING = 16
MAX_REFUSED = 200
"""After this many questions without a yes, the owner is asked no more."""
_METHOD = re.compile(r"[A-Z]{1,16}")
_log = logging.getLogger("sandlot")


class _Proxy(Protocol):
    """What `Questions` needs of the box's `ProxyContext`."""

    policy: Policy
    hostname: str | None
    event: Callable[..., None]


@dataclasses.dataclass(eq=False)
class _Question:
    """One rule that the owner may add. All the connections that need it wait for the same answer."""

    refusal: Refusal
    target: Target
    rule: HostRule
    deadline: float
    settled: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    timer: asyncio.TimerHandle | None = None


class Questions:
    """The questions for one callback of the owner's, which takes them one at a time with `next`.

    Args:
        context: The box's proxy.
        timeout: How long a connection may wait for one answer.
        allow: Adds a rule to the box for good.
    """

    def __init__(
        self, context: _Proxy, timeout: float, allow: Callable[[HostRule], Awaitable[object]]
    ) -> None:
        self._context = context
        self._timeout = timeout
        self._allow = allow
        self._waiting: dict[HostRule, _Question] = {}
        self._asked: _Question | None = None
        self._refused: set[HostRule] = set()
        self._refusal_count = 0
        self._changed = asyncio.Event()
        self._closed = False

    # The box's side.

    def may_ask(self, target: Target) -> bool:
        """Whether `target`, which the policy does not allow, is something that the owner could be asked."""
        return self._rule_for(target) is not None

    async def ask(self, target: Target, method: str) -> None:
        """Wait until the policy allows `target`, or it is clear that it won't. The caller checks which."""
        if rule := self._rule_for(target):
            shown = Target(rule.host, target.port)
            address = address_of(rule.host)
            private = is_loopback(rule.host) or (address is not None and not is_public(address))
            await self._wait(shown, rule, _refusal(shown, method, private=private, preset=preset_of(shown)))
        await self._ask_about_address(target, method)

    def _rule_for(self, target: Target) -> HostRule | None:
        """What a yes would add. None if the policy allows `target`, or if nobody may be asked about it."""
        policy = self._context.policy
        if target.host in loopback.HOST_NAMES and not loopback.is_listed(policy, target):
            if policy.denies(target):
                return None
            target = Target("localhost", target.port)
        elif policy.tunnel_rule(target) or loopback.is_in_box(policy, target, self._context.hostname):
            return None
        address, ports = address_of(target.host), _ports(target)
        if (
            policy.denies(target)
            or (address and is_reserved(address))
            or self._has_secret(target.host, ports)
        ):
            return None
        # A name may lead anywhere, and the owner has seen only the name.
        rule = HostRule(target.host, ports, public_only=not (address or target.host == "localhost"))
        return rule if self._is_open(rule) else None

    async def _ask_about_address(self, target: Target, method: str) -> None:
        """If an allowed name leads only to private addresses, ask whether it may lead to one of them."""
        rule = self._context.policy.tunnel_rule(target)
        if rule is None or rule.exact or self._has_secret(target.host, _ports(target)):
            return
        if target.host in loopback.HOST_NAMES or loopback.is_in_box(
            self._context.policy, target, self._context.hostname
        ):
            return
        address = next(filter(_may_be_shown, await dialer.closed_addresses(target, rule)), None)
        if address is None or self._is_secrets_address(address, _ports(target)):
            return
        # The owner may have answered another connection's question during the look-up.
        rule = self._context.policy.tunnel_rule(target)
        if rule is None or rule.exact or str(address) in rule.pinned:
            return
        name = None if address_of(target.host) else target.host
        pinned = HostRule(target.host, _ports(target), public_only=True, pinned=(str(address),))
        if self._is_open(pinned):
            # The address is the `host`, so that a callback that goes by names alone says no.
            refusal = _refusal(Target(str(address), target.port), method, private=True, name=name)
            await self._wait(target, pinned, refusal)

    def _has_secret(self, host: str, ports: frozenset[int]) -> bool:
        """Whether a rule for these would undo a secret's limits on paths, methods and other credentials."""
        policy = self._context.policy
        return any(policy.secrets_for(loopback.as_listed(policy, Target(host, port))) for port in ports)

    def _is_secrets_address(self, address: Address, ports: frozenset[int]) -> bool:
        return self._has_secret("localhost" if address.is_loopback else str(address), ports)

    def _is_open(self, rule: HostRule) -> bool:
        return not self._closed and rule not in self._refused and self._refusal_count < MAX_REFUSED

    async def _wait(self, target: Target, rule: HostRule, refusal: Refusal) -> None:
        question = self._waiting.get(rule)
        if question is None:
            if len(self._waiting) >= MAX_WAITING:
                return
            question = self._waiting[rule] = _Question(refusal, target, rule, clock() + self._timeout)
            question.timer = asyncio.get_running_loop().call_later(self._timeout, self._expire, question)
            self._changed.set()
        await question.settled.wait()

    # The owner's side.

    async def next(self) -> Refusal | None:
        """Wait for the oldest question, which `answer` then answers. None once this is closed."""
        while not (self._waiting or self._closed):
            self._changed.clear()
            await self._changed.wait()
        if self._closed:
            return None
        self._asked = question = next(iter(self._waiting.values()))
        return dataclasses.replace(question.refusal, timeout=max(0.0, question.deadline - clock()))

    async def answer(self, yes: bool) -> None:
        """Answer the question that `next` returned last. An answer that comes too late has no effect."""
        question, self._asked = self._asked, None
        if question is None or question.settled.is_set():
            return
        # The policy may have been given a secret for that host since.
        if not yes or self._has_secret(question.rule.host, question.rule.ports or frozenset()):
            self._decline(question)
            return
        try:
            await self._allow(question.rule)
        except Exception:
            self._decline(question)
            raise
        self._settle(question)

    def release_allowed(self) -> None:
        """Let those go on that the policy has come to allow in some other way."""
        for question in list(self._waiting.values()):
            policy = self._context.policy
            rule = policy.tunnel_rule(loopback.as_listed(policy, question.target))
            if rule and (rule.exact or set(question.rule.pinned) <= set(rule.pinned)):
                self._settle(question)

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        for question in list(self._waiting.values()):
            self._settle(question)

    def _expire(self, question: _Question) -> None:
        # It is not remembered, since an owner who was away may answer the next time.
        if question is self._asked:
            self._count_refusal()
        self._settle(question)

    def _decline(self, question: _Question) -> None:
        self._refused.add(question.rule)
        self._count_refusal()
        self._context.event("decline", host=question.refusal.host, port=question.refusal.port)
        self._settle(question)

    def _count_refusal(self) -> None:
        self._refusal_count += 1
        if self._refusal_count == MAX_REFUSED:
            _log.warning("After %d questions without a yes, the box's owner is asked no more.", MAX_REFUSED)

    def _settle(self, question: _Question) -> None:
        if not question.settled.is_set():
            assert question.timer is not None
            question.timer.cancel()
            question.settled.set()
            del self._waiting[question.rule]


def _refusal(
    target: Target, method: str, *, private: bool, preset: str | None = None, name: str | None = None
) -> Refusal:
    checked = method if _METHOD.fullmatch(method) else None
    return Refusal(
        host=target.host, port=target.port, method=checked, name=name, private=private, preset=preset
    )


def _ports(target: Target) -> frozenset[int]:
    # With its port, a host that the box chose to call "public" is not shown as that word.
    is_word = "." not in target.host and ":" not in target.host
    return WEB_PORTS if target.port in WEB_PORTS and not is_word else frozenset([target.port])


def _may_be_shown(address: Address) -> bool:
    """Metadata services and the like are never asked about. The owner must name them."""
    return address.is_loopback or not is_reserved(address)
