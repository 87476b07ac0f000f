"""Showing a build's steps on stderr, and on a terminal their output too."""

import logging
import os

from .console import echo_stderr


class _Handler(logging.Handler):
    """Prints a record of the logger `sandlot.build`, whose DEBUG records are a step's own output."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "  | " if record.levelno == logging.DEBUG else "sandlot: "
        echo_stderr("\n".join(prefix + line for line in record.getMessage().split("\n")))


def show_builds() -> None:
    log = logging.getLogger("sandlot.build")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.DEBUG if os.isatty(2) else logging.INFO)
