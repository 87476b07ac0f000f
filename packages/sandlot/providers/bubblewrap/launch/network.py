"""A box's network namespace. It belongs to the outer user namespace, so the box can't change it."""

from __future__ import annotations

import _socket
import struct

from .kernel import checked, libc, write_setting

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
_NETLINK = 16
# A socket stays in the namespace in which it was made. `BoxNetwork` tells these apart by type and protocol.
_FOR_THE_OWNER = (
    (_socket.AF_INET, _socket.SOCK_RAW, _socket.IPPROTO_TCP),
    (_socket.AF_INET6, _socket.SOCK_RAW, _socket.IPPROTO_TCP),
    # Routes, the list of sockets, and nftables.
    *((_NETLINK, _socket.SOCK_DGRAM, protocol) for protocol in (0, 4, 12)),
)


def set_up(hand_over: int) -> None:
    """In the box's new network namespace: start loopback, and send the owner some sockets in it."""
    resolver = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    request = struct.pack("16sH22x", b"lo", _UP)
    checked("starting the loopback interface", libc.ioctl, resolver.fileno(), _SET_INTERFACE_FLAGS, request)
    # As in Docker, any user may listen on any port, and root may ping without a raw socket.
    write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    write_setting("/proc/sys/net/ipv4/ping_group_range", "0 0")

    listener = _open(_socket.AF_INET6, _socket.SOCK_STREAM, 0) or _socket.socket()
    sockets = [resolver, listener, *filter(None, (_open(*kind) for kind in _FOR_THE_OWNER))]
    fds = struct.pack(f"{len(sockets)}i", *(each.fileno() for each in sockets))
    owner = _socket.socket(fileno=hand_over)
    owner.sendmsg([b"1"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
    owner.detach()
    for each in sockets:
        each.close()


def _open(family: int, kind: int, protocol: int) -> _socket.socket | None:
    try:
        return _socket.socket(family, kind, protocol)
    except OSError:
        # The kernel lacks it. The box does without.
        return None
