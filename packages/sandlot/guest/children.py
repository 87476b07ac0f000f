"""The guest's child processes: starting them with a mark, reaping them, and killing their trees."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import resource
import time

from . import processes, wire
from .held_calls import HeldCalls
from .link import READ_SIZE, GuestChannel, GuestLink, Message, read_available

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Process slots that commands may not take, so that one can still be started to clear up.
_SPARE_PIDS = 3
_KILL_TIMEOUT = 5.0
_MEMINFO_INTERVAL = 0.5
_MIN_FREE_BLOCKS = 64
# About as fast as a program can touch fresh memory. It sets how soon the next check must be.
_BYTES_PER_SECOND = 4 << 30


class Child(GuestChannel):
    """A channel that lasts as long as a process, and sends its output as fast as the host takes it."""

    def __init__(self, children: Children, number: int) -> None:
        super().__init__(children.link, number)
        self.children = children
        self.pid = 0
        self.ended: Message | None = None
        self.stopped_for: str | None = None
        self.pending_kills = 0
        self.outputs: dict[int, int] = {}
        self.forwarded = 0

    def on_cancel(self) -> None:
        self.children.end_tree(self.number, "asked")

    def on_late_kill(self, why: str) -> None:
        """Called when the process has exited, and what it left running is about to be killed."""

    def finish_if_done(self) -> None:
        """Finish once the process has been reaped, and any kill of its tree is over."""
        if self.ended is not None and not self.pending_kills and not self.closed:
            self.finish(self.ended)

    def finish(self, ended: Message) -> None:
        raise NotImplementedError

    def pipe(self, kind: int) -> int:
        """Make a pipe whose content is sent as `kind`, and return its writing end."""
        read_end, write_end = os.pipe()
        self.add_output(read_end, kind)
        return write_end

    def add_output(self, fd: int, kind: int) -> None:
        os.set_blocking(fd, False)
        self.outputs[fd] = kind
        self._watch(fd)

    def on_credit(self) -> None:
        for fd in self.outputs:
            self._watch(fd)

    def on_outputs_closed(self) -> None:
        pass

    def flush(self) -> None:
        """Send what the process wrote before it ended."""
        for fd in list(self.outputs):
            start = self.credit
            while start - self.credit < wire.MAX_PIPE_SIZE + READ_SIZE and self._forward(fd):
                pass

    def release(self) -> None:
        # Whatever still holds these runs in the background, and must neither block nor get SIGPIPE.
        for fd in self.outputs:
            self.loop.discard(fd)

    def _watch(self, fd: int) -> None:
        self.loop.watch(fd, lambda: self._on_readable(fd))

    def _on_readable(self, fd: int) -> None:
        if self.credit <= 0:
            self.loop.unwatch(fd)
        elif not self._forward(fd) and not self.outputs:
            self.on_outputs_closed()

    def _forward(self, fd: int) -> bool:
        data = read_available(fd)
        if data:
            self.forwarded += len(data)
            self.send(data, self.outputs[fd])
        elif data is not None:
            del self.outputs[fd]
            self.loop.close(fd)
        return bool(data)


class Children:
    """Every process that the guest has started and not yet reaped."""

    def __init__(self, link: GuestLink, settings: Message) -> None:
        self.link = link
        self.marks = range(settings["mark"], settings["mark"] + processes.MARKS_PER_BOX)
        self.spawn: Callable[..., int] | None = None
        """Stands in for `posix_spawn` while programs are watched."""
        self.held = HeldCalls(link.loop, renames=bool(settings.get("hold_renames")), busy=has_children)
        self._live: dict[int, Child] = {}
        self._pids = settings.get("pids")
        self._own_disk = bool(settings.get("own_disk"))
        self._guest_mark = resource.getrlimit(processes.MARK)
        self._oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        self._own_score = os.read(self._oom_score, 16)
        limit = settings.get("watch_memory")
        self._memory = MemoryWatch(self, limit) if limit else None
        self._meminfo: list[int] | None = settings.get("meminfo")
        """The descriptor of the box's own /proc/meminfo, and its total."""
        self._meminfo_due = False
        if self._meminfo:
            os.set_inheritable(self._meminfo[0], False)

        self._wakeup, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        link.loop.watch(self._wakeup, self._on_signal)

    def start(self, child: Child, spawn: Callable[[], int]) -> None:
        """Call `spawn`, with the mark and OOM score that the child must inherit set on the guest."""
        resource.setrlimit(processes.MARK, (self.marks[child.number], self._guest_mark[1]))
        # When memory runs out, the kernel then takes any command before it takes the guest.
        os.pwrite(self._oom_score, b"1000", 0)
        try:
            child.pid = spawn()
        finally:
            os.pwrite(self._oom_score, self._own_score, 0)
            resource.setrlimit(processes.MARK, self._guest_mark)
        self._live[child.pid] = child
        if self._pids:
            limit = self._pids - _SPARE_PIDS
            try:
                resource.prlimit(child.pid, resource.RLIMIT_NPROC, (limit, limit))
            except OSError:
                pass
        if self._memory:
            self._memory.schedule()
        self._schedule_meminfo()

    def _schedule_meminfo(self) -> None:
        if self._meminfo and not self._meminfo_due:
            self._meminfo_due = True
            self.link.loop.later(_MEMINFO_INTERVAL, self._update_meminfo)

    def _update_meminfo(self) -> None:
        from . import meminfo

        assert self._meminfo is not None
        self._meminfo_due = False
        if has_children():
            self._schedule_meminfo()
        meminfo.update(*self._meminfo)

    def kill(self, number: int, request: Message) -> None:
        """The `kill` operation. It is answered when the tree is gone."""
        channel = GuestChannel(self.link, number)
        target = self._heaviest_writer() if request["target"] == "writer" else request["target"]
        self.end_tree(target, request["why"], lambda: channel.close({}))

    def end_tree(self, number: int | None, why: str, then: Callable[[], None] | None = None) -> None:
        """Kill what channel `number` started, even if that channel has closed. None means all."""
        marks = self.marks if number is None else self.marks[number : number + 1]
        for channel in list(self.link.channels.values()):
            if isinstance(channel, Child) and channel.ended is not None and number in (None, channel.number):
                channel.on_late_kill(why)
        targets = [child for child in self._live.values() if number in (None, child.number)]
        for child in targets:
            child.stopped_for = child.stopped_for or why
            child.pending_kills += 1
        # A session id is only known not to have been reused while its leader is unreaped.
        session = targets[0].pid if targets and number is not None else 0
        deadline = time.monotonic() + _KILL_TIMEOUT

        def attempt(session: int = 0) -> None:
            if processes.kill(marks, session=session) and time.monotonic() < deadline:
                self.link.loop.later(0.002, attempt)
                return
            self._reap()
            for child in targets:
                child.pending_kills -= 1
                child.finish_if_done()
            if then:
                then()

        attempt(session)

    def _disk_is_full(self) -> bool:
        return self._own_disk and os.statvfs("/").f_bavail < _MIN_FREE_BLOCKS

    def _heaviest_writer(self) -> int:
        """The channel whose live processes have written most, or 0, which is no channel's, if none has."""
        written = {0: 1 << 20}
        for pid in processes.all_pids():
            size = processes.read_proc(pid, "io").partition(b"\nwrite_bytes: ")[2].split()
            if size and (mark := processes.mark_of(pid)) in self.marks:
                number = mark - self.marks.start
                written[number] = written.get(number, 0) + int(size[0])
        return max(written, key=written.__getitem__)

    def _on_signal(self) -> None:
        try:
            os.read(self._wakeup, 4096)
        except BlockingIOError:
            return
        self._reap()

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            child = self._live.pop(pid, None)
            if child:
                child.ended = {
                    "status": os.waitstatus_to_exitcode(status),
                    "stopped_for": child.stopped_for or ("disk" if status and self._disk_is_full() else None),
                    "peak": usage.ru_maxrss << 10,
                    "touched": usage.ru_minflt << 12,
                }
                child.finish_if_done()


