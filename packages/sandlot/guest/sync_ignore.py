"""Ignore rules, read as git reads them. The box uses them too, so as not to walk what the host would drop.

They work on bytes, as git's do: there `?` is one byte, and a name need not be UTF-8.
"""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}
_MEMBER = rb"\[:([^\]]*):\]|(\\.|[^\\])(?:-(\\.|[^\\\]]))?"
_TOKEN = re.compile(rb"\*+|\\.|\[[!^]?|.", re.DOTALL)
_NEVER = b"(?!)"
# The kinds of rule files, from the highest precedence to the lowest.
_FILE_KINDS = (
    *(b".rgignore", b".ignore"),  # Only a search reads these.
    *(b".sandlotignore", b".gitignore", b"info/exclude", b"excludesFile", b"caches"),
)


def lines(content: bytes) -> list[bytes]:
    """The patterns in an ignore file."""
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        # What PowerShell's `>` writes. Git would match nothing, and so send what was meant to stay.
        content = content.decode("utf-16", "replace").encode()
    if b"\n" not in content:
        # The same goes for a file whose lines end in CR alone.
        content = content.replace(b"\r", b"\n")
    patterns = []
    for raw in content.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        line = raw.removesuffix(b"\r").partition(b"\0")[0]
        bare = line.rstrip(b" ")
        escaped = (len(bare) - len(bare.rstrip(b"\\"))) % 2
        if bare and not bare.startswith(b"#"):
            patterns.append(line[: len(bare) + escaped])
    return patterns


class Patterns:
    """One list of patterns, in which the last that matches decides."""

    def __init__(self, patterns: Iterable[bytes], *, ignore_case: bool = False) -> None:
        self._groups = 0
        runs: list[tuple[bool, list[bytes], list[bytes]]] = []
        for line in patterns:
            positive = not line.startswith(b"!")
            pattern = line if positive else line[1:]
            if not runs or runs[-1][0] != positive:
                runs.append((positive, [], []))
            ending = b"/" if pattern.endswith(b"/") else b"/?"
            pattern = pattern.removesuffix(b"/")
            anchored = b"/" in pattern
            regex = self._translate(pattern.removeprefix(b"/"), anchored)
            (runs[-1][2] if anchored else runs[-1][1]).append(regex + b"(?<!/)" + ending)
        flags = re.DOTALL | (re.IGNORECASE if ignore_case else 0)
        self._runs = [
            (positive, _any(names, flags), _any(paths, flags)) for positive, names, paths in reversed(runs)
        ]

    def verdict(self, path: bytes, name: bytes) -> bool | None:
        """True if matched, False if matched by a negation. A folder's path and name end in "/"."""
        for positive, names, paths in self._runs:
            if (names and names.fullmatch(name)) or (paths and paths.fullmatch(path)):
                return positive
        return None

    def _translate(self, pattern: bytes, anchored: bool) -> bytes:
        segments: list[list[bytes]] = [[]]
        for token in _tokens(pattern):
            if token == b"/":
                segments.append([])
            else:
                segments[-1].append(token)
        parts = [b""]
        for index, tokens in enumerate(segments):
            last = index == len(segments) - 1
            if anchored and tokens == [b"**"]:
                parts.append(b".+" if last else b"")
            else:
                parts[-1] += self._segment(tokens) + (b"" if last else b"/")
        regex = parts[0] + b"".join(self._atomic(b"(?:[^/]*/)*?" + part) for part in parts[1:-1] if part)
        return regex + (b"(?:.*/)?" + parts[-1] if len(parts) > 1 else b"")

    def _segment(self, tokens: list[bytes]) -> bytes:
        parts = [b""]
        for token in tokens:
            if token in (b"*", b"**"):
                parts.append(b"")
            else:
                parts[-1] += token
        regex = parts[0] + b"".join(self._atomic(b"[^/]*?" + part) for part in parts[1:-1])
        return regex + (b"[^/]*" + parts[-1] if len(parts) > 1 else b"")

    def _atomic(self, regex: bytes) -> bytes:
        """An atomic group. With backtracking, `*a*a*a*b` and `**/a/**/a/**/b` take exponential time."""
        self._groups += 1
        return b"(?=(?P<g%d>%s))(?P=g%d)" % (self._groups, regex, self._groups)


def _any(regexes: list[bytes], flags: int) -> re.Pattern[bytes] | None:
    return re.compile(b"|".join(regexes), flags) if regexes else None


def _tokens(pattern: bytes) -> Iterator[bytes]:
    """Stars and slashes as they are, and a regular expression for each other part."""
    at = 0
    while match := _TOKEN.match(pattern, at):
        token, at = match[0], match.end()
        if token.startswith(b"*"):
            yield token[:2]
        elif token.startswith(b"["):
            members, at = _bracket(pattern, at)
            yield b"(?!/)[" + b"^" * (len(token) - 1) + members + b"]" if members else _NEVER
        else:
            yield {b"?": b"[^/]", b"\\": _NEVER}.get(token) or re.escape(token[-1:])


