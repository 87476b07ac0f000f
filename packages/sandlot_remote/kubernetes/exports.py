"""Between a pod's snapshot and the content of an exported one.

A cluster takes images only from a registry. So a loaded snapshot names its image, and may differ from that
only in the folders that a pod can write to. Any other change needs an image that has it: the archive itself.
"""

import gzip
import hashlib
import io
import re
import stat
import tarfile
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any

from sandlot import TooLarge, Unsupported

from . import snapshots
from .archive import MODES
from .options import Options
from .pod_spec import FOLDERS, GIT_CONFIG, HOME

if TYPE_CHECKING:
    from sandlot.providers import SnapshotContent

_BITS = {"r": stat.S_IRUSR, "w": stat.S_IWUSR, "x": stat.S_IXUSR}
_MAX_LIST = 256 << 20
_HOME = re.compile(r"/root|/home/\w[\w.-]{0,63}", re.ASCII)
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DISPENSABLE = re.compile(
    # What Python caches by itself when root runs it.
    r".*/__pycache__(/[^/]+)?"
    # sandlot's sudo.
    r"|/usr/(local/)?bin/sudo|/usr/local/lib/sandlot(/.*)?"
    # The certificate stores that sandlot updates in a box with a network. A pod gets them by its variables.
    r"|/(etc|usr|opt)/(.*/)?(ca-certificates\.crt|(tls-)?ca-bundle\.(crt|pem)|cacerts|sandlot\.(crt|pem|json))"
    r"|/etc/ssl/(cert\.pem|certs/[0-9a-f]{8}\.\d+)|/(etc/skel|home/[^/]+)/\.pki(/.*)?",
    re.DOTALL,
)
_PACKAGE_LISTS = ("var/lib/dpkg/status", "lib/apk/db/installed", "var/lib/rpm/rpmdb.sqlite")
# Plain names, apart from those that a pod has mounts over.
_COMPARED = re.compile(
    r"(?!(dev|home|proc|root|run|sys|tmp|var/run|workspace)/|etc/(host|passwd|resolv))[\w./+-]{1,200}",
    re.ASCII,
)
_SAMPLES, _MAX_SAMPLED = 60, 16 << 20
_MAX_GIT_CONFIG = 1 << 20
_PUSH = (
    "Push the archive to a registry that the cluster can reach, with `skopeo copy oci-archive:FILE "
    "docker://REGISTRY/NAME`, and load it with options={'pushed_as': 'REGISTRY/NAME'}."
)


async def export(state: Mapping[str, Any], content: "SnapshotContent") -> None:
    def read() -> None:
        for folder in (*state["folders"], MODES):
            file.seek(0)
            content.add_folder(folder, file, inside=folder)
        _close_again(content)
        for _, entry in content.changes.entries():
            # The pod's uid means nothing elsewhere, where commands run as root.
            entry.uid = entry.gid = 0
        if temporary := content.changes.find("tmp"):
            temporary.mode = 0o1777
        if other := state.get("other_home"):
            content.changes.add(other.lstrip("/"), type(content.changes.root)(stat.S_IFLNK, link=HOME))

    with await snapshots.open_archive(state) as file:
        content.image_name, content.architecture = state["image"], state["architecture"]
        await content.pull_image()
        await content.run(read)
    # So that what pip has put in the home folder is found.
    env = content.env | {"HOME": HOME, "PATH": f"{content.env.get('PATH', _DEFAULT_PATH)}:{HOME}/.local/bin"}
    content.config["Env"] = [f"{name}={value}" for name, value in env.items()]


def load(content: "SnapshotContent", options: Options) -> dict[str, Any]:
    """Write the archive that a pod unpacks, and return the snapshot's state. This blocks."""
    image = options.pushed_as or content.image_name
    if image is None:
        raise Unsupported(f"Its image is from a file, and a cluster can't pull that. {_PUSH}")
    home, other_home = _homes(content)
    sources = {folder: home if folder == HOME else folder for folder in FOLDERS.values()}
    outside = content.changes_outside([*sources.values(), other_home or HOME])
    outside = [path for path in outside if not _is_dispensable(content, path)]
    if outside and not options.pushed_as:
        more = f" and {len(outside) - 1:,} more" if outside[1:] else ""
        raise Unsupported(
            f"It has changed {outside[0]!r:.200}{more}, and a pod can write only in /workspace, /tmp and its "
            f"home folder. Install there, as with `pip install --user`. Or make it an image. {_PUSH}"
        )
    samples = _samples(content, with_changes=bool(options.pushed_as))
    draft = snapshots.FILES.create()
    try:
        with gzip.open(draft.path, "wb", 1) as packed:
            with tarfile.open(fileobj=packed, mode="w", encoding="utf-8") as archive:
                _write(content, sources, archive, min(options.max_snapshot, content.max_size))
            size = packed.tell()
        draft.make_durable()
        draft.hand_over(content.folder)
    finally:
        draft.release()
    return {
        **snapshots.describe(draft, size),
        "image": image,
        "digest": None,
        "samples": samples,
        "architecture": content.architecture,
        "folders": [*sources],
        "other_home": other_home,
    }


