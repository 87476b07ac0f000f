"""Turning bytes into text. `chardet` names the encoding of whatever is not UTF-8."""

import codecs
import contextlib
import io
import re
from pathlib import Path

from ..base.errors import InvalidArgument, NotText, TooLarge
from ..guest import text
from ..guest.link import RequestRefused
from .results import Text

# With the rare code pages in the running too, short Windows text is taken for one of them.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32"),
    *(f"cp{page}" for page in (874, *range(1250, 1259))),
    *(f"iso8859-{part}" for part in (1, 2, 5, 6, 7, 8, 9, 10, 13, 14, 15)),
    *("koi8-r", "koi8-u", "tis-620", "gb18030", "big5hkscs", "cp949", "euc_kr", "iso2022_kr"),
    *("cp932", "shift_jis_2004", "euc_jis_2004", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext"),
)


def detect(sample: bytes) -> str | None:
    """Return the encoding of a sample from `guest.text.sample`, or None if it is not text."""
    # It takes 150 ms to load, which a program that only meets UTF-8 never pays.
    import chardet

    found = chardet.detect(sample, include_encodings=_CANDIDATES, prefer_superset=True, compat_names=False)
    return found["encoding"]


def sample(data: bytes, path: str) -> bytes:
    """Return the sample that the guest would send of this file. It is empty for UTF-8."""
    try:
        return text.sample(io.BytesIO(data))
    except RequestRefused:
        raise not_text(path) from None


def decode(data: bytes, encoding: str) -> Text:
    """Decode a file, and drop its BOM. Invalid bytes become U+FFFD."""
    bom, codec = text.split_bom(data, encoding)
    return Text(str(memoryview(data)[len(bom) :], codec, "replace"), encoding)


def read_settings(data: bytes, path: str) -> str:
    """Decode one of the user's own files, such as `sandlot.toml`, as a box's file is decoded."""
    with contextlib.suppress(NotText):
        found = sample(data, path)
        if encoding := detect(found) if found else "utf-8":
            return str(decode(data, encoding))
    raise InvalidArgument(f"{path} is not text, or is UTF-16 without a BOM. Save it as UTF-8.")


def read_bounded(file: Path, mebibytes: int, name: str) -> bytes:
    """Read a file on the host that should be small. `name` stands for it in errors. This blocks."""
    try:
        with file.open("rb") as opened:
            data = opened.read((mebibytes << 20) + 1)
    except OSError as error:
        raise InvalidArgument(f"{name} can't be read: {error.strerror}.") from None
    if len(data) > mebibytes << 20:
        raise TooLarge(f"{name} is over {mebibytes} MiB, which is too large for a file of its kind.")
    return data


def with_newlines(content: str) -> str:
    """End each line with a newline alone, whichever system saved the text, and however often."""
    return re.sub(r"(?<!\r)\r++\n", "\n", content).replace("\r", "\n")


def not_text(path: str) -> NotText:
    return NotText(
        f"{path!r} is a binary file, not text. Read or write it as bytes. If it is text after all, such as "
        'UTF-16 without a BOM, name its encoding, as in encoding="utf-16-le".'
    )


def checked(encoding: str | None) -> str | None:
    """Check an `encoding` argument, and return Python's own name for it."""
    if encoding is None:
        return None
    try:
        "a".encode(encoding).decode(encoding, "replace")
    except (LookupError, TypeError, ValueError):
        raise InvalidArgument(f'encoding={encoding!r:.80} is not known. Give one such as "cp1252".') from None
    return codecs.lookup(encoding).name
