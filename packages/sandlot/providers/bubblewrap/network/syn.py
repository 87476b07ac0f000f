"""The first packet of a TCP connection: catching it on a raw socket, and then admitting or refusing it."""

import array
import socket
import struct
from typing import NamedTuple

# Packet marks, which only a process with NET_ADMIN or NET_RAW can set.
ADMITTED, DIVERTED = 1, 2

_SO_ATTACH_FILTER, _SO_MARK = 26, 36
_IP_PKTINFO, _IP_TRANSPARENT = 8, 19
_IPV6_RECVPKTINFO, _IPV6_PKTINFO, _IPV6_TRANSPARENT = 49, 50, 75
_SYN, _RST, _ACK = 0x02, 0x04, 0x10
_FLAGS_AT, _CHECKSUM_AT, _MIN_HEADER = 13, 16, 20
_MAX_HEADERS = 120

# Classic BPF. A step is its code, how many steps to skip if true and if false, and a constant.
_Step = tuple[int, int, int, int]
_WORD, _BYTE, _BYTE_AFTER_X, _X_IS_IP_HEADER = 0x20, 0x30, 0x50, 0xB1
_AND, _IF_EQUAL, _RETURN = 0x54, 0x15, 0x06
_MARK, _IP_HEADER = 0xFFFFF000 + 20, 0xFFF00000
_KEEP, _DROP = (_RETURN, 0, 0, 0xFFFFFFFF), (_RETURN, 0, 0, 0)


class Syn(NamedTuple):
    """A program's request for a connection."""

    source: str
    source_port: int
    address: str
    port: int
    header: bytes

    @property
    def key(self) -> tuple[str, int, str, int]:
        return self[:4]


def watch(raw: socket.socket) -> None:
    """Have a raw socket receive only the SYNs that are bound for somewhere outside the box."""
    if raw.family == socket.AF_INET:
        load_flags = [(_X_IS_IP_HEADER, 0, 0, 0), (_BYTE_AFTER_X, 0, 0, _FLAGS_AT)]
        loopback = [(_BYTE, 16, 127)]
    else:
        raw.setsockopt(socket.IPPROTO_IPV6, _IPV6_RECVPKTINFO, 1)
        load_flags = [(_BYTE, 0, 0, _FLAGS_AT)]
        loopback = [(_WORD, _IP_HEADER + 24 + 4 * index, word) for index, word in enumerate((0, 0, 0, 1))]
    steps = [*load_flags, (_AND, 0, 0, _SYN | _ACK | _RST), (_IF_EQUAL, 1, 0, _SYN), _DROP]
    steps += [(_WORD, 0, 0, _MARK), (_IF_EQUAL, 0, 1, ADMITTED), _DROP, (_IF_EQUAL, 0, 1, DIVERTED), _KEEP]
    for load, offset, value in loopback:
        steps += [(load, 0, 0, offset), (_IF_EQUAL, 1, 0, value), _KEEP]
    _attach(raw, [*steps, _DROP])
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    raw.setsockopt(socket.SOL_SOCKET, _SO_MARK, ADMITTED)
    make_transparent(raw)


def require_admission(listener: socket.socket) -> None:
    """Have a listening socket ignore every SYN but those from `admit`."""
    steps = [(_BYTE, 0, 0, _FLAGS_AT), (_AND, 0, 0, _SYN), (_IF_EQUAL, 1, 0, _SYN), _KEEP]
    _attach(listener, [*steps, (_WORD, 0, 0, _MARK), (_IF_EQUAL, 0, 1, ADMITTED), _KEEP, _DROP])


def make_transparent(sock: socket.socket) -> None:
    """Let a socket use addresses that are not the box's."""
    if sock.family == socket.AF_INET:
        sock.setsockopt(socket.IPPROTO_IP, _IP_TRANSPARENT, 1)
    else:
        sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_TRANSPARENT, 1)


def receive(raw: socket.socket) -> Syn | None:
    """Read one packet. None if it is cut short."""
    packet, extras, _, sender = raw.recvmsg(_MAX_HEADERS, 64)
    if raw.family == socket.AF_INET:
        destination, segment = packet[16:20], packet[(packet[0] & 0xF) * 4 :]
    else:
        destination, segment = extras[0][2][:16] if extras else b"", packet
    if len(segment) < _MIN_HEADER or not destination:
        return None
    source_port, port = struct.unpack_from("!HH", segment)
    # Any data is left out. The program's kernel sends it again.
    header = segment[: max(_MIN_HEADER, (segment[12] >> 4) * 4)]
    return Syn(sender[0], source_port, socket.inet_ntop(raw.family, destination), port, header)


def admit(raw: socket.socket, syn: Syn) -> None:
    """Send the SYN again, with the mark that the listener asks for."""
    _send(raw, syn.source, syn.address, syn.header)


def refuse(raw: socket.socket, syn: Syn) -> None:
    """Answer with a reset, which the program sees as "Connection refused"."""
    acknowledged = (int.from_bytes(syn.header[4:8]) + 1) % (1 << 32)
    reset = struct.pack("!HHIIBB6x", syn.port, syn.source_port, 0, acknowledged, 5 << 4, _RST | _ACK)
    _send(raw, syn.address, syn.source, reset)


def _send(raw: socket.socket, source: str, destination: str, header: bytes) -> None:
    origin, end = (socket.inet_pton(raw.family, address) for address in (source, destination))
    before, after = header[:_CHECKSUM_AT], header[_CHECKSUM_AT + 2 :]
    # The ones' complement sum of 16-bit words is the remainder of the whole number.
    total = int.from_bytes(origin + end + before + after) + socket.IPPROTO_TCP + len(header)
    segment = before + (-total % 0xFFFF).to_bytes(2) + after
    if raw.family == socket.AF_INET:
        sent_from = (socket.IPPROTO_IP, _IP_PKTINFO, bytes(4) + origin + bytes(4))
    else:
        sent_from = (socket.IPPROTO_IPV6, _IPV6_PKTINFO, origin + bytes(4))
    raw.sendmsg([segment], [sent_from], 0, (destination, 0))


def _attach(sock: socket.socket, steps: list[_Step]) -> None:
    program = array.array("B", b"".join(struct.pack("=HBBI", *step) for step in steps))
    sock.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), program.buffer_info()[0])
    )
