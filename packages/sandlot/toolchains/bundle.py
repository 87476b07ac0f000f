"""A toolchain's folder for boxes: a cached copy of its small files, with mounts for the large ones.

Only what `contents` lists is in it. That includes no socket, no likely secret, and nothing that a symlink
leads to, unless it is a file of the system that every user may read. All of this blocks.
"""

import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
import zipfile
from pathlib import Path

from ..base.errors import Unavailable
from ..base.public_files import is_reachable
from ..state.cache import cached
from ..transfer.push.likely_secrets import is_secret_name
from .contents import Contents, contents_of
from .names import PROGRAMS, ROOT

# Each mount adds to a box's start, and each copy to the disk.
_MIN_MOUNTED = 4 << 20
_SYSTEM = ("/usr", "/etc")
# Settings that a toolchain may keep among the files that it needs.
_SETTINGS = re.compile(r"\.?npmrc|net\.properties|jmxremote\..*|pip\.conf")
_LIBRARY = re.compile(r"^\s*(\S+) => (/.*) \(0x", re.MULTILINE)


def mounts_for(tool: str, program: Path) -> dict[str, Path]:
    """Return the mounts that show a toolchain in a box, and build its folder if need be."""
    contents = contents_of(tool, program)
    main = f"bin/{PROGRAMS.get(tool, PROGRAMS['python'])[0]}"
    if not {main, "bin"} & {*contents.parts, *contents.links}:
        raise Unavailable(
            f"tools: {program} is not in a usual install of {tool}, so it can't be shared. "
            "If it is a wrapper, put the real one first on PATH."
        )
    facts = [(name, str(path), _stamp(path)) for name, path in sorted(contents.parts.items())]
    key = repr([facts, contents.links, contents.texts, _stamp(Path(__file__))])
    name = f"tool-{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}"
    try:
        folder = cached(name, lambda draft: _Builder(contents, draft).build())
    except OSError as error:
        raise Unavailable(f"tools: {tool} can't be shared: {error}.") from None
    mounts = json.loads((folder / "mounts.json").read_bytes())
    return {f"{ROOT}/{tool}": folder / "root"} | {
        f"{ROOT}/{tool}/{at}": Path(path) for at, path in mounts.items()
    }


class _Builder:
    """Fills one toolchain's folder."""

    def __init__(self, contents: Contents, draft: Path) -> None:
        self._contents = contents
        self._draft = draft
        self._root = draft / "root"
        self._mounts: dict[str, str] = {}

    def build(self) -> None:
        contents = self._contents
        for name, path in (_libraries(contents) | contents.parts).items():
            real = path.resolve()
            if real.exists() and (self._is_own(real) or _is_public(real) or real.parent == path.parent):
                self._place(self._root / name, real, ())
        for name, target in contents.links.items():
            self._made(name).symlink_to(target)
        for name, text in contents.texts.items():
            self._made(name).write_text(text)
        for name, archive in contents.archives.items():
            with zipfile.ZipFile(archive) as files:
                files.extractall(self._made(name))
        # Whatever the caller's umask, any user of the box may run it.
        for folder, _, names in os.walk(self._root):
            for each in (Path(folder), *(Path(folder, name) for name in names)):
                if not each.is_symlink():
                    each.chmod(0o755 if each.stat().st_mode & stat.S_IXUSR else 0o644)
        (self._draft / "mounts.json").write_text(json.dumps(self._mounts))

    def _made(self, name: str | Path) -> Path:
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def _is_own(self, real: Path) -> bool:
        return real.is_relative_to(self._contents.prefix)

    def _place(self, target: Path, source: Path, above: tuple[Path, ...]) -> None:
        """Mount or copy `source`. A folder that holds something unfit is taken apart."""
        if source.is_symlink():
            real = Path(os.path.realpath(source))
            if _is_public(real) and real not in above:
                self._place(target, real, above)
            elif self._is_own(real):
                # It leads nowhere in the box, unless its target is shared too.
                self._made(target).symlink_to(os.path.relpath(real, source.parent))
            return
        if not _is_fit(source):
            return
        size = _size_if_fit(source, source)
        if size is not None and size >= _MIN_MOUNTED:
            self._made(target).mkdir() if source.is_dir() else self._made(target).touch()
            self._mounts[str(target.relative_to(self._root))] = str(source)
        elif source.is_dir():
            self._made(target).mkdir(exist_ok=True)
            for child in source.iterdir():
                self._place(target / child.name, child, (*above, source))
        else:
            shutil.copyfile(source, self._made(target))
            status = source.stat()
            target.chmod(status.st_mode & 0o777 | 0o600)
            # Python checks its compiled files against this.
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _is_fit(path: Path) -> bool:
    """Whether a file or folder may be shared, leaving aside what it holds."""
    mode = path.lstat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) or not os.access(path, os.R_OK):
        return False
    name = os.fsencode(path.name) + b"/" * stat.S_ISDIR(mode)
    if _SETTINGS.fullmatch(path.name) or ("testdata" not in path.parts and is_secret_name(name, name)):
        return False
    return bool(mode & stat.S_IROTH) or not any(map(path.is_relative_to, _SYSTEM))


def _size_if_fit(path: Path, top: Path) -> int | None:
    """The bytes in a file or folder. None if it could not be mounted whole as part of `top`."""
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        target = os.readlink(path)
        return 0 if not os.path.isabs(target) and Path(os.path.realpath(path)).is_relative_to(top) else None
    if not _is_fit(path):
        return None
    total = status.st_size
    for child in path.iterdir() if stat.S_ISDIR(status.st_mode) else ():
        if (size := _size_if_fit(child, top)) is None:
            return None
        total += size
    return total


def _is_public(real: Path) -> bool:
    """Whether a path is the system's, and any user may read it."""
    try:
        in_system = any(map(real.is_relative_to, _SYSTEM))
        return in_system and is_reachable(str(real)) and bool(real.stat().st_mode & stat.S_IROTH)
    except OSError:
        return False


def _libraries(contents: Contents) -> dict[str, Path]:
    """The shared libraries that the toolchain brings itself, as conda's and rustup's do."""
    ldd = shutil.which("ldd", path=os.defpath)
    if not contents.linked or not ldd or contents.prefix == Path("/usr"):
        return {}
    listed = subprocess.run([ldd, *contents.linked], capture_output=True, env={}, check=False).stdout
    found = {name: Path(path).resolve() for name, path in _LIBRARY.findall(os.fsdecode(listed))}
    return {f"lib/{name}": path for name, path in found.items() if path.is_relative_to(contents.prefix)}


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns
