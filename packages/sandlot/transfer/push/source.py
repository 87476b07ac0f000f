"""Deciding what on the host a push takes."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...base.errors import InvalidArgument
from ...guest import sync_wire as wire
from ...guest import text
from ...guest.sync_ignore import Patterns, Rules, lines
from ..git.repository import GITLINK, Git, find_repository, read_file, read_info_file
from ..host.protected_paths import SPECIAL, own_folders
from ..kept_out import Searchable, require_absent
from ..paths import all_parents, quoted
from .likely_secrets import MAX_SECRET_SIZE, holds_secret, is_secret_name

_IGNORE_FILES = (b".gitignore", b".sandlotignore")


@dataclass
class PushSource:
    """The files that a push takes from the host, and those that it leaves out."""

    rules: Rules = field(default_factory=Rules)
    stamps: dict[bytes, bytes] = field(default_factory=dict)
    """The stamp of each path that is to be in the box."""
    host_paths: dict[bytes, bytes] = field(default_factory=dict)
    """Where on the host a file is, if that isn't at its own path."""
    made: dict[bytes, bytes] = field(default_factory=dict)
    """The content of files that exist only for the box."""
    equivalents: dict[bytes, bytes] = field(default_factory=dict)
    """For a file, the permissions and digest that git in the box may give it without an edit."""
    held: set[bytes] = field(default_factory=set)
    """Paths that stay as the box and the baseline have them, since the box has commits of its own."""
    replaceable: set[bytes] = field(default_factory=set)
    """Paths at which the host's history has all that the box has, so that they are no conflict."""
    shared: dict[bytes, tuple[int, bytes]] = field(default_factory=dict)
    """For a file, its executable bit and digest in the latest commit that both sides' histories have."""
    ignored: list[bytes] = field(default_factory=list)
    secrets: list[bytes] = field(default_factory=list)
    kept_out: tuple[Searchable, ...] = ()
    refused: dict[bytes, str] = field(default_factory=dict)
    scratch: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Holds the temporary files among `host_paths`. Close it once they are sent."""

    def is_secret(self, path: bytes, content: bytes) -> bool:
        """Whether a file stays behind for its content. One that the caller named is sent anyway."""
        is_likely = len(content) < MAX_SECRET_SIZE and holds_secret(path, content)
        if is_likely and not (
            path in self.host_paths or self.rules.include.verdict(path, os.path.basename(path))
        ):
            return True
        require_absent(self.kept_out, path, content)
        return False


def kind_of_source(local: bytes) -> int:
    """Whether `local` is a file or a folder. Raises for anything else, by the name that the caller gave."""
    kind = os.stat(os.fsdecode(local)).st_mode & wire.KIND
    if kind not in (wire.FILE, wire.FOLDER):
        raise InvalidArgument(f"local={quoted([local])} is neither a folder nor a regular file.")
    return kind


def walk(root: bytes, include: list[bytes], exclude: list[bytes], check: Callable[[], None]) -> PushSource:
    source = PushSource()
    rules, stamps = source.rules, source.stamps
    rules.add(b"include", b"", b"", include)
    rules.add(b"exclude", b"", b"", exclude)
    tracked = _add_outer_rules(root, source, check)
    own = own_folders() + _git_folders(root)
    # The last item says that the folder is a likely secret, entered only for what `include` names in it.
    pending: list[tuple[bytes, bool | None, bool]] = [(b"", None, False)]
    while pending:
        check()
        folder, inherited, secret = pending.pop()
        place = os.path.join(root, folder)
        try:
            with os.scandir(place) as listing:
                entries = {entry.name: entry for entry in listing}
        except (PermissionError, FileNotFoundError) as error:
            if not folder:
                raise
            source.refused[folder[:-1]] = f"it can't be read: {error.strerror}"
            continue
        if folder and b".git" in entries:
            try:
                tracked |= _add_nested_rules(place[:-1], folder, source, check)
                own += _git_folders(place[:-1])
            except InvalidArgument as error:
                # Without its rules, there is no telling what was meant to stay.
                source.refused[folder[:-1]] = str(error)
                stamps.pop(folder[:-1], None)
                continue
        for name in _IGNORE_FILES:
            if name in entries and entries[name].is_file(follow_symlinks=False):
                rules.add(name, folder, b"", _patterns(place + name))
        if folder and inherited is None and _ignores_itself(folder, entries, rules, tracked):
            source.ignored.append(folder)
            stamps.pop(folder[:-1], None)
            continue
        for name, entry in entries.items():
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            kind, path = status.st_mode & wire.KIND, folder + name
            marked, leaf = (path + b"/", name + b"/") if kind == wire.FOLDER else (path, name)
            is_own = name.startswith(wire.TEMP_PREFIX) or (kind == wire.FOLDER and entry.path in own)
            if name == b".git" or is_own:
                source.ignored.append(marked)
                continue
            verdict = rules.decide(folder, leaf, inherited)
            wanted = verdict is not False or (marked in tracked and not rules.excludes_tracked(folder, leaf))
            withheld = (secret or is_secret_name(marked, leaf)) and not rules.include.verdict(marked, leaf)
            if withheld or not wanted:
                if kind == wire.FOLDER and rules.reaches_into(marked, leaf):
                    pending.append((marked, verdict, withheld))
                else:
                    (source.secrets if withheld else source.ignored).append(marked)
            elif kind in (wire.FILE, wire.LINK, wire.FOLDER):
                stamps[path] = wire.stamp(status)
                if kind == wire.FOLDER:
                    pending.append((marked, verdict, False))
            else:
                source.refused[path] = SPECIAL
    if include:
        add_parents(source, lambda path: wire.stamp(os.lstat(os.path.join(root, path))))
    return source


def add_parents(source: PushSource, stamp: Callable[[bytes], bytes]) -> None:
    folders = {path.rpartition(b"/")[0] for path in source.stamps} - {b""}
    missing = (folders | all_parents(folders)) - source.stamps.keys()
    source.stamps.update({path: stamp(path) for path in missing})


def _git_folders(place: bytes) -> list[bytes]:
    """Where a repository keeps its config and objects. A `.git` file can point to a folder of any name."""
    repository = find_repository(place)
    return [repository.own, repository.common] if repository else []


def _ignores_itself(
    folder: bytes, entries: Mapping[bytes, os.DirEntry[bytes]], rules: Rules, tracked: set[bytes]
) -> bool:
    """Whether a folder has a `.gitignore` and nothing to send, not even that, as with a `.venv`."""
    if b".gitignore" not in entries or folder in tracked:
        return False
    names = (name + b"/" * entry.is_dir(follow_symlinks=False) for name, entry in entries.items())
    return all(
        rules.decide(folder, name, None) is False and not rules.reaches_into(folder + name, name)
        for name in names
    )


def _add_outer_rules(root: bytes, source: PushSource, check: Callable[[], None]) -> set[bytes]:
    """Add the user's rules, and those of the repository that `root` is in. Returns what git tracks."""
    rules, repository = source.rules, find_repository(root)
    git = Git(repository, check)
    config = git.config()
    ignore_case = config.is_true(b"core.ignorecase")
    if ignore_case:
        rules.add(b"ignorecase", b"", b"", [b"true"])
    users = lines(config.global_file(b"core.excludesfile", b"ignore"))
    if repository is None:
        rules.add(b"excludesFile", b"", b"", users)
        return set()
    steps = [name + b"/" for name in root[len(repository.top) :].split(b"/") if name]
    found = [(b"excludesFile", 0, users), (b"info/exclude", 0, lines(read_info_file(repository, b"exclude")))]
    for depth in range(len(steps)):
        folder = os.path.join(repository.top, *steps[:depth])
        found += [(name, depth, _patterns(os.path.join(folder, name))) for name in _IGNORE_FILES]
    above = b"".join(steps)
    if steps and _is_ignored(steps, found, ignore_case):
        # A folder that git ignores is no part of the repository, and was asked for by name.
        found, steps = found[:1], []
    for kind, depth, patterns in found:
        rules.add(kind, b"", b"".join(steps[depth:]), patterns)
    return _tracked(git, source, b"", above)


