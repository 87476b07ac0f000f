"""The seccomp filter: it blocks the system calls that a box does not need.

Most of these calls already fail for lack of a capability. The filter keeps their code from being
reached at all, and closes those that need no privilege and have a record of exploits.
"""

import errno
import functools
import platform
import struct

from ...base.errors import Unavailable

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# System call numbers on x86-64 and on AArch64.
_SETNS = (308, 268)
_DENIED: dict[str, tuple[int, int | None]] = {
    "acct": (163, 89),
    "add_key": (248, 217),
    "bpf": (321, 280),
    "clock_settime": (227, 112),
    "delete_module": (176, 106),
    "fanotify_init": (300, 262),
    "finit_module": (313, 273),
    "init_module": (175, 105),
    "ioperm": (173, None),
    "iopl": (172, None),
    "kexec_file_load": (320, 294),
    "kexec_load": (246, 104),
    "keyctl": (250, 219),
    "migrate_pages": (256, 238),
    "modify_ldt": (154, None),
    "mount": (165, 40),
    "move_pages": (279, 239),
    "open_by_handle_at": (304, 265),
    "perf_event_open": (298, 241),
    "pivot_root": (155, 41),
    "quotactl": (179, 60),
    "quotactl_fd": (443, 443),
    "reboot": (169, 142),
    "request_key": (249, 218),
    "setns": _SETNS,
    "settimeofday": (164, 170),
    "swapoff": (168, 225),
    "swapon": (167, 224),
    "syslog": (103, 116),
    "umount2": (166, 39),
    "uselib": (134, None),
    "userfaultfd": (323, 282),
    "vhangup": (153, 58),
}
# In a box with one id these could only fail, and `tar x`, `cp -a` and package managers with them. There
# they do nothing: chown and its kin, then setuid, setgid, their `re` and `res` forms, and setgroups.
_CHOWN = ((92, 93, 94, 260), (54, 55))
_SET_IDS = ((105, 106, 113, 114, 116, 117, 119), (146, 144, 145, 143, 159, 147, 149))
_CLONE, _UNSHARE, _IOCTL, _PRLIMIT = (56, 220), (272, 97), (16, 29), (302, 261)
_SOCKET, _SOCKETPAIR = (41, 198), (53, 199)
# "Not implemented" makes libraries fall back to older calls. These are io_uring, the new mount API,
# clone3 (a filter can't see its flags) and mount_setattr; they have one number everywhere.
_ABSENT = (*range(425, 434), 435, 442)
# futex_requeue. Newer calls have not been reviewed, and the x32 ABI lies above it too.
_NEWEST = 456

_NEW_NAMESPACES, _NEW_USER = 0x7E020000, 0x10000000
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
# Unix, IPv4 and IPv6. Some others, such as vsock, ignore the network namespace and reach the host.
_FAMILIES = (1, 2, 10)
_AF_NETLINK, _NETLINK_ROUTE, _NETLINK_SOCK_DIAG = 16, 0, 4

_LOAD, _IF_EQUAL, _IF_GREATER, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_Code = list[tuple[int, int, int, int]]
_ALLOW: _Code = [(_RETURN, 0, 0, 0x7FFF0000)]


def _fail(code: int) -> _Code:
    return [(_RETURN, 0, 0, 0x00050000 | code)]


def _load(offset: int) -> _Code:
    return [(_LOAD, 0, 0, offset)]


def _argument(index: int, *, high: bool = False) -> _Code:
    return _load(16 + 8 * index + 4 * high)


def _when(value: int, then: _Code, test: int = _IF_EQUAL) -> _Code:
    return [(test, 0, len(then), value), *then]


def _one_of(values: tuple[int, ...], then: _Code) -> _Code:
    return [step for value in values for step in _when(value, then)]


def architecture() -> tuple[int, int]:
    """Return this machine's column in the tables of system calls, and the kernel's number for it."""
    machine = platform.machine()
    if machine not in _ARCHITECTURES or struct.calcsize("P") != 8:
        raise Unavailable(f"The bubblewrap provider needs a 64-bit x86 or Arm system, and this is {machine}.")
    return _ARCHITECTURES[machine]


@functools.cache
def program(*, one_id: bool) -> bytes:
    """Return the filter as compiled BPF, which bubblewrap loads. `one_id` is for a box that has only root."""
    column, audit_arch = architecture()
    denied = tuple(number for numbers in _DENIED.values() if (number := numbers[column]) is not None)
    refuse, absent, no_family = _fail(errno.EPERM), _fail(errno.ENOSYS), _fail(errno.EAFNOSUPPORT)

    no_namespaces = _argument(0) + _when(_NEW_NAMESPACES, refuse, _IF_ANY_BIT) + _ALLOW
    no_input_injection = _argument(1) + _one_of((_TIOCSTI, _TIOCLINUX), refuse) + _ALLOW
    netlink = _argument(2) + _one_of((_NETLINK_ROUTE, _NETLINK_SOCK_DIAG), _ALLOW) + no_family
    families = _argument(0) + _one_of(_FAMILIES, _ALLOW) + _when(_AF_NETLINK, netlink) + no_family
    # The guest is PID 1, and shares its uid with commands, which could otherwise starve it of files.
    only_reads = _argument(2) + _when(0, _argument(2, high=True) + _when(0, _ALLOW)) + refuse
    protect_guest = _argument(0) + _when(1, only_reads) + _ALLOW

    code = [*_load(4), (_IF_EQUAL, 1, 0, audit_arch), *absent, *_load(0)]
    code += _when(_IOCTL[column], no_input_injection)
    if one_id:
        code += _one_of(_CHOWN[column] + _SET_IDS[column], _fail(0))
        # A command appears as another user by entering a user namespace that the host has made for that.
        code += _when(_SETNS[column], _argument(1) + _when(_NEW_USER, _ALLOW) + refuse)
    code += _when(_PRLIMIT[column], protect_guest)
    code += _one_of((_CLONE[column], _UNSHARE[column]), no_namespaces)
    code += _one_of((_SOCKET[column], _SOCKETPAIR[column]), families)
    code += _when(_NEWEST, absent, _IF_GREATER) + _one_of(_ABSENT, absent) + _one_of(denied, refuse) + _ALLOW
    return b"".join(struct.pack("=HBBI", *step) for step in code)
