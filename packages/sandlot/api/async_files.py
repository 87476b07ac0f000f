"""`AsyncFiles`: a box's files. A call is one round trip, and more for text that is not UTF-8."""

from __future__ import annotations

import builtins
import errno
import json
import posixpath
import re
import stat
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, get_args

from ..base.errors import InvalidArgument, TooLarge, Unsupported
from ..base.loop import in_thread, on_loop
from ..base.sizes import MIB, format_size
from ..keeper.interface import Keeper
from ..model import arguments, decoding, file_replies, globs, users
from ..model.arguments import StrPath
from ..model.results import FileInfo, Found, Incomplete, Match, Page, Replacements, Text
from ..model.users import User

T = TypeVar("T")
Call = Callable[..., Awaitable[tuple[dict[str, Any], bytes]]]

MAX_READ = 256 * MIB
MAX_EDITED = 16 * MIB
MAX_AFTER_EDIT = 64 * MIB
MAX_ENTRIES = 100_000
PAGE_SIZE = 500 * 1024
SEARCH_SECONDS = 20.0
_MAX_REPLY = 32 * MIB
# The samples of this many files make a reply of 8 MiB at most.
_GREP_BATCH = 256


def _strip_root(root: str, pattern: str) -> str:
    """Remove `root` from the start of an absolute pattern, which may or may not spell it out."""
    return pattern[len(root) :] if pattern.startswith(root + "/") else pattern


async def _glob(call: Call, request: dict[str, Any]) -> tuple[list[FileInfo], dict[str, Any]]:
    outcome, payload = await call("glob", **request)
    return [file_replies.file_info(item) for item in file_replies.items(payload)], outcome


async def _grep(call: Call, request: dict[str, Any]) -> tuple[list[Match], dict[str, Any]]:
    """Return the matches in the order of their files, and the outcome of the whole search.

    The box searches UTF-8 files, and returns only the paths of the others. Those are searched again once the
    host has detected their encodings. `call` takes an operation and a request.
    """
    deadline, limit = time.monotonic() + request["seconds"], request["limit"]
    first, payload = await call("grep", **request)
    why, room = first.get("incomplete"), request["most"] - len(payload)
    items = file_replies.items(payload)
    pending = [item for item in items if isinstance(item, str)]
    second_pass: dict[str, list[Match]] = {}
    for start in range(0, len(pending), _GREP_BATCH):
        files = await _detect_encodings(call, request, pending[start : start + _GREP_BATCH])
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            why = "time"
            break
        if not files:
            continue
        outcome, payload = await call("grep", **{**request, "files": files, "seconds": seconds, "most": room})
        room -= len(payload)
        for item in file_replies.items(payload):
            match = file_replies.grep_match(item, files)
            second_pass.setdefault(match.path, []).append(match)
        stopped = outcome.get("incomplete")
        if room < 0 or sum(map(len, second_pass.values())) > limit:
            stopped = "limit"
        if stopped in ("limit", "time"):
            why = stopped
            break
        why = why or stopped
    found: list[Match] = []
    for item in items:
        if isinstance(item, str):
            found += second_pass.pop(item, ())
        else:
            found.append(file_replies.grep_match(item, {}, request["encoding"] or "utf-8"))
    return found[:limit], {**first, "incomplete": "limit" if len(found) > limit else why}


async def _detect_encodings(call: Call, request: dict[str, Any], paths: list[str]) -> dict[str, str]:
    """The encoding of each of these files that is text."""
    bounds = {key: request[key] for key in ("limit", "seconds", "most")}
    _, payload = await call("sample", files=paths, **bounds)
    samples = [file_replies.sample(item) for item in file_replies.items(payload)]

    def detect() -> dict[str, str]:
        # One that has no sample has changed or gone meanwhile, which the search will find out.
        found = (decoding.detect(sample) if sample else "utf-8" for sample in samples)
        return {path: encoding for path, encoding in zip(paths, found, strict=False) if encoding}

    return await on_loop(in_thread(detect))


def _encoded(content: bytes | str, encoding: str | None) -> bytes:
    if encoding is None:
        return arguments.encoded("content", content)
    if not isinstance(content, str):
        raise InvalidArgument("encoding is for text, and content is not a string. Leave it out.")
    try:
        return content.encode(encoding)
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"The encoding {encoding} can't hold {content[error.start]!r}, at position {error.start} of "
            "content. Nothing was written. Choose another, such as utf-8."
        ) from None


