"""Stored layers: the frozen changes that snapshots and forks are made of. All of this blocks.

    layers/ID/root, layers/ID/usr    what lies over the base
    layers/ID/ref                    each live box that uses the layer has a hard link to this

A layer stays while a box or a snapshot's record names it. A dead box's links go with its folder, so
nothing is counted that a crash could get wrong.
"""

import contextlib
import errno
import os
import secrets
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path

from ...base.errors import SandlotError
from ...state import snapshot_records
from ...state.home import state_folder, state_home
from ...state.locks import locked
from ...state.owned_folder import OwnedFolder


def path_of(layer: str) -> Path:
    return state_folder("layers") / layer


def draft(box_folder: Path, name: str | None = None) -> Path:
    """Make an empty layer. Until it is stored, it is deleted with the box."""
    path = box_folder / f"draft-{name or new_name()}"
    path.mkdir(exist_ok=True)
    path.chmod(0o755)
    return path


def new_name() -> str:
    return secrets.token_hex(8)


def store(box_folder: Path, finished: Path, layer: str) -> str:
    """Move a draft into the store, held by this box. If a crash cuts this short, it may be done again."""
    for name in ("root", "usr"):
        (finished / name).mkdir(exist_ok=True)
    (finished / "ref").touch()
    (box_folder / "refs").mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.link(finished / "ref", box_folder / "refs" / layer)
    finished.rename(path_of(layer))
    return layer


def hold(box_folder: Path, layers: Iterable[str]) -> None:
    """Keep these layers for as long as the box's folder exists."""
    (box_folder / "refs").mkdir(exist_ok=True)
    with locked("layers", shared=True):
        for layer in layers:
            try:
                os.link(path_of(layer) / "ref", box_folder / "refs" / layer)
            except FileExistsError:
                continue
            except FileNotFoundError:
                raise SandlotError("The snapshot's files are gone: it has been deleted.") from None


def hold_only(box_folder: Path, layers: Collection[str]) -> None:
    """Release all of the box's layers but these."""
    if unused := [ref for ref in box_folder.glob("refs/*") if ref.name not in layers]:
        for ref in unused:
            ref.unlink()
        collect()


def flush() -> None:
    """Sync the store's disk, since boxes' overlays never do."""
    command = ["sync", "-f", str(state_folder("layers"))]
    # In its own session, so that Ctrl-C at a terminal doesn't turn into a failed write.
    if subprocess.run(command, env={"PATH": os.defpath}, start_new_session=True, check=False).returncode:
        raise OSError(errno.EIO, "the disk could not be synced")


def collect() -> None:
    """Delete the layers that nothing uses."""
    if not (state_home() / "layers").is_dir():
        return
    trash = None
    with locked("layers") as folder:
        unheld = [path for path in folder.iterdir() if not _is_held(path)]
        # After the links: a box releases a layer only once the record that names it is written.
        states = snapshot_records.states("bubblewrap") if unheld else []
        if states is None:
            return
        named = {layer for state in states for layer in state.get("layers", ())}
        for path in (path for path in unheld if path.name not in named):
            # Deleting is slow, so it is done after the lock, in a folder that a crash can't leak.
            trash = trash or OwnedFolder.create("trash")
            path.rename(trash.path / path.name)
    if trash:
        trash.remove()


def _is_held(layer: Path) -> bool:
    with contextlib.suppress(OSError):
        return (layer / "ref").stat().st_nlink > 1
    return False
