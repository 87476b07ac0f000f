"""The `pause` operation: stop the box's processes while the host copies its files."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from . import processes, wire
from .link import GuestChannel, GuestLink

# A process in uninterruptible sleep, such as the parent of a stopped vfork, never stops.
_STOP_TIMEOUT = 2.0


def pause(link: GuestLink, number: int, marks: range) -> None:
    """Stop every process, report whether there were any, and resume them when the host sends EOF."""
    # Unless it is PID 1, "every process" would take in the user's own, or a service's.
    is_init = os.getpid() == 1

    def box_pids() -> set[int]:
        return set(processes.all_pids()) if is_init else processes.find(marks)

    def stop() -> bool:
        for pid in [-1] if is_init else box_pids():
            processes.signal(pid, _signal.SIGSTOP)
        return all(map(_is_stopped, box_pids()))

    channel = GuestChannel(link, number)
    pids = box_pids()
    left_stopped = {pid for pid in pids if _states(pid) == {b"T"}}
    try:
        deadline = time.monotonic() + _STOP_TIMEOUT
        while not stop() and time.monotonic() < deadline:
            time.sleep(0.001)
        channel.send(b"busy" if pids or _has_shared_memory() else b"idle")
        link.wait_for(wire.EOF, number)
    finally:
        # Children first, so that no shell wakes to find its job stopped.
        for pid in sorted(box_pids() - left_stopped, reverse=True):
            processes.signal(pid, _signal.SIGCONT)
    channel.close({})


def _has_shared_memory() -> bool:
    try:
        return bool(os.listdir("/dev/shm"))
    except OSError:
        return True


def _states(pid: int) -> set[bytes]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return set()
    return {processes.read_proc(pid, f"task/{thread}/stat").rpartition(b") ")[2][:1] for thread in threads}


def _is_stopped(pid: int) -> bool:
    return _states(pid) <= {b"T", b"t", b"Z", b"X", b""}