class AsyncFiles:
    """A box's files, as `box.files` of an `AsyncSandbox`. It has the calls and errors of `Files`."""

    def __init__(self, keeper: Keeper, apart: tuple[str, ...] | None = None, user: str | None = None) -> None:
        self._keeper = keeper
        self._apart = apart
        self._user = user

    async def read(
        self, path: StrPath, *, offset: int = 0, length: int | None = None, user: User | None = None
    ) -> bytes:
        """Read a file's bytes, from `offset` for `length`. Over 256 MiB at once raises `TooLarge`."""
        arguments.count("offset", offset)
        if length is not None:
            arguments.count("length", length)
        return (
            await self._as(user)._call("read", path, MAX_READ, offset=offset, length=length, most=MAX_READ)
        )[1]

    async def read_text(
        self, path: StrPath, *, encoding: str | None = None, user: User | None = None
    ) -> Text:
        """Read a text file. The result is a `str` that also names the `encoding`."""
        encoding, data = decoding.checked(encoding), await self._as(user).read(path)
        name = arguments.path("path", path)
        if encoding is None and (sample := decoding.sample(data, name)):
            encoding = await self._detect(sample, name)
        return decoding.decode(data, encoding or "utf-8")

    async def read_lines(
        self,
        path: StrPath,
        *,
        offset: int = 0,
        limit: int = 2000,
        encoding: str | None = None,
        user: User | None = None,
    ) -> Page:
        """Skip `offset` lines of a text file, and read `limit` more, or at most 512,000 characters."""
        arguments.count("offset", offset)
        arguments.count("limit", limit)
        outcome, payload, encoding = await self._as(user)._text_call(
            "lines", path, encoding, offset=offset, limit=limit, most=PAGE_SIZE
        )
        total = outcome.get("total")
        return Page(
            lines=[file_replies.expect(line, str) for line in file_replies.items(payload)],
            total=None if total is None else file_replies.expect(total, int),
            clipped=outcome.get("clipped") is True,
            encoding=encoding,
        )

    async def write(
        self, path: StrPath, content: bytes | str, *, encoding: str | None = None, user: User | None = None
    ) -> str:
        """Write `content`, making parent folders. The default `encoding` is UTF-8. Returns the full path."""
        outcome, _ = await self._as(user)._call(
            "write", path, data=_encoded(content, decoding.checked(encoding))
        )
        return file_replies.expect(outcome.get("path"), str)

    async def edit(
        self,
        path: StrPath,
        old: str,
        new: str,
        *,
        replace_all: bool = False,
        encoding: str | None = None,
        user: User | None = None,
    ) -> Replacements:
        """Replace the text `old` with `new`, and return the count. The rest and the `encoding` stay.

        Raises `EditFailed` if `old` is not there, or is there several times without `replace_all`.
        """
        if old == "":
            raise InvalidArgument("old is empty. Give the exact text to replace.")
        return await self._as(user)._change(
            "edit", path, encoding, {"old": old, "new": new}, all=bool(replace_all)
        )

    async def _insert(self, path: StrPath, line: int, new: str) -> Replacements:
        """Add whole lines after a line, for `sandlot.tools.editor`. 0 is the start."""
        return await self._change("insert", path, None, {"new": new}, line=line)

    async def list(self, path: StrPath = ".", *, user: User | None = None) -> builtins.list[FileInfo]:
        """List a folder's entries, sorted by name."""
        _, payload = await self._as(user)._call("list", path, most=MAX_ENTRIES)
        return [file_replies.file_info(item) for item in file_replies.items(payload)]

    async def stat(self, path: StrPath, *, user: User | None = None) -> FileInfo:
        """Return the size, type, permissions and time of a file or folder."""
        _, payload = await self._as(user)._call("stat", path)
        return file_replies.file_info(next(iter(file_replies.items(payload)), None))

    async def exists(self, path: StrPath, *, follow_symlinks: bool = False, user: User | None = None) -> bool:
        """Whether `path` exists. A broken symlink does, except with `follow_symlinks`."""
        try:
            found = await self._as(user).stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return False
        return not (follow_symlinks and stat.S_ISLNK(found.mode))

    async def realpath(self, path: StrPath, *, user: User | None = None) -> str:
        """Return the absolute `path` with every symlink and `..` resolved. It need not exist."""
        outcome, _ = await self._as(user)._call("realpath", path)
        return file_replies.expect(outcome.get("real"), str)

    async def mkdir(self, path: StrPath, *, user: User | None = None) -> None:
        """Make a folder and its parents. It may exist already."""
        await self._as(user)._call("mkdir", path)

    async def move(self, source: StrPath, target: StrPath, *, user: User | None = None) -> None:
        """Rename `source`. `target` is the new path: its parents are made, and a file there is replaced."""
        await self._as(user)._call(
            "move", arguments.path("source", source), to=arguments.path("target", target)
        )

    async def copy(self, source: StrPath, target: StrPath, *, user: User | None = None) -> None:
        """Copy the file or folder `source` to the new path `target`, with its permissions and times.

        As in `move`, parents are made, and a file at `target` is replaced. Nothing is there until the copy is
        whole. A symlink is followed if it is `source` itself, and is otherwise copied as a symlink.
        """
        await self._as(user)._call(
            "copy", arguments.path("source", source), to=arguments.path("target", target)
        )

    async def remove(self, path: StrPath, *, recursive: bool = False, user: User | None = None) -> None:
        """Delete a file, a symlink or an empty folder. With `recursive`, delete any folder."""
        await self._as(user)._call("remove", path, recursive=bool(recursive))

    async def glob(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        any_depth: bool = False,
        skip_ignored: bool = False,
        limit: int | None = None,
        user: User | None = None,
    ) -> Found[FileInfo]:
        """Find paths below `path` that match `pattern`, with `*`, `**`, `?`, `[...]` and `{a,b}`.

        With `any_depth`, `*.py` matches in subfolders too. With `limit`, the search may stop early, and sets
        `incomplete`. Without it, a search that is too large raises `TooLarge`. `skip_ignored` leaves out
        `.git` and what ignore files such as `.gitignore` match, unless `path` or the pattern names it.
        """
        if isinstance(pattern, str) and pattern.startswith("/"):
            root = arguments.path("path", path).rstrip("/")
            pattern, path = (pattern, "/") if root == "." else (_strip_root(root, pattern), path)
        walk = globs.translate("pattern", pattern, any_depth=any_depth)
        return await self._as(user)._search("glob", path, limit, _glob, walk, skip_ignored)

    async def grep(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        regex: bool = False,
        glob: str | None = None,
        skip_ignored: bool = False,
        limit: int | None = None,
        encoding: str | None = None,
        user: User | None = None,
    ) -> Found[Match]:
        """Find the lines that contain `pattern`, in the file `path` or the text files below it.

        The pattern is plain text unless `regex` is set. `glob`, such as `"*.py"`, selects files, and
        `encoding` overrides detection. `skip_ignored` and `limit` are as in the `glob` call.
        """
        if not isinstance(pattern, str) or len(pattern) > MIB:
            raise InvalidArgument("pattern must be a string of at most 1 MiB.")
        try:
            re.compile(pattern if regex else "")
        except (re.error, RecursionError, OverflowError) as error:
            raise InvalidArgument(f"pattern={pattern!r:.200} is not a regular expression: {error}.") from None
        walk = globs.EVERYTHING if glob is None else globs.translate("glob", glob, any_depth=True)
        request = {**walk, "pattern": pattern, "regex": bool(regex), "encoding": decoding.checked(encoding)}
        return await self._as(user)._search("grep", path, limit, _grep, request, skip_ignored)

    def rerooted(self, *, apart: Iterable[str] = ()) -> AsyncFiles:
        """Return a view in which `/a.py` means `a.py`, for frameworks that make every path absolute.

        This applies to a path whose first name does not exist in `/`. Where the box has a root of its own, a
        symlink there gives the shell both names. Names in `apart` are kept out of the working folder.
        """
        return AsyncFiles(self._keeper, tuple(apart))

    def _as(self, user: User | None) -> AsyncFiles:
        if user is None:
            return self
        return AsyncFiles(self._keeper, self._apart, users.for_call(user, self._keeper.info))

    async def _search(
        self,
        op: str,
        path: StrPath,
        limit: int | None,
        search: Callable[[Call, dict[str, Any]], Awaitable[tuple[builtins.list[T], dict[str, Any]]]],
        request: dict[str, Any],
        skip_ignored: bool,
    ) -> Found[T]:
        """Run a glob or a grep. Only with a `limit` may it stop early without an error."""
        wanted = MAX_ENTRIES if limit is None else min(MAX_ENTRIES, arguments.count("limit", limit))
        request.update(limit=wanted, seconds=SEARCH_SECONDS, most=_MAX_REPLY // 2)
        if skip_ignored:
            request.update(skip_ignored=True, shares_host=self._keeper.info.isolation == "process")
        try:
            found, outcome = await search(lambda op, **more: self._call(op, path, **more), request)
        except FileNotFoundError as error:
            error.filename = posixpath.join(error.filename, *request["fixed"])
            raise
        if skip_ignored and "skipped" not in outcome:
            raise Unsupported(
                "This box was started by an older sandlot, which can't skip ignored files. Stop it with "
                "`sandlot stop`: it keeps its files, and starts again with this version."
            )
        why = outcome.get("incomplete")
        if limit is None and why in ("limit", "time"):
            past = f"{MAX_ENTRIES:,} results or 16 MiB" if why == "limit" else f"{SEARCH_SECONDS:g} s"
            raise TooLarge(f"This {op} went past {past}. Narrow it, or pass limit= to get what was found.")
        incomplete = next((known for known in get_args(Incomplete) if known == why), None)
        skipped = (
            file_replies.expect(each, str) for each in file_replies.expect(outcome.get("skipped", []), list)
        )
        return Found(found, incomplete=incomplete, skipped=skipped)

    async def _change(
        self, op: str, path: StrPath, encoding: str | None, texts: dict[str, str], **request: Any
    ) -> Replacements:
        # The guest holds several copies of the request, the file and the result, in the box's memory.
        max_bytes = int((self._keeper.info.limits["memory"].value or 1e12) // 24)
        for name, value in texts.items():
            if not isinstance(value, str):
                raise InvalidArgument(f"{name} must be a string, not {type(value).__name__}.")
            if len(arguments.encoded(name, value)) > MAX_EDITED // 2:
                raise TooLarge(f"{name} is over 8 MiB. Write the whole file instead.")
        if len(json.dumps(texts)) > max_bytes:
            raise TooLarge(
                f"The texts of this edit take over {format_size(max_bytes)}, which is too much for the box's "
                "memory. Write the whole file instead."
            )
        request.update(texts, most=min(MAX_EDITED, max_bytes), most_result=min(MAX_AFTER_EDIT, max_bytes))
        outcome, _, encoding = await self._text_call(op, path, encoding, **request)
        return Replacements(file_replies.expect(outcome.get("count"), int), encoding)

    async def _text_call(
        self, op: str, path: StrPath, encoding: str | None, **request: Any
    ) -> tuple[dict[str, Any], bytes, str]:
        """Make a call that decodes text in the box. Also returns the encoding that was used."""
        encoding = decoding.checked(encoding)
        try:
            return *await self._call(op, path, encoding=encoding, **request), encoding or "utf-8"
        except file_replies.NotUtf8 as refusal:
            sample = refusal.sample
        encoding = await self._detect(sample, arguments.path("path", path))
        return *await self._call(op, path, encoding=encoding, **request), encoding

    @staticmethod
    async def _detect(sample: bytes, path: str) -> str:
        encoding = await on_loop(in_thread(lambda: decoding.detect(sample)))
        if encoding is None:
            raise decoding.not_text(path)
        return encoding

    async def _call(
        self,
        op: str,
        path: StrPath,
        max_reply: int = _MAX_REPLY,
        /,
        data: bytes | None = None,
        **request: Any,
    ) -> tuple[dict[str, Any], bytes]:
        request.update(path=arguments.path("path", path), apart=self._apart)
        if self._user is not None:
            request["user"] = self._user
        outcome, payload = await on_loop(self._keeper.file_call(op, request, data, max_reply))
        file_replies.raise_for(op, request, outcome)
        return outcome, payload
