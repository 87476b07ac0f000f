"""One run of QEMU, seen as the guest's process: its input and output are a virtio console's."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...base.errors import ProviderError
from ...base.loop import background, in_thread, keep_private, readable, release_private
from ...base.printable import printable
from ...base.sizes import MIB
from ...boxes.interface import KILLED, Exit, Output, Running
from ...boxes.sockets import close_socket
from ...guest import linux
from . import disks, initrd
from .host import KVM, QemuHost, tsc_khz

# QEMU outlives a closed console, and a hostile guest would not power off. So this waits beside it for the
# end of a socket, which comes when the owner dies, and gives the guest $0 seconds to save its files.
_SUPERVISOR = """
{ read -r _ <&1; sleep "$0"; kill -KILL 0; } &
"$@" >&2 &
wait $!
kill -KILL 0
"""
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_COMMAND_LINE = (
    "console=ttyS0 loglevel=1 panic=-1 reboot=t no_timer_check tsc=reliable random.trust_cpu=on "
    "rcupdate.rcu_expedited=1 cryptomgr.notests edd=off pci=off"
)
# The guest's kernel protects nothing of the host's, and its defences are slow to emulate. Code at a new
# address must be translated anew, so random addresses alone double the cost of a command.
_WHEN_EMULATED = "mitigations=off init_on_alloc=0 norandmaps nokaslr nosoftlockup"
_SAVE_TIMEOUT = 20
_REPLY_TIMEOUT = 300.0


@dataclass(frozen=True, kw_only=True)
class VmConfig:
    """A VM's hardware, and what its first process is told."""

    settings: initrd.InitSettings = field(default_factory=initrd.InitSettings)
    kvm: bool
    processors: int = 1
    ram: int = 128 * MIB
    disks: Mapping[str, Path] = field(default_factory=dict)
    """By name. Only "own" can be written."""
    keep: bool = False


