"""Changing a file's text, and no byte outside the change.

New bytes are spliced between the old ones. Encoding the whole text again would lose stray bytes, and would
swap one spelling of a character for another where an encoding has two.
"""

from __future__ import annotations

import codecs
import io

from . import text
from .link import Message, RequestRefused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    # Where a change starts and ends, in characters, and what takes its place.
    Splices = Iterator[tuple[int, int, str]]

# The limit on replacements that are made one by one, during which the guest answers nobody.
MAX_REPLACEMENTS = 200_000
# In these, what a byte means depends on a shift sequence before it.
_STATEFUL = ("iso2022", "hz")


def apply(data: bytes, request: Message) -> tuple[bytearray, int]:
    """Do an `edit` or an `insert` on a file's content. Returns the new content, and how many changes."""
    encoding = request["encoding"] or text.require_utf8(io.BytesIO(data))
    bom, codec = text.split_bom(data, encoding)
    old, new = request.get("old", ""), request["new"]
    if codec == "utf-8":
        # No character's bytes can start inside another's, so they are matched as they are, one for one.
        codec = "latin-1"
        old, new = (part.encode("utf-8", "surrogateescape").decode(codec) for part in (old, new))
    body = memoryview(data)[len(bom) :]
    content = str(body, codec, "replace")

    def changes() -> Splices:
        if request["op"] == "insert":
            return iter([_insertion(content, request["line"], new, text.newline(data))])
        return _replacements(content, old, new)

    count = 1 if request["op"] == "insert" else _count(content, old, request["all"])
    result = bytearray(bom)
    if old and codec == "latin-1" and _is_literal(content, old) and _is_verbatim(content, old, new):
        # The usual edit, in one step.
        if len(data) + count * (len(new) - len(old)) > request["most_result"]:
            raise RequestRefused("result too large")
        result += content.replace(old, new).encode(codec)
        return result, count
    if count > MAX_REPLACEMENTS:
        raise RequestRefused("too many matches")
    try:
        for part in _splice(body, content, codec, changes()):
            if len(result) + len(part) > request["most_result"]:
                raise RequestRefused("result too large")
            result += part
    except UnicodeEncodeError as error:
        raise RequestRefused("encoding", character=error.object[error.start]) from None
    # Some codecs write a character that they lack as another, and a stray byte can join the bytes after it.
    if codec != "latin-1" and not _reads_as(str(result[len(bom) :], codec, "replace"), content, changes()):
        raise RequestRefused("encoding")
    return result, count


def _count(content: str, old: str, every: bool) -> int:
    if _is_literal(content, old):
        count = content.count(old)
    else:
        count = sum(1 for _ in zip(_spans(content, old), range(MAX_REPLACEMENTS + 1)))
    if not count or (count > 1 and not every):
        raise RequestRefused("matches", count=count)
    return count


def _is_verbatim(content: str, old: str, new: str) -> bool:
    """Whether `new` keeps its own line endings. A CR in `old` shows that the caller means to."""
    return "\r" in old or "\n" not in new or "\r" not in content


def _is_literal(content: str, old: str) -> bool:
    """Whether `old` can only match as it is."""
    return "\r" in old or "\n" not in old or "\r" not in content


def _spans(content: str, old: str) -> Iterator[tuple[int, int]]:
    """The start and end of each match. A "\\n" in `old` matches any line ending, unless `old` has a CR."""
    if _is_literal(content, old):
        at = content.find(old)
        while at >= 0:
            yield at, at + len(old)
            at = content.find(old, at + len(old))
        return
    # Not a regular expression, which takes 100 times the memory of its source to compile.
    plain = content.replace("\r\n", "\n").replace("\r", "\n")
    done = place = 0
    for span in _spans(plain, old):
        found = []
        for at in span:
            while done < at:
                end = place + at - done
                # A CRLF is one character of `plain`, and is never split.
                end += content.startswith("\r\n", end - 1)
                done += end - place - content.count("\r\n", place, end)
                place = end
            found.append(place)
        yield found[0], found[1]


