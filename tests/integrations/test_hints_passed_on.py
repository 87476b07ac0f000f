"""Every way of using a box passes a hint on to its model or its user."""

import json

import pytest
from anthropic import Anthropic
from claude_agent_sdk import ClaudeAgentOptions

import sandlot_anthropic
import sandlot_claude
import sandlot_langchain
from sandlot_deepagents import SandlotBackend
from sandlot_testing import ScriptedModel, ToolCall
from support import command_line
from support.mcp_servers import in_process

pytestmark = pytest.mark.slow
FAILS = "systemctl start postgresql"
HIDES_ITS_FAILURE = f"{FAILS} 2>&1 | tail"
HINT = "A box has no systemd"


def test_deepagents_and_langchain(box):
    assert HINT in SandlotBackend(box).execute(FAILS).output
    tools = {tool.name: tool for tool in sandlot_langchain.tools(box)}
    assert HINT in tools["run"].invoke(FAILS)
    assert HINT in tools["python"].invoke(f"import os; os.system({FAILS!r})")


async def test_mcp():
    async with in_process() as mcp:
        assert HINT in await mcp.error("run", command=FAILS)
        assert HINT in await mcp.text("start_process", command=FAILS, wait=60)


@pytest.mark.parametrize("command", [FAILS, HIDES_ITS_FAILURE])
def test_the_anthropic_sdks_persistent_shell(box, command):
    script = [ToolCall("bash", {"command": f"export LONG=$(seq 5000); {command}"}), "Done."]
    task = {"model": "any", "max_tokens": 1000, "messages": [{"role": "user", "content": "Go."}]}
    with ScriptedModel(script) as model, Anthropic(base_url=model.url, api_key=model.api_key) as client:
        client.beta.messages.tool_runner(**task, tools=sandlot_anthropic.tools(box)).until_done()
    assert HINT in json.dumps(model.requests[-1].body)


async def test_claude_in_the_box(box):
    script = [*(ToolCall("Bash", {"command": command}) for command in (FAILS, HIDES_ITS_FAILURE)), "Done."]
    options = ClaudeAgentOptions(permission_mode="bypassPermissions")
    with ScriptedModel(script) as model:
        access = {"api_key": model.api_key, "base_url": model.url}
        async for _ in sandlot_claude.query(prompt="Go.", sandbox=box, options=options, **access):
            pass
    assert [json.dumps(request.body).count(HINT) for request in model.requests] == [0, 1, 2]


def test_the_command_line():
    done = command_line.sandlot("run", FAILS)
    assert (done.stdout, HINT in done.stderr.decode()) == (b"", True)
