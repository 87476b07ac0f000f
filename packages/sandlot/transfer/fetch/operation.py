"""Fetch: take the box's commits into quarantine, check them there, and only then make the branch."""

import contextlib
import os
import posixpath
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from ...base.errors import Conflict, InvalidArgument
from ...guest import sync_wire as wire
from ...model import arguments
from ..baselines.baseline import Baseline, Version, is_loaded, same
from ..baselines.manager import Baselines
from ..box import queries
from ..box.channel import TransferChannel
from ..box.queries import Limits, kind_of, parse
from ..git.in_box import MAX_IDS
from ..git.pushed import PushedRepository
from ..git.repository import GITLINK, find_repository
from ..host.protected_paths import AutorunPaths, ProtectedPaths
from ..host.tree import HostTree
from ..paths import quoted, sorted_names
from ..push.likely_secrets import has_secret_name
from .box_repository import BoxRepository, Survey, WorkTree
from .host_repository import HostRepository
from .quarantine import Quarantine, TreeChange
from .report import FetchReport


@dataclass
class FetchOperation:
    """One fetch, with the arguments of `Sandbox.fetch`."""

    baselines: Baselines
    remote: bytes | None
    branch: str | None
    ref: str
    uncommitted: bool
    dry_run: bool
    limits: Limits
    bundle: Path | None = None
    """A file to which the checked objects go, as a git bundle whose `HEAD` is the last commit."""

    def __post_init__(self) -> None:
        arguments.flag("uncommitted", self.uncommitted)
        if not arguments.flag("dry_run", self.dry_run) and self.branch is None:
            raise InvalidArgument("A fetch needs a name for its branch, such as branch='agent/fix'.")
        self.branch = None if self.branch is None else arguments.text("branch", self.branch)
        self.ref = arguments.text("ref", self.ref)
        if self.ref[:1] in ("", "-", "^"):
            raise InvalidArgument(f"ref={self.ref!r:.80} names no commit. Give a branch, a tag or an id.")

    def run(self, box: TransferChannel) -> FetchReport:
        # A push would change the box's refs half way through.
        with self.baselines.locked(box.check), contextlib.ExitStack() as stack:
            return _Fetch(self, box, stack).run()


