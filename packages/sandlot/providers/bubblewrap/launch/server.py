"""The launcher's loop: it takes plans from its owner, forks for each, and reaps what it started.

Both ends of its socket are trusted, and are the same Python.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select
import struct
import sys

from . import IN_NAMESPACE, MEMINFO_FD, NO_CAPABILITIES, OWN_NAMESPACE, PASSED_FDS, namespaces
from .box import become_box
from .kernel import NEW_MOUNTS, checked, describe, libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .kernel import Plan

_PIDFD_OPEN = 434


def _launch(plan: Plan, link: int, errors: int, *passed: int) -> int:
    for share in plan.get("shares", ()):
        # Before the fork, so that later boxes find it made.
        namespaces.id_map(share["owner"], plan)
    pid = os.fork()
    if pid:
        return pid
    try:
        os.dup2(errors, 2)
        if "run" in plan:
            os.setsid()
            os.dup2(errors, 1)
            os.execve(plan["run"][0], plan["run"], {})
        become_box(plan, link, passed)
    except BaseException as error:
        os.write(2, describe(error).encode(errors="replace"))
    finally:
        os._exit(1)


def _kill_and_reap(pid: int) -> None:
    # If bubblewrap is killed as it starts, its child waits for it for ever, still in its group.
    # Until the leader is reaped, that group's number can't have been reused.
    for target in (pid, -pid):
        try:  # noqa: SIM105
            os.kill(target, _signal.SIGKILL)
        except ProcessLookupError:
            pass
    os.waitpid(pid, 0)


def _serve(children: dict[int, int]) -> None:
    owner = _socket.socket(fileno=0)
    # Kept occupied, so that nothing which must survive the dup2 calls is ever given these numbers.
    for fd in (*PASSED_FDS, MEMINFO_FD):
        os.dup2(1, fd)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    poller = select.poll()
    poller.register(owner, select.POLLIN)
    owner.send(marshal.dumps({"pid": os.getpid()}))
    while True:
        for ready, _ in poller.poll():
            if ready in children:
                _kill_and_reap(children.pop(ready))
                poller.unregister(ready)
                os.close(ready)
                continue
            message, rights, _, _ = owner.recvmsg(1 << 18, _socket.CMSG_SPACE(32), _socket.MSG_CMSG_CLOEXEC)
            if not message:
                return
            fds = [fd for _, _, data in rights for (fd,) in struct.iter_unpack("i", data)]
            plan = marshal.loads(message)
            try:
                pid = _launch(plan, *fds)
                # Not every Python has `os.pidfd_open`.
                pidfd = checked("pidfd_open", libc.syscall, _PIDFD_OPEN, pid, 0)
            except (OSError, TypeError) as error:
                owner.send(marshal.dumps({"error": describe(error)}))
            else:
                children[pidfd] = pid
                poller.register(pidfd, select.POLLIN)
                owner.sendmsg(
                    [marshal.dumps({"pid": pid})],
                    [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", pidfd))],
                )
            finally:
                for fd in fds:
                    os.close(fd)
            if "run" not in plan:
                namespaces.replace_spare(plan)


def _require_capabilities(how: str) -> None:
    """Exit unless this process may mount. AppArmor denies capabilities that the kernel says it has."""
    try:
        if how == OWN_NAMESPACE:
            namespaces.enter_own()
        checked("unshare", libc.unshare, NEW_MOUNTS)
    except OSError as error:
        denied = how == IN_NAMESPACE and isinstance(error, PermissionError)
        sys.exit(NO_CAPABILITIES if denied else describe(error))


def main() -> None:
    # Bubblewrap leaves one of its own open, which every box would inherit.
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2:
            os.closerange(fd, fd + 1)
    if sys.argv[1:]:
        _require_capabilities(sys.argv[1])
    children: dict[int, int] = {}
    try:
        _serve(children)
    except ConnectionError:
        pass
    finally:
        for pid in children.values():
            _kill_and_reap(pid)
