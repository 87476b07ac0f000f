"""What boxes on this machine share: a folder, a socket to the guest, and a process to wait for."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import socket
from abc import abstractmethod
from collections.abc import Mapping

from ...base.errors import ProviderError, SandlotError, TooLarge
from ...base.loop import in_thread, keep_private, readable, release_private
from ...base.printable import printable
from ...boxes.end_state import AtLimit
from ...boxes.interface import Box
from ...boxes.limits import guest_settings
from ...boxes.link.guest_box import GuestBox
from ...guest import linux
from ...model import file_replies
from ...model.info import Info
from ...state.cores import CoreLease
from ...state.owned_folder import OwnedFolder
from .disk_watch import DiskWatch

_BOOT_TIME = 30.0
_EXIT_TIMEOUT = 30.0
_known_to_work: set[str] = set()
_log = logging.getLogger("sandlot")
_LIBRARY = re.compile(r"python(3\.\d{1,3})")
_DISTRIBUTION = re.compile(r"([\w.]{1,100})-([\w.!+]{1,50})\.dist-info", re.ASCII)
_MAX_LISTING = 4 << 20


class Pidfd:
    """A handle on a process which, unlike a pid, can never come to mean another process."""

    def __init__(self, fd: int, pid: int = 0) -> None:
        self.pid = pid
        self._fd = fd

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            linux.pidfd_send_signal(self._fd, signal.SIGKILL)

    async def exited(self, timeout: float | None = _EXIT_TIMEOUT) -> None:
        await readable(self._fd, timeout)

    def close(self) -> None:
        os.close(self._fd)


class LocalBox(GuestBox):
    """A box whose guest is a child of this process. Subclasses implement `_launch` and `_stop`."""

    def __init__(
        self, folder: OwnedFolder, info: Info, *, workdir: str, env: Mapping[str, str], **settings: object
    ) -> None:
        self._cores = CoreLease(info.limits["cpus"].value, len(os.sched_getaffinity(0)))
        settings = {**guest_settings(info.limits), "cores": self._cores.cores, **settings}
        super().__init__(folder.id, info, workdir=workdir, env=env, **settings)
        self._folder = folder
        self._errors = -1
        self._booted = False
        self._disk_watch: DiskWatch | None = None

    async def boot(self) -> None:
        """Start the guest. If that fails or is cancelled, nothing is left."""
        try:
            await self._prepare()
            await self._start()
            if self._folder.kept and self.venv:
                await _warn_of_lost_packages(self, *self.venv)
        except BaseException:
            await self.destroy("it failed to start")
            raise
        self._folder.kept, self._booted = False, True
        disk = self.info.limits["disk"]
        if disk.value and disk.enforcement == "approximate":
            self._disk_watch = DiskWatch(self._folder.path, disk.value, self._kill_writers)

    async def stop(self, why: str) -> None:
        self._folder.kept = True
        await self.destroy(why)

    async def destroy(self, why: str) -> None:
        await super().destroy(why)
        try:
            if self._disk_watch:
                self._disk_watch.stop()
            await self._stop()
        finally:
            self._cores.release()
            self._close_errors()
            await in_thread(self._folder.remove)

    async def _prepare(self) -> None:
        """Set up what lasts through restarts of the guest."""

    async def _start(self) -> None:
        await self._connect()
        if await self.greeting(_BOOT_TIME):
            _known_to_work.add(self._starter)
            return
        errors, reason = self._read_errors(), self._link.end_state.reason
        if errors or self._starter not in _known_to_work:
            raise self._boot_failure(errors or reason)
        # Nothing is wrong with the machine: this one was killed, or had too little time.
        raise ProviderError(f"The box could not start: {reason}.", transient=True)

    @property
    def _starter(self) -> str:
        """Names the program that starts this box's guest."""
        return self.info.provider

    def _why_guest_ended(self) -> str | None:
        if self.memory_kills() > self._explained_kills and not self.stayed_below_memory_limit():
            return AtLimit("its guest process was killed for lack of memory")
        return None

    async def _halt(self) -> None:
        """Stop the guest, so that `_start` can start another."""
        self._replace_link()
        await self._stop()
        self._close_errors()

    def _close_errors(self) -> None:
        if self._errors >= 0:
            # A guest whose start was cancelled would only report that.
            if self._booted and (errors := self._read_errors()):
                _log.warning("The guest of %s reported: %s", self.id, errors)
            os.close(self._errors)
            self._errors = -1

    @abstractmethod
    async def _launch(self, link: int, errors: int) -> None:
        """Start the guest, with `link` as its stdin and stdout, and `errors` as its stderr."""

    @abstractmethod
    async def _stop(self) -> None:
        """End every process, and wait for that. `_launch` may have got only part of the way."""

    @abstractmethod
    def _boot_failure(self, errors: str) -> SandlotError:
        """Turn the stderr of a guest that did not start into an error."""

    async def _connect(self) -> None:
        # A socket, because a pipe could be opened again through /proc by anything in the box.
        ours, theirs = socket.socketpair()
        with theirs:
            fd = keep_private(ours.fileno())
            self._link.on_lost = lambda: release_private(fd)
            self._link.why_closed = self._why_guest_ended
            try:
                await asyncio.get_running_loop().create_unix_connection(lambda: self.protocol, sock=ours)
            except BaseException:
                self._link.fail("it failed to start")
                ours.close()
                raise
            self._errors, errors = os.pipe()
            their_fd = keep_private(theirs.fileno())
            try:
                os.set_blocking(self._errors, False)
                await self._launch(their_fd, errors)
            finally:
                release_private(their_fd)
                os.close(errors)

    def _read_errors(self) -> str:
        try:
            return printable(os.read(self._errors, 65536).decode(errors="replace").strip()[-2000:])
        except BlockingIOError:
            return ""


async def _warn_of_lost_packages(box: Box, venv: str, version: str) -> None:
    """Log the packages in `venv` that are installed for another Python, and not for `version`."""
    libraries = filter(None, map(_LIBRARY.fullmatch, await _names(box, f"{venv}/lib")))
    for other in sorted({found[1] for found in libraries} - {version}):
        present, before = await _packages(box, venv, version), await _packages(box, venv, other)
        if lost := [f"{name}=={release}" for name, release in before.items() if name not in present]:
            _log.warning(
                "The box %s now has Python %s, which lacks the packages that it installed under %s. "
                "Start it from Python %s, or run in it: pip install %s",
                *(box.id, version, other, other, " ".join(lost)),
            )


async def _packages(box: Box, venv: str, version: str) -> dict[str, str]:
    names = await _names(box, f"{venv}/lib/python{version}/site-packages")
    return {found[1].lower(): found[2] for found in map(_DISTRIBUTION.fullmatch, names) if found}


async def _names(box: Box, folder: str) -> list[str]:
    """List a folder, or nothing if that fails: a box must start whatever it has done to its files."""
    try:
        request = {"path": folder, "apart": None, "most": 20_000}
        _, payload = await box.file_call("list", request, None, _MAX_LISTING)
    except TooLarge:
        return []
    return [file_replies.file_info(item).name for item in file_replies.items(payload)] if payload else []
