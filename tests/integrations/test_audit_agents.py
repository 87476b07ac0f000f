"""A real agent in each wiring, with a scripted model. What it did is in the audit."""

import asyncio
import subprocess

import claude_agent_sdk as sdk
import pytest
from deepagents import create_deep_agent

import sandlot_claude
from sandlot import Sandbox
from sandlot.audit.timeline import read as read_audit
from sandlot_deepagents import SandlotBackend, _tool_calls
from sandlot_demo.walkthrough import run_agent
from sandlot_demo.wirings import CLAUDE, WIRINGS
from sandlot_testing import Reply, ScriptedModel, ToolCall
from support.chat import TASK, chat
from support.mcp_servers import in_process
from support.wheels import make_wheel

pytestmark = pytest.mark.slow
SCRIPT = "import subprocess\nsubprocess.run(['touch', 'by-a-child'])\n"
AGENT = """
import asyncio
from claude_agent_sdk import ClaudeAgentOptions, query

async def main():
    async for _ in query(prompt="Go.", options=ClaudeAgentOptions(permission_mode="bypassPermissions")):
        pass

asyncio.run(main())
"""


@pytest.mark.parametrize("wiring", WIRINGS, ids=lambda wiring: wiring.name)
def test_a_file_a_child_process_and_a_refused_host_are_all_found(sandlot_create, wiring):
    box = sandlot_create("bubblewrap", audit="processes")
    script = [
        wiring.write("/workspace/job.py", SCRIPT),
        wiring.run("python job.py"),
        wiring.run("curl -s https://refused.test/"),
        "Done.",
    ]
    assert run_agent(box, "Do the job.", wiring=wiring, script=script, model=None) == "Done."
    box.close()

    audit = box.audit()
    created = {event.detail["path"]: event for event in audit.of("file") if event.detail["op"] == "created"}
    started = {tuple(event.detail["argv"]): event for event in audit.of("process")}
    (refused,) = (event for event in audit.of("network") if event.detail["host"] == "refused.test")
    file, child = created["/workspace/job.py"], started["touch", "by-a-child"]
    assert (file.detail["size"], "/workspace/by-a-child" in created) == (len(SCRIPT), True)
    assert child.detail["parent"] == started["python", "job.py"].detail["pid"]
    assert refused.detail["allowed"] is False
    assert [event.source for event in (file, child, refused)] == ["host", "box", "host"]
    assert file.time < refused.time > child.time
    keyed = [event.detail for event in audit.of("network") if event.detail["secrets"]]
    assert {tuple(detail["secrets"]) for detail in keyed} == (
        {("ANTHROPIC_API_KEY",)} if wiring is CLAUDE else set()
    )
    for part in ("created /workspace/job.py", "refused.test: 1 refused"):
        assert part in audit.summary()


@pytest.mark.parametrize("wiring", WIRINGS, ids=lambda wiring: wiring.name)
def test_the_summary_of_an_agents_work_on_a_repository_has_that_work_alone(
    sandlot_create, wiring, tmp_path, git_home
):
    project = tmp_path / "project"
    project.mkdir()
    make_wheel(project)
    (project / "a.py").write_text("old = 1\n")
    subprocess.run("git init -q; git add .; git commit -qm First", shell=True, cwd=project, check=True)
    box = sandlot_create("bubblewrap", push={"local": project, "git": True})
    read, edit = ("Read", "Edit") if wiring is CLAUDE else ("read_file", "edit_file")
    path = {"file_path": "/workspace/a.py"}
    install = "pip install -q --no-index ./greeter-1.0-py3-none-any.whl"
    commit = "git -c user.name=A -c user.email=a@a.test commit -qam Second"
    script = [
        Reply("PROSE", [wiring.run(install)]),
        ToolCall(read, path),
        ToolCall(edit, path | {"old_string": "old", "new_string": "CONTENT"}),
        ToolCall(edit, path | {"old_string": "MISSING", "new_string": ""}),
        wiring.run(commit),
        "Done.",
    ]
    assert run_agent(box, "PROMPT", wiring=wiring, script=script, model=None) == "Done."
    box.close()

    audit = box.audit()
    assert [(e.detail["name"], e.detail["ok"]) for e in audit.of("tool")] == [
        *[(wiring.run_tool, True), (read, True), (edit, True), (edit, False), (wiring.run_tool, True)]
    ]
    assert [e.detail["command"] for e in audit.of("command")] == [install, commit] * (wiring is not CLAUDE)
    assert not [word for word in ("PROMPT", "PROSE", "CONTENT", "MISSING") if word in audit.to_json()]
    summary = audit.summary()
    assert "\nTool calls: 5, of which 1 failed\n" in summary and "ommands:" not in summary
    assert "\nFiles: 1 changed\n  changed /workspace/a.py\n\n" in summary
    for line in ("  Pushed files: ", "  Installed packages: ", "  Git's own files: "):
        assert summary.count(line) == 1


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_deepagents_calls_have_the_models_own_arguments_and_middlewares_are_none(box, is_async):
    box.files.write("AGENTS.md", "Be brief.")
    backend = SandlotBackend(box)
    calls = [
        ToolCall("write_file", {"file_path": "b.txt", "content": "b"}),
        ToolCall("glob", {"pattern": "*.md"}),
        ToolCall("delete", {"file_path": "/workspace/missing"}),
    ]
    with ScriptedModel([*calls, "Done."]) as model:
        agent = create_deep_agent(chat(model.url), backend=backend, memory=["/workspace/AGENTS.md"])
        asyncio.run(agent.ainvoke(TASK)) if is_async else agent.invoke(TASK)
    backend.execute("echo mine")

    audit = box.audit()
    assert [(e.detail["name"], e.detail["arguments"], e.detail["error"]) for e in audit.of("tool")] == [
        ("write_file", {"file_path": "b.txt", "content": "[1 character]"}, None),
        ("glob", {"pattern": "*.md"}, None),
        ("delete", {"file_path": "/workspace/missing"}, "not found"),
    ]
    assert "Other commands: 1," in audit.summary()
    assert _tool_calls._running.calls == {}


