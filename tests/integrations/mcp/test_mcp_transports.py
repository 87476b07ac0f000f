"""`sandlot mcp` as a process: both transports, both protocol generations, and every way that it ends."""

import asyncio
import contextlib
import itertools
import json
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
from mcp import MCPError

import sandlot
from sandlot import Sandbox, Snapshot
from sandlot_testing.conformance._base import Sleep, eventually
from support.mcp_servers import COMMAND, TOKENS, User, address, over_http, over_stdio, started, until

pytestmark = pytest.mark.slow
VERSIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def request(number, method, **params):
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


def send(server, *message, **params):
    print(json.dumps(request(*message, **params)), file=server.stdin, flush=True)


def ask(server, *message, **params):
    send(server, *message, **params)
    return json.loads(server.stdout.readline())


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    home = tmp_path_factory.mktemp("http")
    (home / "cache").symlink_to(sandlot.state_folder("cache"))
    (home / "tokens").write_text(f"\ufeff# Two callers\r\n{TOKENS[0]}\r\n\r\n {TOKENS[1]} # the other\r\n")
    flags = "--http", "--port", "0", "--token-file", home / "tokens"
    with started(*flags, env={"SANDLOT_HOME": str(home)}) as server:
        yield address(server)


@pytest.mark.parametrize("mode", VERSIONS)
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_sdk_does_a_task_and_the_server_outlasts_trouble(transport, mode, url):
    async with over_stdio(mode=mode) if transport == "stdio" else over_http(url, mode=mode) as mcp:
        assert mcp.client.protocol_version == VERSIONS[mode]
        assert "run" in await mcp.names()
        await mcp.text("write_file", path="a.py", content=f"print(6 * 6)  # {'é' * 500_000}")
        await mcp.text("edit_file", path="a.py", old="* 6", new="* 7")

        flood = await mcp.result("run", command="echo first; head -c 50M /dev/zero; echo last")
        text = flood.content[0].text
        assert text.startswith("first") and "last" in text and "send it to a file" in text
        assert flood.structured_content["truncated"] and len(flood.model_dump_json()) < 1 << 20
        assert "binary file of" in await mcp.error("read_file", path="/bin/ls")
        assert "Leave out `sandbox`" in await mcp.error("run", command="true", sandbox="nope")
        assert "command: Field required" in await mcp.error("run")

        sleep, progressed = Sleep(), asyncio.Event()

        async def on_progress(*_):
            progressed.set()

        arguments = {"command": f"setsid {sleep} & {sleep}"}
        call = asyncio.create_task(mcp.client.call_tool("run", arguments, progress_callback=on_progress))
        await until(lambda: progressed.is_set() and sleep.count_on_host() == 2)
        call.cancel()
        await until(lambda: not sleep.count_on_host())

        assert await mcp.text("run", command="python a.py") == "42"
        await mcp.text("destroy_sandbox")


async def test_one_tokens_things_are_invisible_to_another(url):
    async with over_http(url, TOKENS[0]) as first, over_http(url, TOKENS[1], "legacy") as second:
        await first.text("write_file", path="mine", content="")
        await first.text("snapshot", name="good")
        process = (await first.data("start_process", command="true"))["process"]
        handle = (await first.data("list_sandboxes"))["sandboxes"][0]["sandbox"]

        assert await second.data("list_sandboxes") == {"sandboxes": [], "snapshots": []}
        for tool in "list_files", "fork", "snapshot", "destroy_sandbox":
            unknown = await second.error(tool, sandbox="nope")
            assert await second.error(tool, sandbox=handle) == unknown.replace("nope", handle)
        assert (await second.client.list_resources()).resources == []
        with pytest.raises(MCPError, match="There is no sandbox"):
            await second.client.read_resource(f"sandlot://{handle}/workspace/mine")
        assert (await first.client.read_resource(f"sandlot://{handle}/workspace/mine")).contents[0].text == ""
        assert "no snapshot" in await second.error("rollback", snapshot="good")
        assert "no process" in await second.error("read_process", process=process)
        assert await second.text("list_files") == "[Nothing found.]"
        await second.text("snapshot", name="good")
    async with over_http(url, TOKENS[0], "legacy") as again:
        assert await again.text("run", command="ls") == "mine"
        await again.text("destroy_sandbox")


def test_every_request_needs_a_token_and_our_own_host_and_origin(url):
    def post(message=None, **headers):
        usual = {"accept": "application/json, text/event-stream", "authorization": f"bearer {TOKENS[0]}"}
        headers = {name: value for name, value in (usual | headers).items() if value}
        return client.post(url, json=message or request(1, "initialize", **HELLO), headers=headers)

    with httpx.Client(trust_env=False) as client:
        for wrong in None, "Bearer", f"Bearer {TOKENS[0]}x", f"Basic {TOKENS[0]}", b"Bearer \xff":
            refused = post(authorization=wrong)
            assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
        assert client.get(url).status_code == 401
        for host in "rebound.test", "localhost.rebound.test:80":
            assert post(host=host).status_code == 421
        for origin in "http://other.test", "null", "http://127.0.0.1:1":
            assert post(origin=origin).status_code == 403
        assert post(request(1, "ping", padding="x" * (4 << 20))).status_code == 413

        session = {"mcp-session-id": post(origin=url.removesuffix("/mcp")).headers["mcp-session-id"]}
        assert post(request(2, "ping"), **session).status_code == 200
        assert post(request(2, "ping"), **session, authorization=f"Bearer {TOKENS[1]}").status_code == 404


