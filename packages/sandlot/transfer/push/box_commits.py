"""A later push with `git=True`, to a box that may have commits of its own. None of them is ever lost.

If the host's history has all that the box has checked out, the box follows the host. Otherwise it stays where
it is, as after `git fetch`: the host's branch becomes `host/NAME` there, and the files that the host's
commits change wait for a merge.
"""

import contextlib
import posixpath
import re
import stat
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...base.errors import Conflict, InvalidArgument
from ...base.sizes import MIB
from ...guest import sync_wire as wire
from ..baselines.baseline import Version
from ..box import queries
from ..box.channel import TransferChannel, protocol_error
from ..box.queries import kind_of, parse
from ..git import checkout, index
from ..git.in_box import MAX_IDS, OID, git_script
from ..git.pushed import PushedRepository, resolve
from ..git.refs import STATE, find_commits
from ..git.repository import Git
from ..paths import all_parents, quoted
from .git_history import add_git_file
from .source import PushSource

_HEADS = b"refs/heads/"
_MAX_HOMES = 5
# Arguments: commits that were pushed. Prints HEAD's commit and branch, what is in progress, the branches, and
# HEAD's history.
_SURVEY = rf"""
head=$(git rev-parse -q --verify 'HEAD^{{commit}}')
printf 'ok\n%s %s\n' "$head" "$(git symbolic-ref -q HEAD)"
for name in rebase-merge rebase-apply sequencer MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD BISECT_LOG; do
    [ ! -e "$GIT_DIR/$name" ] || printf '%s ' "$name"
done
echo
git for-each-ref --format='%(objectname) %(refname)' refs/heads || echo failed
echo
[ -z "$head" ] || git rev-list --ignore-missing --topo-order --boundary -n {MAX_IDS} "$head" --not "$@" --
"""
_ANSWER = re.compile(rb"ok\n(%s)? (\S*)\n([\w -]*)\n((?:%s \S+\n)*)\n((?:-?%s\n)*)" % (OID, OID, OID))
# Arguments: pairs of a branch and its commit, or of "-d" and a branch.
_SAVE = 'while [ -n "$1" ]; do git update-ref "$1" "$2" || exit; shift 2; done; echo ok'


