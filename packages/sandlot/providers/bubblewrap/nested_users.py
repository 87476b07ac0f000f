"""For a box with one id: user namespaces in which that id has another number, made on request.

Nothing in a box may make a namespace, not even its guest. So a process asks on a socket in the box's shared
folder, and gets a child of its own user namespace. That child owns no mounts, network or processes, so the
capabilities that come with it reach only files that the box could change anyway.
"""

import asyncio
import contextlib
import os
import socket
import struct
from pathlib import Path

from ...base.loop import background, readable, shielded
from ...base.retry import end_tasks
from ...guest import wire
from ..local import python_runtime
from .launcher import Launcher, LaunchFailed

_MAX_NAMESPACES = 64
_REQUEST_TIMEOUT = 2.0
_MAKE_TIMEOUT = 15.0
# Read now, because a kept box's keeper may outlive the file.
_SCRIPT = Path(__file__).with_name("nested_users_main.py").read_text("utf-8")


class NestedUsers:
    """Answers one guest's requests, one at a time, from `serve` until `close`."""

    def __init__(self, shared_folder: Path, launcher: Launcher) -> None:
        self._launcher = launcher
        self._guest_pid = 0
        self._namespaces: dict[int, int] = {}
        """Descriptors by inode. The first is the box's own."""
        self._made: dict[bytes, int] = {}
        self._attempts = 0
        self._listener = _listen(shared_folder)
        self._serving: list[asyncio.Task[None]] = []

    def serve(self, guest_pid: int) -> None:
        """Start to answer. Requests that came before have waited."""
        self._guest_pid = guest_pid
        self._serving.append(background(self._serve()))

    async def close(self) -> None:
        await end_tasks(self._serving)
        self._listener.close()
        while self._namespaces:
            os.close(self._namespaces.popitem()[1])

    async def _serve(self) -> None:
        while True:
            await readable(self._listener.fileno(), None)
            try:
                client, _ = self._listener.accept()
            except OSError:
                # This process is out of descriptors.
                await asyncio.sleep(0.1)
                continue
            # A request that fails gets no answer, which its sender reports.
            with client, contextlib.suppress(OSError):
                client.setblocking(False)
                await readable(client.fileno(), _REQUEST_TIMEOUT)
                request = client.recv(64)
                if request not in self._made:
                    await self._make(request)
                if request in self._made:
                    socket.send_fds(client, [b"+"], [self._made[request]])

    async def _make(self, request: bytes) -> None:
        if len(request) != struct.calcsize(wire.NAMESPACE_REQUEST) or len(self._made) == _MAX_NAMESPACES:
            return
        if not self._namespaces:
            self._hold(os.open(f"/proc/{self._guest_pid}/ns/user", os.O_RDONLY))
        parent, uid, gid = struct.unpack(wire.NAMESPACE_REQUEST, request)
        if parent not in self._namespaces:
            return
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            socket.send_fds(ours, [b"+"], [next(iter(self._namespaces.values())), self._namespaces[parent]])
            command = [str(python_runtime.EXECUTABLE), "-I", "-S", "-c", _SCRIPT]
            # The namespace of a failed attempt counts until the kernel gets round to freeing it.
            self._attempts += 1
            command += map(str, (uid, gid, self._attempts + 1))
            await shielded(background(self._run(command, os.dup(theirs.fileno()))))
            for fd in socket.recv_fds(ours, 1, 1)[1]:
                os.set_inheritable(fd, False)
                self._made[request] = self._hold(fd)

    async def _run(self, command: list[str], output: int) -> None:
        """Run a program to its end, and close `output`, which must stay open until it has been sent."""
        try:
            with contextlib.suppress(OSError, LaunchFailed):
                process = await self._launcher.launch({"run": command}, [output] * 2)
                with contextlib.closing(process):
                    await process.exited(_MAKE_TIMEOUT)
        finally:
            os.close(output)

    def _hold(self, namespace: int) -> int:
        self._namespaces[os.fstat(namespace).st_ino] = namespace
        return namespace


def _listen(folder: Path) -> socket.socket:
    # The folder's path may be too long for a socket's.
    folder_fd = os.open(folder, os.O_PATH)
    path = f"/proc/self/fd/{folder_fd}/{os.path.basename(wire.NAMESPACE_SOCKET)}"
    try:
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            Path(path).unlink(missing_ok=True)
            listener.bind(path)
            os.chmod(path, 0o666)
            listener.listen()
            listener.setblocking(False)
            undo.pop_all()
    finally:
        os.close(folder_fd)
    return listener
