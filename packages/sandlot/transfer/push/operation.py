"""Push: compare the host, the box and their baseline, and send what the host alone has changed."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ...base.errors import Conflict, InvalidArgument
from ...guest import sync_wire as wire
from ...guest.sync_ignore import Rules
from ..baselines.baseline import Baseline, Version, WriteIntent, is_loaded, unpushed_rules
from ..baselines.manager import Baselines
from ..baselines.nesting import Nesting
from ..box import queries
from ..box.channel import TransferChannel
from ..box.pending import resolve_pending
from ..box.queries import error_of, failed, kind_of
from ..git.in_box import ensure_identity
from ..host.protected_paths import in_git
from ..host.tree import HostTree
from ..kept_out import KEPT_OUT, Searchable
from ..paths import quoted, relative
from ..report import TransferReport
from ..rewind import rewind
from . import after_setup
from .box_commits import BoxCommits
from .git_history import add_equivalents, add_history
from .plan import MAX_BOX_FILES, PushPlan
from .send import PushSender
from .source import PushSource, kind_of_source, walk

_Entries = dict[bytes, Version]
_Pending = dict[bytes, WriteIntent]
_Recorder = Callable[[_Entries, _Pending], None]
T = TypeVar("T")


@dataclass
class PushOperation:
    """One push, with the checked arguments of `Sandbox.push`."""

    baselines: Baselines
    local: bytes
    remote: bytes
    include: list[bytes]
    exclude: list[bytes]
    git: bool
    delete: bool
    overwrite: bool
    dry_run: bool
    prune: bool = False
    set_up: frozenset[bytes] | None = None
    """For the push that follows a setup: the paths that the setup has changed, which stay as they are."""
    kept_out: tuple[Searchable, ...] = field(default_factory=KEPT_OUT.get)

    def run(self, box: TransferChannel) -> TransferReport:
        kind = kind_of_source(self.local)
        if kind == wire.FILE and (self.git or self.delete):
            raise InvalidArgument(f"git and delete are for folders, and {quoted([self.local])} is a file.")
        with self.baselines.locked(box.check), contextlib.ExitStack() as scratch:
            rewind(self.baselines)
            box.connect()
            return self._folder(box, scratch) if kind == wire.FOLDER else self._file(box)

    def _folder(self, box: TransferChannel, scratch: contextlib.ExitStack) -> TransferReport:
        local, root = os.path.realpath(self.local), self.remote.rstrip(b"/") or b"/"
        for key in [key for key, baseline in self.baselines.all.items() if baseline.pending]:
            if key == root or relative(key, root) or relative(root, key):
                resolve_pending(box, self.baselines, key)
        exists = queries.enter_folder(box, root)
        nesting = Nesting(self.baselines, root, local)
        earlier = (self.baselines.folders().get(root) or nesting.inherited()) if exists else None
        # A loaded snapshot's baseline belongs to no folder here, so this one takes its place.
        earlier = None if earlier and is_loaded(earlier.local) else earlier
        # Or else this is a first push, or another folder goes to the same place.
        last = earlier if earlier and earlier.local == local else None
        base = nesting.latest(last.entries) if last else {}
        # The box looks at its files while the host looks at its own.
        if base:
            box.request(b"stat", list(base))
        source = walk(local, self.include, self.exclude, box.check)
        source.kept_out = self.kept_out
        stamps = dict(zip(base, box.read_reply(len(base)), strict=True)) if base else {}
        if self.git:
            scratch.push(source.scratch)
            in_box = [path for path, stamp in stamps.items() if b".git/objects/" in path and kind_of(stamp)]
            for prefix, git in add_history(source, local, box.check, in_box, base).items():
                commits = BoxCommits(box, root, prefix, git, source, base, stamps)
                commits.protect(overwrite=self.overwrite, dry_run=self.dry_run)
        elif stamps.get(b".git/HEAD"):
            add_equivalents(source, local, box.check, base)
        if last is None and exists:
            base = self.baselines.pushed_before(root)
        elif not any(stamps.values()):
            # The box has lost all of it, so all is sent again.
            base = {}
        listed: dict[bytes, bytes] = {}
        if exists and (self.delete or last is None):
            listed = queries.apply_rules(self._scan(box, source.rules), source.rules)
            stamps |= listed
        if exists and (last or stamps or source.rules.sources):
            stamps |= queries.stat(box, [path for path in source.stamps if path not in stamps])
        if self.set_up:
            after_setup.drop_removed(source, stamps, self.set_up)
        with HostTree(local) as tree:
            plan = PushPlan(box, tree, source, base, stamps, related=last is not None)
            plan.make(overwrite=self.overwrite, mirror=self.delete)
            edited = after_setup.keep_edited(plan, self.set_up) if self.set_up else {}
            if self.delete:
                plan.mirror(listed, set(nesting.inner), overwrite=self.overwrite)
            elif self.prune:
                plan.prune(set(nesting.inner), overwrite=self.overwrite)
            # After a first push, all else that appears there is the box's own work.
            others = last.others if last else plan.others(listed)

            def record(entries: _Entries, pending: _Pending) -> None:
                ours = {*plan.send, *plan.adopt, *plan.rebase}
                nesting.record({path: entries[path] for path in ours & entries.keys()}, pending)
                if earlier and not last and not self.delete:
                    # The place stays the first folder's, or its changes would be applied to this one.
                    self.baselines.put(root, earlier.with_writes(entries, pending, own=False))
                    return
                rest = {path: entry for path, entry in others.items() if path not in ours} | edited
                sources, applies = unpushed_rules(source.rules, entries), last.applies if last else {}
                rules = (
                    last.rules if last and last.rules and last.rules.sources == sources else Rules(sources)
                )
                baseline = Baseline(local, entries, rules, rest, pending, applies)
                # Each one that is put is stored, and read again by every later client.
                if baseline != self.baselines.all.get(root):
                    self.baselines.put(root, baseline)

            report = self._execute(box, plan, root, exists, record)
        if b".git/config" in plan.send and not self.dry_run:
            ensure_identity(box, root)
        if self.set_up is not None and not earlier:
            after_setup.mark_ignored(box, self.baselines, root)
        return report

    def _scan(self, box: TransferChannel, rules: Rules) -> dict[bytes, bytes]:
        if self.set_up is None:
            return queries.scan(box, rules, MAX_BOX_FILES)
        # What a setup has made may ignore itself, as a `.venv` does, and then need not be read.
        rules = Rules([(b"caches", b"", b"", [b"__pycache__/"]), *rules.sources])
        return queries.scan(box, rules, MAX_BOX_FILES, live=True)

    def _file(self, box: TransferChannel) -> TransferReport:
        local, target = os.path.realpath(self.local), queries.place_of_file(box, self.local, self.remote)
        folder, name = posixpath.split(target)
        folder, above = folder or b".", self.baselines.folders_above(target)
        for key in (*above, target):
            resolve_pending(box, self.baselines, key)
        exists = queries.enter_folder(box, folder)
        known = self.baselines.all
        # A file of a pushed folder shares that folder's baseline.
        key, path, baseline = target, name, Baseline(local, {}, None, {})
        if target in known and known[target].rules is None and known[target].local == local:
            baseline = known[target]
        for root, inner in above.items():
            if os.path.join(known[root].local, inner) == local:
                key, path, baseline = root, inner, known[root]
        source = PushSource(stamps={name: wire.stamp(os.stat(local))}, host_paths={name: local})
        source.kept_out = self.kept_out
        stamps = queries.stat(box, [name]) if exists else {}
        if self.set_up:
            after_setup.drop_removed(source, stamps, self.set_up)
        base = {name: baseline.entries[path]} if path in baseline.entries and stamps.get(name) else {}
        related = bool(base)
        if not related and (earlier := self.baselines.pushed_at(target)):
            base = {name: earlier}

        def record(entries: _Entries, pending: _Pending) -> None:
            self.baselines.put(key, baseline.with_writes(_at(path, entries), _at(path, pending), own=True))
            for root, inner in above.items():
                if root != key:
                    parents = {parent: Version(wire.FOLDER) for parent in wire.parents(inner)}
                    written = parents | _at(inner, entries)
                    self.baselines.put(root, known[root].with_writes(written, _at(inner, pending), own=False))

        with HostTree(os.path.dirname(local)) as tree:
            plan = PushPlan(box, tree, source, base, stamps, related=related)
            plan.make(overwrite=self.overwrite, mirror=False)
            if self.set_up:
                after_setup.keep_edited(plan, self.set_up)
            return self._execute(box, plan, folder, exists, record)

    def _execute(
        self, box: TransferChannel, plan: PushPlan, root: bytes, exists: bool, record: _Recorder
    ) -> TransferReport:
        """Send what the plan says. However that ends, `record` is told what the box then has."""
        if plan.conflicts:
            tool = "git, there" if all(map(in_git, plan.conflicts)) else "diff()"
            raise Conflict(
                f"{quoted(plan.conflicts)} changed both on the host and in the box, so nothing was pushed. "
                f"See the box's side with {tool}, or replace it with overwrite=True."
            )
        if self.dry_run:
            sender = PushSender(box, plan, None)
            sender.run(lambda: None)
            return self._report(plan, sender)
        if not exists:
            stamp = queries.enter(box, root, make=True)[0]
            if failed(stamp):
                raise error_of(stamp, root)
        sender = PushSender(box, plan, self.baselines.pack)

        def record_progress() -> None:
            # What a first push has yet to replace is no change, and the next push may replace it.
            in_box = {} if plan.related else plan.in_box
            left = {path: entry for path, entry in in_box.items() if entry and path in sender.unfinished}
            record(left | plan.entries, sender.pending)

        def record_intents() -> None:
            record_progress()
            self.baselines.save()

        try:
            sender.run(record_intents)
        except BaseException:
            if sender.unfinished or sender.pending or sender.deleted:
                record_progress()
            raise
        record_progress()
        return self._report(plan, sender)

    def _report(self, plan: PushPlan, sender: PushSender) -> TransferReport:
        ignored = (path for path in plan.source.ignored if not (self.git and path.rstrip(b"/") == b".git"))
        return sender.report(self.remote, ignored)


def _at(path: bytes, one: Mapping[bytes, T]) -> dict[bytes, T]:
    """Give a mapping of at most one file the `path` that the file has in a baseline."""
    return dict(zip([path], one.values(), strict=False))
