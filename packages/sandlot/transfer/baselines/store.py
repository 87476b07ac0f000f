"""Baselines on disk: those of a box that is kept or that several processes use, and those of a snapshot."""

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import MappingProxyType

from ...base.errors import Unsupported
from ...state import locks
from ...state.files import save_json
from . import serialization
from .baseline import Baseline, BaselineMap
from .content_pack import ContentPack

FORMAT = 2
_CONTENT = "content"
# Below this, versions that nothing names any more are not worth a rewrite.
_SLACK = 1 << 20
# Enough of an index to hold its revision, which no other index has.
_HEAD_SIZE = 64


class BaselineStore:
    """A folder with an index and a file of content. A save adds to both, so it costs only what has changed.

    Once most of either is out of date, what is left moves to a new file. Old content is unlinked and never
    changed, so a fork or a `Changes` that has it open can still read it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = folder / "index.jsonl"
        # Format 1 is one record, in a file of this name. The first save replaces it.
        self._format_1_index = folder / "index.json"
        self._pack: ContentPack | None = None
        self._known: BaselineMap = MappingProxyType({})
        self._generation = 0
        self._head = b""
        self._read_to = 0
        # The sizes past which the index and the content may be mostly out of date.
        self._index_limit = self._content_limit = 0
        # `load` takes no file lock, and may change the pack.
        self._lock = threading.RLock()

    @property
    def pack(self) -> ContentPack:
        with self._lock:
            self._pack = self._pack or ContentPack(self._folder / _CONTENT)
            return self._pack

    @contextlib.contextmanager
    def locked(self, check: Callable[[], None]) -> Iterator[None]:
        """Hold the folder's lock, which keeps other processes from saving."""
        while (lock := locks.take(self._folder)) is None:
            if not self._folder.is_dir():
                # The box has ended, and taken its folder with it. There is nowhere left for a named file.
                self._pack = self._pack or ContentPack()
                yield
                return
            check()
            time.sleep(0.02)
        with contextlib.ExitStack() as stack:
            stack.callback(locks.release, lock)
            # What a failed push had yet to write would later overwrite another process's content.
            stack.callback(self._seek_end)
            self._seek_end()
            yield

    def load(self) -> tuple[BaselineMap, int] | None:
        """The baselines and their generation. None if none were ever saved."""
        with self._lock:
            # Another process may replace the index, or move the content, between any two steps.
            for index in (self._index, self._format_1_index, self._index, self._index):
                try:
                    self._read(index)
                    return self._known, self._generation
                except FileNotFoundError:
                    continue
                except (ValueError, TypeError, KeyError, AttributeError):
                    break
            self._head, self._index_limit = b"", 0
            for index in filter(Path.exists, (self._index, self._format_1_index)):
                raise Unsupported(
                    f"{index} is damaged, or was made by a later sandlot. Delete it, and push again."
                )
            return None

    def save(self, baselines: BaselineMap, generation: int) -> BaselineMap:
        """Under the lock: save baselines. Returns the same ones, with their content in this store."""
        with self._lock, contextlib.suppress(FileNotFoundError):
            revision, pack = os.urandom(8).hex(), self.pack
            if pack.end > self._content_limit:
                self._content_limit = 2 * _size(baselines) + _SLACK
            moved = pack.end > self._content_limit or not pack.is_at(pack.path)
            if moved:
                pack = ContentPack(self._folder / f"{_CONTENT}-{revision}")
            known = {} if moved else self._known.copy()
            changed = {
                root: _copied_to(pack, each)
                for root, each in baselines.items()
                if each is not known.get(root)
            }
            stored = MappingProxyType(baselines | changed)
            pack.flush(durable=True)
            if moved or self._read_to >= self._index_limit or self._index.stat().st_size != self._read_to:
                self._rewrite(revision, pack, stored, generation)
            else:
                gone = known.keys() - stored.keys()
                before = {root: known[root] for root in (*changed, *gone) if root in known}
                self._append(serialization.encode(before, changed), generation)
            self._pack, self._known, self._generation = pack, stored, generation
            return self._known
        # The box has ended meanwhile.
        return baselines

    def _rewrite(self, revision: str, pack: ContentPack, baselines: BaselineMap, generation: int) -> None:
        assert pack.path is not None
        head = {"format": FORMAT, "revision": revision, "content": pack.path.name, "generation": generation}
        save_json(self._index, {**head, "baselines": serialization.encode({}, baselines)})
        self._head, self._read_to = json.dumps(head).encode()[:_HEAD_SIZE], self._index.stat().st_size
        self._index_limit = 2 * self._read_to + _SLACK
        for old in {self._format_1_index, *self._folder.glob(f"{_CONTENT}*")} - {pack.path}:
            old.unlink(missing_ok=True)

    def _append(self, changes: dict[str, object], generation: int) -> None:
        record = {"generation": generation, "baselines": changes}
        with self._index.open("ab") as file:
            file.write(b"\n" + json.dumps(record).encode())
            file.flush()
            os.fsync(file.fileno())
            self._read_to = file.tell()

    def _read(self, index: Path) -> None:
        """Take in the records that are new to this process."""
        with index.open("rb") as file:
            head = file.read(_HEAD_SIZE)
            read_to = self._read_to if head == self._head else 0
            file.seek(read_to)
            first, *later = file.read().split(b"\n")
        if read_to and not later:
            return
        baselines, generation = dict(self._known), self._generation
        pack, limit = self._pack, self._index_limit
        if not read_to:
            record, baselines, read_to = json.loads(first), {}, len(first)
            if record["format"] not in (1, FORMAT):
                raise ValueError
            content = self._folder / record.get("content", _CONTENT)
            pack = pack if pack and pack.is_at(content) else ContentPack(content, create=False)
            serialization.decode(baselines, record["baselines"], pack)
            generation, limit = int(record["generation"]), 2 * read_to + _SLACK if index == self._index else 0
        assert pack is not None
        for line in later:
            try:
                record = json.loads(line)
            except ValueError:
                if line is not later[-1]:
                    raise
                # It is being written, or its writer was killed. The next save then starts a new index.
                break
            serialization.decode(baselines, record["baselines"], pack)
            generation, read_to = int(record["generation"]), read_to + 1 + len(line)
        self._known, self._generation, self._pack = MappingProxyType(baselines), generation, pack
        self._head, self._read_to, self._index_limit = head, read_to, limit

    def _seek_end(self) -> None:
        with self._lock:
            if self._pack:
                self._pack.seek_end()


def _size(baselines: BaselineMap) -> int:
    groups = (group for each in baselines.values() for group in (each.entries, each.others))
    return sum(entry.size for group in groups for entry in group.values() if entry.pack)


def _copied_to(pack: ContentPack, baseline: Baseline) -> Baseline:
    """The same baseline, with its content copied to `pack`."""
    entries, others = dict(baseline.entries), dict(baseline.others)
    for group in (entries, others):
        for path, entry in group.items():
            if entry.pack is not None and entry.pack is not pack:
                group[path] = entry._replace(pack=pack, offset=pack.end)
                for chunk in entry.chunks():
                    pack.add(chunk)
    return dataclasses.replace(baseline, entries=entries, others=others)
