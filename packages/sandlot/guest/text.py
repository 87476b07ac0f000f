"""Reading a file as lines of text.

UTF-8 needs no help. Of any other file the host gets a sample, and it names the encoding.
"""

from __future__ import annotations

import codecs
import io

from .link import RequestRefused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

HEAD = 8192
CHUNK = 1 << 20
_BLOCK = 64 << 10
_SAMPLE = 16 << 10
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# ISO-2022 is all ASCII bytes, and enters its other character sets with this.
_SHIFT = b"\x1b$"
_ASCII_BUT_ESCAPE = bytes(range(27)) + bytes(range(28, 128))
_BYTE_ORDERS = {
    "utf-8-sig": ("utf-8",),
    "utf-16": ("utf-16-le", "utf-16-be"),
    "utf-32": ("utf-32-le", "utf-32-be"),
}


def is_wide(head: bytes) -> bool:
    """Whether a file starts with the BOM of UTF-16 or UTF-32, where text holds NUL bytes."""
    return head.startswith(_WIDE_BOMS)


def is_binary(head: bytes) -> bool:
    """Git's rule: a NUL near the start."""
    return head.find(0, 0, HEAD) >= 0 and not is_wide(head)


def sample(file: BinaryIO, lines: int | None = None) -> bytes:
    """The bytes that show a file's encoding, or none if it is UTF-8. A binary file is refused.

    With `lines`, a file that is ASCII for that many lines is read no further.
    """
    block = file.read(_BLOCK)
    if is_binary(block):
        raise RequestRefused("binary")
    if is_wide(block):
        return block[:_SAMPLE]
    # Where a source file or a page declares its encoding.
    top = block[: block.rfind(b"\n", 0, 256) + 1]
    while _is_plain(block):
        if lines is not None:
            lines -= block.count(b"\n")
        if not block or (lines is not None and lines <= 0):
            return b""
        block = file.read(_BLOCK)
    if block.startswith(codecs.BOM_UTF8) or (_SHIFT not in block and _is_utf8(block)):
        return b""
    # ASCII says nothing of an encoding, and much of it drowns what does.
    non_ascii = (line for line in (block + file.read(CHUNK)).splitlines(True) if not _is_plain(line))
    found = top if _is_plain(top) else b""
    for line in non_ascii:
        found += line[max(0, len(line) - len(line.lstrip(_ASCII_BUT_ESCAPE)) - 100) :]
        if len(found) >= _SAMPLE:
            break
    # A log's colour codes would make it pass for binary.
    return found[:_SAMPLE].replace(b"\x1b[", b"")


def _is_plain(data: bytes) -> bool:
    # The search for one byte is many times faster than that for two.
    return data.isascii() and not (27 in data and _SHIFT in data)


def _is_utf8(block: bytes) -> bool:
    """Whether it is UTF-8. A few stray bytes pass: other encodings rarely make valid sequences."""
    valid, used = codecs.utf_8_decode(block, "ignore", len(block) < _BLOCK)
    size = len(valid.encode())
    stray, multibyte = used - size, size - len(valid.encode("ascii", "ignore"))
    # One character outweighs the first. Those of a two-byte encoding come in pairs, and need more.
    return multibyte >= 8 * stray - 6


def require_utf8(file: BinaryIO, lines: int | None = None) -> str:
    """Return "utf-8", or refuse with a sample, so that the host asks again and names the encoding."""
    found = sample(file, lines)
    if found:
        raise RequestRefused("not utf-8", sample=found.hex())
    file.seek(0)
    return "utf-8"


def split_bom(head: bytes, encoding: str) -> tuple[bytes, str]:
    """A file's BOM, if it has one, and the codec for what follows, which neither drops nor adds a BOM."""
    name = codecs.lookup(encoding).name
    choices = _BYTE_ORDERS.get(name, (name,))
    for codec in choices:
        if codec.startswith("utf-") and head.startswith("\ufeff".encode(codec)):
            return "\ufeff".encode(codec), codec
    return b"", choices[0]


def newline(head: bytes) -> str:
    """The character that ends a line. It is CR only without any LF: in a log, CR redraws a progress bar."""
    return "\r" if b"\r" in head[:HEAD] and b"\n" not in head[:HEAD] else "\n"


def lines_of(file: BinaryIO, encoding: str) -> Iterator[str]:
    """A file's lines, each ending in "\\n" if it had an ending. A very long line comes in chunks."""
    head = file.read(HEAD)
    bom, codec = split_bom(head, encoding)
    file.seek(len(bom))
    reader = io.TextIOWrapper(file, codec, "replace", None if newline(head) == "\r" else "\n")
    for chunk in iter(lambda: reader.readline(CHUNK), ""):
        yield chunk[:-2] + "\n" if chunk.endswith("\r\n") else chunk
