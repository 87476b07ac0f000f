"""A temporary repository in which the box's objects are checked, before the host's gets any of them."""

import contextlib
import functools
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

from ...base.errors import SandlotError, TooLarge
from ...base.sizes import GIB, MIB
from ...guest import sync_wire as wire
from ..box.queries import Limits
from ..commit import Commit
from ..git import box_config
from ..git.refs import find_commits
from ..git.repository import GITLINK, Git, GitConfig, TooMuchOutput, complaint, lines_of
from ..git.scratch import scratch_folder, scratch_repository
from ..host.protected_paths import in_git
from ..paths import quoted

_SETTINGS = b"[core]\nbigFileThreshold = 32m\ncommitGraph = false\n[pack]\nwindowMemory = 64m\nthreads = 2\n"
_PARTIAL = ("-c", "remote.host.promisor=true")
_MAX_DEPTH = 200
_BYTES_PER_PATH = 400
_DIFF = ("diff-tree", "--stdin", "-z", "--raw", "--no-renames", "--no-abbrev", "--ignore-submodules=none")
_RECORD = re.compile(rb":(\d+) (\d+) (\w+) (\w+) \w\0([^\0]*)\0|(\w+) (\w+)\n")
_TEXT = "%H%x00%<(200,trunc)%s%x00%<(100,trunc)%an%x00%<(100,trunc)%ae%x00"


class TreeEntry(NamedTuple):
    """What a commit has at a path. Its mode is 0 if it has nothing there."""

    mode: int
    oid: bytes


class TreeChange(NamedTuple):
    """A path at which a commit differs from another."""

    path: bytes
    old: TreeEntry
    new: TreeEntry


