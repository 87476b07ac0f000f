"""Reading the host's git index, and writing one for the box.

The host's file is not copied: its extensions name untracked files, host paths and unreachable objects,
and its file times mean nothing in the box. The format is in `man gitformat-index`.
"""

import hashlib
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

from ...base.errors import Unsupported
from .repository import Git

ASSUME_UNCHANGED, INTENT_TO_ADD, SKIP_WORKTREE = 1 << 15, 1 << 29, 1 << 30
_EXTENDED = 1 << 14
_LONGEST_NAME = 0xFFF
# No other listing has all three flags, or the times at which git last saw each file.
_LISTED = re.compile(
    rb"(\d{6}) (\w+) (\d)\t([^\0]+)\0  ctime.*\n  mtime: (\d+):(\d+)\n.*\n.*\n  size: (\d+)\tflags: (\w+)\n"
)


class IndexEntry(NamedTuple):
    """One staged version of a path. A conflicted path has several, in stages 1 to 3."""

    path: bytes
    stage: int
    mode: int
    oid: bytes
    flags: int = 0
    mtime: int = 0
    size: int = 0


def read_index(git: Git) -> list[IndexEntry]:
    listing = git.run("ls-files", "--stage", "--debug", "-z")
    entries = []
    for match in _LISTED.finditer(listing):
        mode, oid, stage, path, seconds, nanoseconds, size, flags = match.groups()
        kept = int(flags, 16) & (ASSUME_UNCHANGED | INTENT_TO_ADD | SKIP_WORKTREE)
        mtime = int(seconds) * 10**9 + int(nanoseconds)
        entries.append(IndexEntry(path, int(stage), int(mode, 8), oid, kept, mtime, int(size)))
    if len(entries) != listing.count(b"\0"):
        raise Unsupported("This version of git lists its index in an unknown form. Leave out git=True.")
    return entries


def read_tree(git: Git, commit: bytes) -> list[IndexEntry]:
    """The entries that a fresh checkout of a commit has."""
    entries = []
    for line in git.run("ls-tree", "-r", "-z", commit).split(b"\0")[:-1]:
        facts, _, path = line.partition(b"\t")
        mode, _, oid = facts.split()
        entries.append(IndexEntry(path, 0, int(mode, 8), oid))
    return entries


def index_file(entries: Iterable[IndexEntry], algorithm: bytes) -> bytes:
    """An index without times or sizes, so that git compares each file's content once."""
    records, version = [], 2
    for entry in sorted(entries):
        flags = entry.flags & ASSUME_UNCHANGED | entry.stage << 12 | min(len(entry.path), _LONGEST_NAME)
        record = struct.pack(">24xI12x", entry.mode) + bytes.fromhex(entry.oid.decode())
        if extended := entry.flags >> 16:
            record += struct.pack(">HH", flags | _EXTENDED, extended)
            version = 3
        else:
            record += struct.pack(">H", flags)
        record += entry.path
        records.append(record + bytes(8 - len(record) % 8))
    body = struct.pack(">4sII", b"DIRC", version, len(records)) + b"".join(records)
    return body + hashlib.new(algorithm.decode(), body, usedforsecurity=False).digest()
