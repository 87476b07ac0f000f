"""Becoming another user: for good in a new process, or for one file operation in the guest itself.

Where the box has many ids, this is `setuid`. Where it has one, the process enters a user namespace in which
that id has the user's number. Nothing in the box may make a namespace, so the host is asked for it.
"""

from __future__ import annotations

import _socket
import ctypes
import errno
import os
import struct

from .accounts import Account, read_text
from .wire import NAMESPACE_REQUEST, NAMESPACE_SOCKET

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

_CLONE_NEWUSER = 0x10000000
_PR_SET_PDEATHSIG, _PR_GET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_CAPBSET_READ, _PR_CAPBSET_DROP = 1, 2, 4, 23, 24
_PR_CAP_AMBIENT, _CLEAR_ALL = 47, 4
_CAPABILITY_HEADER = struct.pack("=Ii", 0x20080522, 0)
# Effective, permitted and inheritable, for the first 32 capabilities and then for the rest.
_CAPABILITY_SETS = "=6I"
_HOST_TIMEOUT = 20

_libc = ctypes.CDLL(None, use_errno=True)


def has_one_id() -> bool:
    return [len(ids) for ids in _mapped("uid")] == [1]


def is_possible(account: Account) -> bool:
    """Whether the box can give a process this user's ids."""
    return has_one_id() or (_is_mapped("uid", account.uid) and _is_mapped("gid", account.gid))


def become(account: Account) -> None:
    """Make this process the user's. It must then execute a program, which settles its capabilities."""
    if not has_one_id():
        _set_groups(account)
        os.setresgid(account.gid, account.gid, account.gid)
        os.setresuid(account.uid, account.uid, account.uid)
    elif (account.uid, account.gid) != (os.getuid(), os.getgid()):
        _enter_namespace(account)
    if account.uid:
        _prctl(_PR_CAP_AMBIENT, _CLEAR_ALL)
        _set_capabilities((0,) * 6)


def give(fd: int, account: Account) -> None:
    """Let the user open a pipe or a terminal again by name, as `> /dev/stderr` does."""
    if not has_one_id():
        os.fchown(fd, account.uid, -1)


class ActingAs:
    """Makes calls in which the guest has only a user's access to files. Its real uid stays root's."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._switches = not has_one_id()

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        self._lower()
        try:
            return function(*arguments)
        finally:
            self._restore()

    def _lower(self) -> None:
        self._capabilities = _capabilities()
        self._groups, self._gid = os.getgroups(), os.getegid()
        self._death_signal = ctypes.c_int()
        _libc.prctl(_PR_GET_PDEATHSIG, ctypes.byref(self._death_signal))
        try:
            if self._switches:
                _set_groups(self._account)
                os.setegid(self._account.gid)
                os.seteuid(self._account.uid)
                _prctl(_PR_SET_DUMPABLE, 0)
            if self._account.uid:
                _set_capabilities((0, *self._capabilities[1:3], 0, *self._capabilities[4:]))
        except BaseException:
            self._restore()
            raise

    def _restore(self) -> None:
        if self._switches:
            os.seteuid(0)
        _set_capabilities(self._capabilities)
        if self._switches:
            os.setegid(self._gid)
            os.setgroups(self._groups)
        # The kernel resets both whenever a process gains an id or a capability.
        _prctl(_PR_SET_DUMPABLE, 0)
        _prctl(_PR_SET_PDEATHSIG, self._death_signal.value)


def namespace_for(uid: int, gid: int, *, inside: str = "self") -> int:
    """Open a child of a process's user namespace, in which the box's one id is `uid` and `gid`."""
    host = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        host.settimeout(_HOST_TIMEOUT)
        host.connect(NAMESPACE_SOCKET)
        host.send(struct.pack(NAMESPACE_REQUEST, os.stat(f"/proc/{inside}/ns/user").st_ino, uid, gid))
        _, rights, _, _ = host.recvmsg(1, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
    finally:
        host.close()
    if not rights:
        raise OSError(errno.EUSERS, os.strerror(errno.EUSERS))
    return int(struct.unpack("i", rights[0][2])[0])


def _enter_namespace(account: Account) -> None:
    allowed = [_prctl(_PR_CAPBSET_READ, number) for number in range(64)]
    namespace = namespace_for(account.uid, account.gid)
    try:
        _check(_libc.setns(namespace, _CLONE_NEWUSER))
    finally:
        os.close(namespace)
    # A new namespace comes with every capability. Its root gets no more of them than the box's has.
    for number, state in enumerate(allowed):
        if state == 0:
            _check(_prctl(_PR_CAPBSET_DROP, number))


def _set_groups(account: Account) -> None:
    os.setgroups([gid for gid in account.groups if _is_mapped("gid", gid)])


def _mapped(kind: str) -> list[range]:
    lines = [line.split() for line in read_text(f"/proc/self/{kind}_map").splitlines()]
    # A kernel without user namespaces has no such file.
    return [range(int(first), int(first) + int(count)) for first, _, count in lines] or [range(1 << 31)]


def _is_mapped(kind: str, number: int) -> bool:
    return any(number in ids for ids in _mapped(kind))


def _capabilities() -> tuple[int, ...]:
    sets = ctypes.create_string_buffer(struct.calcsize(_CAPABILITY_SETS))
    _check(_libc.capget(_CAPABILITY_HEADER, sets))
    return struct.unpack(_CAPABILITY_SETS, sets.raw)


def _set_capabilities(sets: tuple[int, ...]) -> None:
    _check(_libc.capset(_CAPABILITY_HEADER, struct.pack(_CAPABILITY_SETS, *sets)))


def _prctl(option: int, value: int) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
