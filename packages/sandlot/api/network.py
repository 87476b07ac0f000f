"""The calls that change a running box's network policy: `allow`, `disallow` and `on_refusal`."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable
from typing import Self

from ..base import caller_loop
from ..base.errors import InvalidArgument, SandboxGone, SandlotError
from ..base.loop import caller, log_error, on_loop, run_sync
from ..keeper.interface import Keeper, new_key
from ..model import arguments
from ..model.refusal import Refusal
from ..network.additions import check_entries

RefusalCallback = Callable[[Refusal], bool | Awaitable[bool | None] | None]
ANSWER_TIME = 60
_MAX_ANSWER_TIME = 3600
_log = logging.getLogger("sandlot")


async def change_policy(keeper: Keeper, network: object, *, allow: bool) -> None:
    """Add entries to a box's policy or take them back, and log where that has less effect than it seems."""
    request = check_entries(network)
    work = keeper.network.allow(request) if allow else keeper.network.disallow(request)
    for warning in await on_loop(work, cancellable=False):
        _log.warning("%s", warning)


class RefusalWatch:
    """Passes a box's refusals to a callback, until it is closed. Use it in `with` or `async with`."""

    def __init__(self, keeper: Keeper, callback: RefusalCallback) -> None:
        self._keeper = keeper
        self._callback = callback
        self._key = new_key()
        self._cancel: Callable[[], None] = lambda: None

    def close(self) -> None:
        """Stop asking, and refuse the connections that are waiting. Safe to call twice."""
        run_sync(self.aclose())

    async def aclose(self) -> None:
        """`close`, for async code."""
        await on_loop(self._keeper.network.unwatch(self._key), cancellable=False)
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _serve(self, wait: Callable[[Awaitable[object], float], Awaitable[object]]) -> None:
        network = self._keeper.network
        try:
            while fields := await on_loop(network.next_refusal(self._key)):
                known = {name: fields[name] for name in fields.keys() & Refusal.__dataclass_fields__.keys()}
                yes = await self._decide(Refusal(**known), wait)
                try:
                    await on_loop(network.answer(self._key, yes))
                except SandboxGone:
                    return
                except (SandlotError, OSError) as error:
                    _log.warning("%s could not be allowed: %s", known["host"], error)
        except Exception as error:
            log_error(error)
        finally:
            await on_loop(network.unwatch(self._key), cancellable=False)

    async def _decide(
        self, refusal: Refusal, wait: Callable[[Awaitable[object], float], Awaitable[object]]
    ) -> bool:
        try:
            answer: object = self._callback(refusal)
            if inspect.isawaitable(answer):
                answer = await wait(answer, refusal.timeout)
        except Exception:
            _log.exception("The on_refusal callback failed, so %s is refused.", refusal)
            return False
        if not isinstance(answer, bool | None):
            # Such as the "n" that `input` returned, which is true.
            _log.warning(
                "The on_refusal callback returned %.80r, not True, so %s is refused.", answer, refusal
            )
        return answer is True


async def watch_refusals(keeper: Keeper, callback: RefusalCallback, timeout: object) -> RefusalWatch:
    """Start to pass refusals to `callback`: in the caller's event loop, or for sync code in a thread."""
    if not callable(callback):
        raise InvalidArgument(f"callback must be a function that takes a Refusal, not {callback!r:.80}.")
    seconds = arguments.timeout(timeout)
    if seconds is None or seconds > _MAX_ANSWER_TIME:
        raise InvalidArgument(
            f"timeout must be at most {_MAX_ANSWER_TIME} seconds, since a connection waits."
        )
    watcher = RefusalWatch(keeper, callback)
    try:
        await on_loop(keeper.network.watch(watcher._key, seconds))
        if caller() != threading.get_ident():
            watcher._cancel = caller_loop.spawn(lambda: watcher._serve(_wait_in_loop))
        else:
            threading.Thread(
                target=lambda: run_sync(watcher._serve(_wait_in_thread)), name="sandlot-refusals", daemon=True
            ).start()
    except BaseException:
        await watcher.aclose()
        raise
    return watcher


async def _wait_in_loop(answer: Awaitable[object], seconds: float) -> object:
    """Await a callback's answer. One that is late is cancelled, so that the next question can be asked."""
    # A little longer than the keeper waits, which would otherwise take this for a no, and remember it.
    return await caller_loop.within(seconds + 0.5, answer)


async def _wait_in_thread(answer: Awaitable[object], seconds: float) -> object:
    return asyncio.run(_wait_in_loop(answer, seconds))
