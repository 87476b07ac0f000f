"""The requests that a transfer sends to the box. Every reply is checked before it is returned."""

import errno
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...base.errors import Conflict, TooLarge
from ...base.sizes import format_size
from ...guest import sync_wire as wire
from ...guest.sync_ignore import Rules
from ..baselines.baseline import MAX_TEXT_SIZE, Version, is_text, plain_mode
from ..baselines.content_pack import ContentPack
from .channel import TransferChannel, protocol_error

_STAMP = re.compile(rb"(\d{1,6}) (\d{1,19}) (-?\d{1,28}) -?\d{1,28} \d{1,20}")
_BAD_PATH = re.compile(rb"(?:\A|/)(?:\.{0,2}|[^/]{256,})(?:/|\Z)")
_MAX_TIME = 2**63 - 1
_BYTES_PER_PATH = 512
# Judging a path costs the square of its depth.
_MAX_DEPTH = 128
MAX_IGNORED = 2_000_000
_TOO_MANY_IGNORED = "Those are ignored ones. Delete some in the box, or move them out of the pushed folder."


class FileStatus(NamedTuple):
    """The fields of a stamp that the host uses."""

    mode: int
    """The kind and the permissions, without setuid, setgid or sticky bits."""
    size: int
    mtime: int

    @property
    def kind(self) -> int:
        return self.mode & wire.KIND


class Limits(NamedTuple):
    """The maximum bytes and files that a transfer may take from the box."""

    size: int
    files: int

    def check_size(self, size: int) -> None:
        if size > self.size:
            raise TooLarge(
                f"The box has {format_size(size)} or more to send, and the limit is "
                f"{format_size(self.size)}. Nothing was written. Ask for less, or raise max_size."
            )


def parse(stamp: bytes) -> FileStatus:
    if not (match := _STAMP.fullmatch(stamp)):
        raise protocol_error(f"{stamp!r:.60} for a file's status")
    mode, size, mtime = int(match[1]), int(match[2]), int(match[3])
    return FileStatus(plain_mode(mode), size, max(-_MAX_TIME, min(_MAX_TIME, mtime)))


def failed(stamp: bytes) -> bool:
    return stamp.startswith(b"!")


def kind_of(stamp: bytes) -> int:
    """A stamp's file type, or 0 if the file is missing or can't be reached."""
    return parse(stamp).kind if stamp and not failed(stamp) else 0


def error_of(stamp: bytes, path: bytes) -> OSError:
    name = stamp[1:].decode("latin-1")
    code = next((code for code, known in errno.errorcode.items() if known == name), errno.EIO)
    return OSError(code, f"{os.strerror(code)} in the box", os.fsdecode(path))


def unreadable(stamp: bytes) -> str:
    return f"it can't be read: {error_of(stamp, b'').strerror}"


def enter(box: TransferChannel, path: bytes, *, make: bool = False) -> tuple[bytes, bytes]:
    """Go to a folder, or to where a file is. Returns its stamp, and a file's name there."""
    box.request(b"enter", [posixpath.join(box.workdir, path), b"make" if make else b""])
    stamp, name = box.read_reply(2)
    return stamp, name


def enter_folder(box: TransferChannel, folder: bytes) -> bool:
    """Go to a folder. False if there is nothing of that name."""
    stamp = enter(box, folder)[0]
    if stamp == b"!ENOENT":
        return False
    if failed(stamp):
        raise error_of(stamp, folder)
    if kind_of(stamp) != wire.FOLDER:
        raise NotADirectoryError(errno.ENOTDIR, "Not a directory in the box", os.fsdecode(folder))
    return True


def place_of_file(box: TransferChannel, local: bytes, remote: bytes) -> bytes:
    """The path that a pushed file gets: `remote`, or if that is a folder, the file's own name in it."""
    if remote.endswith(b"/") or kind_of(enter(box, remote)[0]) == wire.FOLDER:
        return posixpath.normpath(posixpath.join(remote, os.path.basename(local)))
    return remote


def clock(box: TransferChannel) -> int:
    """The time in the box, in nanoseconds."""
    box.request(b"clock", [])
    (now,) = box.read_reply(1)
    if not re.fullmatch(rb"\d{1,19}", now) or int(now) > _MAX_TIME - 10**9:
        raise protocol_error(f"{now!r:.60} for the time")
    return int(now)


def scan(
    box: TransferChannel, rules: Rules, limit: int, *, live: bool = False, with_git: bool = False
) -> dict[bytes, bytes]:
    """The stamps of all that the rules let through. What a `.git` holds is listed only `with_git`.

    With `live`, the box adds the rules of its own ignore files.
    """
    request = [b"%d" % limit, b"live" if live else b""]
    for kind, folder, above, patterns in rules.sources:
        request += (kind, folder, above, b"%d" % len(patterns), *patterns)
    box.request(b"scan_all" if with_git else b"scan", request)
    return _read_listing(box, limit, "Leave some out, or raise max_files.")


def left_out(box: TransferChannel) -> dict[bytes, bytes]:
    """The stamps of what the last scan did not let through."""
    box.request(b"left", [])
    return _read_listing(box, MAX_IGNORED, _TOO_MANY_IGNORED)


def walk(box: TransferChannel, folders: list[bytes]) -> dict[bytes, bytes]:
    """The stamps of all that these folders hold."""
    if not folders:
        return {}
    box.request(b"walk", [b"%d" % MAX_IGNORED, *folders])
    return _read_listing(box, MAX_IGNORED, _TOO_MANY_IGNORED)


