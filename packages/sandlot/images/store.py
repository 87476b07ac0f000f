"""Images for the providers that have no engine: unpacked once, and kept by digest.

    images/KEY/root          the files. Nothing may write here.
    images/KEY/image.json    the digest and the settings
    images/KEY/ref           each box that uses the image has a hard link to this in its folder
    image-names/STAMP        the digest that a name or a path led to

An image appears whole, by a rename. It stays while a box holds it, or a snapshot's state has its key
under "image". `collect` deletes the rest. What is made from an image may be kept in its folder.
"""

import asyncio
import contextlib
import json
import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.errors import SandlotError, Unsupported
from ..base.loop import background, in_thread, shielded
from ..state import snapshot_records
from ..state.files import save_json
from ..state.home import state_folder, state_home
from ..state.locks import locked
from ..state.owned_folder import OwnedFolder, unowned
from .source import Source, identify

__all__ = ["TOOLS", "Image", "Source", "collect", "fetch", "held", "hold", "identify"]

FORMAT = 1
TOOLS = ("skopeo", "umoci")
_KEY = re.compile(r"[0-9a-f]{64}(-\d+)?")
_VARIABLE = re.compile(r"([^=\0\ud800-\udfff]+)=([^\0\ud800-\udfff]*)")
_HELD = "image-ref-"
_USERS = ("bubblewrap", "qemu", "boxlite")
_turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Image:
    key: str
    """Its name in the store."""
    digest: str
    """`sha256:...`, of its configuration, which names every layer."""
    folder: Path
    config: Mapping[str, Any]
    """Env, WorkingDir, User and so on, as the image's author wrote them. A root filesystem has none."""

    @property
    def root(self) -> Path:
        """It has no devices, setuid bits or xattrs. Its links lead anywhere: follow none on the host."""
        return self.folder / "root"

    @property
    def env(self) -> dict[str, str]:
        entries = self.config.get("Env")
        found = (_VARIABLE.fullmatch(str(entry)) for entry in (entries if isinstance(entries, list) else ()))
        return {match[1]: match[2] for match in found if match}


async def fetch(image: str, holder: Path, *, owner: int | None = None, pull: bool = False) -> Image:
    """The image, which stays for as long as the folder `holder` does. That must be in SANDLOT_HOME.

    Its files belong to `owner`, or else to this user. A registry is asked only the first time, or with
    `pull`. Raises `InvalidArgument` for an image that is missing or bad, and `Unavailable` for a missing
    tool. It may be cancelled.
    """
    stop = threading.Event()
    # Those who wait for the same image do so here, where they take up no thread.
    async with _turns.setdefault(image, asyncio.Lock()):
        work = background(in_thread(lambda: _fetch(identify(image), holder, owner, pull, stop)))
        try:
            return await shielded(work)
        except asyncio.CancelledError:
            stop.set()
            await asyncio.wait([work])
            raise


def hold(key: str, holder: Path) -> Image:
    """The image that a snapshot names, which now stays for as long as `holder` does. This blocks."""
    if not _KEY.fullmatch(key) or (image := _hold(key, holder)) is None:
        raise SandlotError("The image that this was made from has been deleted from SANDLOT_HOME.")
    return image


def held(holder: Path) -> list[str]:
    """The keys of the images that a box's folder holds."""
    return [path.name.removeprefix(_HELD) for path in holder.glob(f"{_HELD}*")]


def collect() -> None:
    """Delete the images that no box or snapshot uses. This blocks."""
    if not (state_home() / "image-names").is_dir():
        return
    with _draft() as trash, locked("images") as folder:
        unheld = [path for path in folder.iterdir() if not _is_held(path)]
        # After the links: a box lets go of an image only once the record that names it is written.
        kept = [snapshot_records.states(provider) for provider in _USERS]
        named = [state.get("image") for states in kept for state in states or ()]
        for path in () if None in kept else unheld:
            if path.name not in named:
                path.rename(trash / path.name)
        left = {path.name[:64] for path in folder.iterdir()}
        for note in state_folder("image-names").iterdir():
            if not note.suffix and _noted(note) not in left:
                note.unlink()


def _fetch(source: Source, holder: Path, owner: int | None, pull: bool, stop: threading.Event) -> Image:
    note = state_folder("image-names") / source.stamp()
    suffix = "" if owner is None else f"-{owner}"

    def known() -> Image | None:
        digest = None if pull else _noted(note)
        return _hold(digest + suffix, holder) if digest else None

    if image := known():
        return image
    from .unpack import Unpacking

    with _turn(note.name, stop), _draft() as draft:
        if image := known():
            return image
        unpacking = Unpacking(source, draft, stop)
        digest, config = unpacking.fetch()
        key = digest.removeprefix("sha256:") + suffix
        if (image := _hold(key, holder)) is None:
            (made := draft / "image").mkdir()
            made.chmod(0o755)
            save_json(made / "image.json", {"format": FORMAT, "digest": digest, "config": config})
            (made / "ref").touch()
            unpacking.unpack(made / "root", owner)
            with locked("images") as folder:
                # Another name may have led to the same image meanwhile.
                if not (folder / key).exists():
                    made.rename(folder / key)
                _link(key, holder)
            image = hold(key, holder)
        with locked("images"):
            save_json(note, {"format": FORMAT, "digest": digest}, durable=False)
        return image


def _hold(key: str, holder: Path) -> Image | None:
    with locked("images", shared=True) as folder:
        if not (folder / key).is_dir():
            return None
        try:
            record = json.loads((folder / key / "image.json").read_bytes())
            if record["format"] != FORMAT:
                raise ValueError
            image = Image(key, record["digest"], folder / key, dict(record["config"]))
        except (OSError, ValueError, TypeError, KeyError):
            raise Unsupported(
                f"The image in {folder / key} is damaged, or was stored by a later sandlot. Delete it."
            ) from None
        _link(key, holder)
        return image


def _link(key: str, holder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        os.link(state_folder("images") / key / "ref", holder / f"{_HELD}{key}")


def _is_held(image: Path) -> bool:
    with contextlib.suppress(OSError):
        return (image / "ref").stat().st_nlink > 1
    return False


def _noted(note: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        digest = str(json.loads(note.read_bytes())["digest"]).removeprefix("sha256:")
        return digest if _KEY.fullmatch(digest) else None
    return None


@contextlib.contextmanager
def _turn(stamp: str, stop: threading.Event) -> Iterator[None]:
    """So that processes which want one image at once fetch it once."""
    while (turn := OwnedFolder.claim(f"turn-{stamp}", parent="image-work")) is None:
        if stop.wait(0.05):
            raise SandlotError("Getting the image was cancelled.")
    try:
        yield
    finally:
        turn.remove()


@contextlib.contextmanager
def _draft() -> Iterator[Path]:
    """A folder that goes afterwards, or after a crash with the next use of this."""
    for leftover in unowned("image-work"):
        leftover.remove()
    draft = OwnedFolder.create("draft", parent="image-work")
    try:
        yield draft.path
    finally:
        draft.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.clear)
