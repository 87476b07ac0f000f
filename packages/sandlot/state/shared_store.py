"""Images and layers that several boxes use, and that are deleted once none does. All of this blocks.

Each box that uses an entry has a hard link to it in its own folder, so the file system counts the users. A
dead box's links go with its folder, so no crash can leave a count wrong.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ..base.errors import SandlotError
from . import snapshot_records
from .fork_points import fork_points
from .home import state_folder, state_home
from .locks import locked
from .owned_folder import OwnedFolder


class SharedStore:
    """A folder in SANDLOT_HOME whose entries stay while a box holds them, or a snapshot or fork names them.

    Args:
        folder: The folder's name.
        link_prefix: With an entry's name after it, the path of a box's link, from that box's folder.
        ref: The file to link to in an entry that is a folder. Empty if entries are files.
        providers: Those whose snapshots may name an entry.
        state_key: The key under which a snapshot's state names one entry, or a list of them.
    """

    def __init__(
        self, folder: str, *, link_prefix: str, ref: str, providers: Collection[str], state_key: str
    ) -> None:
        self._folder = folder
        self._link_prefix = link_prefix
        self._ref = ref
        self._providers = providers
        self._state_key = state_key

    def path_of(self, name: str) -> Path:
        return state_folder(self._folder) / name

    def link_of(self, holder: Path, name: str) -> Path:
        """The path of the link by which the box's folder `holder` holds an entry."""
        return holder / f"{self._link_prefix}{name}"

    def link(self, holder: Path, entry: Path, name: str) -> None:
        """Hold `entry` as `name`. Unless it is a draft, the caller must have the folder locked."""
        link = self.link_of(holder, name)
        link.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.link(entry / self._ref, link)

    def hold(self, holder: Path, names: Iterable[str]) -> None:
        """Keep a snapshot's entries for as long as the folder `holder` exists."""
        with locked(self._folder, shared=True) as folder:
            for name in names:
                if not name.isalnum() or not (folder / name / self._ref).is_file():
                    raise SandlotError("The snapshot's files are gone: it has been deleted.")
                self.link(holder, folder / name, name)

    def held(self, holder: Path) -> list[str]:
        return [link.name.removeprefix(self._link_prefix) for link in holder.glob(f"{self._link_prefix}*")]

    def hold_only(self, holder: Path, names: Collection[str]) -> bool:
        """Release all of a box's entries but these. Returns whether there were others."""
        others = [name for name in self.held(holder) if name not in names]
        for name in others:
            self.link_of(holder, name).unlink()
        return bool(others)

    def collect(self) -> None:
        """Delete the entries that no box or snapshot uses."""
        if not (state_home() / self._folder).is_dir():
            return
        trash = None
        with locked(self._folder) as folder:
            for entry in self._unused(folder):
                if entry.is_dir():
                    # Deleting is slow, so it is done after the lock, in a folder that a crash can't leak.
                    trash = trash or OwnedFolder.create("trash")
                    entry.rename(trash.path / entry.name)
                else:
                    entry.unlink()
        if trash:
            trash.remove()

    def _unused(self, folder: Path) -> list[Path]:
        unheld = [entry for entry in folder.iterdir() if not self._is_held(entry)]
        # After the links: a box releases an entry only once the record that names it is written.
        for provider in self._providers if unheld else ():
            if (states := snapshot_records.states(provider)) is None:
                return []
            unheld = self._unnamed(unheld, states)
        # A fork that was rolled back no longer holds the layers that it was made on.
        return self._unnamed(unheld, fork_points()) if unheld else []

    def _unnamed(self, entries: list[Path], states: Iterable[dict[str, Any]]) -> list[Path]:
        named: list[object] = []
        for state in states:
            names = state.get(self._state_key)
            named += names if isinstance(names, list) else [names]
        return [entry for entry in entries if entry.name not in named]

    def _is_held(self, entry: Path) -> bool:
        with contextlib.suppress(OSError):
            return (entry / self._ref).stat().st_nlink > 1
        return False
