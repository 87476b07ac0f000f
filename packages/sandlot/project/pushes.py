"""The `push` argument of `create`."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..base.errors import InvalidArgument
from ..model import arguments
from ..model.arguments import StrPath
from ..model.spec import unknown
from ..transfer.kept_out import KEPT_OUT, Searchable, keep_out
from ..transfer.report import TransferReport
from ..transfer.transfers import Transfers

PushLike = StrPath | Mapping[str, object]
_KEYS = ("local", "remote", "include", "exclude", "git", "delete", "prune", "overwrite")


@dataclass(frozen=True)
class Push:
    """One file or folder to copy into a new box, with the options of `Sandbox.push`."""

    local: str
    """An absolute path."""
    remote: str = "."
    """Always a folder, even for a file."""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    git: bool = False
    delete: bool = False
    prune: bool = False
    overwrite: bool = False
    kept_out: tuple[Searchable, ...] = field(default_factory=KEPT_OUT.get, compare=False)
    """The caller's, since a kept box's keeper pushes from another process."""

    def arguments(self) -> dict[str, Any]:
        """This push as the mapping that `create` takes."""
        return {name: getattr(self, name) for name in _KEYS}

    def root(self, workdir: str) -> str:
        """The absolute path of `remote`."""
        return posixpath.normpath(posixpath.join(workdir, self.remote))

    async def send(self, transfers: Transfers, left: Iterable[str] | None = None) -> TransferReport:
        """Push it. After a setup, `left` are the pushed paths that stay as the setup left them."""
        if self.delete and left is not None:
            raise InvalidArgument("delete=True would remove what the setup has made. Leave one of them out.")
        with keep_out(self.kept_out):
            return await transfers.push(
                self.local,
                f"{self.remote}/",
                include=self.include,
                exclude=self.exclude,
                git=self.git,
                delete=self.delete,
                prune=self.prune,
                overwrite=self.overwrite,
                dry_run=False,
                progress=True,
                set_up=None if left is None else frozenset(map(os.fsencode, left)),
            )


def make_pushes(value: object, start: StrPath = "") -> tuple[Push, ...]:
    """Check the `push` argument. A relative path starts at `start`, or else at the current folder."""
    if value is None:
        return ()
    given = [value] if isinstance(value, str | os.PathLike | Mapping) else value
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidArgument(f"push must be a path, or a list of paths, not {value!r:.80}.")
    entries = (each if isinstance(each, Mapping) else {"local": each} for each in given)
    return tuple(dict.fromkeys(_push(entry, start) for entry in entries))


def check_sources(pushes: Iterable[Push]) -> None:
    """Raise what a push would for a path that can't be sent, before a box is made for it."""
    for push in pushes:
        os.stat(push.local)
        if not (os.path.isdir(push.local) or os.path.isfile(push.local)):
            raise InvalidArgument(f"push={push.local!r} is neither a folder nor a regular file.")


def _push(entry: Mapping[str, object], start: StrPath) -> Push:
    for key in entry.keys() - _KEYS:
        raise unknown("key in push:", key, _KEYS)
    if "local" not in entry:
        raise InvalidArgument('An entry in push needs "local", the path on this machine.')
    local = os.path.join(start, os.path.expanduser(arguments.path("push", entry["local"])))
    return Push(
        local=local if os.path.isabs(local) else os.path.join(os.getcwd(), local),
        remote=posixpath.normpath(arguments.path("remote in push", entry.get("remote", "."))),
        include=_patterns("include", entry.get("include", ())),
        exclude=_patterns("exclude", entry.get("exclude", ())),
        git=arguments.flag("git in push", entry.get("git", False)),
        delete=arguments.flag("delete in push", entry.get("delete", False)),
        prune=arguments.flag("prune in push", entry.get("prune", False)),
        overwrite=arguments.flag("overwrite in push", entry.get("overwrite", False)),
    )


def _patterns(name: str, value: object) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidArgument(f"{name} in push must be a pattern or a list of patterns, not {value!r:.80}.")
    patterns = (arguments.text(f"A pattern in {name}", each) for each in given)
    return tuple(each[1:] if each.startswith("./") else each for each in patterns)
