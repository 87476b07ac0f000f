"""`query` and `SandboxClient`: the SDK's own API on the host, over a CLI that runs in a box."""

import dataclasses
import os
import posixpath
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import AsyncExitStack, aclosing
from typing import Any, cast

import claude_agent_sdk
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, HookMatcher, Message

from sandlot import (
    AsyncProcess,
    AsyncSandbox,
    Conflict,
    InvalidArgument,
    InvalidCwd,
    Sandbox,
    Unsupported,
    internal,
)
from sandlot.tools import hint_for

from . import _bootstrap, _options_check
from ._access import model_access, open_box, split_settings
from ._sdk_internals import InternalClient, command_line
from ._transcripts import Transcripts
from ._transport import BoxTransport

Prompt = str | AsyncIterable[dict[str, Any]]


async def query(
    *,
    prompt: Prompt,
    sandbox: Sandbox | AsyncSandbox | None = None,
    options: ClaudeAgentOptions | None = None,
    api_key: str | None = None,
    base_url: str | None = None,
) -> AsyncGenerator[Message, None]:
    """Run an agent in a box, and yield the SDK's messages as they happen. Use it like the SDK's `query`.

    Args:
        prompt: A string, or an async iterable of user messages.
        sandbox: The box to run in. By default one with 4 GiB of memory is created, and destroyed afterwards.
        options: The SDK's options. Paths and stdio MCP servers are in the box. Hooks, `can_use_tool` and
            in-process MCP servers run on the host, with arguments that the box controls.
        api_key: By default from `options.env`, or else the environment. The box gets only a placeholder.
        base_url: The API's or a gateway's URL. By default `ANTHROPIC_BASE_URL`, or else Anthropic's.

    Raises:
        Unsupported: There is no key, or the box or the options don't allow the CLI to run.
        InvalidArgument: A file that the CLI needs is on the host, and not in the box.
        Unavailable: The box has less than 256 MiB of memory.

    Example:
        ```python
        async for message in sandlot_claude.query(prompt="Print the first 50 primes."):
            print(message)
        ```
    """
    async with AsyncExitStack() as stack:
        options, transport = await start_cli(stack, sandbox, options, api_key, base_url)
        async with aclosing(converse(prompt, options, transport)) as messages:
            async for message in messages:
                yield message


def converse(
    prompt: Prompt, options: ClaudeAgentOptions, transport: BoxTransport
) -> AsyncGenerator[Message, None]:
    # The SDK's `query` is only a loop over this, and doesn't close it when it is closed itself.
    return cast(AsyncGenerator[Message, None], InternalClient().process_query(prompt, options, transport))


class SandboxClient(ClaudeSDKClient):
    """A `ClaudeSDKClient`, for conversations of several turns, whose agent runs in a box.

    The arguments and errors are those of `query`.
    """

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox | None,
        options: ClaudeAgentOptions | None = None,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
    ) -> None:
        super().__init__(options)
        self._sandbox = sandbox
        self._api_key = api_key
        self._base_url = base_url
        self._cleanup: AsyncExitStack | None = None

    async def connect(self, prompt: Prompt | None = None) -> None:
        """Start the agent in the box, and send `prompt` if there is one."""
        if self._cleanup is not None:
            raise Conflict("This client is connected already. Call disconnect() first.")
        self._cleanup = stack = AsyncExitStack()
        stack.callback(setattr, self, "options", self.options)
        try:
            starting = start_cli(stack, self._sandbox, self.options, self._api_key, self._base_url)
            self.options, self._custom_transport = await starting
            await super().connect(prompt)
        except BaseException:
            await self.disconnect()
            raise

    async def disconnect(self) -> None:
        """End the agent and all that it started. Destroy the box too, if this client created it."""
        cleanup, self._cleanup = self._cleanup, None
        async with cleanup or AsyncExitStack():
            await super().disconnect()

    async def __aenter__(self) -> "SandboxClient":
        await self.connect()
        return self


