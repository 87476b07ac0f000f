"""Reports what is opened and changed in some folders while a setup runs, with inotify.

It reads a list of folders, answers with an empty list once it is watching, and reports when its input ends.
Each field of the report is a letter, a folder's index, a space and a path in that folder:

    r  a file was opened      l  a folder was opened      w  it was made, or its owner or mode was set
    ?  nothing is known of this folder
"""

from __future__ import annotations

import _ctypes
import os
import select
import struct

from . import sync_wire as wire
from .link import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ATTRIB, _OPEN, _MOVED_TO, _CREATE, _OVERFLOW = 0x4, 0x20, 0x80, 0x100, 0x4000
_IS_FOLDER = 0x40000000
_EVENTS = _ATTRIB | _OPEN | _MOVED_TO | _CREATE
_HEADER = struct.Struct("iIII")
# Watches count against a limit that the box may share with its user's editor.
_MAX_FOLDERS = 30_000


def main() -> None:
    with open(0, "rb", closefd=False) as source:
        blocks = iter(lambda: source.read(int.from_bytes(source.read(4), "big")), b"")
        watch = ReadWatch(b"".join(blocks).split(b"\0")[:-1])
    write_all(1, wire.block(b""))
    poll = select.poll()
    for fd in (0, watch.fd):
        poll.register(fd, select.POLLIN)
    while all(fd for fd, _ in poll.poll()):
        watch.collect(watch.seen)
    watch.collect(watch.seen)
    write_all(1, b"".join(wire.blocks(list(watch.seen))))


class ReadWatch:
    """An inotify watch on every folder that `roots` hold now."""

    def __init__(self, roots: list[bytes]) -> None:
        self.fd = _call("inotify_init1", os.O_NONBLOCK)
        if self.fd < 0:
            raise OSError("inotify is not available")
        self.seen: set[bytes] = set()
        self._count = len(roots)
        self._places: dict[int, list[tuple[int, bytes]]] = {}
        watched = [index for index, root in enumerate(roots) if self._add(index, root)]
        # What has been seen so far is this process's own work.
        self.collect(set())
        # Some file systems take a watch, and report nothing.
        trial: set[bytes] = set()
        for index in watched:
            os.close(os.open(roots[index], os.O_RDONLY))
        self.collect(trial)
        self.seen |= {b"?%d " % index for index in range(len(roots)) if b"l%d " % index not in trial}

    def _add(self, index: int, root: bytes) -> bool:
        folders = []
        for folder, _, _ in os.walk(root):
            folders.append(folder)
            if len(folders) + len(self._places) > _MAX_FOLDERS:
                return False
        for folder in folders:
            number = _call("inotify_add_watch", self.fd, folder, _EVENTS)
            if number < 0:
                return False
            self._places.setdefault(number, []).append((index, folder[len(root) :].strip(b"/")))
        return bool(folders)

    def collect(self, seen: set[bytes]) -> None:
        """Add the events that are waiting to `seen`."""
        while True:
            try:
                data = os.read(self.fd, 1 << 20)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                number, mask, _, size = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + size
                name = data[offset - size : offset].rstrip(b"\0")
                if mask & _OVERFLOW:
                    seen.update(b"?%d " % index for index in range(self._count))
                elif mask & _EVENTS:
                    kind = b"w" if not mask & _OPEN else b"l" if mask & _IS_FOLDER else b"r"
                    for index, folder in self._places.get(number, ()):
                        seen.add(b"%s%d %s" % (kind, index, (folder + b"/" + name).strip(b"/")))


def _call(function: str, *arguments: object) -> int:
    c: Any = _ctypes
    return int(c.call_function(c.dlsym(c.dlopen(None), function), arguments))
