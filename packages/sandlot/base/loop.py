"""The one thread that does every box's I/O, and how callers reach it.

The public API is written once, as coroutines that hand their work to that thread with `on_loop`.
An event loop, asyncio's or trio's, awaits them as usual. `run_sync` steps them in the calling thread
instead, where `on_loop` simply blocks. Either way the code between those hand-offs, users' callbacks
included, runs where the caller is.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

from . import caller_loop
from .errors import SandboxGone, SandlotError

T = TypeVar("T")

_log = logging.getLogger("sandlot")
_TICK = 1.0

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()
_inherited: list[object] = []
_private_fds: set[int] = set()
_tasks: set[asyncio.Task[Any]] = set()


class _Thread(threading.local):
    """What each thread knows of its own `run_sync`."""

    # While `run_sync` is stepping: the event loop that was running then, or None. A loop that a
    # callback starts further in is a different one, and its tasks must not block.
    stepping: object = False


_thread = _Thread()


class _Clock:
    """Monotonic time, less the time for which this process was suspended, as by Ctrl-Z or a debugger.

    The I/O loop's timers go by it. On the real clock every deadline would have passed when the process
    resumes, and healthy boxes would be taken for hung ones.
    """

    def __init__(self) -> None:
        now = time.monotonic()
        # The real time and this clock's, in one value because any thread may read them.
        self._last_tick = (now, now)

    def now(self) -> float:
        real, own = self._last_tick
        return own + min(time.monotonic() - real, 2 * _TICK)

    def tick(self) -> None:
        own = self.now()
        self._last_tick = (time.monotonic(), own)
        asyncio.get_running_loop().call_later(_TICK, self.tick)


def clock() -> float:
    """Return the time for deadlines, in seconds. It stands still while this process is suspended."""
    return (_loop or _io_loop()).time()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a `coroutine` that awaits only sandlot's calls, in this thread, and return its result.

    It needs no event loop, so code that serves both sync and async callers can be written once.
    """
    outer, _thread.stepping = _thread.stepping, caller_loop.running()
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        _thread.stepping = outer
    coroutine.close()
    raise SandlotError("run_sync was given a coroutine that awaits something other than sandlot's calls.")


def is_io_thread() -> bool:
    return _loop is not None and asyncio._get_running_loop() is _loop


def caller() -> object:
    """Identify the calling thread or task."""
    return threading.get_ident() if _is_stepping() else caller_loop.current_task()


async def on_loop(work: Coroutine[Any, Any, T], *, cancellable: bool = True) -> T:
    """Run `work` on the I/O thread.

    If the caller is cancelled or interrupted, so is `work` (unless it is not `cancellable`), and the
    caller waits for it to clear up.
    """
    call = _Call(work, cancellable)
    return call.block() if _is_stepping() else await call.wait()


