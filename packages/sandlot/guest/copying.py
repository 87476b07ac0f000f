"""The `copy` file operation. The copy is made beside its target, and then renamed into place."""

from __future__ import annotations

import errno
import os
import stat

from . import files, linux
from .link import Message, RequestRefused
from .sync_wire import temp_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Copier:
    """Copies a file or a tree with its permissions, times and symlinks."""

    # On the host, what stands for `os` in a box that has no guest.
    system: Any = os

    def copy(self, path: str, request: Message) -> files.Answer:
        system, target = self.system, request["to"]
        status = system.stat(path)
        is_folder, source = stat.S_ISDIR(status.st_mode), files.real_path(path, system)
        folder, name = system.path.split(target)
        place = system.path.join(files.real_path(folder, system), name)
        if name in ("", "..") or (place + "/").startswith(source.rstrip("/") + "/"):
            raise OSError(errno.EINVAL, "")
        files.make_parent(place, system)
        # The rename would say the same, but only after all the work.
        if system.path.lexists(place) and stat.S_ISDIR(system.lstat(place).st_mode) != is_folder:
            raise OSError(errno.ENOTDIR if is_folder else errno.EISDIR, "")
        draft = system.path.join(system.path.dirname(place), temp_name().decode())
        try:
            self._copy_tree(source, draft)
            self._rename(draft, place)
        except BaseException:
            if system.path.lexists(draft):
                self._discard(draft)
            raise
        return {}, b""

    def _copy_tree(self, source: str, target: str) -> None:
        system, pending, made = self.system, [(source, target)], []
        while pending:
            old, new = pending.pop()
            status = system.lstat(old)
            if stat.S_ISLNK(status.st_mode):
                system.symlink(system.readlink(old), new)
                continue
            if stat.S_ISDIR(status.st_mode):
                system.mkdir(new, 0o700)
                with system.scandir(old) as entries:
                    pending += [(entry.path, f"{new}/{entry.name}") for entry in entries]
            elif stat.S_ISREG(status.st_mode):
                self._copy_file(old, new)
            else:
                raise RequestRefused("special", found=old)
            made.append((new, status))
        # Last, since a folder may be read-only, and writing in it would change its time.
        for new, status in reversed(made):
            # The copy may have another owner, for whom a setuid or setgid bit was not meant.
            system.chmod(new, status.st_mode & 0o1777)
            system.utime(new, ns=(status.st_mtime_ns, status.st_mtime_ns))

    def _copy_file(self, source: str, target: str) -> None:
        import shutil

        # Private until it has its own permissions.
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        shutil.copyfile(source, target)

    def _rename(self, draft: str, target: str) -> None:
        linux.rename(draft, target)

    def _discard(self, draft: str) -> None:
        files.remove(draft, {"recursive": True}, True)
