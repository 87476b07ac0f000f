"""`map`, `imap` and their async forms: a function over many items, each in a clean box."""

import asyncio
import atexit
import contextlib
import inspect
import itertools
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Sized
from typing import Any, Generic

from ..base import caller_loop
from ..base.errors import InvalidArgument
from ..base.loop import background, is_io_thread, on_loop, run_sync, start_task
from ..base.progress import Progress
from ..model import arguments
from ..model.arguments import Seconds, StrPath
from .async_sandbox import AsyncSandbox, check_create_arguments, rebuilding_once
from .item_call import ItemCall, TaskCall, ThreadCall
from .rollout import Item, Outcome, Rollouts, Value
from .sandbox import Sandbox

_NOT_PLAIN = "fn must be a plain function of a box and an item. For an async one, use amap."


class _Batch(Generic[Item, Value]):
    """One call's items. They are read where the caller is, and run by tasks on the I/O thread."""

    def __init__(
        self,
        start_call: Callable[[AsyncSandbox, Item], ItemCall[Value]],
        items: Iterable[Item],
        *,
        concurrency: int | None,
        timeout: Seconds | None,
        retries: int,
        patch: bool | StrPath,
        progress: bool,
        create: dict[str, Any],
    ) -> None:
        check_create_arguments(create)
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise InvalidArgument(f"items must be a list or another iterable, not {type(items).__name__}.")
        if patch is not False and not (create.get("push") or create.get("snapshot")):
            raise InvalidArgument("patch needs files to compare each box with. Pass push= or snapshot=.")
        self._rollouts = Rollouts(
            start_call,
            rebuilding_once(create),
            arguments.timeout(timeout),
            arguments.count("retries", retries),
            patch if isinstance(patch, bool) else arguments.path("patch", patch),
        )
        wanted = 2 * (os.cpu_count() or 1) if concurrency is None else concurrency
        self._concurrency = arguments.count("concurrency", wanted, 1)
        total = len(items) if isinstance(items, Sized) else None
        if create.get("name") and total not in (0, 1) and (self._concurrency > 1 or create.get("keep")):
            raise InvalidArgument("Each item has its own box, and boxes can't share a name. Use labels=.")
        self.progress = Progress("map", total, unit="items", enabled=progress)
        self._items = self._read(enumerate(items))
        self._unreadable: Exception | None = None
        self._pid = os.getpid()
        self._started = self._stopped = False
        self._unreported = 0
        self._tasks: set[asyncio.Task[Outcome[Item, Value]]] = set()
        self._ended: asyncio.Queue[asyncio.Task[Outcome[Item, Value]]] = asyncio.Queue()

    async def next(self) -> Outcome[Item, Value] | None:
        """Return the next outcome to end, or None after the last."""
        if not self._started:
            self._started = True
            # Before the boxes are closed at exit, or their items would be tried again.
            atexit.register(self.close)
            await on_loop(self._rollouts.prepare())
        for index, item in itertools.islice(self._items, self._concurrency - self._unreported):
            await on_loop(self._start(index, item))
            self._unreported += 1
        if not self._unreported:
            if self._unreadable:
                raise self._unreadable
            return None
        outcome = (await on_loop(self._ended.get())).result()
        self._unreported -= 1
        self.progress.advance(1)
        # Such as KeyboardInterrupt. But a cancellation of something that `fn` awaited is the item's failure.
        if not isinstance(outcome.error, Exception | SystemExit | asyncio.CancelledError | None):
            raise outcome.error
        return outcome

    def close(self) -> None:
        if is_io_thread():
            # The garbage collector has found an abandoned iterator.
            background(self._stop())
        elif self._pid == os.getpid() and not self._stopped:
            run_sync(self.aclose())

    async def aclose(self) -> None:
        await on_loop(self._stop(), cancellable=False)

    def _read(self, items: Iterator[tuple[int, Item]]) -> Iterator[tuple[int, Item]]:
        """Hold an error of the iterable back until the items before it have had their outcomes."""
        try:
            yield from items
        except Exception as error:
            self._unreadable = error

    async def _start(self, index: int, item: Item) -> None:
        task = start_task(self._rollouts.run(index, item))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self._ended.put_nowait)

    async def _stop(self) -> None:
        self._stopped = True
        atexit.unregister(self.close)
        if tasks := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(tasks)
        await self._rollouts.close()


