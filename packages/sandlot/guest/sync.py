"""The box's end of a push, a pull or a diff. It answers requests, each a list, until its input ends."""

from __future__ import annotations

import _socket
import errno
import os
import time

from . import sync_wire as wire
from .link import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from io import BufferedReader
    from typing import Any

    from .sync_ignore import Rules

_NOT_FILES = (b"/proc", b"/sys", b"/dev")
# The name that shows that a folder may have one, the kind of its rules, and the rest of its path.
_IGNORE_FILES = ((b".git", b"info/exclude", b"/info/exclude"), (b".gitignore", b".gitignore", b""))
_MAX_IGNORE_FILE = 1 << 20


def main() -> None:
    os.umask(0)
    try:
        SyncServer().serve()
    except (EOFError, ConnectionError):
        # The host has finished, or given up.
        pass


class SyncServer:
    """Serves one transfer. Each `on_` method is a request."""

    # On the host, what stands for `os` in a box that has no guest.
    system: Any = os

    def __init__(self) -> None:
        self._attach(0, 1)

    def serve(self) -> None:
        while True:
            op, *arguments = self._list()
            getattr(self, f"on_{op.decode()}")(arguments)
            self._output.flush()

    def on_connect(self, arguments: list[bytes]) -> None:
        """Move to a socket of the host's, which is faster than the link."""
        folder, name = arguments
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            # A socket's whole path may have only 108 bytes.
            os.chdir(folder)
            connection.connect(name)
        except OSError as error:
            self._answer([error_stamp(error)])
            return
        connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, 4 * wire.CHUNK)
        self._answer([b""])
        self._output.flush()
        fd = connection.detach()
        self._attach(fd, fd)

    def on_enter(self, arguments: list[bytes]) -> None:
        """Reply with an absolute path's stamp. If it is a folder, later paths start there."""
        path, make = arguments
        try:
            if make:
                self.system.umask(0o022)
                self.system.makedirs(path, exist_ok=True)
                self.system.umask(0)
            status = self.system.stat(path)
            if status.st_mode & wire.KIND == wire.FOLDER:
                self.system.chdir(path)
                self._answer([wire.stamp(status), b""])
            else:
                folder, name = self.system.path.split(self.system.path.realpath(path))
                self.system.chdir(folder)
                self._answer([wire.stamp(status), name])
        except OSError as error:
            self._answer([error_stamp(error), b""])

    def on_scan(self, arguments: list[bytes]) -> None:
        """Reply with paths and their stamps, parents first. It stops once there are more than the host takes.

        If it is to be `live`, the ignore files that it comes across add to the host's rules.
        """
        limit, live, *rules = arguments
        self._answer(self._walk([b""], int(limit), _rules(rules), bool(live)))

    def on_scan_all(self, arguments: list[bytes]) -> None:
        """Scan, and enter `.git` folders too."""
        limit, _, *rules = arguments
        self._answer(self._walk([b""], int(limit), _rules(rules), False, with_git=True))

    def on_left(self, _: list[bytes]) -> None:
        """Reply with the paths and stamps that the last scan left out, but not their contents."""
        self._answer(self._left_out)

    def on_walk(self, arguments: list[bytes]) -> None:
        """Scan some folders, with no rules."""
        limit, *folders = arguments
        self._answer(self._walk([folder + b"/" for folder in folders], int(limit), None, False))

    def _walk(
        self, folders: list[bytes], limit: int, rules: Rules | None, live: bool, with_git: bool = False
    ) -> list[bytes]:
        found: list[bytes] = []
        self._left_out: list[bytes] = []
        root = self.system.getcwdb()
        pending: list[tuple[bytes, bool | None]] = [(folder, None) for folder in folders]
        while pending and len(found) <= 2 * limit:
            folder, inherited = pending.pop()
            try:
                entries = {entry.name: entry for entry in self.system.scandir(folder or b".")}
            except OSError as error:
                if error.errno != errno.ENOENT or not folder:
                    found += (folder[:-1], error_stamp(error))
                continue
            if live and rules:
                for name, kind, rest in _IGNORE_FILES:
                    if name in entries:
                        rules.add(kind, folder, b"", self._patterns(folder + name + rest))
            for name, entry in entries.items():
                path = folder + name
                try:
                    status = entry.stat(follow_symlinks=False)
                except OSError as error:
                    if error.errno != errno.ENOENT:
                        found += (path, error_stamp(error))
                    continue
                if name.startswith(wire.TEMP_PREFIX):
                    continue
                slash = b"/" if status.st_mode & wire.KIND == wire.FOLDER else b""
                # Git knows its own folder whatever the rules say.
                is_git = live and name == b".git"
                verdict = rules.decide(folder, name + slash, inherited) if rules and not is_git else None
                if verdict is not False:
                    found += (path, wire.stamp(status))
                else:
                    self._left_out += (path, wire.stamp(status))
                    if not (slash and rules and rules.reaches_into(path + slash, name + slash)):
                        continue
                enters = slash and (with_git or name.lower() != b".git")
                if enters and not (root == b"/" and root + path in _NOT_FILES):
                    pending.append((path + slash, verdict))
        return found

    def _patterns(self, path: bytes) -> list[bytes]:
        """Read an ignore file. As in git, a symlink or an unreadable file has no patterns."""
        from .sync_ignore import lines

        try:
            status = self.system.lstat(path)
            if status.st_mode & wire.KIND != wire.FILE or status.st_size > _MAX_IGNORE_FILE:
                return []
            with self._reader(path) as file:
                return lines(file.read(_MAX_IGNORE_FILE))
        except OSError:
            return []

    def _reader(self, path: bytes) -> BufferedReader:
        return open(os.open(path, wire.READING), "rb")

    def on_stat(self, paths: list[bytes]) -> None:
        real: dict[bytes, bool] = {}
        self._answer([stamp_at(path, real, self.system) for path in paths])

    def on_clock(self, _: list[bytes]) -> None:
        """Reply with a time that is later than that of any file written so far."""
        self._answer([b"%d" % time.time_ns()])

    def on_hash(self, paths: list[bytes]) -> None:
        """Reply with each path's stamp, and the digest of the content that goes with it."""
        found: list[bytes] = []
        for path in paths:
            try:
                status, source = _open(path)
                if isinstance(source, bytes):
                    found += (wire.stamp(status), wire.digest(source))
                    continue
                try:
                    found += (wire.stamp_of_open(source, status), wire.digest_file(source, status.st_size))
                finally:
                    os.close(source)
            except OSError as error:
                found += (error_stamp(error), b"")
        self._answer(found)

    def on_get(self, paths: list[bytes]) -> None:
        """For each path: its stamp, as many bytes as that says, and "+" if they are of one version."""
        for path in paths:
            try:
                status, source = _open(path)
            except OSError as error:
                self._output.write(wire.block(error_stamp(error)))
                continue
            left, rewritten = status.st_size, False
            if isinstance(source, bytes):
                self._output.write(wire.block(wire.stamp(status)))
                left -= self._output.write(source[:left])
            else:
                self._output.write(wire.block(wire.stamp_of_open(source, status)))
                left, after = self._send(source, left), os.fstat(source)
                # One that has grown is taken for a log, of which any start is a version.
                rewritten = after.st_mtime_ns != status.st_mtime_ns and after.st_size <= status.st_size
                os.close(source)
            for start in range(0, left, wire.CHUNK):
                self._output.write(bytes(min(wire.CHUNK, left - start)))
            self._output.write(b"-" if left or rewritten else b"+")

    def on_put(self, _: list[bytes]) -> None:
        """Write records, each followed by its content, and reply with each path's new stamp.

        If the input ends first, the stamps are those of the records that were carried out.
        """
        writer, stamps = self._writer(), []
        try:
            while record := self._block():
                path, mode, size, mtime, expected = record.split(b"\0")
                stamps.append(writer.write(path, int(mode), int(size), int(mtime), expected))
        except EOFError:
            pass
        writer.finish()
        self._answer(stamps)

    def _writer(self) -> SyncWriter:
        return SyncWriter(self._read)

    def _send(self, fd: int, left: int) -> int:
        if left > wire.CHUNK:
            self._output.flush()
            try:
                while left and (sent := os.sendfile(self._output.fileno(), fd, None, left)):
                    left -= sent
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOSYS):
                    raise
        while left and (chunk := os.read(fd, min(left, wire.CHUNK))):
            left -= self._output.write(chunk)
        return left

    def _attach(self, reading: int, writing: int) -> None:
        self._input = open(reading, "rb", 64 << 10, closefd=False)  # noqa: SIM115
        self._output = open(writing, "wb", 64 << 10, closefd=False)  # noqa: SIM115

    def _read(self, size: int) -> bytes:
        data = self._input.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _block(self) -> bytes:
        return self._read(int.from_bytes(self._read(4), "big"))

    def _list(self) -> list[bytes]:
        return b"".join(iter(self._block, b"")).split(b"\0")[:-1]

    def _answer(self, fields: list[bytes]) -> None:
        self._output.writelines(wire.blocks(fields))


