"""A seccomp filter that holds system calls until the guest has looked at them: renames, and `execve`.

Every process inherits the filter and none can shed it, so it does not matter how a program is linked. A
process can have only one such filter, so both kinds of call share it. Most boxes never hold a call, so what
handles them is imported when the first one comes.
"""

from __future__ import annotations

import os
import select
import sys
import time

from . import linux, peek
from .link import Loop
from .paths import JOURNAL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .held_call import Call
    from .renames import Renames

# The audit architecture, the number of seccomp, and those of the calls.
_MACHINES = {
    "x86_64": (0xC000003E, 317, dict(execve=59, execveat=322, rename=82, renameat=264, renameat2=316)),  # noqa: C408
    "aarch64": (0xC00000B7, 277, dict(execve=221, execveat=281, renameat=38, renameat2=276)),  # noqa: C408
}
_LOAD, _IF_EQUAL, _RETURN, _ALLOW, _NOTIFY = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
_PR_SET_NO_NEW_PRIVS, _SET_FILTER = 38, 1
# Without SPEC_ALLOW some kernels slow the whole process down.
_SPEC_ALLOW, _NEW_LISTENER = 4, 8
# A signal handler without SA_RESTART makes a held call fail with EINTR. The first flag, from Linux 5.19,
# prevents that once the guest has received the call. The second, which Linux 7.3 still lacks, until then.
_WAIT_KILLABLE_RECV, _RESTART_BEFORE_RECV = 32, 64
_RECEIVE, _NOTICE_SIZE = 0xC0502100, 80
# From Linux 6.6: the caller and the guest hand one core back and forth, which is several times faster.
_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1


class HeldCalls:
    """Installs the filter, and passes each held call to its handler."""

    def __init__(self, loop: Loop, *, renames: bool, busy: Callable[[], bool]) -> None:
        """`busy` says whether the guest has any children."""
        self._loop = loop
        self._busy = busy
        self._wants_renames = renames
        self._renames: Renames | None = None
        self._on_exec: Callable[[Call], None] | None = None
        self._listener = -1
        self._tried = False
        self._names: dict[int, str] = {}
        self._ready = select.poll()
        self.announced: dict[int, tuple[str, str]] = {}
        """The paths that forks of the guest are renaming, by pid. It cannot read their memory."""
        self._started = time.time_ns()
        if renames and os.path.lexists(JOURNAL):
            _recover()

    def before_process(self) -> None:
        """Install the filter, unless that has been done. Without one, renames are as the kernel has them."""
        if self._wants_renames and not self._tried:
            self._install()

    def hold_programs(self, on_exec: Callable[[Call], None]) -> str | None:
        """Hold every `execve` too. Returns why not, if it can't."""
        if self._listener >= 0:
            if self._busy():
                return "a command is running already"
            # The new filter takes precedence over the old, but must be the only one with a listener.
            self._ready.unregister(self._listener)
            self._loop.close(self._listener)
        self._on_exec = on_exec
        return self._install()

    def suspend(self) -> None:
        """Keep new calls waiting until `resume`."""
        self._loop.unwatch(self._listener)

    def resume(self) -> None:
        self._loop.watch(self._listener, self.receive)

    def receive(self) -> None:
        """Handle the next call, if one is waiting."""
        # A new object, which the kernel may write to.
        notice = bytes(_NOTICE_SIZE)
        # This comes before any import, since until it is done a signal can make the call fail.
        if not self._ready.poll(0) or peek.call("ioctl", self._listener, _RECEIVE, notice) < 0:
            # Its caller has been killed or interrupted meanwhile.
            return
        from . import held_call

        call = held_call.parse(self._listener, notice, self._names)
        if self._on_exec and call.name.startswith("exec"):
            self._on_exec(call)
            return
        if self._renames is None:
            from .renames import Renames

            self._renames = Renames(self._loop, self.announced, self._started)
        self._renames.on_call(call)

    def _install(self) -> str | None:
        self._tried = True
        # Python renames the bytecode that it caches, and the guest would then wait for itself.
        sys.dont_write_bytecode = True
        system = os.uname()
        if system.machine not in _MACHINES or sys.maxsize < 1 << 32:
            return "it needs a 64-bit x86 or Arm system"
        architecture, seccomp, numbers = _MACHINES[system.machine]
        self._names = {
            number: name
            for name, number in numbers.items()
            if (self._on_exec if name.startswith("exec") else self._wants_renames)
        }
        code = _program(architecture, list(self._names), numbers["renameat"])
        program = (len(code) // 8).to_bytes(8, "little") + peek.address_of(code)
        peek.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        # Older kernels can hold a call, but not let it go on.
        if tuple(map(int, system.release.replace("-", ".").split(".")[:2])) >= (5, 5):
            for more in (_WAIT_KILLABLE_RECV | _RESTART_BEFORE_RECV, _WAIT_KILLABLE_RECV, 0):
                flags = _SPEC_ALLOW | _NEW_LISTENER | more
                self._listener = peek.call("syscall", seccomp, _SET_FILTER, flags, program)
                if self._listener >= 0:
                    peek.call("ioctl", self._listener, _SET_FLAGS, _SYNC_WAKE_UP)
                    self._ready.register(self._listener, select.POLLIN)
                    self.resume()
                    return None
        return "the kernel gave it no seccomp listener"


def _recover() -> None:
    from . import rebuild

    try:
        rebuild.recover()
    except OSError:
        # The box must start even on a full disk. The files stay in the draft until the next attempt.
        pass


def _program(architecture: int, held: list[int], renameat: int) -> bytes:
    """Compile a filter that holds those calls, except the renames of `linux.rename`."""
    count = len(held)
    steps = [
        (_LOAD, 0, 0, 4),
        (_IF_EQUAL, 0, count + 5, architecture),
        (_LOAD, 0, 0, 0),
        (_IF_EQUAL, 0, 3, renameat),
        (_LOAD, 0, 0, 16),
        (_IF_EQUAL, count + 1, 0, linux.NOT_HELD),
        (_LOAD, 0, 0, 0),
        *((_IF_EQUAL, count - index, 0, number) for index, number in enumerate(held)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]
    return b"".join(bytes((code, 0, yes, no)) + value.to_bytes(4, "little") for code, yes, no, value in steps)
