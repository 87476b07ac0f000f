"""Turning a box's reply to a file call into values and errors. Replies are untrusted."""

import errno
import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from ..base.errors import EditFailed, InvalidArgument, SandlotError, TooLarge
from ..base.sizes import format_size
from ..guest.editing import MAX_REPLACEMENTS
from . import users
from .decoding import not_text
from .results import FileInfo, Match

T = TypeVar("T")

_BY_COMMAND = "Change it with a command, such as sed"


class NotUtf8(Exception):
    """The box needs to be told a file's encoding, and has sent a sample of it."""

    def __init__(self, sample: bytes) -> None:
        self.sample = sample


def raise_for(op: str, arguments: Mapping[str, Any], outcome: Mapping[str, Any]) -> None:
    """Raise the error that a reply reports, if any."""
    path, encoding = arguments["path"], arguments.get("encoding") or "utf-8"
    if code := os_error(outcome):
        raise OSError(code, os.strerror(code), path, None, arguments.get("to"))
    match outcome.get("refused"):
        case None:
            return
        case "user":
            raise users.refusal(outcome.get("user"), outcome.get("detail"))
        case "special":
            found = expect(outcome.get("found", path), str)
            raise OSError(errno.EINVAL, "Not a regular file, but a FIFO, socket or device", found)
        case "not utf-8" if op in ("lines", "edit", "insert") and not arguments["encoding"]:
            raise NotUtf8(sample(outcome.get("sample")))
        case "binary":
            raise not_text(path)
        case "too large":
            advice = "Use offset and length" if op == "read" else _BY_COMMAND
            limit = format_size(arguments["most"])
            raise TooLarge(f"{path!r} is over the {limit} allowed at once. {advice}.")
        case "result too large" if "most_result" in arguments:
            limit = format_size(arguments["most_result"])
            raise TooLarge(f"The edit would take {path!r} over {limit}, so it was not made. {_BY_COMMAND}.")
        case "too many matches":
            raise TooLarge(f"The text is in {path!r} over {MAX_REPLACEMENTS:,} times. {_BY_COMMAND}.")
        case "no such line" if op == "insert":
            total = expect(outcome.get("total"), int)
            raise InvalidArgument(
                f"The line to insert after must be from 0 to {total}, the lines in {path!r}."
            )
        case "too many":
            raise TooLarge(f"{path!r} has over {arguments['most']:,} entries. Use glob with a limit.")
        case "matches" if outcome.get("count"):
            count = expect(outcome["count"], int)
            raise EditFailed(
                f"The text to replace appears multiple times ({count}) in {path!r}. "
                "Include more of the text around it, or set replace_all.",
                count,
            )
        case "matches":
            hint = "Read it, and copy it exactly"
            if "\ufffd" in arguments.get("old", ""):
                hint = "Leave out \ufffd, which stands for bytes that are not text"
            other = "" if encoding == "utf-8" else f", read as {encoding}"
            raise EditFailed(f"The text to replace was not found in {path!r}{other}. {hint}.", 0)
        case "encoding":
            what = f"{outcome['character']!r:.12}" if "character" in outcome else "the new text there"
            raise EditFailed(
                f"{path!r} was read as {encoding}, and that encoding can't hold {what}. Nothing was changed. "
                "Name the file's encoding if it is another, or convert it to UTF-8 first."
            )
        case "system folder":
            why = "That is a folder of the system. For one in the working folder, give its whole path"
            raise PermissionError(errno.EPERM, why, path)
        case "killed":
            raise OSError(errno.ECANCELED, "The operation was killed in the box, perhaps for memory", path)
        case _:
            raise SandlotError(f"The box failed to {op} {path!r}: {outcome.get('detail')!r:.500}")


def os_error(outcome: Mapping[str, Any]) -> int | None:
    """The errno that an outcome names. It comes by name, because numbers differ between systems."""
    name = outcome.get("errno")
    if name is None:
        return None
    return next((code for code, known in errno.errorcode.items() if known == name), errno.EIO)


def expect(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise _malformed()
    return value


def items(payload: bytes) -> list[Any]:
    try:
        return expect(json.loads(payload), list)
    except (ValueError, RecursionError):
        raise _malformed() from None


def file_info(item: object) -> FileInfo:
    match item:
        case [str(path), int(mode), int(size), float(mtime), str() | None as target] if 0 <= mode <= 0xFFFF:
            return FileInfo(path=path, mode=mode, size=size, mtime=mtime, link_target=target)
    raise _malformed()


def grep_match(item: object, encodings: Mapping[str, str], default: str = "utf-8") -> Match:
    match item:
        case [str(path), int(line), str(text)]:
            return Match(path=path, line=line, text=text, encoding=encodings.get(path, default))
    raise _malformed()


def sample(item: object) -> bytes:
    try:
        return bytes.fromhex(expect(item, str))
    except ValueError:
        raise _malformed() from None


def _malformed() -> SandlotError:
    return SandlotError(
        "The box gave a malformed answer, so its guest may have been tampered with. Close it."
    )
