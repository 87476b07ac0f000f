"""Starting a shell on a script, so that the script is not in the process list.

With `bash -c`, `pkill -f server.py; echo done` would kill its own shell. But nothing else behaves quite like
`bash -c`: `eval` and script files change the text of errors, and don't execute the last command in place,
which changes what signals do. So bash does get `-c`, and waits in a startup file while the guest changes the
last byte of its arguments. Linux then takes it for a program that has set its title, and shows only "bash".
"""

from __future__ import annotations

import _socket
import os

from . import linux, peek, processes
from .link import Loop, write_all
from .spawning import CALL, Actions

_SHELLS = ("/bin/bash", "/usr/bin/bash", "/bin/sh")
# Linux refuses a single argument of 128 KiB, so a longer script is passed as a file.
_MAX_INLINE = 120 << 10
_SOCKET_FD, _FILE_FD = 62, 63
_ARGUMENTS_END = 46
# With any of these, bash reads no startup file, or would trace it.
_MODE_VARIABLES = ("POSIXLY_CORRECT", "POSIX_PEDANTIC", "SHELLOPTS", "SSH_CLIENT", "SSH2_CLIENT")
# The second best way: the script comes in a variable, which its commands don't inherit.
_VARIABLE = "_sandlot_script"
_BASH_EVAL = f'export -n {_VARIABLE}; eval -- "${_VARIABLE}"'
_SH_EVAL = f'eval "unset {_VARIABLE}; ${_VARIABLE}"'
_STARTUP = f"""\
%s;BASH_EXECUTION_STRING=${{BASH_EXECUTION_STRING%%?}}
echo>&{_SOCKET_FD};read -u{_SOCKET_FD} _||{_VARIABLE}=$BASH_EXECUTION_STRING \
exec -a bash "$BASH" -c '{_BASH_EVAL}' {_SOCKET_FD}<&- {_FILE_FD}<&-
exec {_SOCKET_FD}<&- {_FILE_FD}<&-
%s: bash"""
# What bash does with BASH_ENV.
_OWN_STARTUP = """\
_sandlot_file="%s";[[ $_sandlot_file == /* ]]||_sandlot_file=./$_sandlot_file
[[ ! -f $_sandlot_file ]]||. "$_sandlot_file";unset _sandlot_file
"""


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
        elif name == "bash" and self.can_retitle and env.keys().isdisjoint(_MODE_VARIABLES):
            self._socket, theirs = (end.detach() for end in _socket.socketpair())
            child_fds.append(theirs)
            _pass(theirs, _SOCKET_FD, actions)
            _pass_file(_startup_file(env.get("BASH_ENV")), actions, child_fds)
            # The extra byte becomes the script's terminator.
            self.argv[-1] = script + b" "
            self.env = {**env, "BASH_ENV": f"/proc/self/fd/{_FILE_FD}"}
        else:
            self.argv[-1] = _BASH_EVAL if name == "bash" else _SH_EVAL
            self.env = {**env, _VARIABLE: text}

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
            if os.read(self._socket, 1) and peek.as_owner(pid, lambda: _retitle(pid)):
                os.write(self._socket, b"\n")
        except BlockingIOError:
            return
        except OSError:
            # Without an answer, bash starts again in the second best way.
            pass
        self.close()


def _retitle(pid: int) -> bool:
    memory = os.open(f"/proc/{pid}/mem", os.O_WRONLY)
    try:
        fields = processes.stat_fields(pid)
        end = int(fields[_ARGUMENTS_END]) if len(fields) > _ARGUMENTS_END else 0
        if end:
            os.pwrite(memory, b"\0 ", end - 2)
    finally:
        os.close(memory)
    shown = processes.read_proc(pid, "cmdline")
    if shown.startswith(b"bash\0-c\0"):
        ShellStart.can_retitle = False
    return ShellStart.can_retitle


def _startup_file(own: str | None) -> bytes:
    """The file that bash runs first. It puts back the command's `own` BASH_ENV, and runs that."""
    if own is None:
        return (_STARTUP % ("unset BASH_ENV", "")).encode()
    quoted = own.replace("'", "'\\''")
    return os.fsencode(_STARTUP % (f"BASH_ENV='{quoted}'", _OWN_STARTUP % own.replace('"', '\\"')))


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