class Quarantine:
    """Reads the host's objects, and keeps the box's apart. It lasts until `stack` is closed.

    `refs` are the ids of the host's refs, whose history is taken to be whole.
    """

    def __init__(
        self, stack: contextlib.ExitStack, host: Git, config: GitConfig, refs: set[bytes], limits: Limits
    ) -> None:
        self._folder = scratch_folder(stack)
        self._git = scratch_repository(self._folder, host, config, {box_config.SETTINGS: _SETTINGS})
        # The limits are meant to hold git well below this. It is for what they have overlooked.
        self._git.max_memory = 2 * GIB
        self._stack = stack
        self._partial = box_config.is_partial(config)
        self._refs = refs
        self._limits = limits

    def on_host(self, ids: Iterable[bytes]) -> list[bytes]:
        """Those of some ids that are in the history of the host's refs. A tag gives its commit."""
        names = [oid + b"^{commit}" for oid in dict.fromkeys(ids) if oid]
        found = list(dict.fromkeys(find_commits(self._git, names).values()))
        if self._refs.issuperset(found):
            return found
        # A commit that a rebase has left behind may have lost some of its objects to `git gc`.
        walk = self._git.attempt("rev-list", "--stdin", stdin=_range(found, self._refs))
        loose = set(found) - self._refs if walk.returncode else set(walk.stdout.split())
        return [oid for oid in found if oid not in loose]

    def new_file(self) -> IO[bytes]:
        """A file for the box's pack."""
        return self._stack.enter_context(open(os.path.join(self._folder, b"received"), "w+b"))

    def add_pack(self, file: IO[bytes]) -> None:
        """Take in the box's pack, unchecked. Call `checked_pack` before anything is made of it."""
        self._run("index-pack", "--stdin", stdin=file)
        os.ftruncate(file.fileno(), 0)

    def checked_pack(self, tip: bytes) -> IO[bytes]:
        """Pack exactly what the host lacks of `tip`'s history, and check that as strictly as git can.

        What the host has already is not checked, since old history often has faults that git now refuses.
        """
        if find_commits(self._git, [tip]) != {tip: tip}:
            raise _refusal("the commit that it named is not among them")
        walk = ("rev-list", "--objects", "--stdin")
        arguments = (*_PARTIAL, *walk, "--exclude-promisor-objects") if self._partial else walk
        objects = self._run(*arguments, stdin=_range([tip], self._refs), why="their history is not whole")
        base = os.path.join(self._folder, b"checked")
        # Git would take the box's pack for proof that no deltas are to be found, and so would a later `gc`.
        options = ("-q", "--local", "--no-reuse-delta", "--delta-base-offset")
        name = self._run("pack-objects", *options, base, stdin=objects).strip()
        path = b"%s-%s.pack" % (base, name)
        # The stricter option also wants every object that a tree names, which a partial clone lacks.
        self._run("index-pack", "--fsck-objects" if self._partial else "--strict", "-o", base + b".idx", path)
        return self._stack.enter_context(open(path, "rb"))

    def history(self, tip: bytes, known: Iterable[bytes]) -> dict[bytes, list[bytes]]:
        """The parents of each commit in `tip`'s history that is not in that of the `known` ones."""
        listing = self._run(
            "rev-list", "--ignore-missing", "--parents", "--stdin", stdin=_range([tip], known)
        )
        return {commit: parents for commit, *parents in map(bytes.split, listing.splitlines())}

    def new_commits(self, tip: bytes, pushed: Iterable[bytes]) -> list[Commit]:
        """The commits in `tip`'s history that were not pushed and are on no ref of the host, oldest first."""
        options = ("--ignore-missing", "--topo-order", "--reverse", "--encoding=UTF-8", f"--format={_TEXT}")
        listing = self._run("rev-list", *options, "--stdin", stdin=_range([tip], {*pushed, *self._refs}))
        fields = [field.strip() for field in listing.decode("utf-8", "replace").split("\0")[:-1]]
        rows = zip(*(fields[start::4] for start in range(4)), strict=True)
        return [Commit(oid.split()[-1], text[:200], f"{name} <{mail}>") for oid, text, name, mail in rows]

    def merge_base(self, tip: bytes, others: Iterable[bytes]) -> bytes:
        """The latest commit that `tip`'s history shares with any of the others'. Empty if there is none."""
        present = find_commits(self._git, [oid for oid in others if oid])
        return self._git.attempt("merge-base", tip, *present).stdout.strip() if present else b""

    def changes_in(self, history: Mapping[bytes, list[bytes]]) -> list[TreeChange]:
        """What each commit changes. For a merge that is what differs from all its parents."""
        pairs = [(parent, commit) for commit, parents in history.items() for parent in parents or [b""]]
        found = self._compare(pairs)
        counts = Counter((commit, change.path) for commit, change in found)
        return [change for commit, change in found if counts[commit, change.path] >= len(history[commit])]

    def changes_between(self, base: bytes, tip: bytes) -> list[TreeChange]:
        """How `tip` differs from `base`, or from nothing. A checkout of that must be within the limits."""
        changes = [change for _, change in self._compare([(base, tip)])]
        blobs = [change.new.oid for change in changes if change.new.mode not in (0, GITLINK)]
        # Any number of paths can name one large blob.
        sizes = self._run("cat-file", "--batch-check=%(objectsize)", stdin=lines_of(blobs)).splitlines()
        self._limits.check_size(sum(int(size) for size in sizes if size.isdigit()))
        return changes

    def contents(self, blobs: list[bytes]) -> list[bytes]:
        """The content of small blobs. One that a partial clone lacks is empty."""
        stream = io.BytesIO(self._run("cat-file", "--batch=%(objectsize)", stdin=lines_of(blobs)))
        sizes = (stream.readline().strip() for _ in blobs)
        return [stream.read(int(size) + 1)[:-1] if size.isdigit() else b"" for size in sizes]

    def _compare(self, pairs: list[tuple[bytes, bytes]]) -> list[tuple[bytes, TreeChange]]:
        """The files in which each pair of commits differs, with the newer commit. The older may be empty.

        A few small trees that name each other can stand for any number of paths, and git would gather all
        of those in memory. So it is asked for one level of folders at a time.
        """
        commits = list({commit for pair in pairs for commit in pair if commit})
        names = lines_of(commit + b"^{tree}" for commit in commits)
        listed = self._run("cat-file", "--batch-check=%(objectname)", stdin=names).splitlines()
        trees = dict(zip(commits, listed, strict=True)) | {b"": self._empty_tree}
        level = [(new, b"", (trees[old], trees[new])) for old, new in pairs]
        found, room = [], self._limits.files
        while level:
            differences = self._differences({pair for _, _, pair in level})
            below = []
            for commit, folder, pair in level:
                self._git.check()
                for name, old, new in differences[pair]:
                    path = _checked_path(folder, name, is_written=bool(new.mode))
                    room -= 1 + len(path) // _BYTES_PER_PATH
                    if room < 0:
                        raise self._too_many()
                    if wire.FOLDER in (old.mode, new.mode):
                        # Git lists a file that becomes a folder as two changes, so the other side is empty.
                        sides = (side.oid if side.mode else self._empty_tree for side in (old, new))
                        below.append((commit, path + b"/", (next(sides), next(sides))))
                    else:
                        found.append((commit, TreeChange(path, old, new)))
            level = below
        return found

    def _differences(self, pairs: set[tuple[bytes, bytes]]) -> dict[tuple[bytes, bytes], list[TreeChange]]:
        """The entries in which each pair of trees differs, without a look into folders."""
        listing = self._run(*_DIFF, stdin=lines_of(b" ".join(pair) for pair in pairs))
        found: dict[tuple[bytes, bytes], list[TreeChange]] = {pair: [] for pair in pairs}
        changes: list[TreeChange] = []
        for match in _RECORD.finditer(listing):
            if match[6]:
                changes = found[match[6], match[7]]
            else:
                old, new = TreeEntry(int(match[1], 8), match[3]), TreeEntry(int(match[2], 8), match[4])
                changes.append(TreeChange(match[5], old, new))
        return found

    @functools.cached_property
    def _empty_tree(self) -> bytes:
        return self._run("hash-object", "-t", "tree", "--stdin").strip()

    def _run(
        self, *arguments: str | bytes, stdin: bytes | IO[bytes] = b"", why: str = "git finds fault with them"
    ) -> bytes:
        limit = self._limits.files * _BYTES_PER_PATH + MIB
        try:
            done = self._git.attempt(*arguments, stdin=stdin, max_output=limit)
        except TooMuchOutput:
            raise self._too_many() from None
        if done.returncode:
            raise _refusal(f"{why}: {complaint(done)}")
        return done.stdout

    def _too_many(self) -> TooLarge:
        return TooLarge(
            f"The box's commits change too many paths for the limit of {self._limits.files:,}. "
            "Nothing was written. Fetch an earlier commit, or raise max_files."
        )


def _checked_path(folder: bytes, name: bytes, *, is_written: bool) -> bytes:
    """Join a path, and refuse one that can't be checked out safely."""
    path = folder + name
    if len(path) >= wire.MAX_PATH or path.count(b"/") > _MAX_DEPTH:
        raise _refusal(f"the path {quoted([path])} is too long")
    # Git also takes a backslash for the end of a name, as Windows does.
    if is_written and in_git(name.replace(b"\\", b"/")):
        raise _refusal(f"the path {quoted([path])} has a .git component")
    return path


def _range(tips: Iterable[bytes], known: Iterable[bytes]) -> bytes:
    return lines_of(tips) + lines_of(b"^" + oid for oid in known)


def _refusal(why: str) -> SandlotError:
    return SandlotError(
        f"The box's commits were refused, since {why}. Nothing was written. "
        "Repair them in the box, or bring its files home with diff() and apply()."
    )
