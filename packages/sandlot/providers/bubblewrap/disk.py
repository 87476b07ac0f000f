"""Where a box's writes go: a folder on the host, a disk image, or memory."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Literal

from ...base.errors import Conflict, SandlotError, Unsupported
from ...base.printable import printable

DiskKind = Literal["folder", "image", "tmpfs"]
METHODS: dict[DiskKind, str | None] = {
    "folder": None,
    "image": "an ext4 image of that size",
    "tmpfs": "a tmpfs of that size, whose files count as memory too",
}
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_UNMOUNT_TIME = 30.0


def images_work() -> bool:
    tools = all(shutil.which(tool, path=_SYSTEM_PATH) for tool in ("mkfs.ext4", "mount"))
    return tools and os.geteuid() == 0 and os.access("/dev/loop-control", os.W_OK)


def image_of(folder: Path) -> Path:
    return folder / "disk.ext4"


def recover(folder: Path) -> None:
    """Repair a stopped box's image, if it has one. With no journal, a crash leaves it in any state."""
    image = image_of(folder)
    if not image.exists():
        return
    # The kernel releases it a moment after the box's last process has ended.
    deadline = time.monotonic() + _UNMOUNT_TIME
    while _is_attached(image):
        if time.monotonic() > deadline:
            raise Conflict(f"The box's disk, {image}, is still mounted. Try again.")
        time.sleep(0.01)
    done = subprocess.run(
        ["e2fsck", "-y", image], env={"PATH": _SYSTEM_PATH}, capture_output=True, check=False
    )
    # Lower codes mean that it was sound, or has been repaired.
    if done.returncode >= 4:
        raise SandlotError(f"The box's disk, {image}, is damaged, and e2fsck could not repair it.")


def _is_attached(image: Path) -> bool:
    for device in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            if device.read_bytes().rstrip().endswith(os.fsencode(f"{image.parent.name}/{image.name}")):
                return True
    return False


def prepare(kind: DiskKind, folder: Path, size: float | None, uid: int | None) -> dict[str, object]:
    """Make the folder or image, and return its part of the launcher's plan. Only "image" blocks."""
    layer = folder / "layer"
    layer.mkdir(exist_ok=True)
    if uid is not None:
        os.chown(layer, uid, uid)
    plan: dict[str, object] = {"layer": str(layer), "tmpfs": None, "mount_image": None}
    if kind == "tmpfs" and size:
        owner = "" if uid is None else f",uid={uid},gid={uid}"
        plan["tmpfs"] = f"size={int(size)},nr_inodes={int(size) // 2048},mode=700{owner}"
    elif kind == "image" and size:
        image = image_of(folder)
        if not image.exists():
            # Whole or not at all, since a kept box would take half an image for its disk.
            _make_image(image.with_suffix(".draft"), int(size), uid or 0).replace(image)
        options = ["-n", "-t", "ext4", "-o", "loop,nosuid,nodev,noinit_itable"]
        plan["mount_image"] = [shutil.which("mount", path=_SYSTEM_PATH), *options, str(image), str(layer)]
    return plan


def _make_image(image: Path, size: int, uid: int) -> Path:
    # No journal: it would take much of a small disk, and few boxes outlive a crash of the host.
    options = ["-b", "4096", "-i", "8192", "-I", "256", "-m", "0", "-O", "^has_journal,^resize_inode"]
    extended = f"lazy_itable_init=1,nodiscard,root_owner={uid}:{uid}"
    try:
        with image.open("wb") as file:
            file.truncate(size)
        command = ["mkfs.ext4", "-q", "-F", *options, "-E", extended, str(image)]
        subprocess.run(
            command, env={"PATH": _SYSTEM_PATH}, capture_output=True, text=True, check=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError) as error:
        why = printable(getattr(error, "stderr", None) or str(error)).strip()
        raise Unsupported(
            f"A disk of {size} bytes could not be made: {why}. Ask for a smaller disk."
        ) from None
    return image
