"""One system call that the filter of `held_calls` is holding."""

from __future__ import annotations

import _struct
import fcntl

AT_FDCWD = -100 & 0xFFFFFFFF
PATH_MAX = 4096
_ANSWER, _CONTINUE = 0xC0182101, 1
_NOTICE = "=QI4xi12x6Q"


class Call:
    """A system call that is being held. `pid` is the id of its thread."""

    def __init__(self, listener: int, token: int, pid: int, name: str, arguments: list[int]) -> None:
        self._listener = listener
        self._token = token
        self.pid = pid
        self.name = name
        self.arguments = arguments

    def answer(self, error: int = 0) -> bool:
        """Let the kernel go on with it, or fail it with that errno. False if the caller has left it."""
        reply = _struct.pack("=QqiI", self._token, 0, -error, 0 if error else _CONTINUE)
        try:
            fcntl.ioctl(self._listener, _ANSWER, reply)
        except OSError:
            return False
        return True


def parse(listener: int, notice: bytes, names: dict[int, str]) -> Call:
    """The call that the kernel's `notice` describes."""
    token, pid, number, *arguments = _struct.unpack(_NOTICE, notice)
    return Call(listener, token, pid, names[number], arguments)
