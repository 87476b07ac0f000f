"""A minimal event loop. Importing asyncio would quadruple a box's boot time."""

from __future__ import annotations

import os
import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# EPOLLIN and EPOLLOUT. The host imports this too, on systems that have no epoll.
READ, WRITE = 1, 4


class Loop:
    """Calls back when a descriptor is ready or a timer is due."""

    def __init__(self) -> None:
        # epoll reports descriptors in the order they became ready, which keeps stdout and stderr
        # in the order they were written as far as two pipes allow.
        self._epoll = select.epoll()
        self._watched: dict[int, Callable[[], None]] = {}
        self._timers: list[tuple[float, Callable[[], None]]] = []

    def watch(self, fd: int, callback: Callable[[], None], events: int = READ) -> None:
        if fd not in self._watched:
            self._epoll.register(fd, events)
        self._watched[fd] = callback

    def unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def close(self, fd: int) -> None:
        self.unwatch(fd)
        os.close(fd)

    def later(self, delay: float, callback: Callable[[], None]) -> None:
        self._timers.append((time.monotonic() + delay, callback))

    def run_once(self) -> None:
        """Wait for events, and handle them. Callbacks must tolerate a spurious call."""
        wait = -1.0
        if self._timers:
            wait = max(0.0, min(when for when, _ in self._timers) - time.monotonic())
        for fd, _ in self._epoll.poll(wait, 64):
            callback = self._watched.get(fd)
            if callback is not None:
                callback()
        if self._timers:
            now = time.monotonic()
            due = [callback for when, callback in self._timers if when <= now]
            self._timers = [timer for timer in self._timers if timer[0] > now]
            for callback in due:
                callback()
