"""The owner's side of the launcher. See the package `launch` for what it does, and why."""

import asyncio
import contextlib
import errno
import functools
import marshal
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...base.loop import (
    background,
    in_thread,
    keep_private,
    readable,
    release_private,
    shielded,
    start_task,
    uncancelled,
)
from ...base.printable import printable
from ...guest import linux
from ...state import subordinate_ids
from ..local import jail, python_runtime
from ..local.local_box import Pidfd
from . import cgroups
from .launch import IN_NAMESPACE, NO_CAPABILITIES, OWN_NAMESPACE
from .users_on_host import HostIds

_REPLY_TIMEOUT = 30.0
_SCRIPT = Path(__file__).with_name("launcher_main.py")
_Start = Callable[..., "subprocess.Popen[bytes]"]


class LaunchFailed(Exception):
    """A process could not be started. The message is the launcher's or bubblewrap's own."""


class Launcher:
    """Starts the launcher process, and asks it for boxes, one at a time."""

    def __init__(self, bwrap: str, *, privileged: bool) -> None:
        self.cgroups = cgroups.Parents()
        self.own_cgroups: dict[str, Path] = {}
        """The groups that the launcher is in, and so a box that gets none of its own."""
        self._script = [str(python_runtime.EXECUTABLE), "-I", "-S", "-X", "utf8", str(_SCRIPT)]
        self.host_ids = HostIds()
        """What its boxes' users are on the host. It is known once this is ready."""
        self._bwrap = bwrap
        self._privileged = privileged
        self._socket: socket.socket | None = None
        self._lock = asyncio.Lock()

    @property
    def why_one_id(self) -> str:
        """Why its boxes have no users but root. Empty if they have."""
        return self.host_ids.why_none

    @property
    def ids(self) -> int:
        """How many user ids, and group ids, its boxes have."""
        return 1 if self.why_one_id else subordinate_ids.COUNT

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

    async def run_python(self, *arguments: str) -> str:
        """Run Python where it can reach the files of all of a box's users, and return what it printed.

        If this is cancelled, it is killed.
        """
        command = [*self._script[:-1], *arguments]
        with os.fdopen(linux.memfd_create("answer"), "rb") as answer:
            launching = start_task(self.launch({"run": command}, [answer.fileno()] * 2))
            try:
                await (await shielded(launching)).exited(timeout=None)
            except LaunchFailed as error:
                return str(error)
            finally:
                await uncancelled(_end(launching))
            return printable(os.pread(answer.fileno(), 2000, 0).decode(errors="replace").strip())

    async def _ready(self) -> None:
        async with self._lock:
            if self._socket is not None:
                return
            if scope := cgroups.plan_scope():
                try:
                    pid = await self._start(scope.prefix, scope.env)
                    self.cgroups = cgroups.adopt_scope(scope.unit, pid)
                    self.own_cgroups = cgroups.groups_of(str(pid))
                    return
                except LaunchFailed:
                    # No scope, then. If the cause lies elsewhere, the next attempt reports it.
                    pass
            self.cgroups, self.own_cgroups = cgroups.own(), cgroups.groups_of("self")
            await self._start([], {})

    async def _start(self, prefix: list[str], env: dict[str, str]) -> int:
        if self._privileged:
            too_few = HostIds(why_none="sandlot runs in a user namespace that has too few ids to spare")
            self.host_ids = HostIds.after(jail.SPARE_UID) if jail.has_spare_ids() else too_few
            return await self._spawn(functools.partial(_popen, [*prefix, *self._script]), env)
        try:
            self.host_ids = HostIds.subordinate()
            start = functools.partial(subordinate_ids.start, [*self._script, IN_NAMESPACE], prefix=prefix)
            return await self._spawn_either(
                functools.partial(start, self._bwrap), functools.partial(start, None), env
            )
        except subordinate_ids.NotMapped as error:
            self.host_ids = HostIds(why_none=str(error))
        command = [*prefix, self._bwrap, *subordinate_ids.AS_ROOT, "--", *self._script, IN_NAMESPACE]
        alone = [*prefix, *self._script, OWN_NAMESPACE]
        return await self._spawn_either(
            functools.partial(_popen, command), functools.partial(_popen, alone), env
        )

    async def _spawn_either(self, through_bwrap: _Start, alone: _Start, env: dict[str, str]) -> int:
        """Try bubblewrap first, so that it is the only program that AppArmor must allow a namespace."""
        try:
            return await self._spawn(through_bwrap, env)
        except LaunchFailed as error:
            if NO_CAPABILITIES not in str(error):
                raise
            # Ubuntu's profile for bubblewrap does that. The host may still let any program have a namespace.
            try:
                return await self._spawn(alone, env)
            except LaunchFailed:
                raise error from None

    async def _spawn(self, start: _Start, env: dict[str, str]) -> int:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        with tempfile.TemporaryFile() as errors:
            streams = {"stdin": theirs.fileno(), "stdout": subprocess.DEVNULL, "stderr": errors}
            try:
                process = await in_thread(lambda: start(env=env, cwd="/", **streams))
            except subordinate_ids.NotMapped:
                ours.close()
                raise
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


async def _end(launching: "asyncio.Task[Pidfd]") -> None:
    await asyncio.wait([launching])
    if not launching.exception():
        with contextlib.closing(launching.result()) as process:
            process.kill()
            await process.exited(timeout=None)


def _popen(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    # In its own session, so that Ctrl-C at a terminal reaches the owner alone.
    return subprocess.Popen(command, start_new_session=True, **options)
