"""Calls to a service, which may fail for a moment, or be under way when their caller gives up."""

import asyncio
import itertools
import random
import weakref
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any, TypeVar

from .errors import ProviderError, SandlotError
from .loop import uncancelled

T = TypeVar("T")

FIRST_WAIT = 0.25
_MAX_TRIES = 6
_CANCEL_INTERVAL = 0.1
_MAX_WAIT = 30.0
_MAX_PARALLEL_DELETES = 8

_given_up: weakref.WeakSet[ProviderError] = weakref.WeakSet()


async def retry(call: Callable[[], Awaitable[T]]) -> T:
    """Make a call that is safe to repeat, again after each transient `ProviderError`: six times in all.

    An error that a `retry` further in has given up on is let through, so nesting adds no tries.
    """
    for tried in itertools.count(1):
        try:
            return await call()
        except ProviderError as error:
            if not error.transient or error in _given_up:
                raise
            if tried == _MAX_TRIES or (error.retry_after or 0) > _MAX_WAIT:
                _given_up.add(error)
                raise
            # At random, so that boxes which failed together don't come back together.
            await asyncio.sleep(error.retry_after or FIRST_WAIT * 2 ** (tried - 1) * random.uniform(0.5, 1))
    raise AssertionError


async def delete_each(names: Collection[str], delete: Callable[[str], Awaitable[object]], what: str) -> None:
    """Call `delete` on every name, a few at a time and with retries, even if some fail.

    The first failure is then raised, and names all that are left. `what` is a plural, such as "boxes".
    """
    slots = asyncio.Semaphore(_MAX_PARALLEL_DELETES)
    failures: dict[str, Exception] = {}

    async def attempt(name: str) -> None:
        try:
            async with slots:
                await retry(lambda: delete(name))
        except Exception as error:
            failures[name] = error

    async with asyncio.TaskGroup() as group:
        for name in names:
            group.create_task(attempt(name))
    if not failures:
        return
    left = sorted(failures)
    first = failures[left[0]]
    summary = f"{len(left)} of {len(names)} {what} could not be deleted: {', '.join(left)}."
    for other in sorted(set(map(str, failures.values())) - {str(first)}):
        first.add_note(other)
    if isinstance(first, SandlotError):
        first.args = (f"{summary} {first} `sandlot gc` tries again.",)
    else:
        first.add_note(summary)
    raise first


async def end_tasks(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel `tasks` until they end. Some SDKs turn a cancellation into an error, which is then retried."""
    while tasks := [task for task in tasks if task.cancel()]:
        await asyncio.wait(tasks, timeout=_CANCEL_INTERVAL)


async def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, and delay any cancellation until then, so that what it makes can be removed."""
    return await uncancelled(work)
