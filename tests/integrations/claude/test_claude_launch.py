"""`launch`, and the reverse wiring, with the real SDK and CLI."""

import dataclasses
import json

import pytest

import sandlot_claude
from sandlot import CommandFailed, InvalidArgument, Secret
from sandlot.tools import TOOLS
from sandlot_claude import _bootstrap
from sandlot_testing import ScriptedModel, ToolCall
from support.offline import run_offline
from support.servers import Server

pytestmark = pytest.mark.slow
AGENT = """
import asyncio, os, sys
from claude_agent_sdk import ClaudeAgentOptions, query

async def main():
    print("started", *sys.argv[1:])
    async for message in query(prompt="Go.", options=ClaudeAgentOptions(permission_mode="bypassPermissions")):
        pass
    print(message.result, os.environ["ANTHROPIC_API_KEY"][:19])

asyncio.run(main())
"""
SCRIPT = [ToolCall("Bash", {"command": "mkdir -p out/deep; echo 42 > out/deep/a; echo b > b.txt"}), "Done."]


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    return tmp_path / "agent.py"


@pytest.fixture
def server():
    with Server() as server:
        yield server


def launch(script, turns=SCRIPT, **arguments):
    with ScriptedModel(turns) as model:
        return sandlot_claude.launch(script, **{"api_key": model.api_key, "base_url": model.url, **arguments})


def test_it_streams_and_brings_back_results(agent, boxes, monkeypatch):
    chunks = []
    monkeypatch.setattr(_bootstrap, "_pip", None)
    turns = [SCRIPT[0], lambda _: "Live." if chunks else "Not live."]
    result = launch(agent, turns, args=["a b"], outputs=["out", "b.txt"], on_output=chunks.append).check()
    assert (
        result.stdout == "".join(chunk.text for chunk in chunks) == "started a b\nLive. sandlot-placeholder\n"
    )
    assert result.outputs == {"out/deep/a": b"42\n", "b.txt": b"b\n"}
    assert list(boxes.glob("*")) == []


async def test_a_folder_with_requirements_and_secrets(box, tmp_path, server, capsys):
    (folder := tmp_path / "project").mkdir()
    main = """
import os, subprocess, iniconfig, six, claude_agent_sdk
subprocess.run('./get; pip download -q --retries 0 --index-url https://index.test/ six', shell=True)
print(*sorted(os.listdir()), "PIP_INDEX_URL" in os.environ, "\\x1b")
"""
    for name, content in {
        "main.py": main,
        ".env": "",
        "get": f'curl -s -H "A: $TOKEN" {server.url} >&2',
    }.items():
        (folder / name).write_text(content)
    (folder / "get").chmod(0o755)
    (folder / "requirements.txt").write_text("six\r\n", encoding="utf-16")
    (folder / ".venv").mkdir()
    (tmp_path / "more.txt").write_text("iniconfig")
    result = await sandlot_claude.alaunch(
        folder,
        sandbox=box,
        requirements=tmp_path / "more.txt",
        secrets=[Secret("TOKEN", "real-token", [server.host])],
        api_key="dummy-key",
        base_url="http://127.0.0.1:1",
    )
    assert (result.check().stdout, server.header("A")) == (
        "get main.py requirements.txt False \x1b\n",
        "real-token",
    )
    assert "index.test" in result.refusals[0]
    assert capsys.readouterr().out.endswith("False \\x1b\n")
    assert box.info.network == "none"


def test_a_bad_key_a_timeout_and_a_missing_output(agent, tmp_path):
    assert "Invalid API key" in launch(agent, api_key="wrong-key").stderr
    with pytest.raises(CommandFailed, match="made no 'nope'") as caught:
        launch(agent, outputs=["b.txt", "nope"])
    assert caught.value.result.outputs == {"b.txt": b"b\n"}
    agent.write_text("KEY = 'sk-dummy-0123456789'")
    with pytest.raises(InvalidArgument, match="holds the value of ANTHROPIC_API_KEY"):
        launch(agent, api_key="sk-dummy-0123456789")
    agent.write_text("import time; time.sleep(50)")
    assert launch(agent, timeout=0.5).reason == "timeout"
    for wrong in (tmp_path / "nope.py", tmp_path.parent):
        with pytest.raises(InvalidArgument, match="script="):
            launch(wrong)


async def test_a_box_that_cannot_share_gets_the_hosts_version_installed_once(box, capsys):
    inner = box.aio._keeper.box
    inner.info = dataclasses.replace(inner.info, capabilities=inner.info.capabilities - {"share"})
    shown = []
    with ScriptedModel(["Hi."]) as model:
        for _ in range(2):
            access = {"sandbox": box, "api_key": model.api_key, "base_url": model.url}
            messages = [message async for message in sandlot_claude.query(prompt="Go.", **access)]
            assert messages[-1].result == "Hi."
            shown.append(capsys.readouterr().err)
    assert f"Successfully installed claude-agent-sdk-{_bootstrap._VERSION}" in shown[0].replace("_", "-")
    assert shown[1] == ""


def test_with_sandbox_tools_no_host_file_reaches_the_model(tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    for path in (
        home / ".claude/CLAUDE.md",
        project / "CLAUDE.md",
        project / "notes.txt",
        project / "CANARY.txt",
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("CANARY")
    program = """
        import asyncio, json, os, subprocess
        from claude_agent_sdk import ClaudeAgentOptions, query
        from sandlot import Sandbox
        from sandlot_claude import with_sandbox_tools
        from sandlot_testing import Reply, ScriptedModel, ToolCall

        subprocess.run(["git", "init", "-q"], check=True)
        notes = os.path.abspath("notes.txt")
        script = [
            ToolCall("mcp__sandbox__write_file", {"path": "a.py", "content": "print(6 * 7)"}),
            Reply("", [
                ToolCall("mcp__sandbox__run", {"command": "python a.py; hostname"}),
                ToolCall("mcp__sandbox__read_file", {"path": notes}),
                ToolCall("Read", {"file_path": notes}),
                ToolCall("mcp__sandbox__run", {"command": "head -c 2000000 /dev/zero | tr '\\\\0' x"}),
            ]),
            "Done.",
        ]

        async def main():
            with ScriptedModel(script) as model, Sandbox.create() as box:
                options = ClaudeAgentOptions(
                    system_prompt={"type": "preset", "preset": "claude_code"},
                    env={"ANTHROPIC_API_KEY": model.api_key, "ANTHROPIC_BASE_URL": model.url,
                         "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
                )
                async for message in query(prompt=f"See @{notes}", options=with_sandbox_tools(options, box)):
                    pass
                last = model.requests[-1]
                print(json.dumps([message.result, last.tool_results, last.body]))

        asyncio.run(main())
    """
    said, (ran, read, built_in, large), request = json.loads(run_offline(program, cwd=project, home=home))
    assert (said, ran) == ("Done.", "42\nsandlot")
    assert "No such file" in read
    assert "No such tool" in built_in
    assert "bytes left out" in large
    assert {tool["name"] for tool in request["tools"]} - {"DeferredToolPlaceholder"} == {
        f"mcp__sandbox__{tool.name}" for tool in TOOLS
    }
    assert "CANARY" not in json.dumps(request)
