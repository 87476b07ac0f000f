"""Images for the providers that have no engine: unpacked once, and kept by digest.

    images/KEY/root          the files. Nothing may write here.
    images/KEY/image.json    the digest and the settings
    images/KEY/owners.json   the owners and modes that the image gives its files
    images/KEY/ref           each box that uses the image has a hard link to this in its folder
    image-names/STAMP        the digest that a name or a path led to, and its registry's name for that

An image appears whole, by a rename. What is made from it may be kept in its folder.
"""

import asyncio
import contextlib
import json
import os
import re
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..base.errors import SandlotError, Unsupported
from ..base.loop import background, in_thread, wait_or_stop
from ..state.files import save_json
from ..state.home import state_folder, state_home
from ..state.locks import locked
from ..state.owned_folder import OwnedFolder, scratch_folder, unowned
from ..state.shared_store import SharedStore
from .owners import Owners
from .settings import ImageSettings
from .source import ImageSource, identify

FORMAT = 1
TOOLS = ("skopeo", "umoci")
_KEY = re.compile(r"[0-9a-f]{64}(-\d+)?")
_PROVIDERS = ("bubblewrap", "qemu", "boxlite")
IMAGES = SharedStore("images", link_prefix="image-ref-", ref="ref", providers=_PROVIDERS, state_key="image")
_OWN = Owners()
_fetch_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class StoredImage:
    """An unpacked image in the store."""

    key: str
    """Its name in the store: the digest of its configuration, and a number for its files' owners, if any."""
    folder: Path
    config: Mapping[str, Any]
    """Env, WorkingDir, User and so on, as the image's author wrote them. A root filesystem has none."""
    pinned: str | None = None
    """NAME@DIGEST, which stands for it in its registry wherever the tag moves. Only `fetch` sets this."""

    @property
    def root(self) -> Path:
        """Its files, with no devices, setuid bits or xattrs. Follow none of its symlinks on the host."""
        return self.folder / "root"

    @property
    def env(self) -> dict[str, str]:
        return ImageSettings(self.key, self.config).env


async def fetch(image: str, holder: Path, *, owners: Owners = _OWN, pull: bool = False) -> StoredImage:
    """Get an image, and keep it for as long as the folder `holder`, in SANDLOT_HOME, exists.

    Its files belong to `owners`, by default to this user. A registry is asked only the first time, or with
    `pull`. Raises `InvalidArgument` for an image that is missing or bad, and `Unavailable` for a missing
    tool. It may be cancelled.
    """
    stop = threading.Event()
    # Those who wait for the same image do so here, where they take up no thread.
    async with _fetch_locks.setdefault(image, asyncio.Lock()):
        work = background(in_thread(lambda: _fetch(identify(image), holder, owners, pull, stop)))
        return await wait_or_stop(work, stop.set)


def hold(key: str, holder: Path) -> StoredImage:
    """Find an image by its key, and keep it for as long as the folder `holder` exists. This blocks."""
    if not _KEY.fullmatch(key) or (image := hold_if_stored(key, holder)) is None:
        raise SandlotError("The image that this was made from has been deleted from SANDLOT_HOME.")
    return image


def begin(made: Path, digest: str, config: Mapping[str, Any]) -> None:
    """Make the folder of a new image, in SANDLOT_HOME. Write its `root`, and then call `add`. This blocks."""
    made.mkdir()
    made.chmod(0o755)
    save_json(made / "image.json", {"format": FORMAT, "digest": digest, "config": config})
    (made / "ref").touch()


def add(made: Path, key: str, holder: Path) -> StoredImage:
    """Move a finished image into the store, held by the folder `holder`. This blocks."""
    with locked("images") as folder:
        # Another name may have led to the same image meanwhile.
        if not (folder / key).exists():
            made.rename(folder / key)
        IMAGES.link(holder, folder / key, key)
    return hold(key, holder)


def key_of(digest: str, owners: Owners) -> str:
    number = zlib.crc32(owners.others.encode()) if owners.others else owners.root
    return digest.removeprefix("sha256:") + ("" if number is None else f"-{number}")


def digest_of(key: object) -> str:
    """Return the part of a key that is the same whoever owns the image's files."""
    return str(key).partition("-")[0]


def collect() -> None:
    """Delete the images that no box or snapshot uses. This blocks."""
    if not any((state_home() / name).is_dir() for name in ("image-names", "image-work")):
        return
    for leftover in unowned("image-work"):
        leftover.remove()
    IMAGES.collect()
    with locked("images") as folder:
        remaining = {path.name[:64] for path in folder.iterdir()}
        for name_file in state_folder("image-names").iterdir():
            if not name_file.suffix and _cached_digests(name_file)[0] not in remaining:
                name_file.unlink()


def _fetch(
    source: ImageSource, holder: Path, owners: Owners, pull: bool, stop: threading.Event
) -> StoredImage:
    name_file = state_folder("image-names") / source.stamp()

    def cached() -> StoredImage | None:
        digest, pinned = (None, None) if pull else _cached_digests(name_file)
        image = hold_if_stored(key_of(digest, owners), holder) if digest else None
        return image and replace(image, pinned=pinned)

    if image := cached():
        return image
    from .unpack import ImageUnpacker

    with _fetch_lock(name_file.name, stop), scratch_folder("image-work") as draft:
        if image := cached():
            return image
        unpacker = ImageUnpacker(source, draft, stop)
        digest, config = unpacker.fetch()
        key, pinned = key_of(digest, owners), unpacker.pin(digest)
        if (image := hold_if_stored(key, holder)) is None:
            begin(draft / "image", digest, config)
            unpacker.unpack(draft / "image", owners)
            image = add(draft / "image", key, holder)
        with locked("images"):
            save_json(name_file, {"format": FORMAT, "digest": digest, "pinned": pinned}, durable=False)
        return replace(image, pinned=pinned)


def hold_if_stored(key: str, holder: Path) -> StoredImage | None:
    with locked("images", shared=True) as folder:
        if not (folder / key).is_dir():
            return None
        try:
            record = json.loads((folder / key / "image.json").read_bytes())
            if record["format"] != FORMAT:
                raise ValueError
            image = StoredImage(key, folder / key, dict(record["config"]))
        except (OSError, ValueError, TypeError, KeyError):
            raise Unsupported(
                f"The image in {folder / key} is damaged, or was stored by a later sandlot. Delete it."
            ) from None
        IMAGES.link(holder, folder / key, key)
        return image


def _cached_digests(name_file: Path) -> tuple[str | None, str | None]:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        record = json.loads(name_file.read_bytes())
        digest = str(record["digest"]).removeprefix("sha256:")
        return digest if _KEY.fullmatch(digest) else None, record.get("pinned")
    return None, None


@contextlib.contextmanager
def _fetch_lock(stamp: str, stop: threading.Event) -> Iterator[None]:
    """Lock an image's name, so that processes which want it at the same time fetch it once."""
    while (lock := OwnedFolder.claim(f"turn-{stamp}", parent="image-work")) is None:
        if stop.wait(0.05):
            raise SandlotError("Getting the image was cancelled.")
    try:
        yield
    finally:
        lock.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_fetch_locks.clear)
