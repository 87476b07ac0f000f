"""The SDK's transport, to a CLI that runs in a box."""

import contextlib
import json
import logging
from collections.abc import AsyncIterator
from typing import Any

from claude_agent_sdk import (
    ClaudeAgentOptions,
    CLIConnectionError,
    CLIJSONDecodeError,
    ProcessError,
    Transport,
)

from sandlot import AsyncProcess, Result, SandboxGone, printable

from ._access import MEMORY
from ._transcripts import Transcripts

# The SDK's own 1 MiB ends a run at the first large tool result.
MAX_MESSAGE_SIZE = 64 << 20
_EXIT_TIMEOUT = 2.0
_MAX_STDERR_LINE = 1 << 16
_log = logging.getLogger("sandlot")


class BoxTransport(Transport):
    """Carries the SDK's messages to and from a running CLI. Closing it ends the CLI and its children."""

    def __init__(self, process: AsyncProcess, transcripts: Transcripts, options: ClaudeAgentOptions) -> None:
        self._process = process
        self._transcripts = transcripts
        self._options = options
        self._max_message_size = options.max_buffer_size or MAX_MESSAGE_SIZE
        self._open = True
        self._mid_turn = False
        self._line = bytearray()
        self._stderr_line = ""

    async def connect(self) -> None:
        pass

    def is_ready(self) -> bool:
        return self._open

    async def write(self, data: str) -> None:
        if not self._open:
            raise CLIConnectionError("The CLI's input has been closed.")
        try:
            await self._process.write(data)
        except BrokenPipeError:
            raise _failure(await self._process.wait()) from None

    async def end_input(self) -> None:
        self._open = False
        await self._process.close_stdin()

    async def read_messages(self) -> AsyncIterator[dict[str, Any]]:
        async for chunk in self._process:
            if chunk.stream == "stderr":
                self._forward_stderr(chunk.text)
                continue
            for message in self._messages(chunk.data):
                yield message
        self._forward_stderr("\n")
        result = await self._process.wait()
        # A tool's process may have been killed for memory, and the agent have carried on.
        if result.exit_code != 0:
            raise _failure(result)

    async def close(self) -> None:
        with contextlib.suppress(SandboxGone):
            try:
                if self._process.result is None and not self._mid_turn:
                    # An idle CLI exits at the end of its input, and reports its last lines first.
                    await self.end_input()
                    await self._process.wait(_EXIT_TIMEOUT)
                    async for chunk in self._process:
                        self._messages(chunk.data if chunk.stream == "stdout" else b"")
            finally:
                self._open = False
                await self._process.kill()

    def _messages(self, data: bytes) -> list[dict[str, Any]]:
        *lines, rest = data.split(b"\n")
        messages = []
        for line in lines:
            whole, self._line = self._line + line, bytearray()
            if whole.lstrip().startswith(b"{") and (message := self._filter(self._parse(whole))):
                messages.append(message)
        self._line += rest
        self._check_size(self._line)
        return messages

    def _parse(self, line: bytearray) -> dict[str, Any]:
        self._check_size(line)
        try:
            return dict(json.loads(line.decode(errors="replace")))
        except (ValueError, RecursionError) as error:
            raise CLIJSONDecodeError(printable(line[:200].decode(errors="replace")), error) from None

    def _check_size(self, line: bytearray) -> None:
        if len(line) > self._max_message_size:
            why = f"A message is over {self._max_message_size} bytes. Raise max_buffer_size."
            raise CLIJSONDecodeError(why, ValueError(why))

    def _filter(self, message: dict[str, Any]) -> dict[str, Any] | None:
        """Return the message if it is for the SDK. Transcript reports are stored instead."""
        kind = message.get("type")
        if kind == "transcript_mirror":
            if self._options.session_store is not None:
                return message if self._transcripts.is_for_this_project(message) else None
            self._transcripts.append(message)
            return None
        if kind == "result" or (kind, message.get("subtype")) == ("system", "init"):
            self._mid_turn = kind != "result"
        return message

    def _forward_stderr(self, text: str) -> None:
        *lines, self._stderr_line = (self._stderr_line + text).split("\n")
        self._stderr_line = self._stderr_line[:_MAX_STDERR_LINE]
        for line in filter(str.strip, lines):
            try:
                if self._options.stderr:
                    self._options.stderr(line.rstrip())
                else:
                    _log.info("Claude's CLI says: %s", printable(line))
            except Exception:
                # As in the SDK: a logging callback doesn't end the run.
                _log.debug("The stderr callback raised.", exc_info=True)


def _failure(result: Result) -> ProcessError:
    why = [result.explanation or "Claude's CLI ended in the box.", *result.refusals]
    if result.reason == "memory":
        why.append(f'Claude\'s CLI does well with Sandbox.create(memory="{MEMORY}").')
    return ProcessError(" ".join(why), result.exit_code, printable(result.stderr[-2000:]))
