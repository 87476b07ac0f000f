"""sandlot's folder on the host, and the clearing of what dead owners left in it."""

import contextlib
import errno
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs

from ..base.errors import Conflict, SandboxGone, Unavailable
from . import locks

FORMAT = 1
_RECORD = "box.json"
_UNUSED_FOR = 30 * 86400
_DYING_TIME = 30.0
_UNIX = sys.platform != "win32"
_held: set[str] = set()


def home() -> Path:
    chosen = os.environ.get("SANDLOT_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("sandlot")


def state_folder(name: str) -> Path:
    """The folder `name` in SANDLOT_HOME, which is made if need be. Only this user can enter it."""
    path = home() / name
    try:
        if not path.is_dir():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700, exist_ok=True)
        if not is_ours(status := path.stat()):
            raise PermissionError(errno.EACCES, "it belongs to another user")
        if status.st_mode & 0o077 and _UNIX:
            path.chmod(0o700)
    except OSError as error:
        raise Unavailable(
            f"Can't keep state in {path}: {error.strerror}. Set SANDLOT_HOME to a folder of your own."
        ) from None
    return path


def is_ours(status: os.stat_result) -> bool:
    """Windows has no owners by number. There, the user's data folder is private already."""
    return not hasattr(os, "geteuid") or bool(status.st_uid == os.geteuid())


def remove_tree(path: Path) -> None:
    """Delete a tree that a tenant has had its way with."""
    try:
        shutil.rmtree(path, ignore_errors=not _UNIX)
    except (OSError, RecursionError):
        # Folders without permissions, or nested thousands deep. Neither tool follows links, and
        # hard links to the host's own files are gone before chmod could change those.
        for command in (["rm", "-rf"], ["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*command, "--", path], env={"PATH": os.defpath}, capture_output=True, check=False)


def save_json(path: Path, value: object, *, durable: bool = True, draft: str | None = None) -> None:
    """Replace a file whole. `durable` makes it last through a crash of the host. Writers must take turns."""
    temporary = path.with_name(draft or f"{path.name}.draft")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(json.dumps(value).encode())
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(temporary, path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    if durable and _UNIX:
        fd = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _replace(draft: Path, path: Path) -> None:
    # Windows refuses while another process is reading the old file.
    for _ in range(0 if _UNIX else 100):
        with contextlib.suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(0.01)
    draft.replace(path)


def is_locked(path: Path) -> bool:
    """Whether a live process holds this folder."""
    if (fd := locks.take(path, shared=True)) is None:
        return path.is_dir()
    locks.release(fd)
    return False


@contextlib.contextmanager
def locked(name: str, *, shared: bool = False) -> Iterator[Path]:
    """A state folder, for a moment's work that other threads and processes must not meet half done."""
    while (fd := locks.take(path := state_folder(name), shared=shared, wait=True)) is None:
        pass
    try:
        yield path
    finally:
        locks.release(fd)


class BoxFolder:
    """A box's files on the host. Its owner holds it locked, so an unlocked one is a leftover."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self.id = path.name
        self.kept = False
        """`remove` leaves the files, for `reopen`."""
        self._lock = lock
        _held.add(self.id)

    @classmethod
    def create(cls, provider: str, among: str = "boxes") -> "BoxFolder":
        while True:
            path = state_folder(among) / f"{provider}-{secrets.token_hex(6)}"
            path.mkdir(0o700)
            # Another process may take it for a leftover before it is locked.
            if (lock := locks.take(path)) is not None:
                return cls(path, lock)

    @classmethod
    def claim(cls, name: str, among: str) -> "BoxFolder | None":
        """The folder of that name, which is made if need be. None while another holds it."""
        (path := state_folder(among) / name).mkdir(0o700, exist_ok=True)
        return None if (lock := locks.take(path)) is None else cls(path, lock)

    @classmethod
    def reopen(cls, box_id: str) -> "BoxFolder":
        """A stopped box's folder, once its last run is cleared away. This blocks."""
        path, deadline = state_folder("boxes") / box_id, time.monotonic() + _DYING_TIME
        while (lock := locks.take(path)) is None:
            if not path.is_dir():
                raise SandboxGone(f"The files of the box {box_id} have been deleted. Remove it.")
            if time.monotonic() > deadline:
                raise Conflict(f"Another process holds the files of the box {box_id}. Try again.")
            time.sleep(0.01)
        folder = cls(path, lock)
        folder.kept = True
        if not folder._remove_cgroups(folder._read_record().get("cgroups"), _DYING_TIME):
            folder.release()
            raise Conflict(f"The processes of the box {box_id} have not finished dying. Try again.")
        return folder

    def record(self, *, cgroups: Sequence[Path] = ()) -> None:
        """Note what else must go with the box, before that is made."""
        record = {"format": FORMAT, "cgroups": [str(path) for path in cgroups]}
        (self.path / _RECORD).write_text(json.dumps(record))

    def remove(self) -> None:
        try:
            record = self._read_record()
            ours = record.get("format", FORMAT) == FORMAT
            if ours and self._remove_cgroups(record.get("cgroups"), 2) and not self.kept:
                remove_tree(self.path)
        finally:
            self.release()

    def release(self) -> None:
        locks.release(self._lock)
        _held.discard(self.id)

    def _read_record(self) -> dict[str, object]:
        try:
            return dict(json.loads((self.path / _RECORD).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _remove_cgroups(self, paths: object, patience: float) -> bool:
        """False while processes are still dying. The folder then stays for the next sweep."""
        deadline = time.monotonic() + patience
        for path in paths if isinstance(paths, list) else ():
            while str(path).endswith(self.id):
                try:
                    os.rmdir(path)
                except OSError as error:
                    if error.errno != errno.EBUSY:
                        break
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(0.005)
        return True


def unowned(among: str, prefix: str = "") -> Iterator[BoxFolder]:
    """The folders whose owners have died, now locked by this process. `remove` or `release` each."""
    parent = state_folder(among)
    for name in os.listdir(parent):
        if (
            name.startswith(prefix)
            and name not in _held
            and (lock := locks.take(f"{parent}/{name}")) is not None
        ):
            yield BoxFolder(parent / name, lock)


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """A folder that is built once, appears whole, and is kept for as long as this process lives."""
    cache = state_folder("cache")
    path = cache / name
    while locks.take(path, shared=True) is None:
        if path.is_dir():
            # Another process is just moving it in, or out.
            time.sleep(0.01)
            continue
        _prune(cache)
        draft = cache / f"draft-{secrets.token_hex(6)}"
        draft.mkdir()
        if (lock := locks.take(draft)) is None:
            continue
        try:
            build(draft)
            try:
                draft.rename(path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
        finally:
            if draft.exists():
                remove_tree(draft)
            locks.release(lock)
    os.utime(path)
    return path


def _prune(cache: Path) -> None:
    for path in cache.iterdir():
        with contextlib.suppress(FileNotFoundError):
            stale = path.name.startswith("draft-") or path.stat().st_mtime < time.time() - _UNUSED_FOR
            if stale and (lock := locks.take(path)) is not None:
                try:
                    remove_tree(path.rename(cache / f"draft-{secrets.token_hex(6)}"))
                finally:
                    locks.release(lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_held.clear)
