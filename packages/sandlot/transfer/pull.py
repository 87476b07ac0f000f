"""Pull: list the box's files, check every path, fetch to temporary files, and only then replace any."""

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass

from ..base.errors import Conflict, InvalidArgument
from ..guest import sync_wire as wire
from ..guest.sync_ignore import Rules
from ..state.locks import locked
from .baselines.baseline import plain_mode
from .box import queries
from .box.channel import TransferChannel
from .box.queries import FileStatus, Limits, error_of, failed, kind_of, parse, unreadable
from .host.protected_paths import SPECIAL, AutorunPaths, ProtectedPaths
from .host.pulled_files import PulledFiles
from .host.spelling import Spelling
from .host.tree import HostTree
from .host.update import HostUpdate
from .paths import quoted, sorted_names, sorted_reasons, within
from .report import TransferReport


@dataclass
class PullOperation:
    """One pull, with the checked arguments of `Sandbox.pull`."""

    remote: bytes
    local: bytes
    include: list[bytes]
    exclude: list[bytes]
    overwrite: bool
    limits: Limits
    dry_run: bool
    verbatim: bool = False

    def __post_init__(self) -> None:
        self.overwrite = self.overwrite or self.verbatim

    def run(self, box: TransferChannel) -> TransferReport:
        box.connect()
        stamp, name = queries.enter(box, self.remote)
        if failed(stamp):
            raise error_of(stamp, self.remote)
        named = {path.strip(b"/") for path in self.include}
        if kind_of(stamp) == wire.FOLDER:
            root, renamed = os.path.realpath(self.local), {}
            rules = Rules([(b"exclude", b"", b"", self.exclude)])
            listed = queries.scan(box, rules, self.limits.files, with_git=self.verbatim)
            listed = queries.apply_rules(listed, rules)
        elif kind_of(stamp) == wire.FILE:
            # The name on the host comes from the caller alone.
            root, path = os.path.split(self.local)
            if not path or os.path.isdir(self.local):
                root, path = self.local, posixpath.basename(self.remote)
            if path in (b"", b".", b".."):
                raise IsADirectoryError(errno.EISDIR, "A file can't take this name", os.fsdecode(self.local))
            root, renamed, listed, named = os.path.realpath(root), {path: name}, {path: stamp}, {path}
        else:
            raise InvalidArgument(f"remote={quoted([self.remote])} can't be pulled: {SPECIAL}.")
        if os.path.lexists(root) and not os.path.isdir(root):
            raise NotADirectoryError(errno.ENOTDIR, "A folder is needed here", os.fsdecode(root))
        tree = HostTree(root)
        missing = tree.missing_folders()
        try:
            with tree:
                if why := ProtectedPaths(tree).refusal(next(iter(renamed), b"")):
                    raise InvalidArgument(f"Nothing can be pulled to {quoted([self.local])}: {why}.")
                pull = _PullRun(self, box, tree, listed, renamed)
                pull.plan(named)
                if renamed and pull.refused:
                    raise Conflict(f"{quoted([self.remote])} can't be pulled: {pull.refused.popitem()[1]}.")
                return pull.run()
        except BaseException:
            for folder in missing:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            raise


