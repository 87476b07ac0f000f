"""A detached process that is the SDK's host for one run: it does what `query` does, and saves the messages.

`start` sends it a `Request` on stdin, so that no key is in a file or in its arguments. It answers on stdout
with one line of JSON, once the CLI has started or has failed to.
"""

import asyncio
import contextlib
import json
import logging.handlers
import os
import pickle
import signal
import sys
import time
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from claude_agent_sdk import ClaudeAgentOptions

from sandlot import AsyncSandbox, SandlotError, TooLarge

from ._client import converse, start_cli
from ._run_files import RunFiles, describe_error
from ._sdk_internals import leave_messages_unparsed

MAX_BYTES = 1 << 30
_STOP_INTERVAL = 0.2


@dataclass(frozen=True, kw_only=True)
class Request:
    """The checked arguments of `start`."""

    folder: Path
    box_id: str
    owns_box: bool
    prompt: str
    options: ClaudeAgentOptions = field(repr=False)
    api_key: str | None = field(repr=False)
    base_url: str | None
    variables: dict[str, str] = field(repr=False)
    """Those of the caller that may hold a key. /proc would show them if the runner started with them."""


class _Runner:
    def __init__(self, request: Request, messages: BinaryIO) -> None:
        self._request = request
        self._files = RunFiles(request.folder)
        self._messages = messages
        self._warnings = logging.handlers.BufferingHandler(100)
        self._warnings.setLevel(logging.WARNING)
        self._answered = False

    async def run(self) -> None:
        logging.getLogger("sandlot").addHandler(self._warnings)
        working = asyncio.create_task(self._work())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._files.stop_request.touch)
        # If the folder has been deleted, nobody could stop the run later.
        while not (working.done() or self._files.stop_request.exists() or not self._files.folder.exists()):
            await asyncio.wait([working], timeout=_STOP_INTERVAL)
        working.cancel()
        end: dict[str, Any] = {"state": "finished"}
        try:
            await working
        except asyncio.CancelledError:
            end = {"state": "stopped"}
        except Exception as error:
            end = {"state": "failed", "error": describe_error(error)}
        self._answer(end)
        self._files.write("end", end)

    async def _work(self) -> None:
        request, size = self._request, 0
        async with AsyncExitStack() as stack:
            box = await stack.enter_async_context(await AsyncSandbox.attach(request.box_id))
            if request.owns_box:
                stack.push_async_callback(_stop_unless_used, box)
            options, transport = await start_cli(
                stack, box, request.options, request.api_key, request.base_url
            )
            self._files.write("run", {"box": box.id, "started": time.time(), "pid": os.getpid()})
            self._answer({"state": "running"})
            async with aclosing(converse(request.prompt, options, transport)) as messages:
                async for message in messages:
                    line = json.dumps(message, separators=(",", ":")).encode() + b"\n"
                    size += len(line)
                    if size > MAX_BYTES:
                        raise TooLarge("This run's messages are over 1 GiB. Resume its session in a new run.")
                    self._messages.write(line)
                    self._messages.flush()

    def _answer(self, answer: dict[str, Any]) -> None:
        """Answer the caller, if that is still due, and let go of its pipes and its working folder."""
        if self._answered:
            return
        self._answered = True
        logging.getLogger("sandlot").removeHandler(self._warnings)
        warnings = [record.getMessage() for record in self._warnings.buffer]
        # The run goes on if the caller has died.
        with contextlib.suppress(BrokenPipeError), open(1, "w", closefd=False) as caller:
            print(json.dumps(answer | {"warnings": warnings}), file=caller)
        os.dup2(2, 1)
        os.chdir("/")


async def _stop_unless_used(box: AsyncSandbox) -> None:
    # If it is in use, its idle timeout stops it later.
    with contextlib.suppress(SandlotError):
        await box.stop(if_unused=True)


def main() -> None:
    request: Request = pickle.load(sys.stdin.buffer)
    os.environ.update(request.variables, SANDLOT_HOME=str(request.folder.parent.parent))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    leave_messages_unparsed()
    with RunFiles(request.folder).open_as_runner() as messages:
        asyncio.run(_Runner(request, messages).run())
