"""Runs the demo's agent with the deepagents integration: only its tools are in the box."""

import contextlib
from collections.abc import Iterator
from typing import Any

import anthropic
import langsmith
from deepagents import create_deep_agent
from langchain_anthropic import ChatAnthropic
from langgraph.errors import GraphRecursionError
from pydantic import SecretStr

from sandlot import Sandbox, SandlotError
from sandlot_deepagents import SandlotBackend
from sandlot_testing import ScriptedModel

from ._transcript import Transcript


def run(
    box: Sandbox, task: str, model: str, server: ScriptedModel | None, transcript: Transcript, max_steps: int
) -> str:
    with _chat(model, server) as chat:
        events = create_deep_agent(chat, backend=SandlotBackend(box)).stream(
            {"messages": [{"role": "user", "content": task}]},
            {"recursion_limit": max_steps},
            stream_mode=["messages", "updates"],
        )
        try:
            return _show(events, transcript)
        except anthropic.APIError as error:
            match error.body:
                case {"error": {"message": str(why)}}:
                    raise SandlotError(f"The model answered with an error: {why}") from error
            raise SandlotError(f"The request to the model failed: {error.message}") from error
        except GraphRecursionError as error:
            raise SandlotError(f"The agent was stopped, unfinished, after {max_steps} steps.") from error


@contextlib.contextmanager
def _chat(model: str, server: ScriptedModel | None) -> Iterator[ChatAnthropic]:
    if server is None:
        yield ChatAnthropic(model_name=model, timeout=600, stop=None)
        return
    # trust_env would bring in proxies and .netrc. LangSmith may have cached its variables earlier.
    with anthropic.DefaultHttpxClient(trust_env=False) as client, langsmith.tracing_context(enabled=False):
        key = SecretStr(server.api_key)
        yield ChatAnthropic(
            model_name=model, timeout=600, stop=None, base_url=server.url, api_key=key, http_client=client
        )


def _show(events: Iterator[Any], transcript: Transcript) -> str:
    final_answer = ""
    # Words are shown as they arrive, but a tool call only once it is whole.
    for mode, event in events:
        if mode == "messages":
            message, origin = event
            if message.type == "tool":
                transcript.result(message.text)
            elif origin["langgraph_node"] == "model":
                transcript.say(message.text)
        elif "model" in event:
            message = event["model"]["messages"][-1]
            final_answer = str(message.text)
            for call in message.tool_calls:
                transcript.call(call["name"], call["args"])
    return final_answer
