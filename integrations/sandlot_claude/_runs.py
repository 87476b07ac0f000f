"""`start` and `attach`: agents that outlive the program that started them."""

import asyncio
import builtins
import contextlib
import dataclasses
import json
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import entry_points
from typing import Any, Literal

from claude_agent_sdk import ClaudeAgentOptions, Message

from sandlot import AsyncSandbox, InvalidArgument, Sandbox, SandlotError, Unsupported, printable

from ._access import MEMORY, as_async, may_hold_key
from ._client import checked_options
from ._run_files import RETENTION, RunFiles, rebuild_error
from ._runner import Request
from ._sdk_internals import parse_message

State = Literal["running", "finished", "stopped", "failed"]

# It forks at once, so that it is nobody's child to wait for. It finds modules where its caller does.
_RUNNER = (
    "import os, sys; os.fork() and os._exit(0); sys.path[:] = sys.argv[1:]; "
    "from sandlot_claude._runner import main; main()"
)
_IDLE_TIMEOUT = 300
_POLL_INTERVAL = 0.05
_STOP_TIMEOUT = 120
_INSTEAD = {
    "hooks": "Put command hooks in options.settings, which run in the box",
    "can_use_tool": "Set permission_mode, or allowed_tools and disallowed_tools",
    "mcp_servers": "Use a stdio server, which runs in the box, or an HTTP one",
    "session_store": "Leave it out: sandlot keeps the transcript, and resume= finds it",
    "stderr": "Leave it out: if the CLI fails, the error has the end of its stderr",
}


@dataclass(frozen=True, kw_only=True)
class Run:
    """An agent that `start` has started. Any program of yours can `attach` to it by its `id`."""

    id: str
    box_id: str
    """For `Sandbox.attach`."""
    started: datetime
    _files: RunFiles = field(repr=False, compare=False)

    @classmethod
    def get(cls, run_id: str) -> "Run":
        """Return the run with that `run_id`, or raise `NotFound`."""
        files = RunFiles.find(run_id)
        return _from_record(files, files.read("run"))

    @classmethod
    def list(cls) -> builtins.list["Run"]:
        """List your runs, oldest first."""
        runs = [_from_record(files, record) for files in RunFiles.all() if (record := files.read("run"))]
        return sorted(runs, key=lambda run: run.started)

    @property
    def state(self) -> State:
        """`"running"`, or how it ended: `"finished"`, `"stopped"` or `"failed"`."""
        state: State = "running" if self._files.is_running else _end_of(self._files)["state"]
        return state

    async def stop(self) -> None:
        """End the agent and all that it started, and wait for that. Its messages and its box's files stay."""
        await _stop(self._files)


def _from_record(files: RunFiles, record: Mapping[str, Any]) -> Run:
    started = datetime.fromtimestamp(record["started"], UTC)
    return Run(id=files.id, box_id=record["box"], started=started, _files=files)


async def start(
    *,
    prompt: str,
    sandbox: Sandbox | AsyncSandbox | None = None,
    options: ClaudeAgentOptions | None = None,
    api_key: str | None = None,
    base_url: str | None = None,
) -> Run:
    """Start an agent in a box, and return while it works. It goes on if this program exits or is killed.

    Args:
        prompt: What the agent is to do.
        sandbox: A kept box. By default one with 4 GiB of memory is created. That one stops when the agent
            ends, and is removed 30 days after its last use.
        options: As for `query`, but without `hooks`, `can_use_tool`, in-process MCP servers,
            `session_store` and `stderr`, which are this program's code.
        api_key: As for `query`. It is held in memory, outside the box, until the agent ends.
        base_url: As for `query`.

    Raises:
        Unsupported: The box is not kept, or the options have something that can't outlive this program.

    Example:
        ```python
        run = await sandlot_claude.start(prompt="Fix the failing tests.", sandbox=box)
        async for message in sandlot_claude.attach(run.id):
            print(message)
        ```
    """
    if sys.platform == "win32":
        raise Unsupported("On Windows a box can't be kept, so an agent can't outlive its caller. Use WSL 2.")
    if not isinstance(prompt, str):
        raise InvalidArgument(
            f"prompt must be a string, not {type(prompt).__name__}. To stream one, use query."
        )
    options = _detachable(checked_options(options))
    async with contextlib.AsyncExitStack() as undo:
        files = RunFiles.create()
        undo.callback(files.delete)
        box_id = await (_create_box(undo, files.id) if sandbox is None else _kept(as_async(sandbox)))
        request = Request(
            folder=files.folder,
            box_id=box_id,
            owns_box=sandbox is None,
            prompt=prompt,
            options=options,
            api_key=api_key,
            base_url=base_url,
            variables={name: value for name, value in os.environ.items() if may_hold_key(name)},
        )
        await _launch(files, request)
        undo.pop_all()
    return Run.get(files.id)