def _patterns(file: bytes) -> list[bytes]:
    """The patterns of an ignore file. A `.sandlotignore` that would not match what was typed is refused."""
    content = read_file(file)
    patterns = lines(content)
    if file.endswith(b".sandlotignore"):
        # Not detected: a wrong guess from a few letters would send what was meant to stay.
        wrong = [each for each in patterns if each.decode(errors="ignore").encode() != each]
        if wrong or text.is_binary(content):
            what = f"The pattern {wrong[0]!r:.80} in" if wrong else "The text of"
            raise InvalidArgument(
                f"{what} {os.fsdecode(file)!r} is not UTF-8, so files that it names would be sent. "
                "Save the file as UTF-8, and write ? for a byte of a name that is not."
            )
    return patterns


def _is_ignored(steps: list[bytes], found: list[tuple[bytes, int, list[bytes]]], ignore_case: bool) -> bool:
    """Whether the rules found on the way down to a folder ignore it, or one above it."""
    compiled = [(depth, Patterns(patterns, ignore_case=ignore_case)) for _, depth, patterns in found[::-1]]
    for end, step in enumerate(steps, 1):
        verdicts = (rule.verdict(b"".join(steps[depth:end]), step) for depth, rule in compiled if depth < end)
        if next((verdict for verdict in verdicts if verdict is not None), False):
            return True
    return False


def _add_nested_rules(
    place: bytes, folder: bytes, source: PushSource, check: Callable[[], None]
) -> set[bytes]:
    """Add the rules of a repository inside the pushed folder. Returns what it tracks."""
    repository = find_repository(place)
    if repository is None or repository.top != place:
        return set()
    rules, git = source.rules, Git(repository, check)
    config = git.config()
    rules.add(b"ignorecase", folder, b"", [b"true" if config.is_true(b"core.ignorecase") else b"false"])
    rules.add(b"excludesFile", folder, b"", lines(config.global_file(b"core.excludesfile", b"ignore")))
    rules.add(b"info/exclude", folder, b"", lines(read_info_file(repository, b"exclude")))
    return _tracked(git, source, folder, b"")


def _tracked(git: Git, source: PushSource, folder: bytes, above: bytes) -> set[bytes]:
    """What git tracks below `above`, as paths in `folder`, and the folders on the way, which end in "/"."""
    try:
        index = git.tracked()
    except InvalidArgument as error:
        # Nothing goes in that should not, so the rest of the push can go ahead.
        source.refused[folder + b".git/index"] = f"tracked files that are also ignored stay behind: {error}"
        return set()
    paths = {
        folder + path[len(above) :] + b"/" * (mode == GITLINK)
        for path, mode in index.items()
        if path.startswith(above)
    }
    folders = {path.rpartition(b"/")[0] for path in paths} - {b""}
    return paths | {each + b"/" for each in folders | all_parents(folders)}
