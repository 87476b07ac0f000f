"""The protocol's tasks, over HTTP. The Python SDK has no client for them, so these send the messages."""

import json

import httpx
import pytest

import sandlot
from sandlot_testing.conformance._base import Sleep, eventually
from support.mcp_servers import TOKENS, address, started

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("version", ["2026-07-28", "2025-11-25"])]
CAPABILITIES = {"elicitation": {"form": {}}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
ABOUT = {"clientInfo": {"name": "test", "version": "1"}}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    home = tmp_path_factory.mktemp("tasks")
    (home / "cache").symlink_to(sandlot.state_folder("cache"))
    (home / "tokens").write_text("\n".join(TOKENS))
    flags = "--http", "--port", "0", "--token-file", home / "tokens", "--wait", "0.2s"
    with started(*flags, env={"SANDLOT_HOME": str(home)}) as server:
        yield address(server)


class Client:
    def __init__(self, url, version, token=TOKENS[0]):
        self.url, self.is_old, self.version = url, version == "2025-11-25", version
        self.headers = {"accept": "application/json, text/event-stream", "authorization": f"Bearer {token}"}
        if self.is_old:
            self.ask("initialize", protocolVersion=version, capabilities={}, **ABOUT)
        self.headers["mcp-protocol-version"] = version

    def ask(self, method, **params):
        """Return the result, or else the error."""
        headers = {
            **self.headers,
            "mcp-method": method,
            "mcp-name": params.get("name", params.get("taskId", "")),
        }
        if not self.is_old:
            about = {**ABOUT, "protocolVersion": self.version, "clientCapabilities": CAPABILITIES}
            params["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in about.items()}
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = httpx.post(self.url, json=message, headers=headers, trust_env=False, timeout=30)
        if session := response.headers.get("mcp-session-id"):
            self.headers["mcp-session-id"] = session
        answer = json.loads(response.text.strip().splitlines()[-1].removeprefix("data: "))
        return answer.get("result", answer.get("error"))

    def start(self, command):
        asked = {"task": {}} if self.is_old else {}
        made = self.ask("tools/call", name="run", arguments={"command": command}, **asked)
        return made.get("task", made)["taskId"]


def test_a_task_has_its_result_for_as_often_as_its_owner_asks(url, version):
    client, other = Client(url, version), Client(url, version, TOKENS[1])
    task = client.start("sleep 0.5; echo done; exit 3")
    for method in "tasks/get", "tasks/result", "tasks/cancel":
        assert "There is no task" in other.ask(method, taskId=task)["message"]
    eventually(lambda: client.ask("tasks/get", taskId=task)["status"] == "completed")
    for _ in range(2):
        result = client.ask("tasks/result" if client.is_old else "tasks/get", taskId=task)
        result = result.get("result", result)
        assert (result["isError"], result["structuredContent"]["stdout"]) == (True, "done\n")
        client.ask("tasks/cancel", taskId=task)


def test_cancelling_a_task_ends_its_command(url, version):
    client, sleep = Client(url, version), Sleep()
    task = client.start(str(sleep))
    eventually(sleep.count_on_host)
    client.ask("tasks/cancel", taskId=task)
    assert client.ask("tasks/get", taskId=task)["status"] == "cancelled"
    eventually(lambda: not sleep.count_on_host())
