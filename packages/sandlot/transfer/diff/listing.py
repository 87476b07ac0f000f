"""What a pushed folder holds in the box, divided as git would there: what counts, and what is ignored."""

import errno
import itertools
import os
import re
from collections.abc import Iterable, Mapping

from ...guest import sync_wire as wire
from ...guest.sync_ignore import Rules
from ..baselines.baseline import MADE_BY_SETUP, Baseline, unpushed_rules
from ..baselines.nesting import Nesting
from ..box import queries
from ..box.channel import TransferChannel
from ..box.commits import GIT_ENV, in_repository, is_repository
from ..box.queries import Limits, kind_of, parse
from ..paths import all_parents, within

# Tools make these on their own, and make them again. They are ignored unless a rule says otherwise.
_CACHES = [
    *(b"__pycache__/", b".pytest_cache/", b".mypy_cache/", b".ruff_cache/", b".hypothesis/", b".pytype/"),
    *(b".ipynb_checkpoints/", b".tox/", b".nox/", b".parcel-cache/", b".sass-cache/", b".ccls-cache/"),
    *(b".eslintcache", b".stylelintcache"),
]
_IN_CACHE = re.compile(
    rb"(?:\A|/)(?:%s)" % b"|".join(re.escape(name) + rb"\Z" * (name[-1:] != b"/") for name in _CACHES)
)
_OWN_RULES = (b"include", b"exclude", b".sandlotignore", b"ignorecase")
# For each folder that is given: the files that git tracks there, and then an empty name.
_LIST_TRACKED = """
for folder do
  git -C "./$folder" -c core.fsmonitor=false ls-files -z --cached 2>/dev/null
  printf '\\0'
done
"""
_REPOSITORIES_AT_ONCE = 100


def is_cache(path: bytes) -> bool:
    """Whether a path is in a well-known cache. A folder's path must end in "/"."""
    return bool(_IN_CACHE.search(path))


