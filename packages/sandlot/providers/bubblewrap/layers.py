"""Stored layers: the frozen changes that snapshots and forks are made of. All of this blocks.

layers/ID/root, layers/ID/usr    what lies over the base
layers/ID/ref                    each live box that uses the layer has a hard link to this
boxes/ID/layers.json             a kept box's journal: its layers, and any change to them that is under way
"""

import contextlib
import errno
import json
import os
import secrets
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ...base.errors import Conflict, Unsupported
from ...state import subordinate_ids
from ...state.files import remove_tree, save_json
from ...state.home import state_folder
from ...state.shared_store import SharedStore
from . import disk

FORMAT = 1
LAYERS = SharedStore("layers", link_prefix="refs/", ref="ref", providers=["bubblewrap"], state_key="layers")
Step = Literal["freeze", "discard"] | None
"""What is yet to be done with the box's own changes: made into the top layer, or thrown away."""

_EXIT_TIMEOUT = 30.0


class LayerStack:
    """The stored layers under one box's own changes."""

    def __init__(self, box_folder: Path, *, keep: bool, ids: str = "") -> None:
        """`ids` names the host's ids of the box's users, if it has any but root."""
        self.names: list[str] = []
        """From the top down."""
        self.switch_failed = False
        self._folder = box_folder
        self._keep = keep
        self._ids = ids
        self._journal = box_folder / "layers.json"

    def draft(self, name: str | None = None) -> Path:
        """Make an empty layer. Until it is stored, it is deleted with the box."""
        path = self._folder / f"draft-{name or new_name()}"
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
        return path

    def store(self, draft: Path, layer: str) -> None:
        """Move a draft into the store, held by this box. If a crash cuts this short, it may be done again."""
        for name in ("root", "usr"):
            if not (draft / name).exists():
                (draft / name).mkdir()
                (draft / name).chmod(0o755)
        (draft / "ref").touch()
        LAYERS.link(self._folder, draft, layer)
        draft.rename(LAYERS.path_of(layer))

    def switch(self, step: Step, layers: list[str]) -> None:
        """Put the halted box on `layers`. A kept box journals that first, so `recover` can finish it."""
        if freezing := step == "freeze" and not LAYERS.path_of(layers[0]).exists():
            # If the host's disk is full, this fails while the box is still whole.
            self.draft(layers[0])
        self.write_journal(layers, step)
        try:
            if freezing:
                self._freeze(layers[0])
            if step:
                self._set_aside()
            self.names = layers
            self.write_journal(layers)
        except OSError:
            self.switch_failed = True
            raise

    def release_unused(self) -> None:
        """Delete the box's drafts, and release the layers that it is not on."""
        # The box's files may be in a draft, or in a layer that is not among `names` yet.
        if not self.switch_failed:
            self._remove_drafts()
            if LAYERS.hold_only(self._folder, self.names):
                LAYERS.collect()

    def write_journal(self, layers: list[str], step: Step = None, *, guest_pid: int | None = None) -> None:
        if self._keep:
            guest = guest_pid and [guest_pid, _start_time(guest_pid)]
            entry = {"format": FORMAT, "layers": layers, "step": step, "guest": guest}
            save_json(self._journal, entry | ({"ids": self._ids} if self._ids else {}))

    def recover(self, check_ids: Callable[[object, list[Path]], None]) -> None:
        """Prepare a stopped box to start again, and finish any switch that a crash cut short.

        `check_ids` is first given the ids that the box last had, and the folders that hold its files.
        """
        try:
            entry = json.loads(self._journal.read_bytes())
            if entry["format"] != FORMAT:
                raise ValueError
            layers, step = list(entry["layers"]), entry["step"]
            pid, start_time = entry["guest"] or (0, None)
        except (OSError, ValueError, TypeError, KeyError):
            raise Unsupported(f"{self._journal} is damaged, or was made by a later sandlot.") from None
        # Two overlays must never share a folder.
        deadline = time.monotonic() + _EXIT_TIMEOUT
        while start_time and _start_time(pid) == start_time:
            if time.monotonic() > deadline:
                raise Conflict(f"The box's last guest, process {pid}, has not finished dying. Try again.")
            time.sleep(0.01)
        own = [self._folder / "layer", *self._folder.glob("draft-*")]
        check_ids(entry.get("ids"), [*own, *map(LAYERS.path_of, layers)])
        disk.recover(self._folder)
        self.switch(step, layers)
        self._remove_drafts()

    def _remove_drafts(self) -> None:
        for draft in list(self._folder.glob("draft-*")):
            remove_tree(draft)

    def _set_aside(self) -> None:
        """Move the box's own changes to a draft, which is deleted later."""
        old = self.draft()
        for path in (self._folder / "layer", disk.image_of(self._folder)):
            with contextlib.suppress(FileNotFoundError):
                path.rename(old / path.name)

    def _freeze(self, layer: str) -> None:
        """Store the box's own changes, which must be in a folder on the host, as a layer."""
        frozen = self.draft(layer)
        for path in filter(os.path.isdir, (self._folder / "layer" / name for name in ("root", "usr"))):
            try:
                path.rename(frozen / path.name)
            except PermissionError:
                # A folder can't be moved without permission to write to it.
                if subordinate_ids.run(["mv", "--", str(path), str(frozen)]) is None:
                    raise
        self.store(frozen, layer)


def new_name() -> str:
    return secrets.token_hex(8)


def flush() -> None:
    """Sync the store's disk, since boxes' overlays never do."""
    command = ["sync", "-f", str(state_folder("layers"))]
    # In its own session, so that Ctrl-C at a terminal doesn't turn into a failed write.
    if subprocess.run(command, env={"PATH": os.defpath}, start_new_session=True, check=False).returncode:
        raise OSError(errno.EIO, "the disk could not be synced")


def _start_time(pid: int) -> str | None:
    """Return what tells a live process from any other with its pid, even after a reboot. None if dead."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] != b"Z":
            return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {fields[19].decode()}"
    return None
