"""The `.git` folders that a push with `git=True` makes in the box, for the repository and its submodules.

They are built from what git reports, since the host's own can hold credentials, hooks and lost objects.
"""

import os
import stat
from collections.abc import Callable, Mapping
from types import MappingProxyType

from ...base.errors import InvalidArgument
from ...guest import sync_wire as wire
from ...guest.sync_ignore import lines
from ..baselines.baseline import Version
from ..box.queries import parse
from ..git import box_config, checkout, index, objects
from ..git.index import IndexEntry
from ..git.pushed import WITHHELD, withheld_file
from ..git.refs import read_refs
from ..git.repository import GITLINK, Git, Repository, find_repository, read_file, read_info_file
from ..git.scratch import SHALLOW_FILES, scratch_folder, scratch_repository
from ..host.spelling import folded
from ..host.tree import HostTree
from ..paths import within
from .likely_secrets import MAX_SECRET_SIZE, has_secret_name
from .source import PushSource, add_parents

_NEW_FOLDER = b"%d 0 0 0 0" % (wire.FOLDER | 0o755)
_NO_BASE: Mapping[bytes, Version] = MappingProxyType({})


def add_history(
    source: PushSource,
    local: bytes,
    check: Callable[[], None],
    in_box: list[bytes],
    base: Mapping[bytes, Version] = _NO_BASE,
) -> dict[bytes, Git]:
    """Add the history to what a push sends. Returns a scratch copy of each repository, by its prefix.

    `in_box` are the object files that an earlier push left in the box, and `base` is its baseline.
    """
    repository = find_repository(local)
    if repository is None or repository.top != local:
        hint = f"Push {os.fsdecode(repository.top)!r}" if repository else "Run `git init` there"
        raise InvalidArgument(
            f"git=True, but {os.fsdecode(local)!r} is not the top of a repository. {hint}, or leave out git."
        )
    copies = _examine_all(source, repository, check, base)
    for copy in copies:
        copy.add(in_box)
    copied = {copy.prefix + b".git" for copy in copies}
    source.ignored = [path for path in source.ignored if path.rstrip(b"/") not in copied]
    add_parents(source, lambda _: _NEW_FOLDER)
    return {copy.prefix: copy.scratch for copy in copies}


def add_git_file(source: PushSource, path: bytes, content: bytes) -> None:
    """Add a file that exists only for the box. Its stamp has a digest for an inode, to change with it."""
    source.made[path] = content
    inode = int(wire.digest(content)[:15], 16)
    source.stamps[path] = b"%d %d 0 0 %d" % (wire.FILE | 0o644, len(content), inode)
    for parent in wire.parents(path):
        source.stamps.setdefault(parent, _NEW_FOLDER)


def add_equivalents(
    source: PushSource, local: bytes, check: Callable[[], None], base: Mapping[bytes, Version]
) -> None:
    """Note what git may write for each file, when a push has no history but the box does."""
    repository = find_repository(local)
    if repository and repository.top == local:
        probe = PushSource(source.rules, dict(source.stamps), ignored=source.ignored)
        with probe.scratch:
            _examine_all(probe, repository, check, base)
        source.equivalents = probe.equivalents


def _examine_all(
    source: PushSource, top: Repository, check: Callable[[], None], base: Mapping[bytes, Version]
) -> list["_RepositoryCopy"]:
    """Examine the files of a repository, and of each submodule that is checked out and sent."""
    nested = {path.rstrip(b"/")[:-5] for path in source.ignored if path.rstrip(b"/").endswith(b"/.git")}
    with HostTree(top.top) as tree:
        copies = [_RepositoryCopy(source, b"", Git(top, check))]
        for copy in copies:
            copy.examine(
                tree, base, {folder for folder in nested if not copy.prefix.startswith(folder + b"/")}
            )
            for path in nested & copy.submodules:
                inner = find_repository(os.path.join(top.top, path))
                if inner and inner.top == os.path.join(top.top, path):
                    copies.append(_RepositoryCopy(source, path + b"/", Git(inner, check)))
    return copies


