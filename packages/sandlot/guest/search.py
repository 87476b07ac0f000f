"""glob and grep. They run in a worker, so that a slow pattern can be stopped and holds up nothing."""

from __future__ import annotations

import io
import os
import re
import signal
import stat
import sys

from . import text
from .files import Answer, describe, open_regular
from .link import Message, RequestRefused
from .wire import dumps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, BinaryIO

    from .search_ignore import FolderRules

_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
_LINE_SHOWN = 2000
_WHOLE_FILE = 4 << 20
_SKIPPED_NAMED = 20
# The outcome must fit in one frame, even if every character is escaped.
_SKIPPED_LENGTH = 1000
_WIDE = ("utf-16", "utf-32")


class OutOfTime(BaseException):
    """Stops a search whose time is up."""


class FileSearch:
    """One glob, grep or sampling of files, within limits on time and results."""

    def __init__(self, root: str, request: Message, system: Any = os) -> None:
        self._system = system
        self._root = root
        self._request = request
        self._patterns = [re.compile(pattern) for pattern in request.get("patterns", ())]
        self._incomplete: str | None = None
        self._skip = request.get("skip_ignored", False)
        self._skipped: list[str] = []

    def answer(self) -> Answer:
        found: list[bytes] = []
        room, wanted = self._request["most"], self._request["limit"]
        operations = {"glob": self.glob, "grep": self.grep, "sample": self.samples}
        try:
            self.set_alarm(self._request["seconds"])
            for result in operations[self._request["op"]]():
                item = dumps(result)
                room -= len(item) + 1
                # A bare path or a sample is no result yet.
                wanted -= not isinstance(result, str)
                if wanted < 0 or room < 0:
                    self._incomplete = "limit"
                    break
                found.append(item)
            self.set_alarm(0)
        except OutOfTime:
            self._incomplete = "time"
        skipped = [path[:_SKIPPED_LENGTH] for path in _most_telling(self._skipped)]
        return {"incomplete": self._incomplete, "skipped": skipped}, b"[" + b",".join(found) + b"]"

    def set_alarm(self, seconds: float) -> None:
        def out_of_time(*_: object) -> None:
            raise OutOfTime

        if sys.platform != "win32":
            signal.signal(signal.SIGALRM, out_of_time)
            signal.setitimer(signal.ITIMER_REAL, seconds)

    def open(self, path: str) -> io.BufferedReader:
        return open_regular(path)

    def name_matches(self, pattern: re.Pattern[str], name: str) -> bool:
        return pattern.match(name) is not None

    def skips(self, rules: FolderRules, name: str, *, is_dir: bool) -> bool:
        return not self._is_named(name) and rules.ignores(name, is_dir=is_dir)

    def matching_lines(
        self, pattern: str, lines: Iterator[tuple[int, str]]
    ) -> Iterator[tuple[int, str, int]]:
        """The numbered lines that match, and where."""
        search = re.compile(pattern).search
        return ((number, line, match.start()) for number, line in lines if (match := search(line)))

    def glob(self) -> Iterator[object]:
        for entry in self._walk():
            try:
                yield describe(entry.path, self._system)
            except OSError:
                continue

    def grep(self) -> Iterator[object]:
        """Yield the matches. For a file that is not UTF-8, yield its path, so that the host asks again."""
        encoding = self._request["encoding"]
        if "files" in self._request:
            files = iter(self._request["files"].items())
        elif stat.S_ISDIR(self._system.stat(self._root).st_mode):
            files = ((entry.path, encoding) for entry in self._walk() if entry.is_file(follow_symlinks=False))
        else:
            if self._wanted(self._system.path.basename(self._root)):
                yield from self._grep_file(self._root, encoding, named=True)
            return
        for path, encoding in files:
            try:
                yield from self._grep_file(path, encoding)
            except (OSError, RequestRefused):
                self._incomplete = "unreadable"

    def samples(self) -> Iterator[object]:
        for path in self._request["files"]:
            try:
                with self.open(path) as file:
                    yield text.sample(file).hex()
            except (OSError, RequestRefused):
                yield ""

    def _grep_file(self, path: str, encoding: str | None, *, named: bool = False) -> Iterator[object]:
        needle = self._request["pattern"]
        literal = not self._request["regex"]
        with self.open(path) as opened:
            may_hold_nul = encoding and (named or encoding.startswith(_WIDE))
            # The first look spares a binary file's reading, but may be shorter than the rule asks.
            if not may_hold_nul and text.is_binary(opened.peek(text.HEAD)):
                return
            data = opened.read(_WHOLE_FILE)
            if not may_hold_nul and text.is_binary(data):
                return
            file: BinaryIO = opened
            if len(data) < _WHOLE_FILE:
                # Most files have no match, and this finds that out without decoding them.
                plain = literal and needle.isascii() and not encoding and not text.is_wide(data)
                if plain and _lacks(data, needle):
                    return
                file = io.BytesIO(data)
            file.seek(0)
            if not encoding and text.sample(file):
                yield path
                return
            if file is not opened and literal and not encoding and _lacks(data, needle):
                return
            file.seek(0)
            reported = 0
            lines = _numbered(file, encoding or "utf-8", max(_LINE_SHOWN, len(needle)))
            for number, line, at in self.matching_lines(re.escape(needle) if literal else needle, lines):
                if reported != number:
                    reported = number
                    begin = max(0, min(at - _LINE_SHOWN // 2, len(line) - _LINE_SHOWN))
                    yield [path, number, line[begin : begin + _LINE_SHOWN]]

    def _wanted(self, relative: str) -> bool:
        subject = relative.rpartition("/")[2] if self._request["by_name"] else relative
        return not self._patterns or any(self.name_matches(pattern, subject) for pattern in self._patterns)

    def _walk(self) -> Iterator[os.DirEntry[str]]:
        """What matches the patterns. Symlinks are followed only where a pattern spells them out."""
        skip = len(self._root.rstrip("/")) + 1
        fixed, by_name = self._request["fixed"], self._request["by_name"]
        start = self._system.path.join(self._root, *fixed)
        self._system.scandir(start).close()
        folders = [(start, len(fixed) + 1, self._rules_from_above(start) if self._skip else None)]
        while folders:
            folder, depth, rules = folders.pop()
            try:
                entries = self._entries(folder)
            except PermissionError:
                self._incomplete = "unreadable"
                continue
            except OSError:
                continue
            if rules:
                rules.read(entries, named=folder == start or self._is_named(folder.rpartition("/")[2]))
            below = []
            for entry in entries:
                is_dir = entry.is_dir(follow_symlinks=False)
                relative = entry.path[skip:]
                wanted = self._wanted(relative) or (is_dir and not by_name and self._wanted(relative + "/"))
                enter = is_dir and depth != self._request["depth"] and entry.path not in _KERNEL_FOLDERS
                if rules and (wanted or enter) and self.skips(rules, entry.name, is_dir=is_dir):
                    # As in ripgrep, `*.log` finds an ignored file, but not in an ignored folder.
                    wanted = wanted and self._request["selective"]
                    if enter or not wanted:
                        self._note_skipped(entry.path + "/" * is_dir)
                    enter = False
                if wanted:
                    yield entry
                if enter:
                    below.append(entry)
            # From `/`, the working folder goes first: the system's files could use up the limit.
            below.sort(key=lambda entry: not (self._request["workdir"] + "/").startswith(entry.path + "/"))
            folders += [(each.path, depth + 1, rules and rules.below(each.name)) for each in reversed(below)]

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with self._system.scandir(folder) as listing:
            return sorted(listing, key=lambda entry: entry.name)

    def _is_named(self, name: str) -> bool:
        return name in self._request["names"]

    def _rules_from_above(self, folder: str) -> FolderRules:
        """The rules that a folder gets from its parents."""
        from .search_ignore import FolderRules

        real, top = self._system.path.realpath(folder).rstrip("/") + "/", "/"
        if self._request["shares_host"]:
            # The folders above the working folder are then the host's, and their rules are not for this box.
            workdir = self._system.path.realpath(self._request["workdir"]).rstrip("/") + "/"
            top = workdir if real.startswith(workdir) else top
        rules = FolderRules(self.open, top)
        for name in real[len(top) :].split("/")[:-1]:
            try:
                rules.read(self._entries(rules.path))
            except OSError:
                pass
            rules = rules.below(name)
        return rules

    def _note_skipped(self, path: str) -> None:
        self._skipped.append(path)
        if len(self._skipped) > 50 * _SKIPPED_NAMED:
            self._skipped = _most_telling(self._skipped)


def _most_telling(skipped: list[str]) -> list[str]:
    """The ones to name: folders before files, one `__pycache__` before the next, shallow ones first."""
    seen: set[str] = set()
    ranked: list[tuple[bool, bool, int, str]] = []
    for path in sorted(skipped, key=lambda path: (path.count("/"), path)):
        name = path.rstrip("/").rpartition("/")[2]
        ranked.append((not path.endswith("/"), name in seen, len(ranked), path))
        seen.add(name)
    return [each[-1] for each in sorted(ranked)[:_SKIPPED_NAMED]]


def _lacks(data: bytes, needle: str) -> bool:
    """Whether UTF-8 `data` certainly lacks `needle`. U+FFFD may match any stray byte."""
    return "\ufffd" not in needle and needle.encode("utf-8", "surrogatepass") not in data


def _numbered(file: BinaryIO, encoding: str, overlap: int) -> Iterator[tuple[int, str]]:
    """Yield numbered lines. A very long one comes in parts that overlap."""
    number, carried = 1, ""
    for chunk in text.lines_of(file, encoding):
        line = carried + chunk.removesuffix("\n")
        yield number, line
        ended = chunk.endswith("\n")
        number += ended
        carried = "" if ended else line[-overlap:]
