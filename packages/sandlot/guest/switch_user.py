"""The last step of the box's `sudo` and `su`: run a program as another user.

This runs as a command, and not in the guest. Its arguments are the name to use in errors, the user, and the
program's arguments. Root, or anyone in a box with one id, becomes the user. Others ask the guest.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import struct
import sys

from . import accounts, identity, wire

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")


def main() -> None:
    name, user, *argv = sys.argv[1:]
    # Python changes its own environment as it starts.
    with open("/proc/self/environ", "rb") as file:
        pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    env = {key: value for key, _, value in pairs if key}
    try:
        if os.geteuid() and not identity.has_one_id():
            sys.exit(_ask_guest(name, {"user": user, "argv": argv, "env": env, "umask": os.umask(0)}))
        sys.exit(f"{name}: {execute(user, argv, env)}")
    except OSError as error:
        sys.exit(f"{name}: can't become {user}: {error.strerror or error}")


def execute(user: str, argv: list[str], env: dict[str, str]) -> str:
    """Become `user`, and then a program. If that fails, return why."""
    try:
        account = accounts.find(user)
    except accounts.UnknownAccount as error:
        return f"unknown {error.kind} {user.rpartition(':')[2] if error.kind == 'group' else user}"
    if not identity.is_possible(account):
        return f"{user} has an id that this box lacks. Use one from 0 to 65535."
    identity.become(account)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        try:
            os.execvpe(argv[0], argv, env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *argv], env)
    except OSError as error:
        return f"{argv[0]}: {'command not found' if error.errno == errno.ENOENT else error.strerror}"


def receive(peer: _socket.socket, size: int) -> tuple[bytes, tuple[int, ...], tuple[int, ...]]:
    """Read some bytes, with their sender's pid, uid and gid, and the descriptors that came with them.

    SO_PEERCRED would not do, since gVisor answers it with the ids of whoever asks.
    """
    data, extras, _, _ = peer.recvmsg(size, 2 * _socket.CMSG_SPACE(16), _socket.MSG_CMSG_CLOEXEC)
    numbers = {kind: tuple(memoryview(content).cast("i")) for _, kind, content in extras}
    return data, numbers.get(_socket.SCM_CREDENTIALS, ()), numbers.get(_socket.SCM_RIGHTS, ())


def _ask_guest(name: str, request: dict[str, object]) -> int | str:
    """Have the guest run the program on this process's streams. Returns its exit code, or a message."""
    guest = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    guest.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    guest.connect(wire.SUDO_SOCKET)
    _, sender, _ = receive(guest, 1)
    if sender[1:2] != (0,):
        raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
    # This takes the place of any standard stream that is closed.
    while os.open(os.devnull, os.O_RDWR) <= 2:
        pass
    body = wire.dumps(request)
    rights = struct.pack("4i", 0, 1, 2, os.open("/proc/self/cwd", os.O_PATH))
    guest.sendmsg([struct.pack("=I", len(body))], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    guest.sendall(body)

    def forward(number: int, _: object) -> None:
        try:
            guest.send(bytes([number]))
        except OSError:
            pass

    for number in (getattr(_signal, each) for each in _FORWARDED):
        if _signal.getsignal(number) != _signal.SIG_IGN:
            _signal.signal(number, forward)
    answer = guest.recv(4096)
    if not answer:
        return f"{name}: the command could not be started, or was killed"
    status = int(answer)
    if status < 0:
        if status != -_signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status
