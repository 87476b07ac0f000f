"""This machine's apt sources, keys and pins, as files for the default box, without logins or comments.

Sources on Debian's and Ubuntu's own hosts say nothing about the machine, so every such box has them. The
others may name private hosts, and come only with `@apt`.
"""

import base64
import contextlib
import glob
import hashlib
import os
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from ..base import public_files
from .decoding import read_settings

_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
# Some services put a customer's token in the path. A snapshot's time, such as 20250520T000000Z, is none.
TOKEN_IN_URL = re.compile(r"\?|/(?!\d{8}T\d{6}Z)[^/]*?(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}", re.IGNORECASE)
_UUID = re.compile(r"/[\da-f-]{36}", re.IGNORECASE)
# Ubuntu's `esm` is for subscribers.
_OFFICIAL_URL = re.compile(r"https?://(?!esm\.)([\w-]+\.)*(debian\.org|ubuntu\.com)(/.*)?")
_OFFICIAL_KEY = re.compile(r"/etc/apt/trusted\.gpg\.d/(debian-archive|ubuntu-keyring|ubuntu-archive)-.*")
_SIGNED_BY = re.compile(r"signed-by[=:][ \t]*([^\]\n]*)", re.IGNORECASE)
_MIRROR_LIST = "mirror+file:"


class _Source(NamedTuple):
    """A line of a `.list` file, or a paragraph of a `.sources` file."""

    file: str
    text: str
    urls: list[str]

    def mirror_lists(self) -> dict[str, list[str]]:
        """The files that it takes its mirrors from, and the lines of each that a box may have."""
        named = (url.removeprefix(_MIRROR_LIST) for url in self.urls if url.startswith(_MIRROR_LIST))
        paths = (f"/{path.lstrip('/')}" for path in named)
        return {path: [x for x in _lines(path) if x and _is_shareable(x.split()[0])] for path in paths}

    def key_files(self) -> list[str]:
        """The paths of its keys, except those in /usr, which a box sees as they are."""
        paths = re.findall(r"(?<![^\s,])/[^\s,]+", " ".join(_SIGNED_BY.findall(self.text)))
        return [path for path in paths if not path.startswith("/usr/")]

    def is_official(self) -> bool:
        urls = [url for url in self.urls if not url.startswith(_MIRROR_LIST)]
        urls += [line.split()[0] for lines in self.mirror_lists().values() for line in lines]
        return bool(urls) and all(map(_OFFICIAL_URL.fullmatch, urls))


def official_files() -> dict[str, str | bytes]:
    """The sources on Debian's and Ubuntu's hosts, and their keys, by the paths that they have here."""
    files: dict[str, str] = {}
    keys = list(filter(_OFFICIAL_KEY.fullmatch, glob.glob("/etc/apt/trusted.gpg.d/*")))
    for source in filter(_Source.is_official, _sources()):
        files[source.file] = files.get(source.file, "") + source.text
        files |= {path: "\n".join([*lines, ""]) for path, lines in source.mirror_lists().items()}
        keys += source.key_files()
    return {**files, **{path: key for path in keys if (key := public_files.read(path))}}


def other_files(mark: str) -> dict[str, str]:
    """The rest, by path, each with the words `mark` in a comment. One with no content is not needed."""
    texts = {f"/etc/apt/sources.list.d/host{suffix}": "" for suffix in (".list", ".sources")}
    trusted = sorted(glob.glob("/etc/apt/trusted.gpg.d/*.[ag][sp][cg]"))
    others = [path for path in ("/etc/apt/trusted.gpg", *trusted) if not _OFFICIAL_KEY.fullmatch(path)]
    keys = {"/etc/apt/trusted.gpg.d/host.asc": _armored(others, mark)}
    for source in _sources():
        if source.is_official():
            continue
        text = source.text
        for path in source.key_files():
            # apt tells an armored key by its name.
            renamed = f"/etc/apt/keyrings/host-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}.asc"
            keys[renamed], text = _armored([path], mark), text.replace(path, renamed)
        texts[f"/etc/apt/sources.list.d/host{os.path.splitext(source.file)[1]}"] += text
        texts |= {path: "\n".join([*lines, ""]) for path, lines in source.mirror_lists().items()}
    pins = sorted(glob.glob("/etc/apt/preferences.d/*"))
    pins = ["/etc/apt/preferences", *(path for path in pins if os.path.splitext(path)[1] in ("", ".pref"))]
    texts["/etc/apt/preferences.d/host"] = "\n\n".join("\n".join(_lines(path)) for path in pins).strip()
    return keys | {path: text and f"# {mark}\n{text.rstrip()}\n" for path, text in texts.items()}


def _sources() -> Iterator[_Source]:
    """Yield the sources that a box can reach, and may know the address of."""
    found = []
    for file in ("/etc/apt/sources.list", *sorted(glob.glob("/etc/apt/sources.list.d/*.list"))):
        found += [_Source(file, f"{x}\n", re.sub(r"\[.*?\]", "", x).split()[1:2]) for x in _lines(file)]
    for file in sorted(glob.glob("/etc/apt/sources.list.d/*.sources")):
        for text in "\n".join(_lines(file)).split("\n\n"):
            urls = " ".join(re.findall(r"(?im)^URIs:(.*(?:\n[ \t].*)*)", text)).split()
            found.append(_Source(file, text.strip("\n") + "\n\n", urls))
    for source in found:
        if source.urls and all(url.startswith(_MIRROR_LIST) or _is_shareable(url) for url in source.urls):
            yield source


def _lines(path: str) -> list[str]:
    try:
        text = read_settings(public_files.read(path) or b"", path)
    except ValueError:
        # The host's apt can't read it either.
        return []
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    return [_LOGIN.sub("", line.partition(" #")[0]).rstrip() for line in lines]


def _is_shareable(url: str) -> bool:
    found = re.fullmatch(r"(?:mirror\+)?https?://[^/]+(.*)", url)
    return found is not None and not (TOKEN_IN_URL.search(found[1]) or _UUID.search(found[1]))


def _armored(paths: list[str], comment: str) -> str:
    """Put the keys in these files, binary or armored, in one armored block. Empty if there are none."""
    packets = b""
    for content in filter(None, map(public_files.read, paths)):
        blocks = re.findall(rb"(?s)-----BEGIN PGP PUBLIC.*?\n\s*\n(.*?)\n[=-](?!=?\s)", content)
        with contextlib.suppress(ValueError):
            packets += b"".join(map(base64.b64decode, blocks)) if blocks else content
    body = "\n".join(textwrap.wrap(base64.b64encode(packets).decode(), 64))
    block = "PGP PUBLIC KEY BLOCK-----"
    return body and f"-----BEGIN {block}\nComment: {comment}\n\n{body}\n-----END {block}\n"
