"""Between stored layers and images, and the content of an exported snapshot."""

import hashlib
import json
import logging
import os
import platform
import re
import stat
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ...base.errors import InvalidArgument, SandlotError, Unsupported
from ...base.loop import in_thread
from ...images import owners, store
from ...images.file_tree import WHITEOUT, Entry, FileTree, has_attributes, require_room
from ...images.layer_tar import write_layer
from ...images.snapshot_content import SnapshotContent, this_architecture
from ..local import python_runtime
from . import base_layer, layout
from .launcher import Launcher
from .layers import LAYERS, LayerStack, flush, new_name

_SCRIPT = Path(__file__).with_name("exports_main.py")
_FIELDS = ("kind", "mode", "uid", "gid", "mtime", "link", "size", "extents", "opaque")
_PACKAGE_DATABASE = "var/lib/dpkg/status"
_USE_AN_IMAGE = (
    'For a snapshot that loads anywhere, make the box from an image, such as image="python:3.12-slim".'
)
_log = logging.getLogger("sandlot")


class SnapshotCopier:
    """Moves one snapshot's files. `uid` is the host's id of a box's root, if that is not the caller."""

    def __init__(self, content: SnapshotContent, launcher: Launcher, uid: int | None) -> None:
        self._content = content
        self._launcher = launcher
        self._uid = uid
        self._list = content.folder / "list"

    async def export(self, state: Mapping[str, Any]) -> None:
        content, layers = self._content, [LAYERS.path_of(name) for name in reversed(state["layers"])]

        def hold() -> store.StoredImage | None:
            LAYERS.hold(content.folder, state["layers"])
            image = store.hold(state["image"], content.folder) if "image" in state else None
            folders = [layer / name for layer in layers for name in ("root", "usr")]
            folders += [image.root] if image else []
            self._launcher.host_ids.check_stored(state.get("ids"), folders, self._uid)
            return image

        image = await in_thread(hold)
        for layer in layers:
            await self._read(layer / "root", content.changes)
            # An empty one may have been made by the store, and then has not the owner of /usr.
            if not image and await in_thread(lambda: _has_entries(layer / "usr")):  # noqa: B023
                await self._read(layer / "usr", content.changes, at="usr")
        if image:
            content.config, content.image_name = dict(image.config), state.get("pinned")
            await self._read(image.root, content.image)
            for path, uid, gid, mode in await in_thread(lambda: owners.listed(image.folder)):
                if entry := content.image.find(path):
                    entry.uid, entry.gid, entry.mode = uid, gid, mode
        else:
            content.host = {"system": _system(), "python": state["python"]}
            content.host_path = await self._trim_for_default_box()

    async def load(self) -> dict[str, Any]:
        content, changes = self._content, self._content.changes
        if content.architecture != this_architecture():
            raise Unsupported(f"It is for {content.architecture}, and this machine is {this_architecture()}.")
        await content.run(lambda: require_room(content.folder, content.image.size() + changes.size()))
        stack, ids = LayerStack(content.folder, keep=False), self._launcher.host_ids.name
        layer, draft = new_name(), stack.draft()
        state: dict[str, Any] = {"layers": [layer], **({"ids": ids} if ids else {})}
        if content.host:
            _check_host(content.host, changes)
            await self._trim_for_default_box()
            if changes.find("usr"):
                await self._write(draft / "usr", ((path[4:], each) for path, each in changes.entries("usr")))
                changes.remove("usr")
            state["python"] = python_runtime.VERSION
        await self._write(draft / "root", changes.entries())
        if not content.host:
            state |= {"image": await self._store_image(), "pinned": content.image_name}
        await in_thread(flush)
        await in_thread(lambda: stack.store(draft, layer))
        return state

    async def _store_image(self) -> str:
        content, made = self._content, self._content.folder / "image"

        def find_digest() -> str:
            # Of what is stored, and not what the archive says, which could be another image's digest.
            digest = hashlib.sha256(json.dumps(["loaded", content.config]).encode())
            for piece in write_layer(content.spool, content.image.entries(), sparse=True):
                digest.update(piece)
            return f"sha256:{digest.hexdigest()}"

        digest = await content.run(find_digest)
        key = store.key_of(digest, owners.Owners(self._uid, self._launcher.host_ids.name))
        if not await in_thread(lambda: store.hold_if_stored(key, content.folder)):
            await in_thread(lambda: store.begin(made, digest, content.config))
            await self._write(made / "root", content.image.entries())
            await in_thread(flush)
            await in_thread(lambda: store.add(made, key, content.folder))
        return key

    async def _trim_for_default_box(self) -> Callable[[str], str]:
        """Drop the deletions that hide nothing here. Returns what gives the host's path of a box's file."""
        root = await base_layer.get(self._uid) / "root"

        def on_host(path: str) -> str:
            return f"/{path}" if path.startswith("usr/") else f"{root}/{path}"

        await self._content.run(
            lambda: self._content.changes.trim(lambda path: os.path.lexists(on_host(path)))
        )
        return on_host

    async def _read(self, root: Path, tree: FileTree, at: str = "") -> None:
        def add() -> None:
            with self._list.open("rb") as listing:
                for name, fields in map(json.loads, listing):
                    same = fields.get("same_as")
                    fields["stripped"] = has_attributes(fields.pop("attributes", ()))
                    entry = Entry(**fields) if same is None else tree.find(os.path.join(at, same))
                    assert entry is not None
                    tree.add(f"{at}/{name}".strip("/"), entry)

        await self._run("read", root)
        await self._content.run(add)

    async def _write(self, root: Path, entries: Iterable[tuple[str, Entry]]) -> None:
        def write_list() -> None:
            first_paths: dict[Entry, str] = {}
            with self._list.open("w", encoding="ascii") as listing:
                for path, entry in entries:
                    fields = {name: getattr(entry, name) for name in _FIELDS}
                    if entry.kind == stat.S_IFREG and first_paths.setdefault(entry, path) != path:
                        fields["same_as"] = first_paths[entry]
                    listing.write(json.dumps([path, fields]) + "\n")
            root.mkdir()

        await self._content.run(write_list)
        await self._run("write", root)

    async def _run(self, how: str, root: Path) -> None:
        spool = self._content.spool.file
        spool.flush()
        arguments = how, root, self._list, spool.name, self._uid or 0, self._launcher.ids
        output = await self._launcher.run_python(str(_SCRIPT), *map(str, arguments))
        spool.seek(0, os.SEEK_END)
        if output != "done":
            raise SandlotError(f"The snapshot's files could not be copied: {output or 'it was killed'}.")


