"""Files in SANDLOT_HOME that hold a provider's snapshots, and are deleted once nothing uses them."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from ..base.errors import Unsupported
from ..state.locks import locked
from ..state.owned_folder import OwnedFolder, unowned
from ..state.shared_store import SharedStore


class SnapshotDraft:
    """A new file for a snapshot. Unless a snapshot or a fork names it, it lasts only until `release`."""

    def __init__(self, path: Path, holder: OwnedFolder) -> None:
        self.path = path
        """The file to write. Its name goes in the snapshot's state, under the key "file"."""
        self._holder = holder

    def make_durable(self) -> None:
        """Make the file survive a crash of the host."""
        for path in (self.path,) if sys.platform == "win32" else (self.path, self.path.parent):
            descriptor = os.open(path, os.O_RDWR if path == self.path else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def hand_over(self, folder: Path) -> None:
        """Hold the file, even after `release`, for as long as `SnapshotContent.folder` exists."""
        (folder / "refs").mkdir(exist_ok=True)
        os.link(self.path, folder / "refs" / self.path.name)

    def release(self) -> None:
        """Stop holding the file, so that `SnapshotFiles.collect` may delete it."""
        self._holder.remove()


class SnapshotFiles:
    """Stores each of a provider's snapshots as one file on this machine. Every method blocks.

    A file stays for as long as the state of a snapshot, or of a live fork, has its name under the key "file".

    Args:
        provider: The provider's name.
    """

    def __init__(self, provider: str) -> None:
        self._folder, self._holders = f"{provider}-snapshots-1", f"{provider}-drafts-1"
        self._store = SharedStore(
            self._folder, link_prefix="file-", ref="", providers=[provider], state_key="file"
        )

    def create(self) -> SnapshotDraft:
        """Make an empty file, which this process holds until it releases it or dies."""
        holder = OwnedFolder.create("draft", parent=self._holders)
        try:
            with locked(self._folder, shared=True) as folder:
                path = folder / os.urandom(12).hex()
                path.touch(0o600)
                self._store.link(holder.path, path, path.name)
        except BaseException:
            holder.remove()
            raise
        return SnapshotDraft(path, holder)

    def open(self, state: Mapping[str, Any]) -> IO[bytes]:
        """Open a snapshot's file. It can be read to its end even if the snapshot is deleted meanwhile."""
        path = self._store.path_of(Path(state["file"]).name)
        try:
            return path.open("rb")
        except FileNotFoundError:
            raise Unsupported(
                f"The snapshot's files are missing from {path}. If `Snapshot.list()` still has it, delete it."
            ) from None

    def collect(self) -> None:
        """Delete the files that nothing uses, including those that a killed process was writing."""
        for holder in unowned(self._holders):
            holder.remove()
        self._store.collect()