@dataclass
class _PullRun:
    """Decides which of the listed paths a pull may write, and writes them."""

    _pull: PullOperation
    _box: TransferChannel
    _tree: HostTree
    _listed: dict[bytes, bytes]
    _renamed: dict[bytes, bytes]
    """If a single file is pulled, its name in the box by its name on the host."""

    def __post_init__(self) -> None:
        self.refused: dict[bytes, str] = {}
        self._protected = ProtectedPaths(self._tree, allow_git=self._pull.verbatim)
        self._spelling = Spelling(self._tree)
        self._pulled_files = PulledFiles(self._tree.root)
        self._flagged: list[bytes] = []
        self._wanted: dict[bytes, FileStatus] = {}
        self._folders: dict[bytes, FileStatus] = {}
        self._present: dict[bytes, bytes] = {}
        self._in_the_way: set[bytes] = set()
        self._unchanged = 0

    def plan(self, named: set[bytes]) -> None:
        blocked: set[bytes] = set()
        alike, autorun = [], AutorunPaths(self._tree.root)
        for path, stamp in sorted(self._listed.items()):
            self._box.check()
            if within(path, blocked):
                continue
            if why := self._refusal(path, stamp):
                self.refused[path] = why
                blocked.add(path)
                continue
            status = parse(stamp)
            if not self._pull.verbatim and autorun.withholds(path, named, folder=status.kind == wire.FOLDER):
                self._flagged += [path] if status.kind != wire.FOLDER else []
                continue
            here = self._tree.status(path)
            kind = here.st_mode & wire.KIND if here else 0
            on_host = self._present[path] = wire.stamp(here) if here else b""
            if status.kind == wire.FOLDER:
                if kind == wire.LINK and not self._pulled_files.wrote(path, on_host):
                    self.refused[path] = "a symlink is in its place on the host"
                    blocked.add(path)
                elif kind != wire.FOLDER:
                    self._folders[path] = status
                    self._in_the_way |= {path} if kind else set()
            elif kind == wire.FOLDER:
                self.refused[path] = "a folder is in its place on the host"
            elif here and self._pulled_files.is_current(path, on_host, self._origin(stamp)):
                self._unchanged += 1
            else:
                self._wanted[path] = status
                if here and (plain_mode(here.st_mode), here.st_size) == status[:2]:
                    alike.append(path)
        self._pull.limits.check_size(sum(status.size for status in self._wanted.values()))
        self._spelling.check_distinct(path for path in self._present if path not in self.refused)
        self._drop_identical(alike)

    def run(self) -> TransferReport:
        links = self._fetch_links()
        conflicts = list(filter(self._is_users_file, (*self._wanted, *self._in_the_way)))
        if conflicts and not self._pull.overwrite:
            raise Conflict(
                f"{quoted(conflicts)} in {quoted([self._tree.root])} would be replaced, and is not as a pull "
                "left it. Nothing was written. Pull to another place, or pass overwrite=True."
            )
        undo_id = None
        if not self._pull.dry_run and (self._wanted or self._folders):
            undo_id = self._write(links)
        elif not self._pull.dry_run:
            self._tree.make_root()
            self._pulled_files.save()
        return TransferReport(
            copied=sorted_names(self._wanted),
            unchanged=self._unchanged,
            size=sum(status.size for status in self._wanted.values()),
            flagged=sorted_names(self._flagged),
            refused=sorted_reasons(self.refused),
            dry_run=self._pull.dry_run,
            local=os.fsdecode(self._tree.root),
            undo_id=undo_id,
        )

    def _refusal(self, path: bytes, stamp: bytes) -> str | None:
        if failed(stamp):
            return unreadable(stamp)
        if kind_of(stamp) not in (wire.FILE, wire.LINK, wire.FOLDER):
            return SPECIAL
        if why := self._protected.refusal(path):
            return why
        obstacle = self._tree.obstacle(path)
        blocked = obstacle and obstacle not in self._in_the_way
        return "a symlink or a file is in its way on the host" if blocked else None

    def _is_users_file(self, path: bytes) -> bool:
        return bool(self._present[path]) and not self._pulled_files.wrote(path, self._present[path])

    def _origin(self, stamp: bytes) -> str:
        return f"{self._box.box_id} {stamp.decode('latin-1')}"

    def _drop_identical(self, paths: list[bytes]) -> None:
        in_box = queries.digests(self._box, [self._renamed.get(path, path) for path in paths])
        for path, (stamp, digest) in zip(paths, in_box.values(), strict=True):
            if (on_host := self._tree.version(path, self._box.check)) and digest and on_host.digest == digest:
                del self._wanted[path]
                self._unchanged += 1
                if self._pulled_files.wrote(path, self._present[path]):
                    self._pulled_files.record(path, self._present[path], self._origin(stamp))

    def _refuse(self, path: bytes, why: str) -> None:
        self.refused[path] = why
        del self._wanted[path]

    def _fetch_links(self) -> dict[bytes, bytes]:
        links = {}
        wanted = {path: status for path, status in self._wanted.items() if status.kind == wire.LINK}
        for path, stamp, content in queries.fetch(self._box, wanted, self._pull.limits):
            if failed(stamp):
                self._refuse(path, unreadable(stamp))
            else:
                links[path] = b"".join(content)
        for path, why in self._protected.refused_symlinks(links, self._box.check).items():
            self._refuse(path, why)
            del links[path]
        return links

    def _write(self, links: dict[bytes, bytes]) -> str | None:
        """Fetch and write the files. Returns the id of the backup."""
        update = HostUpdate("pull", self._tree, self._spelling, self._box.check)
        with update.begin(map(self._spelling.on_disk, (*self._wanted, *self._folders))):
            self._stage(update, links)
            # Pulls that may overwrite run one at a time, or each would see the other's file as an edit.
            with locked("overwriting") if self._pull.overwrite else contextlib.nullcontext():
                self._commit(update)
        return update.undo_id

    def _commit(self, update: HostUpdate) -> None:
        tree, place = self._tree, self._spelling.on_disk
        found, pulled = {}, set()
        for path in (*self._wanted, *self._folders):
            entry = tree.version(path, self._box.check)
            is_folder = entry is not None and entry.kind == wire.FOLDER
            if is_folder and path in self._folders:
                # Many boxes may pull into one folder at once.
                continue
            if is_folder or (not self._pull.overwrite and tree.stamp(path) != self._present[path]):
                raise Conflict(f"{quoted([path])} changed on the host during the pull. Nothing was written.")
            if path in self._folders:
                update.put_folder(place(path), self._folders[path].mode, self._folders[path].mtime)
            found[place(path)] = entry
            if entry and entry.host and self._pulled_files.wrote(path, entry.host):
                pulled.add(place(path))
        try:
            update.commit(found, keep_times=True, pulled=pulled)
        finally:
            for path in self._wanted:
                if (written := update.done.get(place(path))) and written.host:
                    self._pulled_files.record(path, written.host, self._origin(self._listed[path]))
            self._pulled_files.save()

    def _stage(self, update: HostUpdate, links: dict[bytes, bytes]) -> None:
        def put(path: bytes, status: FileStatus, content: Iterable[bytes]) -> None:
            # The user's own file is not replaced by one that a power cut could leave empty.
            durable = self._is_users_file(path)
            place = self._spelling.on_disk(path)
            update.put_file(place, status.mode, status.size, status.mtime, content, durable=durable)

        files = [path for path in self._wanted if path not in links]
        wanted = {self._renamed.get(path, path): self._wanted[path] for path in files}
        fetched = queries.fetch(self._box, wanted, self._pull.limits)
        for path, (_, stamp, content) in zip(files, fetched, strict=True):
            if not failed(stamp):
                self._listed[path], self._wanted[path] = stamp, parse(stamp)
                put(path, self._wanted[path], content)
            elif self._renamed:
                raise error_of(stamp, self._pull.remote)
            else:
                self._refuse(path, unreadable(stamp))
        for path, target in links.items():
            put(path, self._wanted[path]._replace(size=len(target)), [target])