def _close_again(content: "SnapshotContent") -> None:
    """Take away the permissions that the pod added for its `tar`."""
    for name, bit in _BITS.items():
        if not (listed := content.changes.find(f"{MODES}/{name}")):
            continue
        if listed.size > _MAX_LIST:
            raise TooLarge("It has too many files that their owner can't read.")
        for path in b"".join(content.spool.chunks(listed, [(0, listed.size)])).split(b"\0"):
            if path and (entry := content.changes.find(path.decode(errors="surrogateescape"))):
                entry.mode &= ~bit


def _is_dispensable(content: "SnapshotContent", path: str) -> bool:
    entry = content.changes.find(path)
    # sandlot makes folders there for its sudo, and for settings that an export leaves out.
    is_empty = entry and entry.kind == stat.S_IFDIR and not (entry.children or content.image.find(path))
    return bool((is_empty and path.startswith("/etc/")) or _DISPENSABLE.fullmatch(path))


def _homes(content: "SnapshotContent") -> tuple[str, str | None]:
    """The folder that has the files of the snapshot's home, and any second path at which a pod needs them."""
    home = content.env.get("HOME", "")
    if home != HOME:
        home = home if _HOME.fullmatch(home) else "/root"
        return home, home
    links = (f"/{path}" for path, entry in content.changes.entries() if entry.link == HOME)
    return HOME, next(filter(_HOME.fullmatch, links), None)


def _write(
    content: "SnapshotContent", sources: Mapping[str, str], into: tarfile.TarFile, limit: float
) -> None:
    """Write the folders as a pod's `tar` would have: see `archive`."""
    lists = {name: bytearray() for name in _BITS}
    git_config, has_git_config = f"{HOME[1:]}/.gitconfig", False
    for folder, source in sources.items():
        with (content.folder / "folder.tar").open("w+b") as file:
            content.write_folder(source, file, inside=folder[1:])
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as clean:
                for member in clean:
                    content.check()
                    # The folder itself is a mount.
                    if member.name == folder[1:]:
                        continue
                    if into.offset + member.size > limit:
                        raise TooLarge(f"Its files come to more than {limit:,.0f} bytes, with their holes.")
                    data: IO[bytes] | None = clean.extractfile(member) if member.isreg() else None
                    has_git_config |= member.name == git_config
                    if data and member.name == git_config and member.size < _MAX_GIT_CONFIG:
                        data = _with_git_config(member, data.read())
                    for name in _BITS if member.isdir() else ["r"] if member.isreg() else ():
                        if not member.mode & _BITS[name]:
                            member.mode |= _BITS[name]
                            lists[name] += member.name.encode(errors="surrogateescape") + b"\0"
                    # BusyBox's tar knows no holes, so they are written out.
                    member.pax_headers, member.uid, member.gid = {}, 0, 0
                    into.addfile(member, data)
    added = {f"{MODES}/{name}": bytes(paths) for name, paths in lists.items()}
    for path, text in (added if has_git_config else added | {git_config: GIT_CONFIG.encode()}).items():
        member = tarfile.TarInfo(path)
        member.size = len(text)
        into.addfile(member, io.BytesIO(text))


def _with_git_config(member: tarfile.TarInfo, text: bytes) -> IO[bytes]:
    if GIT_CONFIG.encode() not in text:
        text += f"\n{GIT_CONFIG}".encode()
    member.size = len(text)
    return io.BytesIO(text)


def _samples(content: "SnapshotContent", *, with_changes: bool) -> dict[str, str]:
    """Hash the image's package list and newest files, by which a pod can tell that it runs the same image."""
    files = {}
    for tree in (content.image, content.changes) if with_changes else (content.image,):
        readable = {""}
        for path, entry in tree.entries():
            change = content.changes.find(path) if with_changes and tree is content.image else None
            replaced = change and (change.opaque or change.kind != stat.S_IFDIR)
            if path and not replaced and path.rpartition("/")[0] in readable and entry.mode & stat.S_IROTH:
                if entry.kind == stat.S_IFDIR and entry.mode & stat.S_IXOTH:
                    readable.add(path)
                elif entry.kind == stat.S_IFREG and _COMPARED.fullmatch(path):
                    files[path] = entry
    newest = sorted(files, key=lambda path: files[path].mtime or 0, reverse=True)
    hashes: dict[str, str] = {}
    room = _MAX_SAMPLED
    for path in (*filter(files.__contains__, _PACKAGE_LISTS), *newest):
        if len(hashes) < _SAMPLES and 0 < files[path].size <= room:
            room -= files[path].size
            digest = hashlib.sha256()
            for chunk in content.spool.chunks(files[path], [(0, files[path].size)]):
                digest.update(chunk)
            hashes[f"/{path}"] = digest.hexdigest()
    return hashes
