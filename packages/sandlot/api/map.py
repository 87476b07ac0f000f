"""`map` and `amap`: a function over many items, each in a clean box."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from ..base.errors import InvalidArgument
from ..base.loop import on_loop, run_sync
from ..base.progress import Progress
from ..keeper.interface import destroy_all
from ..model import arguments
from .async_sandbox import AsyncSandbox, check_create_arguments, rebuilding_once
from .sandbox import Sandbox

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Outcome(Generic[Item, Value]):
    """The result of `map` for one `item`: the function's `value`, or the `error` that it raised."""

    item: Item
    value: Value | None = None
    error: BaseException | None = None

    @property
    def ok(self) -> bool:
        """Whether the function returned without an error."""
        return self.error is None


def _is_being_cancelled() -> bool:
    task = asyncio._get_running_loop() and asyncio.current_task()
    return bool(task and task.cancelling())


class _Batch(Generic[Item, Value]):
    """The state that one call's workers share. They are threads for `map`, and tasks for `amap`."""

    def __init__(
        self, items: Iterable[Item], concurrency: int | None, progress: bool, create: dict[str, Any]
    ):
        check_create_arguments(create)
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise InvalidArgument(f"items must be a list or another iterable, not {type(items).__name__}.")
        total = len(items) if isinstance(items, Sized) else None
        wanted = 2 * (os.cpu_count() or 1) if concurrency is None else concurrency
        self.workers = min(arguments.count("concurrency", wanted, 1), total or wanted)
        self.progress = Progress("map", total, unit="items", enabled=progress)
        self.stopped = False
        self.live: set[AsyncSandbox] = set()
        self._create = rebuilding_once(create)
        self._items = enumerate(items)
        self._lock = threading.Lock()
        self._outcomes: dict[int, Outcome[Item, Value]] = {}
        self._spare: list[AsyncSandbox] = []

    async def prepare(self) -> None:
        """Make the first box alone, so that a wrong argument or a failing set-up is one error."""
        box = await AsyncSandbox.create(**self._create)
        self._spare.append(box)
        self.live.add(box)

    async def work(self, call: Callable[[AsyncSandbox, Item], Awaitable[Value]]) -> None:
        while not self.stopped:
            with self._lock:
                index, item = next(self._items, (None, cast(Item, None)))
                box = self._spare.pop() if self._spare and index is not None else None
            if index is None:
                return
            try:
                box = box or await AsyncSandbox.create(**self._create)
                async with box:
                    self.live.add(box)
                    if not self.stopped:
                        self._outcomes[index] = Outcome(item=item, value=await call(box, item))
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                # A cancellation of something that `fn` awaited is that item's failure. One of `amap` is not.
                if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                    raise
                self._outcomes[index] = Outcome(item=item, error=error)
            finally:
                self.live -= {box}
            self.progress.advance(1)

    async def stop(self) -> None:
        """Destroy the live boxes, which also ends the calls that threads are blocked in."""
        self.stopped = True
        await on_loop(destroy_all([box._keeper for box in self.live.copy()]), cancellable=False)

    def outcomes(self) -> list[Outcome[Item, Value]]:
        return [self._outcomes[index] for index in range(len(self._outcomes))]


def map(
    fn: Callable[[Sandbox, Item], Value],
    items: Iterable[Item],
    *,
    concurrency: int | None = None,
    progress: bool = True,
    **create_args: Any,
) -> list[Outcome[Item, Value]]:
    """Call `fn(box, item)` for each item, in threads and each in a new box. Returns outcomes in order.

    Args:
        fn: What it raises becomes that item's `error`, and the other items go on.
        items: Any iterable. It is read as boxes become free.
        concurrency: The maximum number of boxes at once. By default twice the number of cores.
        progress: Show a progress bar, if stderr is a terminal.
        **create_args: Arguments for `Sandbox.create`.
    """
    if inspect.iscoroutinefunction(fn) or not callable(fn):
        raise InvalidArgument("fn must be a plain function of a box and an item. For an async one, use amap.")
    batch: _Batch[Item, Value] = _Batch(items, concurrency, progress, create_args)

    async def call(box: AsyncSandbox, item: Item) -> Value:
        return fn(Sandbox(box), item)

    def work() -> None:
        try:
            run_sync(batch.work(call))
        except BaseException:
            run_sync(batch.stop())
            raise

    with batch.progress, ThreadPoolExecutor(batch.workers, "sandlot-map") as threads:
        try:
            run_sync(batch.prepare())
            for worker in [threads.submit(work) for _ in range(batch.workers)]:
                worker.result()
        finally:
            run_sync(batch.stop())
    return batch.outcomes()


async def amap(
    fn: Callable[[AsyncSandbox, Item], Awaitable[Value]],
    items: Iterable[Item],
    *,
    concurrency: int | None = None,
    progress: bool = True,
    **create_args: Any,
) -> list[Outcome[Item, Value]]:
    """Await `fn(box, item)` for each of `items`, each in a new `AsyncSandbox`. Returns outcomes in order.

    `concurrency`, `progress` and `create_args` are as in `map`.
    """
    if not callable(fn):
        raise InvalidArgument("fn must be an async function of a box and an item.")
    batch: _Batch[Item, Value] = _Batch(items, concurrency, progress, create_args)
    with batch.progress:
        try:
            await batch.prepare()
            async with asyncio.TaskGroup() as tasks:
                for _ in range(batch.workers):
                    tasks.create_task(batch.work(fn))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            await batch.stop()
    return batch.outcomes()