class MemoryWatch:
    """An approximate memory limit for a box without a cgroup. It kills the largest command when over."""

    def __init__(self, children: Children, limit: int) -> None:
        self._children = children
        self._limit = limit
        self._scheduled = False

    def schedule(self, used: int = 0) -> None:
        if not self._scheduled:
            self._scheduled = True
            delay = min(0.25, max(0.02, (self._limit - used) / _BYTES_PER_SECOND))
            self._children.link.loop.later(delay, self._measure)

    def _measure(self) -> None:
        self._scheduled = False
        if not has_children():
            return
        marks = {pid: processes.mark_of(pid) for pid in processes.all_pids()}
        sizes = {pid: _resident(pid) for pid, mark in marks.items() if mark in self._children.marks}
        if sum(sizes.values()) > self._limit:
            # Resident sizes count shared pages many times over; the exact figure is slower to get.
            sizes = {pid: _proportional(pid, size) for pid, size in sizes.items()}
        used = sum(sizes.values())
        if used > self._limit:
            commands: dict[int, int] = {}
            for pid, size in sizes.items():
                commands[marks[pid]] = commands.get(marks[pid], 0) + size
            largest = max(commands, key=commands.__getitem__)
            self._children.end_tree(largest - self._children.marks.start, "memory")
        self.schedule(used)


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _resident(pid: int) -> int:
    fields = processes.read_proc(pid, "statm").split()
    return int(fields[1]) * resource.getpagesize() if fields else 0


def _proportional(pid: int, resident: int) -> int:
    lines = processes.read_proc(pid, "smaps_rollup").splitlines()
    sizes = [int(line.split()[1]) << 10 for line in lines if line.startswith((b"Pss_Anon", b"Pss_Shmem"))]
    return sum(sizes) if sizes else min(resident, _resident(pid))