def _bracket(pattern: bytes, at: int) -> tuple[bytes, int]:
    """A bracket's members, and where it ends. It has none if it is malformed."""
    members = b""
    while match := re.compile(_MEMBER, re.DOTALL).match(pattern, at):
        if match[1] is None:
            low, high = match[2][-1], (match[3] or match[2])[-1]
            members += b"\\x%02x-\\x%02x" % (low, max(low, high))
        elif match[1] in _CLASSES:
            members += _CLASSES[match[1]]
        else:
            break
        at = match.end()
        if pattern[at : at + 1] == b"]":
            return members, at + 1
    return b"", len(pattern)


class Rules:
    """Every rule of one transfer or search. `sources` is all that it takes to make them again.

    A source is a kind, the folder that it rules ("" or ending in "/"), the path from the source's own
    folder down to the root if it lies above that, and its patterns. The kinds are `exclude`, `include`
    and those in `_FILE_KINDS`. One more, `ignorecase`, has the single pattern `true` or `false`: it is
    git's `core.ignorecase`, for the rule files that are added after it, in its folder and below.
    """

    def __init__(self, sources: Iterable[tuple[bytes, bytes, bytes, list[bytes]]] = ()) -> None:
        self.sources: list[tuple[bytes, bytes, bytes, list[bytes]]] = []
        self.include = self._exclude = Patterns(())
        self._overridden = False
        self._prefixes: list[bytes] = []
        self._ignore_case: dict[bytes, bool] = {}
        self._files: dict[bytes, list[tuple[bytes, int, bytes, Patterns]]] = {}
        self._chains: dict[bytes, list[tuple[bytes, int, bytes, Patterns]]] = {}
        for source in sources:
            self.add(*source)

    def add(self, kind: bytes, folder: bytes, above: bytes, patterns: list[bytes]) -> None:
        """Add a source. Within its kind, the deepest folder wins, and then the latest source."""
        if not patterns:
            return
        self.sources.append((kind, folder, above, patterns))
        self._overridden |= kind in (b"exclude", b"include")
        if kind == b"exclude":
            self._exclude = Patterns(patterns)
        elif kind == b"include":
            self.include = Patterns(patterns)
            paths = [line.lstrip(b"/") for line in patterns if b"/" in line[:-1] and line[:1] != b"!"]
            self._prefixes = [re.sub(rb"(?s)[*?[\\].*", b"*", path) for path in paths]
        elif kind == b"ignorecase":
            self._ignore_case[folder] = patterns == [b"true"]
        else:
            settings = (self._ignore_case[each] for each in _upwards(folder) if each in self._ignore_case)
            compiled = Patterns(patterns, ignore_case=next(settings, False))
            self._files.setdefault(folder, []).insert(0, (kind, len(folder), above, compiled))
            self._chains.clear()

    def decide(self, folder: bytes, name: bytes, inherited: bool | None) -> bool | None:
        """True if `include` matches, False if left out, else None. `inherited` is the folder's result."""
        if not self.sources:
            return inherited
        path = folder + name
        if self._overridden:
            if self.excludes(path, name):
                return False
            if self.include.verdict(path, name):
                return True
        if inherited is not None:
            return inherited
        for _, start, above, patterns in self._chains.get(folder) or self._chain(folder):
            verdict = patterns.verdict(above + path[start:], name)
            if verdict is not None:
                return False if verdict else None
        return None

    def excludes(self, path: bytes, name: bytes) -> bool:
        return bool(self._exclude.verdict(path, name))

    def excludes_tracked(self, folder: bytes, name: bytes) -> bool:
        """Whether a rule other than git's leaves it out. Those hold even for what git tracks."""
        path = folder + name
        own = (source for source in self._chain(folder) if source[0] == b".sandlotignore")
        verdicts = (patterns.verdict(above + path[start:], name) for _, start, above, patterns in own)
        return self.excludes(path, name) or next((v for v in verdicts if v is not None), False)

    def reaches_into(self, path: bytes, name: bytes) -> bool:
        """Whether `include` may name something in a folder that is otherwise left out."""
        return not self.excludes(path, name) and any(
            prefix.startswith(path) or (prefix.endswith(b"*") and path.startswith(prefix[:-1]))
            for prefix in self._prefixes
        )

    def _chain(self, folder: bytes) -> list[tuple[bytes, int, bytes, Patterns]]:
        if folder not in self._chains:
            chain = [source for each in _upwards(folder) for source in self._files.get(each, ())]
            self._chains[folder] = sorted(chain, key=lambda source: _FILE_KINDS.index(source[0]))
        return self._chains[folder]


def _upwards(folder: bytes) -> Iterator[bytes]:
    """A folder and those above it, each ending in "/", and last the root as ""."""
    while folder:
        yield folder
        folder = folder[: folder.rfind(b"/", 0, -1) + 1]
    yield b""
