"""The files that the host's git runs or reads as config, for a given repository."""

import contextlib
import os
import re
from collections.abc import Iterator

from ...base.errors import InvalidArgument
from .repository import GITLINK, Git, Repository, find_repository

_COMMAND = re.compile(
    rb"""(?sx)
    core\.(?:fsmonitor|editor|pager|sshcommand|askpass|gitproxy|alternaterefscommand)
    | filter\..*\.(?:clean|smudge|process) | diff\.(?:external|.*\.(?:textconv|command))
    | merge\..*\.driver | (?:diff|merge)tool\..*\.(?:cmd|path) | hook\..*\.command
    | credential\.(?:.*\.)?helper | gpg\.(?:.*\.)?(?:program|defaultkeycommand)
    | remote\..*\.(?:uploadpack|receivepack) | submodule\..*\.update | trailer\..*\.(?:cmd|command)
    | sequence\.editor | interactive\.difffilter | pager\..* | alias\..*
    """
)
_INCLUDE = re.compile(rb"(?s)include(?:if\..*)?\.path")
_HOOKS = b"""applypatch-msg commit-msg fsmonitor-watchman post-applypatch post-checkout post-commit
    post-index-change post-merge post-receive post-rewrite post-update pre-applypatch pre-auto-gc pre-commit
    pre-merge-commit pre-push pre-rebase pre-receive prepare-commit-msg proc-receive push-to-checkout
    reference-transaction sendemail-validate update""".split()
_WORD = re.compile(rb""""([^"]*)"|'([^']*)'|((?:\\.|[^\s"';&|()<>=!`])+)""")
_MAX_SYMLINKS = 40


def paths_git_runs(repository: Repository | None) -> set[bytes]:
    """The absolute paths that git runs or obeys, existing or not, and the symlinks that lead to them."""
    # What a repository's config would run once it is repaired can't be known, but the user's own can.
    try:
        config = Git(repository).config()
    except InvalidArgument:
        config = Git(None).config()
    top = repository.top if repository else b"/"
    paths = [*repository[1:], *_hooks(os.path.join(repository.common, b"hooks"), top)] if repository else []
    for key, value, origin in config.settings:
        paths += [origin] if origin else []
        if key in (b"core.hookspath", b"init.templatedir") and value:
            paths += _hooks(os.path.join(top, os.path.expanduser(value)), top)
        elif _INCLUDE.fullmatch(key):
            # Even if its condition is false today.
            paths.append(os.path.join(os.path.dirname(origin), os.path.expanduser(value)))
        elif _COMMAND.fullmatch(key) and (value.startswith(b"!") or not key.startswith(b"alias.")):
            paths += _scripts(value, top)
    return {each for path in paths for each in with_links(path)}


def submodules(repository: Repository) -> Iterator[Repository]:
    """The submodules that are checked out."""
    if not os.path.exists(os.path.join(repository.top, b".gitmodules")):
        return
    with contextlib.suppress(InvalidArgument):
        for path, mode in Git(repository).tracked().items():
            if mode == GITLINK and (inner := find_repository(os.path.join(repository.top, path))):
                yield inner


def with_links(path: bytes) -> set[bytes]:
    """Where an absolute path leads, and each symlink that it passes through."""
    links: set[bytes] = set()
    place, remaining, hops = b"/", path.split(b"/")[::-1], 0
    while remaining and hops <= _MAX_SYMLINKS:
        step = os.path.normpath(os.path.join(place, remaining.pop()))
        if os.path.islink(step):
            target = os.readlink(step)
            links.add(step)
            remaining += target.split(b"/")[::-1]
            place = b"/" if os.path.isabs(target) else place
            hops += 1
        else:
            place = step
    return links | {place}


def _hooks(folder: bytes, top: bytes) -> list[bytes]:
    """A folder of hooks and what is in it, since a hook can be a symlink into the working tree."""
    paths = [os.path.join(folder, name) for name in _HOOKS]
    if os.path.realpath(folder) == top:
        return paths
    with contextlib.suppress(OSError):
        paths += [os.path.join(folder, name) for name in os.listdir(folder)]
    return [folder, *paths]


def _scripts(command: bytes, top: bytes) -> Iterator[bytes]:
    """The files that a shell command names. Git runs it at the top of the working tree."""
    command = re.sub(rb"\$\(git rev-parse --show-toplevel\)|\$PWD\b|\$\{PWD\}", b".", command)
    for match in _WORD.finditer(command):
        word = re.sub(rb"\\(.)", rb"\1", match[match.lastindex or 0])
        path = os.path.join(top, os.path.expanduser(os.path.expandvars(word)))
        if os.path.isfile(path) or (not os.path.isdir(path) and re.search(rb"/|\w\.\w", word)):
            yield path
        if match[3] is None:
            # As in `sh -c 'tools/clean %f'`.
            yield from _scripts(word, top)
        elif re.fullmatch(rb"[\w.]+", word) and command[: match.start()].rstrip().endswith(b" -m"):
            module = os.path.join(top, *word.split(b"."))
            yield from (module + b".py", os.path.join(module, b"__main__.py"))