def _has_entries(folder: Path) -> bool:
    try:
        return bool(os.listdir(folder))
    except PermissionError:
        return True


def _system() -> str:
    """Name this machine's distribution and its release, such as "debian 12"."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return "linux"
    return re.sub(
        r"[^\w .+-]", "", f"{release['ID']} {release.get('VERSION_ID', '')}", flags=re.ASCII
    ).strip()


def _check_host(host: Mapping[str, str], changes: FileTree) -> None:
    """Refuse a default box's changes if they would not work on this machine's programs."""
    usr = changes.find("usr")
    if usr and (usr.kind != stat.S_IFDIR or usr.opaque):
        raise InvalidArgument("It replaces /usr, which no default box can do.")
    if usr and not layout.usr_can_be_overlaid():
        raise Unsupported(
            f"It has files in /usr, which is read-only in this machine's boxes. {_USE_AN_IMAGE}"
        )
    python = host["python"]
    packages = changes.find(f"{base_layer.VENV}/lib/python{python}/site-packages")
    if python != python_runtime.VERSION and packages and packages.children:
        raise Unsupported(
            f"Its pip packages are for Python {python}, and boxes here have {python_runtime.VERSION}. "
            f"Load it, and use it, under Python {python}. {_USE_AN_IMAGE}"
        )
    if host["system"] != _system():
        if (database := changes.find(_PACKAGE_DATABASE)) and database.kind != WHITEOUT:
            raise Unsupported(
                f"It has system packages for {host['system']}, and this machine runs {_system()}. "
                f"{_USE_AN_IMAGE}"
            )
        _log.warning(
            "This snapshot was made on %s. Its boxes get the programs of %s.", host["system"], _system()
        )
