"""Predicting what git in the box writes for an unedited file, as after `git reset --hard`.

Line endings, `ident`, encodings, filters and permissions can all make that differ from the host's file.
"""

import os
import re
from collections.abc import Iterable, Mapping

from ...guest import sync_wire as wire
from .repository import Git, GitConfig

CONVERSIONS = frozenset((b"ident", b"working-tree-encoding", b"text", b"crlf", b"eol"))
"""The attributes that `may_convert` goes by."""
_BARE_LF = re.compile(rb"(?<!\r)\n")


def attributes(git: Git, paths: Iterable[bytes]) -> dict[bytes, dict[bytes, bytes]]:
    """The attributes of those paths that have any."""
    fields = git.run("check-attr", "--all", "--stdin", "-z", stdin=_list(paths)).split(b"\0")[:-1]
    found: dict[bytes, dict[bytes, bytes]] = {}
    for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        found.setdefault(path, {})[name] = value
    return found


def converts_line_endings(config: GitConfig) -> bool:
    """Whether git may convert even a file that has none of `CONVERSIONS`."""
    return config.is_true(b"core.autocrlf") or config.get(b"core.autocrlf").lower() == b"input"


def may_convert(config: GitConfig, given: Mapping[bytes, bytes], start: bytes, size: int) -> bool:
    """False if git would surely write a file as it is. `start` is the first part of its content."""
    if given.get(b"ident") == b"set" or given.get(b"working-tree-encoding", b"unset") != b"unset":
        return True
    text = given.get(b"text") or given.get(b"crlf")
    crlf, to_lf = config.is_true(b"core.autocrlf"), config.get(b"core.autocrlf").lower() == b"input"
    if text == b"unset" or not (text or crlf or to_lf or b"eol" in given):
        return False
    if size > len(start):
        return text not in (None, b"auto") or b"eol" in given or b"\0" not in start
    if b"\r\n" in start and _BARE_LF.search(start):
        return True
    ending = b"crlf" if crlf else b"lf" if to_lf else config.get(b"core.eol").lower()
    if given.get(b"eol", ending) == b"crlf" and text != b"input":
        return bool(_BARE_LF.search(start))
    return b"\r\n" in start


def checkout_digests(git: Git, from_files: list[bytes], from_index: list[bytes]) -> dict[bytes, bytes]:
    """Stage some files, check them out again with others, and give the digests of what git wrote.

    `git` must be on a scratch repository with the box's index and settings, and no filters.
    """
    assert git.repository is not None
    if not from_files and not from_index:
        return {}
    folder = os.path.join(git.repository.own, b"checkout/")
    git.run("update-index", "--add", "--replace", "-z", "--stdin", stdin=_list(from_files))
    git.run(
        "checkout-index", b"--prefix=" + folder, "-f", "-z", "--stdin", stdin=_list(from_files + from_index)
    )
    digests = {}
    for path in from_files + from_index:
        with open(folder + path, "rb") as file:
            digests[path] = wire.digest_file(file.fileno(), os.fstat(file.fileno()).st_size, git.check)
    return digests


def _list(paths: Iterable[bytes]) -> bytes:
    return b"".join(path + b"\0" for path in paths)
