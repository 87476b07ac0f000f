"""One item of `map`: its box, its timeout, and the cause of a failure. This runs on the I/O thread."""

import asyncio
import contextlib
import itertools
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from ..audit.activity import internal
from ..base.errors import (
    AuthFailed,
    Conflict,
    InvalidArgument,
    ProviderError,
    SandboxGone,
    SandlotError,
    TooLarge,
)
from ..base.loop import clock, in_thread, uncancelled
from ..boxes.end_state import AtLimit
from ..model.results import CommandFailed
from .async_sandbox import AsyncSandbox
from .item_call import ItemCall

Item = TypeVar("Item")
Value = TypeVar("Value")

# Every outcome holds its patch in memory.
_MAX_PATCH_SIZE = "64MiB"
_BAD_FILES = (InvalidArgument, TooLarge)
_FIRST_WAIT, _MAX_WAIT = 0.5, 30.0
_log = logging.getLogger("sandlot")


@dataclass(frozen=True, kw_only=True)
class Outcome(Generic[Item, Value]):
    """The result of `map` for one `item`: the function's `value`, or the `error` that ended it."""

    item: Item
    value: Value | None = None
    error: BaseException | None = None
    """What the function raised, a `TimeoutError`, or the failure of the infrastructure."""
    index: int = field(default=0, compare=False)
    """The item's position in `items`."""
    box_id: str | None = field(default=None, compare=False)
    """The box of the last attempt, whose audit `sandlot audit` shows. None if it could not be made."""
    duration: float = field(default=0.0, compare=False)
    """The seconds for which the function ran, in the last attempt."""
    attempts: int = field(default=1, compare=False)
    """How often the item was tried: 1, and one more for each retry."""
    infrastructure_failed: bool = False
    """Whether the `error` is no fault of the item's, so that it must not count as a score."""
    patch: bytes | None = field(default=None, repr=False)
    """With `patch=`, what the box changed, for `git apply`. A failed or timed-out item has one too."""

    @property
    def ok(self) -> bool:
        """Whether the function returned without an error."""
        return self.error is None


class _ItemBox(AsyncSandbox):
    """A handle that notes whether its user ended the box. The keeper can't tell that from `sandlot rm`."""

    ended_here = False

    async def close(self) -> None:
        self.ended_here |= not self.closed
        await super().close()

    async def destroy(self) -> None:
        self.ended_here |= not self.closed
        await super().destroy()

    async def stop(self, *, if_unused: bool = False) -> None:
        await super().stop(if_unused=if_unused)
        self.ended_here = True


