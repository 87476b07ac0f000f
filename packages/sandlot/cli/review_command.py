"""`sandlot review`."""

from .arguments import Box
from .offer import offer_work
from .run import attach
from .transfer import _Remote


def review(box: Box, remote: _Remote = None) -> None:
    """Show a box's commits and changes, and offer to make a branch of them or apply them."""
    with attach(box) as attached:
        offer_work(attached, remote)