class BoxListing:
    """The paths in a pushed folder, and their stamps. Those of another pushed folder are left out."""

    def __init__(
        self, box: TransferChannel, root: bytes, baseline: Baseline, nesting: Nesting, limits: Limits
    ):
        self._box = box
        self._baseline = baseline
        self._is_foreign = nesting.foreign_test(baseline)
        self._above_inner = all_parents(nesting.inner)
        if not queries.enter_folder(box, root):
            raise FileNotFoundError(
                errno.ENOENT, "The pushed folder was moved or deleted in the box", os.fsdecode(root)
            )
        limit = limits.files + len(baseline.entries) + len(baseline.others)
        assert baseline.rules is not None
        # A baseline of format 1 has the rules of the pushed files too.
        rules = Rules([(b"caches", b"", b"", _CACHES), *unpushed_rules(baseline.rules, baseline.entries)])
        found = queries.scan(box, rules, limit, live=True)
        left_out = queries.left_out(box)
        known = [path for path in baseline.entries if not (self._is_foreign(path) or in_repository(path))]
        self.has_git = b".git" in found
        self.repositories = set(filter(is_repository, found))
        self.stamps = {path: found.get(path) or left_out.get(path, b"") for path in known}
        """All that was pushed, with "" if it has gone, and all else that counts."""
        self.stamps |= queries.stat(box, [path for path, stamp in self.stamps.items() if not stamp])
        # The user's own rules are the host's to enforce.
        self._own_rules = Rules(source for source in baseline.rules.sources if source[0] in _OWN_RULES)
        self.stamps |= queries.apply_rules(self._new(found), self._own_rules)
        self.hidden = self._new(left_out)
        """What is new and ignored. A folder stands for all in it that is not listed itself."""
        self._expanded: set[bytes] = set()
        # An ignored folder that holds something known may hold something new too.
        above = all_parents(self.stamps.keys() - baseline.entries.keys())
        self.expand({path: stamp for path, stamp in left_out.items() if path in self.stamps or path in above})
        self.unignore(above)
        self._follow_git(root, found)

    def expand(self, stamps: Mapping[bytes, bytes]) -> None:
        """Add what these ignored folders hold to `hidden`."""
        folders = (path for path, stamp in stamps.items() if kind_of(stamp) == wire.FOLDER)
        starts = [path for path in folders if not within(path, self._expanded)]
        self._expanded.update(starts)
        found = self._new(queries.walk(self._box, starts))
        self.hidden |= {path: stamp for path, stamp in found.items() if path not in self.stamps}

    def unignore(self, paths: Iterable[bytes]) -> dict[bytes, bytes]:
        """Move `paths`, and the folders above them, from `hidden` to `stamps`. Returns their stamps."""
        stamps = {}
        for path in paths:
            for each in (path, *wire.parents(path)):
                if each in self.hidden:
                    stamps[each] = self.stamps[each] = self.hidden.pop(each)
        return stamps

    def ignored(self) -> tuple[dict[bytes, bool], set[bytes]]:
        """The ignored paths, each with whether it is a cache, and the new folders that hold nothing else.

        Such a folder stands for what it holds, unless that is one path. A folder's entry ends in "/".
        """
        set_up = self._only_set_up()
        leaves = {
            path: is_cache(path + b"/" * (kind_of(stamp) == wire.FOLDER))
            for path, stamp in self.hidden.items()
            if path.rpartition(b"/")[0] not in self.hidden and path not in set_up
        }
        above = all_parents(leaves) - self._baseline.entries.keys()
        in_use = all_parents(self.stamps.keys() - self._baseline.entries.keys() - above)
        only_ignored = (above - in_use) & self.stamps.keys()
        groups: dict[bytes, list[bytes]] = {}
        for path in leaves:
            top = [path, *(parent for parent in wire.parents(path) if parent in only_ignored)][-1]
            groups.setdefault(top, []).append(path)
        ignored = {}
        for top, paths in groups.items():
            shown = top if len(paths) > 1 else paths[0]
            stamp = self.hidden.get(shown) or self.stamps[shown]
            if not (shown in self._baseline.others and self._baseline.others[shown].box == stamp):
                ignored[shown + b"/" * (kind_of(stamp) == wire.FOLDER)] = all(leaves[path] for path in paths)
        return ignored, only_ignored

    def _only_set_up(self) -> set[bytes]:
        """The ignored paths that the setup made, and in which nothing but caches has been written since."""
        ended = {
            path: parse(other.box).mtime
            for path, other in self._baseline.others.items()
            if other.digest == MADE_BY_SETUP and other.box and path in self.hidden
        }
        self.expand({path: self.hidden[path] for path in ended})
        earliest = min(ended.values(), default=0)
        for path, stamp in self.hidden.items() if ended else ():
            if (
                kind_of(stamp) not in (0, wire.FOLDER)
                and parse(stamp).mtime > earliest
                and not is_cache(path)
            ):
                for each in (path, *wire.parents(path)):
                    ended.pop(each, None)
        return set(ended)

    def _new(self, found: dict[bytes, bytes]) -> dict[bytes, bytes]:
        entries = self._baseline.entries
        return {
            path: stamp
            for path, stamp in found.items()
            if path not in entries and path not in self._above_inner and not self._is_foreign(path)
        }

    def _follow_git(self, root: bytes, found: dict[bytes, bytes]) -> None:
        """Unignore what git tracks, and drop changes to pushed caches that it does not track."""
        entries = self._baseline.entries
        left_out = (path for path in self.stamps.keys() - found.keys() if is_cache(path))
        files = (path for path in left_out if kind_of(self.stamps[path]) == wire.FILE)
        caches = {path for path in files if self.stamps[path] != entries[path].box}
        doubtful = any(not (is_cache(path) or is_cache(path + b"/")) for path in self.hidden)
        repositories = [path[:-4] for path in self.repositories]
        tracked = _tracked(self._box, root, repositories) if caches or doubtful else set()
        for path in caches - tracked:
            del self.stamps[path]
        forced = {path for path in tracked - self.stamps.keys() if not is_cache(path)}
        above = all_parents(forced)
        self.expand({path: self.hidden[path] for path in above & self.hidden.keys()})
        listed = {path: self.hidden[path] for path in forced if path in self.hidden}
        self.unignore(queries.apply_rules(listed, self._own_rules))


def _tracked(box: TransferChannel, root: bytes, repositories: list[bytes]) -> set[bytes]:
    """The paths that git tracks in the box. Empty if the box has no git."""
    tracked = set()
    for start in range(0, len(repositories), _REPOSITORIES_AT_ONCE):
        folders = repositories[start : start + _REPOSITORIES_AT_ONCE]
        command = ["sh", "-c", _LIST_TRACKED, "sh", *map(os.fsdecode, folders)]
        names = iter(box.run_command(command, root, GIT_ENV, queries.MAX_IGNORED * 100).split(b"\0"))
        for folder in folders:
            tracked |= {folder + name for name in itertools.takewhile(bool, names)}
    return tracked
