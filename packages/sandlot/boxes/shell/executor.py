"""Runs a `StreamBox`'s commands and file calls through `sh`, when its image has no Python."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Literal

from ...base.errors import ProviderError, Unsupported
from ...base.loop import background
from ...base.printable import printable
from ...model.info import Info, Limit
from ...model.spec import LimitName, Spec, format_limit
from ..errors import interrupted
from ..interface import Box, Command, OnProgram, Running
from ..plain.plain_box import PlainBox
from .channel import ChannelLost, Reply, ShellChannel, inline, quoted, script
from .disk import ShellDisk
from .process import ShellProcess

_NEEDS_THE_GUEST = frozenset({"pty", "egress", "names", "python", "ports"})
# The guest's settings by which it holds a limit itself.
_HELD_BY_THE_GUEST: dict[str, LimitName] = {"watch_memory": "memory", "pids": "pids"}
_WAIVED = {
    7: "The image has no Python, so a command is only known to have run out of memory if it ends with 137.",
    8: "The image has no Python, so there are no terminals, ports, proxy or python(), and commands and files "
    "go through its sh and tools, which stop working if they are deleted or the process table is full.",
}
_NO_MARKS = "The image has no Python, so on this kernel a timeout misses a daemon that has left its session."
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_DEFAULTS = (
    "export PATH=${PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin} HOME=${HOME:-/tmp}\n"
)


def without_guest(info: Info, spec: Spec, settings: Mapping[str, Any], *, marks: bool) -> Info:
    """Remove from `info` what needs the guest. Raises `Unsupported` if `spec` asks for some of that."""
    limits = dict(info.limits)
    for setting, name in _HELD_BY_THE_GUEST.items():
        if settings.get(setting) and (asked := spec.limits.get(name)):
            raise Unsupported(
                f"The limit {name}={format_limit(name, asked)} can't be enforced in an image that has no "
                "Python. Choose one with Python 3.9 or later, or leave out the limit."
            )
        if settings.get(setting):
            limits[name] = Limit()
    lacks = _WAIVED if marks else {5: _NO_MARKS, **_WAIVED}
    waived = {rule: f"{info.waived.get(rule, '')} {how}".strip() for rule, how in lacks.items()}
    capabilities = info.capabilities - _NEEDS_THE_GUEST
    return dataclasses.replace(
        info, capabilities=capabilities, limits=limits, waived={**info.waived, **waived}
    )


class ShellExecutor(PlainBox):
    """The shell of a `StreamBox`. It has the methods of `GuestExecutor` that the box calls."""

    disk: ShellDisk

    def __init__(
        self, box: Box, settings: Mapping[str, Any], *, reconnected: Callable[[], Awaitable[None]]
    ) -> None:
        """`reconnected` waits until a lost stream has been replaced, and raises if the box is gone."""
        disk = ShellDisk(functools.partial(self.request, in_child=True))
        super().__init__(box.id, box.info, disk, workdir=box.workdir)
        self.env = _check_names(settings["env"])
        self.file_size: float | None = settings.get("file_size")
        self.has_marks = False
        self.shell = "sh"
        self.preamble = ""
        self.running: set[ShellProcess] = set()
        self.channel: ShellChannel | None = None
        self.reconnected = reconnected
        self._numbers = itertools.count(1)
        self.mark_prefix = str(10**8 + secrets.randbelow(8 * 10**8))
        self._pause_lock = asyncio.Lock()
        self._connected = asyncio.Event()

    async def connect(
        self, process: Running, handshake: bytes, max_write: int, on_lost: Callable[[str], None]
    ) -> None:
        """Start the server in a process that found no Python, and kill the commands of the one before."""
        orphans, self.running = self.running, set()

        def lost() -> None:
            for each in self.running:
                each.mark_lost()
            if self._connected.is_set() and not self._end_state.ended:
                self._connected.clear()
                on_lost(channel.loss_reason)

        self.channel = channel = ShellChannel(process, max_write=max_write, on_lost=lost)
        try:
            await channel.send(handshake)
            await channel.request(f'eval {inline(script("server"))}; echo "0 done"; _s_serve')
            await channel.request(f"_s_child={inline(script('request'))}")
            self._apply_probe(await channel.request(f"_s_probe {inline(self.workdir) or '/tmp'}"))
            for orphan in orphans:
                kill = f"_s_stop {orphan.mark} {orphan.session or ''}; _s_signal KILL"
                await channel.request(f"{kill}; {orphan.discard_output_code()}")
        except ChannelLost:
            raise Unsupported(
                f"The image has no Python 3.9 or later, and its sh would not do instead: "
                f"{channel.loss_reason}. Choose one that has Python, or busybox, or GNU's coreutils, "
                "findutils and grep."
            ) from None
        self._connected.set()

    async def detach(self) -> None:
        """Have the running commands' output dropped, so that they don't block once this host has gone."""
        with contextlib.suppress(ChannelLost, TimeoutError):
            async with asyncio.timeout(5):
                for process in list(self.running):
                    assert self.channel is not None
                    await self.channel.request(process.discard_output_code())

    async def disconnect(self, why: str) -> None:
        if not self._end_state.ended:
            self._connected.clear()
        if self.channel:
            await self.channel.close(why)

    def end(self, why: str) -> None:
        super().end(why)
        if self.channel:
            self.channel.fail(why)
        self._connected.set()

    async def execute(self, command: Command) -> Running:
        _check_names(command.env)
        process = ShellProcess(self, await self._ready(), command, next(self._numbers))
        self.running.add(process)
        return process

    async def request(self, code: str, data: bytes | None = None, *, in_child: bool = False) -> Reply:
        channel = await self._ready()
        try:
            return await channel.request(code, data, in_child=in_child)
        except ChannelLost:
            await self.reconnected()
            raise interrupted(self.id, channel.loss_reason, command=False) from None

    async def kill_tree(self, mark: str, sessions: list[int], *, old_session: int = 0) -> None:
        """Kill the processes that have `mark` or are in `sessions`, and their descendants.

        `old_session` is that of a command that has exited. It is ignored if its pid has been reused.
        """
        stop = f"_s_stop '{mark}' \"{' '.join(map(str, sessions))} $_s_was\"; _s_signal KILL"
        former = f"_s_was=; [ -e /proc/{old_session} ] || _s_was={old_session}" if old_session else "_s_was="
        # If the stream is lost meanwhile, the next shell ends the command.
        with contextlib.suppress(ProviderError):
            for pause in (0.002 * 1.5**step for step in range(18)):
                if b"found" not in await self.request(f"{former}; {stop}"):
                    return
                await asyncio.sleep(pause)

    async def kill_all(self, why: Literal["asked", "disk"] = "asked") -> None:
        for process in self.running:
            process.stop_for(why)
        await self.kill_tree(f"{self.mark_prefix}*", self._sessions())

    def kill_writers(self, everyone: bool) -> None:
        # A shell can't tell which command is writing.
        background(self.kill_all("disk"))

    async def watch_programs(self, on_program: OnProgram) -> None:
        raise Unsupported('audit="processes" needs an image with Python 3.9 or later. Leave it out.')

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[bool]:
        stop = f"_s_stop '{self.mark_prefix}*' '{' '.join(map(str, self._sessions()))}'"
        channel = await self._ready()
        async with self._pause_lock:
            try:
                with contextlib.suppress(ChannelLost):
                    await channel.request(stop)
                channel.may_be_silent = True
                yield False
            finally:
                channel.may_be_silent = False
                with contextlib.suppress(ChannelLost):
                    await channel.request(f"{stop}; _s_signal CONT")

    def _sessions(self) -> list[int]:
        return [process.session for process in self.running if process.session]

    async def _ready(self) -> ShellChannel:
        await self._connected.wait()
        async with self._pause_lock:
            self.check()
        assert self.channel is not None
        return self.channel

    def _apply_probe(self, probe: Reply) -> None:
        def first(name: bytes) -> str:
            return probe.get(name, [b""])[0].decode(errors="surrogateescape")

        missing = probe.get(b"missing") or ([] if first(b"scratch") else [b"a /tmp that can be written to"])
        if missing:
            raise Unsupported(
                "The image has no Python 3.9 or later, and its sh can't do instead without "
                f"{printable(b', '.join(missing).decode(errors='replace')):.300}. Choose another image."
            )
        self.shell = first(b"shell") or "sh"
        self.disk.user = int(first(b"user")) if re.fullmatch(r"[0-9]{1,10}", first(b"user")) else 0
        settings = {"width": first(b"width"), "scratch": first(b"scratch"), "workdir": self.workdir}
        self.preamble = _DEFAULTS + "".join(
            f"_s_{name}={quoted(value)}\n" for name, value in settings.items()
        )
        self.has_marks = b"marks" in probe


def _check_names(env: Mapping[str, str]) -> Mapping[str, str]:
    if invalid := [name for name in env if not _NAME.fullmatch(name)]:
        raise Unsupported(
            f"env has the name {invalid[0]!r:.80}, which sh can't pass on, and the image has no Python. "
            "Use only letters, digits and _."
        )
    return env
