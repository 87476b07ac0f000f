"""Carrying git commits from one box to another. Only git, in each box, reads or writes a `.git`."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ...base.errors import TooLarge
from ..baselines.baseline import Version
from ..baselines.content_pack import ContentPack
from ..commit import Commit
from .channel import CommandError, TransferChannel, protocol_error
from .queries import Limits

# Whoever owns the repository, it runs nothing that a command in the box could not.
GIT_ENV = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}
_MAX_LISTING = 64 << 20
_EMPTY_PACK = 12 + 32
_REF = re.compile(rb"([0-9a-f]{40}|[0-9a-f]{64}) (HEAD|refs/[^\0- ]{1,1000})")
_BRANCH = b"refs/heads/"
# With GIT_DIR, git can't take a repository further up for this one.
_START = """
export GIT_DIR=.git
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false "$@"; }
"""
_LIST_COMMITS = "git rev-list --stdin --topo-order --reverse --encoding=UTF-8 --format='%s%x00%an <%ae>'"
_COMMIT = re.compile(r"^commit ([0-9a-f]{40,64})\n([^\n\0]*)\0(.*)$", re.MULTILINE)
_LIST_REFS = "git show-ref --head || test $? = 1"
# Its arguments: the old HEAD or "", and the new one. The files are in place, so only the index follows.
_FAST_FORWARD = """
set -e
branch=$(git symbolic-ref -q --short HEAD || echo HEAD)
head=$(git rev-parse -q --verify HEAD || :)
if test -n "$head" && git merge-base --is-ancestor "$2" "$head"; then
  # It has them already, unless the other box went back.
  test -z "$1" || git merge-base --is-ancestor "$1" "$2"
  echo "$branch"
  exit
fi
test -z "$1" || git merge-base --is-ancestor "$1" "$head"
test -z "$head" || git merge-base --is-ancestor "$head" "$2"
for state in MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD BISECT_LOG rebase-merge rebase-apply; do
  test ! -e "$(git rev-parse --git-path $state)"
done
from=${head:-$(git hash-object -t tree /dev/null)}
git read-tree -m -i "$from" "$2"
git update-ref -m "sandlot: fast-forward" HEAD "$2" "$head" || { git read-tree -m -i "$2" "$from"; exit 1; }
echo "$branch"
"""
_ADD_BRANCH = 'test "$(git rev-parse -q --verify "refs/heads/$1")" = "$2" || git branch -- "$1" "$2"'


class History(NamedTuple):
    """The commits that a box has added to one repository."""

    folder: bytes
    """The repository's top, relative to the diff's folder: "", or ending in "/"."""
    old_head: bytes
    """Empty if there was no commit."""
    tips: Mapping[bytes, bytes]
    """The commit of "HEAD" and of each branch, if it has moved."""
    log: list[Commit]
    objects: Version
    """A git pack."""


def is_repository(path: bytes) -> bool:
    return path == b".git" or path.endswith(b"/.git")


def in_repository(path: bytes) -> bool:
    return b"/.git/" in b"/" + path + b"/"


def collect(
    box: TransferChannel,
    earlier: TransferChannel,
    root: bytes,
    repositories: list[bytes],
    limits: Limits,
    changed: Callable[[set[bytes]], set[bytes]],
) -> tuple[list[History], dict[bytes, str]]:
    """Fetch the commits that `box` has and `earlier` lacks. Also returns what can't be carried, and why.

    `changed` finds the paths, at and below some, that differ between the two.
    """
    histories, refused, pack = [], {}, ContentPack()
    for path in repositories:
        folder = path.removesuffix(b".git")
        place = posixpath.join(root, folder)
        old, new = _refs(earlier, place), _refs(box, place)
        if old is None or new is None:
            if old is not new:
                what = "deleted or damaged" if new is None else "new"
                refused[path] = f"this repository is {what}, and only its files are applied"
            elif changed({path}):
                refused[path] = "it has changed, but the box has no git that can read it"
            continue
        for setting in changed({path + b"/config", path + b"/hooks"}):
            refused[setting] = "a repository's config and hooks are not applied"
        moved = {name: commit for name, commit in new.items() if old.get(name) != commit}
        tips = {name: commit for name, commit in moved.items() if name == b"HEAD" or name.startswith(_BRANCH)}
        for name in moved.keys() - tips.keys():
            if not name.startswith(b"refs/remotes/"):
                refused[path + b"/" + name] = "only branches are applied, and no tag, stash or other ref"
        for name in old.keys() - new.keys():
            if name.startswith(_BRANCH):
                refused[path + b"/" + name] = "the deletion of a branch is not applied"
        # A branch that only names an old tip has no work on it.
        tips = {
            name: commit for name, commit in tips.items() if name == b"HEAD" or commit not in old.values()
        }
        if not tips:
            continue
        try:
            histories.append(_history(box, place, folder, old, tips, pack, limits))
        except CommandError as error:
            refused[path] = f"git could not read its new commits: {error}"
    return histories, refused


def send_objects(box: TransferChannel, root: bytes, history: History) -> None:
    """Add the objects to another box's repository. Git checks them, and that it has all that they need."""
    # A pack of no objects is a header and a checksum.
    if history.objects.size > _EMPTY_PACK:
        _git(
            box,
            posixpath.join(root, history.folder),
            "git index-pack --strict --stdin",
            history.objects.chunks(),
        )


