"""Snapshots, which are Modal images.

Modal doesn't promise that a sandbox outlives its image. So one that is no longer wanted is only noted, with a
file whose time says from when, and is deleted once no sandbox runs on it.
"""

import contextlib
import os
import time
from pathlib import Path

import modal

from sandlot import state_folder
from sandlot.providers import delete_each

from .account import Account, Missing, ask

TAG = "sandlot-snapshot"


def discard(image_id: str, *, after: float = 0, box_id: str = "") -> None:
    """Have `collect` delete it, once that many seconds have passed, or that box is abandoned."""
    note = _notes() / Path(image_id).name
    # Another process must not see the note before it has its time.
    draft = note.with_name(f".{note.name}.{os.getpid()}")
    draft.write_text(box_id)
    os.utime(draft, (time.time() + after,) * 2)
    draft.replace(note)


def abandon(box_id: str) -> None:
    """Have `collect` delete any image that this box's owner had yet to decide on when it died."""
    for note in _notes().glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):
            if note.read_text() == box_id:
                discard(note.name)


def retain(image_id: str) -> None:
    (_notes() / Path(image_id).name).unlink(missing_ok=True)


async def collect(account: Account) -> None:
    async def delete(image_id: str) -> None:
        if not await account.tagged({TAG: image_id}):
            client = await account.client()
            with contextlib.suppress(Missing):
                await ask(lambda: modal.Image.objects.delete.aio(image_id, client=client))
            retain(image_id)

    await delete_each(_due(), delete, "snapshots")


def _due() -> list[str]:
    due = []
    for note in _notes().glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):
            if note.stat().st_mtime <= time.time():
                due.append(note.name)
    return due


def _notes() -> Path:
    return state_folder("modal-unwanted-1")
