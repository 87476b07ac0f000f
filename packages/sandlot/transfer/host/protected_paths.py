"""The paths that a transfer never writes on the host, and those that it writes only if they are named."""

import os
import re
from collections.abc import Callable, Mapping

import platformdirs

from ...guest import sync_wire as wire
from ...state.home import state_home
from ..git.hooks import paths_git_runs, submodules, with_links
from ..git.repository import Repository, find_repository
from .spelling import folded
from .tree import HostTree

SPECIAL = "it is a device, a socket or a FIFO"

_AUTORUN_NAMES = frozenset(
    {
        *(".envrc", ".direnv", ".mcp.json", ".claude", ".codex", ".cursor", ".gemini", ".deepagents"),
        *(".vscode", ".idea", ".devcontainer", ".husky", ".githooks", ".pre-commit-config.yaml"),
        *(".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile", ".gitconfig", ".ssh"),
        *(
            f"{dot}lefthook{local}{ending}"
            for dot in ("", ".")
            for local in ("", "-local")
            for ending in (".yml", ".yaml", ".toml", ".json")
        ),
        *(".lefthook", ".lefthook-local"),
    }
)
_MAX_SYMLINKS = 40


def _spellings(path: bytes) -> list[str]:
    """Each name as the most forgiving file system would read it."""
    text = folded(path).decode("utf-8", "replace")
    return [name.partition(":")[0].rstrip(". ") for name in text.split("/")]


def in_git(path: bytes) -> bool:
    return not {".git", "git~1"}.isdisjoint(_spellings(path))


class AutorunPaths:
    """Finds the paths in a folder on the host that tools run automatically.

    Those are well-known names, what the host's symlinks of such names lead to, and what the config of each
    repository there makes git run. It reads the host as it is asked, so make one for each operation.
    """

    def __init__(self, root: bytes) -> None:
        self._root = os.path.realpath(root)
        self._entered: set[bytes] = set()
        self._repositories: set[Repository | None] = set()
        self._paths: set[tuple[str, ...]] = set()
        self._above: set[tuple[str, ...]] = set()

    def flagged_prefix(self, path: bytes, *, folder: bool = False) -> bytes | None:
        """The start of `path` that must be named for it to be written. None if it is not flagged."""
        self._enter(path.rpartition(b"/")[0])
        names = tuple(_spellings(path))
        # A symlink in the place of a folder above the hooks would redirect them. And a `HEAD` can make its
        # folder a bare repository, whose config git obeys as soon as a shell's prompt asks it there.
        if not folder and (names in self._above or names[-1] == "head"):
            return path
        for end in range(len(names), 0, -1):
            if names[end - 1] in _AUTORUN_NAMES or names[:end] in self._paths:
                return b"/".join(path.split(b"/")[:end])
        return None

    def withholds(self, path: bytes, named: set[bytes], *, folder: bool = False) -> bool:
        """Whether `path` is flagged and not named. Naming a folder further up does not count."""
        part = self.flagged_prefix(path, folder=folder)
        return part is not None and not any(
            name in named and len(name) >= len(part) for name in (path, *wire.parents(path))
        )

    def _enter(self, folder: bytes) -> None:
        """Add the paths found in a folder and in each above it."""
        if folder in self._entered:
            return
        self._entered.add(folder)
        place = os.path.join(self._root, folder) if folder else self._root
        if folder:
            self._enter(folder.rpartition(b"/")[0])
        else:
            self._read_enclosing()
        try:
            names = os.listdir(place)
        except OSError:
            return
        if b".git" in names:
            self._read(find_repository(place))
        if b"HEAD" in names and not {b"objects", b"commondir"}.isdisjoint(names):
            self._add(place)
        for name in names:
            if _spellings(name)[0] in _AUTORUN_NAMES:
                path = os.path.join(place, name)
                for target in with_links(path) - {path}:
                    self._add(target)
            elif not folder and os.path.lexists(os.path.join(place, name, b".git")):
                # Its hooks may lie beside it, where no path leads through it.
                self._read(find_repository(os.path.join(place, name)))

    def _read_enclosing(self) -> None:
        repository = find_repository(self._root)
        self._read(repository)
        while repository and repository.top != os.path.dirname(repository.top):
            repository = find_repository(os.path.dirname(repository.top))
            if repository:
                self._read(repository)

    def _read(self, repository: Repository | None) -> None:
        if repository in self._repositories:
            return
        self._repositories.add(repository)
        for path in paths_git_runs(repository):
            self._add(path)
        for inner in submodules(repository) if repository else ():
            self._read(inner)

    def _add(self, path: bytes) -> None:
        root, names = _spellings(self._root.rstrip(b"/")), _spellings(path)
        if names[: len(root)] == root and len(names) > len(root):
            inner = tuple(names[len(root) :])
            self._paths.add(inner)
            self._above |= {inner[:end] for end in range(1, len(inner))}


