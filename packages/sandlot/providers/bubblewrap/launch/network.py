"""A box's network namespace. It belongs to the outer user namespace, so the box can't change it."""

from __future__ import annotations

import _socket
import struct

from .kernel import NEW_NETWORK, checked, libc, write_setting

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1


def enter() -> None:
    """Enter a new network namespace that has only a loopback interface."""
    checked("making a network namespace", libc.unshare, NEW_NETWORK)
    control = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    request = struct.pack("16sH22x", b"lo", _UP)
    checked("starting the loopback interface", libc.ioctl, control.fileno(), _SET_INTERFACE_FLAGS, request)
    control.close()
    # As in Docker, any user may listen on any port.
    write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
