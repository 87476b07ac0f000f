"""Read a filing's text from a PDF, an HTML page or a text file."""

import codecs
import html
import io
import logging
import re
from pathlib import Path

from sandlot import InvalidArgument, Unavailable

# UTF-32's byte order mark starts with UTF-16's, so it must be tried first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_filing(path: Path) -> str:
    """Return the filing's text, with a form feed between the pages of a PDF."""
    data = path.read_bytes()
    if b"%PDF-" in data[:1024]:
        text = _extract(path, data)
        if not text.strip():
            raise InvalidArgument(f"{path} has no text, so it may be a scan. Run it through OCR first.")
    elif path.suffix.lower() in (".txt", ".htm", ".html"):
        text = _decode(data) if path.suffix.lower() == ".txt" else _without_tags(_decode(data))
        if not text.strip():
            raise InvalidArgument(f"{path} is empty.")
    else:
        raise InvalidArgument(f"{path} is not a PDF. Give a filing as a PDF, an .htm file or a .txt file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _extract(path: Path, data: bytes) -> str:
    try:
        import pypdf
    except ImportError:
        raise Unavailable(
            "A PDF needs sandlot's examples extra. In your sandlot clone: pip install '.[examples]'"
        ) from None
    # Otherwise pypdf logs a warning for every flaw in the file that it recovers from.
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        # pypdf tries the empty password by itself, which opens filings that only restrict editing.
        pages = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise InvalidArgument(f"{path} needs a password. Save a copy without one.") from None
    # A damaged file raises builtin errors of every kind too.
    except Exception as error:
        raise InvalidArgument(f"{path} can't be read as a PDF: {error}") from error
    # A broken font can yield half of a surrogate pair, which can't be saved as UTF-8.
    return "\n\f".join(pages).encode(errors="replace").decode()


def _without_tags(page: str) -> str:
    # A footnote's mark would be taken for a figure.
    page = re.sub(r"(?is)<!--.*?-->|<(ix:header|script|style|sup)\b.*?</\1\s*>", "", page)
    page = re.sub(r"(?i)</?(?:td|th|tr|p|div|br|h\d)\b[^<>]*>", "\n", page)
    return html.unescape(re.sub(r"<[^<>]*>", "", page))


def _decode(data: bytes) -> str:
    for encoding, marks in _MARKS.items():
        if data.startswith(marks):
            return data.decode(encoding, "replace")
    if data.count(0) > len(data) / 4:
        # UTF-16 with no byte order mark. In English text the high bytes are the zeros.
        return data.decode(
            "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le", "replace"
        )
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
