"""The `sandlot` command. Other packages add to it through the entry-point group `sandlot.commands`."""

import gc
import os
import signal
import sys

from ..base.errors import SandlotError
from . import quick
from .output import ENDING_SIGNALS, OWN_FAILURE, complain


def main() -> None:
    # What imports made lives until the end, and looking through it at exit is a tenth of a short run.
    gc.freeze()
    # A closed standard stream's number would go to one of sandlot's own files, and the output with it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    if sys.platform == "win32":
        import msvcrt

        # Or line ends would be changed on their way through.
        for fd in range(3):
            msvcrt.setmode(fd, os.O_BINARY)
    arguments = sys.argv[1:] or ["--help"]
    runs_a_command = arguments[0] in ("run", "exec", "shell")
    # An orderly exit closes boxes, clears their files, and restores the terminal.
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(quick.parse(arguments)())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (SandlotError, ImportError, OSError) as error:
        complain(error)
        sys.exit(OWN_FAILURE if runs_a_command else 2 if isinstance(error, quick.Misuse) else 1)