def _replacements(content: str, old: str, new: str) -> Splices:
    """Each match, with `new` in the line ending of the line where it starts."""
    if _is_verbatim(content, old, new):
        yield from ((start, end, new) for start, end in _spans(content, old))
        return
    first = line_end = content.find("\n")
    foreign = new.replace("\r\n", "\n").replace("\n", "\r" if first < 0 else "\r\n")
    for start, end in _spans(content, old):
        if 0 <= line_end < start:
            line_end = content.find("\n", start)
        at = first if line_end < 0 else line_end
        yield start, end, foreign if at < 0 or content[at - 1 : at] == "\r" else new


def _insertion(content: str, line: int, new: str, newline: str) -> tuple[int, int, str]:
    """Whole lines after line number `line`, which end as the line before them does."""
    total = content.count(newline) + (content[-1:] not in ("", newline))
    if not 0 <= line <= total:
        raise RequestRefused("no such line", total=total)
    at = 0
    for _ in range(line):
        at = content.find(newline, at) + 1 or len(content)
    nearest = content.rfind(newline, 0, at) if at else content.find(newline)
    ending = "\r\n" if nearest > 0 and content.startswith("\r\n", nearest - 1) else newline
    lines = new.replace("\r\n", "\n")
    if at and content[at - 1] != newline:
        lines = "\n" + lines
    elif not lines.endswith("\n"):
        lines += "\n"
    return at, at, lines.replace("\n", ending)


def _splice(body: memoryview, content: str, codec: str, changes: Splices) -> Iterator[bytes | memoryview]:
    """The parts of the new content: the old bytes between the changes, and each change encoded."""
    offset = (lambda index: index) if codec == "latin-1" else _Offsets(body, codec).of
    encoder = codecs.getincrementalencoder(codec)()
    stateful = codec.startswith(_STATEFUL)

    def kept(start: int, end: int | None) -> Iterator[bytes | memoryview]:
        at, stop = offset(start), len(content) if end is None else end
        if stateful and start < stop:
            if start or changed:
                # The first character may now need a shift sequence that it lacked, or the reverse.
                shifted = encoder.encode(content[start].replace("\ufffd", "?"))
                after = offset(start + 1)
                if len(shifted) != after - at:
                    yield shifted
                    at = after
            # This leaves the encoder in the state that the kept bytes end in.
            encoder.errors = "replace"
            encoder.encode(content[start:stop])
            encoder.errors = "strict"
        elif stateful and end is None:
            yield encoder.encode("", True)
            return
        yield body[at : None if end is None else offset(end)]

    done, changed = 0, False
    for start, end, new in changes:
        yield from kept(done, start)
        yield encoder.encode(new, not stateful)
        done, changed = end, True
    yield from kept(done, None)


class _Offsets:
    """Finds the byte at which each character starts. Ask in rising order."""

    def __init__(self, body: memoryview, codec: str) -> None:
        self._body = body
        self._decoder = codecs.getincrementaldecoder(codec)("replace")
        self._bytes = self._characters = 0

    def of(self, index: int) -> int:
        while self._characters < index and self._bytes < len(self._body):
            # Half as many bytes as characters are missing can't overshoot, even with some held back.
            step = max(1, min((index - self._characters) // 2 - 4, text.CHUNK))
            self._characters += len(self._decoder.decode(self._body[self._bytes : self._bytes + step]))
            self._bytes += step
        # A stray byte is only known for one when the next is read, which may be a character too.
        return self._bytes - len(self._decoder.getstate()[0]) - max(0, self._characters - index)


def _reads_as(result: str, content: str, changes: Splices) -> bool:
    """Whether `result` is `content` with those changes."""
    done = at = 0
    for start, end, new in changes:
        if not (result.startswith(content[done:start], at) and result.startswith(new, at + start - done)):
            return False
        at += start - done + len(new)
        done = end
    return len(result) - at == len(content) - done and result.endswith(content[done:])
