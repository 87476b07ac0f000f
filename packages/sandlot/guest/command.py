"""The `exec` operation: a command, its pipes or terminal, and its exit."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import fcntl
import os
import select
import sys

from . import processes, spawning, wire
from .children import Child, Children
from .link import WRITE, Message, RequestRefused
from .paths import Paths
from .spawning import Actions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .scripts import ShellStart

# After a command's exit: how often what still holds its output is looked at, and how long a filter may take.
_DRAIN_STEP = 0.05
_FILTER_TIME = 5.0
# Not taken from termios, since a command may have deleted the library by the time that it is needed.
_FIONREAD = 0x541B


class CommandChannel(Child):
    """A running command. It feeds the command's stdin, and reports its output and exit."""

    def __init__(self, children: Children, paths: Paths, env: dict[str, str], number: int, request: Message):
        super().__init__(children, number)
        self._stdin = -1
        self._pending: list[bytes] = []
        self._written = 0
        self._stdin_ends = False
        self._terminal = bool(request["pty"])
        self._mid_line = False
        self._own_input = ""
        self._filter_time = 0.0
        self._draining = False
        """It has exited, and output that is sure to end is being waited for."""
        self._shell: ShellStart | None = None
        self._account = None
        if request["user"] is not None:
            from . import users

            self._account = users.resolve(request["user"])
            env = users.environment(self._account, env)
        try:
            paths.enter(request["cwd"])
        except OSError as error:
            if not request["helper"]:
                raise RequestRefused("cwd", errno=errno.errorcode.get(error.errno or 0)) from None
            # It is given absolute paths, and must start whatever has become of the working folder.
            os.chdir("/")
        child_fds: list[int] = []
        try:
            self._spawn(request, {**env, **request["env"]}, child_fds)
        finally:
            for fd in child_fds:
                os.close(fd)
        if request["confirm"] and not self.closed:
            self.link.send(wire.frame(wire.CONTROL, number, b"{}"))

    def _spawn(self, request: Message, env: dict[str, str], child_fds: list[int]) -> None:
        open_streams = self._open_terminal if self._terminal else self._open_pipes
        actions = open_streams(request, child_fds)
        if self._account is not None:
            from . import users

            actions += users.switch(self._account, child_fds)
        argv = request["command"]
        if request["helper"]:
            self.children.start(self, lambda: os.fork() or spawning.run_helper(argv, env, actions))
            return
        self.children.held.before_process()
        if isinstance(argv, str):
            if self._start_without_shell(argv, env, actions):
                return
            from .scripts import ShellStart

            self._shell = ShellStart(argv, env, actions, child_fds)
            program, argv, env = self._shell.program, self._shell.argv, self._shell.env
        else:
            program = argv[0]

        try:
            self._start(_which(program, env.get("PATH", "")), argv, env, actions)
        except OSError as error:
            # As a shell would report it: the caller gets a result, whichever form the command had.
            message, status = spawning.start_failure(program, error)
            self.send(message, wire.STDERR)
            self.close({"status": status, "errno": errno.errorcode.get(error.errno or 0)})

    def _start_without_shell(self, script: str, env: dict[str, str], actions: Actions) -> bool:
        # While programs are watched, a failed start is not known at once.
        if self.children.spawn or not (words := spawning.simple_words(script, env)):
            return False
        try:
            path = _which(words[0], env["PATH"])
            self._start(path, words, spawning.shell_environment(env, path), actions)
        except OSError:
            # The shell runs a script that has no #! line, and has its own words for what it can't run.
            return False
        return True

    def _start(self, path: str, argv: list[Any], env: dict[str, str], actions: Actions) -> None:
        watched, shell = self.children.spawn, self._shell
        if watched:
            self.children.start(
                self, lambda: watched(path, argv, env, actions, shell.meant if shell else argv)
            )
        else:
            self.children.start(self, lambda: spawning.spawn(path, argv, env, actions))
        if shell:
            shell.started(self.loop, self.pid)

    def _open_pipes(self, request: Message, child_fds: list[int]) -> Actions:
        # The guest's own stdin is /dev/null, which a command without input inherits.
        actions = []
        if request["stdin"]:
            read_end, self._stdin = os.pipe()
            self._own_input = f"pipe:[{os.fstat(read_end).st_ino}]"
            child_fds.append(read_end)
            os.set_blocking(self._stdin, False)
            actions.append((os.POSIX_SPAWN_DUP2, read_end, 0))
        for target, kind in ((1, wire.DATA), (2, wire.STDERR)):
            child_fds.append(self.pipe(kind))
            actions.append((os.POSIX_SPAWN_DUP2, child_fds[-1], target))
        return actions

    def _open_terminal(self, request: Message, child_fds: list[int]) -> Actions:
        master, slave = os.openpty()
        child_fds.append(slave)
        self.add_output(master, wire.DATA)
        self._stdin = os.dup(master)
        _resize(master, *request["pty"])
        # Opened by name after setsid, which is what makes it the controlling terminal.
        return [
            (os.POSIX_SPAWN_OPEN, 0, os.ttyname(slave), os.O_RDWR, 0),
            (os.POSIX_SPAWN_DUP2, 0, 1),
            (os.POSIX_SPAWN_DUP2, 0, 2),
        ]

    def on_data(self, data: bytes) -> None:
        self._mid_line = not data.endswith((b"\n", b"\r"))
        self._pending.append(data)
        self._feed()

    def on_eof(self) -> None:
        if self._terminal:
            # A terminal has no end. Ctrl-D stands for one, but only at the start of a line.
            self._pending.append(b"\x04\x04" if self._mid_line else b"\x04")
        else:
            self._stdin_ends = True
        self._feed()

    def on_control(self, message: Message) -> None:
        if "signal" in message and self.ended is None:
            processes.signal(-self.pid, getattr(_signal, message["signal"], 0))
        if "size" in message and self._terminal and self._stdin >= 0:
            _resize(self._stdin, *message["size"])

    def finish(self, ended: Message) -> None:
        self.flush()
        if self.outputs and not ended["stopped_for"]:
            # Something else has its output: a `tee` that is about to finish, or a server that never will.
            self._drain_later(self.forwarded)
        else:
            self._report_exit()

    def on_late_kill(self, why: str) -> None:
        if self._draining and self.ended is not None:
            self.close({**self.ended, "stopped_for": why, "cut": True})

    def _drain_later(self, written: int, *, last_chance: bool = False) -> None:
        self.loop.later(_DRAIN_STEP, lambda: self._drain(written, last_chance))

    def _drain(self, written_before: int, last_chance: bool) -> None:
        """Keep waiting for output that is sure to end. If other output still flows, report it as cut."""
        if self.closed:
            return
        marks = self.children.marks[self.number : self.number + 1]
        filtering = self._has_writer() and processes.has_filter(marks, self._own_input)
        # The pipes are looked at after the search, since a filter may write and end during it.
        unread = sum(map(_unread_bytes, self.outputs))
        written = self.forwarded + unread
        flowing = written > written_before
        if not self._has_writer() or (filtering and self._filter_time < _FILTER_TIME):
            self._draining = True
            # A filter is not to blame for a slow reader.
            self._filter_time += _DRAIN_STEP if self.credit > 0 else 0
            self._drain_later(written)
        elif flowing and not last_chance:
            self._drain_later(written, last_chance=True)
        elif unread and self._draining and not flowing:
            self._drain_later(written, last_chance=last_chance)
        else:
            self._report_exit(cut=flowing or filtering or unread > 0)

    def _has_writer(self) -> bool:
        poll = select.poll()
        for fd in self.outputs:
            poll.register(fd, select.POLLHUP)
        return len(poll.poll(0)) < len(self.outputs)

    def on_outputs_closed(self) -> None:
        if self.ended is not None and not self.pending_kills:
            self._report_exit()

    def _report_exit(self, *, cut: bool = False) -> None:
        if not self.closed and self.ended is not None:
            self.close({**self.ended, "cut": True} if cut else self.ended)

    def release(self) -> None:
        super().release()
        self._close_stdin()
        if self._shell:
            self._shell.close()

    def _feed(self) -> None:
        while self._pending:
            data = self._pending[0]
            try:
                self._written += os.write(self._stdin, memoryview(data)[self._written :])
            except BlockingIOError:
                if self._terminal and not self.outputs:
                    # Nothing has the terminal open any more, and epoll would report that for ever.
                    self._close_stdin()
                    continue
                self.loop.watch(self._stdin, self._feed, WRITE)
                return
            except OSError:
                # Nobody reads it any more. Input is dropped, so that the writer is not held up.
                self._written = len(data)
            if self._written == len(data):
                self._written = 0
                self.consumed(wire.cost(self._pending.pop(0)))
        self.loop.unwatch(self._stdin)
        if self._stdin_ends:
            self._close_stdin()

    def _close_stdin(self) -> None:
        if self._stdin >= 0:
            self.loop.close(self._stdin)
            self._stdin = -1


def _which(program: str, search_path: str) -> str:
    if "/" in program:
        return program
    for folder in search_path.split(":"):
        path = os.path.join(folder or ".", program)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    raise OSError(errno.ENOENT, "")


def _unread_bytes(fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(fd, _FIONREAD, bytes(4)), sys.byteorder)


def _resize(fd: int, rows: int, columns: int) -> None:
    import struct
    import termios

    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