async def test_the_mcp_servers_own_tools_are_calls_too(own_state):
    async with in_process() as mcp:
        await mcp.text("run", command="true")
        await mcp.text("start_process", command="echo started")
        error = await mcp.error("stop_process", process="missing")
        (record,) = Sandbox.list()
    assert [(e.detail["name"], e.detail["error"]) for e in read_audit(record.id).of("tool")] == [
        ("run", None),
        ("start_process", None),
        ("stop_process", error),
    ]


async def test_a_subagent_an_mcp_tool_and_a_resumed_conversation_give_each_call_once(box):
    @sdk.tool("look_up", "Look a word up.", {"word": str})
    async def look_up(_):
        return {"content": [{"type": "text", "text": "No such word."}], "is_error": True}

    task = {"description": "Look", "prompt": "SUBTASK", "run_in_background": False}
    main = [ToolCall("Agent", task), ToolCall("mcp__words__look_up", {"word": "x"}), "Done."]
    main += [CLAUDE.run("echo resumed"), "Done."]
    subagent = [CLAUDE.run("echo below"), "Found."]
    script = [
        lambda request, n=n: (subagent if "SUBTASK" in str(request.body["messages"][0]) else main)[n]
        for n in range(len(main))
    ]
    servers = {"words": sdk.create_sdk_mcp_server("words", tools=[look_up])}
    options = sdk.ClaudeAgentOptions(permission_mode="bypassPermissions", mcp_servers=servers)
    with ScriptedModel(script) as model:
        access = {"api_key": model.api_key, "base_url": model.url}
        for _ in range(2):
            messages = sandlot_claude.query(prompt="Go.", sandbox=box, options=options, **access)
            options.resume = [message async for message in messages][-1].session_id

    audit = box.audit()
    assert [(e.detail["name"], e.detail["arguments"], e.detail["error"]) for e in audit.of("tool")] == [
        ("Agent", task | {"prompt": "[7 characters]"}, None),
        ("Bash", {"command": "echo below"}, None),
        ("mcp__words__look_up", {"word": "x"}, "No such word."),
        ("Bash", {"command": "echo resumed"}, None),
    ]
    assert {event.detail["reason"] for event in audit.of("tool")} == {"finished"}
    assert audit.of("command", "gap") == []


def test_a_launched_script_is_a_command_and_its_agents_calls_are_seen(box, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    with ScriptedModel([CLAUDE.run("touch made"), "Done."]) as model:
        sandlot_claude.launch(
            tmp_path / "agent.py", sandbox=box, api_key=model.api_key, base_url=model.url
        ).check()
    audit = box.audit()
    assert [event.detail["command"] for event in audit.of("command")] == [["python", "./agent.py"]]
    assert [(event.detail["name"], event.detail["ok"]) for event in audit.of("tool")] == [("Bash", True)]
    assert "\nFiles: 1 created\n  created /workspace/made\n\n" in audit.summary()
