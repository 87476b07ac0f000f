"""Carrying out a push's plan. What goes to the box is what the baseline records."""

import concurrent.futures
import contextlib
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterable

from ...base.errors import Conflict, SandlotError
from ...guest import sync_wire as wire
from ..baselines.baseline import MAX_TEXT_SIZE, Version, WriteIntent, is_text, plain_mode
from ..baselines.content_pack import ContentPack
from ..box import queries
from ..box.channel import TransferCancelled, TransferChannel
from ..box.queries import error_of, failed, kind_of
from ..host.protected_paths import in_git
from ..paths import quoted, sorted_names, sorted_reasons
from ..report import TransferReport
from .plan import PushPlan

_SECOND = 10**9
# How long a file must have been left alone to count as whole: if it is open for writing, or perhaps is.
_QUIET = {True: _SECOND, None: _SECOND // 10, False: 0}
_REREAD_TIMEOUT = 1.0


class PushSender:
    """Sends what a plan says, and adds what arrived to its `entries`. Without a pack it is a dry run."""

    def __init__(
        self, box: TransferChannel, plan: PushPlan, pack: ContentPack | None, *, keep_times: bool = False
    ) -> None:
        self.copied: list[bytes] = []
        self.deleted: list[bytes] = []
        self.size = 0
        self.failures: dict[bytes, bytes] = {}
        self.pending: dict[bytes, WriteIntent] = {}
        """What the box may have written without saying so."""
        self.unfinished: set[bytes] = set()
        """What was to be written, and is not known to have been."""
        self._box = box
        self._plan = plan
        self._source = plan.source
        self._pack = pack
        self._keep_times = keep_times
        self._mtimes: dict[bytes, int] = {}
        self._records: list[tuple[bytes, Version | None]] = []

    def run(self, before_writing: Callable[[], None]) -> None:
        box, plan = self._box, self._plan
        for path in plan.adopt:
            if entry := self._send_path(path, send=False):
                plan.entries[path] = entry._replace(box=plan.stamps[path])
        for path in plan.rebase:
            if (entry := self._send_path(path, send=False)) and plan.is_shared(path, entry):
                plan.entries[path] = entry
        if not (plan.send or plan.remove):
            return
        intents = self._intents()
        box.progress.total = sum(intent.size for intent in intents.values())
        if not self._pack:
            self._send_all()
            return
        self.pending, self.unfinished = intents, set(plan.send)
        before_writing()
        box.writing = True
        box.request(b"put", [])
        try:
            self._send_all()
            box.write(wire.block(b""))
            box.flush()
        except BaseException:
            # If the box can't say how far it got, the next push or diff finds out from `pending`.
            with contextlib.suppress(SandlotError, TransferCancelled):
                self._record_replies(box.stop_writing(len(self._records)))
            raise
        self._record_replies(box.finish_writing(len(self._records)))

    def report(self, remote: bytes, ignored: Iterable[bytes]) -> TransferReport:
        """Report what was sent to `remote`, or raise the box's first failure."""
        if late := [path for path, stamp in self.failures.items() if stamp == b"!EEXIST"]:
            raise Conflict(f"{quoted(late)} changed in the box during the push, and was kept. Push again.")
        for path, stamp in self.failures.items():
            raise error_of(stamp, posixpath.normpath(posixpath.join(remote, path)))
        return TransferReport(
            copied=sorted_names(self.copied),
            deleted=sorted_names(self.deleted),
            unchanged=self._plan.unchanged,
            size=self.size,
            kept=sorted_names(self._plan.kept),
            ignored=sorted_names(ignored),
            secrets=sorted_names(self._source.secrets),
            refused=sorted_reasons(self._source.refused),
            dry_run=not self._pack,
        )

    def _intents(self) -> dict[bytes, WriteIntent]:
        plan, intents = self._plan, dict.fromkeys(self._plan.remove, WriteIntent(0))
        for path in plan.send:
            mode, size, mtime, _ = self._source.stamps[path].split(b" ", 3)
            intents[path] = WriteIntent(plain_mode(int(mode)), int(size), int(mtime))
        # Build tools go by times, and the box may have built from the old content after the host's edit.
        newer = [path for path in plan.send if (plan.related or plan.stamps.get(path)) and not in_git(path)]
        if newer and self._pack and not self._keep_times:
            now = queries.clock(self._box)
            # Among themselves they stay in order, so that nothing is rebuilt that is up to date on the host.
            times = sorted({intents[path].mtime for path in newer})
            renewed = {mtime: now + rank for rank, mtime in enumerate(times)}
            intents |= {path: intents[path]._replace(mtime=renewed[intents[path].mtime]) for path in newer}
        self._mtimes = {path: intent.mtime for path, intent in intents.items()}
        return intents

    def _send_all(self) -> None:
        plan = self._plan
        for path in sorted(plan.remove, reverse=True):
            self._send_header(path, 0, 0)
            self._records.append((path, None))
            if kind_of(plan.stamps.pop(path)) != wire.FOLDER:
                self.deleted.append(path)
        for path in sorted(plan.send):
            if entry := self._send_path(path, send=True):
                self._records.append((path, entry))
                if entry.digest:
                    self.copied.append(path)
                    self.size += entry.size
            else:
                self.unfinished.discard(path)

    def _record_replies(self, stamps: list[bytes]) -> None:
        """Record the box's answers, which are for the first of the records if it was stopped."""
        entries = self._plan.entries
        for (path, entry), stamp in zip(self._records, stamps, strict=False):
            if failed(stamp):
                self.failures[path] = stamp
            elif entry is None:
                entries.pop(path, None)
            else:
                entries[path] = Version(*entry[:4], stamp, *entry[5:])
                self.unfinished.discard(path)
        # The last byte of one more may have gone out just before the interruption.
        unrecorded = len(stamps) > len(self._records)
        self.pending = {path: self.pending[path] for path in self.unfinished if unrecorded}
        assert self._pack is not None
        self._pack.flush()

    def _send_header(self, path: bytes, mode: int, size: int, data: bytes = b"") -> None:
        if self._pack:
            expected = self._plan.stamps.get(path, b"")
            record = b"%s\0%d\0%d\0%d\0%s" % (path, mode, size, self._mtimes[path], expected)
            self._box.write(wire.block(record) + data)
        else:
            self._box.check()

    def _send_path(self, path: bytes, *, send: bool) -> Version | None:
        source, tree = self._source, self._plan.tree
        stamp = source.stamps[path]
        mode, _, _, ctime, _ = stamp.split()
        kind = int(mode) & wire.KIND
        if kind == wire.FOLDER:
            if send:
                self._send_header(path, plain_mode(int(mode)), 0)
            return Version(plain_mode(int(mode)), host=stamp)
        if kind == wire.LINK or path in source.made:
            wire.wait_for_ctime(int(ctime))
            data = source.made[path] if path in source.made else tree.read_link(path)
            return self._send_small(path, plain_mode(int(mode)), stamp, data, send)
        try:
            host_path = source.host_paths.get(path)
            fd = os.open(host_path, wire.READING) if host_path else tree.open(path)
        except FileNotFoundError:
            return None
        except PermissionError:
            if len(source.stamps) == 1:
                raise
            source.refused[path] = "it can't be read: Permission denied"
            return None
        try:
            status = os.fstat(fd)
            if status.st_mode & wire.KIND != wire.FILE:
                raise _changed_error(path)
            if status.st_size > MAX_TEXT_SIZE:
                return self._send_large(path, fd, status, send)
            status, data = _read_whole(path, fd, status)
            stamp = wire.stamp_of_open(fd, status)
        finally:
            os.close(fd)
        if source.is_secret(path, data):
            source.secrets.append(path)
            return None
        return self._send_small(path, plain_mode(status.st_mode), stamp, data, send)

    def _send_small(self, path: bytes, mode: int, stamp: bytes, data: bytes, send: bool) -> Version:
        if send:
            self._send_header(path, mode, len(data), data)
            self._box.progress.advance(len(data))
        pack, equivalent = self._pack if is_text(data) else None, self._source.equivalents.get(path, b"")
        offset = pack.add(data) if pack else 0
        return Version(mode, len(data), wire.digest(data), stamp, None, pack, offset, equivalent)

    def _send_large(self, path: bytes, fd: int, status: os.stat_result, send: bool) -> Version:
        """Send a large file, and hash it in another thread, since that takes longer."""
        box, mode, size = self._box, plain_mode(status.st_mode), status.st_size
        if not self._pack:
            return Version(mode, size, b"not read")
        _wait_for_writer(fd, status)
        stamp, stopped = wire.stamp_of_open(fd, status), threading.Event()

        def check() -> None:
            box.check()
            if stopped.is_set():
                raise TransferCancelled

        with concurrent.futures.ThreadPoolExecutor(1, "sandlot-digest") as pool:
            hashing = pool.submit(wire.digest_file, fd, size, check)
            try:
                if send:
                    self._send_header(path, mode, size)
                whole = not send or box.write_file(fd, size - 1)
                digest, last = hashing.result(), os.pread(fd, 1, size - 1)
            finally:
                stopped.set()
        # The two reads must have seen the same content. Without its last byte, the box drops the file.
        if not whole or wire.stamp(os.fstat(fd)) != wire.stamp(status):
            raise _changed_error(path)
        if send:
            box.write(last)
        return Version(mode, size, digest, stamp, equivalent=self._source.equivalents.get(path, b""))


def _read_whole(path: bytes, fd: int, status: os.stat_result) -> tuple[os.stat_result, bytes]:
    """Read a file's status and content at one moment. Raises `Conflict` if it keeps being rewritten."""
    deadline = time.monotonic() + _REREAD_TIMEOUT
    last, only_grew = None, True
    while True:
        _wait_for_writer(fd, status)
        data = os.pread(fd, status.st_size, 0)
        while len(data) < status.st_size and (more := os.pread(fd, status.st_size - len(data), len(data))):
            data += more
        if wire.stamp(os.fstat(fd)) == wire.stamp(status):
            return status, data
        only_grew = only_grew and (last is None or (len(data) > len(last) and data.startswith(last)))
        if last is not None and time.monotonic() > deadline:
            if only_grew:
                # A log, of which any start is a version.
                return status, data
            raise _changed_error(path)
        time.sleep(0.02)
        last, status = data, os.fstat(fd)


def _wait_for_writer(fd: int, status: os.stat_result) -> None:
    """Return once any later write will change the file's status, or one has.

    A write moves a file's times when it begins, so a file with a steady status may yet be half written.
    """
    wire.wait_for_ctime(status.st_ctime_ns)
    while 0 <= (age := time.time_ns() - status.st_ctime_ns) < _SECOND and age < _QUIET[wire.has_writer(fd)]:
        if wire.stamp(os.fstat(fd)) != wire.stamp(status):
            return
        time.sleep(0.005)


def _changed_error(path: bytes) -> Conflict:
    return Conflict(
        f"{quoted([path])} changed while it was being pushed. Stop what writes to it, and push again."
    )
