"""A progress bar that shows only on a terminal, and only after half a second."""

import sys
import threading
from typing import Literal, Self

from .printable import printable

_QUIET_FOR = 0.5
_FRAME = 0.1
# Two bars would draw over each other, so the later one waits its turn.
_screen = threading.Lock()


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
        self._counting = threading.Lock()
        self._over = threading.Event()
        self._painter: threading.Thread | None = None

    def advance(self, n: int = 1) -> None:
        with self._counting:
            self.done += n

    def __enter__(self) -> Self:
        if self._enabled and _on_a_terminal():
            self._painter = threading.Thread(target=self._wait, name="sandlot-progress", daemon=True)
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._painter is not None:
            self._painter.join()

    def _wait(self) -> None:
        while not self._over.wait(_QUIET_FOR):
            if _screen.acquire(blocking=False):
                try:
                    self._paint()
                finally:
                    _screen.release()

    def _paint(self) -> None:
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
            while not self._over.wait(_FRAME):
                bar.update(task, total=self.total, completed=self.done, refresh=True)


def _on_a_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        # There is no stderr, or it has been closed.
        return False
