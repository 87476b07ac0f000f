"""Starts Claude's CLI in a box."""

import dataclasses
import posixpath
from contextlib import AsyncExitStack
from typing import Any, cast

import claude_agent_sdk
from claude_agent_sdk import ClaudeAgentOptions, HookMatcher

from sandlot import AsyncProcess, AsyncSandbox, InvalidArgument, InvalidCwd, Unsupported

from . import _bootstrap
from ._access import as_async, create_default_box, model_access, require_memory, split_settings
from ._sdk_internals import command_line
from ._transcripts import Transcripts
from ._transport import BoxTransport


async def start(
    stack: AsyncExitStack, sandbox: object, options: object, api_key: str | None, base_url: str | None
) -> tuple[ClaudeAgentOptions, BoxTransport]:
    """Start the CLI, and return the options and transport for the host's SDK. Closing `stack` cleans up."""
    given = _checked(options)
    settings, from_settings = split_settings(given.settings)
    access = model_access(given.env | from_settings, api_key, base_url)
    if sandbox is None:
        sandbox = await stack.enter_async_context(await create_default_box())
    box = as_async(sandbox)
    require_memory(box)
    home, cwd = await _home_and_cwd(box, given)
    cli = str(given.cli_path or await _bootstrap.provide_cli(box, home))
    if not await _bootstrap.write_settings(box):
        settings = settings or _bootstrap.SETTINGS
    granted = await stack.enter_async_context(box.grant(secrets=access.secrets))
    env = access.env(granted)
    env["CLAUDE_CONFIG_DIR"] = posixpath.join(cwd, env.get("CLAUDE_CONFIG_DIR") or f"{home}/.claude")

    transcripts = Transcripts(box, env["CLAUDE_CONFIG_DIR"], cwd)
    box_options = await transcripts.restore(
        dataclasses.replace(given, cwd=cwd, env=env, settings=settings, sandbox=None)
    )
    command = [
        access.scrub(word, granted) for word in command_line(box_options, cli, bundled=given.cli_path is None)
    ]
    if box_options.session_store is None:
        command.append("--session-mirror")
    process = await box.spawn(command, cwd=cwd, env=_sdk_variables(box_options) | env, max_output=1 << 16)
    await stack.enter_async_context(process)
    transport = BoxTransport(
        process,
        transcripts,
        user_has_store=box_options.session_store is not None,
        max_message_size=box_options.max_buffer_size,
        on_stderr=box_options.stderr,
    )
    return _with_refusal_hooks(box_options, process), transport


def _checked(options: object) -> ClaudeAgentOptions:
    if options is None:
        return ClaudeAgentOptions()
    if not isinstance(options, ClaudeAgentOptions):
        raise InvalidArgument(f"options must be a ClaudeAgentOptions, not {type(options).__name__}.")
    if options.user is not None:
        raise Unsupported("options.user can't be used: a box has one user. Leave it out.")
    if options.sandbox and options.sandbox.get("enabled"):
        raise Unsupported(
            "options.sandbox can't be used: the CLI's own sandbox won't start inside a box. Leave it out, "
            "and give the box the network and mounts that you want."
        )
    return options


async def _home_and_cwd(box: AsyncSandbox, options: ClaudeAgentOptions) -> tuple[str, str]:
    """Return the home folder and the working folder, with symlinks resolved, as the CLI will see them."""
    try:
        result = await box.run('printf "%s\\0" "$HOME" "$(pwd -P)"', cwd=options.cwd or None, timeout=60)
    except InvalidCwd as error:
        raise InvalidCwd(f"options.{error} Paths in the options are the box's, not the host's.") from None
    home, _, cwd = result.check().stdout.removesuffix("\0").partition("\0")
    return options.env.get("HOME") or home or "/tmp", cwd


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


def _with_refusal_hooks(options: ClaudeAgentOptions, process: AsyncProcess) -> ClaudeAgentOptions:
    """Add hooks that tell the agent why the proxy refused a request. curl and git show only the 403."""
    reported: set[str] = set()

    async def report_refusals(event: Any, *_: object) -> Any:
        fresh = [refusal for refusal in process.refusals if refusal not in reported]
        reported.update(fresh)
        context = {"hookEventName": event["hook_event_name"], "additionalContext": "\n".join(fresh)}
        return {"hookSpecificOutput": context} if fresh else {}

    hooks = dict(options.hooks or {})
    for name in cast(Any, ("PostToolUse", "PostToolUseFailure")):
        hooks[name] = [*hooks.get(name, ()), HookMatcher(matcher="Bash|WebFetch", hooks=[report_refusals])]
    return dataclasses.replace(options, hooks=hooks)
