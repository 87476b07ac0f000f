"""A box's two user namespaces, which have the same ids and are shared with no other box.

In the outer one, the launcher's fork has every capability, and makes the box's mounts and network. The box
runs in the inner one, so its capabilities give it no say over those. The kernel counts all processes of the
inner one, whatever their user, against the RLIMIT_NPROC that it was made under.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import resource
import struct

from . import CAPABILITIES
from .kernel import NEW_NETWORK, NEW_USER, checked, libc, write_setting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .kernel import Plan

_SHARE_MEMORY, _SHARE_FILES = 0x100, 0x400
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP = 4, 24
_CAPABILITY_VERSION = 0x20080522
_STACK_SIZE = 1 << 16

_stack = ctypes.create_string_buffer(_STACK_SIZE)
_pause = ctypes.cast(libc.pause, ctypes.c_void_p)
# It is called thirty times for each box, which `checked` would make slow.
_drop_from_bounding_set = libc["prctl"]
_drop_from_bounding_set.argtypes = [ctypes.c_int, ctypes.c_ulong]
# Looked up once here, and not in each fork.
_clone, _setns, _capget, _capset = libc.clone, libc.setns, libc.capget, libc.capset
_id_maps: dict[tuple[int, int], int] = {}
# The next box's outer and network namespaces, which no process has used. A launcher's boxes have one id map.
_spare: list[int] = []


def enter_own() -> None:
    """Enter a user namespace in which this process's user and group are root's, and there are no others."""
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    checked("making a user namespace", libc.unshare, NEW_USER)
    for name, text in maps.items():
        write_setting(f"/proc/self/{name}", text)


def replace_spare(plan: Plan) -> None:
    """In the launcher, after a fork has taken the spare namespaces: make the next ones while it starts."""
    while _spare:
        os.close(_spare.pop())
    try:  # noqa: SIM105
        _spare.extend(_make_outer(plan))
    except OSError:
        # The next fork tries again, and reports why.
        pass


def enter_outer(plan: Plan) -> None:
    """Become root of the box's outer namespace, in its network. Root's fork gives up the host's root here."""
    outer, network = _spare or _make_outer(plan)
    if plan["uid"] is not None:
        os.setgroups([])
    _enter(outer)
    checked("entering a network namespace", _setns, network, NEW_NETWORK)
    if plan["uid"] is not None:
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        # A change of uid clears this, and /proc/self would then belong to someone else.
        checked("prctl", libc.prctl, _PR_SET_DUMPABLE, 1, 0, 0, 0)


def enter_inner(plan: Plan) -> None:
    """Go from the outer namespace to the one that the box runs in, below which no other can be made."""
    if plan["pids"]:
        # The guest sets this too, but only for each user, and it may have loaded a snapshot's ld.so.preload.
        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        # One more for bubblewrap's own process.
        limit = plan["pids"] + 1 if hard == resource.RLIM_INFINITY else min(plan["pids"] + 1, hard)
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
    (inner,) = _make(*_same_ids())
    write_setting("/proc/sys/user/max_user_namespaces", "1")
    _enter(inner)
    _bound_capabilities()


def id_map(owner: list[int] | None, plan: Plan) -> int | None:
    """Return a namespace with which a mount shows the files of `owner`, a uid and a gid, as the box's."""
    if not owner:
        return None
    uid, gid = owner
    if (uid, gid) not in _id_maps:
        (_id_maps[uid, gid],) = _make(f"{uid} {plan['uid']} 1", f"{gid} {plan['uid']} 1")
    return _id_maps[uid, gid]


def _same_ids() -> list[str]:
    """Return the maps of users and groups that give a child of this namespace all of its ids, unchanged."""
    maps = []
    for name in ("uid_map", "gid_map"):
        with open(f"/proc/self/{name}", "rb", buffering=0) as file:
            ranges = [line.split() for line in file.readall().decode().splitlines()]
        maps.append("\n".join(f"{first} {first} {count}" for first, _, count in ranges))
    return maps


def _make_outer(plan: Plan) -> list[int]:
    users, groups = _same_ids() if plan["uid"] is None else [f"0 {plan['uid']} {plan['ids']}"] * 2
    return _make(users, groups, network=True)


def _make(users: str, groups: str, *, network: bool = False) -> list[int]:
    """Make a user namespace with these maps, and perhaps a network that it owns. Returns descriptors."""
    # Only a process outside a namespace may map several ids, so another must be in it meanwhile. That one
    # shares this one's memory and only sleeps, which costs far less than a fork.
    flags = NEW_USER | network * NEW_NETWORK | _SHARE_MEMORY | _SHARE_FILES | _signal.SIGCHLD
    stack_top = (ctypes.addressof(_stack) + _STACK_SIZE) & ~0xF
    pid = checked("making a user namespace", _clone, _pause, stack_top, flags, None)
    try:
        write_setting(f"/proc/{pid}/uid_map", users)
        write_setting(f"/proc/{pid}/gid_map", groups)
        kinds = ("user", "net") if network else ("user",)
        return [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]
    finally:
        os.kill(pid, _signal.SIGKILL)
        os.waitpid(pid, 0)


def _enter(namespace: int) -> None:
    checked("entering a user namespace", _setns, namespace, NEW_USER)
    os.close(namespace)


def _bound_capabilities() -> None:
    """Leave only the box's capabilities in the bounding set, which bubblewrap would not touch.

    Bubblewrap needs the others for its own mounts. It inherits them, and drops them before the guest starts.
    """
    header, sets = struct.pack("=Ii", _CAPABILITY_VERSION, 0), ctypes.create_string_buffer(24)
    checked("capget", _capget, header, sets)
    _, low, _, _, high, _ = struct.unpack("=6I", sets.raw)
    checked("capset", _capset, header, struct.pack("=6I", low, low, low, high, high, high))
    for number in set(range((high << 32 | low).bit_length())).difference(CAPABILITIES.values()):
        if _drop_from_bounding_set(_PR_CAPBSET_DROP, number):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "dropping a capability")
