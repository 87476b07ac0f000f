"""Decodes a variable in a process that can be killed, before the caller's own process does.

A box can choose keys or categories that take quadratic time to hash or to compare. That is one call into C,
during which no other thread runs, so neither a timeout nor Ctrl-C could end it.
"""

import contextlib
import faulthandler
import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from ..keeper.kernel import values
from ..keeper.kernel.value_format import Budget, CannotCross, Stream

# The CPU time that one call into C may take: this much, and a second for each so many bytes.
_STEP_SECONDS, _BYTES_PER_SECOND = 2.0, 20_000_000
_POLL = 0.05
_PROGRAM = f"import sys; sys.path += sys.argv[3:]; from {__name__} import main; main()"


def check(chunks: list[bytes], room: float, budget: Budget) -> None:
    """Raise `CannotCross` unless the variable decodes within `room` bytes, and with no long step."""
    seconds = _STEP_SECONDS + sum(map(len, chunks)) / _BYTES_PER_SECOND
    # Not all of `sys.path`, which has the current folder, and so perhaps files that came from a box.
    specs = map(importlib.util.find_spec, ("sandlot", *values.LIBRARIES))
    folders = [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]
    command = [sys.executable, "-P", "-c", _PROGRAM, str(seconds), str(room), *folders]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, cwd="/") as child:
        try:
            assert child.stdin and child.stdout
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.writelines(chunks)
            while child.poll() is None:
                budget.check(0)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL)
            reason = child.stdout.read().decode(errors="replace")
        finally:
            child.kill()
    if sys.platform != "win32" and child.returncode == -signal.SIGPROF:
        raise CannotCross("takes too long to decode, as if its keys or categories were chosen to collide")
    if child.returncode:
        raise CannotCross(reason or f"could not be checked (Python ended with status {child.returncode})")


def _end_after(seconds: float) -> None:
    """Set the timer that kills this process. Windows has none that counts only CPU time."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)


def main() -> None:
    seconds, room, parent = float(sys.argv[1]), float(sys.argv[2]), os.getppid()

    def postpone_the_end() -> None:
        # This thread can't run during a call that holds the GIL.
        while os.getppid() == parent:
            _end_after(seconds)
            time.sleep(_POLL)

    source = Stream([sys.stdin.buffer.read()])
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _end_after(seconds)
    threading.Thread(target=postpone_the_end, daemon=True).start()
    try:
        # It is kept, since freeing millions of objects would be one long step.
        _value = values.load(source, Budget(room), values.INSTALL_ON_HOST)
    except CannotCross as error:
        os.write(1, str(error).encode(errors="replace"))
        os._exit(1)
    os._exit(0)
