"""The kernel's main loop: read a cell from the host, run it, and report how it ended."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import faulthandler
import importlib
import os
import sys

from . import wire
from .cells import CellExecutor, format_error
from .displays import Displays

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .variables import Variables


class Kernel:
    """Takes over this process's standard streams, and runs the host's cells one at a time."""

    def __init__(self, marker: bytes) -> None:
        self._pid = os.getpid()
        self._requests = open(os.dup(0), "rb")
        self._stdout, self._stderr = wire.Sender(1, marker), wire.Sender(2, marker)
        self._cells = CellExecutor()
        self._displays = Displays(self._stdout)
        vars(builtins)["display"] = self._displays.display
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
        faulthandler.enable(self._stderr.fd)
        sys.argv = [""]
        # As in IPython: after the standard library, which a `json.py` would break, and before packages.
        packages = [at for at, folder in enumerate(sys.path) if folder.endswith("-packages")]
        sys.path.insert(packages[0] if packages else len(sys.path), "")

    def serve(self) -> None:
        _ignore_interrupts()
        self._stdout.send(b"ready")
        while True:
            self._cells.idle(self._requests.fileno())
            size = int.from_bytes(self._requests.read(4), "big")
            if not size:
                return
            source, max_text, manifest, *environment = wire.unpack(self._requests.read(size), size)
            for change in environment:
                name, is_set, value = change.partition(b"=")
                if is_set:
                    os.environb[name] = value
                else:
                    os.environb.pop(name, None)
            self._reopen_streams()
            importlib.invalidate_caches()
            outcome = self._run_and_report(source.decode(errors="replace"), int(max_text), manifest)
            _flush()
            self._stderr.send(b"end")
            self._stdout.send(b"end", *outcome)

    def _run_and_report(self, source: str, max_text: int, manifest: bytes) -> list[bytes]:
        """Return no fields, or three: "value" or "error", the text, and whether that was truncated."""
        variables = None
        if manifest:
            from .variables import Variables

            # Interrupts are still ignored, since one would leave the rest of the inputs unread.
            variables = Variables(manifest, self._requests, self._stdout)
            if not variables.is_complete:
                return []
        try:
            try:
                _signal.signal(_signal.SIGINT, _signal.default_int_handler)
                self._stdout.send(b"started")
                kind, text = b"value", self._run_with(variables, source, max_text)
            finally:
                _ignore_interrupts()
        except BaseException as error:
            # The interrupt may have landed in the `finally`.
            _ignore_interrupts()
            kind, text = b"error", None if _exit_code(error) == 0 else format_error(error)
        if text is None:
            return []
        data = wire.encode(text)
        return [kind, wire.shorten(data, max_text), b"cut" * (len(data) > max_text)]

    def _run_with(self, variables: Variables | None, source: str, max_text: int) -> str | None:
        if variables is None:
            return self._run(source, max_text)
        if not variables.set_inputs(self._cells.namespace):
            return None
        try:
            text = self._run(source, max_text)
        except SystemExit as error:
            if _exit_code(error):
                raise
            text = None
        variables.send_outputs(self._cells.namespace)
        return text

    def _run(self, source: str, max_text: int) -> str | None:
        self._displays.start_cell(max_text)
        interrupted = False
        try:
            value = self._cells.run(source)
            self._exit_if_forked(None)
            if value is None:
                return None
            self._cells.namespace["_"] = value
            text = repr(value)
            self._displays.show_value(value, text)
            return text
        except BaseException as error:
            self._exit_if_forked(error)
            interrupted = isinstance(error, KeyboardInterrupt)
            raise
        finally:
            self._displays.close_figures(show=not interrupted)

    def _exit_if_forked(self, error: BaseException | None) -> None:
        """End a forked child that reaches the end of the cell, as at the end of a script."""
        if os.getpid() != self._pid:
            try:
                if error is not None and not isinstance(error, SystemExit):
                    sys.stderr.write(format_error(error))
                _flush()
            finally:
                os._exit(0 if error is None else _exit_code(error))

    def _reopen_streams(self) -> None:
        """Reopen closed streams. `exit()` closes stdin, and script-style code may close the others."""
        for fd, own in ((1, self._stdout.fd), (2, self._stderr.fd)):
            os.set_blocking(own, True)
            try:
                os.fstat(fd)
            except OSError:
                os.dup2(own, fd)
        for fd, name in enumerate(("stdin", "stdout", "stderr")):
            stream = getattr(sys, name, None)
            if stream is None or getattr(stream, "closed", False):
                stream = (
                    open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False) if fd else open(os.devnull)
                )
                setattr(sys, name, stream)


def _ignore_interrupts() -> None:
    # Not SIG_IGN, which a thread's children would inherit.
    _signal.signal(_signal.SIGINT, lambda *_: None)


def _exit_code(error: BaseException) -> int:
    code = error.code if isinstance(error, SystemExit) else 1
    return 0 if code is None else code if isinstance(code, int) else 1


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:
            continue


def main(marker: bytes) -> None:
    try:
        Kernel(marker).serve()
    except BaseException as error:
        os.write(2, wire.encode(format_error(error)))
    finally:
        # Threads that cells have left must not keep a kernel alive that no longer answers.
        os._exit(1)
