"""The `sandlot` command. Other packages add to it through the entry-point group `sandlot.commands`.

The other public names here are for those commands.
"""

import gc
import os
import signal
import sys

from ..base.errors import SandlotError
from . import fast_parser
from .console import EXIT_SIGNALS, SANDLOT_FAILED, UsageError, echo_error, say, terminal_size
from .habits import translate
from .offer import offer_work
from .streams import connect

__all__ = ["connect", "main", "offer_work", "say", "terminal_size"]


def main() -> None:
    """Run the command line, and exit with its status."""
    # Imported objects live until the end, and collecting them at exit costs a tenth of a short run.
    gc.freeze()
    # A closed standard stream's number would go to one of sandlot's own files, and the output with it.
    spare = 0
    while spare <= 2:
        spare = os.open(os.devnull, os.O_RDWR)
    os.close(spare)
    if sys.platform == "win32":
        import msvcrt

        # Or line ends would be changed on their way through.
        for fd in range(3):
            msvcrt.setmode(fd, os.O_BINARY)
    arguments = sys.argv[1:] or ["--help"]
    # An orderly exit closes boxes, clears their files, and restores the terminal.
    for number in EXIT_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        arguments = translate(arguments)
        sys.exit(fast_parser.dispatch(arguments))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (SandlotError, ImportError, OSError) as error:
        echo_error(error)
        runs_a_command = arguments[0] in ("run", "exec", "shell", "claude")
        sys.exit(SANDLOT_FAILED if runs_a_command else 2 if isinstance(error, UsageError) else 1)
