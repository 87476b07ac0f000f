"""Copies the host's apt sources, keyrings and pins, without their credentials or comments."""

import glob
import re
from pathlib import Path

from ....model.decoding import read_settings
from . import public

_KEYS_AND_PINS = ("trusted.gpg", "trusted.gpg.d/*", "preferences", "preferences.d/*")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
# Some services put a customer's token in the path. A snapshot's time, such as 20250520T000000Z, is none.
_TOKEN = re.compile(
    r"\?|/(?!\d{8}T\d{6}Z)[^/]*?(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|/[\da-f-]{36}", re.IGNORECASE
)
_MIRROR_LIST = "mirror+file:"


def copy(root: Path) -> None:
    for pattern in _KEYS_AND_PINS:
        for path in glob.glob(f"/etc/apt/{pattern}"):
            _copy_content(root, path)
    for path in ("/etc/apt/sources.list", *glob.glob("/etc/apt/sources.list.d/*.list")):
        lines = [
            line for line in _lines(path) if _admit(root, re.sub(r"\[.*?\]", "", line).split()[1:2], line)
        ]
        _write(root, path, lines, "\n")
    for path in glob.glob("/etc/apt/sources.list.d/*.sources"):
        paragraphs = [
            text.strip("\n")
            for text in "\n".join(_lines(path)).split("\n\n")
            if _admit(root, " ".join(re.findall(r"(?im)^URIs:(.*(?:\n[ \t].*)*)", text)).split(), text)
        ]
        _write(root, path, paragraphs, "\n\n")


def _lines(path: str) -> list[str]:
    try:
        text = read_settings(public.read(path) or b"", path)
    except ValueError:
        # The host's apt can't read it either.
        return []
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    return [_LOGIN.sub("", line.partition(" #")[0]).rstrip() for line in lines]


def _admit(root: Path, urls: list[str], entry: str) -> bool:
    """Whether the box gets a source. If so, this copies the files that the entry names."""
    if not urls or not all(url.startswith(_MIRROR_LIST) or _is_shareable(url) for url in urls):
        return False
    for url in urls:
        if url.startswith(_MIRROR_LIST):
            path = "/" + url.removeprefix(_MIRROR_LIST).lstrip("/")
            _write(
                root, path, [line for line in _lines(path) if line and _is_shareable(line.split()[0])], "\n"
            )
    for value in re.findall(r"(?i)signed-by[=:]\s*([^\]\n]*)", entry):
        for path in re.findall(r"(?<![^\s,])/[^\s,]+", value):
            _copy_content(root, path)
    return True


def _is_shareable(url: str) -> bool:
    """Whether a box can reach a source, and may know its address."""
    found = re.fullmatch(r"(?:mirror\+)?https?://[^/]+(.*)", url)
    return found is not None and not _TOKEN.search(found[1])


def _copy_content(root: Path, path: str) -> None:
    # The box sees /usr as it is.
    if not path.startswith("/usr/") and (content := public.read(path)) is not None:
        public.write(root, path, content)


def _write(root: Path, path: str, entries: list[str], separator: str) -> None:
    if entries:
        public.write(root, path, separator.join(entries) + "\n")