def own_folders() -> list[bytes]:
    folders = state_home(), platformdirs.user_data_path("sandlot"), platformdirs.user_config_path("sandlot")
    return [os.path.realpath(os.fsencode(folder)) for folder in folders]


class ProtectedPaths:
    """Refuses paths in `.git` or sandlot's own folders, and symlinks that lead there or outside."""

    def __init__(self, tree: HostTree, *, allow_git: bool = False) -> None:
        """With `allow_git`, a `.git` inside the tree may be written, but still none that the tree is in."""
        self._tree = tree
        self._allow_git = allow_git
        self._own = tuple(folded(folder) + b"/" for folder in own_folders())

    def refusal(self, path: bytes) -> str | None:
        whole = os.path.join(self._tree.root, path)
        if in_git(self._tree.root if self._allow_git else whole):
            return "it has a .git component"
        if (folded(whole) + b"/").startswith(self._own):
            return "it is sandlot's own state or config"
        if len(whole) >= wire.MAX_PATH:
            return "its path is too long"
        return None

    def refused_symlinks(self, links: Mapping[bytes, bytes], check: Callable[[], None]) -> dict[bytes, str]:
        """Which of these new symlinks are refused, and why."""
        new = dict(links)
        bad: dict[bytes, str] = {}
        while True:
            found = {}
            # The disk may take other spellings for these symlinks' names, or it may not. Both must be safe.
            by_key = {folded(path): target for path, target in new.items()}
            for path in new:
                check()
                if why := self._symlink_refusal(path, new, {}) or self._symlink_refusal(path, new, by_key):
                    found[path] = why
            bad |= found
            # What a refused symlink would have replaced stays, and others may lead through that.
            if not any(self._link_at(path) for path in found):
                return bad
            new = {path: target for path, target in new.items() if path not in found}

    def _symlink_refusal(
        self, path: bytes, new: Mapping[bytes, bytes], by_key: Mapping[bytes, bytes]
    ) -> str | None:
        """Follow a symlink as the kernel will, through those that are `new` and those that are there."""
        target = new[path]
        if not target or b"\0" in target:
            return "it is a symlink to no valid path"
        if any(own.startswith(folded(os.path.join(self._tree.root, path)) + b"/") for own in self._own):
            return "it is a symlink that would redirect sandlot's own state or config"
        leaves = "it is a symlink that points outside the folder"
        # Where `a/..` leads depends on what `a` is, and a later transfer could change that.
        if re.search(rb"(?:\A|/)(?!\.\.?/)[^/]+/+(?:\./+)*\.\.(?:/|\Z)", target):
            return f"{leaves}, or could later"
        *place, name = path.split(b"/")
        remaining, hops = [name], 0
        while remaining and hops <= _MAX_SYMLINKS:
            name = remaining.pop()
            if name == b"..":
                if not place:
                    return leaves
                place.pop()
            elif name not in (b"", b"."):
                here = b"/".join([*place, name])
                if why := self.refusal(here):
                    return f"it is a symlink to a path that is refused: {why}"
                next_target = new.get(here) or by_key.get(folded(here)) or self._link_at(here)
                if next_target is None:
                    place.append(name)
                elif next_target.startswith(b"/"):
                    return leaves
                else:
                    remaining += reversed(next_target.split(b"/"))
                    hops += 1
        return None

    def _link_at(self, path: bytes) -> bytes | None:
        try:
            return self._tree.read_link(path)
        except OSError:
            return None
