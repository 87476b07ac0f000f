"""`sudo` for a user who is not root. No program in a box can gain privileges, so the guest starts it.

The guest only accepts the connection. A fork of it reads the request, checks the sudoers, and waits for
the program. That fork carries the caller's mark, so it ends with the caller's command.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import select
import struct

from . import accounts, processes, sudoers, switch_user, wire
from .link import Message

_MAX_REQUEST = 16 << 20
_REQUEST_TIMEOUT = 10
_REFUSAL = (
    "{name} may not run commands as {target} here: the box's sudo asks for no password, so it needs a rule. "
    "As root, run: echo '{who} ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/{file}"
)


def accept(listener: _socket.socket) -> None:
    try:
        fd = listener._accept()[0]  # type: ignore[attr-defined]
    except OSError:
        return
    try:
        if not os.fork():
            try:
                _serve(fd)
            finally:
                os._exit(0)
    except OSError:
        # The box has no room for a process, which the caller reports.
        pass
    finally:
        os.close(fd)


def _serve(fd: int) -> None:
    _signal.set_wakeup_fd(-1)
    os.dup2(1, 2)
    os.dup2(fd, 3, inheritable=False)
    os.closerange(4, os.sysconf("SC_OPEN_MAX"))
    caller = _socket.socket(fileno=3)
    caller.settimeout(_REQUEST_TIMEOUT)
    caller.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    caller.send(b"+")
    head, (pid, uid, _), streams = switch_user.receive(caller, 4)
    if not pid:
        # It shares the box's network, but is not in the box.
        return
    resource.setrlimit(processes.MARK, (processes.mark_of(pid), resource.getrlimit(processes.MARK)[1]))
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    request = _read_request(caller, struct.unpack("=I", head)[0])
    exited, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(write_end)
    child = os.fork()
    if not child:
        try:
            why = _execute(uid, request, streams)
            os.write(2, os.fsencode(f"sudo: {why}\n"))
        finally:
            os._exit(1)
    for stream in streams:
        os.close(stream)
    caller.send(b"%d" % _wait(child, caller, exited))


def _read_request(caller: _socket.socket, size: int) -> Message:
    size, body = min(size, _MAX_REQUEST), b""
    while len(body) < size:
        more = caller.recv(size - len(body))
        if not more:
            raise EOFError
        body += more
    request: Message = wire.loads(body)
    return request


def _execute(uid: int, request: Message, streams: tuple[int, ...]) -> str:
    """Become the program, or return why not. `streams` are the caller's first three, and its folder."""
    _signal.set_wakeup_fd(-1)
    os.setsid()
    for target in range(3):
        os.dup2(streams[target], target)
    caller, user = accounts.find(str(uid)), request["user"]
    try:
        account = accounts.find(user)
    except accounts.UnknownAccount as error:
        return f"unknown {error.kind} in {user}"
    if not sudoers.allows(caller, account, group=":" in user):
        who = f"#{uid}" if caller.name.isdigit() else caller.name
        return _REFUSAL.format(name=caller.name, target=user, who=who, file=caller.name.replace(".", "_"))
    os.fchdir(streams[3])
    os.umask(request["umask"] | 0o022)
    return switch_user.execute(user, request["argv"], request["env"])


def _wait(child: int, caller: _socket.socket, exited: int) -> int:
    """Pass the caller's signals on until the child ends, and return its status."""
    watched = [exited, caller.fileno()]
    while True:
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)
        for ready in select.select(watched, [], [])[0]:
            data = os.read(ready, 64)
            if ready != exited:
                for number in data or [_signal.SIGHUP]:
                    processes.signal(-child, number)
                if not data:
                    watched.remove(ready)
