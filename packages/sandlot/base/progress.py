"""A progress bar that shows only on a terminal, and only after half a second."""

import sys
import threading
from typing import Literal, Self

from .printable import printable

_QUIET_FOR = 0.5
_REFRESH_INTERVAL = 0.1
# Two bars would draw over each other, so the later one waits its turn.
_terminal_lock = threading.Lock()


class Progress:
    """A progress bar that any thread can advance. `total` may be set later."""

    def __init__(
        self,
        description: str,
        total: int | None = None,
        unit: Literal["bytes", "items"] = "bytes",
        enabled: bool = True,
    ) -> None:
        self.total = total
        self.done = 0
        self._description = printable(description)
        self._unit = unit
        self._enabled = enabled
        self._count_lock = threading.Lock()
        self._finished = threading.Event()
        self._thread: threading.Thread | None = None

    def advance(self, n: int = 1) -> None:
        with self._count_lock:
            self.done += n

    def __enter__(self) -> Self:
        if self._enabled and _on_a_terminal():
            self._thread = threading.Thread(target=self._draw_when_due, name="sandlot-progress", daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        if self._thread is not None:
            self._thread.join()

    def _draw_when_due(self) -> None:
        while not self._finished.wait(_QUIET_FOR):
            if _terminal_lock.acquire(blocking=False):
                try:
                    self._draw()
                finally:
                    _terminal_lock.release()

    def _draw(self) -> None:
        from rich import console, progress

        counts: list[progress.ProgressColumn] = [progress.MofNCompleteColumn()]
        if self._unit == "bytes":
            counts = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            *counts,
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task = bar.add_task(self._description, total=self.total, completed=self.done)
            while not self._finished.wait(_REFRESH_INTERVAL):
                bar.update(task, total=self.total, completed=self.done, refresh=True)


def _on_a_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        # There is no stderr, or it has been closed.
        return False
