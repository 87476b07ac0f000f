"""Makes one user namespace for `nested_users.py`. The launcher runs it as a script, outside the box.

Its arguments are the uid and gid to map, and the most namespaces that the box can then have. Its stdout is a
socket, on which it receives the box's user namespace and the parent to use, and sends the new one.
"""

import _socket
import ctypes
import fcntl
import os
import struct
import sys

_NEW_USER, _NS_GET_PARENT, _PR_SET_DUMPABLE = 0x10000000, 0xB702, 4
_LIMIT = "/proc/sys/user/max_user_namespaces"


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def main(uid: str, gid: str, count: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    keeper = _socket.socket(fileno=1)
    box, parent = struct.unpack("2i", keeper.recvmsg(1, _socket.CMSG_SPACE(8))[1][0][2])
    _check(libc.setns(fcntl.ioctl(box, _NS_GET_PARENT), _NEW_USER))
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    _check(libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(1)))
    # The limit backs up the box's seccomp filter. It counts only when a namespace is made.
    _write(_LIMIT, count)
    if os.fork():
        try:
            os.wait()
        finally:
            _write(_LIMIT, "1")
        return
    _check(libc.setns(parent, _NEW_USER))
    maps = {"setgroups": "deny", "uid_map": f"{uid} {os.getuid()} 1", "gid_map": f"{gid} {os.getgid()} 1"}
    _check(libc.unshare(_NEW_USER))
    for name, text in maps.items():
        _write(f"/proc/self/{name}", text)
    made = struct.pack("i", os.open("/proc/self/ns/user", os.O_RDONLY))
    keeper.sendmsg([b"+"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, made)])


if __name__ == "__main__":
    main(*sys.argv[1:])
