"""A disposable computer for an AI agent.

with Sandbox.create() as box:
    print(box.run("echo hello").stdout)
"""

from .api.async_files import AsyncFiles
from .api.async_sandbox import AsyncSandbox
from .api.cell import Cell, Display
from .api.compose.project import Compose, Services
from .api.files import Files
from .api.forks import Forks
from .api.kept_boxes import KeptBoxes
from .api.listing import SandboxRecord, gc
from .api.map import aimap, amap, imap, map
from .api.network import RefusalWatch
from .api.pool import Pool
from .api.process import AsyncProcess, Process, ProcessRecord
from .api.rollout import Outcome
from .api.sandbox import Sandbox
from .api.snapshot import Snapshot
from .api.unapplied import SavedWork, save_unapplied
from .api.work import WorkTracker
from .audit.activity import internal
from .audit.event import Event
from .audit.timeline import Audit
from .base.errors import (
    AuthFailed,
    Conflict,
    EditFailed,
    InvalidArgument,
    InvalidCwd,
    NotFound,
    NotText,
    ProviderError,
    QuotaExceeded,
    RateLimited,
    SandboxGone,
    SandlotError,
    TooLarge,
    Unavailable,
    Unsupported,
)
from .base.loop import run_sync
from .base.printable import printable
from .model.info import Info, Limit
from .model.refusal import Refusal
from .model.results import Chunk, CommandFailed, FileInfo, Found, Match, Page, Replacements, Result, Text
from .network.proxy.masking import mask_secrets
from .network.reach import why_blocked
from .network.secret import Secret
from .project.report import SetupReport
from .state.home import state_folder
from .transfer.changes import Changes
from .transfer.commit import Commit
from .transfer.fetch.report import FetchReport
from .transfer.kept_out import keep_out
from .transfer.report import TransferReport

__version__ = "0.1.0"

__all__ = [
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSandbox",
    "Audit",
    "AuthFailed",
    "Cell",
    "Changes",
    "Chunk",
    "CommandFailed",
    "Commit",
    "Compose",
    "Conflict",
    "Display",
    "EditFailed",
    "Event",
    "FetchReport",
    "FileInfo",
    "Files",
    "Forks",
    "Found",
    "Info",
    "InvalidArgument",
    "InvalidCwd",
    "KeptBoxes",
    "Limit",
    "Match",
    "NotFound",
    "NotText",
    "Outcome",
    "Page",
    "Pool",
    "Process",
    "ProcessRecord",
    "ProviderError",
    "QuotaExceeded",
    "RateLimited",
    "Refusal",
    "RefusalWatch",
    "Replacements",
    "Result",
    "Sandbox",
    "SandboxGone",
    "SandboxRecord",
    "SandlotError",
    "SavedWork",
    "Secret",
    "Services",
    "SetupReport",
    "Snapshot",
    "Text",
    "TooLarge",
    "TransferReport",
    "Unavailable",
    "Unsupported",
    "WorkTracker",
    "aimap",
    "amap",
    "gc",
    "imap",
    "internal",
    "keep_out",
    "map",
    "mask_secrets",
    "printable",
    "run_sync",
    "save_unapplied",
    "state_folder",
    "why_blocked",
]
