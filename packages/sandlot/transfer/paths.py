"""Relative paths, as bytes: how they nest, and how reports and messages show them."""

import os
from collections.abc import Collection, Iterable, Mapping

from ..guest import sync_wire as wire

_MAX_QUOTED = 5


def relative(path: bytes, root: bytes) -> bytes | None:
    """The way down from `root` to `path`, if it lies below."""
    if root == b".":
        return None if path == b"." or path.startswith(b"/") else path
    prefix = root.rstrip(b"/") + b"/"
    return path[len(prefix) :] or None if path.startswith(prefix) else None


def within(path: bytes, folders: set[bytes]) -> bool:
    return bool(folders) and (path in folders or not folders.isdisjoint(wire.parents(path)))


def all_parents(paths: Iterable[bytes]) -> set[bytes]:
    """Every folder above any of `paths`."""
    return {parent for path in paths for parent in wire.parents(path)}


def sorted_names(paths: Iterable[bytes]) -> list[str]:
    return sorted(map(os.fsdecode, paths))


def sorted_reasons(why: Mapping[bytes, str]) -> dict[str, str]:
    return dict(sorted((os.fsdecode(path), reason) for path, reason in why.items()))


def quoted(paths: Collection[str] | Collection[bytes]) -> str:
    """A few paths for a message. They are quoted, so that a name can't send escapes to a terminal."""
    ordered = sorted(os.fsdecode(path) for path in paths)
    more = f" and {len(ordered) - _MAX_QUOTED} more" if len(ordered) > _MAX_QUOTED else ""
    return ", ".join(f"{path!r:.200}" for path in ordered[:_MAX_QUOTED]) + more
