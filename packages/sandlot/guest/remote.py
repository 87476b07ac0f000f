"""The guest in a box that the host reaches only through one process's stdin and stdout."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

from . import main as local
from . import processes, wire
from .children import has_children
from .link import GuestLink, Loop, Message, write_all
from .text_frames import TextFramer

_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")
_DEFAULTS = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
}
# The host says something at least every few seconds.
_HOST_TIMEOUT = 300.0
_WAKE_AFTER = 3
# CAP_CHOWN, CAP_KILL, CAP_SETGID and CAP_SETUID.
_FOR_USERS = 0b11100001
_PID_MAX = 1 << 22
_STARTUP_VARIABLES = ("PWD", "OLDPWD", "SHLVL", "_", "LC_CTYPE")


class TextLink(GuestLink):
    """A link in text frames, which also answers pings and reports out-of-memory kills."""

    def __init__(self, read_fd: int, write_fd: int, early: bytes) -> None:
        super().__init__(read_fd, write_fd)
        self.greeting["setuid"] = _can_change_user()
        self._framer = TextFramer()
        self._early = early
        self._notes = [(b"pid", _identity(os.getpid()))]
        self._counter = _open_counter()
        self._kills = -1
        self._heard = True
        self._disconnected = False

    def settings(self) -> Message:
        settings = super().settings()
        image = {name: value for name, value in os.environ.items() if name not in _STARTUP_VARIABLES}
        settings["env"] = {**_DEFAULTS, **image, **settings["env"]}
        _kill_old_guest(settings.get("predecessor"))
        if settings.get("sudo_files") and not os.geteuid():
            from .sudo_install import install

            settings["sudo"] = install(settings["sudo_files"]) and self.greeting["setuid"]
        return settings

    def serve(self) -> None:
        if os.getpid() != 1:
            _resist_sigstop(self.loop)
            self._check_host()
        try:
            super().serve()
        except EOFError:
            if os.getpid() == 1:
                raise
        # The box goes on without this host, so what runs in it must not be held up by its output.
        self._disconnected = True
        self.loop.unwatch(self._read_fd)
        for channel in list(self.channels.values()):
            channel.close({})
        while has_children():
            self._outgoing.clear()
            self.loop.run_once()
        os._exit(0)

    def _check_host(self) -> None:
        """Disconnect if the host has gone silent. Some services leave stdin open after it has left."""
        if not self._heard:
            raise EOFError
        self._heard = False
        self.loop.later(_HOST_TIMEOUT, lambda: None if self._disconnected else self._check_host())

    def _flush(self) -> None:
        if not self._outgoing and not self._notes:
            return
        if self._kills < 0 or any(frame[0] == wire.CLOSE for frame in self._outgoing):
            self._count_kills()
        text = b"".join(self._framer.encode_note(*note) for note in self._notes)
        text += self._framer.encode(b"".join(self._outgoing))
        self._notes, self._outgoing = [], []
        try:
            write_all(self._write_fd, text)
        except OSError:
            raise EOFError from None

    def _read(self) -> list[tuple[int, int, bytes]]:
        try:
            text, self._early = self._early or os.read(self._read_fd, 120 << 10), b""
        except OSError:
            text = b""
        if not text:
            raise EOFError
        frames, self._heard = [], True
        for name, _, data in self._framer.decode(text):
            if name == b"bye":
                raise EOFError
            if name == b"ping":
                # At once, since the guest may be waiting out a pause.
                self._notes.append((b"pong", 0))
                self._flush()
            frames += self._decoder.feed(data)
        return frames

    def _count_kills(self) -> None:
        try:
            kills = int(os.pread(self._counter, 16384, 0).partition(b"oom_kill ")[2].split()[0])
        except (OSError, IndexError):
            kills = 0
        if kills != self._kills:
            self._kills = kills
            self._notes.append((b"kills", kills))


def main(early: bytes) -> None:
    """Run the guest. `early` is the input that the loader has already read."""
    local.main(lambda read_fd, write_fd: TextLink(read_fd, write_fd, early))


def _can_change_user() -> bool:
    """Whether the guest is a root that has other ids, and the capabilities to use them."""
    effective = processes.read_proc(os.getpid(), "status").partition(b"CapEff:")[2].split()
    has_one_id = processes.read_proc(os.getpid(), "uid_map").split()[2:] == [b"1"]
    capable = bool(effective) and int(effective[0], 16) & _FOR_USERS == _FOR_USERS
    return capable and not os.geteuid() and not has_one_id


def _resist_sigstop(loop: Loop) -> None:
    """Keep postponing a timer that sends SIGCONT, since a command can stop a guest that is not PID 1.

    A repeating timer would not do: it lapses once its signal has been ignored, or dropped by a stop.
    """
    import ctypes
    import struct

    def postpone() -> None:
        c.timer_settime(timer, 0, struct.pack("4l", 0, 0, _WAKE_AFTER, 0), None)
        loop.later(_WAKE_AFTER / 3, postpone)

    # Before glibc 2.34, timers were in a library of their own.
    for library in (None, "librt.so.1"):
        try:
            c, timer = ctypes.CDLL(library), ctypes.c_void_p()
            event = struct.pack("Pii", 0, _signal.SIGCONT, 0).ljust(64, b"\0")
            if c.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
                postpone()
            return
        except (OSError, AttributeError):
            pass


def _open_counter() -> int:
    """Open the kernel's count of out-of-memory kills: the cgroup's, or in a VM, the system's."""
    for path in _COUNTERS:
        try:
            return os.open(path, os.O_RDONLY)
        except OSError:
            pass
    return -1


def _identity(pid: int) -> int:
    """A pid combined with its start time, since pids are reused, above all after a rollback."""
    fields = processes.stat_fields(pid)
    return int(fields[19]) * _PID_MAX + pid if fields else 0


def _kill_old_guest(identity: int | None) -> None:
    """Kill an earlier guest. It may not know that its stream was lost, and it holds the proxy's port."""
    pid, deadline = (identity or 0) % _PID_MAX, time.monotonic() + 5
    while pid and pid != os.getpid() and time.monotonic() < deadline:
        # Only a zombie is sure to have closed its sockets.
        state = processes.read_proc(pid, "stat").rpartition(b") ")[2][:1]
        if _identity(pid) != identity or state in (b"Z", b"X", b""):
            break
        processes.signal(pid, processes.SIGKILL)
        time.sleep(0.005)