class _RepositoryCopy:
    """Adds one repository's `.git` to a source. `prefix` is its folder there: "", or ending in "/"."""

    def __init__(self, source: PushSource, prefix: bytes, git: Git) -> None:
        assert git.repository is not None
        self._source = source
        self.prefix = prefix
        self._git = git
        self._repository = git.repository
        self._config = git.config()
        self._algorithm = box_config.algorithm(self._config)
        self._global_attributes = self._config.global_file(b"core.attributesfile", b"attributes")
        self._filters: set[bytes] = set()
        self._entries = index.read_index(git)
        self._plain_index = index.index_file(
            (entry._replace(flags=0) if entry.flags else entry for entry in self._entries), self._algorithm
        )
        self.scratch = self._scratch_repository()
        self.submodules = {prefix + entry.path for entry in self._entries if entry.mode == GITLINK}

    def add(self, in_box: list[bytes]) -> None:
        """Add the files of `.git`. This comes after `examine`, which may find more to leave out."""
        refs = read_refs(self._git)
        entries = self._without_withheld(self._entries, refs.head)
        is_plain = entries is self._entries and not any(entry.flags for entry in entries)
        self._add_content(
            b"index", self._plain_index if is_plain else index.index_file(entries, self._algorithm)
        )
        for name, content in refs.made.items():
            self._add_content(name, content)
        for name, path in refs.copied.items():
            self._add_file(name, path)
        if refs.has_stash:
            self._warn(b"refs/stash", "the stash stays on the host, as it does in a clone")
        self._add_objects(refs.tips, entries, in_box)
        self._add_settings()

    def _scratch_repository(self) -> Git:
        """A temporary repository like the box's, on the host's files and objects. It can run nothing."""
        folder = scratch_folder(self._source.scratch)
        files = {
            b"index": self._plain_index,
            b"info/attributes": read_info_file(self._repository, b"attributes"),
            box_config.SETTINGS: box_config.settings_file(
                self._config, os.path.join(folder, box_config.ATTRIBUTES)
            ),
            box_config.ATTRIBUTES: self._global_attributes,
        }
        return scratch_repository(folder, self._git, self._config, files)

    def examine(self, tree: HostTree, base: Mapping[bytes, Version], nested: set[bytes]) -> None:
        """Find the secrets among the files, and what git in the box would write for each of the others.

        `nested` are the folders of other repositories, whose files are not this one's.
        """
        source, scratch, entries = self._source, self.scratch, self._entries
        files = {
            path[len(self.prefix) :]: stamp
            for path, stamp in source.stamps.items()
            if path.startswith(self.prefix)
            and int(stamp[: stamp.index(b" ")]) & wire.KIND == wire.FILE
            and path not in source.host_paths
            and not within(path, nested)
        }
        self._warn_of_spellings(entries, files)
        attributes = checkout.attributes(scratch, files)
        staged = {entry.path: entry for entry in entries if not entry.stage and stat.S_ISREG(entry.mode)}
        from_files, from_index, modes = [], [], {}
        has_modes = self._config.is_true(b"core.filemode", default=True)
        converts_all = checkout.converts_line_endings(self._config)
        for path, stamp in files.items():
            whole, entry, given = self.prefix + path, staged.get(path), attributes.get(path, {})
            own_mode, size = map(int, stamp.split(b" ", 2)[:2])
            executable = (own_mode if has_modes else entry.mode if entry else 0) & stat.S_IXUSR
            mode = modes[path] = 0o755 if executable else 0o644
            other_mode = own_mode & 0o777 not in (mode, mode | stat.S_IWGRP)
            may_convert = converts_all or not checkout.CONVERSIONS.isdisjoint(given)
            sent, start = base.get(whole), b""
            if sent and sent.host == stamp and not may_convert:
                # It was read when it was sent, and was no secret.
                digest = sent.digest
            elif read := self._read(tree, whole, size if other_mode else None):
                start, digest = read
            else:
                continue
            # Even if the filter is unknown here, since the repository's owner may have it.
            filtered = given.get(b"filter", b"unset") not in (b"set", b"unset")
            if filtered:
                self._filters.add(given[b"filter"])
            restored = filtered and entry and self._keep_filtered(entry, stamp)
            if entry and not restored and (filtered or entry.flags & index.ASSUME_UNCHANGED):
                # Git takes the index's version for the whole file, though the host has more.
                from_index.append(path)
            elif may_convert and not restored and checkout.may_convert(self._config, given, start, size):
                from_files.append(path)
            elif other_mode:
                source.equivalents[whole] = b"%o %s" % (mode, digest)
        for path, digest in checkout.checkout_digests(scratch, from_files, from_index).items():
            source.equivalents[self.prefix + path] = b"%o %s" % (modes[path], digest)

    def _read(self, tree: HostTree, path: bytes, size: int | None) -> tuple[bytes, bytes] | None:
        """A file's start, and its digest if `size` is given. None if it is gone, or is to be left out.

        Sending would leave it out too, but the index must know of that first, or git takes it for deleted.
        """
        source, check = self._source, self._git.check
        check()
        try:
            fd = tree.open(path)
        except FileNotFoundError:
            return None
        except PermissionError:
            source.refused[path] = "it can't be read: Permission denied"
            del source.stamps[path]
            return None
        try:
            start = os.pread(fd, MAX_SECRET_SIZE, 0)
            if source.is_secret(path, start):
                source.secrets.append(path)
                del source.stamps[path]
                return None
            return start, b"" if size is None else wire.digest_file(fd, size, check)
        finally:
            os.close(fd)

    def _keep_filtered(self, entry: IndexEntry, stamp: bytes) -> bool:
        """Send a copy of a filtered file for the box's substitute filter, if git has seen it as it is."""
        status = parse(stamp)
        # Some builds of git keep only whole seconds, and all only 32 bits of a size.
        same_size = entry.size == status.size % 2**32
        if same_size and entry.mtime in (status.mtime, status.mtime - status.mtime % 10**9):
            name = b"/".join((box_config.FILTERED, entry.oid, entry.path))
            self._add_file(name, os.path.join(self._repository.top, entry.path))
            return True
        if same_size or not (entry.size or entry.flags & index.INTENT_TO_ADD):
            why = (
                "a filtered file was touched since git last read it, so the box may show it as modified. "
                "If it is not, run `git status` here and push again"
            )
            self._warn(box_config.FILTERED + b"/" + entry.path, why)
        return False

    def _without_withheld(self, entries: list[IndexEntry], head: bytes) -> list[IndexEntry]:
        """Put what the push leaves out back to its committed version, which git is told not to look for.

        Otherwise its staged content would go in, and `git commit -a` in the box would delete it.
        """
        source, prefix = self._source, self.prefix
        left_out = {path.rstrip(b"/") for path in (*source.ignored, *source.secrets, *source.refused)}
        absent = {entry.path for entry in entries if prefix + entry.path not in source.stamps}
        on_host = {path for path in absent if within(prefix + path, left_out)}
        withheld = on_host | {path for path in absent if has_secret_name(prefix + path)}
        if not withheld:
            return entries
        self._add_content(WITHHELD, withheld_file(on_host))
        secrets = {path.rstrip(b"/") for path in source.secrets}
        skipped = on_host | {entry.path for entry in entries if entry.flags & index.SKIP_WORKTREE}
        kept = [entry for entry in entries if entry.path not in withheld]
        for entry in index.read_tree(self._git, head) if head else ():
            if entry.path in withheld:
                kept.append(entry._replace(flags=index.SKIP_WORKTREE if entry.path in skipped else 0))
                if within(prefix + entry.path, secrets):
                    why = "it stays behind, but the history has what was committed"
                    source.refused[prefix + entry.path] = why
        return kept

    def _warn_of_spellings(self, entries: list[IndexEntry], files: dict[bytes, bytes]) -> None:
        """Report names that the host's disk takes for the same, and the box's does not."""
        if self._config.is_true(b"core.ignorecase") or self._config.is_true(b"core.precomposeunicode"):
            names = {entry.path for entry in entries}
            untracked = {folded(path) for path in files.keys() - names}
            for path in names - files.keys():
                if folded(path) in untracked:
                    why = "the disk and git spell this name differently, so the box shows it as deleted"
                    self._warn(b"index/" + path, why)

    def _add_objects(self, tips: set[bytes], entries: list[IndexEntry], in_box: list[bytes]) -> None:
        scratch, partial = self.scratch, box_config.is_partial(self._config)
        wanted, missing = objects.reachable(scratch, tips, partial=partial)
        wanted |= {entry.oid for entry in entries if entry.mode != GITLINK}
        folder = self.prefix + b".git/objects/"
        present = {path[len(folder) :] for path in in_box if path.startswith(folder)}
        store = os.path.join(self._repository.common, b"objects")
        for name, path in objects.object_files(scratch, store, wanted, present).items():
            self._add_file(b"objects/" + name, path)
            if partial and name.endswith(b".pack"):
                self._add_content(b"objects/" + name[:-4] + b"promisor", b"\n")
        if missing:
            why = f"this partial clone lacks {missing:,} objects, which git in the box can't fetch"
            self._warn(b"objects", why)

    def _add_settings(self) -> None:
        config, repository = self._config, self._repository
        self._add_content(b"config", box_config.main_file(config))
        settings = box_config.settings_file(config, b".git/" + box_config.ATTRIBUTES, self._filters)
        promisor = box_config.promisor_setting() if box_config.is_partial(config) else b""
        self._add_content(box_config.SETTINGS, settings + promisor)
        self._add_content(box_config.FILTER, box_config.FILTER_SCRIPT if self._filters else b"")
        self._add_content(box_config.ATTRIBUTES, self._global_attributes)
        self._add_content(b"info/attributes", read_info_file(repository, b"attributes"))
        # The later pattern wins, so in this order they rank as on the host.
        patterns = lines(config.global_file(b"core.excludesfile", b"ignore"))
        patterns += lines(read_info_file(repository, b"exclude"))
        self._add_content(b"info/exclude", b"".join(pattern + b"\n" for pattern in patterns))
        sparse = b"info/sparse-checkout"
        self._add_content(sparse, read_file(os.path.join(repository.own, sparse)))
        for name in SHALLOW_FILES:
            self._add_content(name, read_file(os.path.join(repository.common, name)))
        # Git wants the first two even if they are empty, and people expect the others.
        for name in (b"objects", b"refs", b"info", b"hooks"):
            self._source.stamps[self.prefix + b".git/" + name] = _NEW_FOLDER

    def _add_content(self, name: bytes, content: bytes) -> None:
        """Add a file, unless it is empty."""
        if content:
            add_git_file(self._source, self.prefix + b".git/" + name, content)

    def _add_file(self, name: bytes, place: bytes) -> None:
        path = self.prefix + b".git/" + name
        self._source.host_paths[path] = place
        self._source.stamps[path] = wire.stamp(os.lstat(place))

    def _warn(self, name: bytes, why: str) -> None:
        """Say in the report why git in the box will differ from the host's."""
        self._source.refused[self.prefix + b".git/" + name] = why
