"""Who may reach an exposed port, and what is changed in requests and answers on the way.

Cookies ignore ports, so a page on 127.0.0.1 shares them with every other local service. A port therefore has
two doors, each with a secret of its own:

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

_MOST_COOKIES = 4096
# Browsers ignore a longer attribute, and would then choose a path by themselves.
_LONGEST_COOKIE_PATH = 512
# At the programs' door, these would act on all of 127.0.0.1.
_FOR_THE_WHOLE_HOST = (b"set-cookie2", b"clear-site-data", b"service-worker-allowed")
_LOOPBACK = rb"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\])"
# A redirect would still count as coming from the site that had the link. This page makes a new start.
_STEP_INSIDE = (
    b"<!doctype html><script>"
    b'location.replace(location.origin + "/" + location.href.split("/").slice(4).join("/"))</script>'
)


class Answer(NamedTuple):
    """What is said in the server's stead."""

    status: int
    headers: Headers
    body: bytes = b""


class Entry(NamedTuple):
    """A request as the box's server gets it."""

    path: bytes
    headers: Headers
    host: bytes
    prefix: bytes
    """What this client puts before each path. Nothing at the browsers' door."""


class Shut(Exception):
    pass


class Doors:
    def __init__(self, box_port: int, host_port: int) -> None:
        self._box_port = box_port
        self._prefix = b"/" + secrets.token_hex(16).encode()
        self._name = secrets.token_hex(16).encode() + b".localhost"
        self._cookies: dict[bytes, None] = {}
        self.url = f"http://127.0.0.1:{host_port}{self._prefix.decode()}/"

    def admit(self, target: bytes, headers: Headers) -> Entry | Answer:
        named = {name.lower(): value for name, value in headers}
        host = named.get(b"host", b"")
        name, colon, port = host.lower().partition(b":")
        own_name = hmac.compare_digest(name, self._name)
        site = named.get(b"sec-fetch-site")
        if hmac.compare_digest(target[: len(self._prefix)], self._prefix):
            # The URL ends in a slash, and what is appended to it may or may not begin with one.
            path = b"/" + target[len(self._prefix) :].removeprefix(b"/").removeprefix(b"/")
            if named.get(b"sec-fetch-mode") != b"navigate":
                return Entry(path, self._without_foreign_cookies(headers), host, self._prefix)
            inside = b"http://" + self._name + colon + port
            if site == b"none":
                return Answer(307, [(b"Location", inside + path)])
            if not own_name:
                return Answer(307, [(b"Location", inside + self._prefix + path)])
            return Answer(200, [(b"Content-Type", b"text/html")], _STEP_INSIDE)
        if not own_name or not target.startswith(b"/"):
            raise Shut(
                "sandlot refused this request: its URL lacks the secret. Use the one that expose gave."
            )
        # The name is no secret from sites that the page links to. WebSockets have only an Origin.
        own = b"http://" + host
        if (site not in (b"same-origin", b"none")) if site else (named.get(b"origin", own) != own):
            raise Shut(
                "sandlot refused this request: it came from another site. Open the URL that expose gave."
            )
        return Entry(target, headers, host, b"")

    def answer_headers(self, entry: Entry, headers: Headers) -> Headers:
        changed: Headers = []
        for name, value in headers:
            if name.lower() == b"location":
                changed.append((name, self._relocated(entry, value)))
            elif name.lower() == b"set-cookie":
                changed.append((name, self._confined(entry, value)))
            elif not (entry.prefix and name.lower() in _FOR_THE_WHOLE_HOST):
                changed.append((name, value))
        # Should a browser get a page here after all, it can't run script as 127.0.0.1.
        return [*changed, (b"Content-Security-Policy", b"sandbox")] if entry.prefix else changed

    def _relocated(self, entry: Entry, location: bytes) -> bytes:
        itself = rb"(?i)(?:http:)?//(?:%s|%s:%d)(?:/|(?=[?#]|$))" % (
            re.escape(entry.host),
            _LOOPBACK,
            self._box_port,
        )
        if found := re.match(itself, location):
            return b"http://" + entry.host + entry.prefix + b"/" + location[found.end() :]
        return entry.prefix + location if re.match(rb"/(?!/)", location) else location

    def _confined(self, entry: Entry, cookie: bytes) -> bytes:
        pair, *attributes = (part.strip() for part in cookie.split(b";"))
        self._cookies.pop(digest := _digest(pair), None)
        self._cookies[digest] = None
        if len(self._cookies) > _MOST_COOKIES:
            del self._cookies[next(iter(self._cookies))]
        kept, path = [pair], b""
        for attribute in attributes:
            name, _, value = (part.strip() for part in attribute.partition(b"="))
            if name.lower() == b"path" and entry.prefix:
                path = value if value.startswith(b"/") and len(value) < _LONGEST_COOKIE_PATH else b""
            elif name.lower() != b"domain":
                kept.append(attribute)
        return b"; ".join([*kept, b"Path=" + entry.prefix + path.rstrip(b"/")] if entry.prefix else kept)

    def _without_foreign_cookies(self, headers: Headers) -> Headers:
        """The value must match too, or a server could get at a cookie by setting one of the same name."""
        sent = b";".join(value for name, value in headers if name.lower() == b"cookie").split(b";")
        own = b"; ".join(pair.strip() for pair in sent if _digest(pair) in self._cookies)
        others = [header for header in headers if header[0].lower() != b"cookie"]
        return [*others, (b"Cookie", own)] if own else others


def _digest(pair: bytes) -> bytes:
    name, _, value = pair.partition(b"=")
    return hashlib.sha256(name.strip() + b"=" + value.strip()).digest()