@dataclass
class BoxCommits:
    """Tells a push's `source` what to hold back, and what it may replace, in one repository.

    `prefix` is the repository's folder in the box's folder `root`, and `git` a scratch copy of the host's.
    """

    box: TransferChannel
    root: bytes
    prefix: bytes
    git: Git
    source: PushSource
    base: Mapping[bytes, Version]
    stamps: dict[bytes, bytes]

    def __post_init__(self) -> None:
        self._folder = folder = self.prefix + b".git/"
        self._pushed = PushedRepository(self.base, self.prefix)
        self._ours = {
            path[len(folder) :]: content
            for path, content in self.source.made.items()
            if path.startswith((folder + b"HEAD", folder + b"refs/"))
        }
        self._head = resolve(self._ours, b"HEAD")
        taken = any(name.startswith(b"refs/remotes/host/") for name in self._ours)
        self._remote = b"sandlot-host" if taken else b"host"

    def protect(self, *, overwrite: bool, dry_run: bool) -> None:
        if not self.stamps.get(self._folder + b"HEAD") or (self._ours == self._pushed.refs and not overwrite):
            return
        answer = self._run(_SURVEY, self._pushed.tips[:MAX_IDS])
        if answer in (b"no git\n", b"no repository\n"):
            # The files of `.git` are then compared like any others.
            return
        if not (match := _ANSWER.fullmatch(answer)):
            raise protocol_error("a list of branches that makes no sense")
        head, branch = match[1] or b"", match[2]
        branches = {name: oid for oid, name in map(bytes.split, match[4].splitlines())}
        if overwrite:
            self._save(branches | ({} if branch else {b"HEAD": head}), dry_run)
            return
        busy = any(self._folder + name not in self.base for name in match[3].split())
        history = find_commits(self.git, [head, *match[5].replace(b"-", b"").split()] if head else [])
        self._reconcile(head, branch, branches, list(history), busy=busy)

    def _reconcile(
        self, head: bytes, branch: bytes, branches: Mapping[bytes, bytes], history: list[bytes], *, busy: bool
    ) -> None:
        """`history` is what the host has of the box's, latest first. `busy` is a merge or the like there."""
        ours, pushed = self._ours, self._pushed
        our_branch, pushed_branch = _branch(ours), _branch(pushed.refs)
        moved = {name for name, content in ours.items() if content != pushed.refs.get(name)}
        own = {name for name in moved | {our_branch} if self._would_lose(name, branches.get(name, b""))}
        clashing = _clashing(ours, self._own_branches(branches))
        own |= clashing
        at_rest = (head, branch) == (pushed.head, pushed_branch)
        host_moved = (self._head, our_branch) != (pushed.head, pushed_branch)
        follows = at_rest or (host_moved and (not head or self._contains(self._head, head)))
        follows = follows and not busy and our_branch not in own
        held = own & moved | all_parents(clashing)
        replaceable = {name for name in moved if name.startswith((_HEADS, b"refs/remotes/"))}
        if not follows:
            ours_and_pushed = (*self.source.made, *self.source.host_paths, *self.base)
            names = (path[len(self._folder) :] for path in ours_and_pushed if path.startswith(self._folder))
            # With `pushed_branch`, the baseline goes on naming the commit whose files it has.
            held |= {b"HEAD", b"index", b"logs/HEAD", branch, pushed_branch, *filter(STATE.match, names)}
        elif not at_rest:
            replaceable |= {b"HEAD", b"index", our_branch}
        self.source.held |= {self._folder + name for name in held}
        self.source.replaceable |= {self._folder + name for name in replaceable - held}
        for name in held & moved - {b"HEAD"}:
            shown = self._publish(name.removeprefix(_HEADS), ours[name])
            if name in clashing:
                self._explain(name, f"git can't have it beside a branch of the box's, so it is {shown} there")
            elif name in own and not name == branch == our_branch:
                self._explain(name, f"the box has commits of its own on it, so yours are on {shown} there")
        shared = self._merge_base(self._head, history)
        if not follows and self._head and host_moved:
            shown = self._publish(b"HEAD", self._head + b"\n")
            if our_branch:
                shown = self._publish(our_branch.removeprefix(_HEADS), self._head + b"\n")
            if shared != self._head:
                self._hold_files(history[0] if history else b"", f"Merge {shown} there to get yours")
            elif shared not in (pushed.head, history[0]) and not self._is_since_push(shared):
                # The host has gone back. Its files would undo the commits that the box stays on.
                self._hold_files(history[0], f"Yours is {shown} there")
        for commit in self._homes(head, shared):
            self._release_files(commit, is_shared=commit == shared and self._is_since_push(commit))
        path = self._folder + b"index"
        if not (follows or host_moved) and self._changed_on_host(path):
            self.source.refused[path] = "the box has commits of its own, so it keeps its own index"

    def _own_branches(self, branches: Mapping[bytes, bytes]) -> set[bytes]:
        """The branches that the box has made or moved."""
        return {name for name, oid in branches.items() if oid != resolve(self._pushed.refs, name)}

    def _would_lose(self, name: bytes, theirs: bytes) -> bool:
        """Whether giving a branch in the box the host's commit would drop commits that the box has made."""
        if theirs in (b"", resolve(self._pushed.refs, name)):
            return False
        return not self._contains(resolve(self._ours, name), theirs)

    def _hold_files(self, last_shared: bytes, advice: str) -> None:
        """Hold back the files that the host's commits change. Sent now, they would stop git from merging."""
        why = f"the box has work of its own in git, so it stays on its commit. {advice}"
        self._explain(b"HEAD", why)
        for path in self._differences(last_shared, self._head):
            self.source.held.add(self.prefix + path)
            if self._changed_on_host(self.prefix + path):
                self.source.refused[self.prefix + path] = why

    def _homes(self, head: bytes, shared: bytes) -> list[bytes]:
        """The commits in the host's history in which the box's files may have come home."""
        found = [] if shared in (b"", self._pushed.head) else [shared]
        if shared == head != b"":
            # As a fetch makes of work that the box has not committed.
            later = self.git.run("rev-list", "--parents", self._head, b"^" + head).splitlines()
            found += [commit for commit, *parents in map(bytes.split, later) if parents == [head]][
                :_MAX_HOMES
            ]
        return found

    def _is_since_push(self, commit: bytes) -> bool:
        """Whether it is known not to be in the history of the commit that was pushed."""
        head = self._pushed.head
        if not head:
            # There was none, unless an earlier sandlot sent it among the host's packed refs.
            return self._folder + b"packed-refs" not in self.base
        return bool(find_commits(self.git, [head])) and not self._contains(head, commit)

    def _release_files(self, commit: bytes, *, is_shared: bool) -> None:
        """Let the push replace the files that the box has changed to just what `commit` has.

        If it `is_shared`, the box's files build on `commit`, so its versions on the host are no edits either.
        """
        paths = {self.prefix + path: path for path in self._differences(self._pushed.head, commit)}
        stamps = queries.stat(self.box, list(paths.keys() - self.source.held))
        changed = [
            whole for whole, stamp in stamps.items() if stamp != getattr(self.base.get(whole), "box", 0)
        ]
        if not changed:
            return
        found = queries.digests(self.box, changed)
        tree = {entry.path: entry.mode for entry in index.read_tree(self.git, commit)}
        files = [paths[whole] for whole in changed if stat.S_ISREG(tree.get(paths[whole], 0))]
        expected: dict[bytes, bytes] = {}
        # A partial clone may lack them. A change on both sides is then a conflict, as usual.
        with contextlib.suppress(InvalidArgument):
            self.git.run("read-tree", commit)
            expected = checkout.checkout_digests(self.git, [], files)
        for whole, (stamp, digest) in found.items():
            path = paths[whole]
            if path in expected:
                version = tree[path] & stat.S_IXUSR, expected[path]
                unedited = (
                    kind_of(stamp) == wire.FILE and (parse(stamp).mode & stat.S_IXUSR, digest) == version
                )
                self.source.shared |= {whole: version} if is_shared else {}
            else:
                unedited = path not in tree and stamp in (b"", b"!ENOENT")
            if unedited:
                self.source.replaceable.add(whole)
                # A file that the box added is in no baseline, and the host may have deleted it since.
                self.stamps.setdefault(whole, stamps[whole])

    def _save(self, tips: Mapping[bytes, bytes], dry_run: bool) -> None:
        """Before an overwrite, give a branch to each of the box's commits that would lose its last one."""
        clashing = _clashing(self._own_branches(tips), self._ours)
        replaced = self._ours.keys() | self._pushed.refs.keys() | clashing
        safe = {b"", *self._pushed.tips, *(oid for name, oid in tips.items() if name not in replaced)}
        saved: list[bytes] = []
        for name, oid in tips.items():
            if oid not in safe and not self._contains(resolve(self._ours, name), oid):
                branch = b"saved-" + oid[:10]
                saved += (_HEADS + branch, oid)
                self._explain(name, f"it is replaced, and the box's commits are on {quoted([branch])} there")
        saved += (word for name in clashing for word in (b"-d", name))
        if saved and not dry_run and self._run(_SAVE, saved) != b"ok\n":
            raise Conflict(
                "The box's commits could not be given a branch, so nothing was pushed. Fetch them."
            )

    def _publish(self, name: bytes, content: bytes) -> str:
        """Send a remote-tracking branch. Returns its short name, quoted."""
        path = b"%srefs/remotes/%s/%s" % (self._folder, self._remote, name)
        add_git_file(self.source, path, content)
        self.source.replaceable.add(path)
        return quoted([self._remote + b"/" + name])

    def _explain(self, name: bytes, why: str) -> None:
        self.source.refused[self._folder + name] = why

    def _changed_on_host(self, path: bytes) -> bool:
        stamp, entry = self.source.stamps.get(path), self.base.get(path)
        return stamp != (entry and entry.host) and kind_of(stamp or b"") != wire.FOLDER

    def _differences(self, old: bytes, new: bytes) -> list[bytes]:
        """The paths at which two commits differ. If the host lacks the old one, that is all of the new."""
        if not (old and find_commits(self.git, [old])):
            return [entry.path for entry in index.read_tree(self.git, new)]
        return self.git.run("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new).split(b"\0")[
            :-1
        ]

    def _merge_base(self, commit: bytes, others: list[bytes]) -> bytes:
        if commit in others or not (commit and others):
            return commit if others else b""
        return self.git.attempt("merge-base", commit, *others).stdout.strip()

    def _contains(self, commit: bytes, ancestor: bytes) -> bool:
        return self._merge_base(commit, [ancestor]) == ancestor

    def _run(self, script: str, arguments: list[bytes]) -> bytes:
        command = git_script(self.box, posixpath.join(self.root, self.prefix), script, arguments)
        return self.box.run_command(command, b"/", {}, 16 * MIB)


def _clashing(names: Collection[bytes], others: Collection[bytes]) -> set[bytes]:
    """Those of some refs that git can't have beside the others, as with `fix` and `fix/login`."""
    folders, others = all_parents(others), set(others)
    return {name for name in names if name in folders or not others.isdisjoint(wire.parents(name))}


def _branch(refs: Mapping[bytes, bytes]) -> bytes:
    """The ref that `HEAD` names. Empty if it is detached."""
    return refs.get(b"HEAD", b"").partition(b"ref: ")[2].strip()
