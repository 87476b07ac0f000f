"""Between a pod's snapshot and the content of an exported one.

A cluster takes images only from a registry. So a loaded snapshot names its image by digest, and may differ
from that only in the folders that a pod can write to. Any other change needs the archive itself as the image.
"""

import gzip
import io
import posixpath
import re
import shlex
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
# What a pod needs before it has its files, or has mounts in.
_SYSTEM = re.compile(r"/(etc|usr|var)|(/usr)?/(s?bin|lib\w*)(/.*)?|/(dev|proc|run|sys)(/.*)?")
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DISPENSABLE = re.compile(
    # What Python caches by itself when root runs it.
    r".*/__pycache__(/[^/]+)?"
    # sandlot's sudo.
    r"|/usr/(local/)?bin/sudo|/usr/local/lib/sandlot(/.*)?",
    re.DOTALL,
)
# sandlot makes folders there for its sudo, and for the settings that an export leaves out.
_DISPENSABLE_IF_EMPTY = re.compile(r"/etc/.*|/usr/local/share/ca-certificates|/home/[^/]+/\..*", re.DOTALL)
_MAX_GIT_CONFIG = 1 << 20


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

    # By its tag, this machine could get another image than the pod had.
    content.image_name = next(
        (name for name in (state["image"], state.get("running", "")) if "@" in name), None
    )
    if content.image_name is None:
        raise Unsupported(f"Its pod's node had {state['image']} from no registry. Push that image to one.")
    content.architecture = state["architecture"]
    with await snapshots.open_archive(state) as file:
        await content.pull_image()
        await content.run(read)
    # So that what pip has put in the home folder is found.
    env = content.env | {"HOME": HOME, "PATH": f"{content.env.get('PATH', _DEFAULT_PATH)}:{HOME}/.local/bin"}
    content.config["Env"] = [f"{name}={value}" for name, value in env.items()]


def load(content: "SnapshotContent", options: Options) -> dict[str, Any]:
    """Write the archive that a pod unpacks, and return the snapshot's state. This blocks."""
    home, other_home = _homes(content)
    # The pod's own user takes its place, and owns its files.
    content.user = None
    sources = {folder: home if folder == HOME else folder for folder in FOLDERS.values()}
    if workdir := _workdir(content, [*sources, home]):
        sources[workdir] = workdir
    image = _image(content, options, [*dict.fromkeys([*sources.values(), other_home or HOME])])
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
        "digest": image.partition("@")[2],
        "architecture": content.architecture,
        "folders": [*sources],
        "other_home": other_home,
        "workdir": workdir,
    }


def _image(content: "SnapshotContent", options: Options, writable: list[str]) -> str:
    """Name, by its digest, an image that has all of the snapshot's files outside the `writable` folders."""
    if pushed := options.pushed_as:
        return pushed if "@" in pushed else f"{snapshots.repository_of(pushed)}@{content.archive_digest}"
    push = (
        "push the archive to a registry that the cluster can reach:\n"
        f"    skopeo copy --preserve-digests {shlex.quote(f'oci-archive:{content.archive}')} "
        "docker://REGISTRY/NAME\n"
        "Then load it again with options={'pushed_as': 'REGISTRY/NAME'}, or --option pushed_as=REGISTRY/NAME."
    )
    if "@" not in (content.image_name or ""):
        raise Unsupported(
            "Its image is from a file, or its digest in the registry was not noted when it was pulled. (For "
            f"that, make the box again with options={{'pull': True}}.) To use it as it is, {push}"
        )
    outside = [path for path in content.changes_outside(writable) if not _is_dispensable(content, path)]
    if outside:
        more = f" and {len(outside) - 1:,} more" if outside[1:] else ""
        raise Unsupported(
            f"It has changed {outside[0]!r:.200}{more}, and a pod can write only in {', '.join(writable)}. "
            f"To use it as it is, {push}\nFor Python packages, you need no registry: make the "
            "box with setup='pip install --user ...' in place of packages= or requirements=, or pass those "
            "when you create the pods."
        )
    return str(content.image_name)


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
    is_empty = entry and entry.kind == stat.S_IFDIR and not (entry.children or content.image.find(path))
    return bool((is_empty and _DISPENSABLE_IF_EMPTY.fullmatch(path)) or _DISPENSABLE.fullmatch(path))


def _homes(content: "SnapshotContent") -> tuple[str, str | None]:
    """The folder that has the files of the snapshot's home, and any second path at which a pod needs them."""
    own = f"/home/{(content.user or '').partition(':')[0]}"
    home = content.env.get("HOME", own if content.changes.find(own) or content.image.find(own) else "")
    if home != HOME:
        home = home if _HOME.fullmatch(home) else "/root"
        return home, home
    links = (f"/{path}" for path, entry in content.changes.entries() if entry.link == HOME)
    return HOME, next(filter(_HOME.fullmatch, links), None)


def _workdir(content: "SnapshotContent", mounted: list[str]) -> str | None:
    """The image's WORKDIR, if a pod needs one more writable folder for it, and can have one there."""
    path = posixpath.normpath(content.config.get("WorkingDir") or "/")
    if not snapshots.PLAIN_PATH.fullmatch(path) or _SYSTEM.fullmatch(path):
        return None
    if any(posixpath.commonpath([path, other]) in (path, other) for other in mounted):
        return None
    entry = content.changes.find(path) or (None if content.changes.hides(path) else content.image.find(path))
    # A mount on a symlink would hide the folder that it leads to.
    return path if entry and entry.kind == stat.S_IFDIR else None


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
