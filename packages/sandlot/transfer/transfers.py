"""The calls that a box's handle makes. Each checks its arguments, and runs in a thread of its own."""

import asyncio
import contextlib
import os
import posixpath
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from ..base.errors import Conflict, InvalidArgument, Unsupported
from ..base.loop import clock, in_thread, on_loop, soon
from ..base.sizes import GIB, parse_size
from ..model import arguments
from ..model.arguments import StrPath
from ..state import box_records
from ..state.home import state_folder
from ..state.snapshot_records import Record
from .baselines import snapshots
from .baselines.baseline import All, Baselines
from .baselines.snapshots import State
from .box_queries import Limits
from .changes import Changes
from .channel import Session, SupportsTransfers, in_session
from .report import TransferReport

MAX_SIZE = 4 * GIB
MAX_FILES = 200_000
_TURN_TIME = 120.0
T = TypeVar("T")


class Transfers:
    """One box's transfers, and the baselines that its diffs start from."""

    def __init__(self, keeper: SupportsTransfers) -> None:
        self._keeper = keeper
        self._baselines = Baselines(self._note_apply)
        # Those that the box started from, or that were last stored with a snapshot.
        self._stored: State | None = None
        self._pausing = asyncio.Lock()

    async def push(
        self,
        local: StrPath,
        remote: StrPath = ".",
        *,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        git: bool = False,
        delete: bool = False,
        overwrite: bool = False,
        dry_run: bool = False,
        progress: bool = True,
    ) -> TransferReport:
        """Copy a file, or a folder's contents, into the box. Only what has changed is sent."""
        from .push import Push

        push = Push(
            self._baselines,
            local=_local(local),
            remote=self._remote(remote),
            include=_patterns("include", include),
            exclude=_patterns("exclude", exclude),
            git=git,
            delete=delete,
            overwrite=overwrite,
            dry_run=dry_run,
        )
        return await on_loop(self._run("push", push.remote, push.run, progress))

    async def pull(
        self,
        remote: StrPath,
        local: StrPath = ".",
        *,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        overwrite: bool = False,
        max_size: int | str = MAX_SIZE,
        max_files: int = MAX_FILES,
        dry_run: bool = False,
        progress: bool = True,
    ) -> TransferReport:
        """Copy a file, or a folder's contents, out of the box. Nothing outside `local` is touched."""
        from .pull import Pull

        pull = Pull(
            remote=self._remote(remote),
            local=_local(local),
            include=_patterns("include", include),
            exclude=_patterns("exclude", exclude),
            overwrite=overwrite,
            limits=_limits(max_size, max_files),
            dry_run=dry_run,
        )
        return await on_loop(self._run("pull", pull.remote, pull.run, progress))

    async def diff(
        self, remote: StrPath | None = None, *, max_size: int | str = MAX_SIZE, max_files: int = MAX_FILES
    ) -> Changes:
        """What has changed in a pushed folder since the push."""
        from .diff import diff

        limits = _limits(max_size, max_files)
        root = None if remote is None else self._remote(remote).rstrip(b"/") or b"/"
        return await on_loop(
            self._run("diff", root or b".", lambda box: diff(box, self._baselines, root, limits), True)
        )

    # The calls below are the keeper's, on the I/O thread.

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Wait for a push, diff or apply to end, and hold back others, so that files and baselines agree."""
        # One waiter at a time, so that waiters can't take up the threads which the holder needs.
        async with self._pausing:
            turn = contextlib.ExitStack()
            try:
                await in_thread(lambda: turn.enter_context(self._baselines.turn(self._patience())))
                yield
            finally:
                await in_thread(turn.close)

    async def state(self) -> State:
        return State(await in_thread(self._baselines.current))

    @staticmethod
    async def state_of(snapshot_id: str) -> State:
        """The baselines that were stored with a snapshot."""
        return await in_thread(lambda: snapshots.load(snapshot_id))

    async def inherit(self, state: State) -> None:
        """Start from the baselines of a parent, or of a snapshot."""
        if state.baselines:
            async with self.paused():
                self._baselines.adopt(state.baselines)
                self._stored = State(self._baselines.all, state.snapshot_id, state)

    async def store(self, snapshot_id: str, register: Callable[[], Record]) -> Record:
        """While paused: store the baselines with a new snapshot, whose record `register` then saves."""
        now = self._baselines.all
        record = await in_thread(lambda: snapshots.store(snapshot_id, now, self._stored, register))
        self._stored = State(now, snapshot_id)
        return record

    async def roll_back(self, snapshot_id: str, restore: Callable[[], Awaitable[None]]) -> None:
        """While paused: `restore` the files, and take the baselines of their time."""
        from .pending import either

        def adopt(baselines: All) -> None:
            self._baselines.adopt(baselines)
            self._baselines.save()

        then = (await self.state_of(snapshot_id)).baselines
        # In case this process dies before the last step.
        await in_thread(lambda: adopt(either(self._baselines.all, then)))
        await restore()
        await in_thread(lambda: adopt(then))

    async def shelve(self) -> None:
        """Keep the baselines on disk from now on, where every handle on this box finds them."""
        state_folder("baselines")
        folder, check = box_records.baselines_of(self._keeper.id), self._patience()
        await in_thread(lambda: self._baselines.shelve(folder, check))

    def close(self) -> None:
        """Let go of the baselines. Their content is freed once no fork or `Changes` needs it."""
        self._stored = None
        self._baselines.close()

    def detach(self) -> None:
        """Let go of a box that goes on. A `Changes` that is still held can still move its baseline."""
        self._baselines = Baselines(self._note_apply)

    def _patience(self) -> Callable[[], None]:
        deadline = clock() + _TURN_TIME

        def check() -> None:
            self._keeper.check()
            if clock() > deadline:
                raise Conflict("A push, diff or apply on this box has not finished. Wait for it, or end it.")

        return check

    async def _run(self, op: str, remote: bytes, work: Callable[[Session], T], progress: bool) -> T:
        self._keeper.check()
        if sys.platform == "win32":
            # Nothing else there can open a file without following a link that the box has planted.
            raise Unsupported(f"On Windows there is no {op}. Use box.files, or run sandlot in WSL 2.")
        began, ref, detail = time.monotonic(), os.urandom(6).hex(), dict[str, object]()
        self._keeper.event("transfer", ref=ref, op=op, path=os.fsdecode(remote))
        try:
            result = await in_session(self._keeper, op, work, progress)
            if isinstance(result, TransferReport):
                detail.update(copied=len(result.copied), deleted=len(result.deleted), size=result.size)
                detail.update({"dry_run": True} if result.dry_run else {})
            return result
        except BaseException as error:
            detail["error"] = type(error).__name__
            raise
        finally:
            self._keeper.event("transfer", of=ref, **detail, duration=time.monotonic() - began)

    def _note_apply(self, **detail: object) -> None:
        soon(lambda: self._keeper.event("transfer", op="apply", **detail))

    def _remote(self, value: object) -> bytes:
        """Relative if it is in the working folder, whose own path may differ in a fork. A last "/" stays."""
        given, workdir = arguments.path("remote", value), self._keeper.workdir
        path = "/" + posixpath.normpath(posixpath.join(workdir, given)).lstrip("/")
        if f"{path}/".startswith(f"{workdir.rstrip('/')}/"):
            path = path[len(workdir) :].lstrip("/") or "."
        return arguments.encoded("remote", path + "/" * (given.endswith("/") and path != "/"))


def _local(value: object) -> bytes:
    path = os.path.expanduser(arguments.path("local", value))
    return os.fsencode(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))


def _patterns(name: str, value: object) -> list[bytes]:
    given = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidArgument(f"{name} must be a pattern or a list of patterns, not {value!r:.80}.")
    patterns = [os.fsencode(arguments.text(f"A pattern in {name}", pattern)) for pattern in given]
    return [pattern[1:] if pattern.startswith(b"./") else pattern for pattern in patterns]


def _limits(size: object, files: object) -> Limits:
    most = 2**62 if size == "unlimited" else parse_size("max_size", size)
    return Limits(arguments.count("max_size", most), arguments.count("max_files", files, 1))
