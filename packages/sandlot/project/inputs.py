"""What a setup's result depends on in one pushed or mounted folder, and whether that has changed since.

It depends on the files that it opened or changed, on every manifest and lock file, and on the names in the
folders that it listed. A search for a missing file leaves no trace, so a new file counts too if the setup's
files name it, or if it lies beside source that the setup read. All of this blocks.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypedDict

from ..guest import sync_wire as wire
from .manifests import is_document, is_lock_file, is_manifest
from .trees import MountedTree, Tree, in_git, kind_of

_WORD = re.compile(r"[\w.+-]+")
_MAX_SCRIPT = 256 << 10
_UNSTABLE = "it changed during the setup"


@dataclass
class Usage:
    """What a setup did in one folder of the box."""

    known: bool = True
    """False if it could not be watched, so that it may have read anything."""
    read: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    """Paths that it made, or whose owner or mode it set."""
    changed: set[str] = field(default_factory=set)
    """Pushed paths that are no longer as they were pushed."""


class Inputs(TypedDict):
    """The dependencies in one tree, as they are stored."""

    files: dict[str, list[str]]
    """The stamp and digest of each file that matters."""
    folders: list[str] | None
    """The folders whose names are in `paths`. None means all."""
    paths: list[str]
    sensitive: list[str]
    """The folders in which any new or missing name matters."""
    live: list[str]
    """Those whose Python modules a package manager left in place, so that a new one does not matter."""
    written: list[str]
    changed: list[str]
    scripts: list[str]
    """The files in which other files may be named."""
    history: str | None
    stable: bool


def record(tree: Tree, usage: Usage, command: str, started: int, history: str) -> Inputs:
    """Note what a setup depended on. `history`, and a pushed tree's stamps, are from before it `started`."""
    mounted = isinstance(tree, MountedTree)
    used = usage.read | usage.changed
    folders = sorted({"", *usage.listed, *_parents(used | usage.listed)}) if mounted and usage.known else None
    stamps = tree.stamps(folders)
    files = {path for path, stamp in stamps.items() if kind_of(stamp) != wire.FOLDER}
    if usage.known and not tree.is_file:
        read, listed = files & used, set(usage.listed)
    else:
        read, listed = files, {"", *stamps.keys() - files}
    named = _words(command)
    source = {path for path in read if not _is_metadata(path, named)}
    if usage.known and _only_installed(read, source, files):
        sensitive = set()
    else:
        sensitive = listed | set(map(posixpath.dirname, source))
    unread = (path for path in files - read if stamps[path].split()[1] != "0")
    live = _with_modules(unread)
    # A package whose modules were all read has been copied, and so would a new one be.
    if mounted or not any(map(is_manifest, read)) or _with_modules(source) - live:
        live = set()
    wanted, copied = set(read), sensitive - live
    for path in files:
        # Following a symlink opens only its target, and tar does not open an empty file.
        is_empty = stamps[path].split()[1] == "0" and posixpath.dirname(path) in copied
        is_named = posixpath.basename(path) in named and path in command
        if is_empty or is_named or kind_of(stamps[path]) == wire.LINK or (is_manifest(path) and not mounted):
            wanted.add(path)
    versions = {}
    for path in wanted:
        # Reading all of a large mount would take too long.
        digest = tree.digest(path) if usage.known or not mounted else stamps[path]
        is_new = mounted and _changed_at(stamps[path]) > started
        stable = tree.stamp(path) == stamps[path] and not is_new
        versions[path] = [stamps[path], digest] if stable else ["", _UNSTABLE]
    used_git = not usage.known or any(map(in_git, used))
    return Inputs(
        files=versions,
        folders=folders,
        paths=sorted(stamps),
        sensitive=sorted(sensitive),
        live=sorted(live & sensitive),
        written=sorted(usage.written | _parents(usage.written)),
        changed=sorted(usage.changed),
        scripts=sorted(path for path in read if not (is_lock_file(path) or is_document(path))),
        history=history if used_git else None,
        stable=not (mounted and any(_changed_at(tree.stamp(each)) > started for each in sensitive)),
    )


def find_change(tree: Tree, inputs: Inputs, command: str) -> str | None:
    """Say what makes the setup out of date, as a clause. None if nothing does."""
    if not inputs["stable"]:
        return f"{tree.folder!r} changed during the last setup"
    stamps = tree.stamps(inputs["folders"])
    for path, (stamp, digest) in sorted(inputs["files"].items()):
        if path not in stamps:
            return f"{path!r} is gone"
        if stamps[path] != stamp and tree.digest(path) != digest:
            return f"{path!r} has changed"
    if name := _differing_name(tree, inputs, stamps, command):
        return f"{name!r} is {'new' if name in stamps else 'gone'}"
    if inputs["history"] is not None and inputs["history"] != tree.history():
        return "the git history has changed"
    return None


def _differing_name(tree: Tree, inputs: Inputs, stamps: dict[str, str], command: str) -> str | None:
    """The first path that has come or gone, and that could have made a difference to the setup."""
    known = set(inputs["paths"])
    differing = stamps.keys() ^ known
    if not differing:
        return None
    sensitive, live, written = set(inputs["sensitive"]), set(inputs["live"]), set(inputs["written"])
    changed = set(inputs["changed"])
    named = _words(command).union(*(_words(_text(tree, path)) for path in inputs["scripts"]))
    for path in sorted(differing):
        folder = max(_parents([path]) & known, key=len, default="")
        is_module = path.endswith(".py") or (path in stamps and kind_of(stamps[path]) == wire.FOLDER)
        if folder in changed or (folder in sensitive and not (is_module and folder in live)):
            return path
        if path in written or posixpath.basename(path) in named or is_manifest(path):
            return path
    return None


def left_as_set_up(inputs: Inputs) -> list[str]:
    """The pushed paths that keep the setup's version: those it changed, unless the host has a newer one."""
    return [path for path in inputs["changed"] if _UNSTABLE not in inputs["files"].get(path, ())]


def _is_metadata(path: str, named: Collection[str]) -> bool:
    """Whether a file says how to build, and is not itself built."""
    name = posixpath.basename(path)
    is_script = name in named or name.endswith((".sh", ".bash", ".mk")) or name.lower().endswith("makefile")
    return is_script or is_manifest(path) or is_document(path)


def _only_installed(read: set[str], source: set[str], files: set[str]) -> bool:
    """Whether a package manager ran and left the source where it is, as `pip install -e .` and `npm ci` do.

    They list folders without depending on what is in them. One module may be read, for its version.
    """
    if not any(map(is_manifest, read)) or len(source) > 1:
        return False
    modules = _with_modules(files - read)
    return all(path.endswith(".py") and posixpath.dirname(path) in modules for path in source)


def _with_modules(paths: Iterable[str]) -> set[str]:
    """The folders in which some of these paths are Python modules."""
    return {posixpath.dirname(path) for path in paths if path.endswith(".py")}


def _parents(paths: Iterable[str]) -> set[str]:
    def above(path: str) -> Iterator[str]:
        while path := path.rpartition("/")[0]:
            yield path

    return {parent for path in paths for parent in above(path)}


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text))


def _text(tree: Tree, path: str) -> str:
    return tree.start_of(path, _MAX_SCRIPT).decode(errors="replace")


def _changed_at(stamp: str) -> int:
    return int(stamp.split()[3]) if stamp else 0
