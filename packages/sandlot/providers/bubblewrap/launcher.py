"""The owner's side of the launcher. See `launcher_main.py` for what it does, and why."""

import asyncio
import errno
import marshal
import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...base.loop import background, keep_private, readable, release_private, shielded
from ...base.printable import printable
from ...guest import linux
from ..local import python_runtime
from ..local.local_box import Pidfd
from . import cgroups, host

_REPLY_TIMEOUT = 30.0
_SCRIPT = Path(__file__).with_name("launcher_main.py")
# These, and `host.NO_CAPABILITIES`, match that script.
_IN_NAMESPACE, _OWN_NAMESPACE = "--in-namespace", "--own-namespace"


class LaunchFailed(Exception):
    """A process could not be started. The message is the launcher's or bubblewrap's own."""


class Launcher:
    """Starts the launcher process, and asks it for boxes, one at a time."""

    def __init__(self, bwrap: str, *, privileged: bool) -> None:
        self.cgroups = cgroups.Parents()
        self._script = [str(python_runtime.EXECUTABLE), "-I", "-S", "-X", "utf8", str(_SCRIPT)]
        self._command = self._script
        if not privileged:
            # Through bubblewrap, so that it is the only program that AppArmor must allow a namespace.
            as_root = ["--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL"]
            self._command = [bwrap, *as_root, "--dev-bind", "/", "/", "--", *self._script, _IN_NAMESPACE]
        self._socket: socket.socket | None = None
        self._lock = asyncio.Lock()

    async def ready(self) -> None:
        """Start the launcher, unless it is running."""
        await shielded(background(self._ready()))

    async def launch(self, plan: dict[str, Any], fds: Sequence[int]) -> Pidfd:
        """Start a box's process. Don't cancel this: the answer must be collected."""
        async with self._lock:
            try:
                if self._socket is None:
                    raise LaunchFailed("the launcher has ended")
                socket.send_fds(self._socket, [marshal.dumps(plan)], fds)
                answer, pidfds = await self._receive()
            except OSError as error:
                raise LaunchFailed(f"the launcher could not be reached: {error}") from None
        if "pid" in answer and not pidfds:
            # The kernel drops a descriptor that there is no room for. What was started loses its link.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not pidfds:
            raise LaunchFailed(answer.get("error", "the launcher has ended"))
        os.set_inheritable(pidfds[0], False)
        return Pidfd(pidfds[0], answer["pid"])

    async def _ready(self) -> None:
        async with self._lock:
            if self._socket is not None:
                return
            if scope := cgroups.plan_scope():
                try:
                    pid = await self._start(scope.prefix, scope.env)
                    self.cgroups = cgroups.adopt_scope(scope.unit, pid)
                    return
                except LaunchFailed:
                    # No scope, then. If the cause lies elsewhere, the next attempt reports it.
                    pass
            self.cgroups = cgroups.own()
            await self._start([], {})

    async def _start(self, prefix: list[str], env: dict[str, str]) -> int:
        try:
            return await self._spawn([*prefix, *self._command], env)
        except LaunchFailed as error:
            if host.NO_CAPABILITIES not in str(error):
                raise
            # Ubuntu's profile for bubblewrap does that. The host may still let any program have a namespace.
            try:
                return await self._spawn([*prefix, *self._script, _OWN_NAMESPACE], env)
            except LaunchFailed:
                raise error from None

    async def _spawn(self, command: list[str], env: dict[str, str]) -> int:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        with tempfile.TemporaryFile() as errors:
            try:
                # In its own session, so that Ctrl-C at a terminal reaches the owner alone.
                process = subprocess.Popen(  # noqa: ASYNC220
                    command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    env=env,
                    cwd="/",
                    start_new_session=True,
                )
            except OSError as error:
                ours.close()
                raise LaunchFailed(str(error)) from None
            finally:
                theirs.close()
            self._socket = ours
            keep_private(ours.fileno())
            background(self._reap(process, Pidfd(linux.pidfd_open(process.pid)), ours))
            answer, _ = await self._receive()
            if "pid" not in answer:
                errors.seek(0)
                output = printable(errors.read(2000).decode(errors="replace").strip())
                raise LaunchFailed(output or "the launcher did not start")
        return int(answer["pid"])

    async def _reap(self, process: "subprocess.Popen[bytes]", pidfd: Pidfd, own: socket.socket) -> None:
        await pidfd.exited(timeout=None)
        pidfd.close()
        process.poll()
        async with self._lock:
            if self._socket is own:
                self._disconnect()

    async def _receive(self) -> tuple[dict[str, Any], list[int]]:
        """Read the next message. An empty one means that the launcher has ended or hangs."""
        assert self._socket is not None
        await readable(self._socket.fileno(), _REPLY_TIMEOUT)
        try:
            message, fds, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
        except OSError:
            message, fds = b"", []
        if not message:
            self._disconnect()
        return marshal.loads(message) if message else {}, fds

    def _disconnect(self) -> None:
        if self._socket is not None:
            release_private(self._socket.fileno())
            self._socket.close()
            self._socket = None
