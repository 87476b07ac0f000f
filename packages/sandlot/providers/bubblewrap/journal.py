"""What it takes to start a kept box again: its layers, and any change to them that a crash cut short."""

import contextlib
import json
import time
from pathlib import Path
from typing import Literal

from ...base.errors import Conflict, Unsupported
from ...state.files import save_json

FORMAT = 1
Step = Literal["freeze", "discard"] | None
"""What is yet to be done with the box's own changes: made into the top layer, or thrown away."""

_NAME = "layers.json"
_EXIT_TIMEOUT = 30.0


def write(folder: Path, layers: list[str], step: Step, guest: int | None) -> None:
    entry = {"format": FORMAT, "layers": layers, "step": step, "guest": guest and [guest, _start_time(guest)]}
    save_json(folder / _NAME, entry)


def read_after_exit(folder: Path) -> tuple[list[str], Step]:
    """Wait for the last guest to exit, since two overlays must never share a folder, and read the journal."""
    try:
        entry = json.loads((folder / _NAME).read_bytes())
        if entry["format"] != FORMAT:
            raise ValueError
        layers, step, (pid, start_time) = list(entry["layers"]), entry["step"], entry["guest"] or (0, None)
    except (OSError, ValueError, TypeError, KeyError):
        raise Unsupported(f"{folder / _NAME} is damaged, or was made by a later sandlot.") from None
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while start_time and _start_time(pid) == start_time:
        if time.monotonic() > deadline:
            raise Conflict(f"The box's last guest, process {pid}, has not finished dying. Try again.")
        time.sleep(0.01)
    return layers, step


def _start_time(pid: int) -> str | None:
    """Return what tells a live process from any other with its pid, even after a reboot. None if dead."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] != b"Z":
            return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {fields[19].decode()}"
    return None
