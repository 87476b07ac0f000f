"""Starting a shell on a script, so that the script is not in the process list. `script_text` says how."""

from __future__ import annotations

import _socket
import os

from . import linux, peek, processes, script_text
from .link import Loop, write_all
from .spawning import CALL, Actions

_SHELLS = ("/bin/bash", "/usr/bin/bash", "/bin/sh")
# Linux refuses a single argument of 128 KiB, so a longer script is passed as a file.
_MAX_INLINE = 120 << 10
_SOCKET_FD, _FILE_FD = 62, 63
_WAIT_FOR_GUEST = f"echo>&{_SOCKET_FD}&&read -u{_SOCKET_FD} _"
_CLOSE = f"{_SOCKET_FD}<&- {_FILE_FD}<&-"


class ShellStart:
    """How to start a shell on one script. It adds to `actions`, and to the `child_fds` that are then closed.

    Call `started` once the shell has a pid, and `close` in any case.
    """

    can_retitle = True
    """False once the kernel has been found not to support it, as gVisor does not."""

    def __init__(self, text: str, env: dict[str, str], actions: Actions, child_fds: list[int]) -> None:
        self.program = next((path for path in _SHELLS if os.access(path, os.X_OK)), _SHELLS[0])
        name = self.program.rpartition("/")[2]
        script = os.fsencode(text)
        self.argv: list[str | bytes] = [name, "-c", "--", script]
        self.meant = list(self.argv)
        """The arguments for the audit to record."""
        self.env = env
        self._socket = -1
        self._loop: Loop | None = None
        if len(script) > _MAX_INLINE:
            _pass_file(script, actions, child_fds)
            self.argv[-1] = self.meant[-1] = b". /dev/fd/%d" % _FILE_FD
        elif script_text.is_one_command(text) and not any(key.startswith("BASH") for key in env):
            # With no function or trap from its variables, the shell is gone before any program runs.
            pass
        elif name == "bash" and self.can_retitle and env.keys().isdisjoint(script_text.MODE_VARIABLES):
            self._socket, theirs = (end.detach() for end in _socket.socketpair())
            child_fds.append(theirs)
            _pass(theirs, _SOCKET_FD, actions)
            startup = script_text.startup_file(_WAIT_FOR_GUEST, _CLOSE, env.get("BASH_ENV"))
            _pass_file(os.fsencode(startup), actions, child_fds)
            # The extra byte becomes the script's terminator.
            self.argv[-1] = script + b" "
            self.env = {**env, "BASH_ENV": f"/proc/self/fd/{_FILE_FD}"}
        else:
            self.argv[-1] = script_text.BASH_EVAL if name == "bash" else script_text.SH_EVAL
            self.env = {**env, script_text.VARIABLE: text}

    def started(self, loop: Loop, pid: int) -> None:
        if self._socket >= 0:
            self._loop = loop
            os.set_blocking(self._socket, False)
            loop.watch(self._socket, lambda: self._on_waiting(pid))

    def close(self) -> None:
        if self._socket >= 0:
            (self._loop.close if self._loop else os.close)(self._socket)
            self._socket = -1

    def _on_waiting(self, pid: int) -> None:
        try:
            if not os.read(self._socket, 1):
                raise ProcessLookupError
            peek.as_owner(pid, lambda: peek.overwrite_arguments_end(pid, script_text.RETITLE))
            if processes.read_proc(pid, "cmdline").startswith(b"bash\0-c\0"):
                ShellStart.can_retitle = False
            else:
                os.write(self._socket, b"\n")
        except BlockingIOError:
            return
        except OSError:
            # Without an answer, bash starts again in the second best way.
            pass
        self.close()


def _pass_file(content: bytes, actions: Actions, child_fds: list[int]) -> None:
    child_fds.append(linux.memfd_create("command"))
    if child_fds[-1] == _SOCKET_FD:
        # The action before this one would overwrite it.
        child_fds.append(os.dup(_SOCKET_FD))
    write_all(child_fds[-1], content)
    _pass(child_fds[-1], _FILE_FD, actions)


def _pass(fd: int, target: int, actions: Actions) -> None:
    # After the streams, which may have these numbers in the guest, and before a call, which must be last.
    actions.insert(len(actions) - (actions[-1][0] == CALL), (os.POSIX_SPAWN_DUP2, fd, target))