def _rules(fields: list[bytes]) -> Rules | None:
    """Parse rules. Each source is its kind, folder, path from above, number of patterns, and patterns."""
    if not fields:
        return None
    from .sync_ignore import Rules

    rules, rest = Rules(), iter(fields)
    for kind in rest:
        rules.add(kind, next(rest), next(rest), [next(rest) for _ in range(int(next(rest)))])
    return rules


def _open(path: bytes) -> tuple[os.stat_result, int | bytes]:
    """A file's status and descriptor, or a symlink's status and target."""
    status = os.lstat(path)
    if status.st_mode & wire.KIND == wire.LINK:
        wire.wait_for_ctime(status.st_ctime_ns)
        return status, os.readlink(path)
    if status.st_mode & wire.KIND != wire.FILE:
        raise OSError(errno.EINVAL, "")
    fd = os.open(path, wire.READING)
    status = os.fstat(fd)
    wire.wait_for_ctime(status.st_ctime_ns)
    return status, fd


def error_stamp(error: OSError) -> bytes:
    return b"!" + errno.errorcode.get(error.errno or 0, "EIO").encode()


def stamp_at(path: bytes, real: dict[bytes, bool], system: Any) -> bytes:
    """A path's stamp, which is empty behind a symlink. `real` caches which folders are not symlinks."""
    folder = path.rpartition(b"/")[0]
    try:
        if folder not in real:
            above = reversed(list(wire.parents(path)))
            real[folder] = all(system.lstat(parent).st_mode & wire.KIND == wire.FOLDER for parent in above)
        return wire.stamp(system.lstat(path)) if real[folder] else b""
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        return error_stamp(error)


