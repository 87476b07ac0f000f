"""What a `StreamBox` hands its commands and files to, when its image has no Python."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from ...base.errors import ProviderError, SandlotError, Unsupported
from ...base.printable import printable
from ...model.info import Info, Limit
from ...model.spec import LimitName, Spec, format_limit
from ..interface import Command, Running
from ..plain.plain_box import PlainBox
from ..stream import loader
from .channel import Line, Lost, Reply, inline, quoted, script
from .disk import ShellDisk
from .process import ShellProcess

_NEEDS_THE_GUEST = frozenset({"pty", "egress", "python", "ports"})
# The guest's settings by which it holds a limit itself.
_HELD_BY_THE_GUEST: dict[str, LimitName] = {
    "watch_memory": "memory",
    "pids": "pids",
    "cores": "cpus",
}
_WAIVED = {
    7: "The image has no Python, so a command is only known to have run out of memory if it ends with 137.",
    8: "The image has no Python, so there are no terminals, ports, proxy or python(), and commands and files "
    "go through its sh and tools, which stop working if they are deleted or the process table is full.",
}
_UNMARKED = "The image has no Python, so on this kernel a timeout misses a daemon that has left its session."
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_DEFAULTS = (
    "export PATH=${PATH:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin} HOME=${HOME:-/tmp}\n"
)


def without_guest(info: Info, spec: Spec, settings: Mapping[str, Any], *, marks: bool) -> Info:
    """What is left of a box. It raises if that is less than was asked for."""
    limits = dict(info.limits)
    for setting, name in _HELD_BY_THE_GUEST.items():
        if settings.get(setting) and (asked := spec.limits.get(name)):
            raise Unsupported(
                f"The limit {name}={format_limit(name, asked)} can't be held here in an image that has no "
                "Python. Choose one with Python 3.9 or later, or leave out the limit."
            )
        if settings.get(setting):
            limits[name] = Limit()
    lacks = _WAIVED if marks else {5: _UNMARKED, **_WAIVED}
    waived = {rule: f"{info.waived.get(rule, '')} {how}".strip() for rule, how in lacks.items()}
    capabilities = info.capabilities - _NEEDS_THE_GUEST
    return dataclasses.replace(
        info, capabilities=capabilities, limits=limits, waived={**info.waived, **waived}
    )


class ShellBox(PlainBox):
    disk: ShellDisk

    def __init__(
        self, box_id: str, info: Info, settings: Mapping[str, Any], mended: Callable[[], Awaitable[None]]
    ) -> None:
        """`mended` waits until a lost stream has been replaced, and raises if the box is gone."""
        super().__init__(
            box_id, info, ShellDisk(functools.partial(self.ask, errand=True)), workdir=settings["workdir"]
        )
        self.env = _exportable(settings["env"])
        self.file_size: float | None = settings.get("file_size")
        self.has_marks = False
        self.shell = "sh"
        self.preamble = ""
        self.running: set[ShellProcess] = set()
        self.line: Line | None = None
        self._mended = mended
        self._numbers = itertools.count(1)
        self._marks = str(10**8 + secrets.randbelow(8 * 10**8))
        self._moving = asyncio.Lock()
        self._up = asyncio.Event()

    def mark(self, number: int) -> str:
        return f"{self._marks}{number:09}"

    async def connect(self, process: Running, most_per_write: int, on_lost: Callable[[str], None]) -> None:
        """Take over the process that found no Python, and end the commands of the one before."""
        orphans, self.running = self.running, set()

        def lost() -> None:
            for each in self.running:
                each.lose()
            if self._up.is_set() and not self._end_state.ended:
                self._up.clear()
                on_lost(line.why_lost)

        self.line = line = Line(process, most_per_write=most_per_write, on_lost=lost)
        try:
            await line.send(loader.TO_SHELL)
            await line.ask(f'eval {inline(script("server"))}; echo "0 done"; _s_serve')
            await line.ask(f"_s_errand={inline(script('errand'))}")
            self._learn(await line.ask(f"_s_hello {_word(self.workdir)}"))
            for orphan in orphans:
                await line.ask(
                    f"_s_stop {orphan.mark} {orphan.session or ''}; _s_signal KILL; {orphan.parting()}"
                )
        except Lost:
            raise Unsupported(
                f"The image has no Python 3.9 or later, and its sh would not do instead: {line.why_lost}. "
                "Choose one that has Python, or busybox, or GNU's coreutils, findutils and grep."
            ) from None
        self._up.set()

    async def part(self) -> None:
        """The box goes on without this host, so what runs in it must not be held up by its output."""
        with contextlib.suppress(Lost, TimeoutError):
            async with asyncio.timeout(5):
                for process in list(self.running):
                    assert self.line is not None
                    await self.line.ask(process.parting())

    async def disconnect(self, why: str) -> None:
        if not self._end_state.ended:
            self._up.clear()
        if self.line:
            await self.line.close(why)

    def end(self, why: str) -> None:
        super().end(why)
        if self.line:
            self.line.fail(why)
        self._up.set()

    async def execute(self, command: Command) -> Running:
        _exportable(command.env)
        process = ShellProcess(self, await self._ready(), command, next(self._numbers))
        self.running.add(process)
        return process

    async def ask(self, code: str, bulk: bytes | None = None, *, errand: bool = False) -> Reply:
        line = await self._ready()
        try:
            return await line.ask(code, bulk, errand=errand)
        except Lost:
            await self._mended()
            raise self._interruption(
                line, "It is not known whether this call took effect. Try it again."
            ) from None

    async def after_loss(self, line: Line, *, stopped: bool) -> None:
        """Raise for a command whose stream was lost, unless it was `stopped` or killed with the shell."""
        await self._mended()
        if not line.was_killed and not stopped:
            raise self._interruption(
                line, "The command was stopped, its output is incomplete, and it has not been run again."
            )

    async def end_tree(self, mark: str, sessions: list[int], *, was: int = 0) -> None:
        """`was` is the session of a command that has exited. A live process of that number is a stranger."""
        stop = f"_s_stop '{mark}' \"{' '.join(map(str, sessions))} $_s_was\"; _s_signal KILL"
        former = f"_s_was=; [ -e /proc/{was} ] || _s_was={was}" if was else "_s_was="
        # If the stream is lost meanwhile, the next shell ends the command.
        with contextlib.suppress(ProviderError):
            for pause in (0.002 * 1.5**step for step in range(18)):
                if b"found" not in await self.ask(f"{former}; {stop}"):
                    return
                await asyncio.sleep(pause)

    async def end_everything(self, *, for_disk: bool = False) -> None:
        for process in self.running:
            process.stop_for("disk" if for_disk else "asked")
        await self.end_tree(f"{self._marks}*", self._sessions())

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[bool]:
        stop = f"_s_stop '{self._marks}*' '{' '.join(map(str, self._sessions()))}'"
        line = await self._ready()
        async with self._moving:
            try:
                with contextlib.suppress(Lost):
                    await line.ask(stop)
                line.may_be_silent = True
                yield False
            finally:
                line.may_be_silent = False
                with contextlib.suppress(Lost):
                    await line.ask(f"{stop}; _s_signal CONT")

    def _sessions(self) -> list[int]:
        return [process.session for process in self.running if process.session]

    async def _ready(self) -> Line:
        await self._up.wait()
        async with self._moving:
            self.check()
        assert self.line is not None
        return self.line

    def _learn(self, facts: Reply) -> None:
        def first(name: bytes) -> str:
            return facts.get(name, [b""])[0].decode(errors="surrogateescape")

        if missing := facts.get(b"missing") or (
            [] if first(b"scratch") else [b"a /tmp that can be written to"]
        ):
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
        self.has_marks = b"marks" in facts

    def _interruption(self, line: Line, consequence: str) -> SandlotError:
        return ProviderError(
            f"The connection to {self.id} was lost, since {line.why_lost}, and is back. {consequence}"
        )


def _word(text: str) -> str:
    return inline(text) or "/tmp"


def _exportable(env: Mapping[str, str]) -> Mapping[str, str]:
    if odd := [name for name in env if not _NAME.fullmatch(name)]:
        raise Unsupported(
            f"env has the name {odd[0]!r:.80}, which sh can't pass on, and the image has no Python. "
            "Use only letters, digits and _."
        )
    return env
