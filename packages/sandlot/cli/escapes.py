"""Drops the escape sequences with which a program in a box could reach beyond the terminal's screen."""

import re

# Terminals use these "control strings" to read the clipboard, open and transfer files, and talk to tmux.
_STRING_START = re.compile(rb"\x1b[\]PX^_k]")
_STRING_END = re.compile(rb"[\x07\x18\x1a]|\x1b\\|(?=\x1b[^\\])")
_TEXT = rb"(?:[^\x00-\x1f\x7f\xc2]|\xc2[\xa0-\xbf])*"
_HARMLESS = re.compile(
    # Titles, colours, links, notifications, progress and prompt marks.
    rb"\x1b\](?:0|1|2|4|8|1[012]|104|11[012]|99|133|777;notify|9;4)(?:;" + _TEXT + rb")?"
    # In ConEmu a notification that starts with a number is a command.
    rb"|\x1b\]9;(?!\d)" + _TEXT + rb"|\x1b\]52;\w*;[A-Za-z0-9+/=]*"  # Copying, but not pasting.
    rb"|\x1bP[\d;]*q[\x20-\x7e\r\n]*"  # A sixel picture.
)
# A terminal skips control characters after an ESC, and may take an 8-bit control for ESC and a letter.
_DISGUISED = re.compile(rb"\x1b(?![\x20-\x7e])|\xc2(?![\xa0-\xbf])[\x80-\x9f]?")
_MAX_STRING = 4 << 20


class EscapeFilter:
    """Filters a stream for a terminal. All that draws, moves the cursor or sets a mode passes unchanged."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Return what may be shown now. An unfinished sequence is held until its end arrives."""
        data, self._held, shown, position = self._held + data, b"", [], 0
        while start := _STRING_START.search(data, position):
            shown.append(_plain(data[position : start.start()]))
            end = _STRING_END.search(data, start.end())
            if end is None:
                # Without its start, the rest of an overlong one is only text.
                self._held = data[start.start() :] if len(data) - start.start() < _MAX_STRING else b""
                return b"".join(shown)
            if _HARMLESS.fullmatch(data, start.start(), end.start()):
                shown.append(
                    data[start.start() : end.start()] + (b"\x07" if end[0] == b"\x07" else b"\x1b\\")
                )
            position = end.end()
        rest = data[position:]
        if rest.endswith((b"\x1b", b"\xc2")):
            rest, self._held = rest[:-1], rest[-1:]
        return b"".join([*shown, _plain(rest)])


def _plain(data: bytes) -> bytes:
    """Text without control strings. Nothing is simply removed, since that could join two harmless halves."""
    return _DISGUISED.sub(b"?", data)
