"""Changes in the form that `git apply` takes."""

import base64
import bisect
import difflib
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator

from ..guest import sync_wire as wire
from .baselines.baseline import Version

_NO_BLOB = b"0" * 40
_NOTHING = b"/dev/null"
_CONTEXT = 3
_BINARY_LINE = 52
_BINARY_BLOCK = 1024 * _BINARY_LINE
_LENGTHS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
# difflib can take cubic time, and the box chooses the input. So it only sees stretches with this many
# pairs of lines at most.
_SMALL = 10_000
_ROUNDS = 8


def patch(path: bytes, old: Version | None, new: Version | None, *, binary: bool) -> Iterator[bytes]:
    """One path's change, in chunks of whole lines."""
    if old and new and old.kind != new.kind:
        yield from patch(path, old, None, binary=binary)
        yield from patch(path, None, new, binary=binary)
        return
    modes = b""
    if old and new:
        if _mode(old) != _mode(new):
            modes = b"old mode %o\nnew mode %o\n" % (_mode(old), _mode(new))
    elif entry := old or new:
        modes = b"%s file mode %o\n" % (b"new" if new else b"deleted", _mode(entry))
    a, b = _quoted(b"a/" + path), _quoted(b"b/" + path)
    head = b"diff --git %s %s\n%s" % (a, b, modes)
    if old and new and old.digest == new.digest:
        if modes:
            yield head
        return
    head += b"index %s..%s" % (old.digest if old else _NO_BLOB, new.digest if new else _NO_BLOB)
    yield head + (b" %o\n" % _mode(old) if old and not modes else b"\n")
    before, after = old.text() if old else b"", new.text() if new else b""
    if before is None or after is None:
        if binary:
            yield from _literal(new)
        else:
            yield b"Binary files %s and %s differ\n" % (a if old else _NOTHING, b if new else _NOTHING)
    elif before != after:
        # The tab tells `patch` where a name with spaces ends.
        tab = b"\t" if b" " in path else b""
        yield b"--- %s\n+++ %s\n" % (a + tab if old else _NOTHING, b + tab if new else _NOTHING)
        yield from filter(None, _hunks(io.BytesIO(before).readlines(), io.BytesIO(after).readlines()))


def _mode(entry: Version) -> int:
    return wire.LINK if entry.kind == wire.LINK else wire.FILE | (0o755 if entry.mode & 0o100 else 0o644)


def _quoted(path: bytes) -> bytes:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], path)
    # Git can't tell where a bare name ends if a folder or file in it ends in a space.
    return path if escaped == path and b" /" not in path + b"/" else b'"%s"' % escaped


def _literal(entry: Version | None) -> Iterator[bytes]:
    yield b"GIT binary patch\nliteral %d\n" % (entry.size if entry else 0)
    packer, packed = zlib.compressobj(zlib.Z_BEST_SPEED), b""
    for chunk in entry.chunks() if entry else ():
        packed += packer.compress(chunk)
        whole = len(packed) - len(packed) % _BINARY_LINE
        yield from _binary_lines(packed[:whole])
        packed = packed[whole:]
    yield from _binary_lines(packed + packer.flush())
    yield b"\n"


def _binary_lines(packed: bytes) -> Iterator[bytes]:
    """Each line is a letter that gives its length, and base 85."""
    width = _BINARY_LINE // 4 * 5
    for start in range(0, len(packed), _BINARY_BLOCK):
        block = packed[start : start + _BINARY_BLOCK]
        text = base64.b85encode(block, pad=True)
        *full, last = (text[at : at + width] for at in range(0, len(text), width))
        length = _LENGTHS[(len(block) - 1) % _BINARY_LINE]
        yield b"".join([b"z%s\n" % line for line in full]) + b"%c%s\n" % (length, last)


def _hunks(a: list[bytes], b: list[bytes]) -> Iterator[bytes]:
    groups: list[list[tuple[int, int, int, int]]] = []
    i = j = 0
    for x, y in (*_matches(a, b, 0, len(a), 0, len(b), _ROUNDS), (len(a), len(b))):
        if (x, y) != (i, j):
            if not groups or i - groups[-1][-1][1] > 2 * _CONTEXT:
                groups.append([])
            groups[-1].append((i, x, j, y))
        i, j = x + 1, y + 1
    for edits in groups:
        lead, trail = min(_CONTEXT, edits[0][0]), min(_CONTEXT, len(a) - edits[-1][1])
        at, end = edits[0][0] - lead, edits[-1][1] + trail
        yield b"@@ -%s +%s @@\n" % (_span(at, end), _span(edits[0][2] - lead, edits[-1][3] + trail))
        for i, x, j, y in edits:
            yield from (_marked(b" ", a[at:i]), _marked(b"-", a[i:x]), _marked(b"+", b[j:y]))
            at = x
        yield _marked(b" ", a[at:end])


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _marked(sign: bytes, lines: list[bytes]) -> bytes:
    text = sign + sign.join(lines) if lines else b""
    return text + b"\n\\ No newline at end of file\n" if text and not text.endswith(b"\n") else text


def _matches(
    a: list[bytes], b: list[bytes], i: int, x: int, j: int, y: int, rounds: int
) -> Iterator[tuple[int, int]]:
    """The lines that `a[i:x]` and `b[j:y]` share, in order. It is a patience diff."""
    while i < x and j < y and a[i] == b[j]:
        yield i, j
        i, j = i + 1, j + 1
    tail = 0
    while i < x and j < y and a[x - 1] == b[y - 1]:
        x, y, tail = x - 1, y - 1, tail + 1
    if 0 < (x - i) * (y - j) <= _SMALL:
        for p, q, size in difflib.SequenceMatcher(None, a[i:x], b[j:y], False).get_matching_blocks():
            yield from ((i + p + step, j + q + step) for step in range(size))
    elif rounds and i < x and j < y and (anchors := _anchors(a[i:x], b[j:y])):
        for p, q in [(i + p, j + q) for p, q in anchors]:
            yield from _matches(a, b, i, p, j, q, rounds - 1)
            yield p, q
            i, j = p + 1, q + 1
        yield from _matches(a, b, i, x, j, y, rounds - 1)
    yield from ((x + step, y + step) for step in range(tail))


def _anchors(a: list[bytes], b: list[bytes]) -> list[tuple[int, int]]:
    """The longest run, in order on both sides, of lines that each side has once."""
    in_a, in_b = Counter(a), Counter(b)
    places = {line: q for q, line in enumerate(b) if in_b[line] == in_a[line] == 1}
    ends: list[int] = []
    steps: dict[int, tuple[int, int]] = {}
    for p, line in enumerate(a):
        if line in places:
            q = places[line]
            length = bisect.bisect(ends, q)
            steps[q] = p, ends[length - 1] if length else -1
            ends[length : length + 1] = [q]
    run, q = [], ends[-1] if ends else -1
    while q >= 0:
        run.append((steps[q][0], q))
        q = steps[q][1]
    return run[::-1]
