"""Which ids a box's users have on the host, and what must be done about that. All of this blocks."""

import collections
import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import Unsupported
from ...base.printable import printable
from ...images.source import walk
from ...state import subordinate_ids

REMEDY = (
    "Install newuidmap (the package uidmap or shadow-utils), and give your user 65536 ids in /etc/subuid and "
    "/etc/subgid, as with `sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER`. "
    "Choose a range that nobody else has there."
)
# Each start of a box with mounts looks at this many of their entries at most, nearest first.
_MAX_SEARCHED = 10_000
_MAX_HIDDEN = 200
_NEEDS = {stat.S_IFDIR: 0o500, stat.S_IFSOCK: 0o200, stat.S_IFIFO: 0o600, stat.S_IFREG: 0o400}


@dataclass(frozen=True)
class HostIds:
    """The ids on the host of a box's users and groups, other than root's. A box with one id has none."""

    users: tuple[range, ...] = ()
    groups: tuple[range, ...] = ()
    why_none: str = ""

    @classmethod
    def after(cls, root: int) -> "HostIds":
        ids = range(root + 1, root + subordinate_ids.COUNT)
        return cls((ids,), (ids,))

    @classmethod
    def subordinate(cls) -> "HostIds":
        """This user's own. Raises `NotMapped`."""
        users, groups = (
            tuple(range(first, first + count) for _, first, count in subordinate_ids.ranges(kind)[1:])
            for kind in ("uid", "gid")
        )
        return cls(users, groups)

    @property
    def name(self) -> str:
        """How stored files refer to these, such as `100000-165534`. Empty if there are none."""
        both = (",".join(f"{ids[0]}-{ids[-1]}" for ids in each) for each in (self.users, self.groups))
        return " and ".join(dict.fromkeys(both))

    def check_stored(self, made_with: object, folders: Iterable[Path], root: int | None) -> None:
        """Refuse files that were stored under other ids, unless they are all root's.

        `made_with` is the `name` that they were stored under, and `root` the id of the box's root on the
        host, if that is not this user.
        """
        if not made_with or made_with == self.name:
            return
        own = (os.geteuid(), os.getegid()) if root is None else (root, root)
        for folder in filter(os.path.isdir, folders):
            if found := _first_of_another(folder, own):
                now = f"have the ids {self.name}" if self.name else f"have one user, since {self.why_none}"
                raise Unsupported(
                    f"These files were stored where a box's users had the host's ids "
                    f"{printable(str(made_with))}, and some are not root's, such as {printable(found)!r}. "
                    f"Boxes here {now}. Give your user those ids again, or make the box anew."
                )

    def unreadable(self, source: Path, *, as_owner: bool) -> list[tuple[str, bool]]:
        """Find what a box could read in a mount only by overriding permissions, or as another user.

        Returns relative paths, each with whether it is a folder. `as_owner` is for root's boxes, which have
        the rights of whoever owns `source`.
        """
        owner = source.stat().st_uid if as_owner else os.geteuid()

        def is_hidden(path: str, status: os.stat_result) -> bool:
            needs = _NEEDS.get(stat.S_IFMT(status.st_mode), 0)
            if status.st_uid == owner:
                return status.st_mode & needs != needs
            if as_owner or not needs or not self.users:
                return False
            # The box may become any of its users, join any of its groups, and leave this user's.
            reachable = status.st_mode & needs >> 6 == needs >> 6
            reachable |= any(status.st_uid in ids for ids in self.users)
            reachable |= any(status.st_gid in ids for ids in self.groups)
            return reachable and not os.access(path, needs >> 6)

        found, folders = [], collections.deque([str(source)])
        if is_hidden(str(source), source.stat()):
            return [("", source.is_dir())]
        for _, (path, status) in zip(range(_MAX_SEARCHED), _entries(folders), strict=False):
            if is_hidden(path, status):
                found.append((os.path.relpath(path, source), stat.S_ISDIR(status.st_mode)))
            elif stat.S_ISDIR(status.st_mode):
                folders.append(path)
        if len(found) > _MAX_HIDDEN:
            raise Unsupported(
                f"mounts: {str(source)!r} has over {_MAX_HIDDEN} files that their permissions hide, such as "
                f"{printable(found[0][0])!r}, and a box's root could read them. Mount a folder without them."
            )
        return found


def _entries(folders: collections.deque[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield what is in these folders, to which the caller may add."""
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    yield entry.path, entry.stat(follow_symlinks=False)


def _first_of_another(folder: Path, own: tuple[int, int]) -> str | None:
    """Return a path below `folder` that has another owner, or that can't be checked."""
    try:
        return next((name for name, status in walk(folder) if (status.st_uid, status.st_gid) != own), None)
    except OSError as error:
        return os.path.relpath(error.filename, folder)
