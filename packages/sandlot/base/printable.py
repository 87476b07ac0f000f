"""Making text from a box safe to show on a terminal."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_REORDERING = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SURROGATES = range(0xD800, 0xE000)
_ESCAPES = {
    code: f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"
    for code in (*_CONTROLS, *_REORDERING, *_SURROGATES)
    if chr(code) not in "\n\t"
}


def printable(text: str) -> str:
    """Make `text` safe to print: control characters but newline and tab become escapes, like `\\x1b`."""
    return text.replace("\r\n", "\n").translate(_ESCAPES)
