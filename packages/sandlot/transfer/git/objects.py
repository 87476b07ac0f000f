"""Choosing the object files that go to the box: those that hold nothing unreachable, or new packs."""

import hashlib
import os
from collections.abc import Container, Iterable

from .repository import Git, is_file, read_file


def reachable(git: Git, tips: Iterable[bytes], *, partial: bool) -> tuple[set[bytes], int]:
    """The objects that the tips lead to, and how many more a partial clone has yet to fetch."""
    missing = ["--missing=print"] if partial else []
    given = b"".join(tip + b"\n" for tip in tips)
    listed = git.run("rev-list", "--objects", "--no-object-names", *missing, "--stdin", stdin=given).split()
    found = {oid for oid in listed if not oid.startswith(b"?")}
    return found, len(listed) - len(found)


def object_files(git: Git, store: bytes, wanted: set[bytes], present: Container[bytes]) -> dict[bytes, bytes]:
    """Files on the host that hold exactly the `wanted` objects of `store`, by their names in a store.

    New packs are written in `git`'s own store. A name stands for its content, and those that are `present`
    are left out, so that a later push sends, and packs, only what is new.
    """
    files: dict[bytes, bytes] = {}
    left = set(wanted)
    stores = _with_alternates(store)
    for pack in (pack for each in stores for pack in _packs(each)):
        listing = git.run("show-index", stdin=read_file(os.path.realpath(pack + b".idx")))
        held = {line.split()[1] for line in listing.splitlines()}
        if held.isdisjoint(left):
            continue
        left -= held
        name = os.path.basename(pack)
        whole = held <= wanted and is_file(pack + b".pack") and is_file(pack + b".idx")
        if not whole:
            given = b"\n".join(sorted(held & wanted)) + b"\n"
            name = b"pack-" + hashlib.sha256(given).hexdigest().encode()
        names = {ending: b"pack/" + name + ending for ending in (b".pack", b".idx")}
        if not all(each in present for each in names.values()):
            place = pack if whole else _repack(git, given)
            files |= {each: place + ending for ending, each in names.items()}
    for oid in left:
        name = oid[:2] + b"/" + oid[2:]
        paths = (os.path.join(each, name) for each in stores)
        if name not in present and (path := next(filter(is_file, paths), None)):
            files[name] = path
    return files


def _repack(git: Git, oids: bytes) -> bytes:
    """Pack objects, reusing deltas but seeking no new ones. Returns the pack's path without a suffix."""
    assert git.repository is not None
    base = os.path.join(git.repository.own, b"sent")
    return base + b"-" + git.run("pack-objects", "-q", "--window=0", base, stdin=oids).strip()


def _packs(store: bytes) -> list[bytes]:
    folder = os.path.join(store, b"pack")
    names = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    stems = (name[:-4] for name in sorted(names) if name.endswith(b".idx"))
    return [os.path.join(folder, stem) for stem in stems if stem + b".pack" in names]


def _with_alternates(store: bytes) -> list[bytes]:
    stores = [os.path.realpath(store)]
    for each in stores:
        for line in read_file(os.path.join(each, b"info/alternates")).splitlines():
            other = os.path.realpath(os.path.join(each, line))
            if os.path.isdir(other) and other not in stores:
                stores.append(other)
    return stores
