"""Hides a secret that a server echoes back. A mask is as long as the value, so lengths stay correct."""

import base64
import html
import json
from collections.abc import Callable, Iterable
from urllib.parse import quote_from_bytes, quote_plus

# Anything shorter would turn up by chance, and masking would then corrupt downloads.
_MIN_LENGTH = 6
_MIN_ENCODED_LENGTH = 12


class Unmaskable(Exception):
    """A response in which a secret can't be hidden. The message is a clause that says why."""


def spellings(value: bytes) -> set[bytes]:
    """The value as it is, and as URLs, JSON, HTML, UTF-16 and base64 spell it."""
    text = value.decode(errors="replace")
    escaped = json.dumps(text)[1:-1]
    written = {escaped, escaped.replace("/", "\\/"), html.escape(text), html.escape(text, quote=False)}
    written |= {quote_from_bytes(value, safe=""), quote_from_bytes(value), quote_plus(value)}
    found = {value, *(each.encode() for each in written)}
    if len(value) >= _MIN_LENGTH:
        # Without its last zero, this is in either byte order.
        found.add(text.encode("utf-16-le").removesuffix(b"\0"))
    for shift in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            # The characters at each end also depend on what surrounds the value.
            core = encode(bytes(shift) + value)[(shift * 4 + 2) // 3 : (shift + len(value)) * 4 // 3]
            if len(core) >= _MIN_ENCODED_LENGTH:
                found.add(core)
    return found


class Masker:
    """Replaces each of `needles` with asterisks, and calls `on_mask` with those that it finds."""

    def __init__(self, needles: Iterable[bytes], on_mask: Callable[[bytes], None] = lambda _: None) -> None:
        self._needles = {needle for needle in needles if len(needle) >= _MIN_LENGTH}
        self._on_mask = on_mask
        self.reach = max(map(len, self._needles), default=1) - 1
        """How far a match can extend beyond one of its bytes. It is 0 if there is nothing to hide."""
        self._recent = b""
        self.held = b""
        """The end of the stream, masked so far, which has not been given out yet."""

    def copy(self, on_mask: Callable[[bytes], None] | None = None) -> "Masker":
        """A masker for another stream."""
        return Masker(self._needles, on_mask or self._on_mask)

    def mask(self, data: bytes) -> bytes:
        """Mask something that is whole."""
        return self._mask(data, 0, data)

    def feed(self, data: bytes) -> bytes:
        """Mask a stream, and hold back the end of its last line, since more may follow.

        The cut does not depend on the needles' content. If it did, a box could have a server echo
        guesses, and learn a secret byte by byte from where the answer was cut.
        """
        if not self.reach:
            return data
        boundary = self._recent + data[: self.reach]
        if len(data) > self.reach and not any(
            needle in boundary or needle in data for needle in self._needles
        ):
            # The usual case, with one copy: each costs as much as the search.
            held, self._recent = self.held, data[-self.reach :]
            self.held = self._recent.rpartition(b"\n")[2]
            return b"".join([held, memoryview(data)[: len(data) - len(self.held)]])
        window = self._recent + data
        masked = self._mask(window, len(self._recent), self.held + data)
        self._recent = window[-self.reach :]
        last = max(0, len(masked) - self.reach)
        return self._release(masked, max(last, masked.rfind(b"\n", last) + 1))

    def pause(self) -> bytes:
        """For a stream that has gone quiet: all that is held, but for what may be the start of a needle."""
        keep = max((_overlap(self._recent, needle) for needle in self._needles), default=0)
        return self._release(self.held, max(0, len(self.held) - keep))

    def finish(self) -> bytes:
        """All that is held. If more is fed that completes a needle, that part is still masked."""
        return self._release(self.held, len(self.held))

    def _release(self, masked: bytes, cut: int) -> bytes:
        self.held = masked[cut:]
        return masked[:cut]

    def _mask(self, window: bytes, searched: int, output: bytes) -> bytes:
        """Mask `output`, which is the end of `window`. The first `searched` bytes have no new match."""
        # Matches are found in the bytes as they came, so that one can't hide another that overlaps it.
        masked, offset = None, len(window) - len(output)
        for needle in self._needles:
            at = window.find(needle, max(0, searched - len(needle) + 1))
            if at >= 0:
                self._on_mask(needle)
            while at >= 0:
                masked = masked or bytearray(output)
                start, end = max(0, at - offset), at - offset + len(needle)
                masked[start:end] = b"*" * (end - start)
                at = window.find(needle, at + 1)
        return output if masked is None else bytes(masked)


def _overlap(data: bytes, needle: bytes) -> int:
    """The length of the longest end of `data` that is a start of `needle`."""
    at = max(0, len(data) - len(needle) + 1)
    while (at := data.find(needle[:1], at)) >= 0:
        if needle.startswith(data[at:]):
            return len(data) - at
        at += 1
    return 0


def mask_secrets(data: bytes, values: Iterable[bytes]) -> bytes:
    """Replace each of `values` in `data` with as many asterisks, as the proxy does in responses.

    A value is also found in its URL, JSON, HTML, UTF-16 and base64 encodings. Values under 6 bytes are
    left alone, since they would match by chance.
    """
    return Masker(form for value in values for form in spellings(value)).mask(data)
