"""What in Claude's options was meant for the host gets a message that says so."""

import json
import os
import re
import subprocess
import sys

import pytest
from claude_agent_sdk import ClaudeAgentOptions

import sandlot_claude
from sandlot import InvalidArgument, Sandbox
from sandlot_claude._mcp_check import blocked_servers
from sandlot_testing import ScriptedModel

ON_THE_HOST = {
    "cwd": lambda folder: folder,
    "add_dirs": lambda folder: [folder],
    "plugins": lambda folder: [{"type": "local", "path": "~/mine"}],
    "settings": lambda folder: "mine/file",
    "mcp_servers": lambda folder: folder / "file",
    "mcp_servers.command": lambda folder: {"a": {"command": str(folder / "file")}},
    "mcp_servers.name": lambda folder: json.dumps({"mcpServers": {"a": {"command": "file-server"}}}),
    "cli_path": lambda folder: folder / "file",
    "system_prompt": lambda folder: {"type": "file", "path": str(folder / "file")},
    "extra_args": lambda folder: {"plugin-dir": str(folder)},
}
NOT_NEEDED = ("add_dirs", "plugins", "mcp_servers.command", "mcp_servers.name", "extra_args")


async def first_message(box, **options):
    with ScriptedModel(["Hello."]) as model:
        arguments = {
            "api_key": model.api_key,
            "base_url": model.url,
            "options": ClaudeAgentOptions(**options),
        }
        messages = [each async for each in sandlot_claude.query(prompt="Go.", sandbox=box, **arguments)]
    return messages[0]


@pytest.mark.parametrize("case", ON_THE_HOST)
async def test_a_path_that_only_the_host_has_is_named(box, tmp_path, monkeypatch, caplog, case):
    (folder := tmp_path / "mine").mkdir()
    for name in ("file", "file-server"):
        (folder / name).touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    option = case.partition(".")[0]
    message = rf"options\.{option}.*(is on the host|The host has that)"
    running = first_message(box, **{option: ON_THE_HOST[case](folder)})
    if case in NOT_NEEDED:
        assert (await running).subtype == "init" and re.search(message, caplog.text)
    else:
        with pytest.raises(InvalidArgument, match=message):
            await running


async def test_a_blocked_server_is_named_with_its_fix(box, serve, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "server.py").touch()
    (tmp_path / "both").mkdir()
    box.files.write(
        "both/mcp.json", json.dumps({"mcpServers": {"filed": {"type": "sse", "url": "https://b.test"}}})
    )
    box.files.write(
        ".mcp.json", json.dumps({"mcpServers": {"ours": {"type": "http", "url": "https://c.test"}}})
    )
    servers = {
        "docs": {"type": "http", "url": "https://a.test/mcp?token=hunter2"},
        "script": {"command": "python", "args": ["server.py"]},
    }
    init = await first_message(box, mcp_servers=servers, add_dirs=["both"])
    assert {each["name"]: each["status"] for each in init.data["mcp_servers"]}["docs"] != "connected"
    script, ours, docs = caplog.messages
    assert "'server.py' is on the host" in script and "'ours'" in ours
    assert "'docs'" in docs and f"sandlot allow {box.id} a.test" in docs and "hunter2" not in docs
    caplog.clear()
    await first_message(box, mcp_servers="both/mcp.json", strict_mcp_config=True)
    (filed,) = caplog.messages
    assert "'filed'" in filed


async def test_localhost_is_explained_unless_it_leads_somewhere(serve):
    listed = serve()
    with Sandbox.create(network=[listed.host]) as box:
        next(iter(box.spawn("python -u -m http.server -b 127.0.0.1 3000")))
        urls = {
            "host": listed.url,
            "box": "http://localhost:3000",
            "\x1b[2J": "${URL:-http://localhost:3001}",
        }
        servers = {name: {"url": url} for name, url in urls.items()} | {
            "odd": 1,
            "odder": {"url": "http://a:b"},
        }
        (message,) = await blocked_servers(box.aio, servers)
    assert "localhost is the box itself" in message and "localhost:3001" in message and "\x1b" not in message


def test_the_check_of_servers_does_not_import_the_sdk():
    program = "import sys, sandlot_claude._mcp_check; sys.exit('claude_agent_sdk' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
