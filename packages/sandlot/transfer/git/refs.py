"""A repository's refs, and the state of a merge, rebase or the like, as the box is to have them."""

import os
import re
from dataclasses import dataclass, field

from .repository import Git, is_file, lines_of, read_file

# What a clone or a fetch can bring, and what an operation in progress needs. Elsewhere tools keep
# snapshots of untracked files, and `filter-branch` keeps the history that it was run to be rid of.
_SENT = [f"refs/{name}" for name in ("heads", "tags", "remotes", "notes", "replace", "bisect", "rewritten")]
_STATE_FILES = re.compile(rb"MERGE_(?:HEAD|MSG|MODE)|SQUASH_MSG|BISECT_(?:START|LOG|NAMES|TERMS)")
_STATE_FOLDERS = (b"rebase-merge", b"rebase-apply", b"sequencer")
STATE = re.compile(rb"MERGE_|SQUASH_MSG|BISECT_|\w+_HEAD|rebase-|sequencer|refs/(?:bisect|rewritten)")
"""Matches the start of each name in `.git` that belongs to an operation in progress."""
_PROSE = re.compile(rb"(?i)(?:msg|message[\w-]*|patch|/\d+)\Z")
_COMMIT_NAME = re.compile(rb"(?m)^(?:[a-z]+ (?:-[cC] )?)?([0-9a-f]{4,64})(?=\s|\Z)")
_CHECKOUT = re.compile(rb"(?m)^\w+ (\w+) .*\tcheckout: moving from \S+ to (\S+)$")


@dataclass
class Refs:
    """Files for the box's `.git`, by their names in it."""

    head: bytes = b""
    """The commit that is checked out, if there is one yet."""
    tips: set[bytes] = field(default_factory=set)
    made: dict[bytes, bytes] = field(default_factory=dict)
    copied: dict[bytes, bytes] = field(default_factory=dict)
    has_stash: bool = False


def read_refs(git: Git) -> Refs:
    """Each ref becomes a file, whether the host has it loose, packed or in a reftable."""
    assert git.repository is not None
    own, refs = git.repository.own, Refs()
    listing = git.run("for-each-ref", "--format=%(objectname) %(refname) %(symref)", *_SENT, "refs/stash")
    for line in listing.splitlines():
        oid, name, target = line.split(b" ")
        if name == b"refs/stash":
            refs.has_stash = True
        else:
            refs.made[name] = (b"ref: " + target if target else oid) + b"\n"
            refs.tips.add(oid)
    refs.copied = _state_files(own)
    refs.has_stash |= os.path.exists(os.path.join(own, b"MERGE_AUTOSTASH"))
    for name in [name for name in refs.copied if name.endswith(b"/autostash")]:
        refs.has_stash = True
        del refs.copied[name]
    heads = [b"HEAD", b"CHERRY_PICK_HEAD", b"REVERT_HEAD", b"BISECT_EXPECTED_REV"]
    if any(name.startswith(b"rebase-") for name in refs.copied):
        # At other times these are left over, and may name a commit that was dropped.
        heads += [b"REBASE_HEAD", b"ORIG_HEAD"]
    found = find_commits(git, heads)
    refs.made |= {name: oid + b"\n" for name, oid in found.items()}
    refs.head = found.get(b"HEAD", b"")
    states = (read_file(path) for name, path in refs.copied.items() if not _PROSE.search(name))
    named = [name for state in states for name in _COMMIT_NAME.findall(state)]
    refs.tips |= {*found.values(), *find_commits(git, named).values()}
    if branch := git.run("symbolic-ref", "-q", "HEAD", allow=1):
        refs.made[b"HEAD"] = b"ref: " + branch
    elif line := _last_checkout(git, own):
        refs.made[b"logs/HEAD"] = line
    return refs


def _last_checkout(git: Git, own: bytes) -> bytes:
    """The one line of the log from which `git status` takes "HEAD detached at v1", without its author."""
    moves = _CHECKOUT.findall(read_file(os.path.join(own, b"logs/HEAD")))
    if not moves:
        return b""
    oid, target = moves[-1]
    # The log may not name a commit that stays behind.
    if not find_commits(git, [oid]) or git.run("rev-list", "-1", oid, "--not", "HEAD"):
        return b""
    return b"%s %s - <-> 1 +0000\tcheckout: moving from - to %s\n" % (b"0" * len(oid), oid, target)


def _state_files(own: bytes) -> dict[bytes, bytes]:
    names = [name for name in os.listdir(own) if _STATE_FILES.fullmatch(name)]
    for folder in _STATE_FOLDERS:
        path = os.path.join(own, folder)
        if os.path.isdir(path) and not os.path.islink(path):
            names += [folder + b"/" + name for name in os.listdir(path)]
    paths = {name: os.path.join(own, name) for name in names}
    return {name: path for name, path in paths.items() if is_file(path)}


def find_commits(git: Git, names: list[bytes]) -> dict[bytes, bytes]:
    """The full ids of those names that stand for a commit."""
    if not names:
        return {}
    answers = git.run("cat-file", "--batch-check", stdin=lines_of(names)).splitlines()
    pairs = zip(names, (answer.split() for answer in answers), strict=True)
    return {name: answer[0] for name, answer in pairs if answer[1] == b"commit"}
