"""Asking git in the box for its commits. Nothing there is changed, and no answer is trusted."""

import contextlib
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from ...base.errors import Conflict, SandlotError, TooLarge, Unsupported
from ...base.sizes import MIB, format_size
from ..box.channel import CommandError, TransferChannel, protocol_error
from ..box.queries import Limits
from ..git.in_box import MAX_IDS, OID, git_script, read_status
from ..git.repository import lines_of
from ..paths import quoted

_MAX_SURVEY = 16 * MIB
_BLOB = 3
# Git holds these whole in memory, several at a time. By their type in a pack: commits, trees and tags.
_MAX_OBJECT = {1: MIB, 2: 16 * MIB, 4: MIB}
_MAX_STRUCTURE = 256 * MIB

# Arguments: the ref, and commits that the host has. Prints four sections, which end with an empty line.
_SURVEY = rf"""
ref=$1; shift
tip=$(git rev-parse -q --verify "$ref") && tip=$(git rev-parse -q --verify "$tip^{{commit}}") || tip=
head=$(git rev-parse -q --verify 'HEAD^{{commit}}')
printf 'ok\n%s %s\n\n' "$tip" "$head"
[ -z "$tip" ] || git rev-list --ignore-missing --boundary -n {MAX_IDS} "$tip" --not "$@" --
printf -- '-\n\n'
git for-each-ref --count={MAX_IDS} ${{tip:+--no-merged "$tip"}} --format='%(objectname) %(refname)' \
    refs/heads refs/stash
[ -z "$head" ] || git symbolic-ref -q HEAD >/dev/null || git merge-base --is-ancestor "$head" "$tip" ||
    echo "$head HEAD"
printf -- '-\n\n'
status
"""
# Input: commits that the host has. Arguments: the commit, and a time. With a time, the working tree is
# committed first, less the pathspecs that follow. That uses a copy of the index, and a store of its own.
_PACK = r"""
known=$(git rev-list --no-walk --ignore-missing --stdin | sed 's/^/^/')
tip=$1 time=$2; shift 2
if [ -n "$time" ]; then
    scratch=$(mktemp -d 2>&1) || fail "$scratch"
    trap 'rm -rf "$scratch"' EXIT
    mkdir "$scratch/objects" "$scratch/objects/info"
    echo "$(cd "$(git rev-parse --git-path objects)" && pwd)" >"$scratch/objects/info/alternates"
    cp -p "$(git rev-parse --git-path index)" "$scratch/index"
    export GIT_INDEX_FILE="$scratch/index" GIT_OBJECT_DIRECTORY="$scratch/objects"
    [ -z "$tip" ] || [ -f "$GIT_INDEX_FILE" ] || git read-tree "$tip"
    said=$(git -c core.sparseCheckout=false -c core.safecrlf=false add -A -- . "$@" 2>&1) || fail "$said"
    tree=$(git write-tree 2>"$scratch/said") || fail "$(cat "$scratch/said")"
    if [ "$tree" != "$(git rev-parse -q --verify "$tip^{tree}")" ]; then
        git var GIT_AUTHOR_IDENT >/dev/null && git var GIT_COMMITTER_IDENT >/dev/null ||
            export GIT_AUTHOR_NAME=sandlot GIT_AUTHOR_EMAIL=sandlot@localhost \
                GIT_COMMITTER_NAME=sandlot GIT_COMMITTER_EMAIL=sandlot@localhost
        last=$(git cat-file commit "$tip" | sed -n '/^$/q; s/^committer .* \([0-9]*\) [^ ]*$/\1/p')
        [ "${last:-0}" -lt "$time" ] || time=$last
        export GIT_AUTHOR_DATE="@$time +0000" GIT_COMMITTER_DATE="@$time +0000"
        message='Add the work that was not committed in the box'
        tip=$(git commit-tree --no-gpg-sign ${tip:+-p "$tip"} -m "$message" "$tree" 2>"$scratch/said") ||
            fail "$(cat "$scratch/said")"
    fi
fi
printf 'ok\n%s\n' "$tip"
printf '%s\n' "$tip" $known |
    git pack-objects -q --revs --stdout --missing=allow-any --window=0 --no-reuse-delta
"""


@dataclass
class Survey:
    """What the box says of its repository. An id is empty if there is no such commit."""

    tip: bytes
    head: bytes
    history: list[bytes]
    """The tip's latest ancestors, down to those that the host was known to have."""
    other_refs: dict[bytes, bytes]
    """The ids of the refs that the tip does not contain."""
    status: dict[bytes, bytes]
    """The two letters of `git status`, by path."""