class QemuProcess(Running):
    """One QEMU process, with its supervisor."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._console: asyncio.Task[None] | None = None
        self._boot_files: list[int] = []
        self._console_output = b""
        self._console_reported = False

    @property
    def pid(self) -> int:
        """The supervisor's pid, which is also that of the process group."""
        assert self._process is not None
        return self._process.pid

    @property
    def console_tail(self) -> str:
        output = re.sub(r"\[[ \d.]+\] reboot: .*", "", self._console_output.decode(errors="replace"))
        return printable(" ".join(output.split()))

    async def start(self, host: QemuHost, config: VmConfig, timeout: float) -> None:
        """Start QEMU, and wait for its kernel to boot. Whatever happens, `end` must be called."""
        with contextlib.ExitStack() as theirs:
            files = await in_thread(lambda: self._open(host, config, theirs))
            self._control, control = self._pair(theirs)
            self._link, link = self._pair(theirs)
            _, owner_socket = self._pair(theirs)
            console, their_console = self._pair(theirs)
            grace = str(_SAVE_TIMEOUT if config.keep else 0)
            self._process = subprocess.Popen(  # noqa: ASYNC220
                ["/bin/sh", "-c", _SUPERVISOR, grace, *_command(host, config, files, control, link)],
                stdin=subprocess.DEVNULL,
                stdout=owner_socket,
                stderr=their_console,
                pass_fds=[*files.values(), control, link],
                cwd="/",
                env={"PATH": os.environ.get("PATH", os.defpath)},
                start_new_session=True,
                **host.credentials(kvm=config.kvm),
            )
        self._console = background(self._read_console(console))
        if not await self._expect(b"up\n", timeout):
            raise ProviderError(self.console_tail or f"it was silent for up to {timeout:g} s")
        for fd in self._boot_files:
            os.ftruncate(fd, 0)

    async def send_command(self, what: str) -> bool:
        """Have `init.sh` "freeze" or "unfreeze" the box's disk."""
        with contextlib.suppress(OSError):
            await self._loop.sock_sendall(self._control, f"{what}\n".encode())
            return await self._expect(b"ok\n", _REPLY_TIMEOUT)
        return False

    async def read(self) -> Output | Exit:
        with contextlib.suppress(OSError):
            if data := await self._loop.sock_recv(self._link, 256 << 10):
                return Output("stdout", data)
        await self._exited(5)
        if self.console_tail and not self._console_reported:
            self._console_reported = True
            return Output("stderr", self.console_tail.encode())
        return Exit(status=KILLED)

    async def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            await self._loop.sock_sendall(self._link, data)

    async def kill(self) -> None:
        # The group's number can't be reused, since its leader is not reaped until `end`.
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            await self._exited(30)

    async def end(self, *, saving: bool = False) -> None:
        """Kill it, and close all. With `saving`, it may first write out its files. It may be called twice."""
        if saving and self._sockets:
            self._control.shutdown(socket.SHUT_RDWR)
            await self._exited(_SAVE_TIMEOUT)
        await self.kill()
        if self._console:
            self._console.cancel()
            await asyncio.wait([self._console])
        if self._process:
            await in_thread(self._process.wait)
        while self._sockets:
            close_socket(self._loop, self._sockets.pop())
        while self._boot_files:
            os.close(self._boot_files.pop())

    def _open(self, host: QemuHost, config: VmConfig, theirs: contextlib.ExitStack) -> dict[str, int]:
        """Open the files that QEMU needs. It gets descriptors, since it can reach no path."""
        files = {}
        archive = initrd.build(host.kernel, host.busybox, config.settings)
        for name, content in (("kernel", host.kernel.path.read_bytes()), ("initrd", archive)):
            files[name] = linux.memfd_create(name)
            self._boot_files.append(files[name])
            with open(files[name], "wb", closefd=False) as file:
                file.write(content)
                file.seek(0)
        for name, path in config.disks.items():
            files[name] = theirs.enter_context(disks.opened(path, writing=name == "own"))
        return files

    def _pair(self, theirs: contextlib.ExitStack) -> tuple[socket.socket, int]:
        ours, other = socket.socketpair()
        ours.setblocking(False)
        keep_private(ours.fileno())
        self._sockets.append(ours)
        theirs.enter_context(other)
        theirs.callback(release_private, keep_private(other.fileno()))
        return ours, other.fileno()

    async def _read_console(self, console: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await self._loop.sock_recv(console, 65536):
                self._console_output = (self._console_output + data)[-1000:]
                # A guest may never stop, and other boxes share this thread.
                await asyncio.sleep(0.005)

    async def _exited(self, timeout: float) -> None:
        """Wait for the end of the console, which each of its processes holds open."""
        if self._console:
            await asyncio.wait([self._console], timeout=timeout)

    async def _expect(self, expected: bytes, timeout: float) -> bool:
        await readable(self._control.fileno(), timeout)
        try:
            received = self._control.recv(4096)
        except (BlockingIOError, ConnectionError):
            received = b""
        if not received:
            await self._exited(1)
        return received == expected


def _command(
    host: QemuHost, config: VmConfig, files: Mapping[str, int], control: int, link: int
) -> list[str]:
    words, line = list(host.jail), _COMMAND_LINE
    boot = {name: f"/proc/self/fd/{files[name]}" for name in ("kernel", "initrd")}
    if host.jail:
        # A jail has no /proc, through which a disk that was opened for reading could be opened for writing.
        for name in boot:
            boot[name] = f"/{name}"
            words += ["--file", str(files[name]), boot[name]]
        words += ["--dev-bind", str(KVM), str(KVM)] if config.kvm else []
        words += ["--remount-ro", "/dev", "--remount-ro", "/", "--"]
    words += [host.qemu, "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]
    words += ["-sandbox", _SECCOMP, "-machine", "microvm,rtc=on,mem-merge=off,dump-guest-core=off"]
    if config.kvm:
        words += ["-accel", "kvm", "-cpu", "host"]
    else:
        words += ["-accel", "tcg,tb-size=256", "-cpu", "max,la57=off"]
        # An emulated timer is too unsteady for the kernel to measure the processor by.
        line += f" {_WHEN_EMULATED}" + (f" tsc_early_khz={khz}" if (khz := tsc_khz()) else "")
    words += ["-smp", str(config.processors), "-m", f"{config.ram // MIB}M", "-serial", "stdio"]
    words += ["-kernel", boot["kernel"], "-initrd", boot["initrd"], "-append", line]
    words += ["-global", "virtio-mmio.force-legacy=false", "-device", "virtio-serial-device,max_ports=3"]
    for number, fd in enumerate((control, link), 1):
        words += ["-chardev", f"socket,id=port{number},fd={fd}"]
        words += ["-device", f"virtserialport,chardev=port{number},nr={number}"]
    for name in config.disks:
        fd, cache_mode = files[name], "writeback" if config.keep else "unsafe"
        access = f"discard=unmap,cache={cache_mode},werror=report" if name == "own" else "read-only=on"
        drive = f"file=/dev/fdset/{fd},file.locking=off,auto-read-only=off,format=raw,{access}"
        words += ["-add-fd", f"fd={fd},set={fd}", "-drive", f"id={name},if=none,{drive}"]
        words += ["-device", f"virtio-blk-device,drive={name},serial={name}"]
    return words
