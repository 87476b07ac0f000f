"""What a provider gives for the export of a snapshot, and gets for a load."""

import platform
import stat
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any, TypeVar

from ..base.architectures import ARCHITECTURES
from ..base.errors import InvalidArgument, SandlotError, TooLarge, Unsupported
from ..base.loop import run_in_own_thread, wait_or_stop
from ..guest.paths import JOURNAL
from . import store
from .archives import PARSE_ERRORS, decompressed
from .export import export
from .file_tree import Entry, FileTree, Spool
from .layer_tar import read_layer, write_layer
from .settings import ImageSettings

T = TypeVar("T")

# Mounts, and what sandlot keeps in a box for one run: its certificates and its settings for the network.
_NOT_THE_BOXES = ("proc", "sys", "dev", "opt/sandlot", "tmp/.sandlot", JOURNAL.decode()[1:])


def this_architecture() -> str:
    return ARCHITECTURES.get(platform.machine(), platform.machine())


class SnapshotContent:
    """A snapshot's files and settings, on their way to or from an archive.

    The files are in two parts: `image`, and the box's `changes` to it. Whatever was added to them has been
    checked, so they hold no path that leads outside, and no device, setuid bit or extended attribute. Methods
    that read or write files block, so call them through `run`. `max_size` is the most that a load may store.
    """

    def __init__(self, folder: Path, spool: IO[bytes], max_size: float) -> None:
        self.folder = folder
        """A scratch folder in SANDLOT_HOME. It is deleted once the snapshot's record has been written."""
        self.max_size = max_size
        self.spool = Spool(spool, self.check)
        self.image = FileTree(self.spool, is_layer=False)
        self.changes = FileTree(self.spool, is_layer=True)
        self.image_name: str | None = None
        """The image's name in a registry with its digest, as in NAME@sha256:..., if it has one."""
        self.config: dict[str, Any] = {}
        """The image's Env, User, WorkingDir, Entrypoint and Cmd."""
        self.architecture = this_architecture()
        self.host: dict[str, str] | None = None
        """For a default box, which has no image: the `system` and the `python` that it stood on."""
        self.host_path: Callable[[str], str] | None = None
        """For the export of a default box: gives the path on this machine of a file that it began with."""
        self.user: str | None = None
        """For a load: the USER of a build. A provider whose boxes have only one user sets it to None."""
        self.archive = self.archive_digest = ""
        """For a load: the file's path, and the digest that a registry has for it once it is pushed."""
        self._stop = threading.Event()

    @property
    def env(self) -> dict[str, str]:
        """The image's variables."""
        return ImageSettings("", self.config).env

    async def run(self, work: Callable[[], T]) -> T:
        """Run blocking `work` in a thread. If this is cancelled, the methods that `work` calls raise."""
        return await wait_or_stop(run_in_own_thread(work, "sandlot-snapshot"), self._stop.set)

    def check(self) -> None:
        """Raise if the export or the load has been cancelled."""
        if self._stop.is_set():
            raise SandlotError("It was cancelled.")

    async def pull_image(self) -> None:
        """Fill `image` and `config` from the registry that has `image_name`. This needs skopeo and umoci."""
        if self.image_name is None:
            raise Unsupported("Its provider gave neither its image nor that image's name.")
        image = await store.fetch(self.image_name, self.folder)
        self.config = dict(image.config) | self.config

        def read() -> None:
            with (self.folder / "image.tar").open("w+b") as packed:
                export(image, packed)
                packed.seek(0)
                read_layer(self.image, packed)

        await self.run(read)

    def add_folder(self, path: str, tar: IO[bytes], *, inside: str = "") -> None:
        """Replace the folder `path` with the content of a tar file, or of the folder `inside` in that."""
        self.changes.add(path.strip("/"), Entry(stat.S_IFDIR, opaque=True))
        try:
            with decompressed(tar) as plain:
                read_layer(self.changes, plain, at=path.strip("/"), inside=inside.strip("/"))
        except (InvalidArgument, TooLarge):
            raise
        except PARSE_ERRORS as error:
            raise InvalidArgument(f"Its copy of {path!r:.200} is damaged: {error!r:.200}.") from None

    def write_folder(self, path: str, into: IO[bytes], *, inside: str = "") -> None:
        """Write the folder `path`, as a box sees it, as a plain tar file whose names start with `inside`."""
        top, whole = path.strip("/"), FileTree(self.spool, is_layer=False)
        hidden = self.changes.hides(top)
        for name, entry in (*(() if hidden else self.image.entries(top)), *self.changes.entries(top)):
            whole.add(name, entry)
        whole.trim(lambda _: False)
        renamed = ((f"{inside}{name[len(top) :]}".strip("/"), entry) for name, entry in whole.entries(top))
        into.writelines(write_layer(self.spool, renamed, sparse=True))

    def changes_outside(self, folders: Collection[str]) -> list[str]:
        """List the paths that the box changed outside these folders. A mere parent is no change."""
        tops = tuple(f"{folder.strip('/')}/" for folder in folders)
        return [
            f"/{path}"
            for path, entry in self.changes.entries()
            if not f"{path}/".startswith(tops)
            and (entry.kind != stat.S_IFDIR or entry.opaque or not (entry.children or self.image.find(path)))
        ]

    def tidy(self) -> None:
        """Drop from `changes` what is not the box's own, and what changes nothing."""
        for path in _NOT_THE_BOXES:
            self.changes.remove(path)
        for path, entry in self.changes.entries():
            if entry.kind == stat.S_IFDIR and entry.mtime is None:
                below = self.image.find(path)
                if below and below.kind == stat.S_IFDIR:
                    entry.mode, entry.uid, entry.gid, entry.mtime = (
                        below.mode,
                        below.uid,
                        below.gid,
                        below.mtime,
                    )
        if self.host is None:
            self.image.trim(lambda _: False)
            self.changes.trim(lambda path: self.image.find(path) is not None)
