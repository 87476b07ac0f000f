"""One command in a box that has only a shell: its input, its output and its end."""

import asyncio
import base64
import contextlib
import errno
import os
import re
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, Protocol

from ...base.errors import SandlotError
from ...base.loop import background, clock, shielded
from ...model.results import Stream
from ..errors import cwd_error, interrupted
from ..interface import FILE_TOO_LARGE, KILLED, Command, Exit, Output, Running
from .channel import ChannelLost, Reply, ShellChannel, decoded, inline, quoted, script
from .hidden_script import start_code

# How many pieces of output a runner sends before it waits for the host.
_WINDOW = 8
_PIECE = 65536
# In base64 it fits in a FIFO, so that the server is never held up by a command that doesn't read.
_INPUT_PIECE = 45 << 10
_MAX_ARGUMENT = 120 << 10
_FIFOS: dict[Stream, int] = {"stdout": 5, "stderr": 6}
# After a command's exit: how often what still holds its output is looked at, and how long a filter may take.
_DRAIN_STEP = 0.05
_FILTER_TIME = 5.0
_LIVENESS_INTERVAL = 1.0
_CUT_SHORT = b"sandlot: output may be missing: the box has too many processes, or some were killed\n"


class ProcessOwner(Protocol):
    """What a `ShellProcess` needs of the `ShellExecutor` that started it."""

    id: str
    workdir: str
    env: Mapping[str, str]
    file_size: float | None
    shell: str
    preamble: str
    mark_prefix: str
    running: set["ShellProcess"]
    reconnected: Callable[[], Awaitable[None]]

    async def kill_tree(self, mark: str, sessions: list[int], *, old_session: int = 0) -> None: ...


class _OutputState:
    """What has arrived of a command's stdout or stderr."""

    def __init__(self) -> None:
        self.text = bytearray()
        self.held = b""
        """What may be the start of the token, which marks the end of the command's own output."""
        self.received = self.taken = 0
        self.complete = self.closed = False