async def test_a_token_is_made_if_none_is_given_and_sigterm_ends_all(own_state):
    sleep = Sleep()
    with started("--http", "--port", "0") as server:
        url = address(server)
        token = server.stderr.readline().partition("SANDLOT_MCP_TOKEN=")[2].strip()
        listening = f"0100007F:{httpx.URL(url).port:04X} 00000000:0000 0A"
        assert listening in await asyncio.to_thread(Path("/proc/net/tcp").read_text)
        with contextlib.suppress(ExceptionGroup):
            async with over_http(url, token, "legacy") as mcp:
                await mcp.text("snapshot")
                call = asyncio.create_task(mcp.error("run", command=str(sleep)))
                await until(sleep.count_on_host)
                server.terminate()
                answer = await call
                await until(lambda: server.poll() is not None)
        assert answer == "The server is stopping."
        assert (server.poll(), server.stdout.read(), server.stderr.read()) == (0, "", "")
    assert (sleep.count_on_host(), list(own_state.glob("boxes/*")), Snapshot.list()) == (0, [], [])


@pytest.mark.parametrize("end", ["EOF", "SIGTERM", "SIGINT", "SIGKILL"])
def test_however_the_server_ends_no_box_is_left(end, own_state):
    sleep = Sleep()
    with started() as server:
        assert ask(server, 1, "initialize", **HELLO)["result"]["serverInfo"]["name"] == "sandlot"
        print("not json", file=server.stdin)
        send(server, 2, "tools/call", name="fork", arguments={"count": 2})
        while (answer := json.loads(server.stdout.readline()))["id"] != 2:
            assert "error" in answer
        fork = answer["result"]["structuredContent"]["sandboxes"][0]
        ask(server, 3, "tools/call", name="snapshot")
        ask(server, 4, "tools/call", name="start_process", arguments={"command": str(sleep), "wait": 0})
        send(server, 5, "tools/call", name="run", arguments={"command": str(sleep), "sandbox": fork})
        assert eventually(lambda: sleep.count_on_host() == 2)
        assert (len(list(own_state.glob("boxes/*"))), len(Snapshot.list())) == (3, 1)
        server.stdin.close() if end == "EOF" else server.send_signal(signal.Signals[end])
        assert server.wait(60) == (-signal.SIGKILL if end == "SIGKILL" else 0)
        assert all(json.loads(line)["jsonrpc"] for line in server.stdout)
        assert "Traceback" not in server.stderr.read()
    if end == "SIGKILL":
        assert eventually(lambda: not sleep.count_on_host())
        # The files go with the next use.
        subprocess.run(COMMAND, stdin=subprocess.DEVNULL, check=True)
    assert (sleep.count_on_host(), Snapshot.list()) == (0, [])
    assert eventually(lambda: not [*own_state.glob("boxes/*"), *own_state.glob("layers/*")])


def test_a_kept_boxs_commands_outlive_a_client_that_leaves(own_state):
    sleep = Sleep()
    try:
        with started("--box", "work") as server:
            ask(server, 1, "initialize", **HELLO)
            for number in range(2, 10):
                send(server, number, "tools/call", name="run", arguments={"command": str(sleep)})
            assert eventually(lambda: sleep.count_on_host() == 8)
            server.stdin.close()
            assert server.wait(60) == 0
        with Sandbox.attach("work") as box:
            assert [each.running for each in box.processes() if each.labels] == [True] * 8
    finally:
        Sandbox.remove("work")


async def test_a_question_that_a_vanished_client_left_open_goes_to_the_next(serve):
    fetch = {"command": f"curl -fsS http://host.docker.internal:{serve().port}/", "wait": 30}
    headers = {"accept": "application/json, text/event-stream", "authorization": f"Bearer {TOKENS[0]}"}
    with started("--http", "--port", "0", "--ask", env={"SANDLOT_MCP_TOKEN": TOKENS[0]}) as server:
        url = address(server)
        async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=60) as old:
            hello = request(1, "initialize", **HELLO | {"capabilities": {"elicitation": {}}})
            old.headers["mcp-session-id"] = (await old.post(url, json=hello)).headers["mcp-session-id"]
            call = request(2, "tools/call", name="run", arguments=fetch)
            async with old.stream("POST", url, json=call) as response:
                assert await anext(line async for line in response.aiter_lines() if "elicitation" in line)
        async with over_http(url, mode="legacy", user=User(True)) as mcp:
            assert (await mcp.data("run", **fetch))["exit_code"] == 0


def test_a_client_that_reads_late_gets_every_answer_whole(own_state):
    with started() as server:
        ask(server, 1, "initialize", **HELLO)
        # Far more than a pipe holds. The SDK answers a malformed request by another way than the rest.
        for number in range(2, 42, 2):
            send(server, number, "tools/list")
            print(json.dumps({"id": number + 1, "method": 5}), file=server.stdin)
        send(server, 42, "tools/list")
        answers = {each["id"]: each for each in map(json.loads, itertools.islice(server.stdout, 41))}
        assert ["error" in answers[number] for number in range(2, 43)] == [False, True] * 20 + [False]
        assert answers[2]["result"] == answers[42]["result"] != {}
        assert ask(server, 43, "ping")["result"] == {}


def test_a_client_that_stops_reading_cannot_keep_the_server_alive(own_state):
    with started() as server:
        ask(server, 1, "initialize", **HELLO)
        for number in range(2, 30):
            send(server, number, "tools/list")
        server.stdout.close()
        assert (server.wait(60), server.stderr.read()) == (0, "")


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = subprocess.run(
            [*COMMAND, "--http", "--port", port], capture_output=True, text=True, check=False
        )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"Port {port} can't be used" in done.stderr
