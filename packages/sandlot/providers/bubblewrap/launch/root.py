"""Mounting a box's root: its disk, its overlays, and what the host shares with it."""

from __future__ import annotations

import errno
import os

from . import STAGE, namespaces
from .mounts import attach, clone, mount

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .kernel import Plan

_OVERFLOW_ID = 65534


class Root:
    """The mounts that a box's root is made of.

    They are copied first, since the stage hides a host folder, and root's privilege is about to go.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        _mount_disk(plan)
        self._staged = {"layer": clone(plan["layer"], writable=True), "base": clone(plan["base"])}
        self._stored = {str(index): clone(path) for index, path in enumerate(plan["lowers"])}
        if plan["image"]:
            self._staged["image"] = clone(plan["image"])
        if plan["overlay_usr"]:
            self._staged["mirror"] = clone(plan["usr_mirror"])
        self._usr = None if plan["image"] or plan["overlay_usr"] else clone("/usr")
        self._shares = [
            (share, clone(share["source"], id_map=namespaces.id_map(share["owner"], plan)))
            for share in plan["shares"]
        ]

    def mount(self) -> None:
        """Put the root together in the folder `root` of the stage, which becomes the working folder."""
        plan, stored = self._plan, list(self._stored)
        mount("tmpfs", STAGE, "mode=755,size=64k")
        os.chdir(STAGE)
        for name, tree in (self._staged | self._stored).items():
            attach(tree, ".", name)
        os.mkdir("root")
        _overlay(stored, plan["bottom"], "root", "root", kept=plan["keep"])
        if plan["overlay_usr"]:
            _overlay(stored, ["mirror", "/usr"], "usr", "root/usr", kept=plan["keep"])
        elif self._usr is not None:
            attach(self._usr, "root", "usr")
        for share, tree in self._shares:
            try:
                attach(tree, "root", share["target"], repair=plan["used"])
            except OSError as error:
                # What the box can't reach need not be hidden, nor what has just left a read-only mount.
                if not share["cover"] or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise


def _overlay(stored: list[str], base: list[str], name: str, target: str, *, kept: bool) -> None:
    lower = ":".join([*(f"{layer}/{name}" for layer in stored), *base])
    is_new = not os.path.exists(f"layer/{name}")
    for folder in (f"layer/{name}", f"layer/{name}-work"):
        os.makedirs(folder, exist_ok=True)
    if is_new and stored:
        # An overlay takes the owner and mode of its root from its top layer alone.
        status = os.stat(f"{stored[0]}/{name}")
        os.chmod(f"layer/{name}", status.st_mode & 0o7777)
        # An id that the box lacks shows as this one.
        if _OVERFLOW_ID not in (status.st_uid, status.st_gid):
            os.chown(f"layer/{name}", status.st_uid, status.st_gid)
    # `volatile` skips syncs. Without it, closing a box waits for all the dirty data on the disk.
    layers = f"lowerdir={lower},upperdir=layer/{name},workdir=layer/{name}-work"
    mount("overlay", target, f"{layers},userxattr{'' if kept else ',volatile'}")


def _mount_disk(plan: Plan) -> None:
    if plan["tmpfs"]:
        mount("tmpfs", plan["layer"], plan["tmpfs"])
    elif plan["mount_image"]:
        command = plan["mount_image"]
        if os.waitpid(os.posix_spawn(command[0], command, {}), 0)[1]:
            raise OSError(errno.EIO, "mount failed", "the box's disk")
