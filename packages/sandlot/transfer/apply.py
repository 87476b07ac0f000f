"""Apply: check that the host's files are as the changes expect, and then write the changes."""

import os

from ..base.errors import Conflict
from .baselines.baseline import Version
from .host.preflight import ChangeMap, Preflight, new_symlinks
from .host.protected_paths import ProtectedPaths
from .host.tree import HostTree
from .host.update import HostUpdate
from .paths import quoted


class ApplyOperation:
    """One apply of some changes to the folder that was pushed."""

    def __init__(self, tree: HostTree, changes: ChangeMap) -> None:
        if not os.path.isdir(tree.root) or os.path.realpath(tree.root) != tree.root:
            raise Conflict(f"The pushed folder {quoted([tree.root])} has been moved or deleted. Put it back.")
        self._tree = tree
        self._changes = changes
        self._preflight = Preflight(tree, changes)
        self.update = HostUpdate("apply", tree, self._preflight.spelling)
        self.already: dict[bytes, Version | None] = {}
        """The paths that matched the box before this began."""

    @property
    def done(self) -> dict[bytes, Version | None]:
        """The paths that now match the box, even if the rest was interrupted."""
        done = dict(self.already)
        for path, written in self.update.done.items():
            new = self._changes[path].new
            done[path] = new._replace(host=written.host) if new and written else None
        return done

    def run(self) -> None:
        preflight, update = self._preflight, self.update
        self._check()
        self.already = {path: each.new for path, each in self._changes.items() if path not in preflight.todo}
        if not preflight.todo:
            return
        with update.begin(preflight.todo):
            for path, change in preflight.todo.items():
                if new := change.after:
                    # On the disk before it replaces anything, so that a power cut leaves a whole file.
                    durable = change.old is not None
                    update.put_file(path, new.mode, new.size, change.mtime, new.chunks(), durable=durable)
                elif change.new:
                    update.put_folder(path, change.new.mode, change.mtime)
            # The backup has all that the baseline knew of each file, so that an undo can restore that too.
            known = {path: change.old.equivalent for path, change in preflight.todo.items() if change.old}
            found = preflight.found.items()
            update.commit(
                {path: old and old._replace(equivalent=known.get(path, b"")) for path, old in found}
            )

    def _check(self) -> None:
        if edited := self._preflight.edited():
            raise Conflict(
                f"{quoted(edited)} in {quoted([self._tree.root])} changed since the push, so nothing was "
                "written. Apply the other paths, and merge these from the patch."
            )
        self._preflight.check_obstacles("Move it, or apply its own change too.")
        links = new_symlinks(self._preflight.todo)
        for path, why in ProtectedPaths(self._tree).refused_symlinks(links, lambda: None).items():
            raise Conflict(f"{quoted([path])} can't be written: {why}. Nothing was. Apply the other paths.")
