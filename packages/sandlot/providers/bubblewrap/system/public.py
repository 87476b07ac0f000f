"""Reading and copying those of the host's files that any of its users may read."""

import os
import stat
from pathlib import Path


def is_reachable(path: Path) -> bool:
    """Whether any user may enter the folders above `path`."""
    try:
        return all(os.stat(folder).st_mode & stat.S_IXOTH for folder in path.parents)
    except OSError:
        return False


def read(path: str | Path) -> bytes | None:
    """Return the content of a regular file that any user may read, or else None."""
    real = Path(os.path.realpath(path))
    try:
        mode = real.stat().st_mode
        if stat.S_ISREG(mode) and mode & stat.S_IROTH and is_reachable(Path(path)) and is_reachable(real):
            return real.read_bytes()
    except OSError:
        pass
    return None


def read_text(path: str | Path) -> str:
    """Like `read`, but as text that `write` stores unchanged, and empty instead of None."""
    return os.fsdecode(read(path) or b"")


def write(root: Path, path: str | Path, content: str | bytes, *, executable: bool = False) -> None:
    """Write the file that the box sees at `path`. A symlink there is replaced, since it leads to the host."""
    target = root / os.path.relpath(path, "/")
    if _make_parents(root, target):
        target.unlink(missing_ok=True)
        target.write_bytes(os.fsencode(content))
        if executable:
            target.chmod(0o755)


def link(root: Path, path: str | Path, leads_to: str) -> None:
    """Make a symlink that the box sees at `path`, unless something is there."""
    target = root / os.path.relpath(path, "/")
    if _make_parents(root, target) and not os.path.lexists(target):
        target.symlink_to(leads_to)


def make_folder(root: Path, path: str | Path) -> None:
    _make_parents(root, root / os.path.relpath(path, "/") / "child")


def copy(root: Path, source: Path) -> None:
    """Copy a file, symlink or folder to the same path in the box, without what is private in it."""
    if not is_reachable(source) or not os.path.lexists(source):
        return
    mode = source.lstat().st_mode
    if stat.S_ISLNK(mode):
        link(root, source, os.readlink(source))
    elif stat.S_ISDIR(mode) and mode & 0o005 == 0o005:
        make_folder(root, source)
        for child in source.iterdir():
            copy(root, child)
    elif (content := read(source)) is not None:
        write(root, source, content, executable=bool(mode & stat.S_IXUSR))


def _make_parents(root: Path, target: Path) -> bool:
    """Make the parents of `target`. False if a file or a symlink, which may leave `root`, is in the way."""
    folder = str(root)
    for name in target.relative_to(root).parts[:-1]:
        folder = f"{folder}/{name}"
        try:
            if not stat.S_ISDIR(os.lstat(folder).st_mode):
                return False
        except FileNotFoundError:
            os.mkdir(folder)
    return True
