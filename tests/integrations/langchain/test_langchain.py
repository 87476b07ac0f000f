"""The LangChain tools: langchain-tests' standard suites, and a real agent."""

import asyncio
import base64

import pytest
from langchain.agents import create_agent
from langchain_tests.integration_tests import ToolsIntegrationTests
from langchain_tests.unit_tests import ToolsUnitTests

import sandlot_langchain
from sandlot import InvalidArgument, Sandbox, SandboxGone
from sandlot.tools import TOOLS
from sandlot_testing import Reply, ScriptedModel, ToolCall
from sandlot_testing.conformance._base import Sleep, eventually
from support.chat import TASK, chat
from support.pictures import GIF

pytestmark = pytest.mark.slow
EXAMPLES = {
    "run": {"command": "echo hello"},
    "python": {"code": "1 + 1"},
    "read_file": {"path": "a.txt"},
    "write_file": {"path": "b.txt", "content": "b"},
    "edit_file": {"path": "a.txt", "old": "a", "new": "a."},
    "list_files": {},
    "search": {"pattern": "a"},
}


def by_name(box):
    return {tool.name: tool for tool in sandlot_langchain.tools(box)}


@pytest.fixture(scope="module")
def shared_tools():
    with Sandbox.create("bubblewrap") as box:
        box.files.write("a.txt", "a")
        yield by_name(box)


class EachTool:
    @pytest.fixture(autouse=True, params=[tool.name for tool in TOOLS])
    def _choose(self, request, shared_tools):
        self.chosen = shared_tools[request.param]

    @property
    def tool_constructor(self):
        return self.chosen

    @property
    def tool_invoke_params_example(self):
        return EXAMPLES[self.chosen.name]


class TestUnit(EachTool, ToolsUnitTests):
    pass


class TestIntegration(EachTool, ToolsIntegrationTests):
    def test_the_example_succeeds(self, tool):
        call = {"type": "tool_call", "id": "1", "name": tool.name, "args": self.tool_invoke_params_example}
        assert tool.invoke(call).status == "success"


@pytest.mark.parametrize("sync", [True, False])
def test_an_agent_finishes_a_task(box, sync):
    box.files.write("a.gif", GIF)
    script = [
        ToolCall("write_file", {"path": "a.py", "content": "print(6 * x)"}),
        Reply(tool_calls=[ToolCall("run", {"command": "python a.py"}), ToolCall("run", {"self": "true"})]),
        ToolCall("edit_file", {"path": "a.py", "old": "x", "new": "7"}),
        Reply(
            tool_calls=[ToolCall("run", {"command": "python a.py"}), ToolCall("read_file", {"path": "a.gif"})]
        ),
        lambda request: f"It is {request.tool_results[0]}.",
    ]
    with ScriptedModel(script) as model:
        # Each kind of box is given to the other kind of agent.
        agent = create_agent(chat(model.url), sandlot_langchain.tools(box.aio if sync else box))
        messages = (agent.invoke(TASK) if sync else asyncio.run(agent.ainvoke(TASK)))["messages"]
    assert messages[-1].text == "It is 42."
    failures = [message.text for message in messages if getattr(message, "status", None) == "error"]
    assert ["NameError" in failures[0], "command: Field required" in failures[1], len(failures)] == [
        True,
        True,
        2,
    ]
    offered = {tool["name"]: tool["input_schema"] for tool in model.requests[0].body["tools"]}
    assert offered == {tool.name: tool.input_schema for tool in TOOLS}
    image = model.requests[-1].body["messages"][-1]["content"][1]["content"][1]
    assert image["source"] == {
        "type": "base64",
        "media_type": "image/gif",
        "data": base64.b64encode(GIF).decode(),
    }


def test_called_by_hand(box):
    run = by_name(box)["run"]
    assert run.invoke("echo a") == run.invoke({"command": "echo a"}) == "a"
    assert run.model_copy(update={"name": "shell"}).invoke("exit 3") == "[Exit code 3.]"
    box.destroy()
    with pytest.raises(SandboxGone):
        run.invoke("true")
    with pytest.raises(InvalidArgument, match="sandbox must be"):
        sandlot_langchain.tools(box.id)


async def test_a_cancellation_ends_the_command(box):
    slow = Sleep()
    call = asyncio.create_task(by_name(box)["run"].ainvoke(str(slow)))
    assert await asyncio.to_thread(eventually, lambda: slow.count(box))
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert slow.count(box) == 0
