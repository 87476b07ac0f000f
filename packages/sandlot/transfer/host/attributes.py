"""The owner and extended attributes of host files, which a box never sees and a transfer must not lose."""

import contextlib
import os
import sys
from typing import NamedTuple

# Not `security.capability`: like the setuid bit, it was granted to the old content.
_COPIED = ("user.", "system.posix_acl_", "security.selinux")


class Attributes(NamedTuple):
    """A file's owner, group and extended attributes. An id of -1 leaves the choice to the system."""

    user: int = -1
    group: int = -1
    extended: tuple[tuple[str, bytes], ...] = ()

    def set_on(self, fd: int) -> None:
        """Set what this user may set, and this disk can hold."""
        if sys.platform == "win32":
            return
        for user in dict.fromkeys((self.user, -1)) if (self.user, self.group) != (-1, -1) else ():
            with contextlib.suppress(OSError):
                os.chown(fd, user, self.group)
                break
        if sys.platform == "linux":
            for name, value in self.extended:
                with contextlib.suppress(OSError):
                    os.setxattr(fd, name, value)


def attributes_of(fd: int) -> Attributes:
    status = os.fstat(fd)
    extended: list[tuple[str, bytes]] = []
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            names = (name for name in os.listxattr(fd) if name.startswith(_COPIED))
            extended += ((name, os.getxattr(fd, name)) for name in names)
    return Attributes(status.st_uid, status.st_gid, tuple(extended))


def inherited_from(folder: int) -> Attributes:
    """The owner for a new file. Root gives it to the folder's owner, who could not edit it otherwise."""
    if sys.platform != "win32" and os.geteuid() == 0 and (status := os.fstat(folder)).st_uid != 0:
        return Attributes(status.st_uid, status.st_gid)
    return Attributes()
