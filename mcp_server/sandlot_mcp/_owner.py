"""What the server knows of one caller, and of each of its boxes."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from sandlot import AsyncSandbox, Changes, FileInfo, InvalidArgument, Snapshot

from ._jobs import Job, RunningCall
from ._questions import Questions

DEFAULT = "default"
_MAX_ENDED_JOBS = 64
_MAX_NOTICES = 5


@dataclass(frozen=True)
class SavedDiff:
    """A diff as the model saw it. `apply` writes these changes, whatever the box has done since."""

    id: str
    changes: Changes
    patch: str


@dataclass(eq=False)
class ManagedBox:
    """A box, and what the server knows of it."""

    box: AsyncSandbox
    owner: "Owner"
    is_kept: bool = False
    """Whether it is the box of `--box`, which the server never destroys."""
    calls: int = 0
    idle: asyncio.TimerHandle | None = None
    spawning: asyncio.Lock = field(default_factory=asyncio.Lock)
    ports: set[int] = field(default_factory=set)
    last_diff: SavedDiff | None = None
    watching: asyncio.Task[None] | None = None
    """Starts to pass its refusals to the user."""
    linked: dict[str, FileInfo] = field(default_factory=dict)
    """The files that results have linked to, oldest first."""
    scanned: float = field(default_factory=time.time)
    """When it was last searched for new files."""


@dataclass(eq=False)
class Owner:
    """One caller, identified by its token, with its boxes and snapshots. It can't name anyone else's."""

    boxes: dict[str, ManagedBox] = field(default_factory=dict)
    default: ManagedBox | None = None
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    ended: dict[str, str] = field(default_factory=dict)
    """Why each of its latest boxes is gone."""
    jobs: dict[str, Job] = field(default_factory=dict)
    questions: Questions = field(default_factory=Questions)
    shared: set[Path] = field(default_factory=set)
    """The files and folders on the host that its user has agreed to share."""
    loss: str = ""
    """What became of its default box, until a call uses the next one."""
    notices: list[str] = field(default_factory=list)
    """What its next result must tell the model."""
    numbers: Iterator[int] = field(default_factory=lambda: count(1))
    tag: str = field(default_factory=lambda: secrets.token_hex(2))
    """Ends each name, since a model may still have the names that an earlier server gave it."""
    default_starting: asyncio.Task[None] | None = None
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)

    def new_name(self, kind: str) -> str:
        return f"{kind}-{next(self.numbers)}-{self.tag}"

    def keep(self, job: Job) -> None:
        """Make `job` known by its name, and forget those that ended longest ago."""
        self.jobs[job.name] = job
        ended = sorted((each for each in self.jobs.values() if each.ended), key=lambda each: each.ended)
        for each in ended[:-_MAX_ENDED_JOBS]:
            del self.jobs[each.name]

    def calls(self) -> list[RunningCall]:
        """Return the calls that have outlasted a request."""
        return [job for job in self.jobs.values() if isinstance(job, RunningCall)]

    def call(self, key: str) -> RunningCall | None:
        return next((call for call in self.calls() if call.key == key), None)

    def notify(self, notice: str) -> None:
        self.notices = [*self.notices[1 - _MAX_NOTICES :], notice]

    def take_notices(self) -> list[str]:
        notices, self.notices = self.notices, []
        return notices

    def find(self, handle: str) -> ManagedBox:
        if managed := self.boxes.get(handle):
            return managed
        why = f"The sandbox {handle} {self.ended[handle]}." if handle in self.ended else ""
        raise InvalidArgument(
            f"{why or f'There is no sandbox {handle!r:.80}.'} "
            + (f"Yours are: {', '.join(self.boxes)}. " if self.boxes else "")
            + "Leave out `sandbox` to use the default one."
        )