def imap(
    fn: Callable[[Sandbox, Item], Value],
    items: Iterable[Item],
    *,
    concurrency: int | None = None,
    timeout: Seconds | None = None,
    retries: int = 0,
    patch: bool | StrPath = False,
    progress: bool = True,
    **create_args: Any,
) -> Generator[Outcome[Item, Value], None, None]:
    """Like `map`, but yield each outcome as it ends. Closing the generator ends the boxes that are running.

    `fn`, `items`, `concurrency`, `timeout`, `retries`, `patch`, `progress` and `create_args` are as in `map`.
    """
    if inspect.iscoroutinefunction(fn) or not callable(fn):
        raise InvalidArgument(_NOT_PLAIN)

    def call(box: AsyncSandbox, item: Item) -> Value:
        value = fn(Sandbox(box), item)
        # As from a lambda. It has not run, and would count as true.
        if inspect.iscoroutine(value):
            value.close()
            raise InvalidArgument(_NOT_PLAIN)
        return value

    batch: _Batch[Item, Value] = _Batch(
        lambda box, item: ThreadCall(lambda: call(box, item)),
        items,
        concurrency=concurrency,
        timeout=timeout,
        retries=retries,
        patch=patch,
        progress=progress,
        create=create_args,
    )

    def outcomes() -> Generator[Outcome[Item, Value], None, None]:
        with batch.progress, contextlib.closing(batch):
            while outcome := run_sync(batch.next()):
                yield outcome

    return outcomes()


async def aimap(
    fn: Callable[[AsyncSandbox, Item], Awaitable[Value]],
    items: Iterable[Item],
    *,
    concurrency: int | None = None,
    timeout: Seconds | None = None,
    retries: int = 0,
    patch: bool | StrPath = False,
    progress: bool = True,
    **create_args: Any,
) -> AsyncGenerator[Outcome[Item, Value], None]:
    """`imap` for an async `fn`. To leave the loop early, wrap this in `contextlib.aclosing`.

    `items`, `concurrency`, `timeout`, `retries`, `patch`, `progress` and `create_args` are as in `map`.
    """
    if not callable(fn):
        raise InvalidArgument("fn must be an async function of a box and an item.")
    schedule = caller_loop.scheduler()
    batch: _Batch[Item, Value] = _Batch(
        lambda box, item: TaskCall(lambda: fn(box, item), schedule),
        items,
        concurrency=concurrency,
        timeout=timeout,
        retries=retries,
        patch=patch,
        progress=progress,
        create=create_args,
    )
    with batch.progress:
        async with contextlib.aclosing(batch):
            while outcome := await batch.next():
                yield outcome


def map(
    fn: Callable[[Sandbox, Item], Value],
    items: Iterable[Item],
    *,
    concurrency: int | None = None,
    timeout: Seconds | None = None,
    retries: int = 0,
    patch: bool | StrPath = False,
    progress: bool = True,
    **create_args: Any,
) -> list[Outcome[Item, Value]]:
    """Call `fn(box, item)` for each item, in threads and each in a new box. Returns outcomes in order.

    Args:
        fn: What it raises becomes that item's `error`, and the other items go on.
        items: Any iterable. It is read as boxes become free.
        concurrency: The maximum number of boxes at once. By default twice the number of cores.
        timeout: Seconds that `fn` may take for one item. Its box is then closed, and the `error` is a
            `TimeoutError`.
        retries: How often to try an item again, in a new box, if its box could not be made or was lost, or
            the provider failed. The item's own failure or timeout is never retried.
        patch: Give each outcome its box's `patch`, against `push` or else `snapshot`. True takes the folder
            that `diff` would, and a path names another.
        progress: Show a progress bar, if stderr is a terminal.
        **create_args: Arguments for `Sandbox.create`.
    """
    options: dict[str, Any] = {"timeout": timeout, "retries": retries, "patch": patch, "progress": progress}
    with contextlib.closing(imap(fn, items, concurrency=concurrency, **options, **create_args)) as outcomes:
        return sorted(outcomes, key=lambda outcome: outcome.index)


async def amap(
    fn: Callable[[AsyncSandbox, Item], Awaitable[Value]],
    items: Iterable[Item],
    *,
    concurrency: int | None = None,
    timeout: Seconds | None = None,
    retries: int = 0,
    patch: bool | StrPath = False,
    progress: bool = True,
    **create_args: Any,
) -> list[Outcome[Item, Value]]:
    """Await `fn(box, item)` for each of `items`, each in a new `AsyncSandbox`. Returns outcomes in order.

    `concurrency`, `timeout`, `retries`, `patch`, `progress` and `create_args` are as in `map`. A timeout also
    cancels `fn`.
    """
    options: dict[str, Any] = {"timeout": timeout, "retries": retries, "patch": patch, "progress": progress}
    running = aimap(fn, items, concurrency=concurrency, **options, **create_args)
    async with contextlib.aclosing(running) as outcomes:
        return sorted([outcome async for outcome in outcomes], key=lambda outcome: outcome.index)
