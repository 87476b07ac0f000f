"""Rewrites an HTTP request and its response, so that masking sees all that the box will."""

import re

from ..policy import Headers
from .bodies import Body, CheckedBody, DecodedBody, TrimmedBody
from .masking import Masker, Unmaskable

# Each of these would let the server answer in a form that hides a value.
_NEGOTIATION = (b"accept-encoding", b"te", b"sec-websocket-extensions", b"http2-settings", b"upgrade")
# An offer that a client makes in passing, and does as well without.
_OPTIONAL_UPGRADE = re.compile(rb"h2c?|tls/.*")
# Object stores repeat whatever an uploader called the encoding.
_NOT_COMPRESSED = (b"identity", b"none", b"binary", b"utf-8", b"utf8", b"aws-chunked")
_DEFLATED = (b"gzip", b"x-gzip", b"deflate")
_BODY_HEADERS = (b"content-length", b"transfer-encoding", b"content-md5", b"content-digest")
_RANGE = re.compile(rb"(?i)bytes=(?:(\d{1,18})-(\d{1,18})?|-(\d{1,18}))")
_CONTENT_RANGE = re.compile(rb"(?i)bytes[ =](\d{1,18})-(\d{1,18})/(?:(\d{1,18})|\*)")


class MaskingFilter:
    """Masks one exchange. With a masker that has nothing to hide, it changes nothing."""

    def __init__(self, masker: Masker) -> None:
        self.masker = masker
        self._accepted: list[bytes] = []
        self._range: slice | None = None

    def request(self, method: bytes, headers: Headers) -> Headers:
        """The headers to send. Raises `Unmaskable`."""
        if not self.masker.reach:
            return headers
        self._accepted = [item.partition(b";")[0].strip() for item in _items(headers, b"accept-encoding")]
        kept = [*_without(headers, _NEGOTIATION), (b"Accept-Encoding", b"identity")]
        upgrades = [item for item in _items(headers, b"upgrade") if not _OPTIONAL_UPGRADE.fullmatch(item)]
        if b"websocket" in upgrades:
            kept.append((b"Upgrade", b"websocket"))
        elif upgrades:
            raise Unmaskable(f"it asks to switch to {upgrades[0][:40].decode('latin-1')!r}, not WebSocket")
        return kept if method == b"HEAD" else self._widen_range(kept)

    def response(self, status: int, headers: Headers, *, has_body: bool) -> tuple[int, Headers, Body]:
        """The status and headers to pass on, and what to put the body through. Raises `Unmaskable`."""
        body = Body(self.masker)
        if not self.masker.reach:
            return status, headers, body
        if status == 101 and (
            _items(headers, b"upgrade") != [b"websocket"] or _items(headers, b"sec-websocket-extensions")
        ):
            raise Unmaskable("it switches to a protocol or an extension that was not asked for")
        if has_body:
            codings = [item for item in _items(headers, b"content-encoding") if item not in _NOT_COMPRESSED]
            if status == 206 and codings:
                raise Unmaskable("it is a part of a compressed body. Ask for the whole")
            if status == 206:
                status, headers, body = self._trim(headers)
            elif codings:
                headers, body = self._decompress(headers, codings)
        return status, [(self.masker.mask(name), self.masker.mask(value)) for name, value in headers], body

    def _widen_range(self, headers: Headers) -> Headers:
        """Ask for enough on each side of a range to see any value that lies partly in it."""
        # Not only Range: Azure has x-ms-range.
        ranges = [
            h for h in headers if h[0].lower().endswith(b"range") and h[1].lower().startswith(b"bytes=")
        ]
        others = [header for header in headers if header not in ranges]
        asked = _RANGE.fullmatch(ranges[0][1]) if len(ranges) == 1 else None
        if not asked:
            # A server may always answer with the whole instead.
            return others
        first, last, suffix = (None if number is None else int(number) for number in asked.groups())
        reach = self.masker.reach
        if first is not None and (last is None or first <= last):
            self._range = slice(first, None if last is None else last + 1)
            wider = b"%d-%s" % (max(0, first - reach), b"" if last is None else b"%d" % (last + reach))
        elif suffix:
            self._range, wider = slice(-suffix, None), b"-%d" % (suffix + reach)
        else:
            return others
        return [*others, (ranges[0][0], b"bytes=" + wider)]

    def _trim(self, headers: Headers) -> tuple[int, Headers, Body]:
        stated = b",".join(_items(headers, b"content-range"))
        if stated and not stated.startswith(b"bytes") and self._range is None:
            # A page of a list, as in `items 0-9/50`.
            return 206, headers, Body(self.masker)
        if not (given := _CONTENT_RANGE.fullmatch(stated)):
            raise Unmaskable("it does not say which part of the body it is")
        start, end, reach = int(given[1]), int(given[2]) + 1, self.masker.reach
        size = int(given[3]) if given[3] else end + reach
        first, stop, _ = (self._range or slice(None)).indices(size)
        headers = _without(headers, (*_BODY_HEADERS, b"content-range"))
        if first >= size and given[3]:
            headers += [(b"Content-Range", b"bytes */%d" % size), (b"Content-Length", b"0")]
            return 416, headers, TrimmedBody(self.masker, 0, 0)
        # A server may give less than it was asked for.
        stop = min(stop, end if end >= size else end - reach)
        if start > max(0, first - reach) or stop <= first:
            raise Unmaskable("it is another part of the body than was asked for")
        headers.append((b"Content-Range", b"bytes %d-%d/%s" % (first, stop - 1, given[3] or b"*")))
        headers.append((b"Content-Length", b"%d" % (stop - first)))
        return 206, headers, TrimmedBody(self.masker, first - start, stop - first)

    def _decompress(self, headers: Headers, codings: list[bytes]) -> tuple[Headers, Body]:
        if len(codings) > 1 or codings[0] not in _DEFLATED:
            named = self.masker.mask(b", ".join(_values(headers, b"content-encoding")))
            raise Unmaskable(f"it is encoded as {named[:40].decode('latin-1')!r}, which was not asked for")
        if codings[0].removeprefix(b"x-") in self._accepted:
            return _without(headers, (*_BODY_HEADERS, b"content-encoding")), DecodedBody(self.masker)
        # This client won't decompress it, and may check its hash, as pip does with a .tar.gz.
        return headers, CheckedBody(self.masker)


def _values(headers: Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if key.lower() == name]


def _items(headers: Headers, name: bytes) -> list[bytes]:
    """The entries of a header that is a list, in lower case."""
    return [item.strip() for item in b",".join(_values(headers, name)).lower().split(b",") if item.strip()]


def _without(headers: Headers, names: tuple[bytes, ...]) -> Headers:
    return [header for header in headers if header[0].lower() not in names]
