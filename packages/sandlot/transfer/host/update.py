"""The one way that apply, pull and undo write to the host: stage, back up, and only then replace."""

import contextlib
import errno
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from ...base.errors import Conflict
from ...guest import sync_wire as wire
from ..baselines.baseline import Version, plain_mode, same
from ..paths import all_parents, quoted
from .backup import Backup, BackupRecord, FileState, Step
from .spelling import Spelling
from .tree import Attributes, HostTree

_UNTOUCHED = "Nothing was written."
_PARTLY = "Only some changes were made. `sandlot undo` takes those back."
# The finest step in time that NTFS keeps, in nanoseconds.
_TICK = 100
_LARGE = 8 << 20
_CHUNKS_AHEAD = 8


class HostUpdate:
    """One transfer's writes to a folder. Inside `begin`, name each path's new state, and then `commit`."""

    def __init__(
        self, op: str, tree: HostTree, spelling: Spelling, check: Callable[[], None] = lambda: None
    ) -> None:
        self.done: dict[bytes, Version | None] = {}
        """The paths that have their new state, even if the rest is interrupted."""
        self.written: list[bytes] = []
        self.deleted: list[bytes] = []
        self.undo_id: str | None = None
        """The backup's id, from the first change on."""
        self._tree = tree
        self._spelling = spelling
        self._check = check
        self._record = BackupRecord(op, tree.root, tree.temp_prefix, tree.missing_folders())
        self._files: dict[bytes, FileState] = {}
        self._folders: dict[bytes, FileState] = {}

    @contextlib.contextmanager
    def begin(self, paths: Iterable[bytes]) -> Iterator[None]:
        """Record which paths may change, so that an undo finds a killed transfer's temporary files."""
        with Backup.create(self._tree.root) as self._backup:
            try:
                self._record.steps = dict.fromkeys(paths, Step())
                self._backup.write(self._record)
                self._tree.make_root()
                yield
            finally:
                if self.undo_id is None:
                    self._backup.delete()

    def put_file(
        self,
        path: bytes,
        mode: int,
        size: int,
        mtime: int,
        content: Iterable[bytes],
        *,
        durable: bool,
        attributes: Attributes | None = None,
    ) -> Version:
        """Stage a file or symlink. By default it gets the `attributes` of the one that it replaces."""
        state = wire.hasher(size)
        hashed = _tee(content, state.update, in_background=size > _LARGE)
        alias = self._spelling.first_alias(path)
        status = None if attributes or alias else self._tree.status(path)
        if status and status.st_mode & wire.KIND != wire.FOLDER:
            attributes = self._tree.attributes(path)
        # Not inside a folder that is about to be renamed.
        kept = self._tree.stage(path, mode, hashed, attributes=attributes, durable=durable, beside=alias)
        entry = Version(kept, size, state.hexdigest().encode())
        self._files[path] = FileState(entry, mode, mtime, attributes or Attributes())
        return entry

    def put_folder(self, path: bytes, mode: int, mtime: int, attributes: Attributes | None = None) -> None:
        self._folders[path] = FileState(Version(plain_mode(mode)), mode, mtime, attributes or Attributes())

    def commit(
        self,
        found: Mapping[bytes, Version | None],
        *,
        keep_times: bool = False,
        pulled: Collection[bytes] = (),
        before_writing: Callable[[str], None] = lambda backup_id: None,
    ) -> None:
        """Make the changes. `found` has what is at each path now. One that was given no new state is deleted.

        With `keep_times`, a new file keeps its time unless one that is replaced was older.
        """
        self._found = dict(found)
        if not found:
            return
        self._back_up(pulled)
        for path in found:
            if self._found[path] or not self._spelling.first_alias(path):
                self._check_again(path, _UNTOUCHED)
        self._check()
        before_writing(self._backup.id)
        self.undo_id = self._backup.id
        times = self._times(keep_times)
        aliases = {self._spelling.on_disk(path): path for path in self._folders}
        for path in sorted(found, reverse=True):
            old = found[path]
            if old and (old.kind == wire.FOLDER or path not in self._files):
                self._remove(path, old, aliases.get(path))
        # First, so that a private folder's files are never in an open one.
        for path, planned in sorted(self._folders.items()):
            self._tree.make_folder(path, planned.mode, planned.attributes)
            self.done[path] = planned.entry
        for path, planned in sorted(self._files.items()):
            self._check_again(path, _PARTLY)
            self.done[path] = planned.entry._replace(host=self._tree.install(path, times[path]))
            self.written.append(path)
        for path, planned in self._folders.items():
            self._tree.set_time(path, planned.mtime)

    def _back_up(self, pulled: Collection[bytes]) -> None:
        steps, planned = {}, self._files | self._folders
        try:
            for path, found in self._found.items():
                old = self._backup.save(self._tree, path, found, self._check) if found else None
                steps[path] = Step(old, planned[path].entry if path in planned else None, path in pulled)
            for parent in all_parents(planned) - steps.keys():
                if self._tree.status(parent) is None:
                    steps[parent] = Step(None, Version(wire.FOLDER))
            self._record.steps = steps
            self._backup.write(self._record)
        except OSError as error:
            why = f"{error.strerror}, so no copy could be kept for undo, and nothing was written"
            raise OSError(error.errno, why, error.filename or os.fspath(self._backup.folder)) from None

    def _times(self, keep: bool) -> dict[bytes, int]:
        """New mtimes: the present, so that `make` rebuilds, in their old order, so it sees what was stale."""
        times = {path: planned.mtime for path, planned in self._files.items()}
        renewed = {mtime for path, mtime in times.items() if self._found[path] or not keep}
        oldest = min(renewed, default=None)
        moved = sorted({mtime for mtime in times.values() if oldest is not None and mtime >= oldest})
        now = time.time_ns()
        later = {mtime: now + rank * _TICK for rank, mtime in enumerate(moved)}
        return {path: later.get(mtime, mtime) for path, mtime in times.items()}

    def _check_again(self, path: bytes, outcome: str) -> None:
        found = self._found[path]
        if found and found.kind == wire.FOLDER:
            return
        # The stamp alone also moves when another hard link to the file is replaced.
        stamp = self._tree.stamp(path)
        if stamp != (found.host if found else b"") and not same(self._tree.version(path), found):
            raise Conflict(
                f"{quoted([path])} changed on the host during the {self._record.op}, and was kept. {outcome}"
            )

    def _remove(self, path: bytes, old: Version, new_spelling: bytes | None) -> None:
        self._check_again(path, _PARTLY)
        try:
            self._tree.remove(path, old.kind)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or path in self._files:
                raise
            # A deleted folder stays for as long as it holds something of the user's.
            if new_spelling is None:
                return
            self._tree.rename_alias(path, os.path.basename(new_spelling))
        self._found[path] = self.done[path] = None
        if old.kind != wire.FOLDER:
            self.deleted.append(path)


def _tee(content: Iterable[bytes], use: Callable[[bytes], None], *, in_background: bool) -> Iterator[bytes]:
    """Yield each chunk, and pass it to `use`. Hashing a large file takes longer than writing it."""
    if not in_background:
        for chunk in content:
            use(chunk)
            yield chunk
        return
    waiting: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as worker:
        for chunk in content:
            waiting.append(worker.submit(use, chunk))
            if len(waiting) > _CHUNKS_AHEAD:
                waiting.popleft().result()
            yield chunk
    for future in waiting:
        future.result()
