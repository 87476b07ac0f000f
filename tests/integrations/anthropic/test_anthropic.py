"""Claude's bash and editor tools under the anthropic SDK's own tool runner."""

import base64

import pytest
from anthropic import Anthropic, AsyncAnthropic, NotFoundError

import sandlot_anthropic
from sandlot import AsyncSandbox
from sandlot_testing import Reply, ScriptedModel, ToolCall
from support.pictures import GIF

pytestmark = pytest.mark.slow
TASK = {
    "model": "any",
    "max_tokens": 1000,
    "max_iterations": 9,
    "messages": [{"role": "user", "content": "Go."}],
}


def bash(command):
    return ToolCall("bash", {"command": command})


def editor(command, path, **more):
    return ToolCall("str_replace_based_edit_tool", {"command": command, "path": path, **more})


SCRIPT = [
    editor("create", "/workspace/app/a.py", file_text="print(n)\n"),
    bash("cd app; export N=21; python a.py"),
    Reply(
        tool_calls=[
            editor("insert", "app/a.py", insert_line=0, insert_text="import os\nn = int(os.environ['N'])"),
            editor("str_replace", "app/a.py", old_str="(n)", new_str="(2 * n)"),
            bash("python a.py"),
        ]
    ),
    Reply(tool_calls=[ToolCall("bash", {"restart": True}), bash("echo $PWD$N"), editor("view", "a.gif")]),
    "Done.",
]


def check(model):
    assert model.requests[0].body["tools"] == [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
    ]
    _, (failed,), fixed, last = (request.body["messages"][-1]["content"] for request in model.requests[1:])
    assert failed["is_error"]
    assert "NameError" in failed["content"]
    assert not any(result.get("is_error") for result in fixed + last)
    assert (fixed[2]["content"], last[1]["content"]) == ("42", "/workspace")
    source = {"type": "base64", "media_type": "image/gif", "data": base64.b64encode(GIF).decode()}
    assert last[2]["content"][1] == {"type": "image", "source": source}


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"thread": False}])
def test_the_sync_runner(box, more):
    box.files.write("a.gif", GIF)
    with ScriptedModel(SCRIPT) as model, Anthropic(base_url=model.url, api_key=model.api_key) as client:
        tools = sandlot_anthropic.tools(box.aio if more else box)
        runner = client.beta.messages.tool_runner(**TASK, tools=tools, **more)
        assert runner.until_done().content[0].text == "Done."
    check(model)


async def test_the_async_runner():
    with ScriptedModel(SCRIPT) as model:
        async with (
            await AsyncSandbox.create("bubblewrap") as box,
            AsyncAnthropic(base_url=model.url, api_key=model.api_key) as client,
        ):
            await box.files.write("a.gif", GIF)
            runner = client.beta.messages.tool_runner(**TASK, tools=sandlot_anthropic.async_tools(box))
            assert (await runner.until_done()).content[0].text == "Done."
    check(model)


def test_a_timeout_and_a_dead_box_reach_the_model(box):
    def destroy(_):
        box.destroy()
        return bash("true")

    with (
        ScriptedModel([bash("sleep 50"), destroy, "Done."]) as model,
        Anthropic(base_url=model.url, api_key=model.api_key) as client,
    ):
        client.beta.messages.tool_runner(**TASK, tools=sandlot_anthropic.tools(box, timeout=0.2)).until_done()
    assert "timed out after 0.2 s" in model.requests[1].tool_results[0]
    assert "SandboxGone" in model.requests[2].tool_results[0]


def test_the_scripted_model_refuses_a_thread_that_it_does_not_hold():
    thread = {"type": "continue", "previous_message_id": "msg_unknown"}
    with (
        ScriptedModel(["Done."]) as model,
        Anthropic(base_url=model.url, api_key=model.api_key) as client,
        pytest.raises(NotFoundError, match="msg_unknown"),
    ):
        client.beta.messages.create(model="any", max_tokens=9, messages=TASK["messages"], thread=thread)