class ShellProcess(Running):
    """A command, which `runner.sh` runs in a session of its own. Its processes are found by `mark`."""

    def __init__(self, executor: ProcessOwner, channel: ShellChannel, command: Command, number: int) -> None:
        self.session = self._runner = 0
        self.mark = f"{executor.mark_prefix}{number:09}"
        self._executor, self._channel, self._command, self._number = executor, channel, command, number
        self._token = secrets.token_hex(12)
        self._outputs = {stream: _OutputState() for stream in _FIFOS}
        self._pieces: deque[Output] = deque()
        self._exit: Exit | None = None
        self._start_error: SandlotError | None = None
        self._stopped_for: Literal["asked", "disk"] | None = None
        self._lost = self._finished = self._input_taken = self._read_cancelled = False
        self._draining = self._flowing = self._last_chance = self._output_cut = False
        self._drain_time, self._next_check = 0.0, _DRAIN_STEP
        self._on_exit: Callable[[], None] = lambda: None
        self._changed = asyncio.Event()
        channel.listeners[number] = self._on_line
        self._launching = background(self._launch())

    async def read(self) -> Output | Exit:
        self._read_cancelled = False
        try:
            return await self._read()
        except asyncio.CancelledError:
            self._read_cancelled = True
            raise

    async def _read(self) -> Output | Exit:
        while self._pieces or not self._finished:
            await self._until(lambda: bool(self._pieces) or self._all_complete())
            if self._pieces:
                piece = self._pop_piece()
                if piece.data:
                    return piece
                continue
            await self._drain()
        await self._raise_if_failed()
        if not self._exit and not self._channel.loss_reason:
            # Its runner was killed, so it must not run on unseen.
            await self._executor.kill_tree(self.mark, [], old_session=self.session)
        end = self._exit or Exit(status=KILLED)
        if self._executor.file_size and end.status in FILE_TOO_LARGE:
            self._stopped_for = "disk"
        return Exit(
            status=end.status, stopped_for=self._stopped_for or end.stopped_for, output_cut=self._output_cut
        )

    async def _drain(self) -> None:
        """Wait a little for others that hold its output: a `sort` that will end, or a server that won't."""

        def is_over() -> bool:
            return self._all_closed() or self._lost or self._finished or self._start_error is not None

        began = clock()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._next_check - self._drain_time):
                await self._until(lambda: bool(self._pieces) or is_over())
        self._drain_time += clock() - began
        self._flowing = self._flowing or bool(self._pieces)
        if is_over():
            self.release()
        elif not self._pieces or self._drain_time >= self._next_check:
            await self._check_leftovers()

    async def _check_leftovers(self) -> None:
        """Keep waiting for output that is sure to end. If any other is still coming, say that it was cut."""
        found = await self._request(f"_s_leftovers {self.mark} {self.session} {self._runner}")
        flowing, self._flowing = self._flowing or bool(self._pieces), False
        # A filter's last output may be on its way through the runner, even if the filter was never seen.
        on_its_way = b"busy" in found and (self._draining or not flowing)
        will_end = b"filter" in found or b"left" not in found or on_its_way
        self._next_check = self._drain_time + _DRAIN_STEP
        if self._all_closed():
            self.release()
        elif will_end and self._drain_time < _FILTER_TIME:
            self._draining, self._last_chance = self._draining or b"filter" in found, False
        elif (flowing or self._draining) and not self._last_chance:
            self._last_chance = True
        else:
            self._output_cut = self._output_cut or flowing or will_end
            self.release()

    def on_exit(self, callback: Callable[[], None]) -> None:
        self._on_exit = callback

    async def started(self) -> None:
        await self._until(lambda: bool(self.session))
        await self._raise_if_failed()

    async def kill(self) -> None:
        await self._until(lambda: bool(self.session))
        self.stop_for("asked")
        if self.session:
            await self._executor.kill_tree(
                self.mark, [] if self._exit else [self.session], old_session=self.session
            )
        if self._read_cancelled:
            self.release()

    async def write(self, data: bytes) -> None:
        await self._until(lambda: bool(self.session))
        for start in range(0, len(data) if self._command.stdin else 0, _INPUT_PIECE):
            if self._exit or self._lost or self._finished:
                return
            piece, self._input_taken = data[start : start + _INPUT_PIECE], False
            size = len(base64.b64encode(piece))
            await self._request(f'_s_fifo {self._runner} 4 "{size}$_s_newline${{_s_data#?}}"', piece)
            await self._until(lambda: self._input_taken or self._exit is not None)

    async def close_stdin(self) -> None:
        await self._until(lambda: bool(self.session))
        if self._command.stdin and not self._lost and not self._finished:
            await self._request(f'_s_fifo {self._runner} 4 "end$_s_newline"')

    async def signal(self, name: str) -> None:
        await self._until(lambda: bool(self.session))
        if self.session and not self._exit and not self._lost:
            kill, pid = f"kill -s {quoted(name.removeprefix('SIG'))}", self.session
            await self._request(f"{kill} -- -{pid} || {kill} -{pid} || {kill} {pid}")

    def stop_for(self, why: Literal["asked", "disk"]) -> None:
        """Record why it is about to be killed."""
        if self._draining and not self._finished:
            self._stopped_for, self._output_cut = self._stopped_for or why, True
        elif not (self._exit or self._lost):
            self._stopped_for = self._stopped_for or why

    def release(self) -> None:
        """Stop reading. From now on its output is dropped in the box."""
        if not self._finished:
            self._finished = True
            self._channel.listeners.pop(self._number, None)
            self._executor.running.discard(self)
            self._changed.set()
            if self._runner and not self._lost and not self._all_closed():
                background(self._request(self.discard_output_code()))

    def discard_output_code(self) -> str:
        words = {4: "end", 5: "drop", 6: "drop"}
        return "; ".join(f'_s_fifo {self._runner} {fd} "{word}$_s_newline"' for fd, word in words.items())

    def mark_lost(self) -> None:
        self._lost = True
        self._changed.set()

    async def _launch(self) -> None:
        code = script("runner") + self._executor.preamble + self._script()
        if word := inline(code):
            reply = await self._request(f"_s_launch printf %s {word}", in_child=True)
        else:
            reply = await self._request(
                "_s_launch _s_data", code.encode(errors="surrogateescape"), in_child=True
            )
        self._runner = _number(b"".join(reply.get(b"runner", ())))
        if not self._runner:
            self.mark_lost()
        self._changed.set()

    def _script(self) -> str:
        command, executor, start = self._command.command, self._executor, 'exec "$_s_setsid" --'
        if not isinstance(command, str):
            run = " ".join([start, *map(quoted, command)])
        elif len(command.encode(errors="surrogateescape")) <= _MAX_ARGUMENT:
            run = start_code(start, executor.shell, command, self._token)
        else:
            run = f"{start} {quoted(executor.shell)} -c '. /proc/self/fd/9'"
            run += f" 9<<'{self._token}'\n{command}\n{self._token}"
        cwd = self._command.cwd or executor.workdir
        exports = (
            f"export {name}={quoted(value)}" for name, value in {**executor.env, **self._command.env}.items()
        )
        return "\n".join(
            [
                f"_s_number={self._number} _s_token={self._token} _s_window={_WINDOW}",
                "_s_exec() {",
                f"_s_enter {quoted(cwd if cwd.startswith('/') else f'{executor.workdir}/{cwd}')} {self.mark}",
                f"ulimit -f {int(executor.file_size) // 512}" if executor.file_size else "",
                *exports,
                run,
                "}",
                f"_s_run {'_s_feed' if self._command.stdin else ':'}\n",
            ]
        )

    def _on_line(self, kind: bytes, text: bytes) -> None:
        stream: Stream = "stderr" if b"stderr" in (kind, text) else "stdout"
        output = self._outputs[stream]
        if kind in (b"stdout", b"stderr"):
            output.text += text
            if len(output.text) > 2 * _PIECE:
                raise ValueError("more output than it had been asked for")
            return
        if kind == b"piece":
            self._add_piece(stream, output)
        elif kind == b"closed" and not output.closed:
            if not output.complete and not self._stopped_for:
                self._pieces.append(Output("stderr", _CUT_SHORT))
                self._output_cut = True
            output.closed = output.complete = True
        elif kind == b"pid":
            self.session = _number(text)
        elif kind == b"fed":
            self._input_taken = True
        elif kind == b"cwd":
            why = os.strerror({b"EACCES": errno.EACCES, b"ENOTDIR": errno.ENOTDIR}.get(text, errno.ENOENT))
            self._start_error = cwd_error(self._command.cwd, self._executor.workdir, why)
        elif end := kind == b"exit" and re.fullmatch(rb"(\d{1,3}) (exited|killed) (\d+)", text):
            code = int(end[1]) % 256
            status = 128 - code if end[2] == b"killed" and code > 128 else code
            self._exit = Exit(status=status, stopped_for="memory" if code == 137 and end[3] != b"0" else None)
            self._on_exit()
        self._changed.set()

    def _add_piece(self, stream: Stream, output: _OutputState) -> None:
        output.received += 1
        if output.received > _WINDOW:
            raise ValueError("more output than it had been asked for")
        fresh, token = decoded(bytes(output.text)), b"\0" + self._token.encode()
        data, output.held = output.held + fresh, b""
        output.text.clear()
        if token in data:
            data, output.complete = data.replace(token, b"", 1), True
        elif len(fresh) == _PIECE and not output.complete:
            # It is written at once, so only a full read can cut it in two.
            cut = next((n for n in range(len(token) - 1, 0, -1) if data.endswith(token[:n])), 0)
            data, output.held = data[: len(data) - cut], data[len(data) - cut :]
        self._pieces.append(Output(stream, data))

    def _pop_piece(self) -> Output:
        piece = self._pieces.popleft()
        output = self._outputs[piece.stream]
        output.taken += piece.data is not _CUT_SHORT
        if output.taken == _WINDOW and not self._finished and not output.closed:
            output.taken = output.received = 0
            background(self._request(f'_s_fifo {self._runner} {_FIFOS[piece.stream]} "more$_s_newline"'))
        return piece

    def _all_complete(self) -> bool:
        """Whether all of the command's own output has arrived."""
        return all(output.complete for output in self._outputs.values())

    def _all_closed(self) -> bool:
        """Whether nothing that it started can write any more."""
        return all(output.closed for output in self._outputs.values())

    async def _until(self, ready: Callable[[], bool]) -> None:
        """Wait until `ready()`, or until nothing more will arrive."""
        await shielded(self._launching)
        while not ready() and not self._lost and not self._finished and not self._start_error:
            self._changed.clear()
            try:
                async with asyncio.timeout(_LIVENESS_INTERVAL):
                    await self._changed.wait()
            except TimeoutError:
                # Its runner may have been killed with it, and then nobody says so.
                if b"lives" not in await self._request(f"_s_alive {self._runner}"):
                    self.mark_lost()

    async def _raise_if_failed(self) -> None:
        if self._start_error:
            self.release()
            raise self._start_error
        if self._channel.loss_reason and not (self._exit and self._all_complete()):
            await self._executor.reconnected()
            # One that was stopped, or killed with the shell, has an exit to report.
            if not self._channel.was_killed and not self._stopped_for:
                raise interrupted(self._executor.id, self._channel.loss_reason, command=True)
        elif self._lost and not self.session:
            self.release()
            raise SandlotError("The box could not start the command. End some of its processes.")

    async def _request(self, code: str, data: bytes | None = None, *, in_child: bool = False) -> Reply:
        try:
            return await self._channel.request(code, data, in_child=in_child)
        except ChannelLost:
            self.mark_lost()
            return {}


def _number(text: bytes) -> int:
    return int(text) if text.isdigit() and len(text) < 10 else 0