class BoxRepository:
    """The repository in the box's folder `root`."""

    def __init__(self, box: TransferChannel, root: bytes) -> None:
        self._box = box
        self._root = root

    def survey(self, ref: str, known: list[bytes]) -> Survey:
        """Look at `ref`, and at what else there is. `known` are commits that the host has."""
        command = git_script(self._box, self._root, _SURVEY, [ref, *known[:MAX_IDS]])
        outcome, _, rest = self._box.run_command(command, b"/", {}, _MAX_SURVEY).partition(b"\n")
        self._check(outcome, rest)
        match = re.match(rb"(%s)? (%s)?\n\n((?:-?%s\n)*)-\n\n((?:%s \S+\n)*)-\n\n" % ((OID,) * 4), rest)
        if not match:
            raise protocol_error("a list of commits that makes no sense")
        others = (line.split() for line in match[4].splitlines())
        return Survey(
            tip=match[1] or b"",
            head=match[2] or b"",
            history=match[3].replace(b"-", b"").split(),
            other_refs={name: oid for oid, name in others},
            status=read_status(rest[match.end() :]),
        )

    def download(
        self, file: IO[bytes], tip: bytes, known: list[bytes], limits: Limits, snapshot: "WorkTree | None"
    ) -> bytes:
        """Write a pack of `tip`'s history to `file`, less that of the `known` commits. Returns the tip.

        With a `snapshot`, the tip is a new commit of the working tree, unless that has no changes.
        """
        arguments: list[str | bytes] = [tip, ""]
        if snapshot:
            arguments[1:] = [
                str(snapshot.time),
                *(b":(exclude,literal)" + path for path in snapshot.excluded),
            ]
        command = git_script(self._box, self._root, _PACK, arguments)
        with contextlib.closing(self._box.stream_command(command, b"/", {}, [lines_of(known)])) as chunks:
            stream = _Stream(chunks)
            outcome = stream.line()
            self._check(outcome, b"" if outcome == b"ok" else stream.rest(4096))
            tip = stream.line()
            if not re.fullmatch(OID, tip):
                raise protocol_error(f"{tip!r:.80} for a commit")
            _copy_pack(self._box, stream, file, len(tip) // 2, limits)
        return tip

    def _check(self, outcome: bytes, detail: bytes) -> None:
        folder, instead = quoted([self._root]), "Bring its files home with diff() and apply()."
        if outcome == b"ok":
            return
        if outcome == b"no git":
            raise Unsupported(f"The box has no git, so it has no commits to fetch. {instead}")
        if outcome == b"no repository":
            raise Conflict(f"{folder} in the box is no longer a repository that git can read. {instead}")
        said = detail.decode("utf-8", "replace").strip()[-300:]
        raise SandlotError(f"git failed in {folder} in the box, so nothing was fetched: {said!r}. {instead}")


@dataclass
class WorkTree:
    """How to commit the box's working tree."""

    time: int
    """In seconds. It depends only on the files, so that the same work gives the same commit again."""
    excluded: Iterable[bytes]


class _Stream:
    """Reads a command's output in pieces of a chosen size."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = memoryview(b"")

    def peek(self, limit: int) -> memoryview:
        """At most `limit` of the next bytes. Empty only at the end."""
        if not self._chunk:
            # What is missing from the output says more than an exit code.
            with contextlib.suppress(CommandError):
                self._chunk = memoryview(next(filter(None, self._chunks), b""))
        return self._chunk[:limit]

    def skip(self, count: int) -> None:
        self._chunk = self._chunk[count:]

    def rest(self, limit: int) -> bytes:
        """The next `limit` bytes, or all that are left."""
        data = b""
        while len(data) < limit and (piece := self.peek(limit - len(data))):
            data += piece
            self.skip(len(piece))
        return data

    def line(self) -> bytes:
        line = b""
        while len(line) < 100 and (byte := self.rest(1)) not in (b"\n", b""):
            line += byte
        return line


def _copy_pack(box: TransferChannel, stream: _Stream, file: IO[bytes], id_size: int, limits: Limits) -> None:
    """Copy a pack, and hold what it unpacks to within the limits, for which git has no option.

    The box was asked for no deltas, since a short one can stand for an object of any size.
    The format is in `man gitformat-pack`.
    """

    def take(count: int) -> bytes:
        data = stream.rest(count)
        if len(data) < count:
            raise _cut_short()
        file.write(data)
        return data

    header = take(12)
    if not header.startswith(b"PACK\0\0\0\2"):
        raise protocol_error("something else than a pack")
    count, total, structure = int.from_bytes(header[8:]), 0, 0
    if count > limits.files:
        raise TooLarge(
            f"The box's commits have {count:,} new objects, and the limit is {limits.files:,}. "
            "Nothing was written. Fetch an earlier commit, or raise max_files."
        )
    for _ in range(count):
        byte = take(1)[0]
        kind, size, shift = byte >> 4 & 7, byte & 15, 4
        while byte & 128 and shift < 64:
            byte = take(1)[0]
            size, shift = size | (byte & 127) << shift, shift + 7
        if byte & 128 or (kind != _BLOB and kind not in _MAX_OBJECT):
            raise protocol_error("a kind of object that was not asked for")
        if size > _MAX_OBJECT.get(kind, size):
            raise TooLarge(
                f"The box sent a commit or a folder's listing of {format_size(size)}, and the limit is "
                f"{format_size(_MAX_OBJECT[kind])}. Nothing was written. Use diff() and apply() instead."
            )
        total, structure = total + size, structure + (kind != _BLOB) * size
        if structure > _MAX_STRUCTURE:
            raise TooLarge(
                f"The box's commits and their folders' listings take over {format_size(_MAX_STRUCTURE)}. "
                "Nothing was written. Fetch an earlier commit first."
            )
        limits.check_size(total)
        # Empty blocks could make the compressed form endless.
        inflater, room = zlib.decompressobj(), size + size // 8 + 128
        while not inflater.eof:
            box.check()
            # So little that it can't expand to more than a few MiB.
            piece = stream.peek(8192)
            if not piece:
                raise _cut_short()
            try:
                size -= len(inflater.decompress(piece))
            except zlib.error:
                raise protocol_error("a damaged object") from None
            used = len(piece) - len(inflater.unused_data)
            file.write(piece[:used])
            stream.skip(used)
            box.progress.advance(used)
            room -= used
            if size < 0 or room < 0:
                raise protocol_error("an object that is larger than it said")
    take(id_size)
    # This waits for the command's end, so that it clears up after itself.
    if stream.rest(1):
        raise protocol_error("more than was asked for")


def _cut_short() -> SandlotError:
    return SandlotError(
        "git in the box stopped before it had sent all its commits, so nothing was fetched. "
        "Try it again, or look for damage with `git fsck` there."
    )