class SyncWriter:
    """Carries out a push's records, without following symlinks. A mode of 0 deletes the path."""

    def __init__(self, read: Callable[[int], bytes], system: Any = os) -> None:
        self._system = system
        self._read = read
        self._unread = 0
        self._latest = 1
        self._folders: list[tuple[bytes, int, int]] = []
        self._failed: set[bytes] = set()

    def write(self, path: bytes, mode: int, size: int, mtime: int, expected: bytes) -> bytes:
        """Carry out one record, if the path still has the `expected` stamp. Returns its new stamp."""
        self._unread = size
        try:
            if self._failed and not self._failed.isdisjoint(wire.parents(path)):
                raise OSError(errno.ENOTDIR, "")
            if not mode:
                _delete(path, expected, self._system)
                return b""
            if mode & wire.KIND == wire.FOLDER:
                if not expected:
                    self._system.mkdir(path, 0o700)
                self._folders.append((path, mode, mtime))
                return b"%d 0 0 0 0" % mode
            status = self._install(path, mode, mtime, expected)
        except OSError as error:
            self._failed.add(path)
            while self._unread:
                self._read_chunk()
            return error_stamp(error)
        self._latest = max(self._latest, status.st_ctime_ns)
        return wire.stamp(status)

    def finish(self) -> None:
        for path, mode, mtime in reversed(self._folders):
            try:
                # Its owner must be able to write to it, or the next push could not.
                self._system.chmod(path, mode & 0o777 | 0o700)
                self._system.utime(path, ns=(mtime, mtime))
            except OSError:
                # It is a mount, or another user's. What it holds has been reported on.
                pass
        self._wait_for_ctime(self._latest)

    def _wait_for_ctime(self, ctime: int) -> None:
        wire.wait_for_ctime(ctime)

    def _install(self, path: bytes, mode: int, mtime: int, expected: bytes) -> os.stat_result:
        if not expected and self._unread <= wire.CHUNK:
            # Nothing is at stake, and a rename would add half to the cost of a small file.
            return self._create(path, mode, mtime)
        temp = self._system.path.join(self._system.path.dirname(path), wire.temp_name())
        self._create(temp, mode, mtime)
        try:
            _expect(path, expected, self._system)
            self._system.rename(temp, path)
        except OSError:
            self._system.unlink(temp)
            raise
        status: os.stat_result = self._system.lstat(path)
        return status

    def _create(self, path: bytes, mode: int, mtime: int) -> os.stat_result:
        chunk = self._read_chunk()
        if mode & wire.KIND == wire.LINK:
            os.symlink(chunk, path)
            os.utime(path, ns=(mtime, mtime), follow_symlinks=False)
            return os.lstat(path)
        fd = os.open(path, wire.CREATING, mode & 0o777)
        try:
            write_all(fd, chunk)
            while self._unread:
                write_all(fd, self._read_chunk())
            os.utime(fd, ns=(mtime, mtime))
            return os.fstat(fd)
        except BaseException:
            os.unlink(path)
            raise
        finally:
            os.close(fd)

    def _read_chunk(self) -> bytes:
        size = min(self._unread, wire.CHUNK // 4)
        self._unread -= size
        return self._read(size)


def _expect(path: bytes, expected: bytes, system: Any) -> None:
    if not wire.same_status(stamp_at(path, {}, system), expected):
        raise OSError(errno.EEXIST, "")


def _delete(path: bytes, expected: bytes, system: Any) -> None:
    if int(expected.split()[0]) & wire.KIND != wire.FOLDER:
        _expect(path, expected, system)
        system.unlink(path)
        return
    try:
        system.rmdir(path)
    except OSError as error:
        # What is left in it is ignored, and so not the push's to delete.
        if error.errno != errno.ENOTEMPTY:
            raise
