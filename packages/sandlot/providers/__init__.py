"""The classes that a provider is built from.

For a hosted service, start with `HostedProvider` and `Service`. A provider is found through the entry-point
group `sandlot.providers`. See docs/writing-a-provider.md.
"""

import importlib
from typing import TYPE_CHECKING

from ..base.retry import finish, retry
from ..boxes.end_state import AtLimit
from ..boxes.interface import Box, Command, Exit, Output, Running
from ..boxes.limits import settle_limit
from ..boxes.link.guest_box import GUEST_CAPABILITIES, GuestBox
from ..model.egress import Credential, Egress, Route
from ..model.results import Check
from ..model.spec import Spec
from .base import Provider
from .labels import Listed

if TYPE_CHECKING:
    from ..boxes.plain.disk import Disk, Entry
    from ..boxes.plain.plain_box import PlainBox
    from ..boxes.stream.stream_box import StreamBox
    from ..images.settings import ImageSettings
    from ..images.snapshot_content import SnapshotContent
    from .error_mapping import ErrorMapper, RequestRejected, ResourceMissing
    from .hosted.provider import HostedProvider
    from .hosted.service import (
        Machine,
        MachineDetails,
        MachineRequest,
        Service,
        SnapshotSource,
        StoredSecret,
        SupportsPublicUrl,
        SupportsRenewal,
        SupportsSecrets,
        SupportsSnapshots,
        SupportsWrap,
    )
    from .snapshot_files import SnapshotDraft, SnapshotFiles
    from .stream_provider import StreamProvider
else:

    def __getattr__(name: str) -> object:
        """Import a name on first use. The default provider needs none of these, and should start fast."""
        for module, names in _LATE.items():
            if name in names.split():
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_LATE = {
    "sandlot.boxes.plain.disk": "Disk Entry",
    "sandlot.boxes.plain.plain_box": "PlainBox",
    "sandlot.boxes.stream.stream_box": "StreamBox",
    "sandlot.images.settings": "ImageSettings",
    "sandlot.images.snapshot_content": "SnapshotContent",
    "sandlot.providers.error_mapping": "ErrorMapper RequestRejected ResourceMissing",
    "sandlot.providers.hosted.provider": "HostedProvider",
    "sandlot.providers.hosted.service": """Machine MachineDetails MachineRequest Service SnapshotSource
        StoredSecret SupportsPublicUrl SupportsRenewal SupportsSecrets SupportsSnapshots SupportsWrap""",
    "sandlot.providers.snapshot_files": "SnapshotDraft SnapshotFiles",
    "sandlot.providers.stream_provider": "StreamProvider",
}

__all__ = [
    "GUEST_CAPABILITIES",
    "AtLimit",
    "Box",
    "Check",
    "Command",
    "Credential",
    "Disk",
    "Egress",
    "Entry",
    "ErrorMapper",
    "Exit",
    "GuestBox",
    "HostedProvider",
    "ImageSettings",
    "Listed",
    "Machine",
    "MachineDetails",
    "MachineRequest",
    "Output",
    "PlainBox",
    "Provider",
    "RequestRejected",
    "ResourceMissing",
    "Route",
    "Running",
    "Service",
    "SnapshotContent",
    "SnapshotDraft",
    "SnapshotFiles",
    "SnapshotSource",
    "Spec",
    "StoredSecret",
    "StreamBox",
    "StreamProvider",
    "SupportsPublicUrl",
    "SupportsRenewal",
    "SupportsSecrets",
    "SupportsSnapshots",
    "SupportsWrap",
    "finish",
    "retry",
    "settle_limit",
]