@dataclass
class Rollouts(Generic[Item, Value]):
    """Runs items, each in a new box, with the checked arguments of `map`."""

    start_call: Callable[[AsyncSandbox, Item], ItemCall[Value]]
    create: dict[str, Any]
    timeout: float | None
    retries: int
    patch: str | bool
    _spare: _ItemBox | None = None

    async def prepare(self) -> None:
        """Make the first box alone, so that a wrong argument or a failing setup is one error."""
        for attempt in itertools.count(1):
            try:
                self._spare = await _ItemBox.create(**self.create)
                await self._take_patch(self._spare)
                break
            except (ProviderError, SandboxGone) as error:
                await self.close()
                if attempt > self.retries or isinstance(error, AuthFailed):
                    raise
                await _wait_to_retry("The first box", error, attempt)
        assert self._spare is not None
        # Or a passing failure of this provider would move some items to the next one.
        self.create = self.create | {"provider": self._spare.info.provider}

    async def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare:
            await spare.destroy()

    async def run(self, index: int, item: Item) -> Outcome[Item, Value]:
        for attempt in itertools.count(1):
            outcome = await self._attempt(item, attempt)
            if self._is_final(outcome, attempt):
                break
            await _wait_to_retry(f"Item {index}", outcome.error, attempt)
        return replace(outcome, index=index, attempts=attempt)

    def _is_final(self, outcome: Outcome[Item, Value], attempt: int) -> bool:
        return not outcome.infrastructure_failed or attempt > self.retries or not _may_pass(outcome.error)

    async def _attempt(self, item: Item, attempt: int) -> Outcome[Item, Value]:
        box, self._spare = self._spare, None
        try:
            box = box or await _ItemBox.create(**self.create)
        except Exception as error:
            return Outcome(item=item, error=error, infrastructure_failed=True)
        call, keep = None, False
        try:
            began, call = clock(), self.start_call(box, item)
            in_time = await call.wait(self.timeout)
            outcome = Outcome[Item, Value](item=item, box_id=box.id, duration=clock() - began)
            if in_time:
                outcome = replace(outcome, value=call.value, error=call.error)
            else:
                call.cancel()
                late = TimeoutError(f"The item timed out after {self.timeout:g} s.")
                outcome = replace(outcome, error=late)
            outcome = await self._conclude(box, outcome, check=in_time)
            keep = self._is_final(outcome, attempt)
            return outcome
        finally:
            await uncancelled(_clean_up(box, call, keep=keep))

    async def _conclude(
        self, box: _ItemBox, outcome: Outcome[Item, Value], *, check: bool
    ) -> Outcome[Item, Value]:
        """Add the patch, and find out whether the infrastructure failed."""
        try:
            outcome = replace(outcome, patch=await self._take_patch(box))
        except Exception as error:
            if outcome.error is None:
                error.add_note("The function returned, but the box's patch could not be taken.")
                outcome = replace(outcome, error=error)
            else:
                outcome.error.add_note(f"The box's patch could not be taken: {error}")
        if check:
            # An agent's loop may have swallowed the error, and scored a command that died with its box.
            with contextlib.suppress(SandboxGone, ProviderError, OSError), internal("check the box"):
                await box._keeper.with_watchdog(box.files.stat("/"))
        end = box._keeper.end_state
        if end.ended and not (box.ended_here or isinstance(end.reason, AtLimit)):
            gone = SandboxGone(end.message)
            gone.__context__ = outcome.error
            return replace(outcome, value=None, error=gone, infrastructure_failed=True)
        return replace(outcome, infrastructure_failed=_is_from_provider(outcome.error))

    async def _take_patch(self, box: AsyncSandbox) -> bytes | None:
        if self.patch is False:
            return None
        remote = None if self.patch is True else self.patch
        since = None if self.create.get("push") else self.create["snapshot"]
        try:
            changes = await box.diff(remote, since=since, max_size=_MAX_PATCH_SIZE)
        except SandlotError as error:
            if isinstance(error, _BAD_FILES) or box.closed or "snapshots" not in box.info.capabilities:
                raise
            # A process of the item's may still be writing, or be in the way. A fork has the files of one
            # moment, and no processes. So what fails there, apart from the files, is not the item's doing.
            try:
                async with await box.fork(1) as (still,):
                    changes = await still.diff(remote, since=since, max_size=_MAX_PATCH_SIZE)
            except (*_BAD_FILES, ProviderError):
                raise
            except SandlotError as failure:
                # The item's own box may have ended meanwhile, as at its ttl.
                box._keeper.check()
                raise ProviderError(f"A box that the patch needs has failed: {failure}") from failure
        return await in_thread(lambda: changes.patch)


async def _clean_up(box: AsyncSandbox, call: ItemCall[Any] | None, *, keep: bool) -> None:
    """End the box, and so what the function is waiting for. A kept box stays only with `keep`."""
    if call:
        call.cancel()
    try:
        await (box.close() if keep else box.destroy())
    except Exception as error:
        # The item's result stands, and `sandlot gc` removes what is left.
        _log.warning("The box %s could not be closed: %s", box.id, error)
    if call:
        await call.wait_for_clean_up()


def _is_from_provider(error: BaseException | None) -> bool:
    """Whether `error` is a provider's, also if a framework has wrapped it in one of its own."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_from_provider, error.exceptions))
    return error is not None and (isinstance(error, ProviderError) or _is_from_provider(error.__cause__))


def _may_pass(error: BaseException | None) -> bool:
    """Whether trying again could help. It can't with a wrong key, or a snapshot that has been deleted."""
    return not isinstance(error, AuthFailed | InvalidArgument | Conflict | CommandFailed)


async def _wait_to_retry(what: str, error: BaseException | None, attempt: int) -> None:
    _log.info("%s is tried again: %s", what, error)
    if isinstance(error, SandboxGone):
        return
    # At random, so that items which failed together don't come back together.
    wait = min(_FIRST_WAIT * 2 ** min(attempt - 1, 10), _MAX_WAIT) * random.uniform(0.5, 1)
    await asyncio.sleep(max(wait, getattr(error, "retry_after", None) or 0))
