"""What a provider implements, and the parts that it can build on.

A provider is found through the entry-point group `sandlot.providers`. See docs/writing-a-provider.md.
"""

import importlib
from typing import TYPE_CHECKING

from ..base.retry import delete_each, finish, retry
from ..boxes.interface import Box, Command, Connection, Exit, Output, Running
from ..boxes.limits import settle as settle_limit
from ..boxes.link.guest_box import CAPABILITIES as GUEST_CAPABILITIES
from ..boxes.link.guest_box import GuestBox
from ..boxes.stream.loader import GUEST_ARGV
from ..boxes.written import Written
from ..model.egress import Credential, Egress, Route
from ..model.results import Check
from ..model.spec import Spec
from .base import Provider
from .labels import Listed

if TYPE_CHECKING:
    from ..boxes.plain.disk import Disk, Entry
    from ..boxes.plain.plain_box import PlainBox
    from ..boxes.stream.stream_box import StreamBox
    from .stream_provider import StreamProvider
else:

    def __getattr__(name: str) -> object:
        """The default provider needs none of these, and every program would wait for them."""
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LATE[name]), name)


_LATE = {
    "Disk": "sandlot.boxes.plain.disk",
    "Entry": "sandlot.boxes.plain.disk",
    "PlainBox": "sandlot.boxes.plain.plain_box",
    "StreamBox": "sandlot.boxes.stream.stream_box",
    "StreamProvider": "sandlot.providers.stream_provider",
}

__all__ = [
    "GUEST_ARGV",
    "GUEST_CAPABILITIES",
    "Box",
    "Check",
    "Command",
    "Connection",
    "Credential",
    "Disk",
    "Egress",
    "Entry",
    "Exit",
    "GuestBox",
    "Listed",
    "Output",
    "PlainBox",
    "Provider",
    "Route",
    "Running",
    "Spec",
    "StreamBox",
    "StreamProvider",
    "Written",
    "delete_each",
    "finish",
    "retry",
    "settle_limit",
]
