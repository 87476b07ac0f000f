"""What a search skips: `.git`, and what the ignore files that ripgrep reads leave out."""

from __future__ import annotations

from .link import RequestRefused
from .sync_ignore import Rules, lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Callable
    from typing import BinaryIO

# The name that shows that a folder may have one, the kind of its rules, and the rest of its path.
_GIT_FILES = ((".git", b"info/exclude", "/info/exclude"), (".gitignore", b".gitignore", ""))
_SEARCH_FILES = ((".ignore", b".ignore", ""), (".rgignore", b".rgignore", ""))
_MAX_FILE = 1 << 20


class FolderRules:
    """The ignore rules in one folder, whose real `path` ends in "/". Its own count after `read`."""

    def __init__(self, open_file: Callable[[str], BinaryIO], path: str, rules: Rules | None = None) -> None:
        self.path = path
        self._open = open_file
        self._key = _bytes(path[1:])
        self._rules = rules or Rules()

    def read(self, entries: list[os.DirEntry[str]], *, named: bool = False) -> None:
        """Add the ignore files among the folder's entries. `named` is for one that was asked for."""
        names = {entry.name for entry in entries}
        if ".git" in names:
            # Git's rules end where another repository begins.
            kinds = [kind for _, kind, _ in _SEARCH_FILES]
            self._rules = Rules(source for source in self._rules.sources if source[0] in kinds)
        for name, kind, rest in _GIT_FILES + _SEARCH_FILES:
            if name in names:
                self._rules.add(kind, self._key, b"", self._patterns(name + rest))
        # No name has a NUL, so only a rule such as a virtual environment's `*` matches it.
        if named and self.ignores("\0", is_dir=False):
            visible = (entry for entry in entries if not entry.name.startswith("."))
            if all(self.ignores(entry.name, is_dir=entry.is_dir(follow_symlinks=False)) for entry in visible):
                self._rules = Rules()

    def ignores(self, name: str, *, is_dir: bool) -> bool:
        return name == ".git" or self._rules.decide(self._key, _bytes(name + "/" * is_dir), None) is False

    def below(self, name: str) -> FolderRules:
        """A subfolder's rules. An ignored one starts afresh: a package's `dist` is not the project's."""
        rules = None if self.ignores(name, is_dir=True) else self._rules
        return FolderRules(self._open, f"{self.path}{name}/", rules)

    def _patterns(self, name: str) -> list[bytes]:
        try:
            with self._open(self.path + name) as file:
                content = file.read(_MAX_FILE + 1)
        except (OSError, RequestRefused):
            return []
        return lines(content) if len(content) <= _MAX_FILE else []


def _bytes(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")
