"""Baselines in an exported snapshot: a line of JSON, and then their content. All of this blocks.

They name no folder on any host. On a load, each gets a `local` that can't exist, so that a diff works, and
nothing is ever applied to a folder that the archive chose.
"""

import json
import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import IO

from ...base.errors import InvalidArgument, TooLarge
from ...guest import sync_wire as wire
from ..paths import relative
from . import serialization
from .baseline import NO_FOLDER, Baseline, BaselineMap, Version, plain_mode
from .content_pack import ContentPack

_MAX_INDEX = 256 << 20
_MAX_VALUES = 10_000_000
_MAX_RULES = 4 << 20
_NO_STAMP = b"0 0 0 0 0"
_STAMP = re.compile(rb"(\d{1,10} \d{1,20} -?\d{1,30}) .*")
_DIGEST = re.compile(rb"[0-9a-z ]{0,200}")
_RULE_KINDS = {b"include", b"exclude", b"ignorecase", b".sandlotignore", b".gitignore", b"info/exclude"}
_RULE_KINDS |= {b"excludesFile"}


def write(baselines: BaselineMap, into: IO[bytes]) -> None:
    """Write what a diff needs of these baselines."""
    stored: list[Version] = []
    end = 0

    def place(entry: Version) -> Version:
        nonlocal end
        if entry.pack is None:
            return _without_stamps(entry)
        stored.append(entry)
        end += entry.size
        return _without_stamps(entry)._replace(offset=end - entry.size)

    portable: dict[bytes, Baseline] = {}
    for root, baseline in sorted(baselines.items(), key=lambda item: (item[0] != b".", item[0])):
        # A folder that was pushed as a part of another must stay one.
        parts = (
            os.path.join(outer.local, path)
            for key, outer in portable.items()
            if (path := relative(root, key)) and os.path.join(baselines[key].local, path) == baseline.local
        )
        entries, others = ({path: place(each) for path, each in group.items()} for group in _groups(baseline))
        portable[root] = Baseline(next(parts, b"%d" % len(portable)), entries, baseline.rules, others)
    index = json.dumps(serialization.encode({}, portable)).encode()
    _check_size(index)
    into.write(index + b"\n")
    for entry in stored:
        into.writelines(entry.chunks())


def read(file: IO[bytes]) -> BaselineMap:
    """Read and check untrusted baselines."""
    index, pack = file.readline(_MAX_INDEX), ContentPack()
    _check_size(index)
    while piece := file.read(wire.CHUNK):
        pack.add(piece)
    found: dict[bytes, Baseline] = {}
    try:
        records = json.loads(index)
        # They are compiled as they are decoded.
        if len(json.dumps([record.get("rules") for record in records.values()])) > _MAX_RULES:
            raise ValueError
        serialization.decode(found, records, pack)
        checked = {root: _checked(root, baseline, pack.end) for root, baseline in found.items()}
        groups = (group for baseline in checked.values() for group in _groups(baseline))
        # Or many files could name the same content, which is copied for each.
        if sum(entry.size for group in groups for entry in group.values() if entry.pack) > pack.end:
            raise ValueError
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, re.error):
        raise InvalidArgument("It is damaged: its record of what was pushed is not well formed.") from None
    return MappingProxyType(checked)


def _check_size(index: bytes) -> None:
    # A value takes far more memory than its text does.
    if len(index) >= _MAX_INDEX or sum(map(index.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise TooLarge("The list of the files that were pushed to it has over a million, or over 256 MiB.")


def _checked(root: bytes, baseline: Baseline, content_size: int) -> Baseline:
    def check(path: bytes, entry: Version) -> Version:
        numbers = entry.mode, entry.size, entry.offset
        if not (
            _is_plain(path)
            and all(type(number) is int and 0 <= number < 1 << 62 for number in numbers)
            and entry.mode < 1 << 16
            and (entry.pack is None or entry.offset + entry.size <= content_size)
            and _DIGEST.fullmatch(entry.digest + entry.equivalent)
        ):
            raise ValueError
        return _without_stamps(entry)._replace(mode=plain_mode(entry.mode))

    kinds = {source[0] for source in baseline.rules.sources} if baseline.rules else set()
    if not root or b"\0" in root or not _is_plain(baseline.local) or not kinds <= _RULE_KINDS:
        raise ValueError
    entries, others = (
        {path: check(path, each) for path, each in group.items()} for group in _groups(baseline)
    )
    return Baseline(NO_FOLDER + baseline.local, entries, baseline.rules, others)


def _groups(baseline: Baseline) -> tuple[Mapping[bytes, Version], ...]:
    return baseline.entries, baseline.others


def _without_stamps(entry: Version) -> Version:
    """Keep a file's mode, size and time in the box. With no inode, no file matches until it has been read."""
    in_box = _STAMP.fullmatch(entry.box or b"")
    return entry._replace(host=entry.host and _NO_STAMP, box=in_box[1] + b" 0 0" if in_box else None)


def _is_plain(path: bytes) -> bool:
    return b"\0" not in path and {b"", b".", b".."}.isdisjoint(path.split(b"/"))