def _read_listing(box: TransferChannel, limit: int, advice: str) -> dict[bytes, bytes]:
    fields: list[bytes] = []
    room = limit * _BYTES_PER_PATH + wire.MAX_BLOCK
    while body := box.read_block():
        fields += body.split(b"\0")[:-1]
        room -= len(body)
        if len(fields) > 2 * limit or room < 0:
            raise TooLarge(
                f"The folder in the box holds more than {limit:,} files and folders. Nothing was written. "
                + advice
            )
    if len(fields) % 2:
        raise protocol_error("a name without a status")
    found = dict(zip(fields[::2], fields[1::2], strict=True))
    if failed(found.get(b"", b"")):
        raise error_of(found[b""], b".")
    for path, stamp in found.items():
        if _BAD_PATH.search(path) or len(path) > 2 * wire.MAX_PATH or (os.sep != "/" and b"\\" in path):
            raise protocol_error(f"the name {os.fsdecode(path)!r:.200}")
        if path.count(b"/") > _MAX_DEPTH:
            raise TooLarge(
                f"{os.fsdecode(path)!r:.100} is over {_MAX_DEPTH} folders deep. Delete or exclude it."
            )
        if not stamp:
            raise protocol_error("a name without a status")
    for folder in {path.rpartition(b"/")[0] for path in found}:
        box.check()
        for parent in (folder, *wire.parents(folder)):
            if kind_of(found.get(parent, b"")) not in (0, wire.FOLDER):
                raise protocol_error(f"files inside {os.fsdecode(parent)!r:.200}, which is no folder")
    return found


def apply_rules(found: dict[bytes, bytes], rules: Rules) -> dict[bytes, bytes]:
    """Filter a listing on the host. The box uses the rules to save time, but is not trusted to."""
    if not rules.sources:
        return found
    verdicts: dict[bytes, bool | None] = {b"": None}

    def decide(path: bytes, slash: bytes) -> bool | None:
        folder, separator, name = path.rpartition(b"/")
        return rules.decide(folder + separator, name + slash, verdicts[folder])

    kept = {}
    for path, stamp in found.items():
        if path.rpartition(b"/")[0] not in verdicts:
            for parent in reversed(list(wire.parents(path))):
                if parent not in verdicts:
                    verdicts[parent] = decide(parent, b"/")
        if decide(path, b"/" if kind_of(stamp) == wire.FOLDER else b"") is not False:
            kept[path] = stamp
    return kept


def stat(box: TransferChannel, paths: list[bytes]) -> dict[bytes, bytes]:
    if not paths:
        return {}
    box.request(b"stat", paths)
    return dict(zip(paths, box.read_reply(len(paths)), strict=True))


def digests(box: TransferChannel, paths: list[bytes]) -> dict[bytes, tuple[bytes, bytes]]:
    """Each path's stamp and digest."""
    if not paths:
        return {}
    box.request(b"hash", paths)
    fields = box.read_reply(2 * len(paths))
    return dict(zip(paths, zip(fields[::2], fields[1::2], strict=True), strict=True))


def checked_digest(digest: bytes) -> bytes:
    """A digest from the box, which is to be shown in a patch."""
    if not re.fullmatch(rb"[0-9a-f]{40}", digest):
        raise protocol_error(f"{digest!r:.60} for a digest")
    return digest


def fetch(
    box: TransferChannel, listed: dict[bytes, FileStatus], limits: Limits, *, fetched: int = 0
) -> Iterator[tuple[bytes, bytes, Iterable[bytes]]]:
    """Each path, its stamp, and its content, which must be read to the end before the next is taken.

    `fetched` is how many bytes count against the limit from an earlier call.
    """
    box.progress.total = sum(status.size for status in listed.values())
    limits.check_size(fetched + box.progress.total)
    if listed:
        box.request(b"get", list(listed))
    total = fetched
    for path, before in listed.items():
        stamp = box.read_block()
        if failed(stamp):
            yield path, stamp, ()
            continue
        status = parse(stamp)
        if status.kind != before.kind or (status.kind == wire.LINK and status.size > wire.MAX_PATH):
            raise changed_error(path)
        total += status.size
        limits.check_size(total)
        yield path, stamp, _content(box, path, status.size)


def store_content(
    pack: ContentPack, stamp: bytes, content: Iterable[bytes], *, only_text: bool = False
) -> Version:
    """Add what `fetch` gave to `pack`, and return its version. A baseline keeps only text."""
    status, offset, stored = parse(stamp), pack.end, True
    if only_text and status.size <= MAX_TEXT_SIZE:
        data = b"".join(content)
        content, stored = [data], is_text(data)
    elif only_text:
        stored = False
    state = wire.hasher(status.size)
    for chunk in content:
        state.update(chunk)
        if stored:
            pack.add(chunk)
    digest = state.hexdigest().encode()
    return Version(status.mode, status.size, digest, None, stamp, pack if stored else None, offset)


def _content(box: TransferChannel, path: bytes, left: int) -> Iterator[bytes]:
    while left:
        chunk = box.read_some(left)
        left -= len(chunk)
        box.progress.advance(len(chunk))
        yield chunk
    if box.read(1) != b"+":
        raise changed_error(path)


def changed_error(path: bytes) -> Exception:
    return Conflict(
        f"{os.fsdecode(path)!r:.200} changed in the box while it was read. Nothing was written. "
        "Stop what is writing to it, and try again."
    )