class _Fetch:
    """The steps of a fetch, and what they share."""

    def __init__(self, asked: FetchOperation, box: TransferChannel, stack: contextlib.ExitStack) -> None:
        self._asked = asked
        self._box = box
        self._connected = False
        self._root, self._prefix, self._baseline = _locate(asked.baselines, asked.remote)
        if is_loaded(self._baseline.local):
            raise InvalidArgument(
                "That folder was pushed before the snapshot was exported, so it belongs to no repository on "
                "this machine. Push your own, with git=True, before the box's work."
            )
        self._top = os.path.join(self._baseline.local, self._prefix).rstrip(b"/") or b"/"
        self._pushed = PushedRepository(self._baseline.entries, self._prefix)
        if not self._pushed.refs:
            raise _no_history(self._top)
        self._host = HostRepository(self._top, box)
        tips = {*self._host.refs.values(), self._host.head} - {b""}
        self._quarantine = Quarantine(stack, self._host.git, self._host.config, tips, asked.limits)
        self._repository = BoxRepository(box, self._root)

    def run(self) -> FetchReport:
        asked, host, quarantine = self._asked, self._host, self._quarantine
        branch = None if asked.branch is None else os.fsencode(asked.branch)
        current = b"" if branch is None else host.check_branch(branch)
        known = quarantine.on_host(self._pushed.tips[:MAX_IDS])
        survey = self._repository.survey(asked.ref, known)
        if survey.tip and len(survey.tip) != host.id_length:
            raise Conflict(
                "The box's repository names its commits with another hash than yours, so they can't be "
                "fetched. Bring its files home with diff() and apply()."
            )
        if not survey.tip and asked.ref != "HEAD":
            raise InvalidArgument(
                f"ref={asked.ref!r:.80} names no commit in the box. See `git branch` there."
            )
        if asked.uncommitted and survey.tip != survey.head:
            raise InvalidArgument("Uncommitted work belongs on the box's HEAD. Leave out ref or uncommitted.")
        left, snapshot = self._uncommitted(survey)
        report = FetchReport(
            local=os.fsdecode(self._top),
            branch=asked.branch,
            uncommitted=sorted_names(left),
            other_refs=self._other_refs(survey),
            dry_run=asked.dry_run,
        )
        tip = self._download(survey, known, snapshot)
        pack = quarantine.checked_pack(tip) if tip else None
        history = quarantine.history(tip, self._pushed.tips) if tip else {}
        if not (pack and history):
            if asked.dry_run or current == tip != b"":
                return replace(report, commit=tip.decode() if current == tip != b"" else None)
            raise _nothing_new(report)
        report = self._examine(survey, tip, history, report)
        if asked.bundle:
            _write_bundle(asked.bundle, tip, pack)
        if branch is not None and current != tip:
            if current and quarantine.merge_base(tip, [current]) != current:
                raise Conflict(
                    f"The branch {quoted([branch])} has commits from an earlier fetch that the box's history "
                    "lacks, as after an amend or a rebase. Choose another name."
                )
            host.check_unused(branch)
            if not asked.dry_run:
                host.store(pack, branch, tip, current)
        return report

    def _uncommitted(self, survey: Survey) -> tuple[set[bytes], WorkTree | None]:
        """The box's own uncommitted paths that stay behind, and how to commit the rest if that was asked."""
        status = survey.status
        if not status:
            return set(), None
        stamps = self._stat(status)
        own = self._changed_in_box(stamps)
        if not self._asked.uncommitted:
            return own, None
        # Git would commit a new repository as a bare id, which the host can't follow.
        new = (path for path, letters in status.items() if letters == b"??")
        excluded = {path for path in new if path.endswith(b"/") or has_secret_name(path)}
        # An index that was made anew takes the files that the push left out for deleted.
        excluded |= {path for path in status.keys() & self._pushed.withheld if not stamps[path]}
        folders = {path for path in own if kind_of(stamps[path]) == wire.FOLDER and b"D" not in status[path]}
        times = (parse(stamp).mtime for stamp in stamps.values() if kind_of(stamp) in (wire.FILE, wire.LINK))
        return own & excluded | folders, WorkTree(max(1, max(times, default=0) // 10**9), sorted(excluded))

    def _stat(self, paths: Collection[bytes]) -> dict[bytes, bytes]:
        if paths and not self._connected:
            self._box.connect()
            queries.enter_folder(self._box, self._root)
            self._connected = True
        return queries.stat(self._box, list(paths)) if paths else {}

    def _changed_in_box(self, stamps: Mapping[bytes, bytes]) -> set[bytes]:
        """Those of some paths that differ from the baseline. The others are the host's uncommitted work."""
        entries, others = self._baseline.entries, self._baseline.others
        changed, doubtful = set(), dict[bytes, Version]()
        for path, stamp in stamps.items():
            whole = self._prefix + path.rstrip(b"/")
            old = entries.get(whole) or others.get(whole)
            if old and old.digest and kind_of(stamp) in (wire.FILE, wire.LINK):
                if old.box != stamp:
                    doubtful[path] = old
            elif old or stamp:
                changed.add(path)
        for path, (stamp, digest) in queries.digests(self._box, list(doubtful)).items():
            now, old = parse(stamp) if kind_of(stamp) else None, doubtful[path]
            if not now or not (
                same(old, Version(now.mode, digest=digest)) or old.is_checkout(now.mode, digest, now.mtime)
            ):
                changed.add(path)
        return changed

    def _other_refs(self, survey: Survey) -> list[str]:
        pushed = set(self._pushed.tips)
        unknown = {name: oid for name, oid in survey.other_refs.items() if oid not in pushed}
        on_host = set(self._quarantine.on_host(unknown.values()))
        names = (name for name, oid in unknown.items() if oid not in on_host)
        return sorted_names(
            b"stash" if name == b"refs/stash" else name.removeprefix(b"refs/heads/") for name in names
        )

    def _download(self, survey: Survey, known: list[bytes], snapshot: WorkTree | None) -> bytes:
        """Bring what the host lacks into quarantine. Returns the tip, or nothing if that was pushed."""
        if not snapshot and (not survey.history or survey.tip in self._pushed.tips):
            return b""
        known = known + self._quarantine.on_host([survey.tip, *survey.history])
        if not snapshot and survey.tip in known:
            return survey.tip
        file = self._quarantine.new_file()
        tip = self._repository.download(file, survey.tip, known, self._asked.limits, snapshot)
        self._quarantine.add_pack(file)
        return tip

    def _examine(
        self, survey: Survey, tip: bytes, history: Mapping[bytes, list[bytes]], report: FetchReport
    ) -> FetchReport:
        """Check what the commits change, and report it."""
        quarantine, pushed = self._quarantine, self._pushed
        base = quarantine.merge_base(tip, [pushed.head, self._host.head])
        overall, steps = quarantine.changes_between(base, tip), quarantine.changes_in(history)
        paths = {change.path for change in steps} | {change.path for change in overall if base}
        warnings = list(self._warnings(overall, {change.path for change in steps}))
        parents = {parent for some in history.values() for parent in some}
        if pushed.head and not base and parents <= history.keys():
            warnings.append("These commits share no history with yours: the box began a new one.")
        deleted = {each.path for each in overall if not each.new.mode}
        if unseen := deleted & pushed.withheld & {change.path for change in steps}:
            warnings.append(f"These commits delete files that the push left out: {quoted(unseen)}")
        left = set(map(os.fsencode, report.uncommitted))
        if survey.tip == survey.head:
            # Where a commit has changed a file, the pushed version is an edit too.
            left |= set() if self._asked.uncommitted else paths & survey.status.keys()
            # Git's status leaves out a file that is now ignored.
            files = {
                path: stamp for path, stamp in self._stat(deleted).items() if kind_of(stamp) == wire.FILE
            }
            left |= self._changed_in_box(files)
        autorun = AutorunPaths(self._top)
        return replace(
            report,
            commit=tip.decode(),
            commits=quarantine.new_commits(tip, pushed.tips),
            changed=sorted_names(paths),
            flagged=sorted_names(path for path in paths if autorun.flagged_prefix(path)),
            uncommitted=sorted_names(left),
            warnings=warnings,
        )

    def _warnings(self, overall: list[TreeChange], own: set[bytes]) -> Iterable[str]:
        moved = {change.old.oid for change in overall}
        written = [
            each for each in overall if each.path in own and each.new.mode and each.new.oid not in moved
        ]
        if links := [change.path for change in written if change.new.mode == GITLINK]:
            yield (
                "The commits of submodules are not fetched with these. Fetch each by giving its folder as "
                f"remote: {quoted(links)}"
            )
        if symlinks := {each.path: each.new.oid for each in overall if each.new.mode == wire.LINK}:
            targets = dict(zip(symlinks, self._quarantine.contents([*symlinks.values()]), strict=True))
            with HostTree(self._top) as tree:
                if refused := ProtectedPaths(tree).refused_symlinks(targets, self._box.check):
                    yield f"These symlinks may lead outside the folder, or into .git: {quoted(refused)}"
        files = [change.path for change in written if change.new.mode & wire.KIND == wire.FILE]
        if filtered := self._host.filtered(files):
            yield (
                "The box has none of your filters, such as Git LFS or git-crypt, so these were committed as "
                f"they are. Commit them anew before you publish the branch: {quoted(filtered)}"
            )


def _locate(baselines: Baselines, remote: bytes | None) -> tuple[bytes, bytes, Baseline]:
    """Find the repository's folder in the box, its prefix in a pushed folder, and that folder's baseline."""
    folders = baselines.folders()
    if not folders:
        raise InvalidArgument("No folder has been pushed to this box. Push a repository with git=True first.")
    with_history = [root for root, baseline in folders.items() if b".git/HEAD" in baseline.entries]
    if remote is None and len(with_history) == 1:
        remote = with_history[0]
    if remote is not None and remote not in with_history:
        for root, inner in baselines.folders_above(remote).items():
            if inner + b"/.git/HEAD" in folders[root].entries:
                return posixpath.normpath(remote), inner + b"/", folders[root]
    root = baselines.choose(remote)
    return root, b"", folders[root]


def _write_bundle(path: Path, tip: bytes, pack: IO[bytes]) -> None:
    """The format is in `man gitformat-bundle`. Git finds out by itself which commits the pack builds on."""
    start = b"# v2 git bundle" if len(tip) == 40 else b"# v3 git bundle\n@object-format=sha256"
    with open(path, "wb") as file:
        file.write(b"%s\n%s HEAD\n\n" % (start, tip))
        shutil.copyfileobj(pack, file)


def _no_history(local: bytes) -> InvalidArgument:
    repository = find_repository(local)
    if repository is None:
        why = "is in no repository"
    elif repository.top != local:
        why = f"is only a part of the repository {quoted([repository.top])}, which git=True needs whole"
    else:
        why = "was pushed without git=True"
    return InvalidArgument(
        f"{quoted([local])} {why}, so the box's commits can't be added to your history. "
        "Bring its files home with diff() and apply()."
    )


def _nothing_new(report: FetchReport) -> Conflict:
    message = "The box has no new commits, so no branch was made."
    if report.uncommitted:
        message += (
            f" It has not committed {quoted(report.uncommitted)}: to fetch that, pass uncommitted=True."
        )
    if report.other_refs:
        message += f" It has commits on {quoted(report.other_refs)}: to fetch one, give it as ref."
    return Conflict(message)