async def attach(run_id: str | Run) -> AsyncGenerator[Message, None]:
    """Yield all of a run's messages so far, and then the live ones until it ends, each once.

    It works in any program of yours, in several at once, and after the run or its box has ended. Leaving the
    loop does not affect the agent.

    Args:
        run_id: The `id` of a `Run`, or the `Run`.

    Raises:
        NotFound: There is no such run.
        Exception: After the last message, whatever `query` would have raised, such as a `ResultError`.
    """
    files = RunFiles.find(run_id.id if isinstance(run_id, Run) else run_id)
    with files.messages.open("rb") as file:
        line, running = b"", True
        while running:
            # Asked first, so that what is then read is all that an ended run wrote.
            running = files.is_running
            while (line := line + file.readline()).endswith(b"\n"):
                message, line = parse_message(json.loads(line)), b""
                if message is not None:
                    yield message
                await asyncio.sleep(0)
            if running:
                await asyncio.sleep(_POLL_INTERVAL)
    if error := _end_of(files).get("error"):
        raise rebuild_error(error)


def _end_of(files: RunFiles) -> dict[str, Any]:
    message = (
        f"The run {files.id} was cut short: its runner was killed, or this machine restarted. To go on, "
        "start another with ClaudeAgentOptions(resume=...), and the session_id of its messages."
    )
    error = {"class": "SandlotError", "message": message, "attributes": {}}
    return dict(files.read("end") or {"state": "failed", "error": error})


def _detachable(options: ClaudeAgentOptions) -> ClaudeAgentOptions:
    servers = options.mcp_servers.values() if isinstance(options.mcp_servers, Mapping) else ()
    in_process = {
        "hooks": any((options.hooks or {}).values()),
        "can_use_tool": options.can_use_tool is not None,
        "mcp_servers": any(isinstance(each, Mapping) and each.get("type") == "sdk" for each in servers),
        "session_store": options.session_store is not None,
        "stderr": options.stderr is not None,
    }
    for name in filter(in_process.get, in_process):
        raise Unsupported(
            f"options.{name} has code that runs in this program, so it can't serve an agent that outlives "
            f"it. {_INSTEAD[name]}. Or use query, and keep this program running."
        )
    return dataclasses.replace(options, debug_stderr=None)


async def _kept(box: AsyncSandbox) -> str:
    record = next((each for each in await AsyncSandbox.list() if each.id == box.id), None)
    if record and not record.keep:
        raise Unsupported(
            f"The box {box.id} is not kept, so it ends with the program that created it, and the agent would "
            "too. Create it with keep=True, or use query."
        )
    return box.id


async def _create_box(undo: contextlib.AsyncExitStack, run_id: str) -> str:
    provider = os.environ.get("SANDLOT_PROVIDER", "").strip().lower()
    if any(each.load().billed for each in entry_points(group="sandlot.providers", name=provider)):
        raise Unsupported(
            f"A kept {provider} box costs money until it ends, so start does not choose its lifetime. Pass "
            "sandbox=, created with keep=True and a ttl."
        )
    async with await AsyncSandbox.create(
        memory=MEMORY,
        approximate_limits=True,
        keep=True,
        ttl=RETENTION,
        idle_timeout=_IDLE_TIMEOUT,
        labels={"claude-run": run_id},
    ) as box:
        undo.push_async_callback(box.destroy)
        await box.extend(RETENTION, sliding=True)
    return box.id


async def _launch(files: RunFiles, request: Request) -> None:
    """Start the runner, and wait until it has started the CLI."""
    try:
        pickled = pickle.dumps(request)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidArgument(
            f"The options must be plain data, to be sent to another process: {error}"
        ) from None
    command = [sys.executable, "-P", "-c", _RUNNER, *map(os.path.abspath, sys.path)]
    env = {name: value for name, value in os.environ.items() if name not in request.variables}

    def launch() -> bytes:
        with files.log.open("ab") as log:
            streams: dict[str, Any] = {"input": pickled, "stdout": subprocess.PIPE, "stderr": log}
            done = subprocess.run(command, **streams, env=env, start_new_session=True, check=False)
        return bytes(done.stdout)

    launching = asyncio.ensure_future(asyncio.to_thread(launch))
    try:
        printed = await asyncio.shield(launching)
    except BaseException:
        # A caller that gets no `Run` must not be left with an agent.
        files.stop_request.touch()
        await asyncio.wait([launching])
        await _stop(files)
        raise
    try:
        answer = json.loads(printed.splitlines()[-1])
    except (ValueError, IndexError):
        tail = printable(files.log.read_text(errors="replace").strip()[-1000:])
        raise SandlotError(f"The run's process could not be started. {tail}".strip()) from None
    for warning in answer["warnings"]:
        logging.getLogger("sandlot").warning("%s", warning)
    if answer["state"] != "running":
        await _stop(files)
        raise rebuild_error(answer["error"]) if "error" in answer else SandlotError("The run was stopped.")


async def _stop(files: RunFiles) -> None:
    if files.is_running:
        files.stop_request.touch()
    for _ in range(int(_STOP_TIMEOUT / _POLL_INTERVAL)):
        if not files.is_running:
            return
        await asyncio.sleep(_POLL_INTERVAL)
    raise SandlotError(
        f"The run {files.id} did not stop in {_STOP_TIMEOUT} s. Stop its box with `sandlot stop`."
    )
