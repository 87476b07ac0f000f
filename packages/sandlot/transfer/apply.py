"""Apply: check that the host is as a set of changes expects, before anything is written."""

import os
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from ..base.errors import Conflict
from ..guest import sync_wire as wire
from .baselines.baseline import Entry, same
from .protected_paths import Guard
from .report import some
from .spelling import Spelling
from .tree import Tree
from .update import Update


class Change(NamedTuple):
    old: Entry | None
    new: Entry | None
    mtime: int

    @property
    def before(self) -> Entry | None:
        """The old file or link. To a patch, a folder is nothing."""
        return self.old if self.old and self.old.kind != wire.FOLDER else None

    @property
    def after(self) -> Entry | None:
        return self.new if self.new and self.new.kind != wire.FOLDER else None


class Survey:
    """What a host folder has at the paths of some changes."""

    def __init__(self, tree: Tree, changes: Mapping[bytes, Change]) -> None:
        self.spelling = Spelling(tree)
        self._tree = tree
        self._changes = changes
        found = {path: tree.entry(path) if self._is_itself(path) else None for path in changes}
        self.todo = {path: change for path, change in changes.items() if not same(found[path], change.new)}
        self.found = {path: found[path] for path in self.todo}

    def edited(self) -> list[bytes]:
        """The paths that have neither their old state nor their new one."""
        return [path for path, change in self.todo.items() if not _expected(self.found[path], change)]

    def check_room(self, advice: str) -> None:
        """Raise `Conflict` if something that is to stay is where a new path must go."""
        tree, todo = self._tree, self.todo
        coming = [path for path, change in self._changes.items() if change.new]
        self.spelling.check_distinct(coming)
        blockers = []
        for path in filter(todo.__contains__, coming):
            obstacle = tree.obstacle(path)
            if obstacle and self.spelling.on_disk(obstacle) not in todo:
                blockers.append(obstacle)
            if not self.found[path]:
                self._check_aliases(path)
            place = self.spelling.on_disk(path)
            if todo[path].after and (found := self.found.get(place)) and found.kind == wire.FOLDER:
                blockers += self._left_in(place)
        if blockers:
            where = f"{some(set(blockers))} in {some([tree.root])}"
            raise Conflict(f"{where} is in the way, so nothing was written. {advice}")

    def _is_itself(self, path: bytes) -> bool:
        """False if the disk would answer for `path` with a file that has another name."""
        stored = self.spelling.on_disk(path)
        if stored == path:
            return True
        # HFS+ decomposes each name that it is given.
        decomposed = stored == os.fsencode(unicodedata.normalize("NFD", os.fsdecode(path)))
        is_new = path in self._changes and self._changes[path].old is None
        return decomposed and not is_new and stored not in self._changes

    def _check_aliases(self, path: bytes) -> None:
        for start in (path, *wire.parents(path)):
            stored = self.spelling.on_disk(start)
            leaving = stored in self.todo and not self.todo[stored].new
            if not self._is_itself(start) and not leaving and self._tree.status(start):
                raise self.spelling.clash([start, stored])

    def _left_in(self, folder: bytes) -> list[bytes]:
        left, pending = [], [folder]
        while pending:
            for path in self._tree.children(pending.pop()):
                if path not in self.todo:
                    left.append(path)
                elif (found := self.found[path]) and found.kind == wire.FOLDER:
                    pending.append(path)
        return left


class Application:
    """One apply of some changes to the folder that was pushed."""

    def __init__(self, tree: Tree, changes: Mapping[bytes, Change]) -> None:
        if not os.path.isdir(tree.root) or os.path.realpath(tree.root) != tree.root:
            raise Conflict(f"The pushed folder {some([tree.root])} has been moved or deleted. Put it back.")
        self._tree = tree
        self._changes = changes
        self._survey = Survey(tree, changes)
        self.update = Update("apply", tree, self._survey.spelling)
        self.already: dict[bytes, Entry | None] = {}
        """What the host had as the box does before this began."""

    @property
    def done(self) -> dict[bytes, Entry | None]:
        """What the host now has as the box does, even if the rest was interrupted."""
        done = dict(self.already)
        for path, landed in self.update.done.items():
            new = self._changes[path].new
            done[path] = new._replace(host=landed.host) if new and landed else None
        return done

    def run(self) -> None:
        survey, update = self._survey, self.update
        self._check()
        self.already = {path: change.new for path, change in self._changes.items() if path not in survey.todo}
        if not survey.todo:
            return
        with update.begin(survey.todo):
            for path, change in survey.todo.items():
                if new := change.after:
                    # On the disk before it replaces anything, so that a power cut leaves a whole file.
                    durable = change.old is not None
                    update.put_file(path, new.mode, new.size, change.mtime, new.pieces(), durable=durable)
                elif change.new:
                    update.put_folder(path, change.new.mode, change.mtime)
            # The backup has all that the baseline knew of each file, so that an undo can restore that too.
            known = {path: change.old.equivalent for path, change in survey.todo.items() if change.old}
            found = survey.found.items()
            update.commit(
                {path: old and old._replace(equivalent=known.get(path, b"")) for path, old in found}
            )

    def _check(self) -> None:
        if edited := self._survey.edited():
            raise Conflict(
                f"{some(edited)} in {some([self._tree.root])} changed since the push, so nothing was "
                "written. Apply the other paths, and merge these from the patch."
            )
        self._survey.check_room("Move it, or apply its own change too.")
        links = {
            path: b"".join(change.after.pieces())
            for path, change in self._survey.todo.items()
            if change.after and change.after.kind == wire.LINK
        }
        for path, why in Guard(self._tree).bad_links(links, lambda: None).items():
            raise Conflict(f"{some([path])} can't be written: {why}. Nothing was. Apply the other paths.")


def _expected(found: Entry | None, change: Change) -> bool:
    # A file and a folder can't swap in one step, so an interrupted transfer may have left neither.
    swap = change.old and change.new and not (change.before and change.after)
    return same(found, change.old) or (found is None and bool(swap))
