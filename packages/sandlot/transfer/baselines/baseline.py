"""Baselines: the files that both sides had after the last push or apply. The host holds them."""

import posixpath
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import NamedTuple

from ...guest import sync_wire as wire
from ...guest.sync_ignore import Rules
from .content_pack import ContentPack

# A patch replaces anything larger whole, so its old content need not be kept.
MAX_TEXT_SIZE = 8 << 20
# In place of a digest, for an ignored path that a setup made. Its stamp has the time at which that ended.
MADE_BY_SETUP = b"setup"
NO_FOLDER = b"/dev/null/loaded/"
"""How `local` starts in the baselines of a loaded snapshot. Nothing can ever be below this path."""
_RULE_FILES = {b".gitignore": b".gitignore", b"info/exclude": b".git/info/exclude"}


def plain_mode(mode: int) -> int:
    """A mode without setuid, setgid or sticky bits. All symlinks have the same."""
    return wire.LINK | 0o777 if mode & wire.KIND == wire.LINK else mode & (wire.KIND | 0o777)


def is_loaded(local: bytes) -> bool:
    """Whether a baseline's `local` stands for a folder that was pushed before the snapshot was exported."""
    return local.startswith(NO_FOLDER)


def is_text(data: bytes) -> bool:
    """Whether content is text by git's rule, and small enough to keep."""
    return len(data) <= MAX_TEXT_SIZE and data.find(0, 0, 8000) < 0


class Version(NamedTuple):
    """One version of a file, symlink or folder. A side still has it if its stamp is `host` or `box`."""

    mode: int
    size: int = 0
    digest: bytes = b""
    host: bytes | None = None
    box: bytes | None = None
    pack: ContentPack | None = None
    offset: int = 0
    equivalent: bytes = b""
    """The permissions and digest of what git in the box may write for this version, such as its LF form."""

    @property
    def kind(self) -> int:
        return self.mode & wire.KIND

    def is_checkout(self, mode: int, digest: bytes, mtime: int) -> bool:
        """Whether a file in the box is this version as git has written it anew."""
        if mode & wire.KIND != wire.FILE or self.equivalent != b"%o %s" % (mode & 0o755, digest):
            return False
        return not self.is_chmod(mode, mtime)

    def is_chmod(self, mode: int, mtime: int) -> bool:
        """Whether a file in the box has another mode than this version had there, but the same time."""
        fields = (self.box or b"").split(b" ")
        return fields[0] != b"%d" % mode and fields[2:3] == [b"%d" % mtime]

    def chunks(self) -> Iterator[bytes]:
        assert self.pack is not None
        return self.pack.chunks(self.offset, self.size)

    def text(self) -> bytes | None:
        if self.pack is None or self.size > MAX_TEXT_SIZE:
            return None
        data = b"".join(self.chunks())
        return data if is_text(data) else None


def same(one: Version | None, other: Version | None) -> bool:
    """Whether two versions are equal, ignoring times and a folder's permissions."""
    if one is None or other is None:
        return one is other
    return one.kind == other.kind == wire.FOLDER or (one.mode, one.digest) == (other.mode, other.digest)


class WriteIntent(NamedTuple):
    """What a push is about to write at a path, to recognise it later. Mode 0 is a deletion."""

    mode: int
    size: int = 0
    mtime: int = 0
    own: bool = True
    """False if it came from elsewhere than the baseline's folder, and so belongs among the `others`."""


@dataclass(frozen=True)
class Baseline:
    """The baseline of one pushed file or folder, whose path on the host is `local`."""

    local: bytes
    entries: Mapping[bytes, Version]
    rules: Rules | None
    """None if a single file was pushed."""
    others: Mapping[bytes, Version]
    """What the box already had there, or was pushed there from elsewhere. A diff leaves it out."""
    pending: Mapping[bytes, WriteIntent] = field(default_factory=dict)
    """What an interrupted push may or may not have written. The next push or diff looks."""
    applies: Mapping[str, tuple[bytes, ...]] = field(default_factory=dict)
    """The backups of the transfers that have moved this baseline, each with the paths that it moved."""

    def with_writes(
        self, written: Mapping[bytes, Version], pending: Mapping[bytes, WriteIntent], *, own: bool
    ) -> "Baseline":
        """This baseline after a push. What is not from its `own` folder goes among the `others`."""
        pending = {path: intent._replace(own=own) for path, intent in pending.items()}
        if own:
            return replace(self, entries={**self.entries, **written}, pending=pending)
        return replace(self, others={**self.others, **written}, pending=pending)


BaselineMap = MappingProxyType[bytes, Baseline]


def base_folder(key: bytes, baseline: Baseline) -> bytes:
    """The folder in the box at which a baseline's paths start."""
    return key if baseline.rules is not None else posixpath.dirname(key) or b"."


def unpushed_rules(rules: Rules, pushed: Container[bytes]) -> list[tuple[bytes, bytes, bytes, list[bytes]]]:
    """The sources of the host's rules, less the files that were pushed. The box reads those as they are."""
    return [
        (kind, folder, above, patterns)
        for kind, folder, above, patterns in rules.sources
        if above or kind not in _RULE_FILES or folder + _RULE_FILES[kind] not in pushed
    ]
