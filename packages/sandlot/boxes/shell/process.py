"""One command in a box that has only a shell."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import errno
import os
import re
import secrets
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from ...base.errors import SandlotError
from ...base.loop import background, clock, shielded
from ...model.results import Stream
from ..interface import Command, Exit, Output, Running
from ..link.guest_box import cwd_error
from .channel import Line, Lost, Reply, decoded, inline, quoted, script

if TYPE_CHECKING:
    from .executor import ShellBox

_WINDOW = 8
_PIECE = 65536
# In base64 it fits in a FIFO, so that the server is never held up by a command that doesn't read.
_INPUT_PIECE = 45 << 10
_LONGEST_ARGUMENT = 120 << 10
_FIFOS: dict[Stream, int] = {"stdout": 5, "stderr": 6}
# After a command's exit: how often what still holds its output is looked at, and how long a filter may take.
_DRAIN_STEP = 0.05
_FILTER_TIME = 5.0
_GLANCE = 1.0
_CUT_SHORT = b"sandlot: output may be missing: the box has too many processes, or some were killed\n"
_KILLED = -9
_SIGXFSZ = 25


class _Outflow:
    def __init__(self) -> None:
        self.text = bytearray()
        self.held = b""
        """What may be the start of the token."""
        self.unanswered = self.taken = 0
        self.complete = self.closed = False


class ShellProcess(Running):
    def __init__(self, box: ShellBox, line: Line, command: Command, number: int) -> None:
        self.session = self._runner = 0
        self.mark = box.mark(number)
        self._box, self._line, self._command, self._number = box, line, command, number
        self._token = secrets.token_hex(12)
        self._flows = {stream: _Outflow() for stream in _FIFOS}
        self._pieces: deque[Output] = deque()
        self._exit: Exit | None = None
        self._refusal: SandlotError | None = None
        self._stopped_for: Literal["asked", "disk"] | None = None
        self._gone = self._finished = self._fed = self._reader_left = False
        self._draining = self._flowing = self._last_chance = self._cut = False
        self._drain_time, self._next_look = 0.0, _DRAIN_STEP
        self._on_exit: Callable[[], None] = lambda: None
        self._changed = asyncio.Event()
        line.listeners[number] = self._hear
        self._launching = background(self._launch())

    async def read(self) -> Output | Exit:
        self._reader_left = False
        try:
            return await self._read()
        except asyncio.CancelledError:
            self._reader_left = True
            raise

    async def _read(self) -> Output | Exit:
        flows = self._flows.values()
        while self._pieces or not self._finished:
            await self._until(lambda: bool(self._pieces) or all(flow.complete for flow in flows))
            if self._pieces:
                if (piece := self._next()).data:
                    return piece
                continue
            await self._drain()
        await self._raise_if_failed()
        if not self._exit and not self._line.why_lost:
            # Its runner was killed, so it must not run on unseen.
            await self._box.end_tree(self.mark, [], was=self.session)
        end = self._exit or Exit(status=_KILLED)
        if self._box.file_size and end.status in (-_SIGXFSZ, 128 + _SIGXFSZ):
            self._stopped_for = "disk"
        return Exit(status=end.status, stopped_for=self._stopped_for or end.stopped_for, output_cut=self._cut)

    async def _drain(self) -> None:
        """Wait a little for others that hold its output: a `sort` that will end, or a server that won't."""

        def is_over() -> bool:
            closed = all(flow.closed for flow in self._flows.values())
            return closed or self._gone or self._finished or self._refusal is not None

        began = clock()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._next_look - self._drain_time):
                await self._until(lambda: bool(self._pieces) or is_over())
        self._drain_time += clock() - began
        self._flowing = self._flowing or bool(self._pieces)
        if is_over():
            self.let_go()
        elif not self._pieces or self._drain_time >= self._next_look:
            await self._look_at_leftovers()

    async def _look_at_leftovers(self) -> None:
        """Wait on for output that is sure to end. If any other is still coming, say that it was cut."""
        found = await self._ask(f"_s_leftovers {self.mark} {self.session} {self._runner}")
        # What a filter wrote last may still be on its way through the runner.
        will_end = b"filter" in found or b"left" not in found or (self._draining and b"busy" in found)
        flowing, self._flowing = self._flowing or bool(self._pieces), False
        self._next_look = self._drain_time + _DRAIN_STEP
        if all(flow.closed for flow in self._flows.values()):
            self.let_go()
        elif will_end and self._drain_time < _FILTER_TIME:
            self._draining, self._last_chance = self._draining or b"filter" in found, False
        elif (flowing or self._draining) and not self._last_chance:
            self._last_chance = True
        else:
            self._cut = self._cut or flowing or will_end
            self.let_go()

    def on_exit(self, callback: Callable[[], None]) -> None:
        self._on_exit = callback

    async def started(self) -> None:
        await self._until(lambda: bool(self.session))
        await self._raise_if_failed()

    async def kill(self) -> None:
        await self._until(lambda: bool(self.session))
        self.stop_for("asked")
        if self.session:
            await self._box.end_tree(self.mark, [] if self._exit else [self.session], was=self.session)
        if self._reader_left:
            self.let_go()

    async def write(self, data: bytes) -> None:
        await self._until(lambda: bool(self.session))
        for start in range(0, len(data) if self._command.stdin else 0, _INPUT_PIECE):
            if self._exit or self._gone or self._finished:
                return
            piece, self._fed = data[start : start + _INPUT_PIECE], False
            size = len(base64.b64encode(piece))
            await self._ask(f'_s_tell {self._runner} 4 "{size}$_s_newline${{_s_bulk#?}}"', piece)
            await self._until(lambda: self._fed or self._exit is not None)

    async def close_stdin(self) -> None:
        await self._until(lambda: bool(self.session))
        if self._command.stdin and not self._gone and not self._finished:
            await self._ask(f'_s_tell {self._runner} 4 "end$_s_newline"')

    async def signal(self, name: str) -> None:
        await self._until(lambda: bool(self.session))
        if self.session and not self._exit and not self._gone:
            kill, pid = f"kill -s {quoted(name.removeprefix('SIG'))}", self.session
            await self._ask(f"{kill} -- -{pid} || {kill} -{pid} || {kill} {pid}")

    def stop_for(self, why: Literal["asked", "disk"]) -> None:
        if self._draining and not self._finished:
            self._stopped_for, self._cut = self._stopped_for or why, True
        elif not (self._exit or self._gone):
            self._stopped_for = self._stopped_for or why

    def let_go(self) -> None:
        """From now on its output is dropped in the box."""
        if not self._finished:
            self._finished = True
            self._line.listeners.pop(self._number, None)
            self._box.running.discard(self)
            self._changed.set()
            if self._runner and not self._gone and not all(flow.closed for flow in self._flows.values()):
                background(self._ask(self.parting()))

    def parting(self) -> str:
        words = {4: "end", 5: "drop", 6: "drop"}
        return "; ".join(f'_s_tell {self._runner} {fd} "{word}$_s_newline"' for fd, word in words.items())

    def lose(self) -> None:
        self._gone = True
        self._changed.set()

    async def _launch(self) -> None:
        code = script("runner") + self._box.preamble + self._script()
        if word := inline(code):
            reply = await self._ask(f"_s_launch printf %s {word}", errand=True)
        else:
            reply = await self._ask("_s_launch _s_bulk", code.encode(errors="surrogateescape"), errand=True)
        self._runner = _number(b"".join(reply.get(b"runner", ())))
        if not self._runner:
            self.lose()
        self._changed.set()

    def _script(self) -> str:
        command, box, feed = self._command.command, self._box, ""
        if not isinstance(command, str):
            argv = command
        elif len(command.encode(errors="surrogateescape")) <= _LONGEST_ARGUMENT:
            argv = [box.shell, "-c", "--", command]
        else:
            argv = [box.shell, "-c", ". /proc/self/fd/9"]
            feed = f" 9<<'{self._token}'\n{command}\n{self._token}"
        cwd = self._command.cwd or box.workdir
        exports = (
            f"export {name}={quoted(value)}" for name, value in {**box.env, **self._command.env}.items()
        )
        return "\n".join(
            [
                f"_s_number={self._number} _s_token={self._token} _s_window={_WINDOW}",
                "_s_become() {",
                f"_s_enter {quoted(cwd if cwd.startswith('/') else f'{box.workdir}/{cwd}')} {self.mark}",
                f"ulimit -f {int(box.file_size) // 512}" if box.file_size else "",
                *exports,
                f'exec "$_s_setsid" -- {" ".join(map(quoted, argv))}{feed}',
                "}",
                f"_s_run {'_s_feed' if self._command.stdin else ':'}\n",
            ]
        )

    def _hear(self, kind: bytes, text: bytes) -> None:
        stream: Stream = "stderr" if b"stderr" in (kind, text) else "stdout"
        flow = self._flows[stream]
        if kind in (b"stdout", b"stderr"):
            flow.text += text
            if len(flow.text) > 2 * _PIECE:
                raise ValueError("more output than it had been asked for")
            return
        if kind == b"piece":
            self._add_piece(stream, flow)
        elif kind == b"closed" and not flow.closed:
            if not flow.complete and not self._stopped_for:
                self._pieces.append(Output("stderr", _CUT_SHORT))
                self._cut = True
            flow.closed = flow.complete = True
        elif kind == b"pid":
            self.session = _number(text)
        elif kind == b"fed":
            self._fed = True
        elif kind == b"cwd":
            why = os.strerror({b"EACCES": errno.EACCES, b"ENOTDIR": errno.ENOTDIR}.get(text, errno.ENOENT))
            self._refusal = cwd_error(self._command.cwd, self._box.workdir, why)
        elif end := kind == b"exit" and re.fullmatch(rb"(\d{1,3}) (exited|killed) (\d+)", text):
            code = int(end[1]) % 256
            status = 128 - code if end[2] == b"killed" and code > 128 else code
            self._exit = Exit(status=status, stopped_for="memory" if code == 137 and end[3] != b"0" else None)
            self._on_exit()
        self._changed.set()

    def _add_piece(self, stream: Stream, flow: _Outflow) -> None:
        flow.unanswered += 1
        if flow.unanswered > _WINDOW:
            raise ValueError("more output than it had been asked for")
        fresh, token = decoded(bytes(flow.text)), b"\0" + self._token.encode()
        data, flow.held = flow.held + fresh, b""
        flow.text.clear()
        if token in data:
            data, flow.complete = data.replace(token, b"", 1), True
        elif len(fresh) == _PIECE and not flow.complete:
            # It is written at once, so only a full read can cut it in two.
            cut = next((n for n in range(len(token) - 1, 0, -1) if data.endswith(token[:n])), 0)
            data, flow.held = data[: len(data) - cut], data[len(data) - cut :]
        self._pieces.append(Output(stream, data))

    def _next(self) -> Output:
        flow = self._flows[(piece := self._pieces.popleft()).stream]
        flow.taken += piece.data is not _CUT_SHORT
        if flow.taken == _WINDOW and not self._finished and not flow.closed:
            flow.taken = flow.unanswered = 0
            background(self._ask(f'_s_tell {self._runner} {_FIFOS[piece.stream]} "more$_s_newline"'))
        return piece

    async def _until(self, ready: Callable[[], bool]) -> None:
        """Or until no more will be heard."""
        await shielded(self._launching)
        while not ready() and not self._gone and not self._finished and not self._refusal:
            self._changed.clear()
            try:
                async with asyncio.timeout(_GLANCE):
                    await self._changed.wait()
            except TimeoutError:
                # Its runner may have been killed with it, and then nobody says so.
                if b"lives" not in await self._ask(f"_s_lives {self._runner}"):
                    self.lose()

    async def _raise_if_failed(self) -> None:
        if self._refusal:
            self.let_go()
            raise self._refusal
        if self._line.why_lost and not (self._exit and all(flow.complete for flow in self._flows.values())):
            await self._box.after_loss(self._line, stopped=bool(self._stopped_for))
        elif self._gone and not self.session:
            self.let_go()
            raise SandlotError("The box could not start the command. End some of its processes.")

    async def _ask(self, code: str, bulk: bytes | None = None, *, errand: bool = False) -> Reply:
        try:
            return await self._line.ask(code, bulk, errand=errand)
        except Lost:
            self.lose()
            return {}


def _number(text: bytes) -> int:
    return int(text) if text.isdigit() and len(text) < 10 else 0
