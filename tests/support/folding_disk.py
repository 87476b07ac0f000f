"""A FUSE file system that ignores letter case or Unicode form, over an ordinary folder.

It speaks the kernel's protocol (linux/fuse.h, 7.31) itself, so it needs no library. Only root can mount it.
"""

import contextlib
import ctypes
import errno
import os
import select
import stat
import struct
import subprocess
import sys
import unicodedata


def _decomposed(name):
    return unicodedata.normalize("NFD", name)


def _caseless(name):
    return _decomposed(name).casefold()


# For each kind of disk: what two names must share to be one, and how a new name is stored.
KINDS = {
    "apfs": (_caseless, str),
    "apfs-case-sensitive": (_decomposed, str),
    "hfs+": (_caseless, _decomposed),
}

_REQUEST = struct.Struct("<IIQQ16x")
_OPERATIONS = {
    1: "lookup", 3: "getattr", 4: "setattr", 5: "readlink", 6: "symlink", 9: "mkdir", 10: "unlink",
    11: "rmdir", 12: "rename", 14: "open", 15: "read", 16: "write", 18: "release", 26: "init",
    27: "opendir", 28: "readdir", 29: "release", 35: "create",
}  # fmt: skip
_UNANSWERED = (2, 36, 42)
_DETACH = 2


@contextlib.contextmanager
def mounted(kind, folder):
    """Gives the mount point, which is made in `folder`."""
    for name in ("backing", "disk"):
        (folder / name).mkdir()
    command = [sys.executable, "-S", __file__, kind, folder / "backing", folder / "disk"]
    # The server unmounts when its input ends, however the test does.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"mounted\n"
        yield folder / "disk"


class Server:
    def __init__(self, kind, backing):
        self._key, self._stored = KINDS[kind]
        self._nodes = {1: os.open(backing, os.O_PATH)}
        self._listings = {}

    def init(self, node, body):
        return struct.pack("<4I2H2I36x", 7, 31, 0, 1 << 5, 0, 0, 1 << 17, 1)

    def lookup(self, node, body):
        fd = os.open(self._child(node, body), os.O_PATH | os.O_NOFOLLOW)
        number = os.fstat(fd).st_ino
        if self._nodes.setdefault(number, fd) != fd:
            os.close(fd)
        return struct.pack("<Q32x", number) + self._attributes(number)

    def getattr(self, node, body):
        return bytes(16) + self._attributes(node)

    def setattr(self, node, body):
        valid, size, seconds, nanoseconds, mode, user, group = struct.unpack_from(
            "<I12xQ16xQ12xI4xI4xII", body
        )
        path = self._path(node)
        if valid & 6:
            os.chown(path, user if valid & 2 else -1, group if valid & 4 else -1)
        if valid & 1:
            os.chmod(path, stat.S_IMODE(mode))
        if valid & 8:
            os.truncate(path, size)
        if valid & 32:
            os.utime(path, ns=(seconds * 10**9 + nanoseconds,) * 2)
        return self.getattr(node, body)

    def readlink(self, node, body):
        return os.readlink(b"", dir_fd=self._nodes[node])

    def symlink(self, node, body):
        os.symlink(body.split(b"\0")[1], self._child(node, body))
        return self.lookup(node, body)

    def mkdir(self, node, body):
        os.mkdir(self._child(node, body[8:]), struct.unpack_from("<I", body)[0])
        return self.lookup(node, body[8:])

    def unlink(self, node, body):
        os.unlink(self._child(node, body))

    def rmdir(self, node, body):
        os.rmdir(self._child(node, body))

    def rename(self, node, body):
        old, new, _ = body[8:].split(b"\0")
        os.rename(self._child(node, old), self._child(struct.unpack_from("<Q", body)[0], new))

    def open(self, node, body):
        return struct.pack(
            "<Q8x", os.open(self._path(node), struct.unpack_from("<I", body)[0] & os.O_ACCMODE)
        )

    def create(self, node, body):
        flags, mode = struct.unpack_from("<II", body)
        fd = os.open(self._child(node, body[16:]), flags & (os.O_ACCMODE | os.O_EXCL) | os.O_CREAT, mode)
        return self.lookup(node, body[16:]) + struct.pack("<Q8x", fd)

    def read(self, node, body):
        fd, offset, size = struct.unpack_from("<QQI", body)
        return os.pread(fd, size, offset)

    def write(self, node, body):
        fd, offset = struct.unpack_from("<QQ", body)
        return struct.pack("<I4x", os.pwrite(fd, body[40:], offset))

    def release(self, node, body):
        os.close(struct.unpack_from("<Q", body)[0])

    def opendir(self, node, body):
        return struct.pack("<Q8x", os.open(self._path(node), os.O_RDONLY))

    def readdir(self, node, body):
        fd, offset, size = struct.unpack_from("<QQI", body)
        if not offset:
            self._listings[fd] = list(os.scandir(os.fsencode(self._path(node))))
        answer = b""
        for number, entry in enumerate(self._listings[fd][offset:], offset + 1):
            row = struct.pack("<QQII", entry.inode(), number, len(entry.name), 0) + entry.name
            row += bytes(-len(row) % 8)
            if len(answer + row) > size:
                break
            answer += row
        return answer

    def _path(self, node):
        return f"/proc/self/fd/{self._nodes[node]}"

    def _child(self, node, body):
        name, folder = os.fsdecode(body.partition(b"\0")[0]), self._path(node)
        alike = (each for each in os.listdir(folder) if self._key(each) == self._key(name))
        return f"{folder}/{next(alike, self._stored(name))}"

    def _attributes(self, node):
        s = os.fstat(self._nodes[node])
        times = [divmod(time, 10**9) for time in (s.st_atime_ns, s.st_mtime_ns, s.st_ctime_ns)]
        seconds, nanoseconds = zip(*times, strict=True)
        rest = s.st_mode, s.st_nlink, s.st_uid, s.st_gid
        return struct.pack("<6Q7I12x", s.st_ino, s.st_size, s.st_blocks, *seconds, *nanoseconds, *rest)


def serve(kind, backing, point):
    libc, device = ctypes.CDLL(None, use_errno=True), os.open("/dev/fuse", os.O_RDWR)
    server, options = Server(kind, backing), b"fd=%d,rootmode=40000,user_id=0,group_id=0" % device
    if libc.mount(b"folding", os.fsencode(point), b"fuse", 0, options):
        raise OSError(ctypes.get_errno(), "Can't mount", point)
    try:
        print("mounted", flush=True)
        while device in select.select([device, 0], [], [])[0]:
            request = os.read(device, 1 << 20)
            _, code, unique, node = _REQUEST.unpack_from(request)
            if code in _UNANSWERED:
                continue
            error, answer = errno.ENOSYS, b""
            try:
                if code in _OPERATIONS:
                    error, answer = (
                        0,
                        getattr(server, _OPERATIONS[code])(node, request[_REQUEST.size :]) or b"",
                    )
            except OSError as failure:
                error = failure.errno
            os.write(device, struct.pack("<IiQ", 16 + len(answer), -error, unique) + answer)
    finally:
        os.close(device)
        libc.umount2(os.fsencode(point), _DETACH)


if __name__ == "__main__":
    serve(*sys.argv[1:])
