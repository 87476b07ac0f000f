"""Clean-up that must not fail the call which set it off."""

import contextlib
import logging
from collections.abc import Iterator

from sandlot import SandlotError


@contextlib.contextmanager
def log_failure(what: str) -> Iterator[None]:
    """Log an error of sandlot's instead of raising it. `what` is the thing that was to be deleted."""
    try:
        yield
    except SandlotError as error:
        logging.getLogger("sandlot").warning("%s is left for a later clean-up. %s", what, error)