def background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task on the I/O thread. Its failure is logged, unless `shielded` gives it to a caller."""
    task = start_task(work)
    task.add_done_callback(_log_failure)
    return task


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task on the I/O thread, to be awaited later. A failure that nobody collects is logged."""
    task = asyncio.get_running_loop().create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def run_all(works: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Run coroutines to their ends, then raise the first failure, with the others as notes."""
    tasks = [start_task(work) for work in works]
    try:
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    except asyncio.CancelledError:
        for task in tasks:
            _log_failure(task)
        raise
    if failures := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        first = failures[0]
        for message in sorted(set(map(str, failures)) - {str(first)}):
            first.add_note(message)
        raise first


def soon(callback: Callable[[], object]) -> None:
    """Schedule `callback` on the I/O thread, from any thread. It runs before work that is sent later."""
    (_loop or _io_loop()).call_soon_threadsafe(callback)


def log_error(error: BaseException, level: int = logging.ERROR) -> None:
    """Log a failure that no caller will get."""
    # The end of a box needs no log, since every later call on it raises the same error.
    level = logging.DEBUG if isinstance(error, SandboxGone) else level
    # sandlot's own errors say what happened. Any other needs its traceback.
    trace = None if isinstance(error, SandlotError) else error
    _log.log(level, "A background task failed: %s: %s", type(error).__name__, error, exc_info=trace)


def _log_failure(task: asyncio.Future[Any], level: int = logging.ERROR) -> None:
    error = None if task.cancelled() else task.exception()
    if error is not None:
        log_error(error, level)


def _log_abandoned(task: asyncio.Future[Any]) -> None:
    # Work often fails just because its caller gave it up.
    _log_failure(task, logging.INFO)


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log a callback's failure, or a task's that nobody collected."""
    if "exception" in context:
        log_error(context["exception"])
    else:
        loop.default_exception_handler(context)


async def shielded(future: asyncio.Future[T]) -> T:
    """Wait for `future`'s result or error. A cancellation leaves it running."""
    future.remove_done_callback(_log_failure)
    if not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            future.remove_done_callback(_log_abandoned)
            future.add_done_callback(_log_abandoned)
            raise
    return future.result()


async def in_thread(work: Callable[[], T]) -> T:
    """Run blocking work off the I/O thread. A cancellation waits until the work has finished."""
    try:
        future = asyncio.get_running_loop().run_in_executor(None, work)
    except RuntimeError:
        # The interpreter is exiting, and starts no more threads.
        return work()
    try:
        return await shielded(future)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await future
        raise


def run_in_own_thread(work: Callable[[], T], name: str) -> asyncio.Future[T]:
    """From an event loop: start `work` in a new thread. Cancelling the future does not stop it.

    `in_thread` uses a small pool that all boxes share, also for their clean-up. Work that may take long,
    such as a transfer or a search, would fill that pool, so it runs here instead.
    """
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError as error:
        raise SandlotError(f"The call could not start: {error}.") from None
    return asyncio.wrap_future(outcome)


async def wait_or_stop(running: asyncio.Future[T], stop: Callable[[], None]) -> T:
    """Wait for a thread's result. If cancelled, call `stop`, and wait for the thread to clean up."""
    try:
        return await shielded(running)
    except asyncio.CancelledError:
        stop()
        await asyncio.wait([running])
        raise


async def uncancelled(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, and delay any cancellation until then."""
    return await on_loop(work, cancellable=False)


async def readable(fd: int, timeout: float | None) -> None:
    """Wait on the I/O thread until `fd` can be read, or the time is up."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await ready.wait()
    finally:
        loop.remove_reader(fd)


def keep_private(fd: int) -> int:
    """Close `fd` in forked children, where it would keep a box or a lock alive after its owner."""
    _private_fds.add(fd)
    return fd


def release_private(fd: int) -> int:
    """Call this before closing a descriptor that was given to `keep_private`."""
    _private_fds.discard(fd)
    return fd


def _allow_blocking() -> None:
    # `langgraph dev`, which deepagents-code runs, makes file system calls raise on any event loop, to
    # protect its own. This thread holds up no loop of theirs. The flag is private, and for one thread.
    # This can go once blockbuster has a public way to exempt a thread.
    if flag := getattr(sys.modules.get("blockbuster.blockbuster"), "_skip", None):
        flag.value = True


def _declare_asyncio() -> None:
    # Work inherits its caller's context, in which anyio may have noted that trio runs. httpx and the
    # providers' SDKs would believe that. A thread's own setting comes first.
    if setting := getattr(sys.modules.get("sniffio"), "thread_local", None):
        setting.name = "asyncio"


def _is_stepping() -> bool:
    return _thread.stepping is caller_loop.running()


def _io_loop() -> asyncio.AbstractEventLoop:
    global _loop  # noqa: PLW0603
    with _starting:
        if _loop is None:
            loop = asyncio.SelectorEventLoop()
            own_clock = _Clock()
            loop.time = own_clock.now  # type: ignore[method-assign]
            loop.call_soon(own_clock.tick)
            loop.set_exception_handler(_on_loop_error)
            threading.Thread(target=loop.run_forever, name="sandlot", daemon=True).start()
            _loop = loop
        return _loop


class _Call(Generic[T]):
    """One piece of work that is handed to the I/O thread, and that a thread or a task waits for."""

    def __init__(self, work: Coroutine[Any, Any, T], cancellable: bool) -> None:
        self._work = work
        self._cancellable = cancellable
        self._loop = _loop or _io_loop()
        self._task: asyncio.Task[T] | None = None
        self._finished = False
        self._value: T
        self._error: BaseException | None = None

    def block(self) -> T:
        done = threading.Lock()
        done.acquire()
        try:
            self._loop.call_soon_threadsafe(self._start, done.release)
            done.acquire()
        except BaseException:
            self._loop.call_soon_threadsafe(self._cancel, done.release)
            if not self._finished:
                done.acquire()
            raise
        return self._result()

    async def wait(self) -> T:
        done = caller_loop.new_event()
        notify = functools.partial(caller_loop.scheduler(), done.set)
        self._loop.call_soon_threadsafe(self._start, notify)
        try:
            with contextlib.nullcontext() if self._cancellable else caller_loop.shield():
                await done.wait()
        except GeneratorExit:
            raise
        except BaseException:
            self._loop.call_soon_threadsafe(self._cancel, notify)
            with caller_loop.shield():
                await done.wait()
            raise
        return self._result()

    def _start(self, notify: Callable[[], None]) -> None:
        def finish(task: asyncio.Task[T]) -> None:
            # The task is let go of here. Freed in the caller's thread, it would run a weak reference's
            # callback there, and Python swallows a Ctrl-C that lands in one.
            self._task = None
            try:
                self._value = task.result()
            except BaseException as error:
                self._error = error
            self._finished = True
            notify()

        _allow_blocking()
        _declare_asyncio()
        self._task = start_task(self._work)
        self._task.add_done_callback(finish)

    def _cancel(self, notify: Callable[[], None]) -> None:
        if self._task is None and not self._finished:
            # Ctrl-C came before the work was handed over.
            self._start(notify)
        # The caller leaves with its interrupt, and so misses a failure, such as that of a clean-up.
        if self._task is not None:
            self._task.add_done_callback(_log_failure)
            if self._cancellable:
                self._task.cancel()
        elif isinstance(self._error, Exception) and not self._cancellable:
            log_error(self._error)

    def _result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value


def _after_fork() -> None:
    global _loop, _starting
    # The parent's loop shares its epoll set with this process, so nothing may finalise it here.
    _inherited.extend((_loop, *_tasks))
    _tasks.clear()
    _loop, _starting = None, threading.Lock()
    if _private_fds:
        # Replaced rather than closed: objects here still own these numbers.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in _private_fds:
            os.dup2(null, fd, inheritable=False)
        os.close(null)
        _private_fds.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
