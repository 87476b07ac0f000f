"""Hints for a model that writes a file under one path, and then uses another in a shell command.

deepagents puts a slash before every relative path. That is undone for a name that `/` doesn't have,
but `tmp/a.py` arrives as `/tmp/a.py`, which is a real place.
"""

import re

_MAX_FILES = 200
_NOT_FOUND = re.compile(r"no such file|not found|cannot find|can't open", re.IGNORECASE)

_ACTS_ON_A_SYMLINK = re.compile(r"\b(?:rm|mv|cp|find|tar|zip|du|sed -\w*i|perl -\w*i)\b[^;&|\n]*")


class PathHints:
    """Remembers where recent files were really written, and words the hints."""

    def __init__(self, workdir: str, *, symlinks: bool) -> None:
        self._symlinks = symlinks
        self._workdir = workdir
        self._files: dict[str, str] = {}

    def record_write(self, asked: str, actual: str) -> None:
        if actual.startswith(self._workdir + "/"):
            spellings = [asked] if asked.startswith("/") and asked != actual else []
        else:
            spellings = [asked.lstrip("/"), *([asked] if asked != actual else [])]
        # Replaced rather than changed, because tools run in several threads at once.
        self._files = dict([*self._files.items(), *((name, actual) for name in spellings)][-_MAX_FILES:])

    def about_symlinks(self, command: str) -> list[str]:
        if not self._symlinks:
            return []
        command = "\n".join(_ACTS_ON_A_SYMLINK.findall(command))
        moved = [name for name, actual in self._files.items() if actual == self._workdir + name]
        return [
            f"/{top} is only a symlink to {self._workdir}/{top}, and this may have acted on the symlink. "
            "Use the full path."
            for top in sorted({name.split("/")[1] for name in moved})
            if re.search(rf"(?<![\w/.-])/{re.escape(top)}(?![\w/.-])", command)
        ]

    def after_failure(self, command: str, output: str) -> list[str]:
        if not _NOT_FOUND.search(output):
            return []
        return [
            f"The file that you wrote as {name} is at {actual}. Commands start in {self._workdir}."
            for name, actual in self._files.items()
            if name in output and re.search(rf"(?<![\w/.-])(\./)?{re.escape(name)}(?![\w/.-])", command)
        ]
