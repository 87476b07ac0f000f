"""Real clients other than the SDK's do a task through the server. Only the model is scripted."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.mcp_servers import COMMAND
from support.offline import run_offline
from support.programs import unavailable

pytestmark = pytest.mark.slow

TASK = f"""
import asyncio, json, os, subprocess
from sandlot_testing import ScriptedModel, ToolCall

def script(prefix):
    calls = [
        ("push", {{}}),
        ("edit_file", {{"path": "a.py", "old": "6 * 6", "new": "6 * 7"}}),
        ("run", {{"command": "python a.py; hostname"}}),
        ("read_file", {{"path": "dot.gif"}}),
        ("diff", {{}}),
        ("apply", {{}}),
    ]
    return [*(ToolCall(prefix + name, arguments) for name, arguments in calls), "Done."]

def settings(*flags):
    return subprocess.check_output([*{COMMAND!r}, "config", "claude-code", *flags])

def tell(model):
    print(json.dumps(model.requests[-1].body["messages"]))

FLAGS = ["--root", "project", "--allow-write"]
"""
CLAUDE = f"""
import atexit, claude_agent_sdk

if os.environ.get("SANDLOT_MCP_TOKEN"):
    # Nothing else has a port in this network.
    FLAGS.append("--http")
    server = subprocess.Popen([*{COMMAND!r}, *FLAGS], stderr=subprocess.PIPE)
    atexit.register(server.terminate)
    assert b"serving" in server.stderr.readline()
with open("servers.json", "wb") as file:
    file.write(settings(*FLAGS))
with ScriptedModel(script("mcp__sandlot__")) as model:
    subprocess.run(
        [os.path.join(claude_agent_sdk.__path__[0], "_bundled", "claude"), "-p", "Go.", "--tools", ""]
        + ["--mcp-config", "servers.json", "--strict-mcp-config", "--allowedTools", "mcp__sandlot"],
        env=os.environ | {{
            "ANTHROPIC_BASE_URL": model.url,
            "ANTHROPIC_API_KEY": model.api_key,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_TMPDIR": os.getcwd(),
            "MCP_TIMEOUT": "120000",
        }},
        stdout=2,
        check=True,
    )
tell(model)
"""
LANGCHAIN = """
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from langchain_anthropic import ChatAnthropic

async def main():
    with ScriptedModel(script("")) as model:
        chat = ChatAnthropic(model="claude-scripted", base_url=model.url, api_key=model.api_key)
        async with MCPAdapter(json.loads(settings(*FLAGS))) as adapter:
            await create_agent(chat, await adapter.list_tools()).ainvoke({"messages": "Go."})
    tell(model)

asyncio.run(main())
"""
LANGCHAIN_ASKS = """
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from langchain_anthropic import ChatAnthropic
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

CALLS = [
    ToolCall("push", {"local": "project"}),
    ToolCall("run", {"command": "python a.py > made.txt"}),
    ToolCall("pull", {"remote": "made.txt", "local": "project"}),
]

async def main():
    with ScriptedModel([*CALLS, "Done."]) as model:
        chat = ChatAnthropic(model="claude-scripted", base_url=model.url, api_key=model.api_key)
        async with MCPAdapter(json.loads(settings())) as adapter:
            agent = create_agent(chat, await adapter.list_tools(), checkpointer=InMemorySaver())
            thread = {"configurable": {"thread_id": "1"}}
            state = await agent.ainvoke({"messages": "Go."}, thread)
            for _ in range(2):
                (question,) = state["__interrupt__"][0].value["requests"]
                yes = {question["key"]: {"action": "accept", "content": {"answer": True}}}
                state = await agent.ainvoke(Command(resume={"responses": yes}), thread)
    tell(model)

asyncio.run(main())
"""
DOT = bytes.fromhex("47494638396101000100800000000000ffffff21f90401000000002c00000000010001000002024401003b")


@pytest.fixture
def project(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a.py").write_text("print(6 * 6)\n")
    (project / "dot.gif").write_bytes(DOT)
    return project


@pytest.mark.parametrize(
    ("client", "env"),
    [(CLAUDE, {}), (CLAUDE, {"SANDLOT_MCP_TOKEN": "dummy-0123456789abcdef"}), (LANGCHAIN, {})],
    ids=["claude-stdio", "claude-http", "langchain"],
)
def test_an_agent_fixes_a_project_with_the_printed_settings(client, env, project, tmp_path):
    messages = json.loads(run_offline(TASK + client, cwd=tmp_path, home=tmp_path, env=env))
    blocks = [
        block for message in messages if isinstance(message["content"], list) for block in message["content"]
    ]
    results = [block for block in blocks if block["type"] == "tool_result"]
    assert [bool(result.get("is_error")) for result in results] == [False] * 6, results
    assert "42" in str(results[2]) and "sandlot" in str(results[2])
    assert "image" in [part["type"] for part in results[3]["content"]]
    assert "+print(6 * 7)" in str(results[4])
    assert (project / "a.py").read_text() == "print(6 * 7)\n"


def test_the_npm_inspector_does_a_task(project, tmp_path):
    inspector = os.environ.get("SANDLOT_TEST_INSPECTOR")
    if not inspector:
        unavailable("needs the npm inspector, which scripts/test installs if there is an npm")

    def inspect(*words):
        command = [inspector, "--cli", *COMMAND, "--mount", f"{project}:/project", "--method", *words]
        return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    assert {"run", "python", "fork"} <= {tool["name"] for tool in inspect("tools/list")["tools"]}
    task = "command=sed 's/6)/7)/' /project/a.py > a.py; python a.py"
    result = inspect("tools/call", "--tool-name", "run", "--tool-arg", task, "timeout=60")
    assert (result["content"][0]["text"], result["structuredContent"]["exit_code"]) == ("42", 0)


def test_the_typescript_sdk_gets_the_output_of_a_command_that_outlasts_its_timeout(serve):
    if not (folder := os.environ.get("SANDLOT_TEST_TYPESCRIPT")):
        unavailable("needs the TypeScript SDK, which scripts/test installs if there is an npm")
    fetch = f"curl -fsS -o /dev/null http://host.docker.internal:{serve().port}/"
    program = Path(__file__).with_name("typescript_clients.cjs")
    done = subprocess.run(
        ["node", program, f"echo start; sleep 50; {fetch} && echo allowed; sleep 20; echo end", *COMMAND],
        env={**os.environ, "NODE_PATH": f"{folder}/node_modules"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    by_handle, as_task = ["start\n", "allowed\nend\n"], ["start\nallowed\nend\n"]
    assert json.loads(done.stdout) == [by_handle, by_handle, as_task, as_task]


def test_langchain_answers_by_making_the_call_again_and_is_sent_no_link(project, tmp_path):
    told = json.loads(run_offline(TASK + LANGCHAIN_ASKS, cwd=tmp_path, home=tmp_path))
    assert (project / "made.txt").read_text() == "36\n"
    assert '"url"' not in json.dumps(told) and 'is_error": true' not in json.dumps(told)
