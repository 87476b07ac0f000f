"""Stopping the box's processes, while the host copies its files or the guest rebuilds a folder."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from . import processes, wire
from .link import GuestChannel, GuestLink

# A process in uninterruptible sleep, such as the parent of a stopped vfork, never stops.
_STOP_TIMEOUT = 2.0
_STILL = {b"T", b"t", b"Z", b"X", b""}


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
        _resume(box_pids() - left_stopped)
    channel.close({})


class Stopped:
    """A block in which every process is stopped. The guest must be PID 1.

    The threads in `held` can't stop, since they are in a call that waits for the guest.
    """

    def __init__(self, held: set[int]) -> None:
        self._held = held
        self._stopped: set[int] = set()

    def __enter__(self) -> Stopped:
        self._stop()
        return self

    def include(self, pid: int, thread: int) -> None:
        """Wait for a thread that is no longer held, and has been sent SIGSTOP."""
        self._held.discard(thread)
        self._stopped.add(pid)
        self._stop()

    def __exit__(self, *_: object) -> None:
        _resume(self._stopped)

    def _stop(self) -> None:
        deadline = time.monotonic() + _STOP_TIMEOUT
        while time.monotonic() < deadline:
            running = False
            # Parents first, so that no shell sees its job stop.
            for pid in sorted(processes.all_pids()):
                states = _thread_states(pid)
                threads = [each for each in states if states[each] not in _STILL and each not in self._held]
                if threads:
                    # The kernel gives the signal to the thread that is named, which stops the others.
                    processes.signal(threads[0], _signal.SIGSTOP)
                    self._stopped.add(pid)
                    running = running or not self._waits_for_child(pid, threads)
            if not running:
                return
            time.sleep(0.0005)

    def _waits_for_child(self, pid: int, threads: list[int]) -> bool:
        """Whether it is in `vfork`, where it stays for as long as its child is stopped."""
        places = (processes.read_proc(pid, f"task/{thread}/wchan") for thread in threads)
        return all(place in (b"kernel_clone", b"_do_fork", b"wait_for_vfork_done") for place in places)


def _resume(pids: set[int]) -> None:
    # Children first, so that no shell wakes to find its job stopped.
    for pid in sorted(pids, reverse=True):
        processes.signal(pid, _signal.SIGCONT)


def _has_shared_memory() -> bool:
    try:
        return bool(os.listdir("/dev/shm"))
    except OSError:
        return True


def _thread_states(pid: int) -> dict[int, bytes]:
    try:
        threads = list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return {}
    return {each: processes.read_proc(pid, f"task/{each}/stat").rpartition(b") ")[2][:1] for each in threads}


def _states(pid: int) -> set[bytes]:
    return set(_thread_states(pid).values())


def _is_stopped(pid: int) -> bool:
    return _states(pid) <= _STILL
