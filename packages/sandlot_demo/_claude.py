"""Runs the demo's agent with the Claude integration: the whole agent is in the box."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import claude_agent_sdk as sdk

import sandlot_claude
from sandlot import Sandbox, SandlotError
from sandlot_testing import ScriptedModel

from ._transcript import Transcript


def run(
    box: Sandbox, task: str, model: str, server: ScriptedModel | None, transcript: Transcript, max_steps: int
) -> str:
    # There is nobody to ask for permission, and the box is what holds the agent in.
    options = sdk.ClaudeAgentOptions(
        model=model, max_turns=max_steps, permission_mode="bypassPermissions", include_partial_messages=True
    )
    key, url = (server.api_key, server.url) if server else (None, None)
    messages = sandlot_claude.query(prompt=task, sandbox=box, options=options, api_key=key, base_url=url)
    try:
        return asyncio.run(_show(messages, transcript))
    except sdk.ClaudeSDKError as error:
        raise SandlotError(" ".join(str(error).split())) from error


async def _show(messages: AsyncGenerator[sdk.Message, None], transcript: Transcript) -> str:
    final_answer = ""
    async with aclosing(messages):
        async for message in messages:
            match message:
                case sdk.StreamEvent(event={"delta": {"type": "text_delta", "text": str(words)}}):
                    transcript.say(words)
                case sdk.AssistantMessage(content=[*blocks]) | sdk.UserMessage(content=[*blocks]):
                    for block in blocks:
                        _show_block(block, transcript)
                case sdk.ResultMessage(is_error=True):
                    why = message.result or " ".join(message.errors or [message.subtype])
                    raise SandlotError(f"The agent stopped, unfinished. {why}")
                case sdk.ResultMessage():
                    final_answer = message.result or ""
    return final_answer


def _show_block(block: object, transcript: Transcript) -> None:
    match block:
        case sdk.ToolUseBlock():
            transcript.call(block.name, block.input)
        case sdk.ToolResultBlock(content=list(parts)):
            transcript.result("\n".join(str(part.get("text", "")) for part in parts))
        case sdk.ToolResultBlock(content=text):
            transcript.result(str(text or ""))