def update_branches(box: TransferChannel, root: bytes, history: History) -> list[str]:
    """Fast-forward the current branch if possible, and make branches for the rest. Returns their names."""
    place, tips, names = posixpath.join(root, history.folder), dict(history.tips), []
    if head := tips.get(b"HEAD"):
        tips = {name: commit for name, commit in tips.items() if commit != head}
        try:
            arguments = history.old_head.decode(), head.decode()
            names.append(
                _git(box, place, _FAST_FORWARD, (), *arguments).decode(errors="replace").strip()[:200]
            )
        except CommandError:
            tips[b"HEAD"] = head
    for name, commit in tips.items():
        ending = "" if name == b"HEAD" else "-" + name.removeprefix(_BRANCH).decode(errors="replace")
        names.append(f"fork/{commit[:8].decode()}{ending}")
        _git(box, place, _ADD_BRANCH, (), names[-1], commit.decode())
    return names


def _history(
    box: TransferChannel,
    place: bytes,
    folder: bytes,
    old: Mapping[bytes, bytes],
    tips: Mapping[bytes, bytes],
    pack: ContentPack,
    limits: Limits,
) -> History:
    # The box may have pruned some of the old commits since.
    check = "git cat-file --batch-check='%(objectname)'"
    known = _git(box, place, check, [b"".join(commit + b"\n" for commit in set(old.values()))]).splitlines()
    revisions = [*tips.values(), *(b"^" + commit for commit in set(known) & set(old.values()))]
    stdin = [b"\n".join(revisions) + b"\n"]
    listed = _COMMIT.findall(_git(box, place, _LIST_COMMITS, stdin).decode(errors="replace"))
    log = [Commit(commit, subject[:200], author[:200]) for commit, subject, author in listed]
    offset = pack.end
    for chunk in box.stream_command(_script("git pack-objects -q --revs --stdout"), place, GIT_ENV, stdin):
        pack.add(chunk)
        limits.check_size(pack.end)
    objects = Version(0, pack.end - offset, pack=pack, offset=offset)
    return History(folder, old.get(b"HEAD", b""), tips, log, objects)


def _refs(box: TransferChannel, place: bytes) -> dict[bytes, bytes] | None:
    """Each ref's object. None if there is no repository there, or no git."""
    try:
        lines = _git(box, place, _LIST_REFS).splitlines()
    except CommandError:
        return None
    refs = {}
    for line in lines:
        if not (match := _REF.fullmatch(line)):
            raise protocol_error(f"{line!r:.60} for a git ref")
        refs[match[2]] = match[1]
    return refs


def _script(script: str, *arguments: str) -> list[str]:
    return ["sh", "-c", _START + script, "sh", *arguments]


def _git(
    box: TransferChannel, place: bytes, script: str, stdin: Iterable[bytes] = (), *arguments: str
) -> bytes:
    output = bytearray()
    for chunk in box.stream_command(_script(script, *arguments), place, GIT_ENV, stdin):
        output += chunk
        if len(output) > _MAX_LISTING:
            raise TooLarge("A repository in the box has too many refs or new commits to list. Delete some.")
    return bytes(output)
