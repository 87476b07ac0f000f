"""The entry point for one box's transfers. Each checks its arguments, and runs in a thread of its own."""

import asyncio
import contextlib
import functools
import os
import posixpath
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from ..base.errors import Conflict, InvalidArgument, Unsupported
from ..base.loop import clock, in_thread, on_loop, soon
from ..base.progress import Progress
from ..base.sizes import GIB, parse_size
from ..model import arguments
from ..model.arguments import StrPath
from ..state import box_records
from ..state.home import state_folder
from ..state.snapshot_records import Record
from .baselines import snapshots
from .baselines.baseline import BaselineMap
from .baselines.manager import Baselines
from .baselines.snapshots import BaselineState
from .box.channel import SupportsTransfers, TransferChannel, run_transfer
from .box.queries import Limits
from .changes import Changes
from .fetch.report import FetchReport
from .report import TransferReport

if TYPE_CHECKING:
    from .box.commits import History
    from .host.preflight import ChangeMap

MAX_SIZE = 4 * GIB
MAX_FILES = 200_000
_LOCK_TIMEOUT = 120.0
T = TypeVar("T")


class Transfers:
    """One box's transfers and baselines. `Sandbox.push`, `pull` and `diff` describe the options."""

    def __init__(self, keeper: SupportsTransfers) -> None:
        self._keeper = keeper
        self._baselines = Baselines(self._record_apply)
        # Those that the box started from, or that were last stored with a snapshot.
        self._stored: BaselineState | None = None
        self._pausing = asyncio.Lock()

    async def push(
        self, local: StrPath, remote: StrPath, progress: bool, user: str | None = None, **options: Any
    ) -> TransferReport:
        from .push.operation import PushOperation
        from .push.verbatim import VerbatimPush

        ends, options = (_local(local), self._remote(remote)), _checked(options)
        push: PushOperation | VerbatimPush
        if not options.pop("verbatim", False):
            push = PushOperation(self._baselines, *ends, **options)
        elif clash := [name for name in ("git", "delete", "prune") if options[name]]:
            raise InvalidArgument(
                f"{clash[0]} can't be used with verbatim, which copies the files as they are."
            )
        else:
            push = VerbatimPush(*ends, options["exclude"], options["dry_run"])
        return await on_loop(self._run("push", push.remote, push.run, progress, user))

    async def pull(
        self, remote: StrPath, local: StrPath, progress: bool, user: str | None = None, **options: Any
    ) -> TransferReport:
        from .pull import PullOperation

        pull = PullOperation(self._remote(remote), _local(local), **_checked(options))
        return await on_loop(self._run("pull", pull.remote, pull.run, progress, user))

    async def diff(self, remote: StrPath | None, **options: Any) -> Changes:
        from .diff.operation import diff

        limits = _checked(options)["limits"]
        root = None if remote is None else self._remote(remote).rstrip(b"/") or b"/"
        work = functools.partial(diff, baselines=self._baselines, remote=root, limits=limits)
        return await on_loop(self._run("diff", root or b".", work, progress=True))

    async def fetch(self, remote: StrPath | None, **options: Any) -> FetchReport:
        from .fetch.operation import FetchOperation

        root = None if remote is None else self._remote(remote).rstrip(b"/") or b"/"
        fetch = FetchOperation(self._baselines, root, **_checked(options))
        return await on_loop(self._run("fetch", root or b".", fetch.run, progress=True))

    async def diff_since(
        self,
        since: str,
        earlier_box: contextlib.AbstractAsyncContextManager[SupportsTransfers],
        remote: StrPath | None,
        **options: Any,
    ) -> Changes:
        """Compare the box with `earlier_box`, which has the files of `since`."""
        from .diff.since import diff_since

        limits = _checked(options)["limits"]
        root = None if remote is None else self._remote(remote).rstrip(b"/") or b"/"

        async def run(keeper: SupportsTransfers) -> Changes:
            earlier = TransferChannel(keeper, Progress("diff", enabled=False))

            def work(box: TransferChannel) -> Changes:
                earlier.main = box
                with contextlib.closing(earlier):
                    return diff_since(box, earlier, self._baselines, since, root, limits)

            return await self._run("diff", root or b".", work, progress=True)

        async with earlier_box as keeper:
            return await on_loop(run(keeper))

    async def merge(
        self, root: bytes, changes: "ChangeMap", histories: Sequence["History"]
    ) -> TransferReport:
        """Write another box's changes to the folder `root`. Once begun, it is not cancelled half way."""
        from .merge import MergeOperation

        def work(box: TransferChannel) -> TransferReport:
            return MergeOperation(box, root, changes, histories).run(self._baselines)

        return await on_loop(self._run("merge", root, work, progress=False), cancellable=False)

    # The calls below are the keeper's, on the I/O thread.

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Wait for a push, diff or apply to end, and hold back others, so that files and baselines agree."""
        # One waiter at a time, so that waiters can't take up the threads which the holder needs.
        async with self._pausing:
            lock = contextlib.ExitStack()
            try:
                await in_thread(lambda: lock.enter_context(self._baselines.locked(self._lock_timeout())))
                yield
            finally:
                await in_thread(lock.close)

    async def stamps(self, root: str, paths: Iterable[bytes]) -> dict[bytes, bytes]:
        """The stamps of some paths in the box's folder `root`."""
        from .push.after_setup import stamps

        work = functools.partial(stamps, root=os.fsencode(root), paths=list(paths))
        return await run_transfer(self._keeper, "push", work, False)

    async def withdraw(self, root: str, stamps: Mapping[bytes, bytes]) -> None:
        """Delete the pushed paths in `root` that still have these stamps. Call `forget` afterwards."""
        from .push.after_setup import withdraw

        work = functools.partial(withdraw, root=os.fsencode(root), expected=stamps)
        await run_transfer(self._keeper, "push", work, False)

    async def forget(self) -> None:
        """Go on as if nothing had been pushed."""
        async with self.paused():
            self._baselines.adopt(MappingProxyType({}))

    async def state(self) -> BaselineState:
        return BaselineState(await in_thread(self._baselines.current))

    @staticmethod
    async def state_of(snapshot_id: str) -> BaselineState:
        """The baselines that were stored with a snapshot."""
        return await in_thread(lambda: snapshots.load(snapshot_id))

    async def inherit(self, state: BaselineState) -> None:
        """Start from the baselines of a parent, or of a snapshot."""
        if state.baselines:
            async with self.paused():
                self._baselines.adopt(state.baselines)
                self._stored = BaselineState(self._baselines.all, state.snapshot_id, state)

    async def store(self, snapshot_id: str, register: Callable[[], Record]) -> Record:
        """While paused: store the baselines with a new snapshot, whose record `register` then saves."""
        now = self._baselines.all
        record = await in_thread(lambda: snapshots.store(snapshot_id, now, self._stored, register))
        self._stored = BaselineState(now, snapshot_id)
        return record

    async def roll_back(self, snapshot_id: str, restore: Callable[[], Awaitable[None]]) -> None:
        """While paused: `restore` the files, and take the baselines that the snapshot has."""
        from .box.pending import before_or_after

        def adopt(baselines: BaselineMap) -> None:
            self._baselines.adopt(baselines)
            self._baselines.save()

        then = (await self.state_of(snapshot_id)).baselines
        # In case this process dies before the last step.
        await in_thread(lambda: adopt(before_or_after(self._baselines.all, then)))
        await restore()
        await in_thread(lambda: adopt(then))

    async def persist(self) -> None:
        """Keep the baselines on disk from now on, where every handle on this box finds them."""
        state_folder("baselines")
        folder, check = box_records.baselines_of(self._keeper.id), self._lock_timeout()
        await in_thread(lambda: self._baselines.persist(folder, check))

    def close(self) -> None:
        """Drop the baselines. Their content is freed once no fork or `Changes` needs it."""
        self._stored = None
        self._baselines.close()

    def detach(self) -> None:
        """Drop the baselines of a box that keeps running. An earlier `Changes` can still update them."""
        self._baselines = Baselines(self._record_apply)

    def _lock_timeout(self) -> Callable[[], None]:
        deadline = clock() + _LOCK_TIMEOUT

        def check() -> None:
            self._keeper.check()
            if clock() > deadline:
                raise Conflict("A push, diff or apply on this box has not finished. Wait for it, or end it.")

        return check

    async def _run(
        self,
        op: str,
        remote: bytes,
        work: Callable[[TransferChannel], T],
        progress: bool,
        user: str | None = None,
    ) -> T:
        self._keeper.check()
        if sys.platform == "win32":
            # Nothing else there can open a file without following a symlink that the box has planted.
            raise Unsupported(f"On Windows there is no {op}. Use box.files, or run sandlot in WSL 2.")
        started, ref, detail = time.monotonic(), os.urandom(6).hex(), dict[str, object]()
        self._keeper.event("transfer", ref=ref, op=op, path=os.fsdecode(remote))
        try:
            result = await run_transfer(self._keeper, op, work, progress, user)
            if isinstance(result, TransferReport):
                detail.update(copied=len(result.copied), deleted=len(result.deleted), size=result.size)
                detail.update({"dry_run": True} if result.dry_run else {})
                if op == "push" and not result.dry_run:
                    detail["paths"] = [*result.copied, *result.deleted]
            elif isinstance(result, FetchReport):
                detail.update(commits=len(result.commits), branch=result.branch, dry_run=result.dry_run)
            return result
        except BaseException as error:
            detail["error"] = type(error).__name__
            raise
        finally:
            self._keeper.event("transfer", of=ref, **detail, duration=time.monotonic() - started)

    def _record_apply(self, **detail: object) -> None:
        soon(lambda: self._keeper.event("transfer", op="apply", **detail))

    def _remote(self, value: object) -> bytes:
        """Normalise a path, keeping a last "/". In the working folder it is relative: a fork's may differ."""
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


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """A call's keyword arguments, with its patterns and limits checked and converted."""
    checked = dict(options)
    if "include" in checked:
        checked |= {name: _patterns(name, checked[name]) for name in ("include", "exclude")}
    if "verbatim" in checked:
        arguments.flag("verbatim", checked["verbatim"])
    if "max_size" in checked:
        size, files = checked.pop("max_size"), checked.pop("max_files")
        size = 2**62 if size == "unlimited" else parse_size("max_size", size)
        checked["limits"] = Limits(arguments.count("max_size", size), arguments.count("max_files", files, 1))
    return checked
