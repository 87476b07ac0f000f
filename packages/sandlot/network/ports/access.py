"""Who may reach an exposed port, and what is changed in requests and responses on the way.

Cookies ignore ports, so a page on 127.0.0.1 shares them with every other local service. A port therefore has
two URLs, each with a secret of its own:

- Programs use `http://127.0.0.1:PORT/SECRET/`, which needs no look-up and no proxy setting. Only cookies that
  the box's server has set go in, and those are tied to the secret path.
- A browser that opens that URL is sent on to `http://SECRET.localhost:PORT/`, which browsers resolve by
  themselves. There the page has an origin and cookies of its own, and absolute paths work.
"""

import hashlib
import hmac
import re
import secrets
from typing import NamedTuple

from ..policy import Headers

_MAX_COOKIES = 4096
# Browsers ignore a longer attribute, and would then choose a path by themselves.
_MAX_COOKIE_PATH = 512
# At the programs' URL, these would act on all of 127.0.0.1.
_HOST_WIDE_HEADERS = (b"set-cookie2", b"clear-site-data", b"service-worker-allowed")
_LOOPBACK = rb"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\])"
# A redirect would still count as coming from the site that had the link. This page makes a new start.
_REDIRECT_PAGE = (
    b"<!doctype html><script>"
    b'location.replace(location.origin + "/" + location.href.split("/").slice(4).join("/"))</script>'
)


class LocalResponse(NamedTuple):
    """A response that sandlot gives itself, without asking the box's server."""

    status: int
    headers: Headers
    body: bytes = b""


class AdmittedRequest(NamedTuple):
    """A request as the box's server gets it."""

    path: bytes
    headers: Headers
    host: bytes
    prefix: bytes
    """The secret that this client puts before each path. It is empty for a browser."""


class AccessDenied(Exception):
    """The request lacks the URL's secret, or comes from another site."""


class PortAccess:
    """Checks the requests to one exposed port, and rewrites the redirects and cookies that come back."""

    def __init__(self, box_port: int, host_port: int) -> None:
        self._box_port = box_port
        self._prefix = b"/" + secrets.token_hex(16).encode()
        self._name = secrets.token_hex(16).encode() + b".localhost"
        self._cookies: dict[bytes, None] = {}
        self.url = f"http://127.0.0.1:{host_port}{self._prefix.decode()}/"

    def admit(self, target: bytes, headers: Headers) -> AdmittedRequest | LocalResponse:
        named = {name.lower(): value for name, value in headers}
        host = named.get(b"host", b"")
        name, colon, port = host.lower().partition(b":")
        own_name = hmac.compare_digest(name, self._name)
        site = named.get(b"sec-fetch-site")
        if hmac.compare_digest(target[: len(self._prefix)], self._prefix):
            # The URL ends in a slash, and what is appended to it may or may not begin with one.
            path = b"/" + target[len(self._prefix) :].removeprefix(b"/").removeprefix(b"/")
            if named.get(b"sec-fetch-mode") != b"navigate":
                return AdmittedRequest(path, self._without_foreign_cookies(headers), host, self._prefix)
            inside = b"http://" + self._name + colon + port
            if site == b"none":
                return LocalResponse(307, [(b"Location", inside + path)])
            if not own_name:
                return LocalResponse(307, [(b"Location", inside + self._prefix + path)])
            return LocalResponse(200, [(b"Content-Type", b"text/html")], _REDIRECT_PAGE)
        if not own_name or not target.startswith(b"/"):
            raise AccessDenied(
                "sandlot refused this request: its URL lacks the secret. Use the one that expose gave."
            )
        # The name is no secret from sites that the page links to. WebSockets have only an Origin.
        own = b"http://" + host
        if (site not in (b"same-origin", b"none")) if site else (named.get(b"origin", own) != own):
            raise AccessDenied(
                "sandlot refused this request: it came from another site. Open the URL that expose gave."
            )
        return AdmittedRequest(target, headers, host, b"")

    def response_headers(self, admitted: AdmittedRequest, headers: Headers) -> Headers:
        changed: Headers = []
        for name, value in headers:
            if name.lower() == b"location":
                changed.append((name, self._rewrite_location(admitted, value)))
            elif name.lower() == b"set-cookie":
                changed.append((name, self._rewrite_cookie(admitted, value)))
            elif not (admitted.prefix and name.lower() in _HOST_WIDE_HEADERS):
                changed.append((name, value))
        # Should a browser get a page here after all, it can't run script as 127.0.0.1.
        return [*changed, (b"Content-Security-Policy", b"sandbox")] if admitted.prefix else changed

    def _rewrite_location(self, admitted: AdmittedRequest, location: bytes) -> bytes:
        itself = rb"(?i)(?:http:)?//(?:%s|%s:%d)(?:/|(?=[?#]|$))" % (
            re.escape(admitted.host),
            _LOOPBACK,
            self._box_port,
        )
        if found := re.match(itself, location):
            return b"http://" + admitted.host + admitted.prefix + b"/" + location[found.end() :]
        return admitted.prefix + location if re.match(rb"/(?!/)", location) else location

    def _rewrite_cookie(self, admitted: AdmittedRequest, cookie: bytes) -> bytes:
        pair, *attributes = (part.strip() for part in cookie.split(b";"))
        digest = _digest(pair)
        self._cookies.pop(digest, None)
        self._cookies[digest] = None
        if len(self._cookies) > _MAX_COOKIES:
            del self._cookies[next(iter(self._cookies))]
        kept, path = [pair], b""
        for attribute in attributes:
            name, _, value = (part.strip() for part in attribute.partition(b"="))
            if name.lower() == b"path" and admitted.prefix:
                path = value if value.startswith(b"/") and len(value) < _MAX_COOKIE_PATH else b""
            elif name.lower() != b"domain":
                kept.append(attribute)
        return b"; ".join(
            [*kept, b"Path=" + admitted.prefix + path.rstrip(b"/")] if admitted.prefix else kept
        )

    def _without_foreign_cookies(self, headers: Headers) -> Headers:
        """Keep only cookies that the box's server set. Values must match too, since names can collide."""
        sent = b";".join(value for name, value in headers if name.lower() == b"cookie").split(b";")
        own = b"; ".join(pair.strip() for pair in sent if _digest(pair) in self._cookies)
        others = [header for header in headers if header[0].lower() != b"cookie"]
        return [*others, (b"Cookie", own)] if own else others


def _digest(pair: bytes) -> bytes:
    name, _, value = pair.partition(b"=")
    return hashlib.sha256(name.strip() + b"=" + value.strip()).digest()