async def start_cli(
    stack: AsyncExitStack, sandbox: object, options: object, api_key: str | None, base_url: str | None
) -> tuple[ClaudeAgentOptions, BoxTransport]:
    """Start the CLI, and return the options and transport for the host's SDK. Closing `stack` cleans up."""
    given = checked_options(options)
    settings, from_settings = split_settings(given.settings)
    models = [str((given.model, given.fallback_model, given.settings, given.agents, given.extra_args))]
    access = model_access(given.env | from_settings, api_key, base_url, models=models)
    box = await open_box(stack, sandbox)
    home, cwd, path = await _surroundings(box, given)
    await _options_check.check(box, given, home=home, cwd=cwd, path=path)
    cli = str(given.cli_path or await _bootstrap.provide_cli(box, home))
    if not await _bootstrap.write_settings(box):
        settings = settings or _bootstrap.SETTINGS
    granted = await stack.enter_async_context(box.grant(secrets=access.secrets))
    env = access.env(granted)
    env["CLAUDE_CONFIG_DIR"] = posixpath.join(cwd, env.get("CLAUDE_CONFIG_DIR") or f"{home}/.claude")

    transcripts = Transcripts(box, env["CLAUDE_CONFIG_DIR"], cwd)
    with internal("restore Claude's conversation"):
        box_options = await transcripts.restore(
            dataclasses.replace(given, cwd=cwd, env=env, settings=settings, sandbox=None)
        )
    command = [
        access.scrub(word, granted) for word in command_line(box_options, cli, bundled=given.cli_path is None)
    ]
    if box_options.session_store is None:
        command.append("--session-mirror")
    with internal("run Claude's CLI"):
        env = _sdk_variables(box_options) | env
        process = await box.spawn(command, cwd=cwd, env=env, max_output=1 << 16, keep=False)
    await stack.enter_async_context(process)
    return _with_note_hooks(box_options, box, process), BoxTransport(process, transcripts, box_options)


def checked_options(options: object) -> ClaudeAgentOptions:
    if options is None:
        return ClaudeAgentOptions()
    if not isinstance(options, ClaudeAgentOptions):
        raise InvalidArgument(f"options must be a ClaudeAgentOptions, not {type(options).__name__}.")
    if options.user is not None:
        raise Unsupported(
            "options.user can't be used: it names a user of the host. Create the box with user=."
        )
    if options.sandbox and options.sandbox.get("enabled"):
        raise Unsupported(
            "options.sandbox can't be used: the CLI's own sandbox won't start inside a box. Leave it out, "
            "and give the box the network and mounts that you want."
        )
    return options


async def _surroundings(box: AsyncSandbox, options: ClaudeAgentOptions) -> tuple[str, str, str]:
    """Return the home folder, the working folder without symlinks, and `PATH`, as the CLI will see them."""
    script, cwd = 'printf "%s\\0" "$HOME" "$(pwd -P)" "$PATH"', options.cwd or None
    try:
        with internal("find Claude's folders"):
            result = await box.run(script, cwd=cwd, timeout=60)
    except InvalidCwd as error:
        on_host = cwd is not None and os.path.isdir(os.path.expanduser(cwd))  # noqa: ASYNC240
        advice = f" The host has that folder. {_options_check.COPY_IT}" if on_host else ""
        raise InvalidCwd(
            f"options.{error} Paths in the options are the box's, not the host's.{advice}"
        ) from None
    home, folder, path, *_ = [*result.check().stdout.split("\0"), "", ""]
    return (
        options.env.get("HOME") or home or "/tmp",
        folder,
        options.env.get("PATH", "$PATH").replace("$PATH", path),
    )


def _sdk_variables(options: ClaudeAgentOptions) -> dict[str, str]:
    """Return the variables that the SDK's own transport would set."""
    variables = {
        "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
        "CLAUDE_AGENT_SDK_VERSION": claude_agent_sdk.__version__,
        "CLAUDE_CODE_SDK_READS_SESSION_STATE": "1",
        "CLAUDE_AGENT_SDK_CLIENT_APP": options.client_app,
        "CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING": "true" if options.enable_file_checkpointing else None,
    }
    return {name: value for name, value in variables.items() if value is not None}


def _with_note_hooks(
    options: ClaudeAgentOptions, box: AsyncSandbox, process: AsyncProcess
) -> ClaudeAgentOptions:
    """Add hooks that tell the agent what the network policy refused, and what can't work in a box."""
    reported: set[str] = set()

    async def add_notes(event: Any, *_: object) -> Any:
        fresh = [refusal for refusal in process.refusals if refusal not in reported]
        reported.update(fresh)
        failed, refused = "error" in event, bool(fresh)
        if hint := hint_for(_shell_output(event), box.info, failed=failed, refused=refused):
            fresh.append(hint)
        context = {"hookEventName": event["hook_event_name"], "additionalContext": "\n".join(fresh)}
        return {"hookSpecificOutput": context} if fresh else {}

    hooks = dict(options.hooks or {})
    for name in cast(Any, ("PostToolUse", "PostToolUseFailure")):
        hooks[name] = [*hooks.get(name, ()), HookMatcher(matcher="Bash|WebFetch", hooks=[add_notes])]
    return dataclasses.replace(options, hooks=hooks)


def _shell_output(event: dict[str, Any]) -> str:
    """Return what the command of a hook's event printed. The CLI reports a failure's output as its error."""
    response = event.get("tool_response")
    streams = response if isinstance(response, dict) else {}
    parts = event.get("error"), streams.get("stdout"), streams.get("stderr")
    return "\n".join(part for part in parts if isinstance(part, str))
